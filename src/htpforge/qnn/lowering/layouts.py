"""Choosing the shape and axis order in which an op runs, so that its inputs need not move."""

from collections.abc import Collection, Hashable, Sequence
from math import prod

from htpforge.graph.views import Shape
from htpforge.qnn.lowering.values import Activation, Value

Layout = tuple[tuple[int, ...], ...]
"""For each axis of a QNN tensor, the ONNX axes that it holds. ONNX axes of size 1 may be left out."""

TILE_ROWS, TILE_CHANNELS = 8, 32  # HTP keeps a feature map in tiles of this size.
MAX_RANK = 4
"""The rank that all of HTP's kernels take."""


def may_be_folded(stored: Shape) -> bool:
    """Round a norm or a MatMul, the compiler makes more and shorter rows of a few long ones. It carries that
    on through the ops before and after, and not all of those bear it."""
    return len(stored) > 2 and 1 < stored[-3] < TILE_ROWS and stored[-2] % 4 == 0


def in_order(axes: Sequence[int]) -> Layout:
    return tuple((axis,) for axis in axes) or ((),)


def channel_last(rank: int) -> Layout:
    """NHWC or NDHWC. One spatial axis gets a height of 1."""
    return ((0,), (), (2,), (1,)) if rank == 3 else in_order([0, *range(2, rank), 1])


def stored_shape(shape: Shape, layout: Layout) -> Shape:
    return tuple(prod(shape[axis] for axis in group) for group in layout)


def axis_order(layout: Layout, rank: int) -> list[int]:
    held = [axis for group in layout for axis in group]
    return held + [axis for axis in range(rank) if axis not in held]


def position(layout: Layout, axis: int) -> int:
    """The QNN axis that holds an ONNX axis."""
    return next(index for index, group in enumerate(layout) if axis in group)


def arrange(values: Sequence[Value], apart: Collection[int] = (), *, last: Sequence[int] = ()) -> Layout:
    """The cheapest layout for values of one rank that broadcast against each other.

    Each axis in `apart` gets a QNN axis of its own. Those in `last` share the innermost one.
    """
    kinds: dict[int, Hashable] = {}  # Axes may share a QNN axis if they are of one kind.
    for axis in range(len(values[0].shape)):
        spread = tuple(value.shape[axis] > 1 for value in values)
        if axis in last:
            kinds[axis] = "last"
        elif axis in apart:
            kinds[axis] = axis
        elif any(spread):
            kinds[axis] = spread
    activations = [value for value in values if isinstance(value, Activation)]
    if not activations:
        return _fresh(range(len(values[0].shape)), kinds, last)
    # Among equals, follow the one that looks as if a convolution wrote it: another is likely to come.
    leaders = sorted(activations, key=lambda x: (-prod(x.shape), x.view.is_dense, -len(x.tensor.shape)))
    choices = [
        _held(value, kinds, last) or _fresh(value.view.memory_order(), kinds, last) for value in leaders
    ]
    return min(choices, key=lambda layout: sum(prod(x.shape) for x in activations if moves(x, layout)))


def moves(value: Activation, layout: Layout) -> bool:
    """Whether it takes a Transpose to bring the value into a layout."""
    view = value.view.transposed(axis_order(layout, len(value.shape)))
    return view is None or not view.is_dense


def _held(value: Activation, kinds: dict[int, Hashable], last: Sequence[int]) -> Layout | None:
    """The layout that the value's tensor has already, if the op can run in it."""
    wide = [axis for axis in value.view.memory_order() if value.shape[axis] > 1]
    narrow = [axis for axis, size in enumerate(value.shape) if size == 1]
    groups = []
    for size in value.tensor.shape:
        group = [narrow.pop(0)] if size == 1 and narrow else []
        while wide and prod(value.shape[axis] for axis in group) < size:
            group.append(wide.pop(0))
        groups.append(tuple(group))
    layout = tuple(groups)
    fits = (
        len(layout) <= MAX_RANK
        and stored_shape(value.shape, layout) == value.tensor.shape
        and not any(axis in kinds for axis in narrow)
        and all(len({kinds[axis] for axis in group if axis in kinds}) <= 1 for group in layout)
        and (not last or layout[-1] == tuple(last))
    )
    return layout if fits else None


def _fresh(order: Sequence[int], kinds: dict[int, Hashable], last: Sequence[int]) -> Layout:
    """An axis each, in this order; then axes are dropped and joined until the rank is low enough."""
    groups = [(axis,) for axis in order if axis not in last] + ([tuple(last)] if last else [])
    for group in [group for group in groups if group[0] not in kinds]:
        if len(groups) > MAX_RANK:
            groups.remove(group)
    joined: list[tuple[int, ...]] = []
    for index, group in enumerate(groups):
        too_many = len(joined) + len(groups) - index > MAX_RANK
        if too_many and joined and kinds[joined[-1][0]] == kinds[group[0]]:
            joined[-1] += group
        else:
            joined.append(group)
    return tuple(joined) or ((),)
