"""Find the node behind a failure that the library reports only for a whole graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from htpforge.qnn.graph import Graph, Node, Role


def find_culprit(graph: Graph, fails: Callable[[Graph], bool]) -> Node | None:
    """Halve the graph while one half still fails. None if the failure needs nodes of both halves."""
    nodes: Sequence[Node] = graph.nodes
    while len(nodes) > 1:
        middle = len(nodes) // 2
        nodes = next((half for half in (nodes[:middle], nodes[middle:]) if fails(_part(graph, half))), [])
    return nodes[0] if nodes else None


def _part(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """The nodes alone. What they take from others becomes an input, and what they give others an output."""
    names = {node.name for node in nodes}
    read = [name for node in nodes for name in node.inputs]
    needed_elsewhere = {name for node in graph.nodes if node.name not in names for name in node.inputs}
    tensors = {name: graph.tensors[name] for name in read}
    for name, tensor in tensors.items():
        if tensor.role in (Role.INTERMEDIATE, Role.OUTPUT):
            tensors[name] = replace(tensor, role=Role.INPUT)
    for name in (name for node in nodes for name in node.outputs):
        tensor = graph.tensors[name]
        tensors[name] = replace(tensor, role=Role.OUTPUT) if name in needed_elsewhere else tensor
    return Graph(graph.name, tensors, list(nodes))
