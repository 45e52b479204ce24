"""Batch norms, and constant multiplies and adds, go into the layer that made their input.

The way back may lead through ops that the constant commutes with, as long as nothing else reads what is on it.
"""

import numpy as np
import onnx_ir as ir

from htpforge.graph import layers
from htpforge.graph.editor import Editor, Rule, float32
from htpforge.graph.factors import affine, aligned, along, before, compact
from htpforge.graph.layers import Change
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
    if node.op_type == "Split":
        return _plan(g, first(node), _for_whole(node, value, constant, scaling), scaling, reach)
    if node.op_type == ("Mul" if scaling else "Add") and (found := with_constant(node)):
        grows = np.broadcast(found[1], constant).size > max(found[1].size, constant.size)
        return None if grows else [lambda: _combine(g, node, constant, scaling)]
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


def _combine(g: Editor, node: ir.Node, constant: np.ndarray, scaling: bool) -> None:
    own = array(node.inputs[1])
    assert own is not None
    g.set_input(node, 1, float32(own * constant if scaling else own + constant))


def _for_whole(split: ir.Node, part: ir.Value, constant: np.ndarray, scaling: bool) -> np.ndarray:
    """A constant for a Split's input that acts on this part and leaves the others alone."""
    axis = attribute(split, "axis", 0)
    constant = aligned(constant, rank(part))
    pieces = []
    for output in split.outputs:
        dims = list(constant.shape)
        dims[axis] = shape(output)[axis]
        pieces.append(np.broadcast_to(constant if output is part else float(scaling), dims))
    return compact(np.concatenate(pieces, axis))


RULES: dict[str, Rule] = dict.fromkeys(["Add", "BatchNormalization", "Mul", "Neg"], fold)
