"""A wide Softmax that ends the graph gets its rows as two lines of an image, which HTP shares out better."""

import math
from dataclasses import replace

from htpforge.qnn.graph import Node, Role
from htpforge.qnn.lowering.speedups.splice import Splice, integers

_FEWEST_ROWS, _FEWEST_CLASSES = 16, 1024


def in_two_lines(s: Splice, node: Node) -> None:
    *leading, classes = (x := s.tensors[node.inputs[0]]).shape
    rows, last = math.prod(leading), node
    while (reader := s.only_reader(last)) and reader.type == "Reshape":
        last = reader
    if s.tensors[last.outputs[0]].role is not Role.OUTPUT or not x.dtype.is_quantized:
        return
    is_one_line = integers(node, "axis") == len(leading) and leading[-1:] == [rows]
    if not is_one_line or rows % 2 or rows < _FEWEST_ROWS or classes < _FEWEST_CLASSES:
        return
    given, made = (
        s.like(name, "lines", shape=(1, 2, rows // 2, classes)) for name in (x.name, node.outputs[0])
    )
    s.put(
        node,
        s.node(node, "Reshape", [x.name], given),
        replace(node, inputs=[given], outputs=[made], params=node.params | {"axis": s.draft.param("", 3)}),
        s.node(node, "Reshape", [made], node.outputs[0]),
    )
