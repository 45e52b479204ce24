"""Pools: windowed, global and adaptive."""

from collections.abc import Sequence

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.ops.convolution import per_axis, window_pads
from htpforge.paddle.registry import NeedsShapes, Unsupported, converts
from htpforge.paddle.tensors import (
    MAX_TABLE,
    Ints,
    bounded,
    channel_first,
    choose,
    fixed,
    ints,
    move_axis,
    reduce,
    restore_layout,
)

_EXTENT = "its input's height and width"


@converts("pool2d", "pool3d", "max_pool2d_with_index")
def pool(
    g: Builder,
    x: Value,
    kernel: Ints | None = None,
    *,
    kernel_size: Sequence[int] = (),
    pooling_type: str = "max",
    strides: Sequence[int] | None = None,
    paddings: Sequence[int] = (),
    padding_algorithm: str = "EXPLICIT",
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    data_format: str = "NCHW",
) -> Value:
    """An adaptive pool to a size above 1 needs fixed shapes. The indices of the maxima are not supported."""
    kind = choose({"max": "MaxPool", "avg": "AveragePool"}, pooling_type, "pooling type")
    x = channel_first(g, x, data_format)
    window = ints(kernel or kernel_size, "kernel size")
    if global_pooling or (adaptive and set(window) == {1}):
        result = g.op(f"Global{kind}", x)
    elif adaptive:
        result = _adaptive(g, x, kind, per_axis(window, x.rank - 2, "output size"))
    else:
        window, strides = per_axis(window, x.rank - 2, "kernel"), per_axis(strides, x.rank - 2, "strides")
        pads = window_pads(padding_algorithm, paddings, x.shape[2:], window, strides)
        ceil_mode = ceil_mode and max(strides) > 1
        result = _windowed(g, x, kind, window, strides, pads, ceil_mode, kind == "MaxPool" or exclusive)
    return restore_layout(g, result, data_format)


def _windowed(
    g: Builder,
    x: Value,
    kind: str,
    kernel: list[int],
    strides: list[int],
    pads: list[int] | None,
    ceil_mode: bool,
    exclusive: bool,
) -> Value:
    def node(**attributes: object) -> Value:
        counts_pads = None if exclusive else 1
        return g.op(
            kind,
            x,
            shape=None,
            kernel_shape=kernel,
            strides=strides,
            count_include_pad=counts_pads,
            **attributes,
        )

    if pads is None:
        if ceil_mode or not exclusive:
            raise NeedsShapes(f"{_EXTENT} must be fixed")
        return node(auto_pad="SAME_UPPER")
    rank = len(kernel)
    starts, ends = pads[:rank], pads[rank:]
    if not all(isinstance(dim, int) for dim in x.shape[2:]):
        # ONNX drops a last window that starts in the padding, and counts padding in its own way.
        drops = ceil_mode and any(e + s > k for e, s, k in zip(ends, strides, kernel, strict=True))
        if drops or (not exclusive and (ceil_mode or starts != ends)):
            raise NeedsShapes(f"{_EXTENT} must be fixed")
        _check_pads(pads, kernel)
        return node(pads=pads, ceil_mode=1 if ceil_mode else None)

    # With fixed sizes, rounding up is just more padding at the end.
    share = np.ones(())
    for i, (size, window, stride) in enumerate(zip(map(int, x.shape[2:]), kernel, strides, strict=True)):
        room = size + starts[i] + ends[i] - window + (stride - 1) * ceil_mode
        count = bounded(int(room / stride) + 1)  # Paddle rounds towards zero.
        if count == 0:
            raise ValueError(f"its kernel {kernel} is larger than its input")
        ends[i] = max(ends[i], (count - 1) * stride + window - size - starts[i])
        # Where pads count, Paddle counts only as many at the end as there are at the start.
        counted = np.minimum(window, size + 2 * starts[i] - np.arange(count) * stride)
        if not exclusive:
            factors = window / counted if counted.min() < window else np.ones(1)
            bounded(share.size * factors.size, MAX_TABLE)
            share = np.multiply.outer(share, factors)
    _check_pads(starts + ends, kernel)
    result = node(pads=starts + ends)
    return result if (share == 1).all() else result * g.constant(share, x.dtype)


def _check_pads(pads: list[int], kernel: list[int]) -> None:
    if any(pad >= window for pad, window in zip(pads, kernel * 2, strict=True)):
        raise Unsupported("one of its windows lies wholly in the padding")


def _adaptive(g: Builder, x: Value, kind: str, counts: list[int]) -> Value:
    """One plain pool for the axes whose windows are evenly spaced; the other axes one at a time."""
    kernel, strides = [1] * len(counts), [1] * len(counts)
    for i, count in enumerate(counts):
        axis = 2 + i
        if count == 1 and not isinstance(x.shape[axis], int):
            x = reduce(g, "ReduceMax" if kind == "MaxPool" else "ReduceMean", x, [axis])
            continue
        size = bounded(fixed(x.shape[axis], _EXTENT))
        bounded(size * count, MAX_TABLE)
        edges = np.arange(bounded(count) + 1) * size
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        lengths, steps = set((ends - starts).tolist()), set(np.diff(starts).tolist()) or {1}
        if len(lengths) == len(steps) == 1 and 0 not in steps:
            kernel[i], strides[i] = lengths.pop(), steps.pop()
        elif kind == "MaxPool":
            members = np.minimum(starts[:, None] + np.arange(max(lengths)), ends[:, None] - 1)
            x = reduce(g, "ReduceMax", g.op("Gather", x, g.constant(members), axis=axis), [axis + 1], False)
        else:
            rows = np.arange(size)[:, None]
            weights = g.constant(((starts <= rows) & (rows < ends)) / (ends - starts), x.dtype)
            x = move_axis(g, g.op("MatMul", move_axis(g, x, axis, -1), weights), -1, axis)
    return g.op(kind, x, kernel_shape=kernel, strides=strides) if max(kernel) > 1 else x
