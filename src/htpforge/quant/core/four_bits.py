"""4-bit weights: which layers take them, and their grids."""

from dataclasses import replace

import numpy as np

from htpforge.model.encoding import BLOCK_STEPS, Encoding
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core import ops
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.scheme import Precision, Scheme

LEAST_INPUTS = 32
"""To each output channel. HTP pads fewer, so they would not shrink."""
_CLIPPINGS = np.linspace(1, 0.45, 12, dtype=np.float32)
_ROWS_AT_ONCE = 256


def takes_four_bits(net: StaticModel, node: Node, block_size: int) -> bool:
    """Grouped weights do not shrink, and blocks give noise in a window of more than one tap."""
    layer = Linear.of(net, node)
    if not layer or layer.groups > 1 or node.op == "ConvTranspose" or len(layer.weight_shape) > 4:
        return False
    inputs = net.constants[node.inputs[1]].size // layer.channels
    is_blockable = not block_size or (set(layer.weight_shape[2:]) <= {1} and inputs % block_size == 0)
    return is_blockable and inputs >= LEAST_INPUTS and layer.channels > 1


def with_four_bits(net: StaticModel, scheme: Scheme) -> Scheme:
    """The same scheme with 8 bits wherever it says 4, and `four_bits` for those that can have them."""

    def in_bytes(precision: Precision) -> Precision:
        return precision._replace(weights=8) if precision.weights == 4 else precision

    asked = [node for node in net.nodes if scheme.of(node).weights == 4 and ops.has_weights(net, node)]
    able = [node.name for node in asked if takes_four_bits(net, node, scheme.block_size)]
    if len(able) < len(asked):
        print(f"{len(asked) - len(able)} of {len(asked)} layers cannot have 4-bit weights, and keep 8.")
    layers = {name: in_bytes(precision) for name, precision in scheme.layers.items()}
    return replace(scheme, default=in_bytes(scheme.default), layers=layers, four_bits=frozenset(able))


def four_bit_grid(weights: np.ndarray, axis: int, block_size: int, least: np.ndarray | float) -> Encoding:
    """Clipped for the least squared error.

    `axis` is that of the output channels, `least` their finest unit.
    """
    rows = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
    blocks = rows.reshape(len(rows), -1, block_size or rows.shape[1])
    scales = np.concatenate(
        [_best(blocks[at : at + _ROWS_AT_ONCE]) for at in range(0, len(rows), _ROWS_AT_ONCE)]
    )
    floor = np.maximum(np.reshape(least, (-1, 1)) * 1.001, 1e-12)
    if not block_size:
        return Encoding.of("int4", np.maximum(scales, floor), 0, axis)
    units = np.maximum(scales.max(1, keepdims=True) / BLOCK_STEPS, floor).astype(np.float32)
    steps = np.clip(np.rint(scales / units + 0.1), 1, BLOCK_STEPS)
    np.put_along_axis(steps, scales.argmax(1, keepdims=True), BLOCK_STEPS, 1)  # It tells the channel's scale.
    spread = (steps * units).reshape(*steps.shape, *weights.shape[2:])
    return Encoding.of("int4", spread.swapaxes(0, axis), 0, 1 - axis, block_size)


def _best(blocks: np.ndarray) -> np.ndarray:
    full = np.maximum(np.maximum(blocks.max(2) / 7, blocks.min(2) / -8), 1e-12)
    steps, errors = blocks / full[..., None], []
    tried = _CLIPPINGS if blocks.shape[2] > 64 else _CLIPPINGS[:4]
    for share in tried:
        left = steps - np.clip(np.rint(steps / share), -8, 7) * share
        errors.append(np.einsum("cbi,cbi->cb", left, left))
    return full * tried[np.argmin(errors, 0)]
