"""Ops on single elements, and ops that move them."""

import numpy as np
from onnx import TensorProto

from support.lowering import distinct, flags, ints, op, positive, real, weights
from support.lowering_cases.common import IMAGE, channel_last, image, scales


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
    "integers of rank 5": op("Transpose", ints(2, 3, 2, 3, 2)),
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
    "erf": op("Erf", real(*IMAGE, low=-6.0, high=6.0)),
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
