"""Nodes that stay ONNX on the CPU: they come to opset 21, and get what shapes can be known."""

import contextlib

import numpy as np
import onnx
import onnx_ir as ir

from htpforge.graph import evaluate, opsets
from htpforge.graph.editor import Editor
from htpforge.graph.readers.registry import MICROSOFT
from htpforge.graph.values import IR_VERSION, OPSET, array, bodies, dtype, is_static, reads, shape
from htpforge.model.regions import graphs_in
from htpforge.runtime import cpu_session

_OPSETS = [onnx.helper.make_opsetid("", OPSET), onnx.helper.make_opsetid(MICROSOFT, 1)]
_SHAPED_BY_DATA = ("BeamSearch", "GreedySearch", "Sampling", "Unique", "Range", "Tokenizer", "RemovePadding")


def leave(g: Editor, node: ir.Node, opset: int) -> None:
    for inner in [inner for body in bodies(node) for inner in body.all_nodes()]:
        _adapt(g, inner, opset)
    if not _adapt(g, node, opset):
        return
    with contextlib.suppress(Exception):  # A type that is not known is left for ONNX Runtime to find.
        if bodies(node):
            _infer_control_flow(node)
        elif not node.domain:
            evaluate.infer(node)
        elif node.op_type not in _SHAPED_BY_DATA and all(map(is_static, reads(node))):
            _infer_by_running(node)


def _adapt(g: Editor, node: ir.Node, opset: int) -> bool:
    """Whether the node is still there."""
    g.look_at(node)
    if not node.domain and evaluate.schema(node.op_type) and (other := opsets.adapt(g, node, opset)):
        node.outputs[0].replace_all_uses_with(other, replace_graph_outputs=True)
        g.replace(node.outputs[0], other)
    return node.graph is not None


def _alone(node: ir.Node) -> onnx.ModelProto:
    outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name]
    inner = (value for body in bodies(node) for each in body.all_nodes() for value in each.inputs if value)
    outside = (value for value in (*reads(node), *inner) if not value.is_initializer())
    small = {v for v in outside if v.const_value is not None and v.const_value.size <= 64}
    inputs = [ir.serde.serialize_value(value) for value in reads(node) if value not in small]
    constants = [onnx.numpy_helper.from_array(np.asarray(array(value)), value.name) for value in small]
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "alone", inputs, outputs, constants)
    for body in graphs_in(
        graph.node[0]
    ):  # Shape inference does not look outside a body for axes and the like.
        body.initializer.extend(constants)
    return onnx.helper.make_model(graph, opset_imports=_OPSETS, ir_version=IR_VERSION)


def _infer_control_flow(node: ir.Node) -> None:
    """ONNX's rule for a Loop forgets the shapes of what it carries. They hold if one turn keeps them all."""
    graph = onnx.shape_inference.infer_shapes(_alone(node)).graph
    types = [output.type for output in graph.output]
    if node.op_type == "Loop":
        model, carried = _alone(node), [evaluate.type_proto(value) for value in node.inputs[2:] if value]
        for formal, start in zip(model.graph.node[0].attribute[0].g.input[2:], carried, strict=True):
            formal.type.CopyFrom(start)
        body = onnx.shape_inference.infer_shapes(model).graph.node[0].attribute[0].g
        if [output.type for output in body.output[1 : 1 + len(carried)]] == carried:
            types[: len(carried)] = carried
    for value, found in zip([value for value in node.outputs if value.name], types, strict=True):
        value.type = ir.serde.deserialize_type_proto_for_type(found)
        value.shape = ir.serde.deserialize_type_proto_for_shape(found)


def _infer_by_running(node: ir.Node) -> None:
    model = _alone(node)
    fed = {info.name for info in model.graph.input}
    feed = {
        str(v.name): np.zeros(shape(v), dtype(v)) if (known := array(v)) is None else known
        for v in reads(node)
        if v.name in fed
    }
    for value, data in zip(
        [v for v in node.outputs if v.name], cpu_session(model).run(None, feed), strict=True
    ):
        value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(data.dtype)), ir.Shape(data.shape)
