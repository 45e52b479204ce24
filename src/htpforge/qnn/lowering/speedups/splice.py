"""Putting new nodes in the place of some of a finished graph's."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from htpforge.qnn.graph import Graph, Node, Role, Tensor
from htpforge.qnn.lowering.draft import Draft


class Splice:
    """`readers` are those of the graph as it was. New names come from the draft that it was made in."""

    def __init__(self, graph: Graph, draft: Draft) -> None:
        self.graph, self.draft, self.tensors = graph, draft, dict(graph.tensors)
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self._instead: dict[str, Sequence[Node]] = {}
        for node in graph.nodes:
            for name in node.inputs:
                self.readers[name].append(node)

    def only_reader(self, node: Node) -> Node | None:
        readers, is_inner = (
            self.readers[node.outputs[0]],
            self.tensors[node.outputs[0]].role is not Role.OUTPUT,
        )
        return readers[0] if len(readers) == 1 and is_inner else None

    def like(self, name: str, suffix: str, **changes: Any) -> str:
        """A new tensor, which is a constant or an inner one."""
        old, new = self.tensors[name], self.draft.unique(f"{name}_{suffix}")
        role = Role.CONSTANT if old.role is Role.CONSTANT else Role.INTERMEDIATE
        shape = {"shape": changes["data"].shape} if "data" in changes else {}
        self.tensors[new] = replace(old, name=new, role=role, source=None, **changes, **shape)
        return new

    def node(self, like: Node, type: str, inputs: Sequence[str], output: str, **params: Any) -> Node:
        name = self.draft.unique(f"{like.name}_{type.lower()}")
        made = {key: self.draft.param(f"{name}_{key}", value) for key, value in params.items()}
        return Node(name, type, list(inputs), [output], made, like.origin)

    def put(self, old: Node, *new: Node) -> None:
        self._instead[old.name] = new

    def is_replaced(self, node: Node) -> bool:
        return node.name in self._instead

    def result(self) -> Graph:
        nodes = [new for node in self.graph.nodes for new in self._instead.get(node.name, [node])]
        used = [*(t.name for t in self.graph.inputs), *(x for n in nodes for x in (*n.inputs, *n.outputs))]
        inner = {name: self.tensors[name] for name in used if self.tensors[name].role is not Role.OUTPUT}
        return Graph(self.graph.name, inner | {tensor.name: tensor for tensor in self.graph.outputs}, nodes)


def rewritten(graph: Graph, draft: Draft, rules: Mapping[str, Callable[[Splice, Node], None]]) -> Graph:
    """One rule after the other, each on all nodes of its type."""
    for type, rule in rules.items():
        splice = Splice(graph, draft)
        for node in graph.nodes:
            if node.type == type and not splice.is_replaced(node):
                rule(splice, node)
        graph = splice.result()
    return graph


def integers(node: Node, param: str) -> Any:
    value = node.params[param]
    return np.asarray(value.data).tolist() if isinstance(value, Tensor) else value.value
