"""The shape and the format that a model asks for each of its tensors."""

import numpy as np
from onnx import TensorProto, helper

from htpforge.model.arrays import name_of
from htpforge.model.ops import DEQUANTIZE, QUANTIZE, facts
from htpforge.model.static import Node, Shape, StaticModel
from htpforge.qnn.lowering.formats import Format, Unsupported, plain_format, quantized_format

CLAMPS = ("Relu", "Clip")


def shape_of(model: StaticModel, name: str) -> Shape:
    if not model.is_known(name):
        raise Unsupported(f"the shape of '{name}' is not known until the model runs")
    if 0 in model.shape(name):
        raise Unsupported(f"'{name}' is empty, and HTP has no empty tensors")
    return model.shape(name)


def dtype_of(model: StaticModel, name: str) -> np.dtype:
    shape_of(model, name)
    return model.dtype(name)


def past_rounding(model: StaticModel, name: str) -> str:
    """The tensor after a Q and DQ pair, if that pair alone reads this one."""
    quantize = model.only_reader(name)
    dequantize = quantize and quantize.op == QUANTIZE and model.only_reader(quantize.outputs[0])
    return dequantize.outputs[0] if dequantize and dequantize.op == DEQUANTIZE else name


def wanted_format(model: StaticModel, name: str) -> Format:
    """The format in which to produce a tensor: that of the QuantizeLinear it is bound for, if any."""
    readers = model.readers[name]
    if readers and all(node.op == QUANTIZE for node in readers):
        first = max((quantized_by(model, node) for node in readers), key=lambda format: format.bits)
        clamp = model.only_reader(rounded := past_rounding(model, name))
        is_running_sum = name in model.producer and model.producer[name].op == "CumSum"  # It needs its range.
        if clamp and clamp.op in CLAMPS and clamp.inputs[0] == rounded and not is_running_sum:
            later = wanted_format(model, clamp.outputs[0])
            if later.dtype is first.dtype and _within(later, first):
                return later
        return first
    reader = model.only_reader(name)
    if reader and facts(reader.op).passes_rounding and reader.inputs[0] == name:
        return wanted_format(model, reader.outputs[0])
    return plain_format(dtype_of(model, name))


def quantized_by(model: StaticModel, node: Node) -> Format:
    """The format of a QuantizeLinear's output."""
    if not all(name in model.constants for name in node.inputs[1:] if name):
        raise Unsupported("its scale and zero point must be constant")
    if name_of(dtype := steps_dtype(model, node)) in ("int4", "uint4"):
        raise Unsupported("HTP takes activations of 8 or 16 bits, not 4")
    zero_point = np.asarray(model.constants.get(node.input(2), 0), dtype)
    return quantized_format(model.constants[node.inputs[1]], zero_point)


def steps_dtype(model: StaticModel, node: Node) -> np.dtype:
    """The type of a QuantizeLinear's output."""
    if node.input(2):
        return dtype_of(model, node.inputs[2])
    return helper.tensor_dtype_to_np_dtype(node.attributes.get("output_dtype") or TensorProto.UINT8)


def _within(inner: Format, outer: Format) -> bool:
    return (
        inner.bounds[0] >= outer.bounds[0] - outer.scale and inner.bounds[1] <= outer.bounds[1] + outer.scale
    )
