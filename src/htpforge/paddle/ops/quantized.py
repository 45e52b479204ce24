"""PaddleSlim's quantization, as QuantizeLinear and DequantizeLinear."""

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import Unsupported, converts
from htpforge.paddle.tensors import axis_of, cast, numbers


def _encoded(g: Builder, kind: str, x: Value, limit: Value, axis: int, bits: int) -> Value:
    """Paddle stores the largest magnitude, where ONNX stores the step. Its kernels ignore the zero point."""
    if bits != 8 or limit.data is None:
        raise Unsupported("only 8-bit quantization with constant scales is supported")
    step = np.maximum(limit.data.ravel() / np.float32(127), np.float32(1e-30))
    step = step.reshape(()) if step.size == 1 else step
    zero = g.constant(np.zeros(step.shape, np.int8))
    return g.op(kind, x, g.constant(step), zero, axis=axis_of(axis, x.rank) if step.ndim else None)


@converts("quantize_linear")
def quantize(
    g: Builder,
    x: Value,
    scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmax: int = 127,
    round_type: int = 0,
    only_observer: bool = False,
) -> Value:
    """8 bits, rounding halves to even."""
    if only_observer:
        return x
    if round_type != 0 or qmax != 127:
        raise Unsupported("only int8 with halves rounded to even is supported")
    return _encoded(g, "QuantizeLinear", x, scale, quant_axis, bit_length)


@converts("dequantize_linear")
def dequantize(
    g: Builder,
    x: Value,
    scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmax: int = 127,
    only_observer: bool = False,
) -> Value:
    """8 bits."""
    if only_observer:
        return x
    integers = cast(g, x, "int8")  # Weights are stored as whole floats.
    if qmax != 127 or (x.data is not None and not np.array_equal(x.data, x.data.astype(np.int8))):
        raise Unsupported("only int8 values are supported")
    return _encoded(g, "DequantizeLinear", integers, scale, quant_axis, bit_length)


@converts("fake_quantize_dequantize_moving_average_abs_max")
def simulate_activation(
    g: Builder, x: Value, scale: Value, *, bit_length: int = 8, round_type: int = 1
) -> Value:
    """8 bits. An exact half rounds to even."""
    limit = numbers(scale, "scale")[0]
    x = g.op("Clip", x, -limit, limit) if round_type else x  # This kind never gives -128.
    return dequantize(g, quantize(g, x, scale, bit_length=bit_length), scale)


@converts("fake_channel_wise_quantize_dequantize_abs_max")
def simulate_channels(
    g: Builder, x: Value, *, bit_length: int = 8, round_type: int = 1, quant_axis: int | None = 0
) -> Value:
    """8 bits, and only for weights."""
    if x.data is None:
        raise Unsupported("scales that depend on the data are not supported")
    others = tuple(axis for axis in range(x.rank) if axis != quant_axis)
    limit = np.abs(x.data).max(others, keepdims=True)
    steps = 127 * (1 / np.maximum(limit, np.float32(1e-30))) * x.data
    rounded = np.trunc(steps + np.copysign(0.5, steps)) if round_type else np.rint(steps)
    integers = g.constant(rounded, "int8")
    return dequantize(g, integers, g.constant(limit), quant_axis=quant_axis or 0, bit_length=bit_length)


@converts("fake_quantize_dequantize_abs_max")
def simulate_tensor(g: Builder, x: Value, *, bit_length: int = 8, round_type: int = 1) -> Value:
    """8 bits, and only for weights."""
    return simulate_channels(g, x, bit_length=bit_length, round_type=round_type, quant_axis=None)


@converts("moving_average_abs_max_scale")
def observe(g: Builder, x: Value) -> Value:
    return x
