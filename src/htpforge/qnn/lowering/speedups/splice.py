"""Putting new nodes in the place of some of a finished graph's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Graph, Node, Role, Tensor
from htpforge.qnn.lowering.draft import Draft
from htpforge.qnn.lowering.ops.elementwise import BINARY


class Splice:
    """`readers` and `makers` are those of the graph as it was. New names come from its draft."""

    def __init__(self, graph: Graph, draft: Draft) -> None:
        self.graph, self.draft, self.tensors = graph, draft, dict(graph.tensors)
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.makers = {name: node for node in graph.nodes for name in node.outputs}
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

    def tiled(self, name: str, data: np.ndarray, count: int) -> str:
        """Weights or biases for `count` times the channels, which are last, with the scales repeated."""
        own = self.tensors[name].encoding
        if own and own.axis is not None:
            own = Encoding.of(own.dtype, np.tile(own.scale, count), 0, data.ndim - 1)
        return self.like(name, "packed", data=data, encoding=own)

    def constant(self, name: str, data: np.ndarray, dtype: DataType, encoding: Encoding | None) -> str:
        tensor = self.draft.constant(name, data, dtype, encoding)
        return self.tensors.setdefault(tensor.name, tensor).name

    def node(self, like: Node, type: str, inputs: Sequence[str], output: str, **params: Any) -> Node:
        name = self.draft.unique(f"{like.name}_{type.lower()}")
        made = {key: self.draft.param(f"{name}_{key}", value) for key, value in params.items()}
        return Node(name, type, list(inputs), [output], made, like.origin)

    def put(self, old: Node, *new: Node) -> None:
        self._instead[old.name] = new

    def is_replaced(self, node: Node) -> bool:
        return node.name in self._instead

    def result(self) -> Graph:
        """Without the nodes that no longer lead to an output."""
        needed, nodes = {tensor.name for tensor in self.graph.outputs}, []
        for node in reversed([new for old in self.graph.nodes for new in self._instead.get(old.name, [old])]):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        nodes.reverse()
        used = [*(t.name for t in self.graph.inputs), *(x for n in nodes for x in (*n.inputs, *n.outputs))]
        inner = {name: self.tensors[name] for name in used if self.tensors[name].role is not Role.OUTPUT}
        return Graph(self.graph.name, inner | {tensor.name: tensor for tensor in self.graph.outputs}, nodes)


def rewritten(
    graph: Graph, draft: Draft, rules: Iterable[tuple[str, Callable[[Splice, Node], None]]]
) -> Graph:
    """One rule after the other, each on all nodes of its type."""
    for type, rule in rules:
        splice = Splice(graph, draft)
        for node in graph.nodes:
            if node.type == type and not splice.is_replaced(node):
                rule(splice, node)
        graph = splice.result()
    return graph


def does(node: Node, *operations: str) -> bool:
    return node.type == "ElementWiseBinary" and integers(node, "operation") in map(BINARY.get, operations)


def integers(node: Node, param: str) -> Any:
    value = node.params[param]
    return np.asarray(value.data).tolist() if isinstance(value, Tensor) else value.value
