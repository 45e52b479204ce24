"""A masked logit gets the lowest value of its encoding, in place of one far under its row's minimum.

That is no higher, so its weight is nothing all the same. The minimum of a row is slow, at 16 bits very slow.
"""

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Node, Role
from htpforge.qnn.lowering.ops.elementwise import BINARY
from htpforge.qnn.lowering.speedups.splice import Splice, does, integers

_LEAST_MARGIN = 16  # exp(-16) is under a step of 16-bit probabilities.


def without_row_minimum(s: Splice, select: Node) -> None:
    (condition, floor, x), y = select.inputs, s.tensors[select.outputs[0]]
    softmax, add = s.only_reader(select), s.makers.get(floor)
    if not (softmax and softmax.type == "Softmax" and add and does(add, "Add") and y.encoding):
        return
    least, margin = sorted(map(s.tensors.__getitem__, add.inputs), key=lambda each: each.data is not None)
    search = s.makers.get(least.name)
    if not (search and search.type == "ReduceMin" and search.inputs == [x] and s.tensors[x].dtype is y.dtype):
        return
    if margin.data is None or not margin.encoding or integers(search, "axes") != [integers(softmax, "axis")]:
        return
    if margin.encoding.dequantize(margin.data).max() > -_LEAST_MARGIN:
        return
    if s.tensors[x].shape != y.shape or least.shape[:-1] != y.shape[:-1]:
        return
    places, grid, operation = s.tensors[condition], y.encoding, "Min"
    low, high = grid.limits
    if y.dtype is DataType.UFIXED_POINT_16 and (own := s.tensors[x].encoding):
        # At 16 bits a Min is slow. A sum that falls under the encoding stops at its lowest value too.
        grid, operation = Encoding.of("uint16", (own.range[1] - grid.range[0]) / (high - 256), high), "Add"
    if places.role is Role.CONSTANT:
        assert places.data is not None
        limits, before = s.constant(f"{y.name}_limits", np.where(places.data, low, high), y.dtype, grid), []
    else:
        ends = [s.constant(f"{y.name}_end", np.array([end]), y.dtype, grid) for end in (low, high)]
        limits = s.like(y.name, "limits", shape=places.shape, encoding=grid)
        before = [s.node(select, "ElementWiseSelect", [condition, *ends], limits)]
    masked = s.node(select, "ElementWiseBinary", [x, limits], y.name, operation=BINARY[operation])
    s.put(select, *before, masked)
