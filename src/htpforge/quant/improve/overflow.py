"""Cutting the peaks of a few loud channels off a Gelu, and carrying them in channels of their own.

Gelu(x) = Gelu(min(x, T)) + clip(x - T, 0, T) + clip(x - 2T, 0, T) + ..., since Gelu is the identity from T
on. The next layers read every term with the channel's own weights. So no value passes T, and the step is that
much finer. Unlike equalisation, this takes no range from the weights, and unlike a branch it rounds no
partial sum.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from htpforge.model.static import Node, StaticModel, TensorType
from htpforge.quant.core.grid import snap
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.ops import telling_range, weight_axis
from htpforge.quant.core.ranges import Measured
from htpforge.quant.core.scheme import Scheme
from htpforge.quant.improve.biases import is_free
from htpforge.quant.improve.clipping import WIDE_HEADROOM
from htpforge.quant.improve.outliers import LEAST_RATIO, OUTLIERS

IDENTITY_FROM = 6.0  # where Gelu's input and output are the same float32
LEAST_OUTPUT = -0.171
ADDED_SHARE = 1 / 4  # of the channels


@dataclass(frozen=True)
class Overflow:
    result: str  # the Gelu's
    ceiling: float
    terms: np.ndarray  # for each channel, how many it needs above the ceiling


def overflows(net: StaticModel, scheme: Scheme, measured: Measured) -> Iterator[Overflow]:
    """The 16-bit Gelus between dense layers whose range a few more channels would cut to a fraction."""
    for node in net.nodes:
        if node.op == "Gelu" and _may_be_cut(net, scheme, result := node.outputs[0]):
            peaks = WIDE_HEADROOM * measured.channels[result][1].astype(np.float64)
            allowed = ADDED_SHARE * len(peaks) // OUTLIERS * OUTLIERS
            ceilings = IDENTITY_FROM * np.exp2(np.arange(64) / 4)
            for ceiling in ceilings[LEAST_RATIO * ceilings <= peaks.max()]:
                ceiling = snap(0, ceiling)[1]
                if (terms := (peaks // ceiling).astype(int)).sum() <= allowed:
                    yield Overflow(result, ceiling, terms)
                    break


def _writers(net: StaticModel, result: str) -> list[Node]:
    """The nodes before the Gelu that keep its channels apart: a layer, and perhaps a norm after that."""
    nodes = [net.producer[result]]
    while (source := nodes[0].inputs[0]) in net.producer and net.only_reader(source):
        nodes.insert(0, net.producer[source])
        if nodes[0].op != "InstanceNormalization":
            break
    return nodes[:-1]


def _may_be_cut(net: StaticModel, scheme: Scheme, result: str) -> bool:
    writers, readers = _writers(net, result), net.readers[result]
    if not writers or not readers or result in net.outputs:
        return False
    layers = [layer for node in (writers[0], *readers) if (layer := Linear.of(net, node))]
    nodes = [*writers, net.producer[result], *readers]
    return (
        len(layers) == 1 + len(readers)
        and all(layer.groups == 1 and is_free(scheme, layer) for layer in layers)
        and all(layer.channel_axis == 1 for layer in layers)
        and writers[0].op != "MatMul"  # It has no bias.
        and all(name in net.constants for node in writers for name in node.inputs[1:] if name)
        and all(scheme.of(node).activations == 16 and node.name not in scheme.four_bits for node in nodes)
        and not any(scheme.is_pinned(name) for node in nodes for name in (*node.inputs, *node.outputs))
    )


def with_overflow_channels(
    net: StaticModel, scheme: Scheme, found: Sequence[Overflow]
) -> tuple[StaticModel, Scheme]:
    """The same function, up to the peaks that were allowed for. Every layer must have a bias.

    `found` is in the model's order. A layer that is copied may read an earlier Gelu, so the last comes first.
    """
    for overflow in reversed(found):
        net, scheme = _Cut(net, scheme, overflow).made()
    return net, scheme


class _Cut:
    """Each layer that changes gets a new name, so that it is not compared with the float model's."""

    def __init__(self, net: StaticModel, scheme: Scheme, overflow: Overflow) -> None:
        self.old, self.net, self.scheme, self.overflow = net, net.copy(), scheme, overflow
        self.chain = [*_writers(net, overflow.result), net.producer[overflow.result]]
        self.layers = dict(scheme.layers)

    def made(self) -> tuple[StaticModel, Scheme]:
        terms, ceiling, gelu = self.overflow.terms, self.overflow.ceiling, self.chain[-1]
        every, copied = np.arange(len(terms)), np.repeat(np.arange(len(terms)), terms)
        floors = ceiling * np.concatenate([np.arange(1, count + 1) for count in terms])
        least = telling_range(self.old, gelu, 16)[0]  # HTP's Gelu is 0 there, but not a little lower.
        capped = self._clipped("capped", every, np.zeros(len(every)), least)
        capped.append(self._node(gelu, "capped", gelu.op, capped[-1].outputs, len(every), gelu.attributes))
        above = self._clipped("overflow", copied, floors, 0)
        channels, parts = np.concatenate([every, copied]), [*capped[-1].outputs, *above[-1].outputs]
        joined = self._node(gelu, "joined", "Concat", parts, len(channels), {"axis": 1})
        changes: dict[Node, list[Node]] = {node: [] for node in self.chain}
        changes[gelu] = [*capped, *above, joined]
        for reader in self.old.readers[self.overflow.result]:
            changes[reader] = [self._widened(reader, joined.outputs[0], channels)]
        nodes = [new for node in self.old.nodes for new in changes.get(node, [node])]
        ranges = {**self.scheme.ranges, joined.outputs[0]: (LEAST_OUTPUT, ceiling)}
        return self.net.copy(nodes), replace(self.scheme, layers=self.layers, ranges=ranges)

    def _clipped(self, label: str, channels: np.ndarray, floors: np.ndarray, least: float) -> list[Node]:
        """These channels of the Gelu's input, less their floors, and cut off at the ceiling."""
        nodes, source = [], self.chain[0].inputs[0]
        for node in self.chain[:-1]:
            _, weights, bias = node.inputs
            rows = self.old.constants[weights].take(channels, weight_axis(self.old, node) or 0)
            shifts = self.old.constants[bias][channels] - (floors if node is self.chain[-2] else 0)
            constants = [
                self._constant(f"{weights}_{label}", rows),
                self._constant(f"{bias}_{label}", shifts),
            ]
            nodes.append(
                self._node(node, label, node.op, [source, *constants], len(channels), node.attributes)
            )
            source = nodes[-1].outputs[0]
        bounds = [self._constant(f"{source}_bound", np.array(end)) for end in (least, self.overflow.ceiling)]
        return [
            *nodes,
            self._node(self.chain[-1], f"{label}_clip", "Clip", [source, *bounds], len(channels), {}),
        ]

    def _widened(self, reader: Node, source: str, channels: np.ndarray) -> Node:
        weights, name = reader.inputs[1], f"{reader.name}/joined"
        inputs_axis = 1 - (weight_axis(self.old, reader) or 0)
        self.net.constants[weights] = self.old.constants[weights].take(channels, inputs_axis)
        self.layers[name] = self.scheme.of(reader)
        return replace(reader, name=name, inputs=[source, *reader.inputs[1:]])

    def _constant(self, name: str, values: np.ndarray) -> str:
        return self.net.add_constant(name, values.astype(np.float32))

    def _node(
        self,
        like: Node,
        label: str,
        op: str,
        inputs: Sequence[str],
        count: int,
        attributes: Mapping[str, Any],
    ) -> Node:
        dtype, shape = self.old.types[like.outputs[0]]
        name, result = f"{like.name}/{label}", self.net.unused_name(f"{like.outputs[0]}_{label}")
        self.net.types[result] = TensorType(dtype, (shape[0], count, *shape[2:]))
        self.layers[name] = self.scheme.of(like)
        return Node(name, op, inputs, [result], attributes)
