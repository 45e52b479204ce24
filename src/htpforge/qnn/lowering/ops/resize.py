"""Resampling.

HTP's resize ops know only the two sizes, and only some of ONNX's rules for coordinates and rounding. So a
Resize is first measured: ONNX Runtime gives the weight of each input pixel in each output pixel. An HTP op is
used only where it has the same weights, and otherwise they are applied as they are.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import FP16, Unsupported
from htpforge.qnn.lowering.layouts import TILE_CHANNELS, Layout, channel_last, in_order
from htpforge.qnn.lowering.ops.elementwise import binary
from htpforge.qnn.lowering.ops.shapes import take
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Constant, Value, known

GRID_MODES = {"linear": 0, "bilinear": 0, "nearest": 1}
GRID_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}
RULES = {"asymmetric": (False, False), "half_pixel": (False, True), "align_corners": (True, False)}
"""HTP's rules for coordinates, each with its align_corners and half_pixel_centers."""


@lowers("Resize", to="ResizeNearestNeighbor ResizeBilinear Gather ElementWiseBinary")
def resize(
    g: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """Every mode, rounding and coordinate rule but `tf_crop_and_resize`, with ONNX Runtime's sampling points.
    Where HTP's resize ops would sample elsewhere, it is gathers and weighted sums."""
    if coordinate_transformation_mode == "tf_crop_and_resize" or keep_aspect_ratio_policy != "stretch":
        raise Unsupported("tf_crop_and_resize and keep_aspect_ratio_policy are not supported")
    factors: dict[int, float] = {}
    if scales is not None and scales.shape != (0,):
        named = [axis % len(x.shape) for axis in axes or range(len(x.shape))]
        factors = dict(zip(named, known(scales, "scales").tolist(), strict=True))
    rule = {key: value for key, value in g.step.attributes.items() if key != "axes"}
    changed = [
        axis for axis, size in enumerate(x.shape) if size != g.shape[axis] or factors.get(axis, 1) != 1
    ]
    weights = {axis: _weights(x.shape[axis], g.shape[axis], factors.get(axis), rule) for axis in changed}
    if weights and x.is_real and (native := _native(g, x, weights)):
        return native
    for axis, matrix in weights.items():
        x = _resample(g, x, axis, matrix)
    return x


def _weights(size: int, count: int, factor: float | None, rule: dict[str, Any]) -> np.ndarray:
    """[output pixel, input pixel] along one axis, found by resizing the identity matrix."""
    from htpforge.runtime import cpu_session  # Loading ONNX Runtime is left to the models that need it.

    target = np.array([1, size, 1, count]) if factor is None else np.array([1, 1, 1, factor], np.float32)
    node = helper.make_node("Resize", ["x", "", *[""] * (factor is None), "target"], ["y"], **rule)
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([node], "probe", [x], [y], [numpy_helper.from_array(target, "target")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    identity = np.eye(size, dtype=np.float32).reshape(1, size, 1, size)
    return cpu_session(model).run(None, {"x": identity})[0][0, :, 0].T


def _native(g: Builder, x: Value, weights: dict[int, np.ndarray]) -> Value | None:
    layout = _image_layout(len(x.shape), set(weights))
    if layout is None:
        return None
    for type, sampled in (("ResizeNearestNeighbor", _nearest), ("ResizeBilinear", _linear)):
        if sampled is _nearest and g.draft.makers.get(id(g.activation(x).tensor)) == "Pad":
            continue  # The compiler can crash on that.
        if sampled is _linear and _widens_a_column(g, x, layout) and g.activation(x).format == FP16:
            continue  # HTP mixes up its rows.
        for rule, (corners, centers) in RULES.items():
            if all(
                _is_like(matrix, sampled(len(matrix), matrix.shape[1], rule)) for matrix in weights.values()
            ):
                x = g.activation(x)
                if sampled is _linear and _crashes_at_8_bits(g, x, layout) and x.format.is_quantized:
                    x = g.activation(x, x.format.with_bits(16))
                return g.op(type, [x], layout, x.format, align_corners=corners, half_pixel_centers=centers)
    return None


def _widens_a_column(g: Builder, x: Value, layout: Layout) -> bool:
    return all(x.shape[axis] == 1 < g.shape[axis] for axis in layout[2])


def _crashes_at_8_bits(g: Builder, x: Value, layout: Layout) -> bool:
    """HTP's kernel for four times the size does so on a few channels."""
    is_fourfold = any(g.shape[axis] == 4 * x.shape[axis] for axis in layout[2])
    return is_fourfold and all(x.shape[axis] <= TILE_CHANNELS // 2 for axis in layout[3])


def _image_layout(rank: int, resized: set[int]) -> Layout | None:
    if rank in (3, 4) and resized <= {2, 3}:
        return channel_last(rank)
    return in_order(range(4)) if rank == 4 and resized <= {1, 2} else None


def _is_like(matrix: np.ndarray, other: np.ndarray | None) -> bool:
    return other is not None and np.allclose(matrix, other, rtol=0, atol=1e-3)


def _nearest(count: int, size: int, rule: str) -> np.ndarray | None:
    """Only whole factors: for others, HTP's arithmetic settles near-ties in its own way."""
    if rule != "asymmetric" or count % size:
        return None
    return np.eye(size, dtype=np.float32)[np.arange(count) * size // count]


def _linear(count: int, size: int, rule: str) -> np.ndarray:
    pixels = np.arange(count)
    if rule == "align_corners":
        points = pixels * (size - 1) / max(count - 1, 1)
    else:
        points = (pixels + 0.5) * size / count - 0.5 if rule == "half_pixel" else pixels * size / count
    return np.maximum(1 - np.abs(np.clip(points, 0, size - 1)[:, None] - np.arange(size)), 0)


def _resample(g: Builder, x: Value, axis: int, matrix: np.ndarray) -> Value:
    """The sum of one weighted gather for each tap of the filter, in 16 bits if it is quantized."""
    taps = np.argsort(-np.abs(matrix), axis=1, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
    if taps.shape[1] == 1:
        return take(g, x, taps[:, 0], axis)
    if not x.is_real:
        raise Unsupported("HTP does not interpolate integers")
    x = g.activation(x)
    peak = max(map(abs, x.format.bounds)) * np.abs(matrix).sum(axis=1).max()
    format = x.format.with_bits(16).spanning(-peak, peak)
    total = None
    for pixels in taps.T:
        shares = matrix[np.arange(len(matrix)), pixels].reshape(-1, *[1] * (len(x.shape) - axis - 1))
        term = binary(g, "Mul", take(g, x, pixels, axis), Constant(f"{g.step.name}_weights", shares), format)
        total = term if total is None else binary(g, "Add", total, term, format)
    assert total is not None
    return total


@lowers("GridSample", to="GridSample")
def grid_sample(
    g: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    """2-D, linear or nearest. A point halfway between two pixels may take either as the nearest."""
    if len(x.shape) != 4 or mode not in GRID_MODES:
        raise Unsupported("HTP samples 2-D images only, in linear or nearest mode")
    format = g.result_format(x, grid)
    if format.is_fixed_16 and align_corners and min(x.shape[2:]) == 1:
        raise Unsupported("at 16 bits, HTP cannot align the corners of an image that is one pixel wide")
    params = {
        "align_corners": bool(align_corners),
        "mode": GRID_MODES[mode],
        "padding_mode": GRID_PADDINGS[padding_mode],
    }
    return g.op("GridSample", [x, g.dense(grid, format)], channel_last(4), format, g.shape, **params)
