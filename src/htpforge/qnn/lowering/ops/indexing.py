"""Ops that look elements up by index. HTP takes no negative index, so those are wrapped round first."""

from collections.abc import Sequence
from math import prod

import numpy as np

from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import BOOL, INT32, Unsupported
from htpforge.qnn.lowering.layouts import MAX_RANK, Layout, in_order
from htpforge.qnn.lowering.ops.elementwise import binary, number, select
from htpforge.qnn.lowering.ops.reductions import reduced
from htpforge.qnn.lowering.ops.shapes import cut, look_up, take
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Activation, Constant, Value, known


@lowers("Gather", to="Gather StridedSlice ElementWiseBinary")
def gather(g: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    """Computed indices are first taken modulo the axis' size, since HTP has no negative ones."""
    axis %= len(x.shape)
    x, indices = _table(g, x), _wrapped(g, indices, [x.shape[axis]])
    if isinstance(indices, Constant):
        return take(g, x, indices.data.ravel(), axis).reshaped(g.shape)
    return look_up(g, x, indices, axis).reshaped(g.shape)


@lowers("GatherElements", to="GatherElements")
def gather_elements(g: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis %= len(x.shape)
    x = cut(
        g, _table(g, x), {other: range(size) for other, size in enumerate(indices.shape) if other != axis}
    )
    format, indices = g.activation(x).format, _wrapped(g, indices, [x.shape[axis]])
    return g.op("GatherElements", [x, indices], _around(axis, len(x.shape)), format, axis=1)


@lowers("GatherND", to="Gather ElementWiseBinary ReduceSum")
def gather_nd(g: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    x, depth = _table(g, x), indices.shape[-1]
    sizes, batch = x.shape[batch_dims : batch_dims + depth], prod(x.shape[:batch_dims])
    strides = np.array([prod(sizes[axis + 1 :]) for axis in range(depth)])
    starts = np.arange(batch).reshape(-1, 1, 1) * prod(sizes)
    places = _wrapped(g, indices.reshaped([batch, prod(indices.shape) // batch // depth, depth]), sizes)
    rows = x.reshaped([batch * prod(sizes), prod(x.shape[batch_dims + depth :])])
    if isinstance(places, Constant):
        return take(g, rows, (places.data @ strides + starts[..., 0]).ravel(), 0).reshaped(g.shape)
    flat = reduced(g, "ReduceSum", binary(g, "Mul", places, Constant("strides", strides), INT32), [2], INT32)
    flat = binary(g, "Add", flat, Constant("starts", starts), INT32) if batch > 1 else flat
    return look_up(g, rows, flat.reshaped([prod(flat.shape)]), 0).reshaped(g.shape)


@lowers("ScatterND", to="ScatterNd")
def scatter_nd(g: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """Without a reduction."""
    if reduction != "none":
        raise Unsupported(f"HTP cannot scatter with reduction '{reduction}'")
    format, depth = g.result_format(x, updates), indices.shape[-1]
    count = prod(indices.shape[:-1])
    places = _wrapped(g, indices.reshaped([count, depth]), x.shape[:depth])
    rows = updates.reshaped([count, *x.shape[depth:]])
    data, rows = (g.convert(part, format) if part.is_real else part for part in (x, rows))
    inputs = [g.dense(data), g.dense(places), g.dense(rows)]
    return g.op("ScatterNd", inputs, in_order(range(len(x.shape))), format)


@lowers("ScatterElements", to="ScatterElements")
def scatter_elements(
    g: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    """Without a reduction."""
    if reduction != "none":
        raise Unsupported(f"HTP cannot scatter with reduction '{reduction}'")
    format = g.result_format(x, updates)
    data, rows = (g.convert(part, format) if part.is_real else part for part in (x, updates))
    inputs = [data, _wrapped(g, indices, [x.shape[axis]]), rows]
    if x.shape[axis] == 1 and updates.shape == x.shape:
        return rows  # Every value is replaced. The compiler can crash on finding that out.
    axis, rank = axis % len(x.shape), len(x.shape)
    if rank <= MAX_RANK:
        return g.op("ScatterElements", inputs, in_order(range(rank)), format, axis=axis)
    if any(indices.shape[other] != x.shape[other] for other in range(rank) if other != axis):
        raise Unsupported(f"above rank {MAX_RANK}, its indices must span all of the other axes")
    return g.op("ScatterElements", inputs, _around(axis, rank), format, axis=1)


@lowers("OneHot", to="ElementWiseBinary ElementWiseSelect")
def one_hot(g: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    if indices.is_real:
        raise Unsupported("its indices must be integers")
    axis %= len(g.shape)
    classes = np.arange(g.shape[axis]).reshape(-1, *[1] * (len(g.shape) - axis - 1))
    spread = indices.reshaped([*g.shape[:axis], 1, *g.shape[axis + 1 :]])
    matches = (
        binary(g, "Equal", spread, Constant("classes", c), BOOL) for c in (classes, classes - len(classes))
    )
    off, on = (Constant("value", np.asarray(value)) for value in known(values, "values"))
    return select(g, binary(g, "Or", next(matches), next(matches), BOOL), on, off, g.wanted)


@lowers("Trilu", to="ElementWiseSelect")
def triangle(g: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = 0 if k is None else int(known(k, "k").item())
    kept = (np.triu if upper else np.tril)(np.ones(x.shape[-2:], bool), diagonal)
    if g.wanted == BOOL:
        return binary(g, "And", x, Constant("triangle", kept), BOOL)
    return select(g, Constant("triangle", kept), x, number(0.0 if x.is_real else 0), g.result_format(x))


def _around(axis: int, rank: int) -> Layout:
    return (tuple(range(axis)), (axis,), tuple(range(axis + 1, rank)))


def _table(g: Builder, x: Value) -> Activation:
    return g.activation(x, g.wanted if isinstance(x, Constant) else None)


def _wrapped(g: Builder, indices: Value, sizes: Sequence[int]) -> Value:
    """`sizes` has one entry, or one for each position along the indices' last axis."""
    limits = np.array(sizes if len(sizes) > 1 else sizes[0])
    if not isinstance(indices, Constant):
        return binary(g, "Mod", indices, Constant("sizes", limits), INT32)
    if ((indices.data >= limits) | (indices.data < -limits)).any():
        raise Unsupported("its indices are out of range")
    return Constant(indices.name, indices.data % limits)
