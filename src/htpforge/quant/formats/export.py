"""Writing grids into a net, as QuantizeLinear and DequantizeLinear nodes."""

import hashlib
from collections.abc import Collection
from dataclasses import replace

import ml_dtypes
import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.model.static import Node, StaticModel, TensorType
from htpforge.quant.core.assign import Grids


def to_qdq(net: StaticModel, grids: Grids) -> StaticModel:
    """The standard QDQ form. Nodes, inputs and outputs keep their names."""
    return Writer(net, grids).write()


def _type(grid: Encoding) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, grid.dtype) if grid.bits == 4 else grid.dtype)


class Writer:
    def __init__(self, net: StaticModel, grids: Grids) -> None:
        self.net, self.grids = net, grids
        self.out = net.copy(nodes=[])
        self.node_names = {node.name for node in net.nodes}
        self.current: dict[str, str] = {}  # an activation -> what its readers get
        self.shared: dict[tuple[object, Encoding], str] = {}

    def write(self, rounded_inputs: Collection[str] = ()) -> StaticModel:
        for name in self.net.inputs:
            if (grid := self.grids.tensors.get(name)) and name not in rounded_inputs:
                self.current[name] = self._round(name, name, grid)
        for node in self.net.nodes:
            self._node(node)
        return self.out

    def _node(self, node: Node) -> None:
        inputs = [self._read(node, name) for name in node.inputs]
        outputs = [
            self._new(f"{name}_float", name)
            if name in self.grids.tensors and name in self.net.outputs
            else name
            for name in node.outputs
        ]
        self._compute(node, inputs, outputs)
        for name, written in zip(node.outputs, outputs, strict=True):
            if grid := self.grids.tensors.get(name):
                self.current[name] = self._round(name, written, grid, name if written != name else "")

    def _compute(self, node: Node, inputs: list[str], outputs: list[str]) -> None:
        self.out.nodes.append(replace(node, inputs=inputs, outputs=outputs))

    def _read(self, node: Node, name: str) -> str:
        if name in self.net.constants:
            return self._constant(name, self.grids.tensors[name]) if name in self.grids.tensors else name
        source = self.current.get(name, name)
        if (grid := self.grids.reads.get((node.name, name))) is None:
            return source
        if (name, grid) not in self.shared:
            if name not in self.grids.tensors and name in self.net.producer:
                # Followed directly by a QuantizeLinear, an fp16 layer would read as a quantized one.
                source = self._add("Identity", [source], self._new(f"{name}_fp16", name))
            self.shared[name, grid] = self._round(f"{name}_{grid.dtype}", source, grid)
        return self.shared[name, grid]

    def _constant(self, name: str, grid: Encoding) -> str:
        values = self.net.constants[name]
        integers = np.asarray(grid.quantize(values), order="C")
        key = (integers.shape, hashlib.sha256(integers.data).digest()), grid
        if key not in self.shared:
            self.out.constants[name] = integers.astype(_type(grid), copy=False)
            result = self.out.unused_name(f"{name}_dq")
            self.out.types[result] = TensorType(np.dtype(np.float32), values.shape)
            axis = {} if grid.axis is None else {"axis": grid.axis}
            axis |= {"block_size": grid.block_size} if grid.block_size else {}
            self.shared[key] = self._add(
                "DequantizeLinear", [name, *self._parameters(name, grid)], result, **axis
            )
        return self.shared[key]

    def _round(self, stem: str, source: str, grid: Encoding, result: str = "") -> str:
        parameters = self._parameters(stem, grid)
        integers = self._new(f"{stem}_q", source, grid.dtype)
        self._add("QuantizeLinear", [source, *parameters], integers)
        return self._add(
            "DequantizeLinear", [integers, *parameters], result or self._new(f"{stem}_dq", source)
        )

    def _parameters(self, stem: str, grid: Encoding) -> list[str]:
        shape = () if grid.axis is None else grid.scale.shape
        return [
            self.out.add_constant(f"{stem}_scale", grid.scale.reshape(shape)),
            self.out.add_constant(f"{stem}_zero_point", grid.zero_point.astype(_type(grid)).reshape(shape)),
        ]

    def _new(self, wanted: str, like: str, dtype: str = "float32") -> str:
        name = self.out.unused_name(wanted)
        self.out.types[name] = TensorType(np.dtype(dtype), self.out.shape(like))
        return name

    def _add(self, op_type: str, inputs: list[str], output: str, **attributes: int) -> str:
        name = f"{output}/{op_type}"
        while name in self.node_names:
            name += "_"
        self.node_names.add(name)
        self.out.nodes.append(Node(name, op_type, inputs, [output], attributes))
        return output
