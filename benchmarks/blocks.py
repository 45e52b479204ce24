"""The blocks that networks are made of, for pairs.py. Each takes a graph and a channel-first tensor in it."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from random_graph import RandomGraph, Tensor, Unfit

END = 2**31 - 1


def conv(g, x, channels=0, kernel=1, stride=1, group=1, dilation=1, padded=True, type="Conv"):
    """A `group` of 0 is depthwise."""
    inputs, axes = x.shape[1], x.rank - 2
    channels, group = channels or inputs, group or inputs
    if inputs % group or channels % group:
        raise Unfit
    shape = (channels, inputs // group) if type == "Conv" else (inputs, channels // group)
    w = g.weights(*shape, *[kernel] * axes) * np.float32(2 / math.sqrt(inputs // group * kernel**axes))
    pads = [padded * dilation * ((kernel - 1) // 2)] * 2 * axes
    window = {"strides": [stride] * axes, "dilations": [dilation] * axes, "pads": pads}
    return g.op(type, x, w, g.weights(channels), group=group, **window)


def features(g: RandomGraph, shape: tuple[int, ...]) -> Tensor:
    """As a layer leaves them: HTP stores those in another way than a graph's input."""
    return conv(g, g.real((shape[0], 8, *shape[2:]), -1, 1), shape[1])


def per_channel(g, x, low=-1.0):
    return g.weights(x.shape[1], *[1] * (x.rank - 2), low=low)


def on_last_axis(g, x, block):
    y = block(g, g.op("Transpose", x, perm=[0, *range(2, x.rank), 1]))
    return g.op("Transpose", y, perm=[0, x.rank - 1, *range(1, x.rank - 1)])


def norm(g, x, type, axis=1, **attributes):
    return g.op(type, x, g.weights(x.shape[axis], low=0.5, high=1.5), g.weights(x.shape[axis]), **attributes)


def product(g, x, width=24):
    return g.op("MatMul", x, g.weights(x.shape[-1], width) * np.float32(2 / math.sqrt(x.shape[-1])))


def swapped(g, x):
    return g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def pool(g, x, type, kernel, stride, pad=0):
    axes = x.rank - 2
    return g.op(type, x, kernel_shape=[kernel] * axes, strides=[stride] * axes, pads=[pad] * 2 * axes)


def resize(g, x, mode, factor, rule="half_pixel"):
    sizes = [*x.shape[:2], *(max(1, int(size * factor)) for size in x.shape[2:])]
    rounding = {"coordinate_transformation_mode": rule, "nearest_mode": "floor"}
    return g.op("Resize", x, None, None, sizes, mode=mode, **rounding)


def pad(g, x, before, after, mode="constant"):
    return g.op("Pad", x, [0, 0, *[before] * (x.rank - 2), 0, 0, *[after] * (x.rank - 2)], mode=mode)


def cut(g, x, axis, start, end=END, step=1):
    return g.op("Slice", x, [start], [end], [axis], [step])


def split(g, x, axis, first=0):
    first = first or x.shape[axis] // 2
    return g.op("Split", x, [first, x.shape[axis] - first], axis=axis, outputs=2)


def join(g, x, axis, size, is_first=True):
    shape = list(x.shape)
    shape[axis] = size
    return g.op("Concat", *[x, features(g, tuple(shape))][:: 1 if is_first else -1], axis=axis)


def shuffle(g, x):
    parted = g.op("Reshape", x, [x.shape[0], 2, -1, *x.shape[2:]])
    return g.op("Reshape", g.op("Transpose", parted, perm=[0, 2, 1, *range(3, x.rank + 1)]), list(x.shape))


def gated_half(g, x):
    values, gate = split(g, x, 1)
    return g.op("Mul", values, g.op("Sigmoid", gate))


def attention(g, x):
    heads = g.op("Reshape", x, [x.shape[0], 2, x.shape[1] // 2, -1])
    logits = g.op(
        "Mul", g.op("MatMul", heads, g.op("Transpose", heads, perm=[0, 1, 3, 2])), 2 / heads.shape[3]
    )
    return g.op("Reshape", g.op("MatMul", g.op("Softmax", logits), heads), list(x.shape))


BLOCKS: dict[str, Callable[[RandomGraph, Tensor], Tensor]] = {
    "conv1": conv,
    "conv1/2": partial(conv, stride=2),
    "conv2/2": partial(conv, kernel=2, stride=2),
    "conv3": partial(conv, kernel=3),
    "conv3-unpadded": partial(conv, kernel=3, padded=False),
    "conv3/2": partial(conv, kernel=3, stride=2),
    "conv3-dilated": partial(conv, kernel=3, dilation=2),
    "conv9/2": partial(conv, channels=8, kernel=9, stride=2),
    "grouped3": partial(conv, kernel=3, group=4),
    "depthwise3": partial(conv, kernel=3, group=0),
    "depthwise3-unpadded": partial(conv, kernel=3, group=0, padded=False),
    "depthwise5/2": partial(conv, kernel=5, stride=2, group=0),
    "depthwise7": partial(conv, kernel=7, group=0),
    "transposed2": partial(conv, kernel=2, stride=2, type="ConvTranspose"),
    "transposed4": partial(conv, kernel=4, stride=2, type="ConvTranspose"),
    "transposed-depthwise": partial(conv, kernel=4, stride=2, group=0, type="ConvTranspose"),
    "dense": partial(on_last_axis, block=product),
    "dense-on-columns": product,
    "attention": attention,
    "group-norm": partial(norm, type="GroupNormalization", num_groups=4),
    "instance-norm": partial(norm, type="InstanceNormalization"),
    "layer-norm": partial(on_last_axis, block=partial(norm, type="LayerNormalization", axis=-1)),
    "l2-norm": lambda g, x: g.op("LpNormalization", x, axis=1),
    "softmax": lambda g, x: g.op("Softmax", x, axis=1),
    "affine": lambda g, x: g.op("Add", g.op("Mul", x, per_channel(g, x, 0.5)), per_channel(g, x)),
    "shift": lambda g, x: g.op("Add", x, 0.75),
    "residual": lambda g, x: g.op("Relu", g.op("Add", x, features(g, x.shape))),
    "excite": lambda g, x: g.op("Mul", x, g.op("Sigmoid", conv(g, g.op("GlobalAveragePool", x)))),
    "by-maximum": lambda g, x: g.op("Mul", x, g.op("ReduceMax", x, [1])),
    "centred": lambda g, x: g.op("Sub", x, g.op("ReduceMean", x, [1])),
    "gated-half": gated_half,
    "relu": lambda g, x: g.op("Relu", x),
    "swish": lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)),
    "gelu": lambda g, x: g.op("Gelu", x),
    "prelu": lambda g, x: g.op("PRelu", x, per_channel(g, x)),
    "hard-swish": lambda g, x: g.op("HardSwish", x),
    "max2/2": partial(pool, type="MaxPool", kernel=2, stride=2),
    "max3/2": partial(pool, type="MaxPool", kernel=3, stride=2, pad=1),
    "max5": partial(pool, type="MaxPool", kernel=5, stride=1, pad=2),
    "mean2/2": partial(pool, type="AveragePool", kernel=2, stride=2),
    "mean3": partial(pool, type="AveragePool", kernel=3, stride=1, pad=1),
    "nearest": partial(resize, mode="nearest", factor=2, rule="asymmetric"),
    "linear-up": partial(resize, mode="linear", factor=2),
    "linear-down": partial(resize, mode="linear", factor=0.5),
    "depth-to-space": lambda g, x: g.op("DepthToSpace", x, blocksize=2, mode="CRD"),
    "space-to-depth": lambda g, x: g.op("SpaceToDepth", x, blocksize=2),
    "shuffle": shuffle,
    "swapped": swapped,
    "pad-reflect": partial(pad, before=1, after=1, mode="reflect"),
    "pad-before": partial(pad, before=2, after=0),
    "pad-after": partial(pad, before=0, after=1),
    "pad-wide": partial(pad, before=3, after=3),
    "cut-channels": partial(cut, axis=1, start=4),
    "cut-rows": partial(cut, axis=2, start=2, end=-2),
    "cut-columns": partial(cut, axis=-1, start=1, end=-1),
    "cut-end": partial(cut, axis=-1, start=0, end=-2),
    "every-other": partial(cut, axis=-1, start=1, step=2),
    "split-channels": lambda g, x: split(g, x, 1, 4)[1],
    "split-rows": lambda g, x: split(g, x, 2)[1],
    "join-channels": partial(join, axis=1, size=12),
    "join-columns": partial(join, axis=-1, size=3, is_first=False),
    "join-rows": partial(join, axis=2, size=2),
}
