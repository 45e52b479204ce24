"""model_aligned.onnx, from the stage and from the command."""

import json

import numpy as np
import onnx
import pytest

from htpforge import Context
from htpforge.api import Artifact
from htpforge.cli import main
from htpforge.qnn.formats.files import read_graph
from htpforge.stages.qnn_codegen import qnn_codegen
from support.lowering import build, ints, op, quantized, real, run_float, weights


def run_stage(folder, precision="fp16", io_layout="channel_last"):
    """The float model, a feed and the stage's output files. The image is 1x3x3x3, so sizes tell nothing."""
    folder.mkdir(exist_ok=True)
    cases = {
        "image": op("Conv", real(1, 3, 3, 3), weights(3, 3, 1, 1)),
        "text": op("Gather", weights(10, 4), ints(2)),
    }
    model, feeds = build(cases)
    onnx.save(model, folder / "float.onnx")
    onnx.save(quantized(model, feeds, precision), folder / "qdq.onnx")
    inputs = {"model": folder / "qdq.onnx", "float_model": folder / "float.onnx"}
    artifacts = {name: [Artifact({"model": path})] for name, path in inputs.items()}
    options = {"graph_name": "net", "io_layout": io_layout}
    outputs = {
        name: folder / x.file for name, x in qnn_codegen.outputs.items() if not x.when or x.when(options)
    }
    qnn_codegen.run(Context(artifacts, options, outputs))
    return model, feeds[0], outputs


def ports(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    return [onnx.helper.printable_value_info(info) for info in (*model.graph.input, *model.graph.output)]


def as_converter(net, **image):
    """Rewrite our model_net.json with the names and keys that Qualcomm's converter has."""
    tensors = {}
    for name, entry in json.loads(net.read_text())["graph"]["tensors"].items():
        kept = {key: entry[key] for key in ("type", "data_type", "dims", "axis_format", "src_axis_format")}
        tensors[name.replace("/", "_").replace(":", "_")] = kept | (image if name == "image/in0" else {})
    net.write_text(json.dumps({"graph": {"tensors": tensors, "nodes": {}}}))


def align_command(folder):
    return main(
        ["align", str(folder / "float.onnx"), str(folder / "model_net.json"), "-o", str(folder / "out.onnx")]
    )


@pytest.mark.parametrize(("io_layout", "order"), [("channel_last", (0, 2, 3, 1)), ("source", (0, 1, 2, 3))])
def test_the_aligned_model_computes_the_float_model_in_the_binarys_layout(tmp_path, io_layout, order):
    model, feed, outputs = run_stage(tmp_path, io_layout=io_layout)
    given = {
        "image/in0": feed["image/in0"].transpose(order).astype(np.float16),
        "text/in0": feed["text/in0"].astype(np.int32),
    }
    (found,), (expected,) = run_float(onnx.load(outputs["aligned"]), [given]), run_float(model, [feed])
    np.testing.assert_allclose(found["image:0"], expected["image:0"].transpose(order), atol=5e-3)
    np.testing.assert_allclose(found["text:0"], expected["text:0"], atol=5e-3)


def test_the_aligned_model_has_the_binarys_types_and_only_gains_casts_and_transposes(tmp_path):
    _, _, outputs = run_stage(tmp_path, "w8a16")
    assert ports(outputs["aligned"]) == [
        "%image/in0[UINT16, 1x3x3x3]",
        "%text/in0[INT32, 2]",
        "%image:0[UINT16, 1x3x3x3]",
        "%text:0[UINT16, 2x4]",
    ]
    assert {node.op_type for node in onnx.load(outputs["aligned"]).graph.node} == {
        "Conv",
        "Gather",
        "Cast",
        "Transpose",
    }
    assert read_graph(outputs["net"], outputs["weights"]).name == "net"


def test_the_stage_gives_the_same_bytes_in_another_folder(tmp_path):
    first, second = (run_stage(tmp_path / name, "w8a8")[2] for name in ("one", "two"))
    assert [path.read_bytes() for path in first.values()] == [path.read_bytes() for path in second.values()]


def test_the_command_finds_tensors_by_the_converters_names_and_uses_its_recorded_layout(tmp_path):
    _, _, outputs = run_stage(tmp_path)
    as_converter(outputs["net"])
    assert align_command(tmp_path) == 0
    assert ports(tmp_path / "out.onnx") == ports(outputs["aligned"])
    nodes = onnx.load(tmp_path / "out.onnx").graph.node
    assert [node.attribute[0].ints for node in nodes if node.op_type == "Transpose"] == [
        [0, 3, 1, 2],
        [0, 2, 3, 1],
    ]


@pytest.mark.parametrize(
    ("image", "problem"),
    [
        ({"axis_format": "NOT_YET_DEFINED", "src_axis_format": "NOT_YET_DEFINED"}, "records no layout"),
        ({"dims": [1, 5, 5, 3]}, "does not fit [1, 5, 5, 3]"),
        ({"type": 1}, "output 'image_in0' is not one of the model's"),
    ],
)
def test_the_command_refuses_a_graph_that_does_not_tell_or_does_not_fit(tmp_path, capsys, image, problem):
    as_converter(run_stage(tmp_path)[2]["net"], **image)
    assert align_command(tmp_path) == 1
    assert problem in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()


def test_the_command_does_not_overwrite_the_model(tmp_path, capsys):
    model, net = tmp_path / "float.onnx", run_stage(tmp_path)[2]["net"]
    assert main(["align", str(model), str(net), "-o", str(model)]) == 1
    assert "would be overwritten" in capsys.readouterr().err
