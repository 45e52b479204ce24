"""Slices that share out a tensor between them, as for query, key and value, become one Split."""

import math

import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule, int64
from htpforge.graph.values import (
    attribute,
    first,
    ints,
    made_by,
    only_reader,
    operands,
    optional,
    rank,
    shape,
    used_once,
)


def share_out(g: Editor, node: ir.Node) -> bool:
    x = first(node)
    pieces = [(run, reader) for reader in x.consumers() if (run := run_taken(reader, x)) is not None]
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


def run_taken(node: ir.Node, x: ir.Value) -> tuple[int, int, int] | None:
    """The axis, start and end of the one unbroken run of `x` that the node takes."""
    if node.op_type not in ("Gather", "Slice") or first(node) is not x:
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


def reshape_first(g: Editor, node: ir.Node) -> bool:
    """If every part is reshaped alike, the whole is reshaped once."""
    readers = [reader for part in node.outputs if (reader := only_reader(part, "Reshape")) is not None]
    if len(readers) < max(2, len(node.outputs)):
        return False
    outer = math.prod(shape(first(node))[: attribute(node, "axis", 0)])
    targets = [shape(reader.outputs[0]) for reader in readers]
    for axis in range(min(map(len, targets))):
        rests = {(dims[:axis], dims[axis + 1 :]) for dims in targets}
        if len(rests) == 1 and math.prod(targets[0][:axis]) == outer:
            sizes = [dims[axis] for dims in targets]
            whole = g.reshape(first(node), [*targets[0][:axis], sum(sizes), *targets[0][axis + 1 :]])
            split = g.node("Split", [whole, int64(sizes)], {"axis": axis}, len(sizes))
            for reader, part in zip(readers, split.outputs, strict=True):
                g.replace(reader.outputs[0], part, take_name=True)
            return True
    return False


def slices(g: Editor, node: ir.Node) -> ir.Value | bool:
    """Also, two Slices in a row on different axes are one."""
    earlier = made_by(first(node), "Slice")
    if earlier is not None and used_once(first(node)):
        inner, outer = ([ints(value) or [] for value in operands(each)[1:]] for each in (earlier, node))
        if len(inner) == len(outer) == 4 and all(inner + outer):
            axes = [axis % rank(first(node)) for axis in inner[2] + outer[2]]
            if len(set(axes)) == len(axes):
                return g.op(
                    "Slice", first(earlier), *(int64(a + b) for a, b in zip(inner, outer, strict=True))
                )
    return share_out(g, node)


RULES: dict[str, Rule] = {"Gather": share_out, "Slice": slices, "Split": reshape_first}
