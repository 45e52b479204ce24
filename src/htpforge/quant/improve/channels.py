"""Finding the channels that can be rescaled without changing what the model computes.

A linear layer can multiply an output channel by any factor, if every op that the channel then passes
through commutes with that, and it ends in linear layers that divide it out again. All the tensor channels
that must share one factor are a strand.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from htpforge.model.ops import Kind, facts
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.scheme import FP16, Scheme

FIXED = 0  # the strand of the channels that must stay as they are


@dataclass(frozen=True)
class Channels:
    axis: int
    strands: np.ndarray  # one for each channel


def find_strands(net: StaticModel, scheme: Scheme, opened: Collection[str] = ()) -> dict[str, Channels]:
    """The tensors with a channel that is free. Strands pass through the HardSwish nodes in `opened`."""
    finder = _Finder(net, scheme, opened)
    for node in net.nodes:
        finder.visit(node)
    for name in finder.found:
        if name in net.outputs or scheme.is_pinned(name):
            finder.fix(name)
    resolved = {
        name: Channels(channels.axis, np.array([finder.root(strand) for strand in channels.strands.tolist()]))
        for name, channels in finder.found.items()
    }
    return {name: channels for name, channels in resolved.items() if channels.strands.any()}


def is_scalable_norm(net: StaticModel, node: Node) -> bool:
    return (
        node.op == "LayerNormalization"
        and all(name in net.constants for name in node.inputs[1:] if name)
        and all(net.shape(name) == net.shape(node.inputs[0])[-1:] for name in node.inputs[1:] if name)
    )


class _Finder:
    def __init__(self, net: StaticModel, scheme: Scheme, opened: Collection[str]) -> None:
        self.net, self.scheme, self.opened = net, scheme, opened
        self.found: dict[str, Channels] = {}
        self.parents = [FIXED]

    def root(self, strand: int) -> int:
        while self.parents[strand] != strand:
            self.parents[strand] = self.parents[self.parents[strand]]
            strand = self.parents[strand]
        return strand

    def join(self, some: np.ndarray, others: np.ndarray) -> None:
        for one, other in zip(some.tolist(), others.tolist(), strict=True):
            first, second = sorted((self.root(one), self.root(other)))
            self.parents[second] = first

    def fix(self, name: str) -> None:
        strands = self.found[name].strands
        self.join(strands, np.full_like(strands, FIXED))

    def visit(self, node: Node) -> None:
        is_free = self.scheme.of(node) != FP16 and not any(
            name in self.scheme.grids for name in node.inputs if name in self.net.constants
        )
        result, carried = self.follow(node) if is_free else (None, ())
        if result:
            self.found[node.outputs[0]] = result
        for index, name in enumerate(node.inputs):
            if name in self.found and index not in carried:
                self.fix(name)

    def fresh(self, node: Node, axis: int) -> Channels:
        strands = len(self.parents) + np.arange(self.net.shape(node.outputs[0])[axis])
        self.parents += strands.tolist()
        return Channels(axis, strands)

    def follow(self, node: Node) -> tuple[Channels | None, Collection[int]]:
        """The strands of the node's output, and the inputs whose strands it carries on or ends."""
        net, source = self.net, self.found.get(node.input(0))
        if layer := Linear.of(net, node):
            ends = source is not None and source.axis == layer.channel_axis
            return self.fresh(node, layer.channel_axis), [0] if ends else []
        if is_scalable_norm(net, node):
            return self.fresh(node, len(net.shape(node.outputs[0])) - 1), []
        if node.op in ("Add", "Sub", "Mul", "Concat"):
            return self.combine(node)
        axis = self.axis_after(node, source.axis) if source else None
        return (Channels(axis, source.strands), [0]) if source and axis is not None else (None, [])

    def axis_after(self, node: Node, axis: int) -> int | None:
        """Where the channels go, in an op on one tensor that commutes with scaling them."""
        before, after = self.net.shape(node.inputs[0]), self.net.shape(node.outputs[0])
        if node.op == "Transpose":
            return list(node.attributes.get("perm", range(len(before))[::-1])).index(axis)
        if facts(node.op).kind is Kind.RESHAPE:
            place = math.prod(before[:axis]), before[axis]
            return next((i for i, size in enumerate(after) if (math.prod(after[:i]), size) == place), None)
        commutes = (
            facts(node.op).passes_scaling
            or (node.op == "HardSwish" and node.name in self.opened and axis == 1 and len(before) == 4)
            or (facts(node.op).kind is Kind.POOL and axis == 1)
            or (
                node.op == "Resize"
                and node.attributes.get("mode", "nearest") != "cubic"
                and axis == 1
                and node.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize"
            )
        )
        return axis if commutes and before[axis] == after[axis] else None

    def combine(self, node: Node) -> tuple[Channels | None, Collection[int]]:
        net, shape = self.net, self.net.shape(node.outputs[0])
        known = {
            index: self.found[name]
            for index, name in enumerate(node.inputs)
            if name in self.found and len(net.shape(name)) == len(shape)
        }
        if node.op == "Mul":
            index = next((index for index in known if net.shape(node.inputs[index]) == shape), None)
            return (None, []) if index is None else (known[index], [index])
        axes = {channels.axis for channels in known.values()}
        if len(axes) != 1:
            return None, []
        axis = axes.pop()
        if node.op == "Concat" and node.attributes["axis"] % len(shape) == axis:
            parts = [
                known[index].strands if index in known else np.full(net.shape(name)[axis], FIXED)
                for index, name in enumerate(node.inputs)
            ]
            return Channels(axis, np.concatenate(parts)), known
        variable = [
            i for i, name in enumerate(node.inputs) if name not in net.constants or node.op == "Concat"
        ]
        if any(index not in known or len(known[index].strands) != shape[axis] for index in variable):
            return None, []
        for channels in known.values():
            self.join(known[variable[0]].strands, channels.strands)
        return known[variable[0]], known
