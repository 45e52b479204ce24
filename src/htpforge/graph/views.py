"""Reshapes and transposes as arithmetic on strides, so that a chain costs nothing until it is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

Shape = tuple[int, ...]
Run = tuple[int, int]
"""A length and a stride, in elements."""

MAX_TENSOR_RANK = 5


@dataclass(frozen=True)
class View:
    """A way to read a dense buffer: walk `runs`, outermost first, and fill `shape` with what comes."""

    shape: Shape
    runs: tuple[Run, ...]

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "View":
        return cls(tuple(shape), merged_runs([(prod(shape), 1)]))

    @property
    def is_dense(self) -> bool:
        return len(self.runs) <= 1

    def reshaped(self, shape: Sequence[int]) -> "View":
        assert prod(shape) == prod(self.shape), f"{self.shape} cannot become {shape}"
        return View(tuple(shape), self.runs)

    def transposed(self, perm: Sequence[int]) -> "View | None":
        """None if no strides describe the result."""
        shape = tuple(self.shape[axis] for axis in perm)
        moved = [axis for axis in perm if self.shape[axis] > 1]
        if moved == sorted(moved):
            return View(shape, self.runs)
        axes = self.runs_by_axis()
        return None if axes is None else View(shape, merged_runs(run for axis in perm for run in axes[axis]))

    def runs_by_axis(self) -> list[list[Run]] | None:
        """None if the end of an axis cuts a run into uneven parts."""
        pending = list(self.runs)
        axes = []
        for size in self.shape:
            runs = []
            while size > 1:
                length, stride = pending.pop(0)
                if length > size and length % size == 0:
                    pending.insert(0, (length // size, stride))
                    length, stride = size, stride * (length // size)
                if size % length:
                    return None
                runs.append((length, stride))
                size //= length
            axes.append(runs)
        return axes

    def memory_order(self) -> list[int]:
        """The axes from outermost to innermost in the buffer. Axes of size 1 keep their places."""
        axes = self.runs_by_axis()
        if axes is None:
            return list(range(len(self.shape)))
        wide = [axis for axis, runs in enumerate(axes) if runs]
        by_stride = iter(sorted(wide, key=lambda axis: -min(stride for _, stride in axes[axis])))
        return [next(by_stride) if runs else axis for axis, runs in enumerate(axes)]


def inverse(perm: Sequence[int]) -> Shape:
    return tuple(perm.index(axis) for axis in range(len(perm)))


def transposes(stored: Shape, view: View, most_axes: int) -> list[tuple[Shape, Shape]]:
    """The (shape to reshape to, permutation) steps that put a buffer of shape `stored` in the view's order.

    It is one step unless that needs more than `most_axes`. It spares a Reshape on either side if it can.
    """
    if view.is_dense:
        return []
    for shape in (stored, tuple(view.shape[axis] for axis in view.memory_order())):
        if len(shape) <= most_axes and (perm := _permutation(shape, view)):
            return [(shape, perm)]
    held = sorted(view.runs, key=lambda run: -run[1])
    steps: list[tuple[Shape, Shape]] = []
    done = 0
    while len(held) - max(done - 1, 0) > most_axes:  # Bring one run forward at a time.
        at = held.index(view.runs[done])
        if at > done:
            parts = (held[:done], held[done:at], held[at : at + 1], held[at + 1 :])
            steps.append((tuple(prod(length for length, _ in part) for part in parts), (0, 2, 1, 3)))
            held.insert(done, held.pop(at))
        done += 1
    shape = tuple(length for length, _ in held[done:])
    perm = tuple(held[done:].index(run) for run in view.runs[done:])
    if done:
        shape, perm = (prod(length for length, _ in held[:done]), *shape), (0, *(axis + 1 for axis in perm))
    return [*steps, (shape, perm)]


def _permutation(shape: Shape, view: View) -> Shape | None:
    """The permutation of `shape` that reads in the view's order, and gives its shape if possible."""
    outer_stride = {prod(shape[axis:]): axis for axis, size in enumerate(shape) if size > 1}
    wide = []
    for length, stride in view.runs:
        reach = length * stride
        while reach > stride:
            if reach not in outer_stride:
                return None
            wide.append(outer_stride[reach])
            reach //= shape[wide[-1]]
        if reach != stride:
            return None
    narrow = [axis for axis, size in enumerate(shape) if size == 1]
    slots = view.shape if sorted(view.shape) == sorted(shape) else shape
    return tuple(wide.pop(0) if size > 1 else narrow.pop(0) for size in slots)


def merged_runs(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for length, stride in runs:
        if merged and merged[-1][1] == length * stride:
            merged[-1] = (merged[-1][0] * length, stride)
        elif length > 1:
            merged.append((length, stride))
    return tuple(merged)
