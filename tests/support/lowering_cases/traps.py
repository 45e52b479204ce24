"""Cases that give a wrong answer, with no error, if they are handed to HTP in the obvious way."""

import numpy as np

from support.lowering import flags, ints, op, positive, real, weights
from support.lowering_cases.common import IMAGE, image


def gated(x):
    return op(
        "Mul",
        x,
        op(
            "Clip",
            op("Conv", op("GlobalAveragePool", x), weights(6, 6, 1, 1), weights(6, low=1.0, high=2.0)),
            1.0,
            2.0,
        ),
    )


def part(x, axis, start, end):
    return op("Slice", x, [start], [end], [axis])


def rejoined(x, start, end, axes=(2, 3)):
    """A roll over two axes; or, if the parts overlap, a longer image."""
    for axis in axes:
        x = op("Concat", part(x, axis, start, 99), part(x, axis, 0, end), axis=axis)
    return x


def squares():
    return op("Reshape", op("MatMul", real(12, 4), weights(4, 3)), [1, 2, 2, 3, 3])


def with_itself(function, x):
    return function(x)


def stacked(first, second):
    return op("Concat", op("Neg", real(1, 8, first, 16)), op("Neg", real(1, 8, second, 16)), axis=2)


def batch_norm(x, channels):
    gain, variance = (weights(channels, low=0.5, high=1.5) for _ in range(2))
    return op("BatchNormalization", x, gain, weights(channels), weights(channels), variance)


def seam():
    return op("Concat", real(1, 18, 7, 16), real(1, 18, 19, 16), axis=2)


def shortcut(x, channels):
    main = op("Conv", x, weights(8, channels, 3, 3), strides=[2, 2], pads=[1] * 4)
    return op("Add", main, op("Conv", x, weights(8, channels, 1, 1), strides=[2, 2]))


TRAPS = {
    "rows into squares": squares(),
    "swish over tiles": with_itself(
        lambda x: op("Mul", x, op("Sigmoid", x)), op("Conv", real(1, 4, 12, 5), weights(8, 4, 1, 1))
    ),
    "shifted after a transposed": op(
        "Add",
        op("ConvTranspose", real(1, 9, 8, 6), weights(9, 12, 2, 2), weights(12), strides=[2, 2]),
        weights(12, 1, 1, low=-3.0, high=3.0),
    ),
    "transposed after a pad": op(
        "ConvTranspose",
        op("Pad", op("Neg", real(1, 34, 9, 2)), [0, 0, 1, 1, 0, 0, 2, 0], 0.5),
        weights(34, 3, 7, 3),
        group=2,
        pads=[3, 1, 3, 1],
    ),
    "strided and dilated groups": op(
        "Conv",
        real(1, 12, 40, 9),
        weights(64, 6, 3, 2),
        group=2,
        strides=[1, 3],
        dilations=[2, 2],
        pads=[1] * 4,
    ),
    "mean of a padded resize": op(
        "GlobalAveragePool",
        op(
            "Pad", op("Resize", real(4, 4, 8), None, np.float32([1, 1, 2]), mode="linear"), [0, 0, 1, 0, 0, 0]
        ),
    ),
    "9x9 window with a stride": op("Conv", real(1, 32, 12, 12), weights(4, 32, 9, 9), strides=[2, 2]),
    "strided over a deep input": op("Conv", real(1, 40, 17, 9), weights(8, 40, 3, 3), strides=[2, 2]),
    "arctangents that fill no whole vector": op(
        "Concat", *(op("Atan", op("Neg", real(144, 7))) for _ in range(2)), axis=0
    ),
    "narrow 2x2 depthwise": op("Conv", real(1, 4, 6, 4), weights(4, 1, 2, 2), group=4, strides=[2, 2]),
    "two taps with a stride": op("Conv", real(1, 8, 6, 7), weights(8, 1, 2, 1), group=8, strides=[2, 1]),
    "first quarter of nine rows": part(op("Neg", real(1, 9, 16)), 2, 0, 4),
    "choice after a sum of 8 rows": op("Where", flags(8, 9), op("Add", real(8, 9), real(8, 9)), real(8, 9)),
    "choice after a sum of 16 rows": op("Trilu", op("Add", real(16, 5), 0.5)),
    "clipped cosine": op("Clip", op("Cos", real(8, 40, low=-6.0, high=3.0)), -0.5, 0.3),
    "clipped arctangent": op("Clip", op("Atan", real(8, 40, low=-6.0, high=3.0)), -0.5, 0.3),
    "clipped running sum": op("Clip", op("CumSum", real(12, 7), np.array(1)), 0.1),
    "clipped sum of those before": op("Clip", op("CumSum", real(12, 7), np.array(1), exclusive=1), 0.1),
    "least of a group norm": op(
        "ReduceMin", op("GroupNormalization", real(2, 32, 4, 4), weights(32), weights(32), num_groups=4), [1]
    ),
    "window after a depthwise transposed": op(
        "Conv",
        op("ConvTranspose", real(1, 8, 8, 8), weights(8, 2, 3, 3), group=8, strides=[2, 2], pads=[1] * 4),
        weights(16, 1, 3, 3),
        group=16,
    ),
    "transposed on four channels": op(
        "ConvTranspose", real(1, 4, 8, 12), weights(4, 1, 5, 5), group=4, strides=[2, 2]
    ),
    "rectified logits": op(
        "Softmax", op("Relu", op("Mul", op("MatMul", real(1, 8, 10, 6), real(1, 8, 6, 12)), 0.3))
    ),
    "clipped logits": op(
        "Softmax", op("Clip", op("Mul", op("MatMul", real(1, 8, 10, 6), real(1, 8, 6, 12)), 0.3), -1.0, 1.0)
    ),
    "shifted left factor": op("MatMul", op("Add", positive(1, 24, 40), 1.5), real(1, 40, 8)),
    "shifted and scaled before a layer": op(
        "MatMul", op("Mul", op("Add", positive(1, 24, 40), 1.5), 0.5), weights(40, 8)
    ),
    "three sets of blocks": op(
        "Concat", *(op("DepthToSpace", real(1, 16, 7, 16), blocksize=2) for _ in range(3)), axis=1
    ),
    "scatter that replaces all": op(
        "Abs",
        op(
            "Where",
            flags(1, 4, 1, 1),
            op("ScatterElements", real(1, 4, 1, 1), np.zeros((1, 4, 1, 1), int), real(1, 4, 1, 1), axis=2),
            op("GlobalMaxPool", real(1, 4, 3, 3)),
        ),
    ),
    "batch norm over a seam": batch_norm(
        op("Concat", *(batch_norm(real(1, 9, 7, 12), 9) for _ in range(2)), axis=2), 9
    ),
    "group norm after a shift of each column": op(
        "GroupNormalization",
        op("Add", real(1, 16, 2, 16), weights(16, low=0.0, high=3.0)),
        weights(16, low=0.5, high=1.5),
        weights(16),
        num_groups=2,
    ),
    "rows of 288 values": op("Gather", real(14, 288), ints(40, high=13)),
    "row stood on end": op("Transpose", op("Conv", real(1, 8, 33), weights(1, 8, 3)), perm=[2, 0, 1]),
    "wide window over a seam": op("Conv", seam(), weights(6, 18, 1, 3)),
    "stride over a seam": op("Conv", seam(), weights(6, 18, 1, 1), strides=[2, 2]),
    "shortcut over a seam": shortcut(seam(), 18),
    "even pool with padding": op(
        "MaxPool", real(1, 8, 9, 9), kernel_shape=[2, 2], pads=[1] * 4, strides=[2, 2]
    ),
    "window over a single value": op("Conv", real(1, 1, 1), weights(1, 1, 3), weights(1), pads=[2, 2]),
    "layer on a single value": op("Gemm", real(1, 1), weights(1, 24), weights(24)),
    "rectified running sum": op("Relu", op("CumSum", real(8, 12), np.int64(1))),
    "rectified unit vector": op("Relu", op("LpNormalization", real(8, 9))),
    "window over a seam": op("Conv", stacked(4, 40), weights(5, 8, 3, 5)),
    "padded window over a seam": op("Conv", stacked(4, 40), weights(5, 8, 5, 5), pads=[1] * 4),
    "depthwise over a rectified seam": op("Conv", op("Relu", stacked(4, 40)), weights(8, 1, 3, 5), group=8),
    "transposed over a seam": op("ConvTranspose", stacked(4, 40), weights(8, 4, 3, 5)),
    "gate of a product": op("HardSigmoid", op("Mul", real(1, 32, 9, 8), real(1, 32, 9, 8))),
    "gate of a quotient": op("HardSigmoid", op("Div", real(9, 32), positive(9, 32))),
    "roll over two axes": rejoined(real(1, 16, 8, 8), 2, 2),
    "overlapping slices": rejoined(real(1, 16, 8, 8), 2, 6),
    "slices of a rectified join": rejoined(
        op("Relu", op("Concat", real(1, 16, 6, 8), real(1, 16, 6, 8), axis=2)), 2, 6, axes=[3]
    ),
    "padded window over all": op("Conv", real(2, 10, 3), weights(24, 10, 3), strides=[3], pads=[1, 1]),
    "subtracted and added back": with_itself(
        lambda x: op("Add", op("Sub", weights(4, 1, 1, low=1.0, high=4.0), x), x), real(1, 4, 8, 8)
    ),
    "added to its own expansion": with_itself(
        lambda x: op("Add", x, op("Expand", x, [4, 40, 3])), real(4, 40, 1)
    ),
    "pad after a slice": op("Pad", part(real(3, 16, 24), 2, 0, 10), [0, 0, 0, 0, 0, 1]),
    "pad along two axes": op("Pad", op("Exp", real(3, 16, 10)), [0, 2, 0, 0, 2, 1]),
    "transposed after a slice": op(
        "ConvTranspose", part(real(1, 64, 7, 4), 2, 0, 4), weights(64, 1, 3, 3), strides=[2, 2]
    ),
    "bias after a logarithm": op(
        "Conv", op("Log", real(1, 2, 8, 4, low=0.503, high=1.27)), weights(8, 2, 1, 1), weights(8)
    ),
    "max pool that skips columns": op("MaxPool", real(1, 12, 13, 8), kernel_shape=[5, 1], strides=[2, 2]),
    "strided and dilated depthwise": op(
        "Conv", real(1, 17, 12, 9), weights(17, 1, 3, 3), group=17, strides=[2, 2], dilations=[2, 2]
    ),
    "clip on a wider grid": with_itself(
        lambda x: op("Add", op("Clip", op("Reshape", x, [1, 6, 8]), -0.5), x), op("Neg", real(6, 8))
    ),
    "clip above zero after a conv": gated(image()),
    "concat of a transpose": op(
        "Concat",
        op("Transpose", real(1, 33, 1, 8, high=0.0), perm=[0, 3, 2, 1]),
        real(1, 8, 2, 33, low=-8.0),
        axis=2,
    ),
    "pad after a layer norm": op(
        "Pad", op("LayerNormalization", real(6, 40), weights(40), weights(40)), [0, 0, 0, 2]
    ),
    "depthwise 1x1": op(
        "Conv", real(1, 40, 4, 8, low=-1.0, high=1.0), weights(40, 1, 1, 1), weights(40), group=40
    ),
    "strided depthwise 1x1": op("Conv", real(1, 33, 4, 4), weights(33, 1, 1, 1), group=33, strides=[3, 2]),
    "bias between reshapes": op("Add", op("MatMul", real(1, 1, 7, 3), weights(3, 3)), weights(3)),
    "wide padding of a short row": op("Conv", real(1, 8, 16), weights(8, 8, 7), pads=[3, 3]),
    "average padded on the left": op(
        "AveragePool", image(), kernel_shape=[2, 2], pads=[1, 1, 0, 0], count_include_pad=1
    ),
    "average after a pad": op(
        "AveragePool", op("Pad", positive(*IMAGE), [0, 0, 1, 1] * 2), kernel_shape=[3, 3]
    ),
    "max after a pad": op(
        "MaxPool", op("Pad", real(*IMAGE, high=-0.5), [0, 0, 1, 1] * 2), kernel_shape=[3, 3]
    ),
    "softmax of a narrow range": op("Softmax", real(2, 8, low=-0.003, high=0.003)),
    "elu of a narrow range": op("Elu", real(2, 32, low=-0.05, high=0.005)),
    "softplus of a wide range": op("Softplus", real(2, 32, low=-3000.0, high=3000.0)),
    "mish of a wide range": op("Mish", real(2, 32, low=-100.0, high=100.0)),
    "gather of short rows": op("Gather", real(3, 16, 16), ints(70, high=15), axis=1),
    "tanh of a product": op("Tanh", op("MatMul", real(16, 8), weights(8, 8))),
    "wide dilation in a row": op("Conv", real(1, 8, 128), weights(8, 8, 7), dilations=[12], pads=[36, 36]),
    "small embedding": op("Gather", weights(64, 8), ints(2, 20, high=63)),
    "large strided depthwise": op(
        "Conv", op("Tanh", real(1, 2, 8, 14)), weights(2, 1, 9, 9), group=2, strides=[2, 2], pads=[4] * 4
    ),
    "large dilated depthwise": op(
        "Conv", real(1, 16, 16), weights(16, 1, 31), group=16, dilations=[2], pads=[30, 30]
    ),
    "grouped and transposed": op(
        "ConvTranspose",
        op("Tanh", real(1, 2, 3, 32)),
        weights(2, 1, 5, 5),
        group=2,
        strides=[2, 2],
        pads=[2] * 4,
    ),
}
