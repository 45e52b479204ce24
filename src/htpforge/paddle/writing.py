"""Write what a builder holds as an ONNX model."""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from htpforge.model.weights import is_large, to_tensor
from htpforge.paddle.builder import Builder, Node, Value, type_proto


def write_model(
    g: Builder, inputs: Sequence[Value], outputs: Mapping[str, Value], *, keep_unused_inputs: bool
) -> onnx.ModelProto:
    """The nodes that lead to `outputs`. A node is named after its first result, as Paddle's tensor was."""
    names = {value: value.name for value in inputs}
    results = []
    for name, value in outputs.items():
        if names.get(value) != name and (value in names or value.data is not None):
            source, value = value, Value(g, name, value.dtype, value.shape)
            g.nodes.append(Node(helper.make_node("Identity", [], []), [source], [value]))
        names.setdefault(value, name if name not in names.values() else f"{name}.out")
        results.append(value)
    nodes, used = _live_nodes(g.nodes, results)

    large = is_large(sum(value.data.nbytes for value in used if value and value.data is not None))
    opsets = [helper.make_opsetid("", g.opset)]
    model = onnx.ModelProto(
        ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets, producer_name="htpforge"
    )
    graph = model.graph
    graph.name = "paddle"
    tensor_names, node_names = _Names(list(names.values())), _Names([])

    def write(nodes: list[Node], into: onnx.GraphProto, ends: Sequence[Value] = ()) -> None:
        for node in nodes:
            for value in filter(None, [*node.inputs, *node.outputs]):
                if value in names:
                    continue
                names[value] = tensor_names.unique(value.name)
                if value.data is not None:
                    graph.initializer.append(to_tensor(value.data, names[value], large))
                elif value not in ends:
                    into.value_info.add(name=names[value], type=type_proto(value))
            written = into.node.add(
                name=node_names.unique(node.outputs[0].name),
                op_type=node.proto.op_type,
                input=[names[value] if value else "" for value in node.inputs],
                output=[names[value] for value in node.outputs],
                attribute=node.proto.attribute,
            )
            for attribute, body in node.bodies.items():
                inner = written.attribute.add(name=attribute, type=onnx.AttributeProto.GRAPH).g
                inner.name = attribute
                names.update({value: tensor_names.unique(value.name) for value in body.inputs})
                write(_live_nodes(body.nodes, body.outputs)[0], inner, body.outputs)
                for side, values in ((inner.input, body.inputs), (inner.output, body.outputs)):
                    side.extend(helper.make_value_info(names[value], type_proto(value)) for value in values)

    write(nodes, graph)
    for value in inputs:
        if keep_unused_inputs or value in used:
            graph.input.add(name=names[value], type=type_proto(value))
    for value in results:
        graph.output.add(name=names[value], type=type_proto(value))
    return model


def _live_nodes(nodes: list[Node], results: list[Value]) -> tuple[list[Node], set[Value | None]]:
    used: set[Value | None] = set(results)
    live = []
    for node in reversed(nodes):
        if used.intersection(node.outputs):
            used.update(node.inputs, *(_live_nodes(b.nodes, b.outputs)[1] for b in node.bodies.values()))
            live.append(node)
    return live[::-1], used


class _Names:
    def __init__(self, taken: list[str]) -> None:
        self.taken = set(taken)
        self.counts: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self.counts[wanted] += 1
            name = f"{wanted}_{self.counts[wanted]}"
        self.taken.add(name)
        return name
