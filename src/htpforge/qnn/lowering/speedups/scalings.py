"""An 8-bit feature map times or plus a constant for each channel becomes a 1x1 depthwise convolution.

That runs on the matrix unit, in the layout that the layers around it have.
"""

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Node, Role, Tensor
from htpforge.qnn.lowering.speedups.splice import Splice, does
from htpforge.qnn.lowering.weights import LARGEST_BIAS

_WEIGHT = 64  # A power of two, so that a sum on its input's grid stays exact.
_FEWEST_PIXELS = 64
_RATIOS = 2**-16, 2**-2  # Of a product's step to the output's. HTP is rough or wrong beyond them.


def as_depthwise(s: Splice, node: Node) -> None:
    if not (found := _operands(s, node)) or not _is_feature_map(s, found[0].name):
        return
    (x, values), y = found, s.tensors[node.outputs[0]]
    if any(other and _operands(s, other) for other in (s.makers.get(x.name), s.only_reader(node))):
        return  # The compiler joins two such ops, and two layers would round twice.
    if any(reader.type == "Transpose" for reader in s.readers[y.name]):
        return  # On v68 that may not compile.
    gain, shift = (values, 0 * values) if does(node, "Mul") else (np.ones_like(values), values)
    assert x.encoding and y.encoding
    scales = (np.abs(gain) / _WEIGHT).astype(np.float32)
    products = x.encoding.scale * scales
    if products.min() < _RATIOS[0] * y.encoding.step or products.max() > _RATIOS[1] * y.encoding.step:
        return
    if np.abs(biases := np.rint(shift / products)).max() > LARGEST_BIAS:
        return
    kernel = _WEIGHT * np.sign(gain).reshape(1, 1, 1, -1)
    constants = [
        s.constant(f"{y.name}_gain", kernel, DataType.SFIXED_POINT_8, Encoding.of("int8", scales, 0, 3)),
        s.constant(f"{y.name}_shift", biases, DataType.SFIXED_POINT_32, Encoding.of("int32", products, 0, 0)),
    ]
    window = {"stride": [1, 1], "dilation": [1, 1], "pad_amount": [[0, 0], [0, 0]]}
    s.put(node, s.node(node, "DepthWiseConv2d", [x.name, *constants], y.name, **window))


def _operands(s: Splice, node: Node) -> tuple[Tensor, np.ndarray] | None:
    """The map, and the constant's value for each of its channels."""
    if not does(node, "Add", "Mul"):
        return None
    x, other = sorted(map(s.tensors.__getitem__, node.inputs), key=lambda each: each.data is not None)
    y = s.tensors[node.outputs[0]]
    if other.data is None or not other.encoding or other.data.size != other.shape[-1]:
        return None
    if not (x.dtype is y.dtype is DataType.UFIXED_POINT_8 and x.shape == y.shape and len(x.shape) == 4):
        return None
    if y.role is Role.OUTPUT or x.shape[1] * x.shape[2] < _FEWEST_PIXELS or x.shape[3] == 1:
        return None
    values = other.encoding.dequantize(other.data).astype(np.float64)
    return x, np.broadcast_to(values.ravel(), x.shape[3])


def _is_feature_map(s: Splice, name: str) -> bool:
    while (node := s.makers.get(name)) and node.type in ("ElementWiseBinary", "ElementWiseNeuron"):
        name = max(node.inputs, key=lambda each: (each in s.makers, np.prod(s.tensors[each].shape)))
    return node is not None and node.type in ("Conv2d", "DepthWiseConv2d")
