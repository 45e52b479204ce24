"""A QNN graph under construction: it names things, and drops what turns out not to be needed."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Graph, Node, Role, Scalar, Tensor
from htpforge.qnn.lowering.formats import Format

_SCALAR_TYPES = {bool: DataType.BOOL_8, int: DataType.UINT_32, float: DataType.FLOAT_32}


class Draft:
    """`reserved` names are kept for the graph's inputs and outputs."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = dict.fromkeys(reserved, 1)
        self.makers: dict[int, str] = {}  # the type of the node that writes each tensor, by its id()
        self._constants: dict[Any, Tensor] = {}
        self._nodes: list[tuple[Node, Sequence[Tensor], Sequence[Tensor]]] = []

    def tensor(self, name: str, shape: Sequence[int], format: Format) -> Tensor:
        sizes = tuple(int(size) for size in shape) or (1,)
        return Tensor(self.unique(name), Role.INTERMEDIATE, format.dtype, sizes, format.encoding)

    def constant(self, name: str, data: np.ndarray, dtype: DataType, encoding: Encoding | None) -> Tensor:
        """Equal constants are stored once."""
        data = np.ascontiguousarray(data, dtype.numpy)
        key = (dtype, encoding, data.shape, hashlib.sha256(data.data).digest())
        if key not in self._constants:
            self._constants[key] = Tensor(self.unique(name), Role.CONSTANT, dtype, data.shape, encoding, data)
        return self._constants[key]

    def node(
        self,
        name: str,
        type: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        params: Mapping[str, Any],
        origin: str,
    ) -> None:
        """A param is a bool, an unsigned int, a float, a Scalar, unsigned ints or an int32 array."""
        node = Node(self.unique(name), type, [], [], origin=origin)
        node.params = {key: self.param(f"{node.name}_{key}", value) for key, value in params.items()}
        self.makers.update(dict.fromkeys(map(id, outputs), type))
        self._nodes.append((node, inputs, outputs))

    def finish(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        """The nodes that lead to the outputs. Inputs and outputs are listed in the given order."""
        needed = {tensor.name for tensor in outputs}
        kept = []
        for node, reads, writes in reversed(self._nodes):
            if any(tensor.name in needed for tensor in writes):
                needed.update(tensor.name for tensor in reads)
                kept.append((node, reads, writes))
        graph = Graph(name, {tensor.name: tensor for tensor in inputs})
        for node, reads, writes in reversed(kept):
            node.inputs = [tensor.name for tensor in reads]
            node.outputs = [tensor.name for tensor in writes]
            graph.nodes.append(node)
            graph.tensors.update({t.name: t for t in (*reads, *writes) if t.role is not Role.OUTPUT})
        graph.tensors.update({tensor.name: tensor for tensor in outputs})
        return graph

    def param(self, name: str, value: Any) -> Scalar | Tensor:
        if isinstance(value, Scalar | Tensor):
            return value
        if type(value) in _SCALAR_TYPES:
            return Scalar(_SCALAR_TYPES[type(value)], value)
        dtype = DataType.INT_32 if isinstance(value, np.ndarray) else DataType.UINT_32
        data = np.array(value, dtype.numpy)
        return Tensor(self.unique(name), Role.CONSTANT, dtype, data.shape, data=data)

    def unique(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            name = f"{wish}_{self._taken[wish]}"
            self._taken[wish] += 1
        self._taken[name] = 1
        return name
