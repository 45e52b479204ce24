import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from htpforge import UserError
from htpforge.errors import BuildWarning
from htpforge.graph.simplify import simplify
from support.graph import assert_static, model, ops, random_feed, run, simplified
from support.models import sqnr_db

MS = "com.microsoft."
X, Y = "x, xs, xz", "ys, yz"
RNG = np.random.default_rng(0)
CONSTANTS = {
    "xs": 0.02,
    "xz": np.uint8(120),
    "ys": 0.031,
    "yz": np.uint8(100),
    "signed": np.int8(3),
    "ws": [0.001, 0.002, 0.003, 0.0015],
    "wz": np.zeros(4, np.int8),
    "one": 0.002,
    "zero": np.int8(0),
    # Weights of seven bits, which no processor's integer kernel saturates on.
    "kernel": RNG.integers(-63, 64, (4, 4, 3, 3)).astype(np.int8),
    "matrix": RNG.integers(-63, 64, (4, 4)).astype(np.int8),
    "bias": RNG.integers(-9999, 9999, 4).astype(np.int32),
    "other": RNG.integers(0, 256, (4, 1, 1)).astype(np.uint8),
    "choice": np.array([True, False, True, False]),
    "fine": 1 / 256,
    "none": np.uint8(0),
}


def operator(node, shape=(1, 4, 4, 4), kind="uint8"):
    return model(f"{kind}{list(shape)} x", f"[layer] y = {node}", **CONSTANTS)


def assert_qdq(proto):
    """Every op but Q and DQ works on floats."""
    assert_static(proto)
    graph = proto.graph
    types = {v.name: v.type.tensor_type.elem_type for v in [*graph.value_info, *graph.output]}
    for node in graph.node:
        assert node.op_type == "QuantizeLinear" or types[node.output[0]] == onnx.TensorProto.FLOAT, node.name


@pytest.mark.parametrize(
    ("node", "plain"),
    [
        (f"QLinearConv<pads=[1,1,1,1]>({X}, kernel, ws, wz, {Y}, bias)", "Conv"),
        (f"QLinearConv<strides=[2,1]>({X}, kernel, one, zero, {Y})", "Conv"),
        (f"{MS}QLinearConv<channels_last=1>({X}, kernel, ws, wz, {Y}, bias)", "Conv"),
        (f"QLinearMatMul({X}, matrix, ws, wz, {Y})", "MatMul"),
        (f"{MS}QLinearAdd({X}, other, ys, yz, {Y})", "Add"),
        (f"{MS}QLinearMul({X}, other, fine, none, {Y})", "Mul"),
        (f"{MS}QLinearSigmoid({X}, fine, none)", "Sigmoid"),
        (f"{MS}QLinearLeakyRelu<alpha=0.2>({X}, {Y})", "LeakyRelu"),
        (f"{MS}QLinearConcat<axis=1>({Y}, {X}, x, ys, xz)", "Concat"),
        (f"{MS}QLinearSoftmax<axis=1, opset=13>({X}, fine, none)", "Softmax"),
        (f"{MS}QLinearSoftmax<axis=2, opset=11>({X}, fine, none)", "Softmax"),
        (f"{MS}QLinearWhere(choice, {X}, other, fine, xz, {Y})", "Where"),
        (f"{MS}QLinearAveragePool<kernel_shape=[3,2], pads=[1,0,1,0]>({X}, {Y})", "AveragePool"),
        (f"{MS}QLinearAveragePool<kernel_shape=[3,2], channels_last=1>({X}, {Y})", "AveragePool"),
        (f"{MS}QLinearGlobalAveragePool({X}, {Y})", "GlobalAveragePool"),
        (f"{MS}QLinearGlobalAveragePool<channels_last=1>({X}, {Y})", "GlobalAveragePool"),
    ],
)
def test_a_quantized_operator_is_read_to_within_one_step(node, plain):
    source = operator(node)
    result, feed = simplify(source), random_feed(source)
    assert_qdq(result)
    assert [node.name for node in result.graph.node if node.op_type == plain] == ["layer"]
    (expected,), (actual,) = run(source, feed), run(result, feed)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    "node", ["QLinearMul(x, xs, ?, other, fine, ?, ys, ?)", "QLinearSigmoid(x, xs, ?, fine, ?)"]
)
def test_a_zero_point_that_is_left_out_is_zero(node):
    explicit = operator(MS + node.replace("?", "none"))
    implicit = operator(MS + node.replace(", ?)", ")").replace("?", ""))
    feed = random_feed(explicit)
    assert np.abs(run(simplify(implicit), feed)[0].astype(int) - run(explicit, feed)[0]).max() <= 1


@pytest.mark.parametrize("output", ["", f", {Y}"])
@pytest.mark.parametrize("options", ["", "<transB=1, alpha=0.5>"])
def test_qgemm_is_read_with_a_float_or_a_quantized_output(options, output):
    source = operator(f"{MS}QGemm{options}({X}, matrix, ws, wz, bias{output})", shape=(3, 4))
    simplified(source, tolerance=1 / 100 if output else 1e-5)


@pytest.mark.parametrize("pool", ["QLinearGlobalAveragePool", "QLinearAveragePool<kernel_shape=[4]>"])
def test_a_pool_with_no_output_zero_point_keeps_its_inputs_type(pool):
    result = simplify(operator(f"{MS}{pool}(x, xs, signed, xs)", shape=(1, 1, 4), kind="int8"))
    (actual,) = run(result, {"x": np.array([[[-10, -20, -30, -40]]], np.int8)})
    assert actual.dtype == np.int8 and actual.item() == -25 - 3


@pytest.mark.parametrize("pool", ["QLinearGlobalAveragePool", "QLinearAveragePool<kernel_shape=[2,2]>"])
@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        (f"{X}, {Y}", {"shape": (4, 4)}, "rank 3 or more"),
        ("x, xs, , ys", {"kind": "uint16"}, "8-bit input"),
        (f"{X}, ys, signed", {}, "output zero point of type int8"),
        (f"x, xs, signed, {Y}", {}, "zero point of type int8"),
    ],
)
def test_a_pool_refuses_what_it_is_not_defined_for(pool, inputs, options, words):
    with pytest.raises(UserError, match=f"node layer.*{words}"):
        simplify(operator(f"{MS}{pool}({inputs})", **options))


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape=[2,2]>(q)",
        "Pad(q, pads)",
        "Pad(q, pads, yz)",
        "Clip(q, yz)",
        "Concat<axis=0>(q, q)",
    ],
)
def test_an_op_on_the_integers_themselves_is_wrapped_exactly(node):
    body = f"q = QuantizeLinear({X}) m = {node} t = Transpose(m) y = DequantizeLinear(t, xs, xz)"
    assert_qdq(simplified(model("float[1,2,3,4] x", body, pads=[0, 0, 1, 1] * 2, **CONSTANTS), tolerance=0))


def test_weights_that_are_quantized_in_the_graph_become_integers():
    body = """q = QuantizeLinear<axis=0>(w, ws, wz) d = DequantizeLinear<axis=0>(q, ws, wz) t = Transpose(d)
              m = MatMul(x, t) y = Mul(m, ys)"""
    result = simplified(model("float[2,3] x", body, w=RNG.normal(0, 0.1, (4, 3)), **CONSTANTS))
    assert ops(result) == ["DequantizeLinear", "MatMul", "Mul"]


def test_the_sixteen_bit_ops_of_older_opsets_become_standard_ones():
    body = f"q = {MS}QuantizeLinear(x, xs, wide) y = {MS}DequantizeLinear(q, xs, wide)"
    assert_qdq(simplified(model("float[9] x", body, opset=17, xs=1e-3, wide=np.uint16(30000)), tolerance=0))


@pytest.fixture
def float_file(tmp_path):
    body = """c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) p = MaxPool<kernel_shape=[2,2]>(r) s = Sigmoid(p)
              m = Mul(p, s) a = Add(m, p) j = Concat<axis=1>(a, s) g = GlobalAveragePool(j)
              f = Reshape(g, flat) h = Gemm(f, v, d) y = MatMul(h, u)"""
    weights = {"w": (4, 3, 3, 3), "b": (4,), "d": (4,), "v": (8, 4), "u": (4, 4), "flat": [1, 8]}
    onnx.save(
        model("float[1,3,6,6] x", body, outputs="float[1,4] y", opset=17, **weights), tmp_path / "float.onnx"
    )
    return tmp_path / "float.onnx"


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_what_onnx_runtimes_quantizer_makes_keeps_its_weights_and_results(float_file, form):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([random_feed(onnx.load(float_file))])

        def get_next(self):
            return next(self.feeds, None)

    path = float_file.with_name("quantized.onnx")
    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        float_file, path, Samples(), quant_format=quantization.QuantFormat[form], **options
    )
    source = onnx.load(path)
    result = simplified(source, tolerance=0.02)
    assert_qdq(result)
    kept = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    weights = [tensor for tensor in source.graph.initializer if tensor.name.endswith("_quantized")]
    assert len(weights) >= 4
    for tensor in weights:
        np.testing.assert_array_equal(kept[tensor.name], onnx.numpy_helper.to_array(tensor), strict=True)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization_gets_float_weights_and_a_warning(float_file, per_channel):
    path = float_file.with_name("dynamic.onnx")
    quantization.quantize_dynamic(
        float_file, path, per_channel=per_channel, weight_type=quantization.QuantType.QUInt8
    )
    with pytest.warns(BuildWarning, match="restored to float"):
        result = simplify(path)
    feed = random_feed(result)
    assert not [op for op in ops(result) if "Quant" in op or "Integer" in op]
    assert sqnr_db(run(onnx.load(float_file), feed)[0], run(result, feed)[0]) > 30
