"""Reading and writing slices."""

from collections.abc import Sequence

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import (
    END,
    Ints,
    Size,
    axis_of,
    cast,
    expand,
    positions,
    reshape,
    sizes,
    sizes_of,
    squeeze,
    unsqueeze,
    vector,
)


def _slice(
    g: Builder, x: Value, axes: Sequence[int], starts: list[Size], ends: list[Size], steps: list[Size]
) -> Value:
    axes = [axis_of(axis, x.rank) for axis in axes]
    ends = [END if isinstance(end, int) and end >= 2**31 - 1 else end for end in ends]
    ranges = [r for r in zip(starts, ends, axes, steps, strict=True) if (r[0], r[1], r[3]) != (0, END, 1)]
    if not ranges:
        return x
    shape = [None if any(r[2] == i for r in ranges) else dim for i, dim in enumerate(x.shape)]
    operands = [vector(g, column) for column in zip(*ranges, strict=True)]
    return g.op("Slice", x, *operands[: 3 if set(steps) == {1} else 4], shape=shape)


def _ends(g: Builder, ends: Ints, steps: list[Size]) -> list[Size]:
    """Older versions of Paddle write `[::-1]` with an end of -1, which now gives an empty slice."""
    return [
        -END if g.old_slices and end == -1 and isinstance(step, int) and step < 0 else end
        for end, step in zip(sizes(g, ends), steps, strict=True)
    ]


@converts("slice", "strided_slice")
def slice_(
    g: Builder,
    x: Value,
    starts: Ints,
    ends: Ints,
    strides: Ints | None = None,
    *,
    axes: Sequence[int],
    decrease_axis: Sequence[int] = (),
) -> Value:
    first, steps = sizes(g, starts), sizes(g, strides) or [1] * len(axes)
    last = _ends(g, ends, steps)
    for i, axis in enumerate(axes):
        if axis in decrease_axis:  # An index of -1 is written as the range -1:0.
            if isinstance(start := first[i], Value):
                first[i] = start % sizes_of(g, x)[axis]
            last[i], steps[i] = END if first[i] == -1 else first[i] + 1, 1
    return squeeze(g, _slice(g, x, axes, first, last, steps), decrease_axis)


@converts("set_value")
def set_constant(
    g: Builder,
    x: Value,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    values: Sequence[float] = (),
) -> Value:
    value = g.constant(np.reshape(values, shape), x.dtype)
    return set_value(
        g, x, value, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes
    )


@converts("set_value_with_tensor")
def set_value(
    g: Builder,
    x: Value,
    value: Value | None,
    starts: Ints,
    ends: Ints,
    steps: Ints | None,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    values: Sequence[float] = (),
) -> Value:
    value = cast(g, value or g.constant(np.reshape(values, shape)), x.dtype)
    first, strides = sizes(g, starts), sizes(g, steps) or [1] * len(axes)
    last = _ends(g, ends, strides)
    whole = sizes_of(g, x)
    for i, axis in enumerate(axes):
        if axis in decrease_axes:
            first[i] = first[i] % whole[axis]
            last[i] = first[i] + 1
    region = sizes_of(g, _slice(g, x, axes, first, last, strides))
    update = expand(g, _line_up(g, value, x.rank, decrease_axes, none_axes), region)
    if not axes:
        return update
    if len(axes) == 1 and strides == [1] and (joined := _splice(g, x, update, axes[0], first[0], last[0])):
        return joined

    # One index for each element of the region, over the leading axes up to the last one that is sliced.
    sliced = {axis_of(axis, x.rank): i for i, axis in enumerate(axes)}
    depth = max(sliced) + 1
    coordinates = []
    for axis in range(depth):
        line = positions(g, whole[axis])
        if (at := sliced.get(axis)) is not None:
            line = _slice(g, line, [0], [first[at]], [last[at]], [strides[at]])
        line = reshape(g, line, [-1 if i == axis else 1 for i in range(depth + 1)])
        coordinates.append(expand(g, line, [*region[:depth], 1]))
    return g.op("ScatterND", x, g.op("Concat", *coordinates, axis=depth), update)


def _line_up(g: Builder, value: Value, rank: int, dropped: Sequence[int], added: Sequence[int]) -> Value:
    """Give the value one axis for each of the target's, whatever integers and None did in the index."""
    if all(dim == 1 for dim in value.shape):
        return reshape(g, value, [])
    layout: list[int | None] = list(range(rank))
    for axis in added:
        layout.insert(axis, None)
    layout = [axis for axis in layout if axis not in dropped]
    if value.rank > len(layout):
        if value.rank == rank and not added and all(value.shape[axis] == 1 for axis in dropped):
            return value
        value = squeeze(g, value, range(value.rank - len(layout)))
    value = unsqueeze(g, value, range(len(layout) - value.rank))
    value = squeeze(g, value, [i for i, axis in enumerate(layout) if axis is None])
    return unsqueeze(g, value, sorted(dropped))


def _splice(g: Builder, x: Value, update: Value, axis: int, start: Size, end: Size) -> Value | None:
    """The common case as a Concat, which suits an NPU better than a scatter."""
    size = x.shape[axis]
    if not (isinstance(size, int) and isinstance(start, int) and isinstance(end, int)):
        return None
    start, end, _ = slice(start, end).indices(size)
    if start >= end:
        return x
    before = [_slice(g, x, [axis], [0], [start], [1])] if start else []
    after = [_slice(g, x, [axis], [end], [END], [1])] if end < size else []
    return g.op("Concat", *before, update, *after, axis=axis) if before or after else update
