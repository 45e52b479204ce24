"""Element-wise ops run in whichever layout leaves the fewest Reshapes and Transposes around them.

So Transpose, Relu, Transpose loses both ends, and a transformer's residual stream stays in the two
dimensions that its Gemms work in.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from htpforge.graph import evaluate
from htpforge.graph.editor import Editor, Rule
from htpforge.graph.factors import before
from htpforge.graph.values import (
    array,
    attribute,
    first,
    made_by,
    operands,
    permutation,
    rank,
    set_attribute,
    shape,
)
from htpforge.model.ops import OPS, Kind

_ELEMENTWISE = {op for op, row in OPS.items() if row.kind is Kind.ELEMENTWISE}
_ON_LAST_AXIS = {"LayerNormalization", "LogSoftmax", "Softmax"}


@dataclass
class Region:
    """Connected nodes that could all work on the input of `move` as well as on its output."""

    move: ir.Node
    nodes: dict[ir.Node, None]  # an ordered set

    def inputs(self) -> list[ir.Value]:
        values = (value for node in self.nodes for value in _variables(node))
        return list(dict.fromkeys(value for value in values if value.producer() not in self.nodes))

    def outside_readers(self, value: ir.Value) -> list[ir.Node]:
        return [reader for reader in value.consumers() if reader not in self.nodes]


def relayout(g: Editor, move: ir.Node) -> bool:
    if shape(first(move)) == shape(move.outputs[0]) and move.op_type == "Reshape":
        return False
    region = _grow(move)
    if not region.nodes or _added_moves(region) >= 0:
        return False
    _flip(g, region)
    return True


def _variables(node: ir.Node) -> list[ir.Value]:
    return [value for value in operands(node) if value.const_value is None]


def _grow(move: ir.Node) -> Region:
    nodes: dict[ir.Node, None] = {}
    waiting: list[ir.Node | None] = list(move.outputs[0].consumers())
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes and _fits(node, move):
            nodes[node] = None
            for value in [*_variables(node), node.outputs[0]]:
                waiting += [value.producer(), *value.consumers()]
    return Region(move, nodes)


def _fits(node: ir.Node, move: ir.Node) -> bool:
    dims = shape(move.outputs[0])
    if node.op_type not in _ELEMENTWISE and node.op_type not in _ON_LAST_AXIS:
        return False
    if len(node.outputs) > 1 or any(shape(value) != dims for value in [*_variables(node), node.outputs[0]]):
        return False
    constants = [data for value in operands(node) if (data := array(value)) is not None]
    if node.op_type in _ELEMENTWISE:
        return all(before(move, data).size <= data.size for data in constants)
    if move.op_type == "Transpose":
        keeps_last = permutation(move)[-1] == len(dims) - 1
    else:
        keeps_last = shape(first(move))[-1:] == dims[-1:]
    return (
        keeps_last
        and attribute(node, "axis", -1) in (-1, len(dims) - 1)
        and all(c.ndim <= 1 for c in constants)
    )


def _added_moves(region: Region) -> int:
    """How many more Reshapes or Transposes there would be, once neighbours of one kind are merged."""
    move = region.move
    is_reshape = move.op_type == "Reshape"
    added = 0
    for value in region.inputs():
        maker = made_by(value, move.op_type)
        if maker is None:
            added += 1
            continue
        same = (
            shape(first(maker)) == shape(first(move))
            if is_reshape
            else permutation(maker) == permutation(move)
        )
        added += (not same) - (not region.outside_readers(value))
    for node in region.nodes:
        readers = region.outside_readers(node.outputs[0])
        added += any(reader.op_type != move.op_type for reader in readers)
        for reader in [reader for reader in readers if reader.op_type == move.op_type]:
            if is_reshape:
                added -= shape(reader.outputs[0]) == shape(first(move))
            else:
                added -= permutation(reader) == np.argsort(permutation(move)).tolist()
    return added


def _flip(g: Editor, region: Region) -> None:
    """Undo the move on each way in, and redo it on each way out. Neighbouring moves are merged later."""
    move = region.move
    old, new = shape(move.outputs[0]), shape(first(move))
    perm = permutation(move) if move.op_type == "Transpose" else None
    for node in [node for node in g.graph if node in region.nodes]:
        g.look_at(node)
        for index, value in enumerate(node.inputs):
            if value is None or value.producer() in region.nodes:
                continue
            if (constant := array(value)) is None:
                undone = g.reshape(value, new) if perm is None else g.transpose(value, np.argsort(perm))
                node.replace_input_with(index, undone)
            elif node.op_type in _ELEMENTWISE and rank(value) > 0:
                node.replace_input_with(index, g.constant(before(move, constant), value.name))
        if node.op_type in _ON_LAST_AXIS:
            set_attribute(node, "axis", len(new) - 1)
        evaluate.infer(node)
        output = node.outputs[0]
        if perm is not None:
            g.changed(output)
        for reader, index in [use for use in output.uses() if use.node not in region.nodes]:
            g.look_at(reader)
            reader.replace_input_with(
                index, g.reshape(output, old) if perm is None else g.transpose(output, perm)
            )


RULES: dict[str, Rule] = {"Reshape": relayout, "Transpose": relayout}
