"""Which nodes run on HTP, and in which of the binary's graphs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import onnx

from htpforge.graph.support import Blocker
from htpforge.model.ops import DEQUANTIZE, QDQ, QUANTIZE, Kind, facts
from htpforge.model.placement import OTHERS
from htpforge.model.regions import Placement, Region, reads
from htpforge.model.static import Node, StaticModel

LEAST_SHARE = 0.005
LEAST_OPERATIONS = 20_000_000
"""A region needs one of the two. A call to HTP takes about as long as a phone's CPU does for this many."""
OPEN_SHAPES = "its shapes depend on the data"
CHEAP = "it is not worth the crossing"
SELECTS = "it picks the results, which is best done in float"
_NODES_NAMED = 5


class Flow:
    """A model's nodes with what they read and cost. Those that only prepare constants are left out."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.net = net = StaticModel.of(model, infer=False)
        captured = {node.output[0]: reads(node) for node in model.graph.node}
        self.fixed, self.nodes, self.reads = set(net.constants), list[Node](), dict[Node, list[str]]()
        for node in net.nodes:
            self.reads[node] = names = (
                captured[node.outputs[0]] if node.outputs[0] else [*filter(None, node.inputs)]
            )
            if node.op in QDQ and self.fixed.issuperset(names):
                self.fixed.update(node.outputs)
            else:
                self.nodes.append(node)
        makers = {name: node for node in self.nodes for name in node.outputs}
        self.before = {node: [makers[x] for x in self.reads[node] if x in makers] for node in self.nodes}
        self.after: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for maker in self.before[node]:
                self.after[maker].append(node)

    def is_static(self, node: Node) -> bool:
        return all(map(self.net.is_known, filter(None, (*self.reads[node], *node.outputs))))

    def size(self, names: Iterable[str]) -> int:
        return sum(math.prod(self.net.shape(name)) for name in names if name)

    def operations(self, node: Node) -> int:
        """Multiply-adds for a layer, and for other arithmetic one for each element."""
        kind, shape = facts(node.op).kind, self.net.shape
        if not self.is_static(node) or facts(node.op).moves or node.op in (*QDQ, "Concat"):
            return 0
        if node.op in ("Conv", "ConvTranspose"):
            return self.size(node.outputs if node.op == "Conv" else node.inputs[:1]) * math.prod(
                shape(node.inputs[1])[1:]
            )
        if kind is Kind.LINEAR:
            return self.size(node.outputs) * shape(node.inputs[0])[0 if node.attributes.get("transA") else -1]
        if kind is Kind.RECURRENT:
            return math.prod(shape(node.inputs[0])[:2]) * self.size(node.inputs[1:3])
        if node.op == "Einsum":
            terms = node.attributes["equation"].replace(" ", "").split("->")[0].split(",")
            pairs = (
                zip(term[::-1], shape(x)[::-1], strict=False)
                for term, x in zip(terms, node.inputs, strict=True)
            )
            return math.prod(dict(pair for each in pairs for pair in each).values())
        return max(self.size(node.outputs), self.size(node.inputs[:1]))

    def reached(
        self, start: Iterable[Node], links: dict[Node, list[Node]], within: Collection[Node]
    ) -> set[Node]:
        found = set(waiting := list(start))
        while waiting:
            new = [node for node in links[waiting.pop()] if node in within and node not in found]
            found.update(new)
            waiting += new
        return found

    def region(self, members: Collection[Node]) -> Region:
        nodes = [node for node in self.nodes if node in members]
        made = [name for node in nodes for name in node.outputs if name]
        inside = self.fixed.union(made)
        outside = {
            *self.net.outputs,
            *(x for node in self.nodes if node not in members for x in self.reads[node]),
        }
        inputs = dict.fromkeys(name for node in nodes for name in self.reads[node] if name not in inside)
        share = sum(map(self.operations, nodes)) / (sum(map(self.operations, self.nodes)) or 1)
        return Region(list(inputs), [name for name in made if name in outside], round(share, 6))

    def unblocked(self, blockers: Iterable[Blocker]) -> set[Node]:
        names = {blocker.node for blocker in blockers}
        return {node for node in self.nodes if node.name not in names and self.is_static(node)}

    def first_stretch(self, blockers: Iterable[Blocker]) -> Region:
        """All that can run before the first blocker does."""
        stopped = self.reached(set(self.nodes) - self.unblocked(blockers), self.after, self.after)
        return self.region(set(self.nodes) - stopped)


def place(model: onnx.ModelProto, blockers: Sequence[Blocker]) -> Placement | None:
    """None if all of it runs on HTP."""
    flow = Flow(model)
    why = {blocker.node: blocker.why for blocker in blockers}
    chosen = flow.unblocked(blockers)
    heavy = {
        node for node in chosen if facts(node.op).kind in (Kind.LINEAR, Kind.RECURRENT) or node.op == "Einsum"
    }
    heavy = heavy or {
        node for node in chosen if flow.operations(node) and flow.net.is_activation(node.outputs[0])
    }
    picks = [node for node in chosen - flow.reached(heavy, flow.before, flow.before) if node.op == "TopK"]
    why |= {node.name: SELECTS for node in picks}
    chosen -= flow.reached(picks, flow.after, chosen)
    if len(chosen) == len(flow.nodes):
        return None
    groups = [kept for level in _levels(flow, chosen) if (kept := _trimmed(flow, level, heavy & level))]
    parts = [part for group in groups for part in _connected(flow, group)]
    largest = max(parts, key=lambda part: sum(map(flow.operations, part)), default=set())
    chosen = {node for part in parts if part is largest or _is_worth_it(flow, part) for node in part}
    cpu: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in sorted((n for n in flow.nodes if n not in chosen), key=lambda node: node.name not in why):
        reason = why.get(node.name) or (CHEAP if flow.is_static(node) else OPEN_SHAPES)
        cpu[node.op if node.name in why else OTHERS, reason].append(node.name)
    return Placement(
        [flow.region(level) for level in _levels(flow, chosen)],
        [
            {"op": op, "why": reason, "count": len(n), "nodes": n[:_NODES_NAMED]}
            for (op, reason), n in cpu.items()
        ],
    )


def _levels(flow: Flow, chosen: Collection[Node]) -> list[set[Node]]:
    """By how often the work must return from HTP to the CPU before them. A level can be one graph."""
    depth: dict[Node, int] = {}
    levels = defaultdict(set)
    for node in flow.nodes:
        returns = (depth[maker] + (maker in chosen and node not in chosen) for maker in flow.before[node])
        depth[node] = max(returns, default=0)
        if node in chosen:
            levels[depth[node]].add(node)
    return [levels[key] for key in sorted(levels)]


def _trimmed(flow: Flow, level: set[Node], heavy: set[Node]) -> set[Node]:
    """The layers, with the light nodes that need no further crossing, or that leave it at a float tensor."""

    def is_real(node: Node) -> bool:
        return node.op == QUANTIZE or all(map(flow.net.is_activation, filter(None, node.outputs)))

    def is_table(node: Node) -> bool:
        return node.op == "Gather" and node.inputs[0] in flow.fixed

    early, late = flow.reached(heavy, flow.before, level), flow.reached(heavy, flow.after, level)
    feeds_cpu = flow.reached([n for n in flow.nodes if n not in level], flow.before, level)
    heads, kept = early - late, early & late
    on_cpu = {n for n in heads if any(reader not in early for reader in flow.after[n])}
    on_cpu |= {
        node
        for node in heads
        if not is_table(node)
        and any(maker not in level and not is_real(maker) for maker in flow.before[node])
    }
    for node in flow.nodes:  # Integers are followed up to the first float that they give.
        if (
            node in heads
            and not is_table(node)
            and any(m in on_cpu and not is_real(m) for m in flow.before[node])
        ):
            on_cpu.add(node)
    kept |= heads - flow.reached(on_cpu, flow.before, heads)
    for node in flow.nodes:
        if node in late and node not in early:
            follows = all(maker in kept or maker not in late for maker in flow.before[node])
            is_plain = (
                is_real(node)
                and not facts(node.op).moves
                and node.op not in ("Concat", "Cast", "Ceil", "Floor", "Round")
            )
            if follows and (is_plain or node not in feeds_cpu):
                kept.add(node)
    for node in [node for node in kept if node.op != DEQUANTIZE]:  # A layer's input keeps its encoding.
        rounded = [maker for maker in flow.before[node] if maker.op == DEQUANTIZE and maker in level]
        kept.update(
            rounded, (m for each in rounded for m in flow.before[each] if m.op == QUANTIZE and m in level)
        )
    return kept


def _connected(flow: Flow, nodes: set[Node]) -> list[set[Node]]:
    links, found = {node: flow.before[node] + flow.after[node] for node in nodes}, list[set[Node]]()
    for node in flow.nodes:
        if node in nodes and not any(node in part for part in found):
            found.append(flow.reached([node], links, nodes))
    return found


def _is_worth_it(flow: Flow, part: set[Node]) -> bool:
    region, work = flow.region(part), sum(map(flow.operations, part))
    is_large = region.share >= LEAST_SHARE or work >= LEAST_OPERATIONS
    return is_large and work > flow.size([*region.inputs, *region.outputs])
