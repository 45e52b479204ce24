"""An ONNX model, indexed for lowering."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from htpforge.graph.views import Shape
from htpforge.qnn.lowering.formats import Format, Unsupported, plain_format, quantized_format

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
CLAMPS = ("Relu", "Clip")
ORDER_KEEPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool", *CLAMPS)
"""Ops that give the same result whether their input or their output is rounded.

Identity is left out: it is how a model says that the node before a QuantizeLinear runs in fp16.
"""


@dataclass(eq=False)
class Step:
    """An ONNX node. An optional input that is left out has an empty name."""

    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.op} '{self.name}'"


class Model:
    def __init__(self, proto: onnx.ModelProto) -> None:
        graph = proto.graph
        self.constants = {tensor.name: _array(tensor) for tensor in graph.initializer}
        self.steps: list[Step] = []
        for step in map(_step, graph.node):
            if step.op == "Constant" and "value" in step.attributes:
                self.constants[step.outputs[0]] = step.attributes["value"]
            else:
                self.steps.append(step)
        self.inputs = [info.name for info in graph.input if info.name not in self.constants]
        self.outputs = [info.name for info in graph.output]
        self._zero_types = {t.name: t.data_type for t in graph.initializer if t.data_type in _NARROW}
        self.types = _types(graph)
        computed = (step for step in self.steps if step.op not in (QUANTIZE, DEQUANTIZE))
        if any(name and name not in self.types for step in computed for name in step.outputs):
            self.types = _types(onnx.shape_inference.infer_shapes(proto, data_prop=True).graph)
        self.index()

    def index(self) -> None:
        """To be called again after `steps` changes."""
        self.producers = {name: step for step in self.steps for name in step.outputs}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            for name in dict.fromkeys(step.inputs):
                self.readers[name].append(step)

    def shape(self, name: str) -> Shape:
        if name not in self.types:
            raise Unsupported(f"the shape of '{name}' is not known until the model runs")
        if 0 in self.types[name][0]:
            raise Unsupported(f"'{name}' is empty, and HTP has no empty tensors")
        return self.types[name][0]

    def dtype(self, name: str) -> np.dtype:
        self.shape(name)
        return self.types[name][1]

    def is_used(self, name: str) -> bool:
        return bool(name) and (name in self.outputs or bool(self.readers[name]))

    def sole_reader(self, name: str) -> Step | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 and name not in self.outputs else None

    def past_rounding(self, name: str) -> str:
        """The tensor after a Q and DQ pair, if that pair alone reads this one."""
        quantize = self.sole_reader(name)
        dequantize = quantize and quantize.op == QUANTIZE and self.sole_reader(quantize.outputs[0])
        return dequantize.outputs[0] if dequantize and dequantize.op == DEQUANTIZE else name

    def wanted(self, name: str) -> Format:
        """The format in which to produce a tensor: that of the QuantizeLinear it is bound for, if any."""
        readers = self.readers[name]
        if readers and all(step.op == QUANTIZE for step in readers):
            first = max(map(self.format_of, readers), key=lambda format: format.bits)
            clamp = self.sole_reader(self.past_rounding(name))
            if clamp and clamp.op in CLAMPS and clamp.inputs[0] == self.past_rounding(name):
                later = self.wanted(clamp.outputs[0])
                if later.dtype is first.dtype and _within(later, first):
                    return later
            return first
        reader = self.sole_reader(name)
        if reader and reader.op in ORDER_KEEPING and reader.inputs[0] == name:
            return self.wanted(reader.outputs[0])
        return plain_format(self.dtype(name))

    def format_of(self, step: Step) -> Format:
        """The format of a QuantizeLinear's output."""
        if not all(name in self.constants for name in step.inputs[1:] if name):
            raise Unsupported("its scale and zero point must be constant")
        if self.step_limits(step):
            raise Unsupported("HTP takes activations of 8 or 16 bits, not 4")
        zero_point = self.constants[step.inputs[2]] if any(step.inputs[2:]) else 0
        return quantized_format(
            self.constants[step.inputs[1]], np.asarray(zero_point, self.quantized_dtype(step))
        )

    def quantized_dtype(self, step: Step) -> np.dtype:
        """The type of a QuantizeLinear's output."""
        if any(step.inputs[2:]):
            return self.constants[step.inputs[2]].dtype
        if limits := self.step_limits(step):
            return np.dtype(np.int8 if limits[0] else np.uint8)
        return np.dtype(
            helper.tensor_dtype_to_np_dtype(step.attributes.get("output_dtype") or onnx.TensorProto.UINT8)
        )

    def step_limits(self, step: Step) -> tuple[int, int] | None:
        """The range of a QuantizeLinear to 4 bits, whose values are held in 8 here."""
        named = self._zero_types.get(step.inputs[2]) if len(step.inputs) > 2 else None
        return _NARROW.get(named or step.attributes.get("output_dtype", 0))


_NARROW: dict[int, tuple[int, int]] = {onnx.TensorProto.INT4: (-8, 7), onnx.TensorProto.UINT4: (0, 15)}


def _within(inner: Format, outer: Format) -> bool:
    return (
        inner.bounds[0] >= outer.bounds[0] - outer.scale and inner.bounds[1] <= outer.bounds[1] + outer.scale
    )


def _array(tensor: onnx.TensorProto) -> np.ndarray:
    array = numpy_helper.to_array(tensor)
    if tensor.data_type in _NARROW:
        return array.astype(np.int8 if tensor.data_type == onnx.TensorProto.INT4 else np.uint8)
    return array


def _step(node: onnx.NodeProto) -> Step:
    standard = node.domain in ("", "ai.onnx") or node.op_type in (QUANTIZE, DEQUANTIZE)
    attributes = {
        attribute.name: _plain(helper.get_attribute_value(attribute)) for attribute in node.attribute
    }
    op = node.op_type if standard else f"{node.domain}.{node.op_type}"
    return Step(node.name or node.output[0], op, list(node.input), list(node.output), attributes)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _types(graph: onnx.GraphProto) -> dict[str, tuple[Shape, np.dtype]]:
    """Of the tensors whose shape is static."""
    types = {}
    for info in (*graph.value_info, *graph.output, *graph.input):
        tensor = info.type.tensor_type
        dims = tensor.shape.dim
        if tensor.HasField("shape") and all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            types[info.name] = (tuple(dim.dim_value for dim in dims), dtype)
    return types
