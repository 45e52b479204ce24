"""One node at a time: the types and shapes of its outputs, and their values when its inputs are known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from htpforge.graph.values import IR_VERSION, OPSET, array, operands
from htpforge.model.static import tensor_type
from htpforge.runtime import cpu_session

_OPSETS = [onnx.helper.make_opsetid("", OPSET)]
# Shape inference reads constants such as axes and pads, which are never longer than this.
_LONGEST_PARAMETER = 1024
_MOST_SCALES = 16  # Of floats it reads only single numbers, and a scale for each axis.


@functools.cache
def schema(op_type: str, opset: int = OPSET) -> onnx.defs.OpSchema | None:
    try:
        found = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
    return found


def type_proto(value: ir.Value) -> onnx.TypeProto:
    if value.shape is not None and value.shape.is_static() and isinstance(value.type, ir.TensorType):
        return tensor_type(value.type.dtype.numpy(), value.shape.numpy())
    return ir.serde.serialize_value(value).type


def infer(node: ir.Node) -> None:
    """Set the types and shapes of the node's outputs, as far as ONNX's rules tell them."""
    types, data = {}, {}
    for value in operands(node):
        types[str(value.name)] = type_proto(value)
        longest = _MOST_SCALES if value.dtype == ir.DataType.FLOAT else _LONGEST_PARAMETER
        if value.const_value is not None and value.const_value.size <= longest:
            data[str(value.name)] = ir.serde.serialize_tensor(value.const_value)
    rules = schema(node.op_type)
    assert rules is not None, node.op_type
    found = onnx.shape_inference.infer_node_outputs(
        rules, ir.serde.serialize_node(node), types, data, opset_imports=_OPSETS, ir_version=IR_VERSION
    )
    for value in node.outputs:
        proto = found.get(str(value.name))
        value.type = None if proto is None else ir.serde.deserialize_type_proto_for_type(proto)
        value.shape = None if proto is None else ir.serde.deserialize_type_proto_for_shape(proto)


def run(node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """The node's outputs for these inputs."""
    quick = _IN_NUMPY.get(node.op_type)
    if quick is not None and all(x is None or x.dtype.isbuiltin == 1 for x in inputs):
        options = {name: found.value for name, found in node.attributes.items()}
        with np.errstate(all="ignore"):
            return [np.asarray(quick(*inputs, **options))]
    return _run_in_onnx_runtime(node, inputs)


def fold(node: ir.Node) -> list[np.ndarray]:
    """The outputs of a node whose inputs are all constants."""
    return run(node, [array(value) for value in node.inputs])


def _run_in_onnx_runtime(node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    given = {v.name: x for v, x in zip(node.inputs, inputs, strict=True) if v is not None and x is not None}
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node)],
        "one_node",
        [],
        [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name],
        [onnx.numpy_helper.from_array(x, name) for name, x in given.items()],
    )
    model = onnx.helper.make_model(graph, opset_imports=_OPSETS, ir_version=IR_VERSION)
    return cpu_session(model).run(None, {})


def _reshape(x: np.ndarray, dims: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(dims)])


def _cast(x: np.ndarray, to: int, saturate: int = 1) -> np.ndarray:
    return x.astype(ir.DataType(to).numpy())


def _filled(dims: np.ndarray, value: Any = None) -> np.ndarray:
    fill = np.zeros(1, np.float32) if value is None else value.numpy()
    return np.full(dims.tolist(), fill.item(), fill.dtype)


# Shape arithmetic makes up most of what is folded, and a session for each node would take seconds in all.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": _cast,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Equal": np.equal,
    "Expand": lambda x, dims: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(dims))).copy(),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Identity": lambda x: x,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Reshape": _reshape,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.ravel())),
    "Sub": np.subtract,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.ravel())),
    "Where": np.where,
}
