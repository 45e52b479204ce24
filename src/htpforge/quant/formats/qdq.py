"""Reading the grids of a QDQ model, ours or anyone's."""

from dataclasses import replace

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import name_of
from htpforge.model.encoding import Encoding
from htpforge.model.ops import QDQ
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.assign import Grids


def is_quantized(net: StaticModel) -> bool:
    return any(node.op in QDQ for node in net.nodes)


def grid_of(net: StaticModel, node: Node) -> Encoding:
    """The grid of a QuantizeLinear or DequantizeLinear."""
    integers = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
    fix = "Quantize with fixed 8- or 16-bit encodings, per tensor or channel, or start from the float model."
    if any(name and name not in net.constants for name in node.inputs[1:]):
        raise UserError(f"{node} computes its scale while it runs, which HTP cannot do.", fix)
    source, block_size = net.producer.get(node.inputs[0], node), node.attributes.get("block_size")
    is_constant = source.inputs[0] in net.constants and source.op in QDQ
    if block_size and not is_constant:
        raise UserError(f"{node} has an activation in blocks, which htpforge does not support.", fix)
    dtype = name_of(net.dtype(integers))
    if dtype not in ("uint8", "int8", "uint16", "int16", "int32", *("int4", "uint4") * is_constant):
        raise UserError(f"{node} uses {dtype}, which htpforge does not support.", fix)
    scales = net.constants[node.inputs[1]]
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise UserError(f"{node} has a scale that is not a positive number.", fix)
    axis = (
        node.attributes.get("axis", 1) % len(net.shape(integers)) if scales.size > 1 or block_size else None
    )
    return Encoding.of(dtype, scales, net.constants.get(node.input(2), 0), axis, block_size or None)


def read_grids(net: StaticModel) -> tuple[dict[str, Encoding], dict[str, Encoding]]:
    """The grids of the activations and of the constants. A graph output's is under that output's name."""
    activations: dict[str, Encoding] = {}
    constants: dict[str, Encoding] = {}
    for node in net.nodes:
        if node.op not in QDQ:
            continue
        grid, name = grid_of(net, node), node.inputs[0]
        if name in net.constants:
            constants[net.copies.get(name, name)] = grid
        elif node.op == "QuantizeLinear":
            results = [node.outputs[0], *(reader.outputs[0] for reader in net.readers[node.outputs[0]])]
            output = next((result for result in results if result in net.outputs), None)
            if output or not _is_conversion(net, name):
                activations.setdefault(output or name, grid)
        elif name not in net.producer or net.producer[name].op != "QuantizeLinear":
            activations.setdefault(name, grid)
    return activations, constants


def from_qdq(net: StaticModel) -> tuple[StaticModel, Grids]:
    """The inverse of `to_qdq`: the layers with float constants, and their grids.

    Its outputs are the tensors before they are rounded, which have other names.
    """
    plain, grids = net.copy(nodes=[]), Grids()
    passed: dict[str, tuple[str, Encoding]] = {}  # a Q's or DQ's result -> the tensor behind it, its grid
    for node in net.nodes:
        if node.op in QDQ:
            source, grid = passed.get(node.inputs[0], node.inputs)[0], grid_of(net, node)
            passed[node.outputs[0]] = source, grid
            if source not in net.constants:
                grids.tensors.setdefault(source, grid)
            continue
        inputs = []
        for name in node.inputs:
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
        plain.nodes.append(replace(node, inputs=inputs))
    plain.outputs = [passed[name][0] if name in passed else name for name in net.outputs]
    return plain, grids


def _is_conversion(net: StaticModel, name: str) -> bool:
    """Whether quantizing this tensor only changes an encoding that it has already, be it integers or fp16."""
    source = net.producer.get(name)
    if source and source.op == "Identity":
        before = net.producer.get(source.inputs[0])
        return bool(before and before.op not in QDQ)
    return bool(source and source.op == "DequantizeLinear")
