"""Text for people: what is in a context binary, and the nodes of a QNN graph."""

import json
import re

import numpy as np

from htpforge.model.placement import cpu_lines, where_it_runs
from htpforge.qnn.compile.context import Info
from htpforge.qnn.graph import Graph, Node, Role, Scalar, Tensor

_OPERATIONS = {
    "ElementWiseBinary": "add and divide equal floor_div fmod greater greater_equal less less_equal maximum "
    "minimum mod multiply not_equal or power squared_difference subtract xor",
    "ElementWiseNeuron": "elu gelu hard_sigmoid hard_swish relu relu_min_max sigmoid softplus tanh",
    "ElementWiseUnary": "abs asin atan ceil cos exp floor log neg not reciprocal round rsqrt sign sin sqrt",
}


def context_lines(info: Info) -> list[str]:
    facts = {
        "SoC": f"{info['soc'] or 'not in the table'} (id {info['soc_id']})" if info["soc_id"] else None,
        "Architecture": info["arch"],
        "QNN version": f"{info['qnn_version']} ({info['qnn_build']}); needs a runtime at least as new",
        "VTCM": info["vtcm_mb"] and f"{info['vtcm_mb']} MB",
        "Optimization": info["optimization"],
        "Shared weights": f"{info['shared_weights_bytes']} bytes" if info["shared_weights_bytes"] else "none",
    }
    lines = [f"{label:<16}{'not recorded' if value is None else value}" for label, value in facts.items()]
    for graph in info["graphs"]:
        axes = "".join(f", {axis} = {value}" for axis, value in graph["axes"].items())
        rows = [_port_row(side, port) for side in ("input", "output") for port in graph[f"{side}s"]]
        lines += ["", f"Graph {_name(graph['name'])}{axes}", *(f"  {line}" for line in aligned(rows))]
    for whole in info.get("placement", ()):
        lines += [
            "",
            f"{_name(whole['wrapper'])}: {where_it_runs(whole)}",
            *(f"  {x}" for x in cpu_lines(whole)),
        ]
    return lines


def graph_lines(graph: Graph) -> list[str]:
    """Inputs, nodes and outputs, one a line. Nothing is numbered or aligned, so a change stays local."""
    return [
        *(f"input {_tensor(tensor)}" for tensor in graph.inputs),
        *(_node(node, graph) for node in graph.nodes),
        *(f"output {_tensor(tensor)}" for tensor in graph.outputs),
    ]


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)).rstrip() for row in rows]


def _port_row(side: str, port: Info) -> list[str]:
    encoding, source = port["encoding"], port["source"]
    layouts = {
        None: "layout not recorded",
        "source": "source layout",
        "permuted": f"permuted {source['permutation']}",
    }
    return [
        side,
        _name(port["name"]),
        port["dtype"],
        str(port["shape"]),
        str(layouts.get(port["layout"], port["layout"])),
        f"scale {encoding['scale']:.9g}, offset {encoding['offset']}" if encoding else "not quantized",
        f"(source: {_name(source['name'])} {source['dtype']} {source['shape']})" if port["layout"] else "",
    ]


def _node(node: Node, graph: Graph) -> str:
    def operand(name: str) -> str:
        """Constants have no line of their own, so they are described where they are used."""
        tensor = graph.tensors.get(name)
        return (
            _tensor(tensor)
            if tensor and (name in node.outputs or tensor.role is Role.CONSTANT)
            else _name(name)
        )

    params = [f"{name}={_param(node, name, value)}" for name, value in sorted(node.params.items())]
    arguments = ", ".join([*map(operand, node.inputs), *params])
    return f"{node.type} {_name(node.name)}({arguments}) -> {', '.join(map(operand, node.outputs))}"


def _param(node: Node, name: str, value: Scalar | Tensor) -> str:
    if isinstance(value, Tensor):
        return str(np.asarray(value.data).tolist()).replace(" ", "")
    words = _OPERATIONS.get(node.type, "").split() if name == "operation" else []
    return words[int(value.value)] if 0 <= value.value < len(words) else f"{value.value:.10g}"


def _tensor(tensor: Tensor) -> str:
    text = f"{_name(tensor.name)}:{tensor.dtype.name.lower()}[{'x'.join(map(str, tensor.shape))}]"
    encoding = tensor.encoding
    if encoding is None:
        return text
    if encoding.axis is None:
        return f"{text}{{scale={encoding.step:.9g} offset={-encoding.zero}}}"
    return f"{text}{{axis={encoding.axis} scales={encoding.scale.min():.9g}..{encoding.scale.max():.9g}}}"


def _name(name: str) -> str:
    """Quoted if it could be misread, or could send control codes to a terminal."""
    return name if re.fullmatch(r"[\w./:@+-]+", name) else json.dumps(name)
