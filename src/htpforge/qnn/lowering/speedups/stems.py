"""The first layers of a large 8-bit picture, while they have few channels, take neighbouring pixels as one.

HTP works on 32 channels at once. In channel-last order, a row of pixels with 8 channels is also a row of a
quarter as many with 32, and a convolution over those has the same weights, among zeros.
"""

from dataclasses import replace

import numpy as np

from htpforge.qnn.graph import DataType, Node, Role, Tensor
from htpforge.qnn.lowering.speedups.splice import Splice, integers

_DEPTH = 32
_FEWEST_PIXELS = 80 * 80  # On smaller maps, taking the pixels apart again costs more than is saved.


def with_packed_pixels(s: Splice, first: Node) -> None:
    x, y = s.tensors[first.inputs[0]], s.tensors[first.outputs[0]]
    count, stride = min(4, _DEPTH // y.shape[3]), integers(first, "stride")[1]
    if x.role is not Role.INPUT or count not in (2, 4) or y.shape[1] * y.shape[2] < _FEWEST_PIXELS:
        return
    if x.shape[2] % (count * stride) or x.shape[3] * count * stride > _DEPTH or not _fits(s, first, count):
        return
    stem, made = [first], {y.name}
    for node in s.graph.nodes:
        reads = [name for name in node.inputs if s.tensors[name].data is None]
        if reads and made.issuperset(reads) and _fits(s, node, count) and _gains(s, node, count):
            stem.append(node)
            made.update(node.outputs)
    names = {node.name for node in stem}
    ends = [name for name in made if {reader.name for reader in s.readers[name]} - names]
    if len(ends) != 1 or not any(_has_window(s, node) for node in stem[1:]):
        return
    packed = {x.name: _packed(s, x, count * stride)}
    for node in stem:
        result = packed[node.outputs[0]] = _packed(s, s.tensors[node.outputs[0]], count)
        new = replace(node, inputs=[packed.get(name, name) for name in node.inputs], outputs=[result])
        s.put(
            node,
            *([s.node(node, "Reshape", [x.name], packed[x.name])] if node is first else []),
            _layer(s, node, new, count) if "Conv" in node.type else new,
            s.node(node, "Reshape", [result], node.outputs[0]),
        )


def _fits(s: Splice, node: Node, count: int) -> bool:
    (x, *others), y = map(s.tensors.__getitem__, node.inputs), s.tensors[node.outputs[0]]
    if not (x.dtype is y.dtype is DataType.UFIXED_POINT_8) or len(y.shape) != 4 or y.shape[2] % count:
        return False
    if node.type in ("ElementWiseNeuron", "ElementWiseBinary"):
        return all(t.shape == y.shape if t.data is None else t.data.size == 1 for t in (x, *others))
    if node.type not in ("Conv2d", "DepthWiseConv2d") or any(t.data is None for t in others):
        return False
    own = others[0].encoding
    is_plain = integers(node, "group") == 1 if node.type == "Conv2d" else x.shape[3] == y.shape[3]
    return is_plain and own is not None and own.bits == 8 and not own.block_size


def _gains(s: Splice, node: Node, count: int) -> bool:
    if "Conv" not in node.type:
        return True
    x, y = s.tensors[node.inputs[0]], s.tensors[node.outputs[0]]
    is_scaling = node.type == "DepthWiseConv2d" and not _has_window(s, node)
    is_narrow = x.shape[3] * count <= _DEPTH and y.shape[3] <= _DEPTH
    return integers(node, "stride") == [1, 1] and x.shape[2] == y.shape[2] and (is_narrow or is_scaling)


def _has_window(s: Splice, node: Node) -> bool:
    return "Conv" in node.type and s.tensors[node.inputs[1]].shape[:2] != (1, 1)


def _packed(s: Splice, x: Tensor, count: int) -> str:
    return s.like(x.name, "packed", shape=(*x.shape[:2], x.shape[2] // count, x.shape[3] * count))


def _layer(s: Splice, old: Node, new: Node, count: int) -> Node:
    x, weights, bias = map(s.tensors.__getitem__, old.inputs)
    assert weights.data is not None and weights.encoding and bias.data is not None
    data, zero = weights.data, weights.encoding.zero_point[0]
    biases = s.tiled(bias.name, np.tile(bias.data, count), count)
    if old.type == "DepthWiseConv2d" and not _has_window(s, old):
        return replace(
            new, inputs=[new.inputs[0], s.tiled(weights.name, np.tile(data, count), count), biases]
        )
    if old.type == "DepthWiseConv2d":
        data = np.where(np.eye(x.shape[3], dtype=bool), data, zero).astype(data.dtype)
    stride, dilation, (rows, (left, _)) = (integers(old, key) for key in ("stride", "dilation", "pad_amount"))
    height, width, inputs, outputs = data.shape
    # For each pixel of a result and each tap, the packed pixel that it reads, and the place in that.
    columns = np.add.outer(stride[1] * np.arange(count), dilation[1] * np.arange(width)) - left
    pixel, place = np.divmod(columns, count * stride[1])
    lost = s.tensors[new.inputs[0]].shape[2] - s.tensors[new.outputs[0]].shape[2]
    low, high = min(int(pixel.min()), 0), max(int(pixel.max()), lost)
    kernel = np.full((height, high - low + 1, count * stride[1], inputs, count, outputs), zero, data.dtype)
    for own, tap in np.ndindex(columns.shape):
        kernel[:, pixel[own, tap] - low, place[own, tap], :, own] = data[:, tap]
    spread = s.tiled(weights.name, kernel.reshape(height, high - low + 1, -1, count * outputs), count)
    window = {
        "stride": [stride[0], 1],
        "dilation": [dilation[0], 1],
        "pad_amount": [rows, [-low, high - lost]],
    }
    return s.node(old, "Conv2d", [new.inputs[0], spread, biases], new.outputs[0], group=1, **window)
