"""Reading and writing elements by index."""

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.ops.arithmetic import where
from htpforge.paddle.registry import Unsupported, converts
from htpforge.paddle.tensors import (
    Ints,
    axis_of,
    bounded,
    cast,
    choose,
    expand,
    fixed,
    ints,
    positions,
    reshape,
    sizes_of,
    unsqueeze,
)


@converts("gather")
def gather(g: Builder, x: Value, index: Value, axis: Ints | None = None) -> Value:
    index = reshape(g, index, [-1]) if index.rank > 1 else index
    return index_select(g, x, index, axis=(ints(axis, "axis") or [0])[0])


@converts("index_select")
def index_select(g: Builder, x: Value, index: Value, *, axis: int = 0) -> Value:
    return g.op("Gather", x, index, axis=axis_of(axis, x.rank))


@converts("gather_nd")
def gather_nd(g: Builder, x: Value, index: Value) -> Value:
    fixed(index.shape[-1], "the last axis of its index")
    return g.op("GatherND", x, cast(g, index, "int64"))


@converts("take_along_axis", "index_sample")
def take_along_axis(g: Builder, x: Value, index: Value, *, axis: int = 1) -> Value:
    return g.op("GatherElements", x, index, axis=axis_of(axis, x.rank))


@converts("embedding")
def embedding(g: Builder, ids: Value, table: Value, *, padding_idx: int = -1) -> Value:
    if padding_idx != -1 and table.data is not None:
        rows = table.data.copy()
        rows[padding_idx] = 0
        table = g.constant(rows)
    elif padding_idx != -1:
        is_padding = g.op("Equal", positions(g, sizes_of(g, table)[0]), padding_idx)
        table = g.op("Where", unsqueeze(g, is_padding, [1]), 0, table)
    return g.op("Gather", table, ids, axis=0)


@converts("repeat_interleave")
def repeat_interleave(g: Builder, x: Value, *, repeats: int, axis: int = 0) -> Value:
    axis = axis_of(axis, x.rank)
    return g.op("Gather", x, positions(g, sizes_of(g, x)[axis] * repeats) // repeats, axis=axis)


@converts("repeat_interleave_with_tensor_index")
def repeat_each(g: Builder, x: Value, repeats: Value, *, axis: int = 0) -> Value:
    """The repeats must be constant; otherwise the size of the output depends on the data."""
    if repeats.data is None:
        raise Unsupported("the size of its output depends on the data, so it cannot run on HTP")
    counts = ints(repeats, "repeats")
    if len(counts) == 1:
        return repeat_interleave(g, x, repeats=counts[0], axis=axis)
    bounded(sum(counts))
    return index_select(g, x, g.constant(np.repeat(np.arange(len(counts)), counts)), axis=axis)


@converts("put_along_axis")
def put_along_axis(
    g: Builder,
    x: Value,
    index: Value,
    values: Value,
    *,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
) -> Value:
    def put(target: Value, updates: Value, reduction: str | None = None) -> Value:
        return g.op("ScatterElements", target, index, updates, axis=axis, reduction=reduction)

    shape = sizes_of(g, index)
    values = _crop(g, cast(g, values, x.dtype), index)
    sums = {"add": "add", "mean": "add"}
    others = {"assign": None, "mul": "mul", "multiply": "mul", "amax": "max", "amin": "min"}
    reduction = choose(sums | others, reduce, "reduction")
    if reduction in ("max", "min") and g.opset < 18:
        raise Unsupported(f"the reduction {reduce} needs opset 18")
    if reduction and not include_self:  # Start the written places from a value that changes nothing.
        neutral = {"add": 0, "mul": 1}.get(reduction)
        x = put(x, values if neutral is None else expand(g, g.constant(neutral, x.dtype), shape))
    result = put(x, values, reduction)
    if reduce != "mean":
        return result
    start = expand(g, g.constant(include_self, x.dtype), sizes_of(g, x))
    return result / g.op("Max", put(start, expand(g, g.constant(1, x.dtype), shape), "add"), 1)


def _crop(g: Builder, values: Value, index: Value) -> Value:
    """Paddle takes values that are larger than the index; ONNX wants one shape."""
    values = expand(g, values, sizes_of(g, index)) if set(values.shape) <= {1} else values
    if values.shape == index.shape:
        return values
    return g.op("Slice", values, [0] * index.rank, g.op("Shape", index), range(index.rank), shape=index.shape)


@converts("index_put")
def index_put(g: Builder, x: Value, indices: list[Value], value: Value, *, accumulate: bool = False) -> Value:
    """With a boolean mask, the value must be the same for every place that the mask selects."""
    value = cast(g, value, x.dtype)
    if any(index.dtype == bool for index in indices):
        mask = indices[0]
        if len(indices) > 1 or set(value.shape[: max(value.rank - x.rank + mask.rank, 0)]) - {1}:
            raise Unsupported("the number of places that it writes depends on the data")
        return where(g, unsqueeze(g, mask, range(mask.rank, x.rank)), x + value if accumulate else value, x)
    indices = [cast(g, index, "int64") for index in indices]
    common = sizes_of(g, g.op("Max", *indices) if len(indices) > 1 else indices[0])
    columns = [unsqueeze(g, expand(g, index, common), [len(common)]) for index in indices]
    updates = expand(g, value, common + sizes_of(g, x)[len(indices) :])
    places = g.op("Concat", *columns, axis=len(common))
    return g.op("ScatterND", x, places, updates, reduction="add" if accumulate else None)


@converts("scatter")
def scatter(g: Builder, x: Value, index: Value, updates: Value, *, overwrite: bool = True) -> Value:
    rows = reshape(g, cast(g, index, "int64"), [-1, 1])
    updates = unsqueeze(g, updates, range(x.rank - updates.rank))
    if overwrite:
        return g.op("ScatterND", x, rows, updates)
    cleared = g.op("ScatterND", x, rows, expand(g, g.constant(0, x.dtype), sizes_of(g, updates)))
    return scatter_nd_add(g, cleared, rows, updates)


@converts("scatter_nd_add")
def scatter_nd_add(g: Builder, x: Value, index: Value, updates: Value) -> Value:
    return g.op("ScatterND", x, cast(g, index, "int64"), updates, reduction="add")
