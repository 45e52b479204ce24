"""Batch norms, and constant multiplies and adds, go into the layers that read their output.

A constant goes only if every path from it ends in such a layer. Zero padding stops an add but not a
multiply, so `a * x + b` in front of a padded convolution becomes `x + b / a`.
"""

import functools

import numpy as np
import onnx_ir as ir

from htpforge.graph import layers
from htpforge.graph.editor import Editor, Rule, float32
from htpforge.graph.factors import affine, after, along, compact, is_moderate
from htpforge.graph.layers import Change
from htpforge.graph.values import array, attribute, rank, shape, with_constant

_FOR_POSITIVE = ("GlobalMaxPool", "LeakyRelu", "MaxPool", "Relu")
_MOST_NODES = 32
# Channels share one encoding, so they must not be left with sizes much further apart than they had.
_WIDEST_SPREAD = 4


def fold(g: Editor, node: ir.Node) -> bool:
    found = affine(node)
    if found is None:
        return False
    (x, scale, shift), output = found, node.outputs[0]
    shifts = [] if shift is None else _plan(g, output, compact(shift), False, set())
    scales = [] if scale is None else _plan(g, output, compact(scale), True, set())
    if shifts is None or scales is None:
        return False
    # The bias gains the shift times the weights as they were before scaling.
    for change in [*shifts, *scales]:
        change()
    g.replace(output, x)
    return True


def _plan(
    g: Editor, value: ir.Value, constant: np.ndarray, scaling: bool, seen: set[ir.Node]
) -> list[Change] | None:
    """The changes that make up for the tensor lacking this factor or term."""
    changes: list[Change] = []
    for node, index in value.uses():
        # Where two paths meet, the constant would count twice.
        if node in seen or len(seen) > _MOST_NODES:
            return None
        seen.add(node)
        if node.op_type in layers.LINEAR:
            change = (layers.scale_input if scaling else layers.shift_input)(g, node, constant)
            if change is None:
                return None
            changes.append(change)
            continue
        passed = _passed_on(node, index, value, constant, scaling)
        if passed is None:
            return None
        if node.op_type == "Add":
            changes.append(functools.partial(_divide_term, g, node, constant))
        for output in node.outputs:
            later = _plan(g, output, passed, scaling, seen)
            if later is None:
                return None
            changes += [*later, functools.partial(g.changed, output)]
    return changes


def _passed_on(
    node: ir.Node, index: int, value: ir.Value, constant: np.ndarray, scaling: bool
) -> np.ndarray | None:
    """The constant that the node's output lacks if its input lacks this one."""
    kind = node.op_type
    if kind in ("Reshape", "Transpose"):
        return after(node, constant)
    if kind in ("Slice", "Split") or (kind == "MatMul" and scaling):
        return constant.reshape(()) if constant.size == 1 else None
    if kind == "Mul":
        return constant if scaling and constant.size == 1 else None
    if kind == "Add":
        return constant if scaling and _can_divide_term(node, constant) else None
    if index or len(node.outputs) > 1 or rank(value) < 2 or along(constant, shape(value), 1) is None:
        return None
    if kind == "AveragePool":
        counts_zeros = layers.is_padded(node) and attribute(node, "count_include_pad", 0)
        return constant if scaling or not counts_zeros else None
    if kind == "Resize":
        crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return None if crops or shape(node.outputs[0])[1] != shape(value)[1] else constant
    if kind in _FOR_POSITIVE:
        return constant if scaling and (constant > 0).all() else None
    return constant if kind == "GlobalAveragePool" else None


def _can_divide_term(add: ir.Node, scale: np.ndarray) -> bool:
    found, size = with_constant(add), np.abs(scale)
    if found is None or not 0 < size.max() <= _WIDEST_SPREAD * size.min():
        return False
    term = found[1] / scale
    return term.size <= max(found[1].size, scale.size) and is_moderate(term)


def _divide_term(g: Editor, add: ir.Node, scale: np.ndarray) -> None:
    term = array(add.inputs[1])
    assert term is not None
    g.set_input(add, 1, float32(term / scale))


# Adds go first, so that a multiply passes only through those that have to stay.
SHIFTS: dict[str, Rule] = {"Add": fold, "BatchNormalization": fold}
SCALES: dict[str, Rule] = {"Mul": fold, "Neg": fold}
