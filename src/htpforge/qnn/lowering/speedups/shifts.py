"""`x + c` before convolutions moves into their biases. Where they pad, x is first padded with -c.

An Add passes over the whole tensor, and a Pad writes only its border.
"""

from dataclasses import replace

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Node, Role, Scalar, Tensor
from htpforge.qnn.lowering.ops.shapes import PAD_SCHEMES
from htpforge.qnn.lowering.speedups.splice import Splice, does, integers
from htpforge.qnn.lowering.weights import LARGEST_BIAS, centred, channel_sums, mean_loss

_CONVOLUTIONS = ("Conv2d", "DepthWiseConv2d")


def leave_to_convolutions(s: Splice, add: Node) -> None:
    x, number = sorted(map(s.tensors.__getitem__, add.inputs), key=lambda each: each.data is not None)
    y, readers = s.tensors[add.outputs[0]], s.readers[add.outputs[0]]
    if not does(add, "Add") or number.data is None or number.data.size > 1:
        return
    if not (x.encoding and y.encoding and number.encoding) or (x.dtype, x.shape) != (y.dtype, y.shape):
        return
    if y.role is Role.OUTPUT or not all(_can_take_it(s, reader, y) for reader in readers):
        return
    steps = (number.data.item() - number.encoding.zero) * number.encoding.step / x.encoding.step
    (low, high), (least, most) = np.add(x.encoding.range, steps * x.encoding.step), y.encoding.range
    if (
        max(least - low, high - most) > 1.01 * y.encoding.step
    ):  # The sum's encoding stands for a Relu or Clip.
        return
    border = x.encoding.zero - round(steps)
    if not 0 <= border < 2**x.dtype.bits and any(np.any(integers(r, "pad_amount")) for r in readers):
        return
    biases = [_bias(s, reader, x, steps) for reader in readers]
    if any(np.abs(each).max() > LARGEST_BIAS for each in biases):
        return
    s.put(add)
    for reader, values in zip(readers, biases, strict=True):
        s.put(reader, *_on_the_source(s, reader, x, values, border))


def _can_take_it(s: Splice, node: Node, y: Tensor) -> bool:
    if node.type not in _CONVOLUTIONS:
        return False
    weights, bias = map(s.tensors.__getitem__, node.inputs[1:])
    if weights.data is None or not (weights.encoding and bias.encoding and y.encoding):
        return False
    return np.array_equal(bias.encoding.scale, y.encoding.scale * weights.encoding.scale)


def _bias(s: Splice, layer: Node, x: Tensor, steps: float) -> np.ndarray:
    y, weights, bias = map(s.tensors.__getitem__, layer.inputs)
    assert x.encoding and y.encoding and bias.data is not None
    ratio, share = y.encoding.step / x.encoding.step, steps * channel_sums(weights, 3)
    if x.dtype.bits == 8:
        return np.rint(bias.data * ratio + share)
    unit = 2**weights.dtype.bits
    in_effect = unit * np.trunc(bias.data / unit) - mean_loss(y, weights, 3)
    return centred(in_effect * ratio + share, x, weights, 3)


def _on_the_source(s: Splice, layer: Node, x: Tensor, values: np.ndarray, border: int) -> list[Node]:
    _, weights, bias = layer.inputs
    own = s.tensors[weights].encoding
    assert x.encoding and own
    scales = x.encoding.scale * own.scale
    encoding = Encoding.of("int32", scales, 0, 0 if scales.size > 1 else None)
    bias = s.like(bias, "shifted", data=values.astype(np.int32), encoding=encoding)
    if not np.any(amounts := integers(layer, "pad_amount")):
        return [replace(layer, inputs=[x.name, weights, bias])]
    table = [[0, 0], *amounts, [0, 0]]
    padded = s.like(
        x.name, "padded", shape=tuple(size + sum(pair) for size, pair in zip(x.shape, table, strict=True))
    )
    fill = {"scheme": PAD_SCHEMES["constant"], "pad_constant_value": Scalar(DataType.INT_32, border)}
    none = s.draft.param(f"{layer.name}_no_padding", [[0, 0], [0, 0]])
    return [
        s.node(layer, "Pad", [x.name], padded, pad_amount=table, **fill),
        replace(layer, inputs=[padded, weights, bias], params=layer.params | {"pad_amount": none}),
    ]
