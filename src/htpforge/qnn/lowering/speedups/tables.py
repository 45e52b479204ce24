"""A large 16-bit table becomes two of 8 bits, for the high and the low bytes.

For indices that the graph computes, HTP reads all of a 16-bit table in every run. Of an 8-bit one it reads
only the rows that it needs.
"""

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Node
from htpforge.qnn.lowering.ops.elementwise import BINARY
from htpforge.qnn.lowering.ops.shapes import MISGATHERED_ROW_BYTES
from htpforge.qnn.lowering.speedups.splice import Splice, integers

_FEWEST_BYTES = 1 << 20
_ROWS_FOR_EACH_INDEX = 4


def byte_by_byte(s: Splice, gather: Node) -> None:
    (table, indices), y = map(s.tensors.__getitem__, gather.inputs), s.tensors[gather.outputs[0]]
    if table.data is None or table.dtype is not DataType.UFIXED_POINT_16 or indices.name not in s.makers:
        return
    if len(table.shape) != 2 or integers(gather, "axis") or table.shape[1] in MISGATHERED_ROW_BYTES:
        return
    if table.data.nbytes < _FEWEST_BYTES or table.shape[0] < _ROWS_FOR_EACH_INDEX * y.shape[0]:
        return
    assert table.encoding
    pairs, nodes = np.ascontiguousarray(table.data, "<u2").view(np.uint8), []
    for place, label in enumerate(("low", "high")):
        step, zero = table.encoding.step * 256**place, table.encoding.zero >> 8 * place & 255
        narrow, dtype = Encoding.of("uint8", step, zero), DataType.UFIXED_POINT_8
        half = s.constant(f"{table.name}_{label}", pairs[:, place::2], dtype, narrow)
        rows = s.like(y.name, label, dtype=dtype, encoding=narrow)
        wide = s.like(rows, "wide", dtype=y.dtype, encoding=Encoding.of("uint16", step / 256, 256 * zero))
        nodes += [s.node(gather, "Gather", [half, indices.name], rows, **gather.params)]
        nodes += [s.node(gather, "Convert", [rows], wide)]
    halves = [node.outputs[0] for node in nodes[1::2]]
    s.put(gather, *nodes, s.node(gather, "ElementWiseBinary", halves, y.name, operation=BINARY["Add"]))
