import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge.qnn.lowering import lower, walk
from htpforge.runners.emulator import emulate
from support.lowering import build, db_by_output, ints, op, op_types, quantized, real, run_float, weights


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
        patch.setattr(walk, "SPEEDUPS", [])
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


@pytest.mark.parametrize("soc", ["SM8650", "SM8350"])
def test_constants_for_each_channel_of_a_feature_map_become_a_layer(soc):
    def layer():
        return op("HardSwish", op("Conv", real(1, 8, 9, 10), weights(24, 8, 1, 1)))

    gains, shifts = (np.linspace(-2, 3, 24, dtype="f").reshape(24, 1, 1) / size for size in (1, 5))
    cases = {
        "shift": op("Add", layer(), shifts),
        "gain": op("Mul", layer(), gains),
        "both": op("Add", op("Mul", layer(), -0.3), shifts),
        "clipped": op("Relu", op("Add", layer(), -0.3)),
    }
    pooled = {name: op("MaxPool", x, kernel_shape=[2, 2]) for name, x in cases.items()}
    graph, faster, plain = both_ways(pooled, "w8a8", soc)
    assert [op_types(graph).count(x) for x in ("ElementWiseBinary", "DepthWiseConv2d")] == [2, 3]
    assert all(faster[name] > plain[name] - 0.5 for name in plain), (faster, plain)


@pytest.mark.parametrize("soc", ["SM8650", "SM8350"])
@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_attention_needs_no_row_minimum_and_no_split(precision, soc):
    def masked(places, margin=-20.0):
        x = real(3, 10, 10, low=-6.0, high=6.0)
        return op("Softmax", op("Where", places, op("Add", op("ReduceMin", x, np.array([-1])), margin), x))

    parts = op("Reshape", op("MatMul", real(10, 16), weights(16, 36)), np.array([10, 3, 4, 3]))
    cases = {
        "padding": masked(op("Greater", real(1, 1, 10), 0.3)),
        "causal": masked(~np.tri(10, dtype=bool)),
        "closed rows": masked(op("Greater", real(1, 10, 1), 0.3)),
        "no mask": masked(np.tri(10, dtype=bool), -1.0),
        "parts": op("Split", parts, axis=1, num_outputs=3, outputs=3),
    }
    graph, faster, plain = both_ways(cases, precision, soc)
    assert [op_types(graph).count(x) for x in ("ReduceMin", "Split", "FullyConnected")] == [1, 0, 3]
    assert all(faster[name] > min(plain[name] - 0.5, 70) for name in plain), (faster, plain)


@settings(max_examples=8)
@given(
    st.sampled_from([6, 8, 12, 16]),
    st.sampled_from([(3, 1), (3, 0), (4, 1), (5, 2), (2, 0)]),
    st.sampled_from([[1, 1], [2, 2], [1, 2]]),
    st.sampled_from([(3, 1), (5, 1), (3, 2)]),
    st.sampled_from(["SM8650", "SM8350"]),
)
def test_any_narrow_stem_runs_on_packed_pixels(channels, window, strides, inner, soc):
    (size, before), (taps, dilation) = window, inner
    pads = [before] * 2 + [max(size - stride - before, 0) for stride in strides]
    picture = real(1, 3, 84 * strides[0], 80 * strides[1])
    x = op("Conv", picture, weights(channels, 3, size, size), weights(channels), strides=strides, pads=pads)
    spread = {"pads": [taps // 2 * dilation] * 4, "dilations": [dilation] * 2, "group": channels}
    x = op("Add", x, op("HardSwish", op("Conv", x, weights(channels, 1, taps, taps), **spread)))
    x = op("MaxPool", op("Conv", x, weights(24, channels, 1, 1)), kernel_shape=[2, 2], strides=[2, 2])
    graph, faster, plain = both_ways({"y": x}, "w8a8", soc)
    assert "DepthWiseConv2d" not in op_types(graph)
    assert faster["y:0"] > plain["y:0"] - 0.3


@pytest.mark.parametrize("soc", ["SM8350", "SM8450", "SM8550", "SM8650", "SM8750", "SM8850"])
def test_a_large_16_bit_table_is_read_byte_by_byte_with_the_same_result(soc):
    cases = {
        "tokens": op("Gather", weights(4200, 128, low=-0.7, high=2.0), ints(1, 40, low=-4200, high=4199)),
        "one": op("Gather", weights(5400, 100, low=-3.0, high=0.0), ints(1, high=5399)),
        "summed": op("Add", op("Gather", weights(9000, 60), ints(2, 33, high=8999)), real(60)),
        "small": op("Gather", weights(300, 128), ints(5, high=299)),
    }
    graph, faster, plain = both_ways(cases, "w8a16", soc)
    assert op_types(graph).count("Gather") == 7
    assert all(faster[name] > plain[name] - 0.1 for name in plain), (faster, plain)


@settings(max_examples=8)
@given(
    st.sampled_from(
        [(7, 2, 3), (5, 2, 2), (6, 2, 2), (7, 4, 3), (5, 3, 1), (14, 14, 0), (16, 16, 0), (8, 4, 0)]
    ),
    st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(4, 12), st.integers(4, 12)),
    st.sampled_from([8, 40, 64]),
    st.sampled_from([[2, 2], [1, 2], [2, 1], [3, 3]]),
    st.sampled_from(["SM8650", "SM8350", "SM8750"]),
)
def test_a_16_bit_stem_and_shortcut_need_no_stride(window, sizes, channels, strides, soc):
    (size, stride, pad), (batch, depth, rows, columns) = window, sizes
    picture, kernel = (
        real(batch, depth, rows * stride, columns * stride),
        weights(channels, depth, size, size),
    )
    x = op("Relu", op("Conv", picture, kernel, weights(channels), strides=[stride] * 2, pads=[pad] * 4))
    main = op("Conv", x, weights(24, channels, 3, 3), strides=strides, pads=[1] * 4)
    shortcut = op("Conv", x, weights(24, channels, 1, 1), weights(24), strides=strides)
    graph, faster, plain = both_ways({"block": op("Add", main, shortcut)}, "w8a16", soc)
    assert {"SpaceToDepth", "StridedSlice"} <= set(op_types(graph))
    assert faster["block:0"] > max(plain["block:0"] - 0.1, 40)
