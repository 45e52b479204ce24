"""Normalizations."""

from dataclasses import replace
from math import lcm, prod

import numpy as np

from htpforge.graph.views import inverse
from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Scalar
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import FP16, Format, Unsupported
from htpforge.qnn.lowering.layouts import TILE_CHANNELS, Layout, arrange, in_order
from htpforge.qnn.lowering.ops.elementwise import binary
from htpforge.qnn.lowering.ops.shapes import cut, join
from htpforge.qnn.lowering.ops.windows import Window
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Activation, Constant, Value, known
from htpforge.qnn.lowering.weights import bias, layer_inputs, second_factor

_LEAST_RATIO = 2**-10
_MOST_DEVIATIONS = 256  # Only a group of over 65,536 values, with most of its energy in one, can pass that.


def pads_its_gains(width: int) -> bool:
    """At 8 bits the compiler does so with whatever its memory holds, and the binary would vary."""
    return width % 32 != 0


@lowers("LayerNormalization", to="LayerNorm")
def layer_norm(
    g: Builder,
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """It runs in 16 bits unless its width is a multiple of 32."""
    axes = list(range(axis % len(x.shape), len(x.shape)))
    layout = arrange([x], last=axes)
    gains = [None if part is None else _over(part, x.shape[axes[0] :]) for part in (scale, shift)]
    if pads_its_gains(prod(x.shape[axes[0] :])) and (format := g.result_format(x)).is_quantized:
        x = g.activation(x, format.with_bits(16))
    return _normalize(g, "LayerNorm", x, layout, *gains, epsilon=epsilon, axes=[len(layout) - 1])


@lowers("RMSNormalization", to="RmsNorm")
def rms_norm(g: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    """As `hf_to_onnx` writes it. Any other model's is written out by `simplify`."""
    layout, format = arrange([x], last=[axis % len(x.shape)]), g.result_format(x, scale)
    inputs = [g.place(x, layout, format), g.dense(second_factor(g, scale, format))]
    return g.op("RmsNorm", inputs, layout, format, epsilon=epsilon, axes=[len(layout) - 1])


@lowers("RotaryEmbedding", to="RotaryEmbedding")
def rotary_embedding(g: Builder, x: Value, cos: Value, sin: Value) -> Value:
    """As `hf_to_onnx` writes it. Any other model's is written out by `simplify`."""
    format = g.result_format(x, cos, sin)
    angles = [g.dense(each, format) for each in (cos, sin)]
    layout = in_order(range(4))
    return g.op(
        "RotaryEmbedding", [x, *angles], layout, format, interleaved=False, rotary_embedding_dim=x.shape[3]
    )


@lowers("InstanceNormalization", to="InstanceNorm")
def instance_norm(g: Builder, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    return _normalize(g, "InstanceNorm", x, _image(x), scale, shift, epsilon=epsilon)


@lowers("GroupNormalization", to="GroupNorm Conv2d ElementWiseBinary")
def group_norm(
    g: Builder,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """HTP can part a quantized group that straddles 32 channels, unless a layer has written those. So one
    copies them. Past 256, or 96 in one row, it also adds empty groups up to a multiple of 64 channels. If
    that takes too many, or a group has over 64 channels, each runs alone, in 16 bits."""
    x, size = g.activation(x, g.result_format(x, scale)), x.shape[1] // num_groups
    if not (g.result_format(x, scale).is_quantized and size % TILE_CHANNELS and TILE_CHANNELS % size):
        return _in_groups(g, x, scale, shift, size, epsilon)
    channels, most = x.shape[1], 96 if prod(x.shape[2:-1]) == 1 else 256
    straddles = num_groups > 1 and channels > 32 and channels % 64
    extra = -channels % lcm(size, 64) if straddles and channels > most else 0
    if size > 64 or extra > channels:
        return _group_by_group(g, x, scale, shift, size, epsilon)
    if extra:
        longer = _copied(g, x, channels + extra), _lengthened(scale, extra), _lengthened(shift, extra)
        return cut(g, _in_groups(g, *longer, size, epsilon), {1: range(channels)})
    if straddles and g.draft.makers.get(id(x.tensor)) != "Conv2d":
        x = _copied(g, x, channels)
    return _in_groups(g, x, scale, shift, size, epsilon)


def _in_groups(g: Builder, x: Value, scale: Value, shift: Value, size: int, epsilon: float) -> Value:
    return _normalize(g, "GroupNorm", x, _image(x), scale, shift, epsilon=epsilon, group=x.shape[1] // size)


def _group_by_group(g: Builder, x: Value, scale: Value, shift: Value, size: int, epsilon: float) -> Value:
    groups = (cut(g, x, {1: range(start, start + size)}) for start in range(0, x.shape[1], size))
    parts = [_standardized(g, part, epsilon) for part in groups]
    whole, format = join(g, parts, 1, parts[0].format), g.result_format(x, scale).with_bits(16)
    return _affine(g, whole, known(scale, "scale"), known(shift, "bias"), format)


def _standardized(g: Builder, x: Value, epsilon: float) -> Activation:
    """Each image as one group, with no gain. So its values may lie in rows that fit a tile."""
    count, order = prod(x.shape[1:]), [0, *range(2, len(x.shape)), 1]
    width = max(size for size in range(1, TILE_CHANNELS + 1) if count % size == 0)
    moved, limit = g.transpose(x, order), min(count**0.5, _MOST_DEVIATIONS)
    format = g.result_format(x).with_bits(16).spanning(-limit, limit)
    data = g.dense(moved.reshaped([x.shape[0], 1, count // width, width]), format)
    ones = g.convert(Constant("ones", np.ones(width)), format.with_bits(8).spanning(0, 1)).tensor
    inputs = [data, ones, bias(g, None, data, ones, width)]
    result = Activation.of(g.node("GroupNorm", inputs, data.shape, format, epsilon=epsilon, group=1))
    return g.activation(g.transpose(result.reshaped(moved.shape), inverse(order)))


def _affine(g: Builder, x: Value, gain: np.ndarray, offset: np.ndarray, format: Format) -> Value:
    """A product and a sum, with a gain and an offset for each channel."""
    column, (low, high) = [len(gain), *[1] * (len(x.shape) - 2)], format.bounds
    gains = Constant(f"{g.step.name}_scale", gain.reshape(column))
    scaled = binary(g, "Mul", x, gains, format.spanning(low - offset.max(), high - offset.min()))
    return binary(g, "Add", scaled, Constant(f"{g.step.name}_bias", offset.reshape(column)), format)


def _copied(g: Builder, x: Activation, channels: int) -> Activation:
    """By a convolution. Further channels are zero."""
    steps = 127 * np.eye(x.shape[1], channels, dtype=np.int8)[None, None]
    ones = Constant(f"{g.step.name}_identity", steps, Encoding.of("int8", 1 / 127))
    inputs = layer_inputs(g, g.place(x, _image(x)), ones, None, 3, channels, x.format)
    window, shape = Window([1, 1], [1, 1], [1, 1], [(0, 0), (0, 0)]), (x.shape[0], channels, *x.shape[2:])
    return g.op("Conv2d", inputs, _image(x), x.format, shape, group=1, **window.params)


def _lengthened(row: Value, extra: int) -> Constant:
    if not isinstance(row, Constant) or (row.encoding and row.encoding.axis is not None):
        return Constant("row", np.pad(known(row, "scale and bias"), (0, extra), "edge"))
    return replace(row, data=np.pad(row.data, (0, extra), "edge"))


@lowers("BatchNormalization", to="Batchnorm ElementWiseBinary")
def batch_norm(
    g: Builder,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    """For inference only. At 16 bits it is a product and a sum, which every chip has."""
    if training_mode:
        raise Unsupported("it is in training mode")
    gain = known(scale, "scale") / np.sqrt(known(variance, "variance").astype(np.float64) + epsilon)
    offset = known(shift, "bias") - known(mean, "mean") * gain
    gains, offsets = Constant(f"{g.step.name}_scale", gain), Constant(f"{g.step.name}_bias", offset)
    format = g.result_format(x)
    if not format.is_quantized:
        return _normalize(g, "Batchnorm", x, _image(x), gains, offsets)
    if not format.is_fixed_16:  # v68 overflows if a product's step is a tiny share of the output's.
        finest = _LEAST_RATIO * format.scale / (x := g.activation(x, format)).format.scale
        grid = format.spanning(gain.min(), gain.max()).no_finer_than(finest)
        return _normalize(g, "Batchnorm", x, _image(x), g.convert(gains, grid), offsets)
    return _affine(g, x, gain, offset, format)


@lowers("LpNormalization", to="L2Norm")
def lp_norm(g: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """With p = 2. At 16 bits HTP wraps round instead of saturating, so the output spans -1 to 1."""
    if p != 2:
        raise Unsupported("HTP has only p = 2")
    layout = arrange([x], last=[axis % len(x.shape)])
    format = g.result_format(x)
    format = format.spanning(-1.01, 1.01) if format.is_fixed_16 else format
    return g.op("L2Norm", [x], layout, format, axis=len(layout) - 1)


@lowers("LRN", to="Lrn")
def lrn(
    g: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """With an odd size. HTP has no 16-bit form, so there it runs in fp16."""
    if size % 2 == 0:
        raise Unsupported("HTP takes only an odd size")
    params = {"radius": Scalar(DataType.INT_32, size // 2), "alpha": alpha / size, "beta": beta, "bias": bias}
    format = g.result_format(x)
    return g.op("Lrn", [x], _image(x), FP16 if format.is_fixed_16 else format, g.shape, **params)


def _image(x: Value) -> Layout:
    """NHWC, whatever the number of spatial axes."""
    rank = len(x.shape)
    return ((0,), tuple(range(2, rank - 1)), (rank - 1,) if rank > 2 else (), (1,))


def _over(part: Value, shape: tuple[int, ...]) -> Value:
    """A scale or shift as one row, with a value for each normalized element."""
    if prod(part.shape) == prod(shape) and prod(part.shape[-len(shape) :]) == prod(shape):
        return part.reshaped([prod(shape)])
    if prod(part.shape[: -len(shape)]) > 1:
        raise Unsupported("its scale and bias may vary only along the normalized axes")
    values = known(part, "scale and bias").reshape(part.shape[-len(shape) :])
    return Constant("spread", np.broadcast_to(values, shape).ravel())


def _normalize(
    g: Builder,
    type: str,
    x: Value,
    layout: Layout,
    scale: Value | None,
    shift: Value | None,
    **params: object,
) -> Value:
    assert scale is not None
    format = g.result_format(x, scale)
    own = scale.encoding if isinstance(scale, Constant) else None
    is_narrow = own is not None and own.axis is None and own.bits == 8
    gain = second_factor(g, scale, format.with_bits(8) if is_narrow else format)  # 16-bit gains need v73.
    data, gains = g.place(x, layout, format), g.dense(gain)
    return g.op(
        type, [data, gains, bias(g, shift, data, gains, scale.shape[0])], layout, format, x.shape, **params
    )
