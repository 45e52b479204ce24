"""Models that encode only a layer's inputs and weights, as Paddle's and TensorRT's quantizers leave them.

HTP runs a layer on integers only if its result has an encoding too. None of this needs samples.
"""

from dataclasses import replace

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.model.ops import DEQUANTIZE, QUANTIZE
from htpforge.model.static import Node, StaticModel
from htpforge.qnn.lowering.wanted import wanted_format
from htpforge.quant.core import ops
from htpforge.quant.core.assign import Grids
from htpforge.quant.core.grid import covering
from htpforge.quant.core.linear import Linear
from htpforge.quant.formats.export import to_qdq
from htpforge.quant.formats.qdq import grid_of


def completed(net: StaticModel) -> StaticModel | None:
    """None if no such layer lacks an encoding. The integer weights stay, but for their signs."""
    out, grids = net.copy(), Grids()
    changed: dict[Node, list[Node]] = {}
    for node in net.nodes:
        if not (found := _open_layer(net, node)):
            continue
        layer, source, weights, grid = found
        gain, bias, folded = _folded(net, layer, weights, grid)
        result = [node, *folded][-1].outputs[0]
        matrices = layer.matrices(weights) * gain.reshape(layer.groups, -1, 1)
        name = out.add_constant(f"{node.inputs[1]}_folded", layer.weights(matrices))
        grids.tensors[name] = grid
        if np.any(gain != 1):
            scales = np.maximum(grid.scale * np.abs(gain), 1e-30)
            grids.tensors[name] = Encoding.of(grid.dtype, scales, 0, ops.weight_axis(net, node))
        inputs = [node.inputs[0], name]
        if bias.any():
            inputs.append(out.add_constant(f"{name}_bias", bias.astype(np.float32)))
        changed |= {each: [] for each in folded} | {node: [replace(node, inputs=inputs, outputs=[result])]}
        if wanted_format(net, result).is_quantized:
            continue
        rounded = result
        if result in net.outputs:  # It stays a float.
            out.types[rounded := out.unused_name(f"{result}_sum")] = net.types[result]
            one = out.add_constant(f"{result}_one", np.ones((), np.float32))
            passing = Node(f"{node.name}/float", "Mul", [rounded, one], [result])
            changed[node] = [replace(node, inputs=inputs, outputs=[rounded]), passing]
        grids.tensors[rounded] = _result_grid(net, result, matrices, bias, source)
    if not changed:
        return None
    nodes = [new for node in net.nodes for new in changed.get(node, [node])]
    read = {*net.outputs, *(name for node in nodes for name in node.inputs)}
    return to_qdq(out.copy(n for n in nodes if n.op != DEQUANTIZE or n.outputs[0] in read), grids)


def _dequantized(net: StaticModel, name: str) -> tuple[np.ndarray | None, Encoding | None]:
    """A tensor's values, if it is constant, and its encoding, if it has one."""
    node = net.producer.get(name)
    if not node or node.op != DEQUANTIZE:
        return net.constants.get(name), None
    grid, integers, before = (
        grid_of(net, node),
        net.constants.get(node.inputs[0]),
        net.producer.get(node.inputs[0]),
    )
    if before and before.op == QUANTIZE and before.inputs[0] in net.constants:
        integers = grid.quantize(net.constants[before.inputs[0]])
    return None if integers is None else grid.dequantize(integers), grid


def _open_layer(net: StaticModel, node: Node) -> tuple[Linear, Encoding, np.ndarray, Encoding] | None:
    """The layer, the encoding of its input, its weights and their encoding."""
    if node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    (_, source), (weights, grid) = (_dequantized(net, name) for name in node.inputs[:2])
    if not source or not grid or weights is None or wanted_format(net, node.outputs[0]).is_quantized:
        return None
    constants = {
        name: values for name in node.inputs[1:] if (values := _dequantized(net, name)[0]) is not None
    }
    layer = Linear.of(replace(net, constants=constants), node)
    return (layer, source, weights, grid) if layer else None


def _folded(
    net: StaticModel, layer: Linear, weights: np.ndarray, grid: Encoding
) -> tuple[np.ndarray, np.ndarray, list[Node]]:
    """The gain and the bias of each channel, with the nodes after the layer that these take in."""
    node, axis = layer.node, ops.weight_axis(net, layer.node)
    own = _dequantized(net, node.input(2))[0]
    gain, bias = np.ones(layer.channels), np.zeros(layer.channels) + (0 if own is None else own)
    may_scale = grid.signed and not grid.zero_point.any() and axis is not None and grid.axis in (None, axis)
    may_turn = may_scale and grid.quantize(weights).min() > grid.limits[0]
    folded: list[Node] = []
    name = node.outputs[0]
    while (
        node.op != "MatMul"
        and (reader := net.only_reader(name))
        and (step := _affine(net, layer, reader, name))
    ):
        if (np.any(step[0] != 1) and not may_scale) or (np.any(step[0] < 0) and not may_turn):
            break
        gain, bias, name = gain * step[0], bias * step[0] + step[1], reader.outputs[0]
        folded.append(reader)
    return gain, bias, folded


def _affine(net: StaticModel, layer: Linear, node: Node, source: str) -> tuple[np.ndarray, np.ndarray] | None:
    """For a node that scales and shifts each channel of a layer's result."""
    known = [net.constants[name].astype(np.float64) for name in node.inputs if name in net.constants]
    if node.op == "BatchNormalization" and len(known) == 4 and layer.channel_axis == 1:
        gain = known[0] / np.sqrt(known[3] + node.attributes.get("epsilon", 1e-5))
        return gain, known[1] - known[2] * gain
    if node.op not in ("Add", "Mul") or len(known) != 1 or net.shape(node.outputs[0]) != net.shape(source):
        return None
    after = len(layer.output_shape) - layer.channel_axis
    if known[0].size != (known[0].shape[-after] if known[0].ndim >= after else 1):
        return None
    return (np.ones(1), known[0].ravel()) if node.op == "Add" else (known[0].ravel(), np.zeros(1))


def _result_grid(
    net: StaticModel, name: str, matrices: np.ndarray, bias: np.ndarray, source: Encoding
) -> Encoding:
    """16 bits over all that the layer can give. That adds far less noise than its 8-bit input has."""
    reader = net.only_reader(name)
    if reader and reader.op == "HardSwish" and (later := wanted_format(net, reader.outputs[0])).is_quantized:
        return covering(-3, max(later.bounds[1], 3), later.bits)  # HTP makes one op of the two.
    ends = [matrices * end for end in source.range]
    low, high = (pick(*ends).sum(2).ravel() + bias for pick in (np.minimum, np.maximum))
    return covering(float(low.min()), float(high.max()), 16)
