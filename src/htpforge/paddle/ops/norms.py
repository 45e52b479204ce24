"""Normalizations."""

import math

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import (
    Size,
    axis_of,
    bounded,
    cast,
    channel_first,
    fixed,
    is_channel_last,
    reduce,
    reshape,
    restore_layout,
    sizes_of,
)


def _or_filled(g: Builder, given: Value | None, fill: float, x: Value, channels: int) -> Value:
    return cast(g, given, x.dtype) if given else g.constant(np.full(bounded(channels), fill), x.dtype)


def _affine(g: Builder, x: Value, scale: Value | None, bias: Value | None, shape: list[Size]) -> Value:
    x = x * reshape(g, cast(g, scale, x.dtype), shape) if scale else x
    return x + reshape(g, cast(g, bias, x.dtype), shape) if bias else x


def _per_channel(x: Value) -> list[Size]:
    return [-1, *[1] * (x.rank - 2)]


def _standardize(g: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    centred = x - reduce(g, "ReduceMean", x, axes)
    return centred / g.op("Sqrt", reduce(g, "ReduceMean", g.op("Pow", centred, 2), axes) + epsilon)


@converts("batch_norm", "sync_batch_norm")
def batch_norm(
    g: Builder,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Value:
    x = channel_first(g, x, data_format)
    if trainable_statistics and not use_global_stats:  # The batch's own statistics, even in inference.
        result = _affine(g, _standardize(g, x, [0, *range(2, x.rank)], epsilon), scale, bias, _per_channel(x))
    else:
        channels = fixed(mean.shape[0], "its number of channels")
        scale, bias = _or_filled(g, scale, 1, x, channels), _or_filled(g, bias, 0, x, channels)
        statistics = cast(g, mean, x.dtype), cast(g, variance, x.dtype)
        result = g.op("BatchNormalization", x, scale, bias, *statistics, epsilon=float(epsilon))
    return restore_layout(g, result, data_format)


@converts("affine_channel")
def affine_channel(g: Builder, x: Value, scale: Value, bias: Value, *, data_layout: str = "NCHW") -> Value:
    return _affine(g, x, scale, bias, [-1] if is_channel_last(data_layout) else _per_channel(x))


@converts("layer_norm")
def layer_norm(
    g: Builder,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Value:
    axis = axis_of(begin_norm_axis, x.rank)
    shape = sizes_of(g, x)[axis:]
    if scale and len(shape) == 1:
        shape = sizes_of(g, scale)[-1:]
    known = [size for size in shape if isinstance(size, int)]
    if g.opset < 17 or len(known) < len(shape):
        return _affine(g, _standardize(g, x, list(range(axis, x.rank)), epsilon), scale, bias, shape)
    scale = reshape(g, _or_filled(g, scale, 1, x, math.prod(known)), shape)
    bias = reshape(g, cast(g, bias, x.dtype), shape) if bias else None
    return g.op("LayerNormalization", x, scale, bias, axis=axis - x.rank, epsilon=float(epsilon))


@converts("instance_norm")
def instance_norm(
    g: Builder, x: Value, scale: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-5
) -> Value:
    channels = fixed(scale.shape[0] if scale else x.shape[1], "its number of channels")
    scale, bias = _or_filled(g, scale, 1, x, channels), _or_filled(g, bias, 0, x, channels)
    return g.op("InstanceNormalization", x, scale, bias, epsilon=float(epsilon))


@converts("group_norm")
def group_norm(
    g: Builder,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> Value:
    x = channel_first(g, x, data_format)
    if g.opset >= 21 and x.rank > 2 and isinstance(channels := x.shape[1], int):
        if groups < 1 or channels % groups:
            raise ValueError(f"{channels} channels do not make {groups} groups")
        scale, bias = _or_filled(g, scale, 1, x, channels), _or_filled(g, bias, 0, x, channels)
        result = g.op(
            "GroupNormalization", x, scale, bias, num_groups=groups, epsilon=float(epsilon), shape=x.shape
        )
    else:
        normalized = instance_norm(g, reshape(g, x, [0, groups, -1]), epsilon=epsilon)
        result = _affine(g, reshape(g, normalized, sizes_of(g, x)), scale, bias, _per_channel(x))
    return restore_layout(g, result, data_format)


@converts("norm")
def l2_normalize(g: Builder, x: Value, *, axis: int = 1, epsilon: float = 1e-10) -> Value:
    return x / g.op("Sqrt", reduce(g, "ReduceSum", x * x, [axis]) + epsilon)
