import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge.qnn.lowering import lower, walk
from htpforge.runners.emulator import emulate
from support.lowering import build, db_by_output, op, op_types, quantized, real, run_float, weights


def shifted(number, shape=(1, 24, 9, 10)):
    return op("Add", op("HardSwish", real(*shape, low=-3.0, high=3.0)), number)


def depthwise(x, size=3, **attributes):
    return op(
        "Conv", x, weights(24, 1, size, size), weights(24), group=24, pads=[size // 2] * 4, **attributes
    )


def doubled(x, inputs, outputs):
    return op("ConvTranspose", x, weights(inputs, outputs, 2, 2), weights(outputs), strides=[2, 2])


def both_ways(cases, precision, soc="SM8650"):
    """The graph, and each output's SQNR against the float model with the rewrites and without."""
    model, feeds = build(cases)
    qdq = quantized(model, feeds, precision)
    graph = lower(qdq, name="cases")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walk, "SPEEDUPS", {})
        plain = lower(qdq, name="cases")
    return graph, *(db_by_output(run_float(model, feeds), emulate(g, feeds, soc=soc)) for g in (graph, plain))


@pytest.mark.parametrize("soc", ["SM8650", "SM8350"])
@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_the_rewrites_cost_no_accuracy(precision, soc):
    shared = shifted(-1.5)
    cases = {
        "depthwise": depthwise(shifted(-1.5), 5),
        "strided": depthwise(shifted(0.3), strides=[2, 2]),
        "dense": op("Conv", shifted(-0.7), weights(8, 24, 3, 3), pads=[0, 1, 2, 0], dilations=[1, 2]),
        "shared": op("Add", depthwise(shared), op("Conv", shared, weights(24, 24, 1, 1))),
        "head": op("Sigmoid", doubled(op("Relu", doubled(real(1, 8, 6, 5), 8, 6)), 6, 2)),
        "classes": op("Softmax", op("MatMul", real(1, 16, 8), weights(8, 1024))),
    }
    graph, faster, plain = both_ways(cases, precision, soc)
    types = op_types(graph)
    assert [types.count(x) for x in ("ElementWiseBinary", "Pad", "TransposeConv2d", "DepthToSpace")] == [
        1,
        4,
        0,
        1,
    ]
    assert [graph.tensors[n.inputs[0]].shape for n in graph.nodes if n.type == "Softmax"] == [(1, 2, 8, 1024)]
    assert all(faster[name] > plain[name] - 0.5 for name in plain), (faster, plain)


def test_a_sum_stays_where_its_encoding_clips_or_the_border_is_out_of_range():
    cases = {"clipped": depthwise(op("Relu", shifted(-0.1))), "far": depthwise(shifted(5.0))}
    graph, faster, plain = both_ways(cases, "w8a8")
    assert "Pad" not in op_types(graph) and faster == plain


@settings(max_examples=6)
@given(st.floats(-2.5, 0.3), st.sampled_from([1, 3, 5]), st.integers(1, 2), st.integers(1, 12))
def test_any_shift_before_a_depthwise_layer(number, size, stride, height):
    case = depthwise(shifted(np.float32(number), (1, 24, height, 9)), size, strides=[stride] * 2)
    _, faster, plain = both_ways({"y": case}, "w8a16")
    assert faster["y:0"] > min(plain["y:0"] - 0.5, 75)  # Above that, the luck of the bias's last bit decides.
