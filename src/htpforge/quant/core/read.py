"""A static ONNX model, made ready for quantization."""

from dataclasses import replace

import onnx

from htpforge.errors import UserError
from htpforge.model.static import StaticModel


def read_model(model: onnx.ModelProto) -> StaticModel:
    """Each float constant gets one reader, so that it can be rescaled and rounded for that reader alone."""
    net = StaticModel.of(model)
    read = set(net.outputs)
    for position, node in enumerate(net.nodes):
        if unknown := [name for name in (*node.inputs, *node.outputs) if name and not net.is_known(name)]:
            raise UserError(
                f"tensor '{unknown[0]}' of {node} has no recorded type and shape.",
                "Put a stage with `uses: simplify` before this one.",
            )
        inputs = list(node.inputs)
        for index, name in enumerate(node.inputs):
            if name in read and net.is_float_constant(name):
                inputs[index] = net.add_constant(name, net.constants[name])
                net.copies[inputs[index]] = name
            read.add(name)
        net.nodes[position] = replace(node, inputs=inputs)
    return net
