"""Batch norms, and constant multiplies and adds, go into the layer that made their input.

The way back may lead through ops that the constant commutes with, as long as nothing else reads from it.
"""

import numpy as np
import onnx_ir as ir

from htpforge.graph import layers
from htpforge.graph.editor import Editor, Rule, float32
from htpforge.graph.factors import affine, aligned, along, before, compact
from htpforge.graph.layers import Change
from htpforge.graph.passes.splits import run_taken
from htpforge.graph.values import array, attribute, first, operands, rank, shape, used_once, with_constant

_AVERAGES = ("AveragePool", "GlobalAveragePool")
_FOR_POSITIVE = ("GlobalMaxPool", "LeakyRelu", "MaxPool", "Relu")
_FARTHEST = 8


def fold(g: Editor, node: ir.Node) -> bool:
    found = affine(node)
    if found is None:
        return False
    x, scale, shift = found
    plans = [
        _plan(g, x, constant, scaling, _FARTHEST)
        for constant, scaling in ((scale, True), (shift, False))
        if constant is not None
    ]
    if any(plan is None for plan in plans):
        return False
    for plan in plans:
        for change in plan or ():
            change()
    g.replace(node.outputs[0], x, take_name=True)
    return True


def _plan(g: Editor, value: ir.Value, constant: np.ndarray, scaling: bool, reach: int) -> list[Change] | None:
    """The changes that make the tensor come out multiplied by the constant, or with it added."""
    node = value.producer()
    if node is None or not reach or not used_once(value):
        return None
    changes = _plan_node(g, node, value, constant, scaling, reach - 1)
    return None if changes is None else [*changes, lambda: g.changed(value)]


def _plan_node(
    g: Editor, node: ir.Node, value: ir.Value, constant: np.ndarray, scaling: bool, reach: int
) -> list[Change] | None:
    if node.op_type in (*layers.LINEAR, *layers.NORMS):
        change = (layers.scale_output if scaling else layers.shift_output)(g, node, constant)
        return None if change is None else [change]
    if node.op_type in ("Reshape", "Transpose"):
        return _plan(g, first(node), before(node, constant), scaling, reach)
    if node.op_type == "Gather":
        return _plan_table(g, node, constant, scaling)
    if node.op_type in ("Slice", "Split"):
        whole = _for_whole(node, value, constant, scaling)
        return None if whole is None else _plan(g, first(node), whole, scaling, reach)
    if node.op_type == ("Mul" if scaling else "Add") and (found := with_constant(node)):
        grows = np.broadcast(found[1], constant).size > max(found[1].size, constant.size)
        return None if grows else [lambda: _combine(g, node, 1, constant, scaling)]
    if not scaling:
        return None
    per_channel = rank(value) > 1 and along(constant, shape(value), 1) is not None
    if per_channel and (
        node.op_type in _AVERAGES or (node.op_type in _FOR_POSITIVE and (constant > 0).all())
    ):
        return _plan(g, first(node), constant, scaling, reach)
    if node.op_type == "MatMul" and constant.size == 1:
        for factor in operands(node):
            if changes := _plan(g, factor, constant.reshape(()), scaling, reach):
                return changes
    return None


def _plan_table(g: Editor, gather: ir.Node, constant: np.ndarray, scaling: bool) -> list[Change] | None:
    """An embedding table takes a constant that is the same for every token."""
    table, dims = first(gather), shape(gather.outputs[0])
    if table.const_value is None or rank(table) != 2 or attribute(gather, "axis", 0) or not used_once(table):
        return None
    row = along(constant, dims, len(dims) - 1)
    return None if row is None else [lambda: _combine(g, gather, 0, row, scaling)]


def _combine(g: Editor, node: ir.Node, index: int, constant: np.ndarray, scaling: bool) -> None:
    own = array(node.inputs[index])
    assert own is not None
    g.set_input(node, index, float32(own * constant if scaling else own + constant))


def _for_whole(node: ir.Node, part: ir.Value, constant: np.ndarray, scaling: bool) -> np.ndarray | None:
    """A constant for the input of a Slice or Split that acts on this part and leaves the rest alone."""
    if node.op_type == "Split":
        axis = attribute(node, "axis", 0)
        start = sum(shape(earlier)[axis] for earlier in node.outputs[: part.index()])
    elif run := run_taken(node, first(node)):
        axis, start, _ = run
    else:
        return None
    constant = aligned(constant, rank(part))
    dims, margins = list(constant.shape), [(0, 0)] * rank(part)
    dims[axis] = shape(part)[axis]
    margins[axis] = (start, shape(first(node))[axis] - start - dims[axis])
    return compact(np.pad(np.broadcast_to(constant, dims), margins, constant_values=float(scaling)))


RULES: dict[str, Rule] = dict.fromkeys(["Add", "BatchNormalization", "Mul", "Neg"], fold)
