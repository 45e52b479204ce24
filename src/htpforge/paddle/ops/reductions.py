"""Reductions, scans and sorting."""

import math
from collections.abc import Callable, Sequence

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import (
    Ints,
    as_dim,
    axis_of,
    cast,
    dtype_of,
    ints,
    reduce,
    reshape,
    sizes,
    sizes_of,
    vector,
)


def _reduction(kind: str, of_truth: bool = False) -> Callable[..., Value]:
    def convert(
        g: Builder,
        x: Value,
        axes: Ints | None = None,
        *,
        axis: Sequence[int] = (),
        keepdim: bool = False,
        reduce_all: bool = False,
    ) -> Value:
        listed = [] if reduce_all else ints(axes or axis, "axes")
        if of_truth or x.dtype == bool:
            return cast(g, reduce(g, kind, cast(g, cast(g, x, "bool"), "int32"), listed, keepdim), "bool")
        return reduce(g, kind, x, listed, keepdim)

    return convert


converts("max", "amax")(_reduction("ReduceMax"))
converts("min", "amin")(_reduction("ReduceMin"))
converts("mean", "mean_all")(_reduction("ReduceMean"))
converts("prod")(_reduction("ReduceProd"))
converts("logsumexp")(_reduction("ReduceLogSumExp"))
converts("any")(_reduction("ReduceMax", of_truth=True))
converts("all")(_reduction("ReduceMin", of_truth=True))


@converts("sum")
def sum_(
    g: Builder, x: Value, axes: Ints | None = None, *, dtype: str | int | None = None, keepdim: bool = False
) -> Value:
    result_type = dtype_of(dtype, x.dtype if x.is_float else "int64")
    return reduce(g, "ReduceSum", cast(g, x, result_type), ints(axes, "axes"), keepdim)


@converts("p_norm")
def p_norm(
    g: Builder,
    x: Value,
    *,
    porder: float = 2.0,
    axis: int = -1,
    keepdim: bool = False,
    asvector: bool = False,
) -> Value:
    def total(kind: str, terms: Value) -> Value:
        return reduce(g, kind, terms, [] if asvector else [axis], keepdim)

    if porder == 2:
        return g.op("Sqrt", total("ReduceSum", x * x))
    if porder == 0:
        return total("ReduceSum", cast(g, cast(g, x, "bool"), x.dtype))
    size = g.op("Abs", x)
    if porder == 1 or math.isinf(porder):
        return total({1: "ReduceSum", math.inf: "ReduceMax", -math.inf: "ReduceMin"}[porder], size)
    return g.op("Pow", total("ReduceSum", g.op("Pow", size, porder)), 1 / porder)


def _position_of(kind: str) -> Callable[..., Value]:
    def convert(
        g: Builder,
        x: Value,
        axis: Ints,
        *,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: str | int | None = None,
    ) -> Value:
        if flatten or x.rank == 0:
            found = reshape(g, g.op(kind, reshape(g, x, [-1]), axis=0), [1] * x.rank * keepdims)
        else:
            found = g.op(kind, x, axis=axis_of(ints(axis, "axis")[0], x.rank), keepdims=int(keepdims))
        return cast(g, found, dtype_of(dtype, "int64"))

    return convert


converts("argmax")(_position_of("ArgMax"))
converts("argmin")(_position_of("ArgMin"))


@converts("cumsum")
def cumsum(
    g: Builder, x: Value, axis: Ints, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Value:
    x = reshape(g, x, [-1]) if flatten else x
    along = g.constant(0 if flatten else axis_of(ints(axis, "axis")[0], x.rank), "int64")
    return g.op("CumSum", x, along, exclusive=int(exclusive), reverse=int(reverse))


@converts("topk")
def topk(g: Builder, x: Value, k: Ints, *, axis: int = -1, largest: bool = True) -> tuple[Value, ...]:
    """The result is always sorted."""
    axis, count = axis_of(axis, x.rank), sizes(g, k)[0]
    shape = [as_dim(count) if i == axis else dim for i, dim in enumerate(x.shape)]
    return tuple(g.ops("TopK", 2, x, vector(g, [count]), axis=axis, largest=int(largest), shape=shape))


@converts("argsort")
def argsort(g: Builder, x: Value, *, axis: int = -1, descending: bool = False) -> tuple[Value, ...]:
    return topk(g, x, [sizes_of(g, x)[axis]], axis=axis, largest=descending)
