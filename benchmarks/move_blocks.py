"""Blocks that move values about, for pairs.py. Each takes any rank, and draws its axes.

Between them stand ops that read one axis, so that the moves cannot all be merged into one.
"""

import math
from collections.abc import Callable

import numpy as np
from blocks import cut, product, split, swapped
from random_graph import RandomGraph, Tensor, Unfit


def long_axis(g, x):
    axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    return axes[g.integer(0, len(axes) - 1)]


def transposed(g, x):
    if x.rank < 2:
        raise Unfit
    first = int(g.chance(0.8))
    return g.op(
        "Transpose", x, perm=[*range(first), *(first + g.random.permutation(x.rank - first)).tolist()]
    )


def parted(g, x):
    """One axis into two."""
    shape, axis = list(x.shape), long_axis(g, x)
    factors = [size for size in range(2, shape[axis]) if shape[axis] % size == 0]
    if x.rank > 4 or not factors:
        raise Unfit
    shape[axis : axis + 1] = g.pick(*factors), -1
    return g.op("Reshape", x, shape)


def merged(g, x):
    axis = g.integer(0, x.rank - 2 if x.rank > 2 else -1)
    return g.op("Reshape", x, [*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]])


def sliced(g, x):
    size = x.shape[axis := long_axis(g, x)]
    return cut(g, x, axis, *g.pick((0, size // 2), (size // 2, size), (1, size), (0, size, 2), (0, size - 1)))


def turned(g, x):
    first, second = split(g, x, axis := long_axis(g, x))
    return g.op("Concat", g.op("Neg", second) if g.chance() else second, first, axis=axis)


def padded(g, x):
    return g.op("Pad", x, [g.integer(0, 2), g.integer(1, 2)], None, [long_axis(g, x)])


def scaled(g, x):
    axis = long_axis(g, x)
    return g.op(g.pick("Mul", "Add"), x, g.weights(x.shape[axis], *[1] * (x.rank - axis - 1), low=0.3))


def broadcast(g, x):
    """With a constant or an input that lacks some of the axes."""
    shape = tuple(size if g.chance() else 1 for size in x.shape)
    other = g.weights(*shape, low=0.3) if g.chance(0.4) else g.real(shape, 0.3, 1)
    op = g.pick("Mul", "Mul", "Mul", "Add", "Add", "Sub", "Div", "Max")
    return g.op(op, *((x, other) if op == "Div" or g.chance(0.7) else (other, x)))


def reduced(g, x):
    return g.op(
        g.pick("ReduceMean", "ReduceMax"), x, [long_axis(g, x)], keepdims=int(x.rank < 4 or g.chance())
    )


def doubled(g, x):
    return g.op("Concat", x, g.op("Abs", x), axis=g.integer(0, x.rank - 1))


BLOCKS: dict[str, Callable[[RandomGraph, Tensor], Tensor]] = {
    "transposed": transposed,
    "parted": parted,
    "merged": merged,
    "parted-transposed": lambda g, x: transposed(g, parted(g, x)),
    "transposed-merged": lambda g, x: merged(g, transposed(g, x)),
    "sliced": sliced,
    "one-index": lambda g, x: g.op("Gather", x, np.array(g.pick(0, 1, -1)), axis=long_axis(g, x)),
    "halves-added": lambda g, x: g.op("Add", *split(g, x, long_axis(g, x))),
    "turned": turned,
    "doubled": doubled,
    "padded": padded,
    "scaled": scaled,
    "broadcast": broadcast,
    "reduced": reduced,
    "any-centred": lambda g, x: g.op("Sub", x, g.op("ReduceMean", x, [long_axis(g, x)])),
    "any-softmax": lambda g, x: g.op("Softmax", x, axis=long_axis(g, x)),
    "any-running-sum": lambda g, x: g.op("CumSum", x, np.array(long_axis(g, x))),
    "any-product": lambda g, x: product(g, x, g.pick(8, 24, 32, x.shape[-1])),
    "own-product": lambda g, x: g.op("MatMul", x, swapped(g, x)),
}
