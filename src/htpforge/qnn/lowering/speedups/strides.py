"""16-bit convolutions with a stride, as ones without. At 8 bits that gains nothing."""

import numpy as np

from htpforge.qnn.graph import DataType, Node, Role
from htpforge.qnn.lowering.speedups.splice import Splice, integers

_MOST_CHANNELS, _FEWEST_TAPS = 4, 5


def thinned_first(s: Splice, node: Node) -> None:
    """A 1x1 convolution on a shortcut reads only some of the pixels, and a slice takes those."""
    (x, weights), y = map(s.tensors.__getitem__, node.inputs[:2]), s.tensors[node.outputs[0]]
    stride = integers(node, "stride")
    if weights.shape[:2] != (1, 1) or stride == [1, 1] or np.any(integers(node, "pad_amount")):
        return
    if x.dtype is not DataType.UFIXED_POINT_16 or len(s.readers[x.name]) < 2:
        return
    ranges = [[0, size, step] for size, step in zip(x.shape, (1, *stride, 1), strict=True)]
    thin = s.like(x.name, "thin", shape=(*y.shape[:3], x.shape[3]))
    s.put(
        node,
        s.node(node, "StridedSlice", [x.name], thin, ranges=np.array(ranges, np.int32)),
        s.node(node, "Conv2d", [thin, *node.inputs[1:]], y.name, **node.params | {"stride": [1, 1]}),
    )


def on_blocks(s: Splice, node: Node) -> None:
    """A large window on a picture reads blocks of pixels, a stride wide and high, as channels."""
    (x, weights), y = map(s.tensors.__getitem__, node.inputs[:2]), s.tensors[node.outputs[0]]
    (side, other), grid = integers(node, "stride"), weights.encoding
    if x.role is not Role.INPUT or x.dtype is not DataType.UFIXED_POINT_16:
        return
    if x.shape[3] > _MOST_CHANNELS or min(weights.shape[:2]) < _FEWEST_TAPS:
        return
    if side != other or side == 1 or x.shape[1] % side or x.shape[2] % side or weights.data is None:
        return
    if not grid or grid.bits != 8 or integers(node, "dilation") != [1, 1] or integers(node, "group") != 1:
        return
    blocks = np.array(x.shape[1:3]) // side
    before, taps = np.array(integers(node, "pad_amount"))[:, 0], np.array(weights.shape[:2])
    lead = -before % side
    size, start = -(-(lead + taps) // side), (before + lead) // side
    if (end := np.array(y.shape[1:3]) - 1 + size - blocks - start).min() < 0:
        return
    zeros = [*zip(lead, size * side - lead - taps, strict=True), (0, 0), (0, 0)]
    grown = np.pad(weights.data, zeros, constant_values=grid.zero_point[0])
    kernel = grown.reshape(size[0], side, size[1], -1).swapaxes(1, 2).reshape(*size, -1, y.shape[3])
    deep = s.like(x.name, "blocks", shape=(x.shape[0], *blocks.tolist(), kernel.shape[2]))
    window = {"stride": [1, 1], "pad_amount": np.stack([start, end], 1).tolist()}
    inputs = [deep, s.like(weights.name, "blocks", data=kernel), *node.inputs[2:]]
    s.put(
        node,
        s.node(node, "SpaceToDepth", [x.name], deep, block_size=[side, side], mode=0),
        s.node(node, "Conv2d", inputs, y.name, **node.params | window),
    )
