"""The few places where an 8-bit transformer needs 16 bits. No layer with weights is among them.

Its residual stream has a few channels that are a hundred times the rest. The sums and norms along that stream
cost little beside the matrix products. With 16 bits there, `smoothing` can rescale the layers' channels.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

from htpforge.model.ops import facts
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.scheme import PRECISIONS, Scheme
from htpforge.quant.improve.equalize import Prepared

SMALL_TABLE = 2**18  # elements: a larger embedding table stays in 8 bits
_NORM = "LayerNormalization"
_ON_LOGITS = ("Add", "Where", "ReduceMin")
_CUTS = ("Split", "Slice")
_NARROW, _WIDE = PRECISIONS["w8a8"], PRECISIONS["w8a16"]


def find_trunk(net: StaticModel) -> set[Node]:
    """The norms that follow a sum, and the cheap nodes that reach them over tensors of their size."""
    found: set[Node] = set()
    for norm in net.nodes:
        if norm.op != _NORM or norm in found or not _follows_sum(net, norm.inputs[0]):
            continue
        size, pending = math.prod(net.shape(norm.inputs[0])), [norm]
        for node in pending:
            if node in found or not _is_cheap(net, node):
                continue
            found.add(node)
            for name in filter(net.is_activation, (*node.inputs, *node.outputs)):
                if math.prod(net.shape(name)) == size:
                    pending += [*filter(None, [net.producer.get(name)]), *net.readers[name]]
    return found


def _follows_sum(net: StaticModel, name: str) -> bool:
    node = net.producer.get(name)
    if node and facts(node.op).moves:
        return _follows_sum(net, node.inputs[0])
    return bool(node and node.op == "Add" and all(map(net.is_activation, node.inputs)))


def _is_cheap(net: StaticModel, node: Node) -> bool:
    is_large = any(net.constants[name].size > SMALL_TABLE for name in node.inputs if name in net.constants)
    return (node.op in ("Add", "Sub", "Mul", _NORM) or facts(node.op).moves) and not is_large


def cut_outputs(net: StaticModel) -> set[Node]:
    """The cheap nodes after the last layer, where its result is cut into outputs with their own ranges."""
    found: set[Node] = set()
    for name in net.outputs:
        way = []
        while (node := net.producer.get(name)) and node.op != _NORM and _is_cheap(net, node):
            way.append(node)
            name = max(filter(net.is_known, node.inputs), key=lambda each: math.prod(net.shape(each)))
        found.update(way if any(node.op in _CUTS for node in way) else ())
    return found


def widened(net: StaticModel, scheme: Scheme, nodes: Iterable[Node]) -> Scheme:
    """Layers that are set stay as they are, and so do the types of the inputs and the outputs."""
    users = {name: net.readers[name] for name in net.inputs}
    users |= {name: [net.producer[name]] for name in net.outputs if name in net.producer}
    ends = [name for name, found in users.items() if all(scheme.of(node) == _NARROW for node in found)]
    layers = {node.name: _WIDE for node in nodes if scheme.of(node) == _NARROW}
    return replace(scheme, layers={**layers, **scheme.layers}, narrow={*scheme.narrow, *ends})


def tapped(prepared: Prepared) -> Prepared:
    """An 8-bit output that the model reads too becomes a copy, so that its rounding goes no further."""
    net, scheme, ranges = prepared.net.copy(), prepared.scheme, dict(prepared.measured.ranges)
    for name in filter(scheme.narrow.__contains__, net.outputs):
        maker = prepared.net.producer.get(name)
        if not maker or scheme.of(maker) != _WIDE or not prepared.net.readers[name] or name not in ranges:
            continue
        inner = net.unused_name(f"{name}_wide")
        net.types[inner], ranges[inner] = net.types[name], ranges[name]
        for index, node in enumerate(net.nodes):
            inputs, outputs = ([inner if x == name else x for x in xs] for xs in (node.inputs, node.outputs))
            net.nodes[index] = replace(node, inputs=inputs, outputs=outputs)
        net.nodes.append(copy := Node(f"{inner}/output", "Identity", [inner], [name]))
        scheme = replace(scheme, layers={**scheme.layers, copy.name: _WIDE})
    return replace(prepared, net=net, scheme=scheme, measured=replace(prepared.measured, ranges=ranges))


def attention(net: StaticModel) -> set[Node]:
    """From each product of two activations that makes a Softmax's logits, to the one after it."""

    def is_product(node: Node) -> bool:
        return node.op == "MatMul" and all(map(net.is_activation, node.inputs))

    found: set[Node] = set()
    for softmax in (node for node in net.nodes if node.op == "Softmax"):
        after = list(filter(is_product, net.readers[softmax.outputs[0]]))
        way = [softmax] if after else []
        for node in way:
            makers = () if is_product(node) else (net.producer.get(name) for name in node.inputs)
            way += [m for m in makers if m and m not in way and (is_product(m) or m.op in _ON_LOGITS)]
        found.update(way, after)
    return found


def narrowed(net: StaticModel, scheme: Scheme, kept: Collection[str]) -> Scheme:
    """Go back to 8 bits as soon as nothing reads more. `kept` names the layers that were set before."""
    layers, narrow = dict(scheme.layers), set(scheme.narrow)
    for node in reversed(net.nodes):
        if layers.get(node.name) != _WIDE or node.name in kept:
            continue
        narrow.update(
            name
            for name in node.outputs
            if name not in net.outputs
            and all(layers.get(r.name, scheme.default) == _NARROW for r in net.readers[name])
        )
        if facts(node.op).moves and node.op not in _CUTS and narrow.issuperset(node.outputs):
            del layers[node.name]
            narrow.difference_update(node.outputs)
    return replace(scheme, layers=layers, narrow=narrow)
