"""Neighbouring ops that HTP's compiler rewrites together, wrongly. An op that changes nothing parts them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from htpforge.qnn.graph import DataType, Graph, Node, Role, Scalar

MAX = 10
_CUTS = ("Split", "StridedSlice")


class _Around:
    """Reshapes are looked through, as the compiler does."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = graph.tensors
        self._makers = {name: node for node in graph.nodes for name in node.outputs}
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._readers[name].append(node)

    def maker(self, name: str, through: tuple[str, ...] = ()) -> Node | None:
        while (node := self._makers.get(name)) and node.type in ("Reshape", *through):
            name = node.inputs[0]
        return node

    def made_by(self, name: str, through: tuple[str, ...] = ()) -> str:
        return node.type if (node := self.maker(name, through)) else ""

    def read_by(self, node: Node, through: tuple[str, ...] = ()) -> set[str]:
        found = set()
        for reader in (reader for name in node.outputs for reader in self._readers[name]):
            found |= self.read_by(reader, through) if reader.type in ("Reshape", *through) else {reader.type}
        return found


def _cut_between_joins(around: _Around, node: Node, name: str) -> bool:
    """As in a roll over two axes. The compiler mixes up the parts, or fails if they overlap."""
    is_joined = around.made_by(name) in ("Concat", "Pad")
    return node.type in _CUTS and is_joined and "Concat" in around.read_by(node, _CUTS)


_RULES: list[Callable[[_Around, Node, str], bool]] = [_cut_between_joins]
"""Each says whether a node must not read one of its inputs directly."""


def with_barriers(graph: Graph, unique: Callable[[str], str]) -> Graph:
    around, nodes, copies = _Around(graph), [], dict[str, str]()
    for node in graph.nodes:
        inputs = list(node.inputs)
        for index, name in enumerate(node.inputs):
            tensor = graph.tensors[name]
            if tensor.dtype is DataType.BOOL_8 or not any(rule(around, node, name) for rule in _RULES):
                continue
            if name not in copies:
                copy = copies[name] = unique(f"{name}_apart")
                graph.tensors[copy] = replace(tensor, name=copy, role=Role.INTERMEDIATE, source=None)
                params = {"operation": Scalar(DataType.UINT_32, MAX)}
                nodes.append(
                    Node(
                        unique(f"{copy}_op"), "ElementWiseBinary", [name] * 2, [copy], {**params}, node.origin
                    )
                )
            inputs[index] = copies[name]
        nodes.append(replace(node, inputs=inputs))
    return Graph(graph.name, graph.tensors, nodes)
