"""Questions about the nodes and tensors of a graph whose shapes are fixed."""

from typing import Any

import numpy as np
import onnx_ir as ir

from htpforge.model.ops import RANDOM

OPSET = 21
IR_VERSION = 10

Shape = tuple[int, ...]


def shape(value: ir.Value) -> Shape:
    assert value.shape is not None, value
    return tuple(value.shape.numpy())


def rank(value: ir.Value) -> int:
    return len(shape(value))


def dtype(value: ir.Value) -> np.dtype:
    assert value.dtype is not None, value
    return value.dtype.numpy()


def is_float(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT


def array(value: ir.Value | None) -> np.ndarray | None:
    """The tensor's contents if it is a constant."""
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant that holds just one."""
    found = array(value)
    return float(found.item()) if found is not None and found.size == 1 else None


def ints(value: ir.Value | None) -> list[int] | None:
    found = array(value)
    return None if found is None else [int(item) for item in found.ravel()]


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a loop."""
    return [found.value for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its bodies take from outside."""
    found = operands(node)
    for body in bodies(node):
        own = {*body.inputs, *body.initializers.values(), *(value for each in body for value in each.outputs)}
        found += [value for each in body for value in reads(each) if value not in own]
    return list(dict.fromkeys(found))


def is_static(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.shape is not None and value.shape.is_static()


def first(node: ir.Node) -> ir.Value:
    return operands(node)[0]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return dict(node.attributes)


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes the tensor, if it is of one of these types."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def used_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads the tensor, if it is of one of these types."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type in op_types else None


def with_constant(node: ir.Node | None) -> tuple[ir.Value, np.ndarray] | None:
    """`(x, c)` for a float node `op(x, c)` whose constant does not enlarge `x`."""
    if node is None or len(operands(node)) != 2:
        return None
    x, constant = first(node), array(node.inputs[1])
    if constant is None or not is_float(x) or shape(x) != shape(node.outputs[0]):
        return None
    return x, constant


def with_scalar(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """`(x, c)` for a float node `op(x, c)` whose constant is one number."""
    found = with_constant(node)
    return (found[0], float(found[1].item())) if found and found[1].size == 1 else None


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes of a Reduce node, in order and counted from the front."""
    dims = rank(first(node))
    axes = ints(optional(node, 1))
    if not axes:
        return [] if attribute(node, "noop_with_empty_axes", 0) else list(range(dims))
    return sorted(axis % dims for axis in axes)


def permutation(node: ir.Node) -> list[int]:
    return list(attribute(node, "perm", range(rank(first(node)) - 1, -1, -1)))


def is_random(node: ir.Node) -> bool:
    training = node.op_type == "Dropout" and bool(scalar(optional(node, 2)))
    return training or node.op_type in RANDOM


def describe(node: ir.Node) -> str:
    """The node as an error message names it."""
    op_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"{op_type} (node {node.name})"
