"""Ops that repeat, pad, rotate or shuffle elements."""

from collections.abc import Sequence

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import (
    END,
    Ints,
    Size,
    axis_of,
    channel_first,
    choose,
    is_channel_last,
    reshape,
    restore_layout,
    scalar,
    sizes,
    sizes_of,
    take,
    transpose,
    unsqueeze,
    vector,
)

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@converts("tile")
def tile(g: Builder, x: Value, repeat_times: Ints) -> Value:
    repeats = sizes(g, repeat_times)
    x = unsqueeze(g, x, range(len(repeats) - x.rank))
    repeats = [1] * (x.rank - len(repeats)) + repeats
    if all(repeat == 1 for repeat in repeats):
        return x
    shape = [
        dim if repeat == 1 else dim * repeat if isinstance(dim, int) and isinstance(repeat, int) else None
        for dim, repeat in zip(x.shape, repeats, strict=True)
    ]
    return g.op("Tile", x, vector(g, repeats), shape=shape)


def _pad(g: Builder, x: Value, amounts: dict[int, Sequence[Size]], mode: str, fill: Value | float) -> Value:
    """`amounts` has (before, after) for some axes."""
    amounts = {axis: pair for axis, pair in amounts.items() if tuple(pair) != (0, 0)}
    if mode == "wrap":  # As slices, which every opset and HTP have.
        for axis, (before, after) in amounts.items():
            x = _wrap(g, x, axis, before, after)
        return x
    if not amounts:
        return x
    pads = [amounts.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(x.rank)]
    shape = [None if axis in amounts else dim for axis, dim in enumerate(x.shape)]
    return g.op("Pad", x, vector(g, pads), fill if mode == "constant" else None, mode=mode, shape=shape)


def _wrap(g: Builder, x: Value, axis: int, before: Size, after: Size) -> Value:
    size = sizes_of(g, x)[axis]
    if all(isinstance(n, int) and isinstance(size, int) and 0 <= n <= size for n in (before, after)):
        head = [take(g, x, axis, size - before)] if before else []
        tail = [take(g, x, axis, 0, after)] if after else []
        return g.op("Concat", *head, x, *tail, axis=axis)
    first, last = (scalar(g, vector(g, [n]), "int64") for n in (0 - before, size + after))
    return g.op("Gather", x, g.op("Range", first, last, 1, shape=[None]) % size, axis=axis)


@converts("pad")
def pad(
    g: Builder, x: Value, value: Value | None = None, *, paddings: list[int], pad_value: float = 0
) -> Value:
    if len(paddings) != 2 * x.rank:
        raise ValueError(f"its paddings cannot be {paddings}")
    amounts: dict[int, Sequence[Size]] = {axis: paddings[2 * axis : 2 * axis + 2] for axis in range(x.rank)}
    return _pad(g, x, amounts, "constant", scalar(g, value, x.dtype) if value else pad_value)


@converts("pad3d")
def pad3d(
    g: Builder,
    x: Value,
    paddings: Ints,
    *,
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCDHW",
) -> Value:
    left, right, top, bottom, front, back = sizes(g, paddings)
    depth = 1 if is_channel_last(data_format) else 2
    pairs = [(front, back), (top, bottom), (left, right)]
    # Paddle pads images and sequences by giving them more axes. Pad what they were before that.
    source, added = g.before_unsqueeze(x)
    if any(axis < depth or axis >= depth + 3 or pairs[axis - depth] != (0, 0) for axis in added):
        source, added = x, []
    kept = [axis for axis in range(5) if axis not in added]
    amounts: dict[int, Sequence[Size]] = {
        kept.index(axis): pair for axis, pair in enumerate(pairs, depth) if axis in kept
    }
    return unsqueeze(g, _pad(g, source, amounts, choose(_PAD_MODES, mode, "mode"), pad_value), added)


@converts("pad2d")
def pad2d(
    g: Builder,
    x: Value,
    paddings: Ints,
    *,
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
) -> Value:
    top, bottom, left, right = sizes(g, paddings)
    height = 1 if is_channel_last(data_format) else 2
    modes = {name: name for name in ("constant", "reflect", "edge")}
    return _pad(
        g, x, {height: (top, bottom), height + 1: (left, right)}, choose(modes, mode, "mode"), pad_value
    )


@converts("roll")
def roll(g: Builder, x: Value, shifts: Ints, *, axis: Sequence[int] = ()) -> Value:
    if not axis:
        return reshape(g, roll(g, reshape(g, x, [-1]), shifts, axis=[0]), sizes_of(g, x))
    shape = sizes_of(g, x)
    for along, shift in zip(axis, sizes(g, shifts), strict=True):
        along = axis_of(along, x.rank)
        if shift == 0 or shape[along] == 0 or (cut := (0 - shift) % shape[along]) == 0:
            continue
        x = g.op("Concat", take(g, x, along, cut), take(g, x, along, 0, cut), axis=along, shape=x.shape)
    return x


@converts("flip")
def flip(g: Builder, x: Value, *, axis: Sequence[int]) -> Value:
    axes = sorted({axis_of(along, x.rank) for along in axis})
    count = len(axes)
    if not count or not x.rank:
        return x
    return g.op("Slice", x, [-1] * count, [-END] * count, axes, [-1] * count, shape=x.shape)


@converts("tril")
def tril(g: Builder, x: Value, *, diagonal: int = 0, lower: bool = True) -> Value:
    return g.op("Trilu", x, g.constant(diagonal, "int64"), upper=int(not lower))


@converts("triu")
def triu(g: Builder, x: Value, *, diagonal: int = 0) -> Value:
    return tril(g, x, diagonal=diagonal, lower=False)


@converts("pixel_shuffle")
def pixel_shuffle(g: Builder, x: Value, *, upscale_factor: int = 1, data_format: str = "NCHW") -> Value:
    result = g.op("DepthToSpace", channel_first(g, x, data_format), blocksize=upscale_factor, mode="CRD")
    return restore_layout(g, result, data_format)


@converts("pixel_unshuffle")
def pixel_unshuffle(g: Builder, x: Value, *, downscale_factor: int = 1, data_format: str = "NCHW") -> Value:
    # ONNX puts the block's positions outermost in the channels, and Paddle innermost.
    blocks = g.op("SpaceToDepth", channel_first(g, x, data_format), blocksize=downscale_factor)
    return restore_layout(g, channel_shuffle(g, blocks, groups=downscale_factor**2), data_format)


@converts("channel_shuffle")
def channel_shuffle(g: Builder, x: Value, *, groups: int, data_format: str = "NCHW") -> Value:
    x = channel_first(g, x, data_format)
    batch, channels, height, width = sizes_of(g, x)
    grouped = transpose(g, reshape(g, x, [batch, groups, channels // groups, height, width]), [0, 2, 1, 3, 4])
    return restore_layout(g, reshape(g, grouped, [batch, channels, height, width]), data_format)


@converts("shuffle_channel")
def shuffle_channel(g: Builder, x: Value, *, group: int = 1) -> Value:
    return channel_shuffle(g, x, groups=group)
