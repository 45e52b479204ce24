import hashlib
import json
import re
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge import Artifact, UserError
from htpforge.graph.simplify import simplify
from htpforge.model.io import load
from htpforge.qnn.compile.binary import build_binary
from htpforge.qnn.compile.compiler import compile_graphs
from htpforge.qnn.formats.files import read_graph
from htpforge.qnn.formats.net import graph_name_in
from htpforge.qnn.formats.weights import identifiers
from htpforge.qnn.graph import DataType, Role, Scalar
from htpforge.qnn.lowering import lower
from htpforge.qnn.socs import Target
from htpforge.quant.calibrate import calibrate
from htpforge.runtime import cpu_session
from support.models import onnx_model
from support.toolchain import (
    compile_files,
    conv_graph,
    mixed_graph,
    run_compile_stage,
    run_in_stock_ort,
    write_files,
)

ORT_TOOLS = Path(onnxruntime.__file__).parent / "tools/qnn"


def test_a_graph_read_back_compiles_to_the_same_bytes(tmp_path):
    graph, _ = conv_graph()
    files = write_files(graph, tmp_path)
    again = read_graph(files["net"], files["weights"])
    assert again.nodes[0].origin == "Conv 'stem/conv'"
    assert again.inputs[0].source == graph.inputs[0].source
    assert compile_graphs([again], soc="SM8650") == compile_graphs([graph], soc="SM8650")


@pytest.mark.parametrize(("name", "is_in_head"), [("model", True), ("ar1_cl8.v-2", True), ("模型", False)])
def test_a_graph_that_is_created_while_its_files_are_read_has_the_same_bytes(tmp_path, name, is_in_head):
    graph = replace(conv_graph()[0], name=name)
    info = compile_files(tmp_path, graph)
    assert graph_name_in(tmp_path / "codegen/model_net.json") == (name if is_in_head else None)
    assert info["sha256"] == hashlib.sha256(compile_graphs([graph], soc=info["soc"])).hexdigest()


def test_a_chip_that_the_libraries_do_not_know_is_named(tmp_path):
    artifacts, target = [Artifact(write_files(conv_graph()[0], tmp_path))], Target.of("SM8650")
    target = replace(target, soc=replace(target.soc, id=9999))
    with pytest.raises(UserError, match="cannot compile for SM8650") as caught:
        build_binary(artifacts, {"backend": "native", "time_limit": 60}, target)
    assert "upgrade onnxruntime-qnn" in caught.value.fix


names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=120)


@given(st.lists(names, min_size=5, max_size=5, unique=True), st.floats(width=32, allow_nan=False))
def test_any_names_and_scalars_survive_the_files(tmp_path_factory, chosen, number):
    graph, _, _ = mixed_graph(chosen)
    graph.nodes[0].params["beta"] = Scalar(DataType.FLOAT_32, number)
    files = write_files(graph, tmp_path_factory.mktemp("files"))
    json.loads(files["net"].read_text(), parse_constant=pytest.fail)  # Strict JSON has no Infinity.
    again = read_graph(files["net"], files["weights"])
    assert again.nodes == graph.nodes
    assert [(t.name, t.source) for t in again.tensors.values()] == [
        (t.name, t.source) for t in graph.tensors.values()
    ]


@given(st.lists(names | st.sampled_from(["a/b", "a:b", "A_B", "a_b_2"]), unique=True))
def test_identifiers_are_valid_short_and_distinct_whatever_the_case(chosen):
    found = identifiers(chosen).values()
    assert len({identifier.lower() for identifier in found}) == len(chosen)
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,95}", identifier) for identifier in found)


def test_the_weights_are_a_flat_tar_without_owner_or_time(tmp_path):
    graph, _ = conv_graph()
    with tarfile.open(write_files(graph, tmp_path)["weights"]) as archive:
        [member] = archive.getmembers()
        assert (member.name, member.mode, member.uid, member.uname, member.mtime) == (
            "w.raw",
            0o644,
            0,
            "",
            0,
        )
        assert archive.extractfile(member).read() == graph.tensors["w"].data.tobytes()


@pytest.mark.parametrize(
    ("damaged", "edit", "complaint"),
    [
        ("net", lambda data: data[:200], "model_net.json is not JSON"),
        ("net", lambda data: b"[]", "is not a model_net.json"),
        ("net", lambda data: data.replace(b'"dims"', b'"size"'), "tensor 'x' has no key 'dims'"),
        ("net", lambda data: data.replace(b'"version": 1', b'"version": 2'), "Upgrade htpforge"),
        ("weights", lambda data: data[:516], "model.bin is not a whole tar"),
        ("weights", lambda data: bytes(10240), "w.raw, for constant 'w', is missing"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, damaged, edit, complaint):
    files = write_files(conv_graph()[0], tmp_path)
    files[damaged].write_bytes(edit(files[damaged].read_bytes()))
    with pytest.raises(UserError, match=complaint):
        read_graph(files["net"], files["weights"])


def test_onnx_runtimes_add_trans_cast_accepts_our_net_json(tmp_path):
    files = write_files(conv_graph()[0], tmp_path)
    model = onnx_model(
        "(float[1,3,5,6] x) => (float[1,4,5,6] y) {y = Conv(x, w)}", w=np.ones((4, 3, 1, 1), "f")
    )
    onnx.save(model, tmp_path / "float.onnx")
    tool = [sys.executable, ORT_TOOLS / "add_trans_cast.py", "-m", "float.onnx", "-q", files["net"]]
    subprocess.run(tool, cwd=tmp_path, check=True)
    [y] = cpu_session(load(tmp_path / "float_add_trans.onnx")).run(
        None, {"x": np.ones((1, 5, 6, 3), np.uint8)}
    )
    np.testing.assert_array_equal(y, np.full((1, 5, 6, 4), 3, np.uint8), strict=True)


def test_onnx_runtimes_own_wrapper_for_our_files_runs(tmp_path):
    graph, feed, expected = mixed_graph()
    compile_files(tmp_path, graph)
    tool = [sys.executable, ORT_TOOLS / "gen_qnn_ctx_onnx_model.py", "-b", "context.bin"]
    subprocess.run([*tool, "-q", "codegen/model_net.json"], cwd=tmp_path, check=True)
    wrapper = onnx.load(tmp_path / "codegen/model_net_qnn_ctx.onnx")
    wrapper.ir_version, wrapper.opset_import[0].version = 10, 21  # The tool writes onnx's newest.
    onnx.save(wrapper, tmp_path / "theirs.onnx")
    theirs = {"a_dq": feed["a"].transpose(0, 2, 3, 1), "b_dq": feed["b"], "ids": feed["ids"].astype(np.int32)}
    [result] = run_in_stock_ort(tmp_path / "theirs.onnx", [theirs])
    np.testing.assert_allclose(result["sum_dq"].transpose(0, 3, 1, 2), expected["sum"], atol=2e-4)


@pytest.mark.slow
def test_our_weights_equal_the_converters_on_naf_block(test_data, tmp_path):
    folder = test_data / "reference/converter/naf_block"
    theirs = read_graph(folder / "naf_block_sota_net.json", folder / "naf_block_sota.bin")
    model = simplify(folder / "naf_block_sota.onnx")
    [given] = model.graph.input
    shape = [dim.dim_value for dim in given.type.tensor_type.shape.dim]
    feed = {given.name: np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)}
    quantized = calibrate(model, [feed], precision="w8a8", recipe="fast", weight_scheme="per_tensor")
    files = write_files(lower(quantized, name="naf"), tmp_path)
    ours = read_graph(files["net"], files["weights"])

    def weights(graph):
        found = [graph.tensors[node.inputs[1]] for node in graph.nodes if node.type.endswith("Conv2d")]
        return [(weight.dtype, weight.shape, weight.encoding, weight.data.tobytes()) for weight in found]

    assert len(weights(theirs)) == 9
    assert weights(ours) == weights(theirs)


@pytest.mark.slow
def test_the_converters_own_files_are_read(test_data):
    folder = test_data / "reference/converter/naf_block"
    graph = read_graph(folder / "naf_block_sota_net.json", folder / "naf_block_sota.bin")
    assert graph.name == "naf_block_sota"
    assert {"ElementWiseBinary", "PoolAvg2d"} <= {node.type for node in graph.nodes}
    assert graph.inputs[0].source.shape == (1, 4, 512, 512)
    assert all(t.data.shape == t.shape for t in graph.tensors.values() if t.role is Role.CONSTANT)


def test_a_net_json_given_by_path_finds_its_weights_beside_it(tmp_path):
    files = write_files(conv_graph()[0], tmp_path)
    info = run_compile_stage(tmp_path / "out", [Artifact({"graph": files["net"]})])
    assert info["graphs"][0]["name"] == "net"
