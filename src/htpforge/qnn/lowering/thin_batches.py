"""Factors for each image of an fp16 batch with few channels, as in a small squeeze-excite block.

The compiler gives every image the factors of the first. So they are spread over the columns before.
"""

from dataclasses import replace

import numpy as np

from htpforge.qnn.graph import DataType, Node
from htpforge.qnn.lowering.ops.elementwise import BINARY
from htpforge.qnn.lowering.speedups.splice import Splice, does

THIN_CHANNELS = 8


def with_all_columns(s: Splice, node: Node) -> None:
    whole = s.tensors[node.outputs[0]]
    if whole.dtype is not DataType.FLOAT_16 or len(whole.shape) != 4 or not does(node, "Mul"):
        return
    batch, _, columns, channels = whole.shape
    if batch == 1 or columns == 1 or channels > THIN_CHANNELS:
        return
    for index, name in enumerate(node.inputs):
        part = s.tensors[name]
        if part.shape != (batch, 1, 1, channels):
            continue
        zeros, before = np.zeros((1, 1, columns, 1), np.float16), []
        if part.data is None:
            spread = s.like(name, "columns", shape=(batch, 1, columns, channels))
            terms = name, s.constant(f"{name}_zeros", zeros, part.dtype, None)
            before.append(s.node(node, "ElementWiseBinary", terms, spread, operation=BINARY["Add"]))
        else:
            spread = s.constant(name, part.data + zeros, part.dtype, None)
        s.put(node, *before, replace(node, inputs=[*node.inputs[:index], spread, *node.inputs[index + 1 :]]))
