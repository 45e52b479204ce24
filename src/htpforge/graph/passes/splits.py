"""Slices that share out a tensor between them, as for query, key and value, become one Split."""

import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule, int64
from htpforge.graph.values import attribute, first, ints, optional, rank, shape


def share_out(g: Editor, node: ir.Node) -> bool:
    x = first(node)
    pieces = [(piece, reader) for reader in x.consumers() if (piece := _piece(reader, x)) is not None]
    if len(pieces) < 2 or len({axis for (axis, _, _), _ in pieces}) != 1:
        return False
    pieces.sort(key=lambda found: found[0])
    axis = pieces[0][0][0]
    starts, ends = [start for (_, start, _), _ in pieces], [end for (_, _, end), _ in pieces]
    if [0, *ends] != [*starts, shape(x)[axis]]:
        return False
    readers = {reader for _, reader in pieces}
    g.look_at(next(each for each in g.graph if each in readers))
    sizes = int64(end - start for start, end in zip(starts, ends, strict=True))
    split = g.node("Split", [x, sizes], {"axis": axis}, len(pieces))
    parts = [
        g.reshape(part, shape(old.outputs[0])) for part, (_, old) in zip(split.outputs, pieces, strict=True)
    ]
    for part, (_, old) in zip(parts, pieces, strict=True):
        g.replace(old.outputs[0], part, take_name=True)
    return True


def _piece(node: ir.Node, x: ir.Value) -> tuple[int, int, int] | None:
    """The axis, start and end of the one unbroken run of `x` that the node takes."""
    if node.op_type not in RULES or first(node) is not x:
        return None
    if node.op_type == "Gather":
        axis, indices = attribute(node, "axis", 0) % rank(x), ints(node.inputs[1])
        if indices is None or len(indices) != 1:
            return None
        start = indices[0] % shape(x)[axis]
        return axis, start, start + 1
    starts = ints(node.inputs[1])
    steps = [1] if optional(node, 4) is None else ints(node.inputs[4])
    axes = list(range(len(starts or ()))) if optional(node, 3) is None else ints(node.inputs[3])
    if starts is None or axes is None or steps is None or set(steps) != {1}:
        return None
    old, new = shape(x), shape(node.outputs[0])
    cut = [
        (axis % rank(x), start) for axis, start in zip(axes, starts, strict=True) if old[axis] != new[axis]
    ]
    if len(cut) != 1 or 0 in new:
        return None
    axis, start = cut[0]
    start = slice(start, None).indices(old[axis])[0]
    return axis, start, start + new[axis]


RULES: dict[str, Rule] = {"Gather": share_out, "Slice": share_out}
