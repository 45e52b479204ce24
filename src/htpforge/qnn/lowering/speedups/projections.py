"""A layer whose result is only split up, as into queries, keys and values, becomes a layer for each part."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import Node
from htpforge.qnn.lowering.speedups.splice import Splice, integers


def one_for_each_part(s: Splice, layer: Node) -> None:
    reshape = s.only_reader(layer)
    split = s.only_reader(reshape) if reshape and reshape.type == "Reshape" else reshape
    if not (split and split.type == "Split"):
        return
    y, whole, axis = s.tensors[layer.outputs[0]], s.tensors[split.inputs[0]], integers(split, "axis")
    constants, parts = ([s.tensors[name] for name in names] for names in (layer.inputs[1:], split.outputs))
    if len(y.shape) != 2 or math.prod(whole.shape[:axis]) != y.shape[0] or not y.encoding:
        return
    if any(each.data is None or not each.encoding or each.encoding.block_size for each in constants):
        return
    if any(part.encoding != y.encoding for part in parts):
        return
    new = []
    bounds = pairwise(accumulate((math.prod(part.shape[axis:]) for part in parts), initial=0))
    for part, (start, end) in zip(parts, bounds, strict=True):
        inputs = [layer.inputs[0], *(_rows(s, name, slice(start, end)) for name in layer.inputs[1:])]
        flat = s.like(y.name, "part", shape=(y.shape[0], end - start))
        new += [
            replace(layer, name=s.draft.unique(layer.name), inputs=inputs, outputs=[flat]),
            s.node(split, "Reshape", [flat], part.name),
        ]
    s.put(split, *new)


def _rows(s: Splice, name: str, rows: slice) -> str:
    data, own = s.tensors[name].data, s.tensors[name].encoding
    assert data is not None and own
    cut = own if own.axis is None else Encoding.of(own.dtype, own.scale[rows], 0, 0)
    return s.like(name, "part", data=data[rows], encoding=cut)
