"""Pools."""

from dataclasses import replace
from math import prod

import numpy as np

from htpforge.graph.views import Shape
from htpforge.model.encoding import Encoding
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import FP16, Format, Unsupported
from htpforge.qnn.lowering.layouts import channel_last
from htpforge.qnn.lowering.ops.conv import depthwise
from htpforge.qnn.lowering.ops.elementwise import binary
from htpforge.qnn.lowering.ops.reductions import reduced
from htpforge.qnn.lowering.ops.shapes import cut, padded
from htpforge.qnn.lowering.ops.windows import Ints, Window, spatial
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Constant, Value

LARGEST_PATCH = 3
"""Of a window that is its own stride. HTP can get a larger one wrong."""


@lowers("MaxPool", to="PoolMax2d Gather")
def max_pool(
    g: Builder,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Value:
    """1-D and 2-D, without dilation or indices."""
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    x = g.activation(x)
    format = x.format
    # Left to skip pixels by itself, HTP can crash, or take the skipped ones for padding.
    axes = zip(range(len(x.shape))[::-1], window.kernel[::-1], window.strides[::-1], strict=False)
    x = cut(
        g, x, {axis: range(0, x.shape[axis], stride) for axis, size, stride in axes if size == 1 and axis > 1}
    )
    window = replace(
        window, strides=[1 if k == 1 else s for k, s in zip(window.kernel, window.strides, strict=True)]
    )
    rows, columns = _pads(g, x, window)
    if format == FP16 and columns[0] and window.kernel[1] % 2 == 0:
        # HTP would misplace such a window. Copies of the edge change no maximum.
        x, columns = padded(g, x, {len(x.shape) - 1: columns}, "edge"), (0, 0)
    return _pool(g, "PoolMax2d", x, replace(window, pads=[rows, columns]), format)


def _pool(g: Builder, type: str, x: Value, window: Window, format: Format, **params: bool) -> Value:
    """Windows that HTP gets wrong, or crashes on, are pooled along one axis at a time."""

    def pooled(x: Value, window: Window, format: Format, shape: Shape) -> Value:
        sides = {"filter_size": window.kernel, "stride": window.strides, "pad_amount": window.pads}
        return g.op(type, [x], channel_last(len(shape)), format, shape, **sides, **params)

    (height, width), (down, across), (rows, columns) = window.kernel, window.strides, window.pads
    # HTP would stretch a lone window over the pixels after it.
    ends = zip(range(len(x.shape) - 1, 1, -1), (width - columns[0], height - rows[0]), strict=False)
    x = cut(g, x, {axis: range(end) for axis, end in ends if g.shape[axis] == 1 and end < x.shape[axis]})
    is_large_patch = window.kernel == window.strides and max(height, width) > LARGEST_PATCH
    if height > 1 < width and (is_large_patch or (format == FP16 and width in (7, 8) and across == 2)):
        in_rows = Window([1, width], [1, across], [1, 1], [(0, 0), columns])
        x = pooled(x, in_rows, g.activation(x).format, (*x.shape[:-1], g.shape[-1]))
        window = Window([height, 1], [down, 1], [1, 1], [rows, (0, 0)])
    return pooled(x, window, format, g.shape)


@lowers("AveragePool", to="PoolAvg2d DepthWiseConv2d ReduceMean")
def average_pool(
    g: Builder,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """1-D and 2-D, without dilation. HTP's pool gets edges wrong, so with padding,
    and in fp16, it is a convolution."""
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    amounts, format = _pads(g, x, window), g.result_format(x)
    is_padded = any(map(any, amounts))
    if not is_padded and window.kernel == spatial(x.shape):
        return global_average_pool(g, x)
    if not is_padded and format.is_quantized:
        return _pool(g, "PoolAvg2d", x, replace(window, pads=amounts), format, count_pad_for_edges=True)
    steps = np.full([*window.kernel, 1, x.shape[1]], 127, np.int8)
    box = Constant(f"{g.step.name}_box", steps, Encoding.of("int8", 1 / 127 / prod(window.kernel)))
    means = depthwise(g, x, box, None, replace(window, pads=amounts))
    shares = _counted_shares(g, x, window, bool(count_include_pad)).reshape(g.shape[2:])
    return (
        means
        if (shares == 1).all()
        else binary(g, "Mul", means, Constant(f"{g.step.name}_edges", 1 / shares), format)
    )


def _counted_shares(g: Builder, x: Value, window: Window, counts_pads: bool) -> np.ndarray:
    """For each output pixel, the share of its window that ONNX divides by."""
    shares = []
    axes = zip(spatial(x.shape), spatial(g.shape), window.kernel, window.strides, window.pads, strict=True)
    for size, count, kernel, stride, (before, after) in axes:
        starts = np.arange(count) * stride - before
        low, high = (-before, size + after) if counts_pads else (0, size)
        shares.append(np.maximum(np.minimum(starts + kernel, high) - np.maximum(starts, low), 1) / kernel)
    return np.outer(*shares)


@lowers("GlobalAveragePool", to="ReduceMean")
def global_average_pool(g: Builder, x: Value) -> Value:
    return reduced(g, "ReduceMean", x, range(2, len(x.shape)), g.result_format(x))


@lowers("GlobalMaxPool", to="ReduceMax")
def global_max_pool(g: Builder, x: Value) -> Value:
    x = g.activation(x)
    return reduced(g, "ReduceMax", x, range(2, len(x.shape)), x.format)


def _window(x: Value, kernel: list[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> Window:
    window = Window.over(x.shape[2:], kernel, strides, dilations, pads, auto_pad)
    if max(window.dilations) > 1 or len(window.kernel) > 2:
        raise Unsupported("HTP's pools are 1-D or 2-D, without dilation")
    return window


def _pads(g: Builder, x: Value, window: Window) -> list[tuple[int, int]]:
    """The padding that gives the ONNX output's size when sizes round down. It stands in for ceil_mode."""
    axes = zip(spatial(x.shape), spatial(g.shape), window.kernel, window.strides, window.pads, strict=True)
    return [
        (before, max((out - 1) * stride + kernel - size - before, 0))
        for size, out, kernel, stride, (before, _) in axes
    ]
