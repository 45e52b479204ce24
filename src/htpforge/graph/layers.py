"""Layers with constant weights, and how each takes in a scale or a shift on its input or its output.

Each function returns the change to make, or None if the layer cannot take this constant exactly.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, float32
from htpforge.graph.factors import aligned, along, compact
from htpforge.graph.values import array, attribute, first, operands, optional, shape

Change = Callable[[], None]
LINEAR = ("Conv", "ConvTranspose", "Gemm")
NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")


def has_constant_weights(node: ir.Node) -> bool:
    plain = attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1 and not attribute(
        node, "transA"
    )
    return plain and len(node.outputs) == 1 and all(v.const_value is not None for v in operands(node)[1:])


def is_padded(node: ir.Node) -> bool:
    return any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "NOTSET").startswith("SAME")


def scale_output(g: Editor, node: ir.Node, scale: np.ndarray) -> Change | None:
    factors = _for_output(node, scale)
    if factors is None:
        return None

    def change() -> None:
        if node.op_type in NORMS:
            g.set_input(node, 1, float32(_weights(node) * factors))
        else:
            groups = attribute(node, "group", 1)
            _set_blocks(g, node, _blocks(node) * factors.reshape(groups, -1, 1, 1))
        if optional(node, 2) is not None:
            g.set_input(node, 2, float32(_bias(node) * factors))

    return change


def shift_output(g: Editor, node: ir.Node, shift: np.ndarray) -> Change | None:
    terms = _for_output(node, shift)
    return None if terms is None else lambda: g.set_input(node, 2, float32(_bias(node) + terms))


def scale_input(g: Editor, node: ir.Node, scale: np.ndarray) -> Change | None:
    """Exact with zero padding too, since a scaled zero is a zero."""
    factors = along(scale, shape(first(node)), 1) if has_constant_weights(node) else None
    if factors is None:
        return None
    groups = attribute(node, "group", 1)
    return lambda: _set_blocks(g, node, _blocks(node) * factors.reshape(groups, 1, -1, 1))


def shift_input(g: Editor, node: ir.Node, shift: np.ndarray) -> Change | None:
    """Only where every output sees the whole kernel: not with padding, nor in a transposed convolution."""
    terms = along(shift, shape(first(node)), 1) if has_constant_weights(node) else None
    if terms is None or node.op_type == "ConvTranspose" or is_padded(node):
        return None

    def change() -> None:
        gained = (_blocks(node) * terms.reshape(attribute(node, "group", 1), 1, -1, 1)).sum(axis=(2, 3))
        g.set_input(node, 2, float32(_bias(node) + gained.ravel()))

    return change


def _for_output(node: ir.Node, constant: np.ndarray) -> np.ndarray | None:
    """The constant in the shape of the layer's bias."""
    dims = shape(node.outputs[0])
    if not has_constant_weights(node):
        return None
    if node.op_type != "LayerNormalization":
        return along(compact(constant), dims, 1)
    axis, constant = attribute(node, "axis", -1) % len(dims), aligned(compact(constant), len(dims))
    if any(size != 1 for size in constant.shape[:axis]):
        return None
    return np.broadcast_to(constant.reshape(constant.shape[axis:]), dims[axis:])


def _weights(node: ir.Node) -> np.ndarray:
    weights = array(node.inputs[1])
    assert weights is not None
    return weights


def _bias(node: ir.Node) -> np.ndarray:
    bias = array(optional(node, 2))
    return np.zeros(()) if bias is None else bias


def _inputs_first(node: ir.Node) -> bool:
    return node.op_type == "ConvTranspose" or (node.op_type == "Gemm" and not attribute(node, "transB", 0))


def _blocks(node: ir.Node) -> np.ndarray:
    """A linear layer's weights as [group, output, input, kernel]."""
    weights, groups = _weights(node), attribute(node, "group", 1)
    blocks = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return blocks.swapaxes(1, 2) if _inputs_first(node) else blocks


def _set_blocks(g: Editor, node: ir.Node, blocks: np.ndarray) -> None:
    blocks = blocks.swapaxes(1, 2) if _inputs_first(node) else blocks
    g.set_input(node, 1, float32(blocks).reshape(_weights(node).shape))
