"""The quantize and dequantize pairs that PaddleSlim exports with `onnx_format=True`."""

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import Unsupported, converts
from htpforge.paddle.tensors import axis_of, cast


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
