"""Ops that combine many elements."""

import numpy as np

from support.lowering import distinct, op, positive, real, weights
from support.lowering_cases.common import IMAGE, channel_last, image, scales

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
