"""What both readers make: a flat list of ops under their PIR names, each tensor assigned once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# A tensor's name, a list of them, a value that the legacy format keeps in an attribute, or nothing.
Operand = str | list[str] | np.ndarray | None

DTYPE_CODES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
}


class Malformed(Exception):
    """The file breaks the rules of its format. The message says where."""


@dataclass(frozen=True)
class TensorType:
    """A dimension of -1 is dynamic."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass
class Block:
    """A branch, or a loop's body. A branch that has no value for a result gives None."""

    arguments: list[str]
    ops: list["Op"]
    results: list[str | None]

    @property
    def reads(self) -> list[str]:
        """What it takes from outside."""
        own = {*self.arguments, *(name for op in self.ops for name in op.writes)}
        read = (*(name for op in self.ops for name in op.reads), *self.results)
        return [name for name in read if name and name not in own]


@dataclass
class Op:
    """One op.

    type:       the PIR name that it is converted under; None for a legacy op without a counterpart.
    written_as: its name in the file.
    layer:      where the user finds it: the layer's path, or else its first result.
    blocks:     an `if` has its two branches. A `while` has its body, which gives the condition and then its
                next arguments; the op's inputs are the first of each.
    """

    type: str | None
    written_as: str
    layer: str
    inputs: list[Operand]
    outputs: list[str | list[str] | None]
    attributes: dict[str, Any]
    blocks: list[Block] = field(default_factory=list)

    @property
    def reads(self) -> list[str]:
        return [*_names(self.inputs), *(name for block in self.blocks for name in block.reads)]

    @property
    def writes(self) -> list[str]:
        return list(_names(self.outputs))


@dataclass
class Program:
    """A model's graph.

    outputs:     from the name that users see to the tensor.
    one_element: results that the file declares as [1]. Before Paddle 2.5 that stood for a scalar, and the ops
                 that follow count on the axis.
    old_slices:  the file may be from a Paddle in which a backward slice that ends at -1 runs to the start.
    """

    inputs: dict[str, TensorType] = field(default_factory=dict)
    parameters: dict[str, TensorType] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    one_element: set[str] = field(default_factory=set)
    old_slices: bool = True

    def ops_for(self, tensors: Iterable[str]) -> list[Op]:
        return needed_for(self.ops, tensors)


def needed_for(ops: list[Op], tensors: Iterable[str | None]) -> list[Op]:
    """The ops that it takes to compute `tensors`, in order."""
    wanted = set(tensors)
    needed = []
    for op in reversed(ops):
        if wanted.intersection(op.writes):
            wanted.update(op.reads)
            needed.append(op)
    return needed[::-1]


def _names(operands: Iterable[Operand]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, str):
            yield operand
        elif isinstance(operand, list):
            yield from operand
