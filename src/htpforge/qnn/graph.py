"""The typed QNN graph: what lowering gives, and what the file writers and the compiler take."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from htpforge.model.encoding import Encoding


class DataType(IntEnum):
    """QNN's element types, by their codes: the family in the high byte, the width in the low one."""

    INT_8 = 0x0008
    INT_16 = 0x0016
    INT_32 = 0x0032
    INT_64 = 0x0064
    UINT_8 = 0x0108
    UINT_16 = 0x0116
    UINT_32 = 0x0132
    UINT_64 = 0x0164
    FLOAT_16 = 0x0216
    FLOAT_32 = 0x0232
    SFIXED_POINT_8 = 0x0308
    SFIXED_POINT_16 = 0x0316
    SFIXED_POINT_32 = 0x0332
    UFIXED_POINT_8 = 0x0408
    UFIXED_POINT_16 = 0x0416
    UFIXED_POINT_32 = 0x0432
    BOOL_8 = 0x0508

    @cached_property
    def bits(self) -> int:
        return int(f"{self & 0xFF:x}")

    @property
    def is_quantized(self) -> bool:
        return self >> 8 in (3, 4)

    @cached_property
    def numpy(self) -> np.dtype:
        return np.dtype(f"{'iufiub'[self >> 8]}{self.bits // 8}")


class Role(IntEnum):
    """QNN's tensor types, by their codes."""

    INPUT = 0
    OUTPUT = 1
    INTERMEDIATE = 3
    CONSTANT = 4
    NULL = 5


@dataclass(frozen=True)
class Source:
    """The float model's input or output that a graph input or output stands for.

    Transposing the QNN tensor by `permutation` gives the source's layout.
    """

    name: str
    dtype: str  # numpy's name for it
    shape: tuple[int, ...]
    permutation: tuple[int, ...]


@dataclass
class Tensor:
    name: str
    role: Role
    dtype: DataType
    shape: tuple[int, ...]
    encoding: Encoding | None = None
    data: np.ndarray | None = None  # constants only: quantized, and in QNN's layout
    source: Source | None = None  # inputs and outputs only


@dataclass(frozen=True)
class Scalar:
    dtype: DataType
    value: int | float


@dataclass
class Node:
    """One op, with the API's type name (`Conv2d`, `ElementWiseBinary`). Tensor params are constants."""

    name: str
    type: str
    inputs: list[str]
    outputs: list[str]
    params: dict[str, Scalar | Tensor] = field(default_factory=dict)
    origin: str = ""  # the ONNX node that it came from, for errors: "Conv 'stem/conv'"


@dataclass
class Graph:
    """Nodes are in execution order. `tensors` holds all but the nodes' params. Every name is unique."""

    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors.values() if tensor.role is Role.INPUT]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors.values() if tensor.role is Role.OUTPUT]

    def part(self, nodes: Sequence[Node]) -> "Graph":
        """The nodes alone. What they take from others becomes an input, and what they give them an output."""
        names = {node.name for node in nodes}
        needed_elsewhere = {name for node in self.nodes if node.name not in names for name in node.inputs}
        tensors = {name: self.tensors[name] for node in nodes for name in node.inputs}
        for name, tensor in tensors.items():
            if tensor.role in (Role.INTERMEDIATE, Role.OUTPUT):
                tensors[name] = replace(tensor, role=Role.INPUT)
        for name in (name for node in nodes for name in node.outputs):
            tensor = self.tensors[name]
            tensors[name] = replace(tensor, role=Role.OUTPUT) if name in needed_elsewhere else tensor
        return Graph(self.name, tensors, list(nodes))
