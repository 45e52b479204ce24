"""Broadcasts over a few rows, such as a batch's position embedding, or one gate for a few heads.

Where the compiler folds the rows, an operand with one row no longer fits. So it is given all of them.
"""

from dataclasses import replace

import numpy as np

from htpforge.qnn.graph import Node
from htpforge.qnn.lowering.layouts import may_be_folded
from htpforge.qnn.lowering.speedups.splice import Splice, does


def with_all_rows(s: Splice, node: Node) -> None:
    whole = s.tensors[node.outputs[0]].shape
    if not may_be_folded(whole) or _is_mask(s, node):
        return
    for index, name in enumerate(node.inputs):
        part = s.tensors[name]
        if part.shape[-3:-1] != (1, whole[-2]):
            continue
        if part.data is None:
            rows = s.like(name, "rows", shape=(*part.shape[:-3], *whole[-3:-1], part.shape[-1]))
            before = [s.node(node, "Concat", [name] * whole[-3], rows, axis=len(part.shape) - 3)]
        else:
            rows = s.constant(name, np.repeat(part.data, whole[-3], -3), part.dtype, part.encoding)
            before = []
        s.put(node, *before, replace(node, inputs=[*node.inputs[:index], rows, *node.inputs[index + 1 :]]))


def _is_mask(s: Splice, node: Node) -> bool:
    """Attention's is large, and right as it is."""
    reader = s.only_reader(node)
    while reader and reader.type in ("Convert", "Reshape"):
        reader = s.only_reader(reader)
    return does(node, "Add") and reader is not None and reader.type == "Softmax"
