"""Giving the few largest neurons of a feed-forward block a branch of their own.

In a transformer, a handful of them fire at ten times the rest, on one or two tokens. A factor cannot pass
through Gelu, but the block is a sum over its neurons, so it can be cut in two. Each half gets its own ranges.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from htpforge.model.ops import Kind, facts
from htpforge.model.static import Node, StaticModel, TensorType
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.ops import weight_axis
from htpforge.quant.core.ranges import Measured
from htpforge.quant.core.scheme import PRECISIONS, Scheme

OUTLIERS = 32  # HTP works on so many channels at once
LEAST_RATIO = 2.5  # of the largest neuron's peak to that of the rest


@dataclass(frozen=True)
class Block:
    first: Linear
    function: Node
    second: Linear

    @property
    def nodes(self) -> tuple[Node, Node, Node]:
        return self.first.node, self.function, self.second.node


def spiky_blocks(
    net: StaticModel, scheme: Scheme, measured: Measured, trunk: Collection[Node]
) -> Iterator[Block]:
    """The 8-bit blocks that have such neurons, and that end in the residual stream."""
    for node in net.nodes:
        row = facts(node.op)
        if row.kind is not Kind.ELEMENTWISE or row.passes_scaling or len(node.inputs) != 1:
            continue
        before, after = net.producer.get(node.inputs[0]), net.only_reader(node.outputs[0])
        first, second = (Linear.of(net, each) if each else None for each in (before, after))
        if not (first and second and net.only_reader(node.inputs[0]) and first.groups == second.groups == 1):
            continue
        block = Block(first, node, second)
        is_ours = all(scheme.of(each) == PRECISIONS["w8a8"] for each in block.nodes)
        is_ours &= not any(scheme.is_pinned(each.outputs[0]) for each in block.nodes)
        if (
            is_ours
            and net.only_reader(second.node.outputs[0]) in trunk
            and first.channel_axis == second.channel_axis
        ):
            peaks = np.sort(_peaks(measured, block))
            if len(peaks) >= 4 * OUTLIERS and peaks[-1] > LEAST_RATIO * peaks[-OUTLIERS - 1]:
                yield block


def _peaks(measured: Measured, block: Block) -> np.ndarray:
    return np.abs(measured.channels[block.function.outputs[0]]).max(0)


def with_branches(net: StaticModel, measured: Measured, blocks: Iterable[Block]) -> StaticModel:
    """The same function."""
    out = net.copy()
    for block in blocks:
        ranked = np.argsort(-_peaks(measured, block), kind="stable")
        usual = _branch(out, block, np.sort(ranked[OUTLIERS:]), "usual")
        large = _branch(out, block, np.sort(ranked[:OUTLIERS]), "large")
        large[-1] = replace(large[-1], inputs=large[-1].inputs[:2])  # The bias is added once.
        last = block.second.node
        total = Node(f"{last.name}/sum", "Add", [usual[-1].outputs[0], large[-1].outputs[0]], last.outputs)
        index = out.nodes.index(last)
        out.nodes[index:index] = *usual, *large, total
        out.nodes = [node for node in out.nodes if node not in block.nodes]
    return out


def _branch(net: StaticModel, block: Block, neurons: np.ndarray, label: str) -> list[Node]:
    nodes, source = [], block.first.node.inputs[0]
    for node in block.nodes:
        dtype, shape = net.types[node.outputs[0]]
        constants = [net.constants[name] for name in node.inputs[1:] if name]
        outputs_axis = weight_axis(net, node) or 0  # The inputs are on the other of the first two.
        if node is block.second.node:
            constants[0] = constants[0].take(neurons, 1 - outputs_axis)
        else:
            axis = block.first.channel_axis
            shape = (*shape[:axis], len(neurons), *shape[axis + 1 :])
            constants = [each.take(neurons, outputs_axis * (each.ndim > 1)) for each in constants]
        names = [
            net.add_constant(f"{n}_{label}", c) for n, c in zip(node.inputs[1:], constants, strict=False)
        ]
        net.types[result := net.unused_name(f"{node.outputs[0]}_{label}")] = TensorType(dtype, shape)
        nodes.append(replace(node, name=f"{node.name}/{label}", inputs=[source, *names], outputs=[result]))
        source = result
    return nodes
