"""Interpolation and sampling."""

from collections.abc import Callable, Sequence

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import Unsupported, converts
from htpforge.paddle.tensors import (
    MAX_TABLE,
    Ints,
    Size,
    as_dim,
    bounded,
    cast,
    channel_first,
    choose,
    fixed,
    numbers,
    reshape,
    restore_layout,
    sizes,
    sizes_of,
    transpose,
    vector,
)


def _interpolation(mode: str) -> Callable[..., Value]:
    def interpolate(
        g: Builder,
        x: Value,
        out_size: Value | None = None,
        size_list: list[Value] | None = None,
        scale_tensor: Value | None = None,
        *,
        out_d: int = 0,
        out_h: int = 0,
        out_w: int = 0,
        scale: Sequence[float] | float = (),
        align_corners: bool = True,
        align_mode: int = 1,
        data_format: str = "NCHW",
    ) -> Value:
        x = channel_first(g, x, data_format)
        rank = x.rank - 2
        target = sizes(g, size_list or out_size)
        factors = [] if target else numbers(scale_tensor, "scale") or np.ravel(scale).tolist()
        factors = [] if min(factors, default=0) <= 0 else factors * rank if len(factors) == 1 else factors
        # Aligned corners map coordinates by the two sizes, and not by the scale.
        if factors and align_corners and any(factor % 1 for factor in factors):
            extent = sizes_of(g, x)[2:]
            target = [_scaled(g, size, factor) for size, factor in zip(extent, factors, strict=True)]
            factors = []
        elif not factors:
            target = target or sizes(g, [out_d, out_h, out_w][-rank:])
        if len(factors or target) != rank or any(isinstance(size, int) and size < 1 for size in target):
            raise ValueError(f"it cannot resize to {factors or target}")
        result = _resize(g, x, mode, target, factors, align_corners, align_mode)
        return restore_layout(g, result, data_format)

    return interpolate


def _scaled(g: Builder, size: Size, factor: float) -> Size:
    if isinstance(size, int):
        return _fixed_length(size, factor)
    return sizes(g, cast(g, size, "float32") * factor)[0]


def _fixed_length(size: int, factor: float) -> int:
    """Paddle multiplies in the scale's own precision, which has been double since 3.3."""
    single = np.float32(factor)
    return int(np.float32(size) * single if float(single) == factor else size * factor)


def _safe_factor(size: int, factor: float, length: int) -> float:
    """A float32 next to `factor` that gives `length` whether a runtime multiplies in single or double."""
    single = np.float32(factor)
    for _ in range(4):
        lengths = int(np.float32(size) * single), int(size * float(single))
        if lengths != (length, length):
            single = np.nextafter(single, np.float32(np.inf if min(lengths) < length else 0))
    return float(single)


def _nearest_if_uneven(g: Builder, x: Value, lengths: list[int], factors: list[float]) -> Value | None:
    """Paddle's own choice of pixels, where its rounding makes it pick others than a Resize would."""
    picks, uneven = [], False
    for i, (size, length) in enumerate(zip(map(int, x.shape[2:]), lengths, strict=True)):
        at = np.arange(bounded(length), dtype=np.float32)
        ratio = np.float32(1 / factors[i]) if factors else np.float32(size) / np.float32(length)
        scale = np.float32(_safe_factor(size, factors[i], length) if factors else length / size)
        picks.append(np.minimum(at * ratio, size - 1).astype(np.int64))
        uneven |= not np.array_equal(picks[-1], (at / scale).astype(np.int64))
    if not uneven:
        return None
    for axis, indices in enumerate(picks, 2):
        x = g.op("Gather", x, g.constant(indices), axis=axis)
    return x


def _resize(
    g: Builder,
    x: Value,
    mode: str,
    target: list[Size],
    factors: list[float],
    align_corners: bool,
    align_mode: int,
) -> Value:
    extent = [dim for dim in x.shape[2:] if isinstance(dim, int)]
    lengths = [size for size in target if isinstance(size, int)]
    if len(extent) == x.rank - 2 and len(lengths) == len(target):
        lengths = lengths or list(map(_fixed_length, extent, factors))
        if lengths == extent:
            return x
        if mode == "nearest" and not align_corners and (picked := _nearest_if_uneven(g, x, lengths, factors)):
            return picked
        factors = list(map(_safe_factor, extent, factors, lengths))

    if align_corners:
        coordinates = "align_corners"
    elif mode == "nearest" or (mode == "linear" and align_mode == 1):
        coordinates = "asymmetric"
    elif mode == "cubic" and 1 in lengths:
        raise Unsupported("bicubic interpolation to a size of 1 is not supported")
    else:  # The two differ only for a length of 1, where Paddle takes the first pixel.
        above_one = min(factors) >= 2 if factors and not lengths else len(lengths) == x.rank - 2
        coordinates = "half_pixel" if above_one and 1 not in lengths else "pytorch_half_pixel"
    rounding = "round_prefer_ceil" if align_corners else "floor"
    return g.op(
        "Resize",
        x,
        None,
        g.constant([1, 1, *factors], "float32") if factors else None,
        None if factors else vector(g, [*sizes_of(g, x)[:2], *target]),
        shape=[*x.shape[:2], *([None] * len(factors) or map(as_dim, target))],
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=rounding if mode == "nearest" else None,
    )


converts("nearest_interp")(_interpolation("nearest"))
converts("linear_interp", "bilinear_interp", "trilinear_interp")(_interpolation("linear"))
converts("bicubic_interp")(_interpolation("cubic"))


@converts("grid_sample")
def grid_sample(
    g: Builder,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Value:
    modes = {"bilinear": "linear" if g.opset >= 20 else "bilinear", "nearest": "nearest"}
    paddings = {name: name for name in ("zeros", "border", "reflection")}
    return g.op(
        "GridSample",
        x,
        grid,
        mode=choose(modes, mode, "mode"),
        padding_mode=choose(paddings, padding_mode, "padding mode"),
        align_corners=int(align_corners),
    )


@converts("affine_grid")
def affine_grid(g: Builder, theta: Value, shape: Ints, *, align_corners: bool = True) -> Value:
    """The grid's size must be fixed."""
    extent = [bounded(fixed(size, "the size of its grid")) for size in sizes(g, shape)[2:]]
    if len(extent) != 2:
        raise Unsupported("only 2-D grids are supported")
    bounded(extent[0] * extent[1], MAX_TABLE)
    ys, xs = (np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in extent)
    points = np.stack(np.broadcast_arrays(xs, ys[:, None], 1), -1).reshape(-1, 3)
    grid = g.op("MatMul", g.constant(points, theta.dtype), transpose(g, theta, [0, 2, 1]))
    return reshape(g, grid, [0, *extent, 2])
