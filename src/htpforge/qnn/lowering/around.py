"""What lies before and after each node of a QNN graph."""

from collections import defaultdict
from collections.abc import Callable

from htpforge.qnn.graph import DataType, Graph, Node, Scalar
from htpforge.qnn.lowering.ops.activations import CLIP, RELU

RECODINGS = ("Convert", "Transpose")
CUTS = ("Split", "StridedSlice")


class Around:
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

    def maker_before_relus(self, name: str, through: tuple[str, ...] = ()) -> Node | None:
        while (node := self.maker(name, through)) and is_relu(node):
            name = node.inputs[0]
        return node

    def moves_behind(self, name: str, also: tuple[str, ...] = ()) -> dict[str, Node]:
        """The cuts, joins and reshapes whose data the tensor may still share, by their results."""
        found, pending, moves = dict[str, Node](), [name], (*CUTS, "Concat", "Reshape", *also)
        for result in pending:
            node = self._makers.get(result)
            if node and result not in found and (node.type in moves or is_relu(node)):
                found[result] = node
                pending += node.inputs
        return found

    def origin(self, name: str) -> str:
        while (node := self._makers.get(name)) and node.type in ("Reshape", *RECODINGS):
            name = node.inputs[0]
        return name

    def made_by(self, name: str, through: tuple[str, ...] = ()) -> str:
        return node.type if (node := self.maker(name, through)) else ""

    def is_reshaped(self, name: str) -> bool:
        return name in self._makers and self._makers[name].type == "Reshape"

    def readers(self, name: str) -> list[Node]:
        return self._readers[name]

    def read_by(self, node: Node, through: tuple[str, ...] = ()) -> set[str]:
        found = set()
        for reader in (reader for name in node.outputs for reader in self._readers[name]):
            found |= self.read_by(reader, through) if reader.type in ("Reshape", *through) else {reader.type}
        return found


def is_relu(node: Node) -> bool:
    """Quantized, the compiler leaves these to the encodings."""
    codes = [Scalar(DataType.UINT_32, code) for code in (RELU, CLIP)]
    return node.type == "Convert" or (node.type == "ElementWiseNeuron" and node.params["operation"] in codes)


Rule = Callable[[Around, Node, str], bool]
"""Says whether a node must not read one of its inputs directly."""
