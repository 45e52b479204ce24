"""Cases for every lowered op, by family. A family is compiled as one graph."""

import numpy as np
from onnx import TensorProto

from support.lowering import distinct, flags, ints, op, positive, real, weights

IMAGE = (1, 6, 7, 9)


def image():
    return real(*IMAGE)


def scales(*factors):
    return np.array(factors, np.float32)


def channel_last(x):
    """The same values in a tensor that is surely stored channel-last."""
    return op("MaxPool", x, kernel_shape=[1] * (len(x.shape) - 2))


def guarded(x):
    return op("Where", op("IsNaN", x), 0.0, x)


ELEMENTWISE = {
    **{name: op(name, image(), image()) for name in ("Add", "Sub", "Mul", "Max", "Min")},
    "div": op("Div", image(), positive(*IMAGE)),
    "div of a constant": op("Div", 2.0, positive(*IMAGE)),
    "sub from a constant": op("Sub", 1.0, image()),
    "channel constant": op("Mul", image(), weights(6, 1, 1)),
    "width constant": op("Add", real(1, 5, 5, 5), weights(5)),
    "lower rank operand": op("Add", channel_last(real(1, 5, 5, 5)), real(5, 5)),
    "both broadcast": op("Mul", real(2, 1, 5, 1), real(1, 3, 1, 4)),
    "gate": op("Mul", real(1, 6, 1, 1), image()),
    "batch broadcast": op("Add", real(3, 4, 5, 6), real(1, 4, 5, 6)),
    "rank 0": op("Add", real(), real()),
    "rank 0 and 2": op("Mul", real(), real(3, 4)),
    "rank 5": op("Mul", real(1, 3, 4, 5, 2), weights(1, 3, 1, 1, 2)),
    "rank 5 alternating": op("Add", real(2, 3, 4, 5, 2), real(2, 1, 4, 1, 2)),
    "rank 6": op("Reshape", op("Add", op("Reshape", real(12, 18), [2, 3, 2, 3, 2, 3]), real(2, 3)), [6, 36]),
    "square": op("Pow", image(), 2.0),
    "cube": op("Pow", image(), 3.0),
    "root": op("Pow", positive(*IMAGE), 0.5),
    "power of two inputs": op("Pow", positive(3, 8), real(3, 8)),
    "max of three": op("Max", real(3, 8), real(3, 8), 0.5),
    "sum": op("Sum", real(3, 8), real(3, 8), real(8)),
    "mean": op("Mean", real(3, 8), real(3, 8), real(3, 8)),
    "where": op("Where", flags(*IMAGE), image(), image()),
    "where broadcast": op("Where", flags(1, 1, 1, 9), -3.0, image()),
    "where by row": op("Where", flags(1, 1, 1, 9), real(1, 6, 7, 1), image()),
    **{name: op(name, image()) for name in ("Abs", "Neg", "Exp", "Sin", "Cos", "Atan")},
    **{name: op(name, positive(*IMAGE)) for name in ("Log", "Sqrt", "Reciprocal")},
    **{
        name: op(name, op("Add", op("Cast", ints(3, 8, low=-5, high=5), to=1), 0.3))
        for name in ("Floor", "Ceil", "Round")
    },
    "sign": op("Sign", distinct(3, 8)),
}

LOGIC = {
    **{
        name + kind: op(name, x(), y())
        for name in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
        for kind, x, y in [
            (" of integers", lambda: ints(3, 8, high=3), lambda: ints(8, high=3)),
            (" of reals", lambda: distinct(3, 8), lambda: 0.35),
        ]
    },
    **{name: op(name, flags(3, 8), flags(8)) for name in ("And", "Or", "Xor")},
    "not": op("Not", flags(3, 8)),
    "equal flags": op("Equal", flags(3, 8), flags(3, 8)),
    **{
        f"integer {name}": op(name, ints(3, 8, low=-30000, high=30000), ints(8, low=1))
        for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")
    },
    **{f"integer {name}": op(name, ints(3, 8, low=-9)) for name in ("Abs", "Neg")},
    "modulo": op("Mod", ints(3, 8, low=-20, high=20), ints(8, low=1)),
    "negative modulo": op("Mod", ints(3, 8, low=-20, high=20), np.int64(-3)),
    "large integer to real": op("Cast", ints(3, 8, low=-50000, high=60000), to=TensorProto.FLOAT),
    "integer relu": op("Relu", ints(3, 8, low=-9, dtype="int32")),
    "integer clip": op("Clip", ints(3, 8), np.int64(2), np.int64(7)),
    "integer where": op("Where", flags(3, 8), ints(3, 8), np.int64(-1)),
    "integer sum": op("ReduceSum", ints(3, 8), [1]),
    "integer maximum": op("ReduceMax", ints(3, 8), [1]),
    "any": op("ReduceMax", flags(9, 2), [1]),
    "integer cumsum": op("CumSum", ints(1, 8), np.int64(1)),
    **{
        f"{kind} {name}": case
        for kind, x in [("integer", lambda: ints(2, 3, 4, high=70000)), ("boolean", lambda: flags(2, 3, 4))]
        for name, case in {
            "transpose": op("Transpose", x(), perm=[2, 0, 1]),
            "reshape": op("Reshape", x(), [6, 4]),
            "concat": op("Concat", x(), x(), axis=1),
            "slice": op("Slice", x(), [1], [3], [2]),
            "split": op("Split", x(), [1, 2], axis=1, outputs=2),
            "pad": op("Pad", x(), [0, 0, 1, 0, 0, 2]),
            "expand": op("Expand", x(), [2, 2, 3, 4]),
            "gather": op("Gather", x(), ints(5, high=2), axis=1),
        }.items()
    },
    "integer to real": op("Cast", ints(3, 8, low=-20, high=100), to=TensorProto.FLOAT),
    "bytes to real": op(
        "Mul", op("Cast", ints(*IMAGE, high=255, dtype="uint8"), to=TensorProto.FLOAT), 1 / 255
    ),
    "bytes into a conv": op(
        "Conv",
        op("Cast", ints(1, 3, 8, 8, high=255, dtype="uint8"), to=TensorProto.FLOAT),
        weights(4, 3, 3, 3),
    ),
    "integers into a conv": op(
        "Conv", op("Cast", ints(1, 3, 8, 8), to=TensorProto.FLOAT), weights(4, 3, 3, 3)
    ),
    "flags to real": op("Cast", flags(3, 8), to=TensorProto.FLOAT),
    "flags to integer": op("Cast", flags(3, 8), to=TensorProto.INT64),
    "integer to flags": op("Cast", ints(3, 8, low=-2, high=2), to=TensorProto.BOOL),
    "real to flags": op("Cast", op("Relu", distinct(3, 8)), to=TensorProto.BOOL),
    "real to integer": op(
        "Cast", op("Add", op("Cast", ints(3, 8, low=-5, high=5), to=1), 0.7), to=TensorProto.INT32
    ),
    "integer to integer": op("Cast", ints(3, 8), to=TensorProto.INT32),
}

ACTIVATIONS = {
    **{
        name: op(name, real(*IMAGE, low=-6.0, high=6.0))
        for name in (
            "Relu",
            "Sigmoid",
            "Tanh",
            "HardSigmoid",
            "HardSwish",
            "Gelu",
            "Elu",
            "Softplus",
            "Mish",
            "Selu",
            "Softsign",
            "LeakyRelu",
        )
    },
    "wide hard swish": op("HardSwish", real(*IMAGE, low=-40.0, high=60.0)),
    "narrow hard swish": op("HardSwish", real(*IMAGE, low=-0.5, high=0.5)),
    "wide hard sigmoid": op("HardSigmoid", real(*IMAGE, low=-12.0, high=20.0), alpha=1 / 6),
    "narrow hard sigmoid": op("HardSigmoid", real(*IMAGE, low=-0.5, high=0.5), alpha=0.3, beta=0.4),
    "wide sigmoid": op("Sigmoid", real(*IMAGE, low=-20.0, high=12.0)),
    "wide gelu": op("Gelu", real(*IMAGE, low=-30.0, high=50.0)),
    "thresholded relu": op("ThresholdedRelu", distinct(3, 8), alpha=0.35),
    "softmax guarded against NaN": guarded(op("Softmax", real(3, 8))),
    "tanh gelu": op("Gelu", image(), approximate="tanh"),
    "elu with alpha": op("Elu", image(), alpha=0.5),
    "clip": op("Clip", image(), -0.5, 1.0),
    "clip above zero": op("Clip", image(), 1.0, 1.5),
    "clip from below": op("Clip", image(), -0.5),
    "clip from above": op("Clip", image(), None, 0.5),
    "relu6 in a conv": op("Clip", op("Conv", image(), weights(8, 6, 3, 3)), 0.0, 6.0),
    "relu in an add": op("Relu", op("Add", image(), image())),
    "prelu": op("PRelu", image(), weights(6, 1, 1)),
    "prelu along the width": op("PRelu", image(), weights(9)),
    "prelu of rows": op("PRelu", real(3, 8), weights(8)),
    "softmax": op("Softmax", real(3, 8)),
    "softmax of two": op("Softmax", real(1, 2)),
    "softmax of channels": op("Softmax", image(), axis=1),
    "softmax of the width": op("Softmax", channel_last(image())),
    "softmax of the batch": op("Softmax", real(4, 3, 5), axis=0),
    "softmax of rank 5": op("Softmax", real(2, 3, 2, 3, 4), axis=2),
    "log softmax": op("LogSoftmax", real(2, 3, 8)),
}

SHAPES = {
    "identity": op("Identity", image()),
    "dropout": op("Dropout", image()),
    "reshape": op("Reshape", channel_last(image()), [1, 14, 27]),
    "flatten": op("Flatten", channel_last(image())),
    "squeeze": op("Squeeze", real(1, 6, 1, 9), [2]),
    "unsqueeze": op("Unsqueeze", real(3, 4), [1]),
    "transpose": op("Transpose", real(2, 3, 4, 5), perm=[2, 0, 3, 1]),
    "transpose of rank 5": op("Transpose", real(2, 3, 4, 5, 2), perm=[4, 2, 0, 3, 1]),
    "transpose of rank 7": op("Flatten", op("Transpose", op("Reshape", real(432), [2, 3, 2, 3, 2, 3, 2]))),
    "channel shuffle": op(
        "Relu",
        op(
            "Reshape",
            op("Transpose", op("Reshape", channel_last(image()), [1, 2, 3, 7, 9]), perm=[0, 2, 1, 3, 4]),
            IMAGE,
        ),
    ),
    "concat": op("Concat", image(), real(1, 2, 7, 9, high=5.0), axis=1),
    "concat of the width": op("Concat", image(), weights(1, 6, 7, 2), image(), axis=-1),
    "concat of the batch": op("Concat", real(1, 8), real(1, 8), axis=0),
    "concat of rank 5": op("Concat", real(2, 3, 4, 5, 1), real(2, 3, 4, 5, 2), axis=4),
    "split": op("Split", image(), [1, 3, 2], axis=1, outputs=3),
    "uneven split": op("Split", image(), axis=2, num_outputs=2, outputs=2),
    "slice": op("Slice", image(), [1, -5], [4, 2**62], [1, 3]),
    "strided slice": op("Slice", image(), [1, 0], [7, 9], [2, 3], [2, 3]),
    "backward slice": op("Slice", image(), [-1], [-(2**62)], [3], [-1]),
    "backward strided slice": op("Slice", image(), [5], [0], [1], [-2]),
    "slice of rank 5": op("Slice", real(2, 3, 4, 5, 6), [1], [3], [4]),
    "pad": op("Pad", image(), [0, 0, 1, 2, 0, 0, 3, 0]),
    "pad with a value": op("Pad", image(), [0, 1, 0, 2, 0, 2, 1, 0], 1.25),
    "pad with a far value": op("Pad", real(3, 8), [1, 2], -5.0, [1]),
    "crop": op("Pad", image(), [0, 0, -1, 2, 0, 0, 1, -3]),
    **{
        f"{mode} pad": op("Pad", image(), [0, 0, 1, 2, 0, 0, 3, 1], mode=mode)
        for mode in ("reflect", "edge", "wrap")
    },
    **{
        f"{mode} pad of a row": op("Pad", real(1, 30), [0, 4, 0, 5], mode=mode)
        for mode in ("reflect", "edge")
    },
    **{
        f"{mode} pad of channels": op("Pad", image(), [0, 2, 0, 0, 0, 1, 0, 0], mode=mode)
        for mode in ("reflect", "edge")
    },
    "tile": op("Tile", real(1, 2, 3, 4), [2, 2, 1, 3]),
    "expand": op("Expand", real(6, 1, 1), IMAGE),
    "expand to rank 5": op("Expand", real(1, 2, 1, 5, 4), [1, 2, 3, 5, 4]),
    **{
        f"depth to space {mode}": op("DepthToSpace", real(1, 12, 3, 5), blocksize=2, mode=mode)
        for mode in ("DCR", "CRD")
    },
    "space to depth": op("SpaceToDepth", real(1, 3, 4, 6), blocksize=2),
    "embedding": op("Gather", weights(50, 16), ints(2, 7, high=49)),
    "gather of channels": op("Gather", image(), [4, -1, 0], axis=1),
    "gather of one": op("Gather", real(2, 5, 8), np.int64(0), axis=1),
    "gather by a matrix": op("Gather", image(), [[0, 3], [2, 2]], axis=2),
    "gather by an input": op("Gather", image(), ints(2, 3, high=8), axis=3),
    "gather by a scalar input": op("Gather", real(5, 8), ints(high=4)),
    "gather elements": op("GatherElements", real(2, 5, 4), ints(2, 3, 4, low=-5, high=4), axis=1),
    "gather fewer elements": op("GatherElements", real(3, 6), [[0, 5], [-1, 2]], axis=-1),
    "gather rows": op("GatherND", real(3, 5, 4), ints(6, 2, low=-3, high=2)),
    "gather rows of a batch": op("GatherND", real(2, 5, 4), ints(2, 3, 1, high=4), batch_dims=1),
    "gather known rows": op("GatherND", real(3, 5, 4), [[2, 1], [0, -1], [1, 1]]),
    "scatter": op("ScatterND", real(3, 5, 4), [[2, 1], [0, -1]], real(2, 4, high=5.0)),
    "scatter by an input": op("ScatterND", real(6, 4), ints(1, 1, low=-6, high=5), real(1, 4)),
    "scatter elements": op("ScatterElements", real(2, 5), [[1, -1], [0, 3]], real(2, 2, high=5.0), axis=1),
    "one hot": op("OneHot", ints(2, 3, low=-4, high=5), np.int64(4), scales(-1, 2), axis=1),
    "gather of the innermost axis": op("Gather", real(1, 8, 7, 3), ints(3, high=2), axis=3),
    "triangle": op("Trilu", real(2, 5, 6), np.int64(1)),
    "triangle of flags": op("Trilu", flags(5, 6), upper=0),
    "gather by negative indices": op("Gather", real(5, 8), ints(9, low=-5, high=4)),
}

CONVOLUTIONS = {
    "conv": op("Conv", image(), weights(8, 6, 3, 3), weights(8), pads=[1, 1, 1, 1]),
    "pointwise": op("Conv", real(2, 6, 3, 3), weights(40, 6, 1, 1)),
    "one pixel": op("Conv", real(1, 8, 1, 1), weights(2, 8, 1, 1), weights(2)),
    "one channel out": op("Conv", image(), weights(1, 6, 3, 3), weights(1)),
    "uneven": op("Conv", image(), weights(4, 6, 2, 3), strides=[2, 1], pads=[0, 2, 1, 0]),
    "dilated": op("Conv", image(), weights(4, 6, 3, 3), dilations=[2, 3], pads=[2, 3, 2, 3]),
    "dilated and strided": op(
        "Conv", image(), weights(4, 6, 3, 3), dilations=[2, 2], strides=[2, 2], pads=[2] * 4
    ),
    "patches": op("Conv", real(1, 3, 32, 32), weights(8, 3, 16, 16), weights(8), strides=[16, 16]),
    **{
        pad: op("Conv", real(1, 3, 8, 7), weights(4, 3, 3, 2), strides=[2, 2], auto_pad=pad)
        for pad in ("SAME_UPPER", "SAME_LOWER", "VALID")
    },
    "grouped": op("Conv", image(), weights(4, 3, 3, 3), weights(4), group=2),
    "depthwise": op("Conv", image(), weights(6, 1, 3, 3), weights(6), group=6, pads=[1] * 4),
    "depthwise strided": op(
        "Conv", image(), weights(6, 1, 5, 5), weights(6), group=6, pads=[2] * 4, strides=[2, 1]
    ),
    "depthwise dilated": op("Conv", image(), weights(6, 1, 3, 3), group=6, dilations=[2, 2]),
    "depthwise doubling": op("Conv", image(), weights(12, 1, 3, 3), weights(12), group=6),
    "1-d": op("Conv", real(2, 6, 20), weights(8, 6, 3), weights(8), pads=[2, 0], dilations=[2]),
    "1-d strided": op("Conv", real(1, 1, 100), weights(8, 1, 10), strides=[5]),
    "1-d depthwise": op("Conv", real(1, 6, 20), weights(6, 1, 7), group=6, pads=[3, 3]),
    "3-d": op("Conv", real(1, 3, 4, 5, 6), weights(4, 3, 2, 3, 3), weights(4), pads=[0, 1, 1, 1, 1, 1]),
    "computed weights": op("Conv", image(), real(4, 6, 3, 3)),
    "transposed": op("ConvTranspose", image(), weights(6, 4, 2, 2), weights(4), strides=[2, 2]),
    "transposed padded": op(
        "ConvTranspose", image(), weights(6, 4, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]
    ),
    "transposed uneven": op("ConvTranspose", image(), weights(6, 4, 3, 4), strides=[1, 3], pads=[0, 2, 1, 0]),
    "transposed same": op(
        "ConvTranspose", image(), weights(6, 4, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"
    ),
    "transposed to a shape": op(
        "ConvTranspose", image(), weights(6, 4, 3, 3), strides=[2, 2], output_shape=[14, 18]
    ),
    "transposed grouped": op(
        "ConvTranspose", image(), weights(6, 2, 2, 2), weights(4), strides=[2, 2], group=2
    ),
    "transposed depthwise": op(
        "ConvTranspose", image(), weights(6, 1, 4, 4), strides=[2, 2], pads=[1] * 4, group=6
    ),
    "transposed dilated": op("ConvTranspose", image(), weights(6, 4, 3, 3), dilations=[2, 2]),
    "transposed 1-d": op(
        "ConvTranspose", real(1, 6, 10), weights(6, 4, 16), weights(4), strides=[8], pads=[4, 4]
    ),
}

POOLS = {
    "max": op("MaxPool", image(), kernel_shape=[2, 2], strides=[2, 2]),
    "max of negatives": op(
        "MaxPool", real(*IMAGE, high=-1.0), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    ),
    "max rounding up": op(
        "MaxPool", real(*IMAGE, high=-1.0), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1
    ),
    "max same": op("MaxPool", image(), kernel_shape=[2, 4], auto_pad="SAME_LOWER"),
    "max wide": op("MaxPool", image(), kernel_shape=[5, 5], pads=[2] * 4),
    "max 1-d": op("MaxPool", real(2, 4, 11), kernel_shape=[3], strides=[2], pads=[1, 1]),
    **{
        f"average {name} counting {count}": op(
            "AveragePool", positive(*shape), count_include_pad=count, **window
        )
        for count in (0, 1)
        for name, shape, window in [
            ("plain", IMAGE, {"kernel_shape": [3, 2], "strides": [3, 2]}),
            ("padded", IMAGE, {"kernel_shape": [3, 3], "pads": [1] * 4}),
            ("uneven", IMAGE, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [0, 1, 2, 0]}),
            ("rounding up", IMAGE, {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
            (
                "padded and rounding up",
                (1, 4, 8, 6),
                {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1},
            ),
            ("1-d", (1, 4, 12), {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}),
        ]
    },
    "global average": op("GlobalAveragePool", real(*IMAGE, low=-1.0)),
    "large global average": op("GlobalAveragePool", real(1, 8, 48, 96, low=-1.0)),
    "global average of two rows": op("GlobalAveragePool", real(1, 40, 2, 96, low=-1.0)),
    "global average 1-d": op("GlobalAveragePool", real(2, 4, 11, low=-1.0)),
    "global average 3-d": op("GlobalAveragePool", real(1, 4, 3, 5, 6, low=-1.0)),
    "global max": op("GlobalMaxPool", image()),
}

REDUCTIONS = {
    **{
        f"{name} of {label}": op(name, real(*shape, low=-1.0), axes, keepdims=keep)
        for name in ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
        for label, shape, axes, keep in [
            ("channels", IMAGE, [1], 1),
            ("pixels", IMAGE, [2, 3], 0),
            ("rows", (2, 5, 8), [-1], 1),
            ("the batch", (4, 3, 5), [0], 0),
            ("all", (3, 8), None, 0),
            ("rank 5", (2, 3, 4, 3, 2), [1, 3], 1),
        ]
    },
    **{name: op(name, real(2, 5, 32), [2]) for name in ("ReduceL1", "ReduceL2", "ReduceSumSquare")},
    "argmax": op("ArgMax", distinct(4, 9), axis=1, keepdims=0),
    "argmax of channels": op("ArgMax", distinct(1, 5, 3, 4), axis=1),
    "argmin": op("ArgMin", distinct(4, 3, 5)),
    "top k": op("TopK", distinct(3, 20), [4], outputs=2),
    "top k of channels": op("TopK", distinct(1, 6, 2, 3), [2], axis=1, outputs=2),
    "bottom k": op("TopK", distinct(3, 20), [4], largest=0, outputs=2),
    "cumsum": op("CumSum", real(3, 8), np.int64(1)),
    "cumsum of rows": op("CumSum", image(), np.int64(2)),
    "cumsum backwards": op("CumSum", real(3, 8), np.int64(1), exclusive=1, reverse=1),
}

PRODUCTS = {
    "dense": op("MatMul", real(5, 8), weights(8, 12)),
    "dense on 1x128x8": op("Add", op("MatMul", real(1, 128, 8), weights(8, 8)), weights(8)),
    "dense on a batch": op("MatMul", real(2, 3, 5, 8), weights(8, 12)),
    "dense over the width": op("MatMul", channel_last(image()), weights(9, 4)),
    "dense over channels": op(
        "MatMul", op("Transpose", channel_last(image()), perm=[0, 3, 2, 1]), weights(6, 4)
    ),
    "by a vector": op("MatMul", real(5, 8), weights(8)),
    "of a vector": op("MatMul", real(8), weights(8, 3)),
    "constant first": op("MatMul", weights(4, 5), real(2, 5, 8)),
    "constant batch": op("MatMul", real(3, 5, 8), weights(3, 8, 4)),
    "two inputs": op("MatMul", real(5, 8), real(8, 3, low=-1.0)),
    "heads": op("MatMul", real(1, 3, 5, 8), real(1, 3, 8, 5, low=-0.5)),
    "transposed second": op("MatMul", real(3, 5, 8), op("Transpose", real(3, 6, 8), perm=[0, 2, 1])),
    "transposed first": op("MatMul", op("Transpose", real(3, 8, 5), perm=[0, 2, 1]), real(3, 8, 6)),
    "broadcast batch": op("MatMul", real(2, 1, 5, 8), real(3, 8, 4)),
    "rank 5": op("MatMul", real(2, 3, 2, 5, 8), real(2, 1, 2, 8, 4)),
    "einsum of heads": op("Einsum", real(2, 5, 3, 8), real(2, 6, 3, 8), equation="bqhd,bkhd->bhqk"),
    "einsum with weights": op("Einsum", real(2, 5, 8), weights(4, 8), equation="...i,oi->...o"),
    "implicit einsum": op("Einsum", real(5, 8), real(8, 3), equation="kj,ji"),
    "einsum as a transpose": op("Einsum", real(2, 5, 8), equation="abc->cab"),
    "gemm": op("Gemm", real(5, 8), weights(12, 8), weights(12), transB=1),
    "gemm of one row": op("Gemm", real(1, 200), weights(200, 2), weights(2)),
    "gemm scaled": op("Gemm", real(8, 5), weights(8, 12), weights(1, 12), transA=1, alpha=0.5, beta=2.0),
    "gemm with a matrix added": op("Gemm", real(5, 8), weights(8, 12), real(5, 12)),
    "gemm of inputs": op("Gemm", real(5, 8), real(12, 8), weights(12), transB=1, alpha=0.5),
}

NORMS = {
    "layer": op("LayerNormalization", real(2, 5, 32), weights(32), weights(32)),
    "layer of rows": op("LayerNormalization", real(5, 32), weights(32, low=0.5)),
    "layer of two axes": op("LayerNormalization", image(), weights(7, 9), weights(7, 9), axis=2),
    "layer of channels": op(
        "LayerNormalization",
        op("Transpose", channel_last(real(1, 16, 9)), perm=[0, 2, 1]),
        weights(16),
        weights(16),
    ),
    "layer with a large epsilon": op(
        "LayerNormalization", real(5, 32), weights(32), weights(32), epsilon=0.5
    ),
    "layer with a tiny epsilon": op(
        "LayerNormalization", real(5, 32), weights(32), weights(32), epsilon=1e-12
    ),
    "instance": op("InstanceNormalization", image(), weights(6), weights(6)),
    "instance 1-d": op("InstanceNormalization", real(2, 6, 30), weights(6), weights(6)),
    "group": op("GroupNormalization", image(), weights(6), weights(6), num_groups=2),
    "group 1-d": op("GroupNormalization", real(2, 8, 30), weights(8), weights(8), num_groups=4),
    "batch": op("BatchNormalization", image(), weights(6), weights(6), weights(6), weights(6, low=0.5)),
    "batch of rows": op(
        "BatchNormalization", real(5, 6), weights(6), weights(6), weights(6), weights(6, low=0.5)
    ),
    "l2": op("LpNormalization", real(3, 16)),
    "l2 of channels": op("LpNormalization", image(), axis=1),
    "lrn": op("LRN", image(), size=3, alpha=0.5, bias=2.0),
}

COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
TARGETS = {
    "doubled": (scales(1, 1, 2, 2),),
    "by fractions": (scales(1, 1, 0.6, 1.7),),
    "to a size": (None, [1, 3, 11, 4]),
}


def resized(*target, x=None, **attributes):
    return op("Resize", x or real(1, 3, 5, 6), None, *target, **attributes)


RESAMPLING = {
    **{
        f"{mode} {rule} {name}": resized(*target, mode=mode, coordinate_transformation_mode=rule)
        for mode in ("nearest", "linear")
        for rule in COORDINATES
        for name, target in TARGETS.items()
    },
    **{
        f"{rounding} {rule}": resized(
            scales(1, 1, 2, 1.5), nearest_mode=rounding, coordinate_transformation_mode=rule
        )
        for rounding in ROUNDINGS
        for rule in ("half_pixel", "asymmetric")
    },
    "nearest by 3 and 8": resized(
        scales(1, 1, 3, 8), nearest_mode="floor", coordinate_transformation_mode="asymmetric"
    ),
    "linear to one pixel": resized(
        None, [1, 3, 1, 1], mode="linear", coordinate_transformation_mode="pytorch_half_pixel"
    ),
    "linear from one pixel": resized(None, [1, 3, 4, 4], x=real(1, 3, 1, 1), mode="linear"),
    "cubic": resized(scales(1, 1, 2, 1.5), mode="cubic"),
    "antialiased": resized(scales(1, 1, 0.5, 0.5), mode="linear", antialias=1),
    "named axes": resized(None, [9], axes=[3], mode="linear"),
    "channel-last already": resized(scales(1, 2, 2, 1), mode="linear"),
    **{f"{mode} 1-d": resized(scales(1, 1, 4), x=real(2, 3, 7), mode=mode) for mode in ("nearest", "linear")},
    "linear 3-d": resized(scales(1, 1, 2, 2, 2), x=real(1, 2, 3, 3, 3), mode="linear"),
    **{
        f"grid {padding} {corners}": op(
            "GridSample",
            real(1, 3, 4, 5, low=0.0),
            real(1, 6, 7, 2, low=-1.3, high=1.3),
            padding_mode=padding,
            align_corners=corners,
        )
        for padding in ("zeros", "border", "reflection")
        for corners in (0, 1)
    },
    "grid nearest": op(
        "GridSample", real(1, 3, 4, 5), np.float32([[[[-0.9, 0.3], [0.1, -0.8], [0.7, 0.9]]]]), mode="nearest"
    ),
}


def recurrent(type, gates, sides, *rest, **attributes):
    layers = weights(sides, gates * 5, 4), weights(sides, gates * 5, 5), weights(sides, gates * 10)
    return op(type, real(3, 2, 4), *layers, *rest, hidden_size=5, **attributes)


RECURRENT = {
    "lstm": recurrent("LSTM", 4, 1),
    "lstm both ways": recurrent(
        "LSTM", 4, 2, None, real(2, 2, 5), real(2, 2, 5), direction="bidirectional", outputs=3
    ),
    "rnn": recurrent("RNN", 1, 1, outputs=2),
    "gru backwards": recurrent("GRU", 3, 1, direction="reverse", outputs=2),
    "gru as in PyTorch": recurrent("GRU", 3, 1, None, weights(1, 2, 5), linear_before_reset=1),
}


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


# Each of these gives a wrong answer, with no error, if it is handed to HTP in the obvious way.
TRAPS = {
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
}

FAMILIES = {
    "traps": TRAPS,
    "resampling": RESAMPLING,
    "recurrent": RECURRENT,
    "elementwise": ELEMENTWISE,
    "logic": LOGIC,
    "activations": ACTIVATIONS,
    "shapes": SHAPES,
    "convolutions": CONVOLUTIONS,
    "pools": POOLS,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
    "norms": NORMS,
}
