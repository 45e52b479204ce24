"""Interpolation and sampling."""

from collections.abc import Callable, Sequence

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import Unsupported, converts
from htpforge.paddle.tensors import (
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


def _interpolation(mode: str, first_version: bool = False) -> Callable[..., Value]:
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
        # The first version of these ops maps coordinates by the two sizes, and not by the scale.
        if factors and (first_version or align_corners) and any(factor % 1 for factor in factors):
            extent = sizes_of(g, x)[2:]
            target = [_scaled(g, size, factor) for size, factor in zip(extent, factors, strict=True)]
            factors = []
        elif not factors:
            target = target or [out_d, out_h, out_w][-rank:]
        if len(factors or target) != rank or any(isinstance(size, int) and size < 1 for size in target):
            raise ValueError(f"it cannot resize to {factors or target}")
        result = _resize(g, x, mode, target, factors, align_corners, align_mode)
        return restore_layout(g, result, data_format)

    return interpolate


def _scaled(g: Builder, size: Size, factor: float) -> Size:
    return sizes(g, cast(g, vector(g, [size]), "float32") * factor)[0]


def _resize(
    g: Builder,
    x: Value,
    mode: str,
    target: list[Size],
    factors: list[float],
    align_corners: bool,
    align_mode: int,
) -> Value:
    if align_corners:
        coordinates = "align_corners"
    elif mode == "nearest" or (mode == "linear" and align_mode == 1):
        coordinates = "asymmetric"
    else:
        coordinates = "half_pixel"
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
converts("legacy_nearest_interp")(_interpolation("nearest", first_version=True))
converts("legacy_bilinear_interp")(_interpolation("linear", first_version=True))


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
    bounded(extent[0] * extent[1] // 256)
    ys, xs = (np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in extent)
    points = np.stack(np.broadcast_arrays(xs, ys[:, None], 1), -1).reshape(-1, 3)
    grid = g.op("MatMul", g.constant(points, theta.dtype), transpose(g, theta, [0, 2, 1]))
    return reshape(g, grid, [0, *extent, 2])
