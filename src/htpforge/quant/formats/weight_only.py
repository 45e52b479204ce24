"""Models whose weights alone are quantized, as MatMulNBits and ONNX Runtime's 4-bit quantizer leave them."""

import warnings
from dataclasses import replace

import numpy as np

from htpforge.errors import BuildWarning, some
from htpforge.model.encoding import BLOCK_SIZES, BLOCK_STEPS, Encoding
from htpforge.model.ops import DEQUANTIZE, QDQ
from htpforge.model.static import StaticModel
from htpforge.quant.core import ops
from htpforge.quant.core.four_bits import takes_four_bits
from htpforge.quant.core.scheme import Scheme
from htpforge.quant.formats.qdq import grid_of

LEAST_DB = 30
"""What must be left of the weights when their blocks' scales are rounded to HTP's. 4 bits keep about 20."""


def has_narrow_weights_only(net: StaticModel) -> bool:
    """Whether no activation is quantized, and some weights have 4 bits or blocks."""
    nodes = [node for node in net.nodes if node.op in QDQ]
    only = all(node.op == DEQUANTIZE and node.inputs[0] in net.constants for node in nodes)
    return only and any(grid.bits == 4 or grid.block_size for grid in (grid_of(net, node) for node in nodes))


def restored(net: StaticModel) -> tuple[StaticModel, dict[str, Encoding]]:
    """With float weights, and the grids that they had."""
    plain, grids = net.copy(node for node in net.nodes if node.op != DEQUANTIZE), {}
    for node in (node for node in net.nodes if node.op == DEQUANTIZE):
        grid = grids[node.outputs[0]] = grid_of(net, node)
        plain.constants[node.outputs[0]] = grid.dequantize(net.constants[node.inputs[0]])
        del plain.types[node.outputs[0]]
    return plain, grids


def with_own_grids(net: StaticModel, scheme: Scheme, grids: dict[str, Encoding]) -> Scheme:
    """Each layer keeps its 4-bit grid, or the nearest that HTP has. If none is near, it gets 8 bits."""
    kept, moved, widened = {}, [], []
    for node in (node for node in net.nodes if ops.has_weights(net, node)):
        if not (own := grids.get(net.copies.get(name := node.inputs[1], name))):
            continue
        weights, axis = net.constants[name], ops.weight_axis(net, node)
        grid = _nearest(own, weights.shape, axis) if own.bits == 4 and axis is not None else None
        if grid and takes_four_bits(net, node, grid.block_size or 0):
            noise, signal = (
                np.square(x, dtype=np.float64).sum() for x in (grid.round(weights) - weights, weights)
            )
            if noise <= signal / 10 ** (LEAST_DB / 10):
                kept[name] = grid
                moved += [str(node)] * bool(noise > 1e-9 * signal)
                continue
        widened.append(str(node))
    for nodes, text in (
        (moved, "The scales of the blocks of {} are rounded to LPBQ, the one kind that HTP has."),
        (widened, "HTP has nothing near the weights' encoding in {}, so those get 8 bits for each channel."),
    ):
        if nodes:
            warnings.warn(text.format(some(nodes)), BuildWarning, stacklevel=2)
    return replace(scheme, grids=kept)


def _nearest(own: Encoding, shape: tuple[int, ...], axis: int) -> Encoding | None:
    if not own.block_size:
        return (
            Encoding.of("int4", np.broadcast_to(own.scale, shape[axis]), 0, axis)
            if own.axis in (None, axis)
            else None
        )
    size = max((each for each in BLOCK_SIZES if own.block_size % each == 0), default=0)
    if not size or own.axis is None or own.axis + axis != 1 or shape[own.axis] % size:
        return None
    scales = own.scale.take(np.arange(0, shape[own.axis], size) // own.block_size, own.axis)
    units = scales.max(own.axis, keepdims=True) / BLOCK_STEPS
    return Encoding.of("int4", np.rint(scales / units).clip(1) * units, 0, own.axis, size)
