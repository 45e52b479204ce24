"""Ops that make a tensor from nothing but sizes and numbers."""

from collections.abc import Sequence

import numpy as np

from htpforge.paddle.builder import Builder, Value, element_type
from htpforge.paddle.registry import Unsupported, converts
from htpforge.paddle.tensors import (
    Ints,
    Size,
    cast,
    dtype_of,
    expand,
    ints,
    positions,
    scalar,
    sizes,
    sizes_of,
    unsqueeze,
    vector,
)


def _number(g: Builder, value: float, dtype: np.dtype) -> Value:
    if dtype.kind in "iu":  # Written as a double, in which the largest int64 rounds up.
        limits = np.iinfo(dtype)
        value = int(min(max(value, limits.min), limits.max))
    return g.constant(value, dtype)


@converts("full")
def full(g: Builder, *, shape: Sequence[int], value: float, dtype: str = "float32") -> Value:
    return expand(g, _number(g, value, dtype_of(dtype)), sizes(g, shape))


@converts("full_int_array")
def full_int_array(g: Builder, *, value: Sequence[int], dtype: str = "int64") -> Value:
    return g.constant(np.array(value, np.int64), dtype_of(dtype))


@converts("full_with_tensor")
def full_with_tensor(g: Builder, value: Value, shape: Ints, *, dtype: str | int = "float32") -> Value:
    return _filled(g, value, sizes(g, shape), dtype_of(dtype))


@converts("full_like")
def full_like(g: Builder, x: Value, value: Value, *, dtype: str | int | None = None) -> Value:
    return _filled(g, value, sizes_of(g, x), dtype_of(dtype, x.dtype))


def _filled(g: Builder, value: Value, shape: list[Size], dtype: np.dtype) -> Value:
    fill = scalar(g, value, dtype) if value.data is None else _number(g, value.data.item(), dtype)
    return expand(g, fill, shape)


@converts("full_batch_size_like")
def full_batch_size_like(
    g: Builder,
    x: Value,
    *,
    shape: Sequence[int],
    value: float = 0.0,
    dtype: str | int = "float32",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Value:
    target = sizes(g, shape)
    target[output_dim_idx] = sizes_of(g, x)[input_dim_idx]
    return expand(g, _number(g, value, dtype_of(dtype)), target)


@converts("assign_value")
def assign_value(
    g: Builder, *, shape: Sequence[int], dtype: str | int, values: Sequence[float] = ()
) -> Value:
    return g.constant(np.reshape(values, shape), dtype_of(dtype))


@converts("arange", "range")
def arange(g: Builder, start: Value, end: Value, step: Value, *, dtype: str | int | None = None) -> Value:
    result_type = dtype_of(dtype, start.dtype)
    working = "float32" if any(x.is_float for x in (start, end, step)) else "int64"
    first, last, stride = (
        scalar(g, x, "float64" if x.dtype == "float64" else working) for x in (start, end, step)
    )
    if stride.data == 0:
        raise ValueError("its step is 0")
    bounds = [
        cast(g, x, np.result_type(first.dtype, last.dtype, stride.dtype)) for x in (first, last, stride)
    ]
    return cast(g, g.op("Range", *bounds, shape=[None]), result_type)


@converts("range_v2")
def closed_range(g: Builder, start: Value, end: Value, step: Value, *, dtype: str = "float32") -> Value:
    first, last, stride = (scalar(g, cast(g, x, dtype_of(dtype)), "float64") for x in (start, end, step))
    count = sizes(g, (last - first) / stride + 1)[0]
    return cast(g, first + cast(g, positions(g, count), "float64") * stride, dtype_of(dtype))


@converts("linspace")
def linspace(g: Builder, start: Value, stop: Value, number: Value, *, dtype: str | int = "float32") -> Value:
    count = sizes(g, number)[0]
    first, last = (scalar(g, cast(g, x, dtype_of(dtype)), "float64") for x in (start, stop))
    intervals = cast(g, g.op("Max", vector(g, [count - 1]), [1]), "float64")
    return cast(
        g, first + cast(g, positions(g, count), "float64") * (last - first) / intervals, dtype_of(dtype)
    )


@converts("eye")
def eye(g: Builder, rows: Ints, columns: Ints | None = None, *, dtype: str | int = "float32") -> Value:
    height, width = sizes(g, rows)[0], (sizes(g, columns) or [-1])[0]
    across = positions(g, height if width == -1 else width)
    return cast(g, g.op("Equal", unsqueeze(g, positions(g, height), [1]), across), dtype_of(dtype))


@converts("one_hot")
def one_hot(g: Builder, x: Value, classes: Ints) -> Value:
    labels = unsqueeze(g, cast(g, x, "int64"), [x.rank])
    return cast(g, g.op("Equal", labels, positions(g, sizes(g, classes)[0])), "float32")


@converts("multinomial")
def multinomial(g: Builder, x: Value, samples: Ints, *, replacement: bool = False) -> Value:
    """One sample, or several with replacement. It is random, so cut the graph before it to build for HTP."""
    count = ints(samples, "number of samples")[0]
    if count > 1 and not replacement:
        raise Unsupported("drawing several samples without replacement is not supported")
    rows = g.op("Log", unsqueeze(g, x, range(2 - x.rank)))
    drawn = g.op("Multinomial", rows, sample_size=count, dtype=element_type("int64"))
    return drawn if x.rank == 2 else g.op("Squeeze", drawn, [0])
