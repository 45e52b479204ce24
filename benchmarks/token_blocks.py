"""The blocks of transformers and speech models, for pairs.py. Each takes [batch, tokens, width]."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from blocks import conv, cut, norm, pool, product, resize, split, swapped
from random_graph import RandomGraph, Tensor, Unfit


def dense(g, x, width=0):
    width = width or x.shape[-1]
    return g.op("Add", product(g, x, width), g.weights(width))


def features(g: RandomGraph, shape: tuple[int, ...]) -> Tensor:
    return dense(g, g.real((*shape[:-1], 8), -1, 1), shape[-1])


def along_time(g, x, block):
    return swapped(g, block(g, swapped(g, x)))


def heads(g, x, count):
    return g.op("Transpose", g.op("Reshape", x, [*x.shape[:2], count, -1]), perm=[0, 2, 1, 3])


def merged(g, x):
    return g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 1, 3]), [x.shape[0], x.shape[2], -1])


def attended(g, queries, keys, values, adjust=lambda logits: logits):
    logits = g.op("Mul", g.op("MatMul", queries, swapped(g, keys)), 1 / queries.shape[-1])
    return merged(g, g.op("MatMul", g.op("Softmax", adjust(logits)), values))


def attention(g, x, count=2, adjust=lambda g, logits: logits):
    parts = (heads(g, each, count) for each in (dense(g, x), dense(g, x), x))
    return attended(g, *parts, partial(adjust, g))


def masked(g, type, *operands):
    """A growing graph takes no huge values, so the second operand, the mask, gets them afterwards."""
    result = g.op(type, *operands)
    g.constants[g.nodes[-1].input[1]] *= np.float32(1e8)
    return result


def causal(g, logits):
    return masked(g, "Add", logits, np.triu(np.full(logits.shape[2:], -12, np.float32), 1))


def padded(g, logits):
    count = logits.shape[-1]
    kept = g.input(np.stack([np.arange(count) <= count // share for share in (1, 2)]).astype(np.int64))
    return masked(g, "Where", g.op("Equal", kept, [0]), -12.0, logits)


def packed_attention(g, x):
    batch, tokens, width = x.shape
    packed = g.op("Reshape", dense(g, x, 3 * width), [batch, tokens, 3, 2, -1])
    packed = g.op("Transpose", packed, perm=[2, 0, 3, 1, 4])
    return attended(g, *(g.op("Gather", packed, np.array(index)) for index in range(3)))


def cached_attention(g, x):
    """With earlier keys and values, of which two heads share each."""
    shape = (x.shape[0], 2, 5, x.shape[2] // 4)

    def repeated():
        new = heads(g, dense(g, x, x.shape[2] // 2), 2)
        whole = g.op("Concat", g.real(shape, -1, 1), new, axis=2)
        twice = g.op("Expand", g.op("Unsqueeze", whole, [2]), [1, 1, 2, 1, 1])
        return g.op("Reshape", twice, [shape[0], 4, *whole.shape[2:]])

    return attended(g, heads(g, x, 4), repeated(), repeated())


def cross_attention(g, x):
    return attended(g, heads(g, features(g, (x.shape[0], 5, x.shape[2])), 2), heads(g, x, 2), heads(g, x, 2))


def rotary(g, x):
    x = heads(g, x, 2)
    first, second = split(g, x, 3)
    turned, angles = g.op("Concat", g.op("Neg", second), first, axis=3), 3 * g.weights(*x.shape[2:])
    return merged(g, g.op("Add", g.op("Mul", x, np.cos(angles)), g.op("Mul", turned, np.sin(angles))))


def interleaved(g, x):
    pair = [g.op("Unsqueeze", cut(g, x, 2, start, step=2), [3]) for start in (1, 0)]
    return g.op("Reshape", g.op("Concat", *pair, axis=3), list(x.shape))


def rms_norm(g, x):
    size = g.op("Sqrt", g.op("Add", g.op("ReduceMean", g.op("Pow", x, 2.0), [-1]), 1e-6))
    return g.op("Mul", g.op("Div", x, size), g.weights(x.shape[-1], low=0.5))


def gated(g, x):
    gate, values = split(g, x, 2)
    return g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), values)


def joined(g, x, other, axis):
    shape = list(x.shape)
    shape[axis] = 1 if axis == 1 else 8
    return g.op("Concat", other(g, tuple(shape)), x, axis=axis)


def written(g, x):
    """Into a cache, at a place that is an input."""
    place = g.integers((1, 1), 0, x.shape[1] - 1)
    rows = g.op("Transpose", x, perm=[1, 0, 2])
    return g.op(
        "Transpose", g.op("ScatterND", rows, place, features(g, (1, *rows.shape[1:]))), perm=[1, 0, 2]
    )


def recurrent(g, x, type, gates, directions=1):
    if g.precision != "fp16" and x.shape[1] > 20:
        raise Unfit  # The emulator is too slow.
    sizes = (x.shape[2], 16)
    weights = (g.weights(directions, 16 * gates, size) / np.float32(math.sqrt(size)) for size in sizes)
    direction = "bidirectional" if directions == 2 else "forward"
    y = g.op(type, g.op("Transpose", x, perm=[1, 0, 2]), *weights, hidden_size=16, direction=direction)
    return g.op("Reshape", g.op("Transpose", y, perm=[2, 0, 1, 3]), [*x.shape[:2], -1])


def windows(g, x):
    return g.op("Reshape", x, [2 * x.shape[0], -1, x.shape[2]])


def causal_conv(g, x):
    return conv(g, g.op("Pad", x, [0, 0, 3, 0, 0, 0]), kernel=4, group=0, padded=False)


BLOCKS: dict[str, Callable[[RandomGraph, Tensor], Tensor]] = {
    "dense": dense,
    "dense-to-40": partial(product, width=40),
    "dense-to-1": partial(dense, width=1),
    "token-mixing": partial(along_time, block=dense),
    "attention": attention,
    "one-head": partial(attention, count=1),
    "causal": partial(attention, count=4, adjust=causal),
    "masked": partial(attention, adjust=padded),
    "position-bias": partial(attention, adjust=lambda g, x: g.op("Add", x, g.weights(*x.shape[1:]))),
    "packed": packed_attention,
    "cached": cached_attention,
    "cross": cross_attention,
    "similarity": lambda g, x: g.op("Mul", g.op("MatMul", x, swapped(g, x)), 2 / x.shape[2]),
    "rotary": rotary,
    "interleaved": interleaved,
    "layer-norm": partial(norm, type="LayerNormalization", axis=-1),
    "rms-norm": rms_norm,
    "l2-norm": lambda g, x: g.op("LpNormalization", x, axis=-1),
    "instance-norm": partial(along_time, block=partial(norm, type="InstanceNormalization")),
    "softmax": lambda g, x: g.op("Softmax", x),
    "softmax-in-time": lambda g, x: g.op("Softmax", x, axis=1),
    "log-softmax": lambda g, x: g.op("LogSoftmax", x),
    "gelu": lambda g, x: g.op("Gelu", x),
    "tanh": lambda g, x: g.op("Tanh", x),
    "squared-relu": lambda g, x: g.op("Pow", g.op("Relu", x), 2.0),
    "snake": lambda g, x: g.op("Add", x, g.op("Pow", g.op("Sin", x), 2.0)),
    "clip": lambda g, x: g.op("Clip", x, -0.5, 1.0),
    "gated": gated,
    "residual": lambda g, x: g.op("Add", x, features(g, x.shape)),
    "positions": lambda g, x: g.op("Add", x, g.weights(*x.shape[1:])),
    "embedding": lambda g, x: g.op(
        "Add", x, g.op("Gather", g.weights(50, x.shape[2]), g.integers(x.shape[:2], 0, 49))
    ),
    "layer-scale": lambda g, x: g.op("Mul", x, g.weights(x.shape[2])),
    "modulated": lambda g, x: g.op("Mul", x, features(g, (x.shape[0], 1, x.shape[2]))),
    "by-token": lambda g, x: g.op("Mul", x, g.op("Sigmoid", dense(g, x, 1))),
    "mean": lambda g, x: g.op("ReduceMean", x, [1]),
    "maximum": lambda g, x: g.op("ReduceMax", x, [1]),
    "running-sum": lambda g, x: g.op("CumSum", x, np.array(1)),
    "class-token": partial(joined, other=lambda g, shape: g.weights(*shape), axis=1),
    "joined-width": partial(joined, other=features, axis=2),
    "first-token": partial(cut, axis=1, start=0, end=1),
    "last-token": partial(cut, axis=1, start=-1),
    "without-first": partial(cut, axis=1, start=1),
    "cut-width": partial(cut, axis=2, start=8),
    "picked": lambda g, x: g.op("Gather", x, g.integers((6,), 0, x.shape[1] - 1), axis=1),
    "written": written,
    "rolled": lambda g, x: g.op("Concat", cut(g, x, 1, 3), cut(g, x, 1, 0, 3), axis=1),
    "reversed": lambda g, x: cut(g, x, 1, -1, -(2**31), -1),
    "pad-tokens": lambda g, x: g.op("Pad", x, [0, 0, 0, 0, 3, 0]),
    "tiled": lambda g, x: g.op("Tile", x, [1, 2, 1]),
    "stacked": lambda g, x: g.op("Reshape", x, [x.shape[0], -1, 2 * x.shape[2]]),
    "windows": windows,
    "swapped": swapped,
    "conv3/2": partial(along_time, block=partial(conv, kernel=3, stride=2)),
    "grouped15": partial(along_time, block=partial(conv, kernel=15, group=4)),
    "depthwise31": partial(along_time, block=partial(conv, kernel=31, group=0)),
    "causal-conv": partial(along_time, block=causal_conv),
    "transposed8/4": partial(along_time, block=partial(conv, kernel=8, stride=4, type="ConvTranspose")),
    "mean2/2": partial(along_time, block=partial(pool, type="AveragePool", kernel=2, stride=2)),
    "stretched": partial(along_time, block=partial(resize, mode="linear", factor=1.5)),
    "lstm": partial(recurrent, type="LSTM", gates=4, directions=2),
    "gru": partial(recurrent, type="GRU", gates=3),
}
