"""Find the node behind a failure that the library reports only for a whole graph."""

from collections.abc import Callable, Sequence

from htpforge.qnn.graph import Graph, Node


def find_culprit(graph: Graph, fails: Callable[[Graph], bool]) -> Node | None:
    """Halve the graph while one half still fails. None if the failure needs nodes of both halves."""
    nodes: Sequence[Node] = graph.nodes
    while len(nodes) > 1:
        middle = len(nodes) // 2
        nodes = next((half for half in (nodes[:middle], nodes[middle:]) if fails(graph.part(half))), [])
    return nodes[0] if nodes else None
