"""Nodes that give back what they were given."""

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule
from htpforge.graph.values import (
    array,
    attribute,
    dtype,
    first,
    ints,
    made_by,
    operands,
    optional,
    scalar,
    shape,
)


def identity(g: Editor, node: ir.Node) -> ir.Value:
    return first(node)


def dropout(g: Editor, node: ir.Node) -> ir.Value | None:
    training = optional(node, 2) is not None and scalar(node.inputs[2]) != 0
    return None if training or any(mask.uses() for mask in node.outputs[1:]) else first(node)


def cast(g: Editor, node: ir.Node) -> ir.Value | None:
    x, output = first(node), node.outputs[0]
    if x.dtype == output.dtype:
        return x
    earlier = made_by(x, "Cast")
    if earlier is None:
        return None
    source, middle = dtype(first(earlier)), dtype(x)
    lossless = source == np.bool_ or (source.kind == middle.kind and source.itemsize < middle.itemsize)
    return g.op("Cast", first(earlier), to=attribute(node, "to")) if lossless else None


def same_size(g: Editor, node: ir.Node) -> ir.Value | None:
    """An Expand or Tile that repeats nothing is a Reshape at most."""
    x, dims = first(node), shape(node.outputs[0])
    return g.reshape(x, dims) if np.prod(shape(x)) == np.prod(dims) else None


def whole_slice(g: Editor, node: ir.Node) -> ir.Value | None:
    steps = [1] if optional(node, 4) is None else ints(node.inputs[4])
    forwards = steps is not None and all(step > 0 for step in steps)
    return first(node) if forwards and shape(first(node)) == shape(node.outputs[0]) else None


def empty_pad(g: Editor, node: ir.Node) -> ir.Value | None:
    amounts = ints(node.inputs[1])
    return first(node) if amounts is not None and not any(amounts) else None


def whole_scatter(g: Editor, node: ir.Node) -> ir.Value | None:
    """As `x[..., :n] = y` is exported, where n is the whole length."""
    data, indices, updates = operands(node)
    places = array(indices)
    if places is None or attribute(node, "reduction", "none") != "none":
        return None
    sizes = shape(data)[: places.shape[-1]]
    if places.size != np.prod(sizes) * len(sizes):
        return None
    in_order = np.array_equal(places.ravel(), np.moveaxis(np.indices(sizes), 0, -1).ravel())
    return g.reshape(updates, shape(data)) if in_order else None


def one_part(g: Editor, node: ir.Node) -> ir.Value | None:
    return first(node) if len(node.outputs) == 1 else None


def concat(g: Editor, node: ir.Node) -> ir.Value | None:
    parts = [part for part in operands(node) if 0 not in shape(part)]
    if len(parts) == 1:
        return parts[0]
    return g.op("Concat", *parts, axis=attribute(node, "axis")) if 0 < len(parts) < len(node.inputs) else None


def unit_pool(g: Editor, node: ir.Node) -> ir.Value | None:
    unit = all(size == 1 for size in [*attribute(node, "kernel_shape"), *attribute(node, "strides", ())])
    return first(node) if unit and len(node.outputs) == 1 and not any(attribute(node, "pads", ())) else None


def where(g: Editor, node: ir.Node) -> ir.Value | None:
    condition, if_true, if_false = operands(node)
    if negation := made_by(condition, "Not"):
        return g.op("Where", first(negation), if_false, if_true)
    known = array(condition)
    if known is None or known.any() != known.all():
        return None
    chosen = if_true if known.any() else if_false
    return chosen if shape(chosen) == shape(node.outputs[0]) else None


def double_negation(g: Editor, node: ir.Node) -> ir.Value | None:
    inner = made_by(first(node), node.op_type)
    return None if inner is None else first(inner)


RULES: dict[str, Rule] = {
    "AveragePool": unit_pool,
    "Cast": cast,
    "Concat": concat,
    "Dropout": dropout,
    "Expand": same_size,
    "Identity": identity,
    "MaxPool": unit_pool,
    "Neg": double_negation,
    "Not": double_negation,
    "Pad": empty_pad,
    "ScatterND": whole_scatter,
    "Slice": whole_slice,
    "Split": one_part,
    "Tile": same_size,
    "Where": where,
}
