"""Transposed convolutions that end in a few channels run at the small size, and DepthToSpace comes last.

HTP works on 32 channels at once, so a large map with one channel wastes the other 31. Where the windows do
not overlap, each pixel's block of results can be that pixel's channels instead.
"""

from dataclasses import replace

import numpy as np

from htpforge.qnn.graph import Node
from htpforge.qnn.lowering.speedups.splice import Splice, integers

_MOST_CHANNELS = 32  # of the last tensor, with its blocks as channels
_LARGEST_BLOCK = 4


def stay_small(s: Splice, first: Node) -> None:
    chain, block, node = [], 1, first
    while (size := _block_of(s, node)) and block * size <= _LARGEST_BLOCK:
        chain.append(node)
        block *= size
        if (following := s.only_reader(node)) is None:
            break
        node = following
    if not chain or (result := s.tensors[chain[-1].outputs[0]]).shape[3] * block**2 > _MOST_CHANNELS:
        return
    if result.dtype.bits == 8 and sum(node.type == first.type for node in chain) == 1:  # That gains nothing.
        return
    source, done = first.inputs[0], 1
    small = s.tensors[source].shape[:3]
    for node in chain:
        size = _block_of(s, node)
        packed = s.like(
            node.outputs[0],
            "packed",
            shape=(*small, (done * size) ** 2 * s.tensors[node.outputs[0]].shape[3]),
        )
        new = (
            _layer(s, node, source, packed, done)
            if size > 1
            else replace(node, inputs=[source], outputs=[packed])
        )
        unpack = (
            [s.node(node, "DepthToSpace", [packed], result.name, block_size=[block] * 2, mode=0)]
            if node is chain[-1]
            else []
        )
        s.put(node, new, *unpack)
        source, done = packed, done * size


def _block_of(s: Splice, node: Node) -> int:
    """The side of the block that each pixel becomes; 0 if the node does not work pixel by pixel."""
    if node.type == "ElementWiseNeuron":
        return 1
    if node.type != "TransposeConv2d" or integers(node, "group") != 1:
        return 0
    weights = s.tensors[node.inputs[1]]
    size, is_plain = (
        weights.shape[0],
        not np.any([*np.ravel(integers(node, "pad_amount")), *integers(node, "output_padding")]),
    )
    tiles = list(weights.shape[:2]) == integers(node, "stride") == [size, size]
    return size if size > 1 and tiles and is_plain and weights.data is not None and weights.encoding else 0


def _layer(s: Splice, node: Node, source: str, result: str, done: int) -> Node:
    """As a 1x1 convolution between tensors whose channels are [row in the block, column, channel]."""
    weights, bias = map(s.tensors.__getitem__, node.inputs[1:])
    assert weights.data is not None and weights.encoding and bias.data is not None and bias.encoding
    size, _, inputs, outputs = weights.shape
    spread = np.full(
        (done, done, inputs, done, size, done, size, outputs), weights.encoding.zero, weights.data.dtype
    )
    for row, column in np.ndindex(done, done):
        spread[row, column, :, row, :, column] = weights.data.transpose(2, 0, 1, 3)
    count = (done * size) ** 2
    kernel = spread.reshape(1, 1, done * done * inputs, count * outputs)
    constants = [s.tiled(weights.name, kernel, count), s.tiled(bias.name, np.tile(bias.data, count), count)]
    window = {"stride": [1, 1], "dilation": [1, 1], "pad_amount": [[0, 0], [0, 0]]}
    return s.node(node, "Conv2d", [source, *constants], result, group=1, **window)
