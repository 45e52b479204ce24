"""Reductions, searches and norms that HTP has no op for."""

import math

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor
from htpforge.graph.readers.registry import Results, expands, is_wanted
from htpforge.graph.values import attribute, attributes, first, is_float, operands, rank, reduced_axes, shape


def statistics(g: Editor, x: ir.Value, axis: int, epsilon: float) -> list[ir.Value]:
    """A layer norm's mean, and its inverse deviation."""
    axes = list(range(axis % rank(x), rank(x)))
    centred = g.op("Sub", x, mean := g.op("ReduceMean", x, axes))
    variance = g.op("ReduceMean", g.op("Mul", centred, centred), axes)
    return [mean, g.op("Reciprocal", g.op("Sqrt", g.op("Add", variance, epsilon)))]


@expands("LayerNormalization")
def layer_norm(g: Editor, node: ir.Node) -> Results:
    """Its two further outputs are computed beside it."""
    if not (is_wanted(node, 1) or is_wanted(node, 2)):
        return None
    extra = statistics(g, first(node), attribute(node, "axis", -1), attribute(node, "epsilon", 1e-5))
    return [g.op(node.op_type, *node.inputs, **attributes(node)), *extra]


@expands("ReduceLogSum", "ReduceLogSumExp")
def log_sum(g: Editor, node: ir.Node) -> Results:
    x, axes = first(node), reduced_axes(node)
    if not is_float(x) or not axes:
        return None
    if node.op_type == "ReduceLogSum":
        return g.op("Log", g.op("ReduceSum", x, axes, **attributes(node)))
    peak = g.op("ReduceMax", x, axes)
    total = g.op("ReduceSum", g.op("Exp", g.op("Sub", x, peak)), axes)
    return g.reshape(g.op("Add", g.op("Log", total), peak), shape(node.outputs[0]))


def product(g: Editor, x: ir.Value, axis: int) -> ir.Value:
    """The axis stays, with size 1."""
    if (size := shape(x)[axis]) == 1:
        return x
    half = size // 2
    y = product(g, g.op("Mul", g.cut(x, axis, 0, half), g.cut(x, axis, half, 2 * half)), axis)
    return g.op("Mul", y, g.cut(x, axis, size - 1, size)) if size % 2 else y


@expands("ReduceProd")
def reduce_product(g: Editor, node: ir.Node) -> Results:
    x = first(node)
    for axis in reduced_axes(node) if all(shape(x)) else ():
        x = product(g, x, axis)
    return g.reshape(x, shape(node.outputs[0])) if all(shape(x)) else None


@expands("LpNormalization")
def l1_norm(g: Editor, node: ir.Node) -> Results:
    x = first(node)
    if attribute(node, "p", 2) != 1 or not is_float(x):
        return None
    return g.op("Div", x, g.op("Max", g.op("ReduceL1", x, [attribute(node, "axis", -1)]), 1e-30))


@expands("ArgMax", "ArgMin")
def last_extreme(g: Editor, node: ir.Node) -> Results:
    if not attribute(node, "select_last_index", 0):
        return None
    x, axis = first(node), attribute(node, "axis", 0)
    size = shape(x)[axis]
    backwards = g.cut(x, axis, size - 1, -size - 1, -1)
    return g.op(
        "Sub",
        np.int64(size - 1),
        g.op(node.op_type, backwards, axis=axis, keepdims=attribute(node, "keepdims", 1)),
    )


@expands("Hardmax")
def hardmax(g: Editor, node: ir.Node) -> Results:
    x = first(node)
    axis = attribute(node, "axis", -1) % rank(x)
    places = np.arange(shape(x)[axis]).reshape(-1, *[1] * (rank(x) - axis - 1))
    return g.cast(g.op("Equal", g.op("ArgMax", x, axis=axis), places)) if is_float(x) else None


@expands("ReverseSequence")
def reverse_sequence(g: Editor, node: ir.Node) -> Results:
    x, lengths = operands(node)
    order = [attribute(node, "batch_axis", 1), attribute(node, "time_axis", 0), *range(2, rank(x))]
    y = g.transpose(x, order)
    batch, count = shape(y)[:2]
    lengths, times = g.reshape(lengths, [batch, 1]), np.arange(count)
    places = g.op("Where", g.op("Greater", lengths, times), g.op("Sub", lengths, times + 1), times)
    rows = g.reshape(y, [batch * count, math.prod(shape(y)[2:])])
    found = g.op("Gather", rows, g.op("Add", places, np.arange(batch)[:, None] * count))
    return g.transpose(g.reshape(found, shape(y)), order)


@expands("GRU", "LSTM", "RNN")
def batch_first(g: Editor, node: ir.Node) -> Results:
    if not attribute(node, "layout", 0):
        return None
    inputs = [x and g.transpose(x, [1, 0, 2]) if at in (0, 5, 6) else x for at, x in enumerate(node.inputs)]
    y, *states = g.node(node.op_type, inputs, attributes(node) | {"layout": 0}, len(node.outputs)).outputs
    return [g.transpose(y, [2, 0, 1, 3]), *(g.transpose(state, [1, 0, 2]) for state in states)]
