"""Changes of element type."""

import math

import numpy as np

from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import BOOL, FP16, INT32, UINT8, Format, Unsupported, quantized_format
from htpforge.qnn.lowering.model import QUANTIZE
from htpforge.qnn.lowering.ops.elementwise import as_flags, binary, number, recast, select
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Activation, Constant, Value, known


@lowers("QuantizeLinear", to="Convert Quantize")
def quantize(
    g: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    """Becomes the encoding of the tensor before it. A node is added only where the encoding changes."""
    if not isinstance(x, Constant):
        alone = g.model.sole_reader(g.step.inputs[0]) is g.step
        return g.convert(x, g.model.wanted(g.step.inputs[0]) if alone else g.model.format_of(g.step))
    grid = dequantize(g, x, scale, zero_point, axis=axis, block_size=block_size)
    assert isinstance(grid, Constant) and grid.scale is not None
    dtype = g.model.quantized_dtype(g.step)
    limits = g.model.step_limits(g.step) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Constant(x.name, np.clip(np.rint(x.values / grid.scale) + grid.zero_point, *limits).astype(dtype))


@lowers("DequantizeLinear", to="Dequantize")
def dequantize(
    g: Builder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block_size: int = 0
) -> Value:
    """A node is added only before an op that runs in fp16. Block quantization is refused."""
    if block_size:
        raise Unsupported("block quantization is not supported; quantize per channel")
    scales = known(scale, "scale").astype(np.float32)
    zeros = np.zeros(scales.shape, np.uint8) if zero_point is None else known(zero_point, "zero point")
    if zeros.dtype.kind not in "iu":
        raise Unsupported(f"HTP has no {zeros.dtype.name} tensors")
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise Unsupported("its scales must be finite and above zero")
    if isinstance(x, Constant):
        shape = (
            [-1 if i == axis % len(x.shape) else 1 for i in range(len(x.shape))] if scales.size > 1 else []
        )
        return Constant(x.name, x.data, scales.reshape(shape), zeros.reshape(shape))
    maker = g.model.producers.get(g.step.inputs[0])
    if maker and maker.op == QUANTIZE:
        steps, held = g.model.quantized_dtype(maker), g.model.format_of(maker)
    else:
        steps, held = g.model.dtype(g.step.inputs[0]), x.format
    format = quantized_format(scales, zeros.astype(steps))
    if not x.is_real:
        # Straight from a uint8 input, HTP's Cast converts the values, so it gets a grid that equals them.
        whole = from_steps(g, x, int(np.iinfo(steps).min), Format.fixed(format.bits, 1, 0))
        centred = binary(
            g, "Add", whole, number(float(format.offset)), Format.fixed(format.bits, 1, format.offset)
        )
        return binary(g, "Mul", centred, number(format.scale), format)
    if format != held:
        raise Unsupported("its scale and zero point differ from those of the QuantizeLinear before it")
    return x


@lowers("Cast", to="Cast ElementWiseBinary ElementWiseSelect")
def cast(g: Builder, x: Value, *, to: int, saturate: int = 1) -> Value:
    """Integers are int32, so a cast to a narrower one does not wrap. From a real to an integer it goes
    through fp16, which holds whole numbers exactly up to 2048."""
    x, wanted = g.activation(x), g.wanted
    if x.is_real and wanted.is_real:
        return x
    if wanted == BOOL:
        return as_flags(g, x)
    if not wanted.is_quantized:
        return recast(g, g.convert(x, FP16) if x.is_real else recast(g, x, INT32), wanted)
    if x.format == BOOL:
        return select(g, x, number(1.0), number(0.0), wanted)
    low, high = round(wanted.bounds[0]), round(wanted.bounds[1])
    stride = max(math.ceil((high - low) / 65535), 1)
    x = x if stride == 1 else binary(g, "Div", x, number(stride), INT32)
    lowest = -(-low // stride)
    bits = 8 if high - low < 256 else 16  # HTP's Convert overflows if most of a 16-bit range is unused.
    return from_steps(g, x, lowest, Format.fixed(bits, stride, lowest))


def from_steps(g: Builder, x: Activation, lowest: int, format: Format) -> Activation:
    """Integers from `lowest` on, as the steps of a grid. HTP's Cast copies them and ignores the encoding."""
    return recast(g, binary(g, "Sub", x, number(lowest), INT32) if lowest else x, format)


def to_steps(g: Builder, x: Activation, dtype: np.dtype) -> Activation:
    """The integers that a quantized tensor holds, for a model that gives them as an output."""
    if x.format.bits != 8:
        raise Unsupported("HTP cannot give the steps of a 16-bit tensor; end the model with DequantizeLinear")
    if dtype.kind == "u":
        return recast(g, x, UINT8)
    return binary(g, "Sub", recast(g, x, INT32), number(128), INT32)
