import json
import shutil

import numpy as np
import onnx
import pytest

from htpforge.cli import main
from htpforge.qnn.socs import all_socs
from support.toolchain import compile_files, conv_graph, feed_for, run_in_stock_ort, write_files

GRAPH, FUNCTION = conv_graph()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    compile_files(folder, GRAPH)
    return folder


@pytest.fixture
def bare(built, tmp_path):
    """A binary without its context.json, as the SDK's tools leave one."""
    return shutil.copy(built / "context.bin", tmp_path / "vendor.bin")


def output_of(capsys, *words, status=0):
    assert main([str(word) for word in words]) == status
    captured = capsys.readouterr()
    return captured.err if status else captured.out


def test_socs_lists_the_whole_table(capsys):
    lines = output_of(capsys, "socs").splitlines()
    assert len(lines) == len(all_socs()) + 1
    assert "SM8650 57 v75 8 MB yes yes yes Snapdragon 8 Gen 3" in [" ".join(line.split()) for line in lines]
    [row] = json.loads(output_of(capsys, "socs", "qcs6490", "--json"))
    assert (row["name"], row["arch"], row["fp16"]) == ("QCS6490", "v68", False)


def test_inspect_shows_the_target_and_each_tensor(capsys, built):
    text = output_of(capsys, "inspect", built / "context.bin")
    for part in ("SM8650 (id 57)", "v75", "QNN version     2.", "Graph net"):
        assert part in text
    assert "input x uint8 [1, 5, 6, 3] NHWC scale 0.00784313772, offset -128" in " ".join(text.split())
    assert output_of(capsys, "inspect", built / "context.json") == text


def test_inspect_believes_the_binary_and_not_a_stale_context_json(capsys, built, bare):
    stale = {**json.loads((built / "context.json").read_text()), "soc": "SM8750", "sha256": "0" * 64}
    bare.with_name("context.json").write_text(json.dumps(stale))
    assert json.loads(output_of(capsys, "inspect", bare, "--json"))["soc"] == "SM8650"
    assert "layout not recorded" in output_of(capsys, "inspect", bare)


def test_a_change_to_one_node_changes_one_line_of_the_listing(capsys, tmp_path):
    graph, _ = conv_graph()
    before = output_of(capsys, "inspect", write_files(graph, tmp_path)["net"]).splitlines()
    graph.nodes[0].params["stride"].data[0] = 2
    after = output_of(capsys, "inspect", write_files(graph, tmp_path)["net"]).splitlines()
    assert [line.split()[:2] for line in before][1] == ["Conv2d", "conv(x,"]
    assert after == [before[0], before[1].replace("stride=[1,1]", "stride=[2,1]"), before[2]]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("junk.bin", b"\x01junk" * 100, "junk.bin is not a whole QNN context binary"),
        ("other.json", b'{"a": 1}', "other.json is not a model_net.json"),
        ("context.json", b'{"qnn_version": "2.51"}', "context.json is not a context.json of version 1"),
        ("missing.bin", None, "missing.bin: No such file"),
    ],
)
def test_inspect_refuses_other_files_by_name(capsys, tmp_path, name, content, complaint):
    if content:
        (tmp_path / name).write_bytes(content)
    assert complaint in output_of(capsys, "inspect", tmp_path / name, status=1)


def test_wrap_writes_what_the_stage_wrote(capsys, built):
    output_of(capsys, "wrap", built / "context.bin", "-o", built / "again.onnx")
    assert (built / "again.onnx").read_bytes() == (built / "model_ctx.onnx").read_bytes()


def test_a_bare_binary_is_wrapped_with_floats_in_its_own_layout(capsys, bare):
    wrapper = output_of(capsys, "wrap", bare).strip()
    x = feed_for(GRAPH)["x"]
    [result] = run_in_stock_ort(wrapper, [{"x": x.transpose(0, 2, 3, 1)}])
    np.testing.assert_allclose(result["y"].transpose(0, 3, 1, 2), FUNCTION(x), atol=0.02)


def test_a_wrapper_elsewhere_embeds_the_binary_and_takes_layouts_from_the_net(capsys, built, bare, tmp_path):
    wrapper = tmp_path / "app/model.onnx"
    assert "embeds" in output_of(
        capsys, "wrap", bare, "--net", built / "codegen/model_net.json", "-o", wrapper
    )
    bare.unlink()
    onnx.checker.check_model(wrapper)
    feed = feed_for(GRAPH)
    np.testing.assert_allclose(run_in_stock_ort(wrapper, [feed])[0]["y"], FUNCTION(feed["x"]), atol=0.02)


def test_wrap_never_overwrites_the_binary(capsys, built, bare):
    assert "would overwrite" in output_of(capsys, "wrap", bare, "-o", bare, status=1)
    assert bare.read_bytes() == (built / "context.bin").read_bytes()
