"""Writing grids into a net, as QuantizeLinear and DequantizeLinear nodes."""

import hashlib
from collections.abc import Collection

import numpy as np
from onnx import NodeProto, TensorProto, helper

from htpforge.quant.core.assign import Grids
from htpforge.quant.core.grid import Grid
from htpforge.quant.core.net import Net, edited


def to_qdq(net: Net, grids: Grids) -> Net:
    """The standard QDQ form. Nodes, inputs and outputs keep their names."""
    return Writer(net, grids).write()


class Writer:
    def __init__(self, net: Net, grids: Grids) -> None:
        self.net, self.grids = net, grids
        self.out = net.copy(nodes=[])
        self.node_names = {node.name for node in net.nodes}
        self.current: dict[str, str] = {}  # an activation -> what its readers get
        self.shared: dict[tuple[object, Grid], str] = {}

    def write(self, rounded_inputs: Collection[str] = ()) -> Net:
        for name in self.net.inputs:
            if (grid := self.grids.tensors.get(name)) and name not in rounded_inputs:
                self.current[name] = self._round(name, name, grid)
        for node in self.net.nodes:
            self._node(node)
        return self.out

    def _node(self, node: NodeProto) -> None:
        inputs = [self._read(node, name) for name in node.input]
        outputs = [
            self._new(f"{name}_float", name)
            if name in self.grids.tensors and name in self.net.outputs
            else name
            for name in node.output
        ]
        self._compute(node, inputs, outputs)
        for name, written in zip(node.output, outputs, strict=True):
            if grid := self.grids.tensors.get(name):
                self.current[name] = self._round(name, written, grid, name if written != name else "")

    def _compute(self, node: NodeProto, inputs: list[str], outputs: list[str]) -> None:
        self.out.nodes.append(edited(node, inputs, outputs))

    def _read(self, node: NodeProto, name: str) -> str:
        if name in self.net.constants:
            return self._constant(name, self.grids.tensors[name]) if name in self.grids.tensors else name
        source = self.current.get(name, name)
        if (grid := self.grids.reads.get((node.name, name))) is None:
            return source
        if (name, grid) not in self.shared:
            if name not in self.grids.tensors and name in self.net.writer:
                # Followed directly by a QuantizeLinear, an fp16 layer would read as a quantized one.
                source = self._add("Identity", [source], self._new(f"{name}_fp16", name))
            self.shared[name, grid] = self._round(f"{name}_{grid.dtype}", source, grid)
        return self.shared[name, grid]

    def _constant(self, name: str, grid: Grid) -> str:
        values = self.net.constants[name]
        integers = np.asarray(grid.quantize(values), order="C")
        key = (integers.shape, hashlib.sha256(integers.data).digest()), grid
        if key not in self.shared:
            self.out.constants[name] = integers
            result = self.out.unused_name(f"{name}_dq")
            self.out.types[result] = TensorProto.FLOAT, values.shape
            axis = {} if grid.axis is None else {"axis": grid.axis}
            self.shared[key] = self._add(
                "DequantizeLinear", [name, *self._parameters(name, grid)], result, **axis
            )
        return self.shared[key]

    def _round(self, stem: str, source: str, grid: Grid, result: str = "") -> str:
        parameters = self._parameters(stem, grid)
        integers = self._new(f"{stem}_q", source, helper.np_dtype_to_tensor_dtype(np.dtype(grid.dtype)))
        self._add("QuantizeLinear", [source, *parameters], integers)
        return self._add(
            "DequantizeLinear", [integers, *parameters], result or self._new(f"{stem}_dq", source)
        )

    def _parameters(self, stem: str, grid: Grid) -> list[str]:
        shape = () if grid.axis is None else (-1,)
        return [
            self.out.add_constant(f"{stem}_scale", np.array(grid.scales, np.float32).reshape(shape)),
            self.out.add_constant(
                f"{stem}_zero_point", np.array(grid.zero_points, grid.dtype).reshape(shape)
            ),
        ]

    def _new(self, wanted: str, like: str, element: int = TensorProto.FLOAT) -> str:
        name = self.out.unused_name(wanted)
        self.out.types[name] = element, self.out.shape(like)
        return name

    def _add(self, op_type: str, inputs: list[str], output: str, **attributes: int) -> str:
        name = f"{output}/{op_type}"
        while name in self.node_names:
            name += "_"
        self.node_names.add(name)
        self.out.nodes.append(
            helper.make_node(op_type, inputs, [output], name, None, None, None, **attributes)
        )
        return output
