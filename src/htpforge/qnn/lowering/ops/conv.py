"""Convolutions. Activations are channel-last and weights HWIO."""

from dataclasses import replace
from math import prod

import numpy as np

from htpforge.graph.views import Shape
from htpforge.qnn.graph import Role
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import FP16, Unsupported
from htpforge.qnn.lowering.layouts import TILE_ROWS, channel_last
from htpforge.qnn.lowering.ops.shapes import cut, join, padded
from htpforge.qnn.lowering.ops.windows import Ints, Window, halves, spatial
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Constant, Value, format_of
from htpforge.qnn.lowering.weights import (
    FINEST_PRODUCT,
    finest_with_stride,
    in_8_bits,
    layer_inputs,
    weighted_format,
)

FEW_CHANNELS = 4
LARGEST_SPARSE_DEPTHWISE = 7
"""With a larger kernel, HTP's depthwise convolution can be wrong if it has a stride or dilation."""

LARGEST_WIDE_WINDOW = 8
"""Over a larger one, HTP's sums with 16-bit weights can be wrong, unless it spans only two strides."""


@lowers("Conv", to="Conv2d DepthWiseConv2d Conv3d Pad SpaceToDepth")
def conv(
    g: Builder,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """1-D, 2-D and 3-D, grouped or depthwise. A 1-D convolution runs with a height of 1.
    With 16-bit weights, HTP has no 3-D form, and a window longer than 8 gets 8-bit ones, with a warning."""
    window = Window.over(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    count = len(window.kernel)
    if count == 3 and _is_wide(w):
        raise Unsupported("HTP has no 3-D form with 16-bit weights; give it w8a16 in calibrate's `overrides`")
    w = _narrow_if_large(g, w, window, group, 0)
    if count == 2:
        x, window = _without_empty_windows(g, x, window)
    kernel = g.transpose(w.reshaped([*w.shape[:2], *window.kernel]), [*range(2, count + 2), 1, 0])
    if count == 2 and group == x.shape[1] == w.shape[0]:
        return depthwise(g, x, kernel, b, window)
    is_strided = max(window.strides) > 1 and isinstance(w, Constant) and weighted_format(g, x, w).is_fixed_16
    if count == 3 or _is_wide(w) or is_strided:
        # HTP has no dilation in 3-D, cuts 16-bit weights to 8 for one, and at 16 bits may fail with a stride.
        kernel, window = _undilated(kernel, window)
    kernel, window = _without_nine(g, x, kernel, window)
    is_tall = max(spatial(x.shape)[0], window.kernel[0]) > 1
    is_long = is_strided and count == 2 and window.kernel[1] > LARGEST_WIDE_WINDOW and is_tall
    is_batch = is_long and x.shape[0] > 1
    if is_batch and (x.shape[1] > FEW_CHANNELS or g.place(x, channel_last(4)).role is not Role.INPUT):
        return _image_by_image(g, x, kernel, b, window, group)  # At 16 bits HTP mixes up such a batch.
    return _ordinary(g, x, kernel, b, window, group)


def _without_nine(g: Builder, x: Value, kernel: Value, window: Window) -> tuple[Value, Window]:
    """HTP gets a 9x9 window wrong over three quantized channels, and at 16 bits with a stride of 2."""
    if window.kernel[-2:] != [9, 9] or not isinstance(kernel, Constant):
        return kernel, window
    format = weighted_format(g, x, kernel)
    is_colour = x.shape[1] == 3 and format.is_quantized
    is_halving = window.strides[-2:] == [2, 2] and format.bits == 16
    return _grown(kernel, window, 10) if is_colour or is_halving else (kernel, window)


def _image_by_image(
    g: Builder, x: Value, kernel: Value, b: Value | None, window: Window, group: int
) -> Value:
    images, shape = (cut(g, x, {0: range(n, n + 1)}) for n in range(x.shape[0])), (1, *g.shape[1:])
    results = [convolve(g, "Conv2d", each, kernel, b, shape, group=group, **window.params) for each in images]
    return join(g, results, 0, weighted_format(g, x, kernel))


def _without_empty_windows(g: Builder, x: Value, window: Window) -> tuple[Value, Window]:
    """HTP can get a window wrong that lies wholly in the padding. So that much is padded first."""
    reach = (np.array(window.kernel) - 1) * window.dilations
    excess = np.maximum(np.array(window.pads) - reach[:, None], 0)
    amounts = dict(zip(range(len(x.shape))[:1:-1], map(tuple, excess[::-1].tolist()), strict=False))
    pads = [(before, after) for before, after in (window.pads - excess).tolist()]
    return padded(g, x, amounts, "constant"), replace(window, pads=pads)


def _is_wide(w: Value) -> bool:
    return isinstance(w, Constant) and w.encoding is not None and w.encoding.bits == 16


def _narrow_if_large(g: Builder, w: Value, window: Window, group: int, axis: int | None) -> Value:
    sizes = zip(window.kernel, window.dilations, window.strides, strict=True)
    is_large = any(
        (size - 1) * gap >= max(LARGEST_WIDE_WINDOW, 2 * stride * (group == 1)) for size, gap, stride in sizes
    )
    return in_8_bits(g, w, axis) if is_large and _is_wide(w) else w


def _ordinary(g: Builder, x: Value, kernel: Value, b: Value | None, window: Window, group: int) -> Value:
    last = len(x.shape) - 1
    if spatial(x.shape)[0] < TILE_ROWS and window.kernel == [1, 1] and not window.is_padded:
        # HTP folds a few rows into eight if it can, and would then apply the stride to those.
        steps = zip(range(last, 1, -1), window.strides[::-1], strict=False)
        x = cut(g, x, {axis: range(0, x.shape[axis], step) for axis, step in steps})
        window = replace(window, strides=[1, 1])
    if len(window.kernel) == 2 and spatial(x.shape)[0] + sum(window.pads[0]) == 1:
        window = replace(window, strides=[1, window.strides[1]])  # The folded rows would get that stride too.
    width = x.shape[-1]
    reach = (window.kernel[-1] - 1) * window.dilations[-1]
    is_folded = len(window.kernel) == 2 and spatial(x.shape)[0] == 1 and width % 8 == 0
    overhangs = is_folded and 8 * max(*window.pads[-1], reach // 2) > width
    covers_all = window.kernel == spatial(x.shape) and spatial(g.shape) == [1, 1] and window.is_padded
    is_lone = prod(x.shape) == 1 and len(window.kernel) == 2 and window.is_padded
    if not (is_lone or covers_all or (overhangs and weighted_format(g, x, kernel) == FP16)):
        return convolve(g, f"Conv{len(window.kernel)}d", x, kernel, b, group=group, **window.params)
    # HTP folds one row into eight if it can, and goes wrong if the window overhangs those. It also drops the
    # padding of one window that is as large as the image, and fails on a lone value. So the rows get longer.
    more = 2 if width + 1 == window.kernel[-1] else 1
    shape = (*g.shape[:-1], (width + more - 1 + sum(window.pads[-1]) - reach) // window.strides[-1] + 1)
    x = padded(g, x, {last: (0, more)}, "constant")
    longer = convolve(g, "Conv2d", x, kernel, b, shape, group=group, **window.params)
    return cut(g, longer, {last: range(g.shape[-1])})


def depthwise(g: Builder, x: Value, kernel: Value, b: Value | None, window: Window) -> Value:
    if x.shape[1] == 1:
        return _ordinary(g, x, kernel, b, window, 1)
    is_strided = max(window.strides) > 1
    if is_strided and max(window.dilations) > 1:  # HTP takes only one of them.
        kernel, window = _undilated(kernel, window)
    is_large = max(window.kernel) > LARGEST_SPARSE_DEPTHWISE
    if window.kernel == [1, 1] and (is_strided or weighted_format(g, x, kernel).is_fixed_16):
        # HTP's kernel for one tap is wrong with a stride or at 16 bits, so the tap gets a ring of zeros.
        kernel, window = _grown(kernel, replace(window, dilations=[1, 1]), 3, before=1)
    if is_strided and 2 in window.kernel and max(window.kernel) <= 3 and isinstance(kernel, Constant):
        kernel, window = _grown(kernel, window, 3)  # HTP may find no kernel for two taps, or a wrong one.
    if (
        window.strides == [2, 2]
        and len(set(window.kernel)) > 1
        and not is_large
        and isinstance(kernel, Constant)
    ):
        kernel, window = _grown(
            kernel, window, max(window.kernel)
        )  # Beside a Transpose, only squares compile.
    if is_large:
        kernel, window = _without_nine(g, x, *_undilated(kernel, window))
    is_lopsided = max(window.strides) > 2 and len(set(window.strides)) > 1  # HTP may find no kernel for it.
    is_patches = window.kernel == window.strides and not window.is_padded
    is_sparse = max(window.strides) > 3 and not is_patches  # That may not compile, not run, or be wrong.
    if not ((is_large and is_strided) or is_lopsided or is_sparse):
        return convolve(g, "DepthWiseConv2d", x, kernel, b, **window.params)
    sizes = [
        n + sum(pads) - k + 1 for n, pads, k in zip(spatial(x.shape), window.pads, kernel.shape, strict=False)
    ]
    axes = range(2, len(x.shape))
    shape = (*x.shape[:2], *sizes[-len(axes) :])
    every = convolve(g, "DepthWiseConv2d", x, kernel, b, shape, **replace(window, strides=[1, 1]).params)
    return cut(
        g, every, {a: range(0, shape[a], s) for a, s in zip(axes, window.strides[-len(axes) :], strict=True)}
    )


@lowers("ConvTranspose", to="TransposeConv2d Conv2d DepthToSpace")
def conv_transpose(
    g: Builder,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """1-D and 2-D, also grouped or dilated."""
    window = Window.over(x.shape[2:], w.shape[2:], strides, dilations, pads, "NOTSET")
    if len(window.kernel) > 2:
        raise Unsupported("HTP's transposed convolutions are 1-D or 2-D")
    w = _narrow_if_large(g, w, window, group, 1 if group == 1 else None)
    kernel = _dilated(g.transpose(w.reshaped([*w.shape[:2], *window.kernel]), [2, 3, 0, 1]), window.dilations)
    extra = spatial([0, 0, *output_padding]) if output_padding else [0, 0]
    extra[0] *= len(x.shape) > 3
    amounts = window.pads
    if output_shape or auto_pad.startswith("SAME"):
        sizes = zip(spatial(x.shape), window.strides, kernel.shape[:2], extra, spatial(g.shape), strict=True)
        amounts = [halves((n - 1) * s + k + e - out, auto_pad) for n, s, k, e, out in sizes]
    if min(map(min, amounts)) < 0:
        raise Unsupported("its output_shape is larger than the convolution gives")
    has_multiplier = group == x.shape[1] < g.shape[1]
    is_faulty = x.shape[1] <= FEW_CHANNELS or has_multiplier or weighted_format(g, x, kernel) == FP16
    if group > 1 and isinstance(kernel, Constant) and is_faulty:
        kernel, group = _ungrouped(kernel, group), 1  # HTP gets some of these wrong, or fails.
    params = {"stride": window.strides, "pad_amount": amounts, "output_padding": extra, "group": group}
    return convolve(g, "TransposeConv2d", x, kernel, b, g.shape, **params)


def _dilated(kernel: Value, dilations: list[int]) -> Value:
    """An HWIO kernel with zeros between its taps."""
    if max(dilations) == 1:
        return kernel
    sizes = [(size - 1) * dilation + 1 for size, dilation in zip(kernel.shape, dilations, strict=False)]
    return _embedded(kernel, sizes, tuple(np.s_[::dilation] for dilation in dilations))


def _undilated(kernel: Value, window: Window) -> tuple[Value, Window]:
    """The same convolution, with its gaps in the kernel."""
    kernel, count = _dilated(kernel, window.dilations), len(window.kernel)
    return kernel, replace(window, kernel=list(kernel.shape[:count]), dilations=[1] * count)


def _grown(kernel: Value, window: Window, size: int, before: int = 0) -> tuple[Value, Window]:
    """The same convolution with square planes: so many zeros `before` their taps, and the rest after."""
    sides = zip(window.pads[-2:], window.kernel[-2:], window.dilations[-2:], strict=True)
    pads = [(a + before * gap, z + (size - before - taps) * gap) for (a, z), taps, gap in sides]
    sizes, places = (
        [*window.kernel[:-2], size, size],
        [np.s_[before : before + n] for n in window.kernel[-2:]],
    )
    larger = _embedded(kernel, sizes, (*[np.s_[:]] * (len(sizes) - 2), *places))
    return larger, replace(window, kernel=sizes, pads=[*window.pads[:-2], *pads])


def _embedded(kernel: Value, sizes: list[int], taps: tuple[slice, ...]) -> Constant:
    if not isinstance(kernel, Constant):
        raise Unsupported("its weights must be constant")
    zero_point = kernel.encoding.spread(kernel.shape)[1] if kernel.encoding else 0
    data = np.full([*sizes, *kernel.shape[-2:]], zero_point, kernel.data.dtype)
    data[taps] = kernel.data
    return replace(kernel, data=data)


def _ungrouped(kernel: Constant, group: int) -> Constant:
    """A transposed convolution's kernel with zeros between the groups."""
    inputs, outputs = kernel.shape[2:]
    spread = np.arange(inputs)[:, None] // (inputs // group) == np.arange(outputs * group) // outputs
    if (grid := kernel.encoding) and grid.axis is None:
        steps = np.where(spread, np.tile(kernel.data, group), grid.zero)
        return replace(kernel, data=steps.astype(kernel.data.dtype))
    return Constant(kernel.name, np.tile(kernel.values, group) * spread)


def convolve(
    g: Builder,
    type: str,
    x: Value,
    kernel: Value,
    b: Value | None,
    shape: Shape | None = None,
    **params: object,
) -> Value:
    format, layout = weighted_format(g, x, kernel), channel_last(len(x.shape))
    data, last = g.place(x, layout, format), len(kernel.shape) - 1
    is_strided = type == "DepthWiseConv2d" and params["stride"] == [2, 2] and format.is_fixed_16
    finest = FINEST_PRODUCT
    if is_strided and isinstance(kernel, Constant) and not _is_wide(kernel):
        finest = finest_with_stride(kernel, b, format_of(data), format)
    inputs = layer_inputs(g, data, kernel, b, last, g.shape[1], format, finest)
    return g.op(type, inputs, layout, format, shape, **params)
