"""Changes of element type."""

import math

import numpy as np

from htpforge.model.arrays import name_of
from htpforge.model.encoding import Encoding
from htpforge.model.ops import QUANTIZE
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import BOOL, FP16, INT32, UINT8, Format, Unsupported, quantized_format
from htpforge.qnn.lowering.ops.elementwise import as_flags, binary, number, recast, select
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Activation, Constant, Value, known
from htpforge.qnn.lowering.wanted import dtype_of, quantized_by, steps_dtype, wanted_format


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
        alone = g.model.only_reader(g.step.inputs[0]) is g.step
        return g.convert(
            x, wanted_format(g.model, g.step.inputs[0]) if alone else quantized_by(g.model, g.step)
        )
    grid = _encoding(x, steps_dtype(g.model, g.step), scale, zero_point, axis, block_size)
    scales, zeros = grid.spread(x.shape)
    steps = np.clip(np.rint(x.values / scales) + zeros, *grid.limits)  # in float32, as ONNX has it
    return Constant(x.name, steps.astype(grid.dtype.replace("int4", "int8")))


def _encoding(
    x: Value, dtype: np.dtype, scale: Value, zero_point: Value | None, axis: int, block_size: int
) -> Encoding:
    if block_size and not isinstance(x, Constant):
        raise Unsupported("HTP takes block quantization only for weights")
    if "int" not in (kind := name_of(dtype)):
        raise Unsupported(f"HTP has no {kind} tensors")
    scales = known(scale, "scale").astype(np.float32)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise Unsupported("its scales must be finite and above zero")
    zeros = 0 if zero_point is None else known(zero_point, "zero point")
    if block_size:
        return Encoding.of(kind, scales, zeros, axis % len(x.shape), block_size)
    return Encoding.of(kind, scales, zeros, axis % len(x.shape) if scales.size > 1 else None)


@lowers("DequantizeLinear", to="Dequantize")
def dequantize(
    g: Builder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block_size: int = 0
) -> Value:
    """A node is added only before an op that runs in fp16. Only a layer's weights may be in blocks."""
    if isinstance(x, Constant):
        maker = g.model.producer.get(g.step.inputs[0])
        dtype = (
            steps_dtype(g.model, maker) if maker and maker.op == QUANTIZE else g.model.dtype(g.step.inputs[0])
        )
        grid = _encoding(
            x, dtype if name_of(dtype).endswith("int4") else x.data.dtype, scale, zero_point, axis, block_size
        )
        return Constant(x.name, x.data, grid)
    maker = g.model.producer.get(g.step.inputs[0])
    if maker and maker.op == QUANTIZE:
        steps, held = steps_dtype(g.model, maker), quantized_by(g.model, maker)
    else:
        steps, held = dtype_of(g.model, g.step.inputs[0]), x.format
    grid = _encoding(x, steps, scale, zero_point, axis, block_size)
    format = quantized_format(grid.scale, grid.zero_point.astype(steps))
    if not x.is_real:
        # Straight from a uint8 input, HTP's Cast converts the values, so it gets a grid that equals them.
        whole = from_steps(g, x, int(np.iinfo(steps).min), Format.fixed(format.bits, 1, 0))
        centred = binary(
            g, "Add", whole, number(float(-format.zero)), Format.fixed(format.bits, 1, format.zero)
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
    return from_steps(g, x, lowest, Format.fixed(bits, stride, -lowest))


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
