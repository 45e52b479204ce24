"""A static ONNX model in the form that quantization works on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from htpforge.errors import UserError


@dataclass(eq=False)
class Net:
    """Each float constant has one reader, so that it can be rescaled and rounded for that reader alone.

    The nodes are never edited in place. `copy` gives a net whose constants can be replaced.
    """

    nodes: list[NodeProto]
    constants: dict[str, np.ndarray]
    types: dict[str, tuple[int, tuple[int, ...]]]  # of activations: ONNX's element type, and the shape
    inputs: list[str]
    outputs: list[str]
    opsets: list[onnx.OperatorSetIdProto]
    copies: dict[str, str] = field(default_factory=dict)  # a shared constant's copy -> its own name

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Net":
        graph = model.graph
        described = {info.name for info in (*graph.value_info, *graph.output)}
        if any(name and name not in described for node in graph.node for name in node.output):
            graph = onnx.shape_inference.infer_shapes(model).graph
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        types = {
            info.name: (kind.elem_type, tuple(dim.dim_value for dim in kind.shape.dim))
            for info in (*graph.value_info, *graph.input, *graph.output)
            if info.name not in constants and (kind := info.type.tensor_type).elem_type
        }
        inputs = [info.name for info in graph.input if info.name not in constants]
        opsets = [helper.make_opsetid(opset.domain, opset.version) for opset in model.opset_import]
        net = cls([], constants, types, inputs, [info.name for info in graph.output], opsets)
        read = set(net.outputs)
        for source in graph.node:
            node = edited(source)
            for index, name in enumerate(node.input):
                if name in read and name in constants and constants[name].dtype == np.float32:
                    node.input[index] = net.add_constant(name, constants[name])
                    net.copies[node.input[index]] = name
                read.add(name)
            if untyped := [name for name in node.output if name and name not in types]:
                raise UserError(
                    f"tensor '{untyped[0]}' of {describe(node)} has no recorded type and shape.",
                    "Put a stage with `uses: simplify` before this one.",
                )
            net.nodes.append(node)
        return net

    def copy(self, nodes: Iterable[NodeProto] | None = None) -> "Net":
        kept = list(self.nodes if nodes is None else nodes)
        return replace(self, nodes=kept, constants=dict(self.constants), types=dict(self.types))

    @cached_property
    def writer(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    @cached_property
    def readers(self) -> dict[str, list[NodeProto]]:
        found: dict[str, list[NodeProto]] = {name: [] for name in (*self.types, *self.constants)}
        for node in self.nodes:
            for name in dict.fromkeys(filter(None, node.input)):
                found[name].append(node)
        return found

    @cached_property
    def activations(self) -> list[str]:
        """The float tensors that depend on the inputs, in the order they are made."""
        return [name for name in (*self.inputs, *self.writer) if self.is_activation(name)]

    def is_activation(self, name: str) -> bool:
        return name in self.types and self.types[name][0] == TensorProto.FLOAT

    def is_float_constant(self, name: str) -> bool:
        return name in self.constants and self.constants[name].dtype == np.float32

    def shape(self, name: str) -> tuple[int, ...]:
        return self.constants[name].shape if name in self.constants else self.types[name][1]

    def only_reader(self, name: str) -> NodeProto | None:
        """The one node that sees this tensor, if nothing else does."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def unused_name(self, wanted: str) -> str:
        name, number = wanted, 0
        while name in self.constants or name in self.types:
            number += 1
            name = f"{wanted}_{number}"
        return name

    def add_constant(self, wanted: str, value: np.ndarray) -> str:
        name = self.unused_name(wanted)
        self.constants[name] = value
        return name

    def info(self, name: str) -> onnx.ValueInfoProto:
        if name in self.constants:
            value = self.constants[name]
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
            )
        return helper.make_tensor_value_info(name, *self.types[name])

    def part(self, nodes: Sequence[NodeProto], outputs: Iterable[str]) -> "Net":
        """Some of the nodes as a net of their own, whose inputs are what they read from the others."""
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys(name for node in nodes for name in node.input if name and name not in made)
        inputs = [name for name in read if name not in self.constants]
        return replace(self, nodes=list(nodes), inputs=inputs, outputs=list(outputs))

    def to_onnx(self) -> onnx.ModelProto:
        read = dict.fromkeys((*(name for node in self.nodes for name in node.input), *self.outputs))
        graph = helper.make_graph(
            self.nodes,
            "model",
            [self.info(name) for name in self.inputs],
            [self.info(name) for name in self.outputs],
            value_info=[self.info(name) for name in self.writer if name not in self.outputs],
        )
        model = helper.make_model(graph, opset_imports=self.opsets, ir_version=10, producer_name="htpforge")
        for name in read:
            if name in self.constants:
                model.graph.initializer.append(numpy_helper.from_array(self.constants[name], name))
        return model


def edited(
    node: NodeProto, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None
) -> NodeProto:
    """A copy of a node, with other inputs or outputs."""
    copy = NodeProto()
    copy.CopyFrom(node)
    if inputs is not None:
        copy.input[:] = inputs
    if outputs is not None:
        copy.output[:] = outputs
    return copy


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    for found in node.attribute:
        if found.name == name:
            value = helper.get_attribute_value(found)
            return value.decode() if isinstance(value, bytes) else value
    return default


def operand(node: NodeProto, index: int) -> str:
    """The name of an optional input, or ""."""
    return node.input[index] if index < len(node.input) else ""


def describe(node: NodeProto) -> str:
    return f"{node.op_type} '{node.name}'"
