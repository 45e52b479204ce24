"""Constants that scale or shift a tensor, and how they look on the far side of a change of layout."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from htpforge.graph.values import (
    Shape,
    array,
    attribute,
    first,
    is_float,
    permutation,
    rank,
    shape,
    with_constant,
)


def aligned(constant: np.ndarray, dims: int) -> np.ndarray:
    """The constant with as many axes as the tensor that it is broadcast to."""
    return constant.reshape((1,) * (dims - constant.ndim) + constant.shape)


def compact(constant: np.ndarray) -> np.ndarray:
    """The smallest array of the same rank that broadcasts to this one."""
    for axis in range(constant.ndim):
        if constant.shape[axis] > 1:
            head = constant.take([0], axis)
            if (constant == head).all():
                constant = head
    return constant


def along(constant: np.ndarray, dims: Shape, axis: int) -> np.ndarray | None:
    """One value for each index on an axis, if the constant varies on no other."""
    constant = aligned(constant, len(dims))
    if constant.size != constant.shape[axis]:
        return None
    return np.broadcast_to(constant.ravel(), dims[axis])


def per_channel(values: np.ndarray, dims: int) -> np.ndarray:
    """A vector as a constant for axis 1 of a tensor."""
    return values.reshape(1, -1, *[1] * (dims - 2))


def reshaped(constant: np.ndarray, old: Shape, new: Shape) -> np.ndarray:
    if constant.size == 1:
        return constant.reshape((1,) * len(new))
    return compact(np.broadcast_to(constant, old).reshape(new))


def transposed(constant: np.ndarray, perm: Sequence[int]) -> np.ndarray:
    return aligned(constant, len(perm)).transpose(perm)


def after(move: ir.Node, constant: np.ndarray) -> np.ndarray:
    """A constant for the input of a Reshape or Transpose, as one for its output."""
    if move.op_type == "Transpose":
        return transposed(constant, permutation(move))
    return reshaped(constant, shape(first(move)), shape(move.outputs[0]))


def before(move: ir.Node, constant: np.ndarray) -> np.ndarray:
    """A constant for the output of a Reshape or Transpose, as one for its input."""
    if move.op_type == "Transpose":
        return transposed(constant, np.argsort(permutation(move)).tolist())
    return reshaped(constant, shape(move.outputs[0]), shape(first(move)))


def affine(node: ir.Node) -> tuple[ir.Value, np.ndarray | None, np.ndarray | None] | None:
    """`(x, scale, shift)` for a node that computes `x * scale + shift` with moderate constants."""
    x, scale, shift = first(node), None, None
    if not is_float(x):
        return None
    if node.op_type == "BatchNormalization":
        known = [data for value in node.inputs[1:] if (data := array(value)) is not None]
        if len(known) != 4 or attribute(node, "training_mode", 0) or len(node.outputs) > 1 or rank(x) < 2:
            return None
        gamma, beta, mean, variance = (per_channel(data.astype(np.float64), rank(x)) for data in known)
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            shift = beta - mean * scale
    elif node.op_type == "Neg":
        scale = np.array(-1.0)
    elif node.op_type in ("Mul", "Add") and (found := with_constant(node)):
        constant = found[1].astype(np.float64)
        scale, shift = (constant, None) if node.op_type == "Mul" else (None, constant)
    else:
        return None
    return (x, scale, shift) if all(part is None or is_moderate(part) for part in (scale, shift)) else None


def is_moderate(constant: np.ndarray) -> bool:
    """Huge constants are masks or rounding tricks, and moving them would change the result."""
    return bool((np.abs(constant) < 1e6).all())
