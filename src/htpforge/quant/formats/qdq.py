"""Reading the grids of a QDQ model, ours or anyone's."""

import numpy as np
from onnx import NodeProto, helper

from htpforge.errors import UserError
from htpforge.quant.core.assign import Grids
from htpforge.quant.core.grid import Grid
from htpforge.quant.core.net import Net, attribute, describe, edited, operand

QDQ = ("QuantizeLinear", "DequantizeLinear")


def is_quantized(net: Net) -> bool:
    return any(node.op_type in QDQ for node in net.nodes)


def grid_of(net: Net, node: NodeProto) -> Grid:
    """The grid of a QuantizeLinear or DequantizeLinear."""
    integers = node.output[0] if node.op_type == "QuantizeLinear" else node.input[0]
    fix = "Quantize with fixed 8- or 16-bit encodings, per tensor or channel, or start from the float model."
    if any(name and name not in net.constants for name in node.input[1:]):
        raise UserError(f"{describe(node)} computes its scale while it runs, which HTP cannot do.", fix)
    if attribute(node, "block_size", 0):
        raise UserError(f"{describe(node)} is quantized in blocks, which htpforge does not support.", fix)
    dtype = helper.tensor_dtype_to_np_dtype(net.info(integers).type.tensor_type.elem_type).name
    if dtype not in ("uint8", "int8", "uint16", "int16", "int32"):
        raise UserError(f"{describe(node)} uses {dtype}, which htpforge does not support.", fix)
    scales = net.constants[node.input[1]]
    if not np.all(np.isfinite(scales) & (scales > 0)):
        raise UserError(f"{describe(node)} has a scale that is not a positive number.", fix)
    axis = attribute(node, "axis", 1) % len(net.shape(integers)) if scales.size > 1 else None
    return Grid.of(dtype, scales, net.constants.get(operand(node, 2), 0), axis)


def read_grids(net: Net) -> tuple[dict[str, Grid], dict[str, Grid]]:
    """The grids of the activations and of the constants. A graph output's is under that output's name."""
    activations: dict[str, Grid] = {}
    constants: dict[str, Grid] = {}
    for node in net.nodes:
        if node.op_type not in QDQ:
            continue
        grid, name = grid_of(net, node), node.input[0]
        if name in net.constants:
            constants[net.copies.get(name, name)] = grid
        elif node.op_type == "QuantizeLinear":
            results = [node.output[0], *(reader.output[0] for reader in net.readers[node.output[0]])]
            output = next((result for result in results if result in net.outputs), None)
            if output or not _is_conversion(net, name):
                activations.setdefault(output or name, grid)
        elif name not in net.writer or net.writer[name].op_type != "QuantizeLinear":
            activations.setdefault(name, grid)
    return activations, constants


def from_qdq(net: Net) -> tuple[Net, Grids]:
    """The inverse of `to_qdq`: the layers with float constants, and their grids. The net has no outputs."""
    plain, grids = net.copy(nodes=[]), Grids()
    plain.outputs = []
    passed: dict[str, tuple[str, Grid]] = {}  # the result of a Q or DQ -> the tensor behind it, and its grid
    for node in net.nodes:
        if node.op_type in QDQ:
            source, grid = passed.get(node.input[0], node.input)[0], grid_of(net, node)
            passed[node.output[0]] = source, grid
            if source not in net.constants:
                grids.tensors.setdefault(source, grid)
            continue
        inputs = []
        for name in node.input:
            if name in passed:
                name, grid = passed[name]
                if name in net.constants:  # each reader gets its own, since layers may share one
                    values = net.constants[name]
                    name = plain.add_constant(
                        name, values if values.dtype.kind == "f" else grid.dequantize(values)
                    )
                    grids.tensors[name] = grid
                elif grid != grids.tensors[name]:
                    grids.reads[node.name, name] = grid
            inputs.append(name)
        plain.nodes.append(edited(node, inputs))
    return plain, grids


def _is_conversion(net: Net, name: str) -> bool:
    """Whether quantizing this tensor only changes an encoding that it has already, be it integers or fp16."""
    source = net.writer.get(name)
    if source and source.op_type == "Identity":
        before = net.writer.get(source.input[0])
        return bool(before and before.op_type not in QDQ)
    return bool(source and source.op_type == "DequantizeLinear")
