"""A model whose shapes are fixed, in the form that quantization and lowering work on."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from htpforge.model.ops import QDQ
from htpforge.model.weights import is_mapped, to_array, to_tensor

Shape = tuple[int, ...]
_TYPES_KEPT = 1024  # Most tensors share their type and shape with others.


class TensorType(NamedTuple):
    dtype: np.dtype
    shape: Shape


@dataclass(frozen=True, eq=False)
class Node:
    """An optional input that is left out has an empty name. An op of another domain is `domain.Op`."""

    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.op} '{self.name}'"

    def input(self, index: int) -> str:
        """The name of an optional input, or ""."""
        return self.inputs[index] if index < len(self.inputs) else ""


@dataclass(eq=False)
class StaticModel:
    """Arrays are never written to. `copy` gives a model whose nodes and constants can be replaced."""

    nodes: list[Node]
    constants: dict[str, np.ndarray]
    types: dict[str, TensorType]  # of the other tensors, where they are known
    inputs: list[str]
    outputs: list[str]
    opsets: dict[str, int]
    large: bool = False  # whether its weights are mapped from disk
    copies: dict[str, str] = field(default_factory=dict)  # a shared constant's copy -> its own name

    @classmethod
    def of(cls, model: onnx.ModelProto, *, infer: bool = True) -> "StaticModel":
        graph, nodes = model.graph, []
        constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
        for node in map(_node, graph.node):
            if node.op == "Constant" and "value" in node.attributes:
                constants[node.outputs[0]] = node.attributes["value"]
            else:
                nodes.append(node)
        types = _types(graph)
        if infer and any(name and name not in types for node in nodes for name in node.outputs):
            types = _types(onnx.shape_inference.infer_shapes(model, data_prop=True).graph)
        return cls(
            nodes,
            constants,
            {name: kind for name, kind in types.items() if name not in constants},
            [info.name for info in graph.input if info.name not in constants],
            [info.name for info in graph.output],
            {opset.domain: opset.version for opset in model.opset_import},
            any(map(is_mapped, graph.initializer)),
        )

    def copy(self, nodes: Iterable[Node] | None = None) -> "StaticModel":
        kept = list(self.nodes if nodes is None else nodes)
        return replace(self, nodes=kept, constants=dict(self.constants), types=dict(self.types))

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(filter(None, node.inputs)):
                found[name].append(node)
        return found

    @cached_property
    def activations(self) -> list[str]:
        """The float tensors that depend on the inputs, in the order they are made."""
        return [name for name in (*self.inputs, *self.producer) if self.is_activation(name)]

    def is_activation(self, name: str) -> bool:
        return name in self.types and self.types[name].dtype == np.float32

    def is_float_constant(self, name: str) -> bool:
        return name in self.constants and self.constants[name].dtype == np.float32

    def is_known(self, name: str) -> bool:
        """Whether the tensor has a `shape` and a `dtype`."""
        return name in self.types or name in self.constants

    def shape(self, name: str) -> Shape:
        return self.constants[name].shape if name in self.constants else self.types[name].shape

    def dtype(self, name: str) -> np.dtype:
        return self.constants[name].dtype if name in self.constants else self.types[name].dtype

    def only_reader(self, name: str) -> Node | None:
        """The one node that sees this tensor, if nothing else does."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def unused_name(self, wanted: str) -> str:
        name, number = wanted, 0
        while self.is_known(name):
            number += 1
            name = f"{wanted}_{number}"
        return name

    def add_constant(self, wanted: str, value: np.ndarray) -> str:
        name = self.unused_name(wanted)
        self.constants[name] = value
        return name

    def part(self, nodes: Sequence[Node], outputs: Iterable[str]) -> "StaticModel":
        """Some of the nodes as a model of their own, whose inputs are what they read from the others."""
        made = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name and name not in made)
        inputs = [name for name in read if name not in self.constants]
        return replace(self, nodes=list(nodes), inputs=inputs, outputs=list(outputs))

    def used_constants(self) -> dict[str, np.ndarray]:
        read = (*(name for node in self.nodes for name in node.inputs), *self.outputs)
        return {name: self.constants[name] for name in read if name in self.constants}

    def to_onnx(self) -> onnx.ModelProto:
        """A constant that is listed in `inputs` is left for the caller to feed."""

        def info(name: str) -> onnx.ValueInfoProto:
            return onnx.ValueInfoProto(name=name, type=tensor_type(self.dtype(name), tuple(self.shape(name))))

        graph = helper.make_graph(
            [_node_proto(node) for node in self.nodes],
            "model",
            [info(name) for name in self.inputs],
            [info(name) for name in self.outputs],
            value_info=[info(name) for name in self.producer if name not in self.outputs],
        )
        opsets = [helper.make_opsetid(*opset) for opset in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="htpforge")
        for name, values in self.used_constants().items():
            if name not in self.inputs:
                model.graph.initializer.append(to_tensor(values, name, self.large))
        return model


def _node(node: onnx.NodeProto) -> Node:
    is_standard = node.domain in ("", "ai.onnx") or node.op_type in QDQ
    op = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
    attributes = {found.name: _plain(helper.get_attribute_value(found)) for found in node.attribute}
    return Node(node.name or node.output[0], op, list(node.input), list(node.output), attributes)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _node_proto(node: Node) -> onnx.NodeProto:
    domain, _, op = node.op.rpartition(".")
    proto = helper.make_node(op, node.inputs, node.outputs, node.name, domain=domain or None)
    for name, value in node.attributes.items():
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        if value != []:  # It has no type, and means the same as none.
            proto.attribute.append(helper.make_attribute(name, value))
    return proto


def _types(graph: onnx.GraphProto) -> dict[str, TensorType]:
    """Of the tensors whose shape is static."""
    infos = *graph.value_info, *graph.output, *graph.input
    return {info.name: found for info in infos if (found := _static_type(info.type.SerializeToString()))}


@lru_cache(_TYPES_KEPT)
def _static_type(written: bytes) -> TensorType | None:
    tensor = onnx.TypeProto.FromString(written).tensor_type
    dims = tensor.shape.dim
    if not (tensor.elem_type and tensor.HasField("shape")):
        return None
    if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        return None
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return TensorType(dtype, tuple(dim.dim_value for dim in dims))


@lru_cache(_TYPES_KEPT)
def tensor_type(dtype: np.dtype, shape: tuple[int | str, ...]) -> onnx.TypeProto:
    """The result is shared, so it must not be changed."""
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)
