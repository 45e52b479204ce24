"""Quantized operators such as QLinearConv, read as dequantize, op, quantize."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from htpforge.errors import UserError
from htpforge.graph.editor import Editor, float32, int64
from htpforge.graph.readers.registry import MICROSOFT, READERS, reads
from htpforge.graph.values import array, attribute, attributes, describe, dtype, first, optional, rank, shape


def is_quantized_operator(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in READERS and node.op_type.startswith(("QLinear", "QGemm"))


def _refusal(node: ir.Node, problem: str) -> UserError:
    return UserError(
        f"{describe(node)} {problem}.", "Quantize the model again, or start from the float model."
    )


def _encoding(node: ir.Node, at: int, kind: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The scale at input `at` and the zero point after it, which is a zero of type `kind` if left out."""
    scale, given = array(optional(node, at)), optional(node, at + 1)
    zero = np.zeros((), kind) if given is None else array(given)
    if scale is None or zero is None:
        raise _refusal(node, "has a scale or zero point that is not a constant")
    scale = scale.reshape(()) if scale.size == 1 else scale.ravel()
    return scale, np.broadcast_to(zero.reshape(()) if zero.size == 1 else zero.ravel(), scale.shape).copy()


def _real(g: Editor, node: ir.Node, at: int, axis: int = 0) -> ir.Value:
    """Dequantize input `at`, which is followed by its scale and zero point."""
    x = node.inputs[at]
    assert x is not None
    scale, zero = _encoding(node, at + 1, dtype(x))
    if zero.dtype != dtype(x):
        raise _refusal(node, f"reads {dtype(x)} values with a zero point of type {zero.dtype}")
    return g.op("DequantizeLinear", x, scale, zero, **({"axis": axis % rank(x)} if scale.ndim else {}))


def _quantized(g: Editor, node: ir.Node, y: ir.Value, at: int, like: int = 0) -> ir.Value:
    """Quantize with the scale at input `at`; without a zero point, to the type of input `like`."""
    x = node.inputs[like]
    assert x is not None
    return g.op("QuantizeLinear", y, *_encoding(node, at, dtype(x)))


def _bias(g: Editor, node: ir.Node, at: int, factor: float = 1.0) -> list[ir.Value]:
    """An int32 bias counts in steps of the input's scale times the weights'."""
    bias = optional(node, at)
    if bias is None:
        return []
    scale = float32(factor * _encoding(node, 1, dtype(bias))[0] * _encoding(node, 4, dtype(bias))[0])
    options = {"axis": rank(bias) - 1} if scale.ndim else {}
    return [g.op("DequantizeLinear", bias, scale, np.zeros(scale.shape, np.int32), **options)]


def _channels_first(g: Editor, node: ir.Node, op_type: str, x: ir.Value, *rest: ir.Value) -> ir.Value:
    options: dict[str, Any] = attributes(node)
    options.pop("channels_last", None)
    if not attribute(node, "channels_last", 0):
        return g.op(op_type, x, *rest, **options)
    last = rank(x) - 1
    y = g.op(op_type, g.transpose(x, [0, last, *range(1, last)]), *rest, **options)
    return g.transpose(y, [0, *range(2, last + 1), 1])


@reads("QLinearConv", domains=("", MICROSOFT))
def conv(g: Editor, node: ir.Node) -> ir.Value:
    y = _channels_first(g, node, "Conv", _real(g, node, 0), _real(g, node, 3), *_bias(g, node, 8))
    return _quantized(g, node, y, 6)


@reads("QLinearMatMul", domains=("",))
def matmul(g: Editor, node: ir.Node) -> ir.Value:
    return _quantized(g, node, g.op("MatMul", _real(g, node, 0, axis=-2), _real(g, node, 3, axis=-1)), 6)


@reads("QGemm")
def gemm(g: Editor, node: ir.Node) -> ir.Value:
    a, b = _real(g, node, 0), _real(g, node, 3, axis=0 if attribute(node, "transB", 0) else 1)
    y = g.op("Gemm", a, b, *_bias(g, node, 6, attribute(node, "alpha", 1.0)), **attributes(node))
    return y if optional(node, 7) is None else _quantized(g, node, y, 7)


@reads("QLinearAdd", "QLinearMul")
def binary(g: Editor, node: ir.Node) -> ir.Value:
    return _quantized(g, node, g.op(_plain(node), _real(g, node, 0), _real(g, node, 3)), 6)


@reads("QLinearSigmoid", "QLinearLeakyRelu")
def unary(g: Editor, node: ir.Node) -> ir.Value:
    return _quantized(g, node, g.op(_plain(node), _real(g, node, 0), **attributes(node)), 3)


@reads("QLinearAveragePool", "QLinearGlobalAveragePool")
def pool(g: Editor, node: ir.Node) -> ir.Value:
    x = first(node)
    if rank(x) < 3:
        raise _refusal(node, f"needs an input of rank 3 or more, but {x.name} has shape {list(shape(x))}")
    if dtype(x) not in (np.uint8, np.int8):
        raise _refusal(node, f"needs an 8-bit input, but {x.name} is {dtype(x)}")
    if (kind := _encoding(node, 3, dtype(x))[1].dtype) != dtype(x):
        raise _refusal(node, f"reads {dtype(x)} values but has an output zero point of type {kind}")
    return _quantized(g, node, _channels_first(g, node, _plain(node), _real(g, node, 0)), 3)


@reads("QLinearConcat")
def concat(g: Editor, node: ir.Node) -> ir.Value:
    parts = [_real(g, node, at) for at in range(2, len(node.inputs), 3)]
    return _quantized(g, node, g.op("Concat", *parts, **attributes(node)), 0, like=2)


@reads("QLinearWhere")
def where(g: Editor, node: ir.Node) -> ir.Value:
    return _quantized(g, node, g.op("Where", first(node), _real(g, node, 1), _real(g, node, 4)), 7, like=1)


@reads("QLinearSoftmax")
def softmax(g: Editor, node: ir.Node) -> ir.Value:
    x = _real(g, node, 0)
    dims, axis = shape(x), attribute(node, "axis", -1) % rank(x)
    if attribute(node, "opset", 13) < 13:
        x = g.reshape(x, [*dims[:axis], math.prod(dims[axis:])])
    return _quantized(g, node, g.reshape(g.op("Softmax", x, axis=axis), dims), 3)


@reads("QLinearReduceMean")
def reduce_mean(g: Editor, node: ir.Node) -> ir.Value:
    axes, keepdims = int64(attribute(node, "axes", [])), attribute(node, "keepdims", 1)
    return _quantized(g, node, g.op("ReduceMean", _real(g, node, 0), axes, keepdims=keepdims), 3)


@reads("QuantizeLinear", "DequantizeLinear")
def standard_twin(g: Editor, node: ir.Node) -> ir.Value:
    """These brought 16-bit and 4-bit types to opsets before 21."""
    return g.op(node.op_type, *node.inputs, **attributes(node))


def _plain(node: ir.Node) -> str:
    return node.op_type.removeprefix("QLinear")
