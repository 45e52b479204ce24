"""An ONNX graph under construction, in which every value has a known type and rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from htpforge.model.static import tensor_type
from htpforge.paddle.folding import fold
from htpforge.paddle.registry import Unsupported

Dim = int | str  # A size, or the symbol of a dynamic one. Equal symbols are equal sizes.
_MAX_RANK = 16


@dataclass(eq=False)
class Value:
    """A tensor. Its arithmetic operators add nodes, so that sizes can be ints or values alike.

    data:    the elements of a constant.
    entries: the elements of a vector of sizes that is only partly constant, as an array of `Dim`.
    """

    builder: "Builder"
    name: str
    dtype: np.dtype
    shape: tuple[Dim, ...]
    data: np.ndarray | None = None
    entries: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    def __add__(self, other: "Value | float") -> "Value":
        return self if other == 0 else self.builder.op("Add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self if other == 0 else self.builder.op("Sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.op("Sub", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return self if other == 1 else self.builder.op("Mul", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self if other == 1 else self.builder.op("Div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.op("Div", other, self)

    def __mod__(self, other: "Value | int") -> "Value":
        return self.builder.op("Mod", self, other)

    def __rmod__(self, other: int) -> "Value":
        return self.builder.op("Mod", other, self)

    __radd__ = __add__
    __rmul__ = __mul__
    __floordiv__ = __truediv__  # For sizes, which are never negative.
    __rfloordiv__ = __rtruediv__


# A list is an int64 vector. A number is a scalar of the type of the node's first numeric value.
Argument = Value | Sequence[int] | float | None


@dataclass
class Node:
    """`proto` has the op and its attributes. It gets its names when the model is written."""

    proto: onnx.NodeProto
    inputs: list[Value | None]
    outputs: list[Value]
    bodies: dict[str, "Body"] = field(default_factory=dict)  # by attribute


@dataclass
class Body:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


class Builder:
    """Collects nodes.

    old_slices:   as in `Program`.
    scope:        the layer of the op being converted, which names what is added.
    result_count: the length of that op's list of results.
    """

    def __init__(self, opset: int, old_slices: bool = False) -> None:
        self.opset = opset
        self.old_slices = old_slices
        self.nodes: list[Node] = []
        self.scope = ""
        self.result_count = 0
        self._symbols = count()

    def constant(self, data: Any, dtype: Any = None) -> Value:
        array = np.asarray(data)
        array = array if dtype is None else array.astype(dtype, copy=False)
        return Value(self, f"{self.scope}/constant", array.dtype, array.shape, array)

    def symbol(self) -> str:
        return f"dynamic_{next(self._symbols)}"

    def before_unsqueeze(self, x: Value) -> tuple[Value, list[int]]:
        """What `x` was before an Unsqueeze made it, and the axes added; else itself and none."""
        node = next((node for node in reversed(self.nodes) if x in node.outputs), None)
        if node and node.proto.op_type == "Unsqueeze":
            source, axes = node.inputs
            if source and axes and axes.data is not None:
                return source, sorted((axes.data % x.rank).tolist())
        return x, []

    def op(
        self, kind: str, *inputs: Argument, shape: Sequence[Dim | None] | None = None, **attrs: Any
    ) -> Value:
        """Add a node with one result. `shape` gives what ONNX's own inference cannot know."""
        return self.ops(kind, 1, *inputs, shape=shape, **attrs)[0]

    def ops(
        self,
        kind: str,
        results: int,
        *inputs: Argument,
        shape: Sequence[Dim | None] | None = None,
        **attrs: Any,
    ) -> list[Value]:
        """Add a node with several results. A node whose result is constant leaves only that constant."""
        values = self._values(inputs)
        names = [f"input{i}" if value else "" for i, value in enumerate(values)]
        proto = helper.make_node(kind, names, [f"output{i}" for i in range(results)], **attrs)
        outputs = [self._result(kind, inferred, shape) for inferred in self._infer(proto, values)]
        known = fold(kind, values, attrs, outputs[0]) if results == 1 else None
        if known is not None and (known.dtype != object or str not in map(type, known.flat)):
            return [self.constant(known, outputs[0].dtype)]
        outputs[0].entries = known
        self.nodes.append(Node(proto, values, outputs))
        return outputs

    def _values(self, inputs: Sequence[Argument]) -> list[Value | None]:
        dtype = next((v.dtype for v in inputs if isinstance(v, Value) and v.dtype != bool), np.dtype("int64"))
        values = [
            v if v is None or isinstance(v, Value) else self.constant(v, "int64" if np.ndim(v) else dtype)
            for v in inputs
        ]
        while values and values[-1] is None:
            values.pop()
        return values

    def _infer(self, proto: onnx.NodeProto, values: list[Value | None]) -> list[onnx.TypeProto]:
        try:
            schema = onnx.defs.get_schema(proto.op_type, self.opset)
        except onnx.defs.SchemaError:
            raise Unsupported(f"it needs {proto.op_type}, which opset {self.opset} lacks") from None
        for attribute in proto.attribute:
            if attribute.name not in schema.attributes:
                raise Unsupported(
                    f"it needs {proto.op_type}'s {attribute.name}, which opset {self.opset} lacks"
                )
        given = {name: value for name, value in zip(proto.input, values, strict=True) if value}
        types = {name: type_proto(value) for name, value in given.items()}
        small = {
            name: numpy_helper.from_array(value.data)
            for name, value in given.items()
            if value.data is not None and value.data.ndim <= 1 and value.data.size <= 4 * _MAX_RANK
        }
        opsets = [helper.make_opsetid("", self.opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, small, opset_imports=opsets)
        return [inferred[name] for name in proto.output]

    def _result(self, kind: str, inferred: onnx.TypeProto, hint: Sequence[Dim | None] | None) -> Value:
        tensor = inferred.tensor_type
        dims: list[Dim | None] = [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim
        ]
        if not tensor.HasField("shape"):
            if hint is None:
                raise Unsupported("the rank of its result depends on the data")
            dims = list(hint)
        elif hint is not None:
            dims = [d if isinstance(d, int) or h is None else h for d, h in zip(dims, hint, strict=True)]
        if len(dims) > _MAX_RANK or any(isinstance(dim, int) and dim < 0 for dim in dims):
            raise ValueError(f"its result would have the shape {dims}")
        shape = tuple(self.symbol() if dim is None else dim for dim in dims)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return Value(self, f"{self.scope}/{kind}", dtype, shape)


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def type_proto(value: Value) -> onnx.TypeProto:
    return tensor_type(value.dtype, value.shape)
