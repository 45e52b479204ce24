"""Ops that change a shape, or join and part tensors."""

from collections.abc import Sequence

from htpforge.paddle import tensors
from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import (
    Ints,
    Size,
    as_dim,
    axis_of,
    cast,
    fixed,
    ints,
    product,
    scalar,
    sizes,
    sizes_of,
    vector,
)


@converts("shape")
def shape32(g: Builder, x: Value) -> Value:
    return cast(g, g.op("Shape", x), "int32")


@converts("shape64")
def shape64(g: Builder, x: Value) -> Value:
    return g.op("Shape", x)


@converts("numel")
def numel(g: Builder, x: Value) -> Value:
    return scalar(g, vector(g, [product(sizes_of(g, x))]), "int64")


@converts("reshape")
def reshape(g: Builder, x: Value, shape: Ints) -> Value:
    return tensors.reshape(g, x, sizes(g, shape))


@converts("flatten")
def flatten(g: Builder, x: Value, *, start_axis: int = 1, stop_axis: int = 1) -> Value:
    if x.rank == 0:
        return tensors.unsqueeze(g, x, [0])
    start, stop = axis_of(start_axis, x.rank), axis_of(stop_axis, x.rank) + 1
    shape = sizes_of(g, x)
    return tensors.reshape(g, x, [*shape[:start], product(shape[start:stop]), *shape[stop:]])


@converts("flatten2")
def flatten_to_matrix(g: Builder, x: Value, *, axis: int = 1) -> Value:
    return g.op("Flatten", x, axis=axis)


@converts("squeeze")
def squeeze(g: Builder, x: Value, axes: Ints | None = None) -> Value:
    """A named axis that is dynamic is taken to be 1. With no axes named, it needs fixed shapes."""
    if x.rank == 0:
        return x
    named = {axis_of(axis, x.rank) for axis in ints(axes, "axes")}
    named = named or {i for i, dim in enumerate(x.shape) if fixed(dim, "with no axes, its input's shape")}
    return tensors.squeeze(g, x, [i for i in sorted(named) if x.shape[i] == 1 or isinstance(x.shape[i], str)])


@converts("unsqueeze")
def unsqueeze(g: Builder, x: Value, axes: Ints) -> Value:
    is_new = [False] * x.rank
    for axis in ints(axes, "axes"):  # Paddle inserts them one after another.
        is_new.insert(axis_of(axis, len(is_new) + 1), True)
    return tensors.unsqueeze(g, x, [i for i, new in enumerate(is_new) if new])


@converts("transpose")
def transpose(g: Builder, x: Value, *, perm: Sequence[int]) -> Value:
    return tensors.transpose(g, x, [axis_of(axis, x.rank) for axis in perm])


@converts("expand")
def expand(g: Builder, x: Value, shape: Ints) -> Value:
    # Paddle's -1 keeps a size, as ONNX's 1 does.
    target = [
        g.op("Abs", size) if isinstance(size, Value) and as_dim(size) is None else 1 if size == -1 else size
        for size in sizes(g, shape)
    ]
    return tensors.expand(g, x, target)


@converts("expand_as")
def expand_as(g: Builder, x: Value, y: Value | None = None, *, target_shape: Sequence[int] = ()) -> Value:
    return expand(g, x, sizes_of(g, y) if y else target_shape)


@converts("broadcast_tensors")
def broadcast_tensors(g: Builder, parts: list[Value]) -> list[Value]:
    common = parts[0]
    for part in parts[1:]:
        common = tensors.expand(g, common, sizes_of(g, part))
    return [tensors.expand(g, part, sizes_of(g, common)) for part in parts]


@converts("meshgrid")
def meshgrid(g: Builder, vectors: list[Value]) -> list[Value]:
    shape = [product(sizes_of(g, x)) for x in vectors]
    return [
        tensors.expand(g, tensors.reshape(g, x, [-1 if j == i else 1 for j in range(len(shape))]), shape)
        for i, x in enumerate(vectors)
    ]


@converts("concat")
def concat(g: Builder, parts: list[Value], axis: Ints | None = None) -> Value:
    if {part.dtype.name for part in parts} == {"int32", "int64"}:  # Sizes, from `shape` and from `shape64`.
        parts = [cast(g, part, "int64") for part in parts]
    parts = [part if part.rank else tensors.unsqueeze(g, part, [0]) for part in parts]
    parts = [part for part in parts if 0 not in part.shape] or parts
    along = axis_of((ints(axis, "axis") or [0])[0], parts[0].rank)
    return g.op("Concat", *parts, axis=along) if len(parts) > 1 else parts[0]


@converts("stack")
def stack(g: Builder, parts: list[Value], *, axis: int = 0) -> Value:
    if {part.shape for part in parts} == {(), (1,)}:  # Sizes, in a model translated from Paddle 2.4.
        parts = [scalar(g, part, parts[0].dtype) for part in parts]
    axis = axis_of(axis, parts[0].rank + 1)
    return concat(g, [tensors.unsqueeze(g, cast(g, part, parts[0].dtype), [axis]) for part in parts], [axis])


@converts("split")
def split(g: Builder, x: Value, sections: Ints | None, axis: Ints) -> list[Value]:
    along = axis_of(ints(axis, "axis")[0], x.rank)
    total = sizes_of(g, x)[along]
    lengths: list[Size] = sizes(g, sections) or [total // g.result_count] * g.result_count
    if -1 in lengths:
        lengths[lengths.index(-1)] = total - sum(length for length in lengths if length != -1)
    if len(lengths) != g.result_count:
        raise ValueError(f"it has {len(lengths)} sections and {g.result_count} results")
    if len(lengths) == 1:
        return [x]
    shape = [None if i == along else dim for i, dim in enumerate(x.shape)]
    parts = g.ops("Split", len(lengths), x, vector(g, lengths), axis=along, shape=shape)
    for part, length in zip(parts, lengths, strict=True):
        if isinstance(length, int):
            part.shape = (*part.shape[:along], length, *part.shape[along + 1 :])
    return parts


@converts("split_with_num")
def split_evenly(g: Builder, x: Value, axis: Ints) -> list[Value]:
    return split(g, x, None, axis)


@converts("unbind", "unstack")
def unbind(g: Builder, x: Value, *, axis: int = 0) -> list[Value]:
    return [tensors.squeeze(g, part, [axis]) for part in split(g, x, [1] * g.result_count, [axis])]
