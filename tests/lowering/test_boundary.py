"""Inputs and outputs of unusual kinds, and what is refused."""

import numpy as np
import onnx
import pytest

from htpforge import UserError
from htpforge.errors import BuildWarning
from htpforge.qnn.lowering import lower
from htpforge.runners.emulator import emulate
from support.lowering import build, db_by_output, flags, ints, op, real, rounded, run_float, weights


def parsed(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> net {text}')
    return onnx.shape_inference.infer_shapes(model)


def refusal(model):
    with pytest.raises(UserError) as caught:
        lower(model, name="net")
    return caught.value


def test_outputs_may_be_inputs_constants_or_each_other_and_keep_their_order():
    model = parsed("""(float[2,3] x, float[2,3] "a;b")
        => (float[2,3] z, float[2,3] y, float[2,3] x, float[2] c, float[2,3] same)
        <float[2] c = {1, 2}> { y = Add(x, "a;b")  z = Neg(y)  same = Identity(y) }""")
    graph = lower(model, name="net")
    assert [tensor.source.name for tensor in graph.outputs] == ["z", "y", "x", "c", "same"]
    assert [tensor.name for tensor in graph.inputs] == ["x", "a_b"]
    feeds = [{"x": weights(2, 3), "a;b": weights(2, 3, low=0.0)}]
    assert min(db_by_output(run_float(model, feeds), emulate(graph, feeds)).values()) > 55


def test_an_input_that_nothing_needs_does_not_stop_the_graph():
    model = parsed("(float[2,3] x, float[4] spare) => (float[2,3] y) { y = Neg(x)  dead = Abs(spare) }")
    feeds = [{"x": weights(2, 3), "spare": weights(4)}]
    assert db_by_output(run_float(model, feeds), emulate(lower(model, name="net"), feeds))["y"] > 55


def test_all_unsupported_nodes_are_reported_at_once_by_name():
    first = op("Relu", op("Det", op("Reshape", op("Cosh", op("Cosh", real(1, 2, 4, 4))), [1, 2, 2, 2, 2, 2])))
    error = refusal(
        build({"y": op("MaxPool", first, kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 0, 1, 0])})[0]
    )
    assert error.message.splitlines() == [
        "4 nodes cannot be lowered to QNN:",
        "  Cosh 'y/0', 'y/1': htpforge has no lowering for this op.",
        "  Det 'y/3': htpforge has no lowering for this op.",
        "  MaxPool 'y/5': HTP's pools are 1-D or 2-D, without dilation.",
    ]
    assert "`outputs`" in error.fix and "`backend: ort`" in error.fix


def test_an_op_with_a_shape_that_depends_on_data_is_named_and_its_readers_are_not():
    error = refusal(parsed("(float[4] x) => (int64[1,N] y) { at = NonZero(x)  y = Neg(at) }"))
    assert error.message.splitlines()[1:] == ["  NonZero 'at': htpforge has no lowering for this op."]


def test_blocks_that_htp_lacks_get_8_bits_and_a_warning():
    kernel = op(
        "DequantizeLinear", STEPS, np.float32([0.01, 0.02, 0.03, 0.04]).reshape(2, 2, 1, 1), block_size=2
    )
    model, feeds = build({"y": quantized_conv(kernel)})
    with pytest.warns(BuildWarning, match="its blocks are not LPBQ"):
        graph = lower(model, name="net")
    np.testing.assert_allclose(emulate(graph, feeds)[0]["y:0"], run_float(model, feeds)[0]["y:0"], atol=0.11)


def quantized_conv(kernel):
    return rounded(op("Conv", rounded(real(1, 4, 2, 2), 0.02, np.uint8(128)), kernel), 0.1, np.uint8(128))


STEPS = np.ones((2, 4, 1, 1), np.int8)


@pytest.mark.parametrize(
    ("root", "reason"),
    [
        (
            quantized_conv(op("DequantizeLinear", STEPS, np.ones(4, "f"), axis=1)),
            "one for each output channel",
        ),
        (
            quantized_conv(op("DequantizeLinear", STEPS, np.ones(2, "f"), np.int8([1, 0]), axis=0)),
            "only if they are symmetric",
        ),
        (quantized_conv(op("DequantizeLinear", STEPS, 0.0)), "above zero"),
        (rounded(op("Neg", real(1, 2)), np.float32([1, 2]), np.uint8([0, 0])), "one scale for an activation"),
        (op("DequantizeLinear", op("QuantizeLinear", real(2), 0.1), 0.2), "differ from those"),
        (op("Mul", real(4), 1e6), "beyond fp16"),
        (op("Add", ints(4), np.int64(2**40)), "beyond int32"),
        (op("Gather", real(4, 2), [7]), "out of range"),
        (op("Slice", real(4), [2], [2]), "empty"),
        (op("Neg", real(2, 2, 2, 2, 2, 2)), "its rank is 6"),
        (op("MaxPool", real(1, 1, 4), kernel_shape=[2], outputs=2), "extra output"),
        (
            op("LSTM", real(2, 1, 3), weights(1, 8, 3), weights(1, 8, 2), hidden_size=2, clip=1.0),
            "attribute clip",
        ),
        (op("MatMul", ints(2, 2), ints(2, 2)), "integer matrices"),
        (op("MaxPool", ints(1, 1, 4, dtype="uint8"), kernel_shape=[2]), "PoolMax2d takes no integers"),
        (op("ReduceMean", ints(4)), "ReduceMean takes no integers"),
        (op("ReduceL2", ints(4)), "Sqrt takes no integers"),
        (op("GatherElements", flags(4), ints(2, high=3)), "takes no booleans"),
        (op("Gather", real(4, 2), np.zeros(0, np.int64)), "is empty"),
        (op("Neg", weights(4)), "no graph without an input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_htp_cannot_do_is_refused_with_the_reason(root, reason):
    assert reason in refusal(build({"y": root})[0]).message


def test_signs_and_least_places_of_integers():
    model, feeds = build({"sign": op("Sign", ints(3, 8, low=-9)), "at": op("ArgMin", ints(5, 8, low=-3))})
    np.testing.assert_equal(emulate(lower(model, name="net"), feeds), run_float(model, feeds))


def test_a_free_dimension_is_refused():
    assert "'x' is not known" in refusal(parsed("(float[N] x) => (float[N] y) { y = Neg(x) }")).message
