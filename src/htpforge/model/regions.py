"""The regions of a model that run on HTP: taking them out as models, and putting others in their place."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx

from htpforge.model.metadata import PLACEMENT

VERSION = 1


@dataclass(frozen=True)
class Region:
    """The nodes that lead from these tensors to those."""

    inputs: list[str]
    outputs: list[str]
    share: float = 0  # of the model's fixed-shape arithmetic


@dataclass(frozen=True)
class Placement:
    regions: list[Region]  # in the order in which they can run
    cpu: list[dict[str, Any]]  # by `op` and `why`, with a `count` and the first `nodes`

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Placement | None":
        text = next((entry.value for entry in model.metadata_props if entry.key == PLACEMENT), None)
        found = json.loads(text) if text else None
        return cls([Region(**each) for each in found["regions"]], found["cpu"]) if found else None

    @property
    def htp_share(self) -> float:
        return min(round(sum(region.share for region in self.regions), 6), 1)

    def entry(self, graphs: Sequence[str] = ()) -> dict[str, Any]:
        """As context.json has it. `graphs` are the regions' names."""
        names = list(graphs) or [str(number) for number in range(len(self.regions))]
        shares = [region.share for region in self.regions]
        return {"graphs": names, "shares": shares, "htp_share": self.htp_share, "cpu": self.cpu}

    def record(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=PLACEMENT, value=json.dumps({"version": VERSION, **asdict(self)}))


def graphs_in(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield body
        yield from (deeper for inner in body.node for deeper in graphs_in(inner))


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its bodies take from outside."""
    bodies = list(graphs_in(node))
    own = {name for body in bodies for name in _defined(body)}
    inner = (name for body in bodies for each in body.node for name in each.input if name not in own)
    return list(dict.fromkeys(filter(None, (*node.input, *inner))))


def _defined(graph: onnx.GraphProto) -> set[str]:
    return {x.name for x in (*graph.input, *graph.initializer)} | {
        x for node in graph.node for x in node.output
    }


def leading_to(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Collection[str]
) -> list[onnx.NodeProto]:
    wanted, found = set(outputs) - set(given), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            found.append(node)
            wanted.update(name for name in reads(node) if name not in given)
    return found[::-1]


def extract(model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
    """The nodes between these tensors, as a model without metadata.

    Inputs that they do not read are left out.
    """
    graph = model.graph
    infos = {info.name: info for info in (*graph.value_info, *graph.input, *graph.output)}
    nodes = leading_to(graph.node, outputs, set(inputs))
    read = {*outputs, *(name for node in nodes for name in reads(node))}
    made = (name for node in nodes for name in node.output if name in infos and name not in outputs)
    body = onnx.helper.make_graph(
        nodes,
        graph.name,
        [infos[name] for name in inputs if name in read],
        [infos.get(name) or onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in graph.initializer if tensor.name in read],
        value_info=[infos[name] for name in made],
    )
    return onnx.helper.make_model(
        body, opset_imports=model.opset_import, ir_version=model.ir_version, producer_name=model.producer_name
    )


def pieces(model: onnx.ModelProto) -> list[onnx.ModelProto]:
    """What runs on HTP: each region, or else the model itself."""
    placement = Placement.of(model)
    found = [extract(model, each.inputs, each.outputs) for each in placement.regions] if placement else []
    for piece in found:
        piece.metadata_props.extend(entry for entry in model.metadata_props if entry.key != PLACEMENT)
    return found or [model]


def hollowed(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """With one node of that name for each region."""
    stubs = pieces(model)
    for stub, name in zip(stubs, names, strict=True):
        inputs, outputs = ([info.name for info in side] for side in (stub.graph.input, stub.graph.output))
        node = onnx.helper.make_node("Graph", inputs, outputs, name=name, domain="htpforge")
        stub.graph.CopyFrom(onnx.helper.make_graph([node], name, stub.graph.input, stub.graph.output))
    return substituted(model, stubs)


def substituted(model: onnx.ModelProto, parts: Sequence[onnx.ModelProto]) -> onnx.ModelProto:
    """The model with these in the place of whatever made their outputs. The parts are changed: where one of
    their inner names is taken, it gets another."""
    graph = model.graph
    made = {info.name for part in parts for info in part.graph.output}
    wanted = [info.name for info in (*graph.output, *(info for part in parts for info in part.graph.input))]
    nodes = leading_to(graph.node, wanted, made)
    read = {*wanted, *(name for node in nodes for name in reads(node))}
    kept = {name for node in nodes for name in node.output} | read | {info.name for info in graph.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    infos = [info for info in graph.value_info if info.name in kept]
    taken = kept | made | {name for node in nodes for body in graphs_in(node) for name in _defined(body)}
    node_names = {node.name for node in nodes}
    for part in parts:
        _rename_apart(part.graph, taken, node_names)
        nodes += part.graph.node
        constants += part.graph.initializer
        infos += [info for info in part.graph.value_info if info.name not in kept]
    body = onnx.helper.make_graph([], graph.name, graph.input, graph.output, constants, value_info=infos)
    body.node.extend(_in_order(nodes))
    opsets = {each.domain: each for one in (*parts, model) for each in one.opset_import}
    result = onnx.helper.make_model(
        body,
        opset_imports=list(opsets.values()),
        ir_version=model.ir_version,
        producer_name=model.producer_name,
    )
    result.metadata_props.extend(model.metadata_props)
    return result


def _rename_apart(graph: onnx.GraphProto, taken: set[str], node_names: set[str]) -> None:
    def apart(own: set[str], used: set[str]) -> dict[str, str]:
        clashes, new = sorted(own & used), {}
        used |= own
        for name in clashes:
            new[name] = next(each for n in range(2, len(used) + 3) if (each := f"{name}_{n}") not in used)
            used.add(new[name])
        return new

    tensors = apart(_defined(graph) - {"", *(info.name for info in (*graph.input, *graph.output))}, taken)
    nodes = apart({node.name for node in graph.node} - {""}, node_names)
    for node in graph.node:
        node.name = nodes.get(node.name, node.name)
        node.input[:] = [tensors.get(name, name) for name in node.input]
        node.output[:] = [tensors.get(name, name) for name in node.output]
    for item in (*graph.initializer, *graph.value_info):
        item.name = tensors.get(item.name, item.name)


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Each after those that it reads from, and otherwise as they come."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    done: dict[int, None] = {}
    waiting = list(range(len(nodes)))[::-1]
    while waiting:
        before = [makers[x] for x in reads(nodes[waiting[-1]]) if x in makers and makers[x] not in done]
        if before:
            waiting += before[::-1]
        else:
            done[waiting.pop()] = None
    return [nodes[index] for index in done]
