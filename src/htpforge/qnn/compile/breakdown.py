"""Which parts of a graph take the time. The compiler gives no figure for an op, so the graph is cut up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from htpforge.errors import UserError
from htpforge.parallel import in_order, thread_count
from htpforge.qnn.graph import Graph, Node


@dataclass(frozen=True)
class Stretch:
    nodes: Sequence[Node]
    share: float  # of the whole graph's time


def stretches(graph: Graph, count: int, time_of: Callable[[Graph], float]) -> list[Stretch]:
    """Up to `count`, of about as many nodes each.

    What lies before a cut must write its tensors to DDR, and what lies after it must read them. The time up
    to the cut is the first's, averaged with the whole less the second's, so that those two costs cancel.
    """
    whole, nodes = time_of(graph) or 1, graph.nodes

    def share_before(cut: int) -> float | None:
        try:
            return (time_of(graph.part(nodes[:cut])) + whole - time_of(graph.part(nodes[cut:]))) / 2 / whole
        except UserError:  # Some tensors cannot be inputs or outputs.
            return None

    cuts = _cuts(graph, count)
    found = zip(cuts, in_order(share_before, cuts, thread_count(0)), strict=True)
    known = {0: 0.0, **{cut: share for cut, share in found if share is not None}, len(nodes): 1.0}
    rising = np.maximum.accumulate(np.clip(list(known.values()), 0, 1))
    return [
        Stretch(nodes[a:b], float(share))
        for (a, b), share in zip(pairwise(known), np.diff(rising), strict=True)
    ]


def _cuts(graph: Graph, count: int) -> list[int]:
    """Near even places, each where the fewest bytes cross."""
    nodes, crossing = graph.nodes, np.zeros(len(graph.nodes) + 1)
    last_read = {name: index for index, node in enumerate(nodes) for name in node.inputs}
    for index, node in enumerate(nodes):
        for tensor in map(graph.tensors.__getitem__, node.outputs):
            crossing[index + 1 : last_read.get(tensor.name, index) + 1] += (
                math.prod(tensor.shape) * tensor.dtype.bits
            )
    step = len(nodes) / min(count, len(nodes))
    places = [round(step * number) for number in range(1, min(count, len(nodes)))]
    reach = int(step / 3)
    return [
        min(range(at - reach, at + reach + 1), key=lambda cut: (crossing[cut], abs(cut - at)))
        for at in places
    ]
