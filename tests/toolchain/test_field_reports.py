"""What has gone wrong for people who put models on HTP, each as a small case.

A test's docstring names the public GitHub thread. Each must give the right result, or an early, clear error.
"""

import functools
import json
import platform
import shutil

import numpy as np
import onnx
import pytest

from htpforge import OptionError, Planned, UserError
from htpforge.cli import main
from htpforge.errors import BuildWarning
from htpforge.graph.simplify import simplify
from htpforge.paddle.convert import convert
from htpforge.qnn.compile.compiler import compile_graphs
from htpforge.qnn.compile.target import check_target
from htpforge.qnn.graph import DataType
from htpforge.qnn.lowering import lower
from htpforge.qnn.sdk.process import Worker
from htpforge.quant.calibrate import calibrate
from htpforge.runners.emulator import Emulator, emulate
from htpforge.runtime import cpu_session
from htpforge.samples.store import write_samples
from support import REPO
from support.models import noise, onnx_model, sqnr_db
from support.toolchain import compile_files, conv_graph

TWO_MATMULS = (
    "(float[4,8] x) => (float[4,8] y) {[first] h = MatMul(x, a) t = Tanh(h) [second] y = MatMul(t, b)}"
)


uniform = functools.partial(noise, uniform=True)


def lowered(model, feeds, **options):
    return lower(calibrate(simplify(model), feeds, **{"recipe": "fast", **options}), name="case")


def emulated_db(model, graph, feed, soc="SM8650"):
    [expected] = cpu_session(model).run(None, feed)
    [found] = emulate(graph, [feed], soc=soc)[0].values()
    return sqnr_db(expected, found)


def plan(soc, precision, **options):
    return check_target(
        {"soc": soc, **options}, [Planned("calibrate", "calibrate", {"precision": precision})]
    )


def test_a_runtime_older_than_the_compiler_is_named_as_the_cause(tmp_path, monkeypatch):
    """qualcomm/ai-hub-apps#148. test_libraries.py does the same with a real older runtime."""
    with pytest.raises(OptionError, match="asks for QNN 2.31, but the installed"):
        plan("SM8650", "w8a16", qnn_version="2.31")
    info = compile_files(tmp_path, conv_graph()[0])
    monkeypatch.setattr(Worker, "release", lambda self: "2.31.0")
    with pytest.raises(UserError, match="loads only on a runtime at least as new; this one is 2.31.0"):
        Emulator(tmp_path / "context.bin", info)


def test_a_binary_says_which_chip_it_is_for(tmp_path, capsys):
    """pytorch/executorch#4973: built for v75, loaded on a v73 phone."""
    for soc, arch in (("SM8650", "v75"), ("SM8550", "v73")):
        (tmp_path / "any.bin").write_bytes(compile_graphs([conv_graph()[0]], soc=soc))
        main(["inspect", "--json", str(tmp_path / "any.bin")])
        found = json.loads(capsys.readouterr().out)
        assert (found["soc"], found["arch"]) == (soc, arch)


def test_a_float_model_for_qcs6490_is_told_to_quantize():
    """qualcomm/ai-hub-models#95"""
    with pytest.raises(OptionError, match="QCS6490 has no fp16 support.*\nUse w8a16"):
        plan("QCS6490", "fp16")


def test_sm8350_refuses_fp16_and_16_bit_weights_in_plain_words():
    """microsoft/onnxruntime#21848"""
    with pytest.raises(OptionError, match="SM8350 has no fp16 support"):
        plan("SM8350", "fp16")
    with pytest.raises(OptionError, match=r"no 16-bit weights \(they need v73\)"):
        plan("SM8350", "w16a16")


def test_fp16_goes_by_chip_and_not_by_architecture():
    """alibaba/MNN#4781. Its SM7635 is not in the table, and is not taken for another v73 chip."""
    assert plan("SM8550", "fp16", arch="v73")["soc"] == "SM8550"
    with pytest.raises(OptionError, match="SM7675 has no fp16 support"):
        plan("SM7675", "fp16", arch="v73")
    with pytest.raises(OptionError, match="Unknown SoC 'SM7635'"):
        plan("SM7635", "fp16")


def test_blocks_that_htp_lacks_are_not_changed_in_silence():
    """qualcomm/ai-hub-models#280"""
    model = onnx_model(
        """(float[1,32,2,2] x) => (float[1,4,2,2] y) {
            xq = QuantizeLinear(x, s, z)
            xd = DequantizeLinear(xq, s, z)
            w = DequantizeLinear<axis = 1, block_size = 16>(blocks, scales)
            c = Conv(xd, w)
            yq = QuantizeLinear(c, s, z)
            y = DequantizeLinear(yq, s, z)
        }""",
        s=np.float32(0.1),
        z=np.uint8(128),
        scales=np.abs(uniform(4, 2, 1, 1)),
    )
    blocks = onnx.helper.make_tensor("blocks", onnx.TensorProto.INT4, (4, 32, 1, 1), [1, -2] * 64)
    model.graph.initializer.append(blocks)
    with pytest.warns(BuildWarning, match="its blocks are not LPBQ"):
        lowered(model, None, precision="keep")


def test_a_misspelt_override_is_an_error():
    """qualcomm/aimet#4090"""
    model = onnx_model(TWO_MATMULS, a=uniform(8, 8), b=uniform(8, 8, seed=1))
    with pytest.raises(UserError, match="(?s)secnod.*second"):
        lowered(model, [{"x": uniform(4, 8)}], precision="w8a8", overrides={"secnod": {"precision": "fp16"}})


def test_an_fp16_layer_stays_fp16_among_quantized_ones():
    """qualcomm/aimet#4102"""
    model, feed = onnx_model(TWO_MATMULS, a=uniform(8, 8), b=uniform(8, 8, seed=1)), {"x": uniform(4, 8)}
    graph = lowered(model, [feed], precision="w8a8", overrides={"second": {"precision": "fp16"}})
    layers = [node for node in graph.nodes if node.type in ("FullyConnected", "MatMul", "Conv2d")]
    first, second = (
        {graph.tensors[name].dtype for name in node.inputs[:2] + node.outputs} for node in layers
    )
    assert all(dtype.is_quantized for dtype in first)
    assert second == {DataType.FLOAT_16}
    assert emulated_db(model, graph, feed) > 28


def test_a_huge_negative_mask_does_not_flatten_a_softmax():
    """microsoft/winml-cli#179"""
    model = onnx_model(
        """(float[1,2,8,8] logits, float[1,1,1,8] mask) => (float[1,2,8,8] y) {
            hidden = Sub(one, mask)
            penalty = Mul(hidden, huge)
            masked = Add(logits, penalty)
            y = Softmax<axis = -1>(masked)
        }""",
        one=np.float32(1),
        huge=np.finfo(np.float32).min,
    )
    feed = {"logits": 4 * uniform(1, 2, 8, 8), "mask": np.float32([[[[1, 1, 1, 1, 1, 0, 0, 0]]]])}
    assert emulated_db(model, lowered(model, [feed], precision="w8a16"), feed) > 35


def test_a_linear_layer_on_a_rank_3_input_is_not_permuted():
    """qualcomm/qidk#44"""
    body = "(float[1,128,8] x) => (float[1,128,8] y) {h = MatMul(x, w) y = Add(h, b)}"
    model, feed = onnx_model(body, w=uniform(8, 8), b=uniform(8)), {"x": uniform(1, 128, 8)}
    assert emulated_db(model, lowered(model, [feed], precision="w8a16"), feed) > 40


def test_a_colour_ramp_comes_through_an_identity_convolution():
    """qualcomm/qidk#66. Equal dimensions hide a wrong layout from every shape check."""
    body = "(float[1,3,3,3] x) => (float[1,3,3,3] y) {y = Conv(x, w)}"
    model = onnx_model(body, w=np.eye(3, dtype="f").reshape(3, 3, 1, 1))
    feed = {"x": np.linspace(0, 1, 27, dtype="f").reshape(1, 3, 3, 3)}
    [result] = emulate(lowered(model, [feed], precision="w8a8"), [feed])
    np.testing.assert_allclose(result["y"], feed["x"], atol=1 / 255)


def test_a_symbolic_height_is_refused_before_it_can_fall_back_to_the_cpu():
    """microsoft/onnxruntime#22439"""
    body = "(float[1,3,height,8] x) => (float[1,3,height,8] y) {y = Conv(x, w)}"
    with pytest.raises(UserError, match="(?s)height.*shapes"):
        simplify(onnx_model(body, w=uniform(3, 3, 1, 1)))


def test_every_free_dimension_is_listed():
    """microsoft/Olive#1558"""
    body = "(float[batch,rows] a, float[inner,columns] b) => (float[batch,columns] y) {y = MatMul(a, b)}"
    with pytest.raises(UserError) as raised:
        simplify(onnx_model(body))
    assert all(word in str(raised.value) for word in ("batch", "rows", "inner", "columns", "shapes"))


def test_an_int64_input_needs_no_flag():
    """qualcomm/ai-hub-models#68"""
    model = onnx_model("(int64[1,4] ids) => (float[1,4,8] y) {y = Gather(table, ids)}", table=uniform(10, 8))
    feed = {"ids": np.array([[9, 0, 3, 3]])}
    graph = lowered(model, [feed], precision="w8a16")
    assert graph.inputs[0].dtype is DataType.INT_32
    assert emulated_db(model, graph, feed) > 40


def test_gelu_spelt_with_erf_runs_as_one_op():
    """microsoft/onnxruntime#26417"""
    model = onnx_model(
        """(float[4,8] x) => (float[4,8] y) {
            scaled = Div(x, root) error = Erf(scaled) gate = Add(error, one)
            twice = Mul(x, gate) y = Mul(twice, half)
        }""",
        root=np.float32(2**0.5),
        one=np.float32(1),
        half=np.float32(0.5),
    )
    feed = {"x": 3 * uniform(4, 8)}
    graph = lowered(model, [feed], precision="w8a16")
    assert len(graph.nodes) == 1
    assert emulated_db(model, graph, feed) > 40


def test_an_architecture_that_contradicts_the_chip_is_refused():
    """qualcomm/aimet#4019"""
    with pytest.raises(OptionError, match="SM8650 has HTP architecture v75, but arch says v73"):
        plan("SM8650", "w8a16", arch="v73")


def test_an_unsupported_host_is_named_and_not_an_import_error(monkeypatch):
    """qualcomm/qidk#33, qualcomm/ai-hub-models#97"""
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(UserError, match="need Linux on x86-64"):
        compile_graphs([conv_graph()[0]], soc="SM8650")


def test_an_ir_version_newer_than_the_runtimes_is_folded_all_the_same():
    """PaddlePaddle/PaddleOCR#15357"""
    model = onnx_model("(float[2] x) => (float[2] y) {c = Add(k, k) y = Mul(x, c)}", k=np.float32([1, 2]))
    model.ir_version = onnx.IR_VERSION
    static = simplify(model)
    assert (static.ir_version, [node.op_type for node in static.graph.node]) == (10, ["Mul"])


def test_a_paddle_3_export_needs_no_pdmodel(tmp_path):
    """PaddlePaddle/PaddleOCR#15146"""
    for name in ("inference.json", "inference.pdiparams"):
        shutil.copy(REPO / "examples/rotation/model" / name, tmp_path)
    assert "Conv" in {node.op_type for node in convert(tmp_path).graph.node}


def test_very_uneven_depthwise_channels_keep_their_accuracy(tmp_path):
    """OpenPPL/ppq#419. The weights span four decades, and the next layer needs every channel."""
    gains = np.logspace(-2, 2, 8, dtype="f")
    model = onnx_model(
        """(float[1,8,8,8] x) => (float[1,4,6,6] y) {
            d = Conv<group = 8>(x, depthwise) r = Relu(d) y = Conv(r, pointwise)
        }""",
        depthwise=uniform(8, 1, 3, 3) * gains[:, None, None, None],
        pointwise=uniform(4, 8, 1, 1) / gains[None, :, None, None],
    )
    *feeds, held_out = ({"x": uniform(1, 8, 8, 8, seed=seed)} for seed in range(9))
    calibration = write_samples(tmp_path, ["x"], [("noise", feed) for feed in feeds], []).calibration
    assert (
        emulated_db(model, lowered(model, calibration, precision="w8a16", recipe="accurate"), held_out) > 25
    )
