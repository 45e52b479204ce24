"""Scatters that combine values. HTP's only overwrite, so each place gathers what is sent to it."""

import math

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor
from htpforge.graph.readers.reductions import product
from htpforge.graph.readers.registry import Blocked, Results, expands, known, reads
from htpforge.graph.values import array, attribute, dtype, first, is_float, operands, optional, rank, shape

MOST_PAIRS = 2**24
"""Of a place and a value that may be sent there."""


def _combined(g: Editor, x: ir.Value, places: ir.Value, updates: ir.Value, how: str) -> ir.Value:
    """Row n of `updates` goes into row `places[n]` of `x`."""
    (rows, width), count = shape(x), shape(updates)[0]
    neutral = x if how in ("max", "min") else g.constant(np.full((1, width), how == "mul", dtype(x)))
    if (fixed := array(places)) is not None:
        order, sizes = np.argsort(fixed, kind="stable"), np.bincount(fixed, minlength=rows)
        _refuse_many(rows * int(sizes.max()) * width)
        table = np.repeat(count + np.arange(rows)[:, None] % shape(neutral)[0], sizes.max(), 1)
        table[fixed[order], np.arange(count) - (np.cumsum(sizes) - sizes)[fixed[order]]] = order
        sent = g.op("Gather", g.op("Concat", updates, neutral, axis=0), table)
    else:
        is_product = how == "add" and is_float(x)
        _refuse_many(rows * count * (1 if is_product else width))
        matches = g.op("Equal", g.reshape(places, [1, count]), np.arange(rows)[:, None])
        if is_product:
            return g.op("Add", x, g.op("MatMul", g.cast(matches), updates))
        sent = g.op("Where", g.op("Unsqueeze", matches, [2]), updates, g.op("Unsqueeze", neutral, [1]))
    if how == "mul":
        return g.op("Mul", x, g.reshape(product(g, sent, 1), [rows, width]))
    return g.op(
        how.title(), x, g.op("ReduceSum" if how == "add" else f"Reduce{how.title()}", sent, [1], keepdims=0)
    )


def _refuse_many(pairs: int) -> None:
    if pairs > MOST_PAIRS:
        raise Blocked(f"it has {pairs:,} pairs of a place and a value, and the limit is {MOST_PAIRS:,}")


@expands("ScatterND")
def scatter_nd(g: Editor, node: ir.Node) -> Results:
    """With a reduction, it is gathers or a matrix product."""
    if (how := attribute(node, "reduction", "none")) == "none":
        return None
    x, indices, updates = operands(node)
    sizes = list(shape(x)[: shape(indices)[-1]])
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    steps = g.op("Mul", g.op("Mod", g.reshape(indices, [-1, len(sizes)]), sizes), strides)
    places, rows = g.op("ReduceSum", steps, [1], keepdims=0), g.reshape(x, [math.prod(sizes), -1])
    return g.reshape(_combined(g, rows, places, g.reshape(updates, [-1, shape(rows)[1]]), how), shape(x))


@expands("ScatterElements")
def scatter_elements(g: Editor, node: ir.Node) -> Results:
    """With a reduction, it is gathers or a matrix product."""
    if (how := attribute(node, "reduction", "none")) == "none":
        return None
    x, indices, updates = operands(node)
    axis, grid = attribute(node, "axis", 0) % rank(x), np.indices(shape(indices))
    grid[axis] = 0
    along = g.op("Mod", g.cast(indices, ir.DataType.INT64), [shape(x)[axis]])
    places = g.op(
        "Add",
        g.op("Mul", along, [math.prod(shape(x)[axis + 1 :])]),
        np.ravel_multi_index(tuple(grid), shape(x)),
    )
    y = _combined(g, g.reshape(x, [-1, 1]), g.reshape(places, [-1]), g.reshape(updates, [-1, 1]), how)
    return g.reshape(y, shape(x))


@expands("Col2Im")
def columns_to_image(g: Editor, node: ir.Node) -> Results:
    x, (batch, channels, *sizes) = first(node), shape(node.outputs[0])
    count, kernel = len(sizes), known(node, 2, "block shape")
    strides, dilations = (np.array(attribute(node, name, [1] * count)) for name in ("strides", "dilations"))
    before, after = np.reshape(attribute(node, "pads", [0] * 2 * count), (2, -1))
    windows = (sizes + before + after - dilations * (kernel - 1) - 1) // strides + 1
    taps, starts = (np.indices(tuple(dims)).reshape(count, -1).T for dims in (kernel, windows))
    at = ((taps * dilations)[:, None] + starts * strides - before).reshape(-1, count)
    inside = np.flatnonzero(((at >= 0) & (at < sizes)).all(1))
    updates = g.op("Gather", g.transpose(g.reshape(x, [batch * channels, -1]), [1, 0]), inside)
    zeros = g.constant(np.zeros((math.prod(sizes), batch * channels), dtype(x)))
    y = _combined(g, zeros, g.constant(np.ravel_multi_index(tuple(at[inside].T), sizes)), updates, "add")
    return g.reshape(g.transpose(y, [1, 0]), shape(node.outputs[0]))


@reads("TensorScatter", domains=("",))
def tensor_scatter(g: Editor, node: ir.Node) -> Results:
    cache, update = operands(node)[:2]
    axis, batch = attribute(node, "axis", -2) % rank(cache), shape(cache)[0]
    starts = g.reshape(optional(node, 2) or g.constant([0] * batch), [batch, 1])
    size, order = shape(cache)[axis], [0, axis, *(other for other in range(1, rank(cache)) if other != axis)]
    places = g.op("Mod", g.op("Add", starts, np.arange(shape(update)[axis])), [size])
    places = g.reshape(g.op("Add", places, np.arange(batch)[:, None] * size), [-1, 1])
    moved = g.transpose(cache, order)
    rows = g.reshape(g.transpose(update, order), [shape(places)[0], -1])
    y = g.op("ScatterND", g.reshape(moved, [batch * size, -1]), places, rows)
    return g.transpose(g.reshape(y, shape(moved)), np.argsort(order))
