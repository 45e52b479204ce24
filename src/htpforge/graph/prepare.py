"""From a model as it was saved to a sound graph with the inputs and outputs that were asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from htpforge.errors import UserError
from htpforge.graph import interface
from htpforge.graph.editor import Editor, MappedTensor, set_contents
from htpforge.graph.values import IR_VERSION, OPSET, attribute, describe, operands, set_attribute
from htpforge.model.weights import array_at

_OLDEST_OPSET = 11
_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def prepare(
    proto: onnx.ModelProto,
    label: str,
    shapes: interface.Shapes,
    outputs: Sequence[str],
    values: Mapping[str, Any],
) -> tuple[ir.Model, onnx.ModelProto]:
    """The model, sorted and cut, with fixed input shapes and unique names; and a copy to compare with."""
    try:
        model = _read(proto, label)
        interface.check_names(model.graph, "shapes", shapes)
        interface.pin(model.graph, values, shapes)
        if outputs:
            interface.cut(model, outputs)
        interface.drop_unused(model)
        _check_wiring(model.graph)
        _forget_types(model.graph)
        interface.fix_shapes(model.graph, shapes)
        _widen_half_floats(model.graph)
        return model, ir.to_proto(model)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can trip the readers in any way
        raise UserError(
            f"{label} is not a valid ONNX model: {_cause(error)}", "Export or download it again."
        ) from None


def _cause(error: BaseException) -> str:
    if error.__cause__ is not None:
        return _cause(error.__cause__)
    return (
        str(error).strip().split("\n")[0].partition(" Original declaration")[0][:200] or type(error).__name__
    )


def _read(proto: onnx.ModelProto, label: str) -> ir.Model:
    opset = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), OPSET)
    if opset > onnx.defs.onnx_opset_version():
        raise UserError(
            f"{label} uses opset {opset}, but the installed onnx knows only up to "
            f"{onnx.defs.onnx_opset_version()}.",
            f"Upgrade the onnx package, or export the model at opset {OPSET}.",
        )
    if opset < _OLDEST_OPSET:
        proto, opset = _convert_old(proto, label, opset), _OLDEST_OPSET
    if proto.graph.sparse_initializer:
        raise UserError(f"{label} has sparse weights, which are not supported.", "Export it with dense ones.")
    model = ir.serde.deserialize_model(proto)
    # What IR versions after 10 added are types that HTP lacks, and hints for running on several devices.
    model.ir_version = IR_VERSION
    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports[""] = opset
    if model.functions:
        common.InlinePass()(model)
    graph = model.graph
    for value in [value for value in graph.inputs if value.const_value is not None]:
        graph.inputs.remove(value)
    read_weights(graph)
    graph.sort()
    _name_nodes(graph)
    return model


def _convert_old(proto: onnx.ModelProto, label: str, opset: int) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError):
        raise UserError(
            f"{label} uses opset {opset}, and onnx cannot convert it to {_OLDEST_OPSET}.",
            f"Export the model at opset {_OLDEST_OPSET} or later.",
        ) from None


def read_weights(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        _read_weights(value)


def _read_weights(value: ir.Value) -> None:
    assert value.const_value is not None
    if isinstance(value.const_value, ir.ExternalTensor):
        if not (location := str(value.const_value.location)).startswith("#"):
            raise ValueError(f"the external data of {value.name} was not loaded")
        set_contents(value, array_at(location), large=True)
        return
    try:
        set_contents(value, value.const_value.numpy(), large=False)
    except (ValueError, TypeError):
        raise ValueError(f"the data of {value.name} does not fit its type and shape") from None


def _name_nodes(graph: ir.Graph) -> None:
    seen: set[str] = set()
    for node in graph:
        name = node.name or f"{node.op_type}_{len(seen)}"
        while name in seen:
            name += "_"
        seen.add(name)
        node.name = name


def _check_wiring(graph: ir.Graph) -> None:
    def undefined(value: ir.Value) -> bool:
        return value.producer() is None and value.const_value is None and not value.is_graph_input()

    for node in graph.all_nodes():
        for value in filter(undefined, operands(node)):
            raise ValueError(f"{describe(node)} reads {value.name}, which nothing makes")
    for value in filter(undefined, graph.outputs):
        raise ValueError(f"nothing makes its output {value.name}")
    for value in graph.inputs:
        if not value.name or value.type is None:
            raise ValueError(f"input {value.name!r} has no name or no type")


def _forget_types(graph: ir.Graph) -> None:
    """Recorded shapes are often stale, or hold for other input sizes."""
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
            if not value.is_graph_output() or value.dtype in _HALF:
                value.type = None


def _widen_half_floats(graph: ir.Graph) -> None:
    """Compute in float32, as the float reference should. Inputs keep their type, behind a Cast."""
    for node in graph.all_nodes():
        for value in operands(node):
            if value.const_value is not None and value.const_value.dtype in _HALF:
                wide = value.const_value.numpy().astype(np.float32)
                set_contents(value, wide, isinstance(value.const_value, MappedTensor))
        tensor = attribute(node, "value")
        if getattr(tensor, "dtype", None) in _HALF:
            set_attribute(node, "value", ir.Tensor(tensor.numpy().astype(np.float32)))
        if node.op_type == "Cast" and attribute(node, "to") in _HALF:
            set_attribute(node, "to", int(ir.DataType.FLOAT))
    for value in [value for value in graph.inputs if value.dtype in _HALF and value.uses()]:
        readers = value.uses()
        g = Editor(graph)
        g.look_at(graph[0])
        cast = g.op("Cast", value, to=int(ir.DataType.FLOAT))
        for reader, index in readers:
            reader.replace_input_with(index, cast)
