"""Ops on quantized weights and float activations.

A dynamically quantized model chooses its encodings as it runs, which HTP cannot do. Its activations stay as
they are, with a scale of 1, and its weights become the floats that they stand for.
"""

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, float32
from htpforge.graph.readers.attention import packed_attention
from htpforge.graph.readers.registry import MICROSOFT, Blocked, Results, given, known, plus, reads
from htpforge.graph.values import array, attribute, attributes, first, is_float, optional

_PRODUCTS = ("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "QAttention")
DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


@reads("DynamicQuantizeLinear", domains=("",))
def dynamic_quantize(g: Editor, node: ir.Node) -> Results:
    """Dropped, with a warning: the layers after it get their float weights back."""
    if any(reader.op_type not in _PRODUCTS for reader in node.outputs[0].consumers()):
        raise Blocked("HTP needs a fixed encoding for every tensor")
    return [first(node), g.constant(1.0), g.constant(np.uint8(0))]


def _factor(g: Editor, node: ir.Node, at: int, zero: int, dims: tuple[int, ...] = (-1,)) -> ir.Value:
    """An input less its zero point. `dims` lays that out, if there is one for each channel."""
    x = given(node, at)
    if is_float(x):
        return x
    if (steps := array(x)) is None:
        raise Blocked("HTP does not multiply bare integers")
    return g.constant(
        float32(steps) - (known(node, zero, "zero point").reshape(dims) if optional(node, zero) else 0.0)
    )


@reads("MatMulInteger", domains=("",))
def matmul_integer(g: Editor, node: ir.Node) -> Results:
    return g.op("MatMul", _factor(g, node, 0, 2, (-1, 1)), _factor(g, node, 1, 3))


@reads("ConvInteger", domains=("",))
def conv_integer(g: Editor, node: ir.Node) -> Results:
    dims = (-1, *[1] * (known(node, 1, "weights").ndim - 1))
    return g.op("Conv", _factor(g, node, 0, 2), _factor(g, node, 1, 3, dims), **attributes(node))


@reads("DynamicQuantizeMatMul")
def dynamic_matmul(g: Editor, node: ir.Node) -> Results:
    return plus(
        g, g.op("MatMul", first(node), g.op("Mul", _factor(g, node, 1, 3), given(node, 2))), optional(node, 4)
    )


@reads("MatMulIntegerToFloat")
def matmul_to_float(g: Editor, node: ir.Node) -> Results:
    weights = g.op("Mul", _factor(g, node, 1, 5), g.op("Mul", *node.inputs[2:4]))
    return plus(g, g.op("MatMul", _factor(g, node, 0, 4), weights), optional(node, 6))


@reads("QAttention")
def quantized_attention(g: Editor, node: ir.Node) -> Results:
    _factor(g, node, 0, 6)
    weights = g.op("Mul", _factor(g, node, 1, 7), g.op("Mul", *node.inputs[3:5]))
    return packed_attention(g, node, weights, optional(node, 5), optional(node, 8), None)


@reads("DynamicQuantizeLSTM")
def dynamic_lstm(g: Editor, node: ir.Node) -> Results:
    def weights(at: int, scale: int) -> ir.Value:
        dims = (len(known(node, at, "weights")), 1, -1)
        real = g.op("Mul", _factor(g, node, at, scale + 1, dims), known(node, scale, "scale").reshape(dims))
        return g.transpose(real, [0, 2, 1])

    inputs = [first(node), weights(1, 8), weights(2, 10), *node.inputs[3:8]]
    return list(g.node("LSTM", inputs, attributes(node), 3).outputs)


def _unpacked(data: np.ndarray, rows: int, bits: int) -> np.ndarray:
    """The low bits of each byte come first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return ((data.reshape(rows, -1, 1) >> shifts) & (2**bits - 1)).reshape(rows, -1).astype(np.int16)


@reads("MatMulNBits", domains=(MICROSOFT,))
def matmul_bits(g: Editor, node: ir.Node) -> Results:
    """Becomes a MatMul behind a DequantizeLinear in blocks."""
    inputs, outputs, bits, size = (attribute(node, name, 4) for name in ("K", "N", "bits", "block_size"))
    blocks, zeros = math.ceil(inputs / size), array(optional(node, 3))
    if (
        bits not in (2, 4, 8)
        or optional(node, 4)
        or (optional(node, 3) and (zeros is None or zeros.dtype != np.uint8))
    ):
        raise Blocked("only 2, 4 or 8 bits are read, with packed zero points and no g_idx")
    middle, kind = 2 ** (bits - 1), np.int8 if bits == 8 else ml_dtypes.int4
    steps = _unpacked(known(node, 1, "weights"), outputs, bits)[:, :inputs] - middle
    scales = float32(known(node, 2, "scales")).reshape(outputs, blocks)
    zeros = np.zeros(scales.shape) if zeros is None else _unpacked(zeros, outputs, bits)[:, :blocks] - middle
    parts = (np.ascontiguousarray(part.T) for part in (steps.astype(kind), scales, zeros.astype(kind)))
    weights = g.op("DequantizeLinear", *parts, axis=0, block_size=size)
    return plus(g, g.op("MatMul", first(node), weights), optional(node, 5))
