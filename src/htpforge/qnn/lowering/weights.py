"""Weights and biases in the encodings that HTP's convolutions and matrix products take."""

import warnings

import numpy as np

from htpforge.errors import BuildWarning
from htpforge.model.encoding import WEIGHT_LIMITS, Encoding
from htpforge.qnn.graph import DataType, Tensor
from htpforge.qnn.lowering.builder import Builder, constant_format
from htpforge.qnn.lowering.formats import FP16, Format, Unsupported
from htpforge.qnn.lowering.values import Constant, Value, format_of

FINEST_PRODUCT = 2**-22
"""Of input scale * weight scale, in steps of the output, for 8-bit weights."""

LARGEST_BIAS = 1.5 * 2**30
"""In steps of the product. It leaves the 32-bit accumulator some room."""


def weighted_format(g: Builder, x: Value, w: Value) -> Format:
    """The format in which a layer runs. One whose weights the model leaves in float runs in fp16."""
    if not x.is_real:
        raise Unsupported("HTP does not multiply integer matrices")
    if isinstance(w, Constant) and w.encoding is None:
        return FP16
    format = g.result_format(x, w)
    wide_weights = isinstance(w, Constant) and w.data.itemsize > 1
    return format.with_bits(16) if format.is_quantized and wide_weights else format


def in_8_bits(
    g: Builder, w: Value, axis: int | None, why: str = "HTP computes so large a window wrongly with 16"
) -> Constant:
    """For weights that HTP cannot take as they are. `axis` is that of the output channels, if one is."""
    assert isinstance(w, Constant)
    text = f"{g.step.op} '{g.step.name}' gets 8-bit weights: {why}."
    warnings.warn(text, BuildWarning, stacklevel=2)
    peaks = np.abs(w.values).max(tuple(other for other in range(len(w.shape)) if other != axis))
    encoding = Encoding.of("int8", np.where(peaks, peaks, 1) / WEIGHT_LIMITS[8], 0, axis)
    return Constant(w.name, encoding.quantize(w.values), encoding)


def layer_inputs(
    g: Builder,
    data: Tensor,
    w: Value,
    b: Value | None,
    axis: int,
    channels: int,
    format: Format,
    finest: float = FINEST_PRODUCT,
) -> list[Tensor]:
    """A layer's data, weights and bias. `w` is in QNN's layout, with its output channels on `axis`."""
    packed = None
    if isinstance(w, Constant) and format.is_quantized:
        unpacked, packed = _in_bytes(g, w, axis)
        w = _audible(unpacked, b, axis, format_of(data).scale, format, finest)
        packed = packed if w is unpacked else None
    weights = _weight(g, w, axis, format)
    biases = bias(g, b, data, weights, channels)
    if format.is_fixed_16 and weights.data is not None and weights.shape[axis] == channels:
        assert biases.data is not None
        biases = g.draft.constant(
            biases.name, centred(biases.data, data, weights, axis), biases.dtype, biases.encoding
        )
    if packed:
        weights = g.draft.constant(packed.name, packed.data, DataType.SFIXED_POINT_8, packed.encoding)
    return [data, weights, biases]


def _in_bytes(g: Builder, w: Constant, axis: int) -> tuple[Constant, Constant | None]:
    """Weights as HTP computes with them; and in 4 bits, if they have those and HTP can store them so."""
    own = w.encoding
    if own is None or not (own.bits == 4 or own.block_size):
        return w, None
    is_dense = g.step.op != "ConvTranspose" and g.step.attributes.get("group", 1) == 1 and len(w.shape) <= 4
    if own.block_size:
        assert own.axis is not None
        inputs = w.shape[own.axis]
        is_matrix = own.axis != axis and inputs * w.shape[axis] == w.data.size and w.shape[axis] > 1
        if not (is_matrix and own.is_lpbq and inputs % own.block_size == 0):
            return in_8_bits(g, w, axis, "its blocks are not LPBQ, the one kind that HTP has"), None
        exact = Constant(w.name, own.in_bytes.quantize(w.values), own.in_bytes)
        return exact, w if is_dense else None
    if own.axis not in (None, axis):
        return w, None
    steps = (w.data - own.spread(w.shape)[1].astype(np.int8)).astype(np.int8)
    narrow = Encoding.of("int4", np.broadcast_to(own.scale, w.shape[axis]), 0, axis)
    fits = is_dense and steps.min() >= -8 and steps.max() <= 7
    return Constant(w.name, steps, narrow.in_bytes), Constant(w.name, steps, narrow) if fits else None


def finest_with_stride(w: Constant, b: Value | None, source: Format, output: Format) -> float:
    """The finest product that a 16-bit depthwise layer with stride 2 may have, in steps of its output.

    HTP holds all channels' results in 32 bits at the exponent of the finest, so a dead channel would make the
    others wrap round. With this one, no input can do that.
    """
    terms = np.multiply.outer(source.bounds, w.values.reshape(-1, w.shape[-1]).astype(np.float64))
    ends = np.stack([terms.min(0).sum(0), terms.max(0).sum(0)])
    ends += b.values.ravel() if isinstance(b, Constant) else 0
    reach = max(np.abs(ends / output.scale + output.zero).max(), 2**16)
    return float(1.01 * 2 ** (np.ceil(np.log2(reach)) - 31))


def _audible(
    w: Constant, b: Value | None, axis: int, input_scale: float, output: Format, finest: float
) -> Constant:
    """Weights whose scales are not so fine, as a pruned channel's can be, that HTP's arithmetic overflows."""
    own = w.encoding
    if own is None or own.bits > 16 or own.axis not in (None, axis) or own.block_size:
        return w
    sizes = np.abs(b.values.astype(np.float64)).ravel() if isinstance(b, Constant) else np.zeros(1)
    largest = sizes if sizes.size == own.scale.size else sizes.max()
    finest /= 2 ** (own.bits - 8)
    least = np.maximum(output.scale * finest, largest / LARGEST_BIAS) / input_scale
    if (own.scale >= least).all():
        return w
    coarser = Encoding.of(own.dtype, np.maximum(own.scale, least), own.zero_point, own.axis)
    scale, zero_point = coarser.spread(w.shape)
    return Constant(w.name, (np.rint(w.values / scale) + zero_point).astype(w.data.dtype), coarser)


def channel_sums(weights: Tensor, axis: int) -> np.ndarray:
    """Of each output channel's integers, less their zero point."""
    assert weights.data is not None and weights.encoding is not None
    rows = np.moveaxis(weights.data, axis, 0).reshape(weights.shape[axis], -1)
    return rows.sum(axis=1, dtype=np.int64) - rows.shape[1] * weights.encoding.zero


def mean_loss(data: Tensor, weights: Tensor, axis: int) -> np.ndarray:
    """What a layer with 16-bit activations loses in each channel, in steps of its bias.

    HTP counts in units of 2^(weight bits) products. It rounds the products' sum down, the bias towards zero,
    and the share of the input's zero point by itself. Left alone, those errors add up over the layers.
    """
    unit = 2**weights.dtype.bits
    share = -format_of(data).zero * channel_sums(weights, axis) / unit
    return unit * (0.5 + share - np.rint(share))


def centred(biases: np.ndarray, data: Tensor, weights: Tensor, axis: int) -> np.ndarray:
    """The integer biases that cancel that loss."""
    unit = 2**weights.dtype.bits
    units = np.rint((biases + mean_loss(data, weights, axis)) / unit)
    steps = unit * (units + np.sign(units) / 4)  # HTP at times makes a whole number of units one short.
    return steps.clip(-(2**31), 2**31 - 1)


def _weight(g: Builder, w: Value, axis: int, format: Format) -> Tensor:
    if not format.is_quantized:
        return g.dense(w, format)
    if not isinstance(w, Constant):
        return g.dense(second_factor(g, w, format))
    own = w.encoding
    assert own is not None
    if own.bits > 16:
        raise Unsupported("HTP takes weights of 8 or 16 bits, not 32")
    if own.axis not in (None, axis) or own.block_size:
        raise Unsupported("HTP takes one weight scale, or one for each output channel")
    bits, lowest = own.bits, own.limits[0]
    middle = lowest + 2 ** (bits - 1)
    if np.all(own.zero_point == middle) and (own.signed or own.axis is not None or bits == 16):
        along = own.axis if own.scale.size > 1 else None  # With one scale along an axis, HTP loses the bias.
        encoding = Encoding.of(f"int{bits}", own.scale, 0, along)
        steps = w.data.astype(np.int32) - middle if middle else w.data
        return g.draft.constant(w.name, steps, DataType[f"SFIXED_POINT_{bits}"], encoding)
    if own.axis is not None:
        raise Unsupported("HTP takes per-channel weights only if they are symmetric")
    if bits == 16:
        return _recentred(g, w)
    encoding = Encoding.of("uint8", own.scale, own.zero - lowest)
    return g.draft.constant(w.name, w.data.astype(np.int32) - lowest, DataType.UFIXED_POINT_8, encoding)


def second_factor(g: Builder, x: Value, format: Format) -> Value:
    """A norm's gain, or a product's right-hand side. At 16 bits HTP wants it symmetric."""
    if isinstance(x, Constant):
        own = constant_format(x, format)
    else:
        own = x.format if x.format.is_quantized and format.is_quantized else format
    return g.convert(x, own.symmetric() if own.is_fixed_16 else own)


def bias(g: Builder, b: Value | None, x: Tensor, w: Tensor, channels: int) -> Tensor:
    """One value for each output channel: 32 bits on the grid of the products, or fp16."""
    b = Constant(f"{w.name}_bias", np.zeros(channels, np.float32)) if b is None else b
    if x.encoding is None or w.encoding is None:
        return g.dense(_row(b, channels), FP16)
    if not isinstance(b, Constant):
        raise Unsupported("its bias must be constant")
    values = np.broadcast_to(b.values.ravel(), channels).astype(np.float64)
    scales = x.encoding.scale * w.encoding.scale
    if not scales.all() or np.abs(values / scales).max() > np.iinfo(np.int32).max:
        scales = np.maximum(scales, (np.abs(values).max() / 2**30 or 1.0), dtype=np.float32)
    encoding = Encoding.of("int32", scales, 0, 0 if scales.size > 1 else None)
    return g.draft.constant(b.name, np.rint(values / scales), DataType.SFIXED_POINT_32, encoding)


def _row(b: Value, channels: int) -> Value:
    if isinstance(b, Constant):
        return Constant(b.name, np.broadcast_to(b.values.ravel(), channels))
    return b.reshaped((channels,))


def _recentred(g: Builder, w: Constant) -> Tensor:
    """HTP has no asymmetric 16-bit weights. This costs at most one bit of the sixteen."""
    scale = float(np.float32(np.abs(w.values).max() / WEIGHT_LIMITS[16])) or 1.0
    return g.draft.constant(
        w.name, np.rint(w.values / scale), DataType.SFIXED_POINT_16, Encoding.of("int16", scale)
    )
