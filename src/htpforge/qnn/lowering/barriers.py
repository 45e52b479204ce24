"""An op that changes nothing parts the neighbours that HTP's compiler would rewrite wrongly."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from htpforge.qnn.graph import DataType, Graph, Node, Role, Scalar, Tensor
from htpforge.qnn.lowering import neighbours, seams
from htpforge.qnn.lowering.around import Around
from htpforge.qnn.lowering.ops.elementwise import BINARY

RULES = [*seams.RULES, *neighbours.RULES]


def _identity(tensor: Tensor, readers: list[Node]) -> tuple[str, np.ndarray]:
    """A binary op and a constant that leave the tensor as it is.

    The compiler would see through the Max of a tensor and itself. At 16 bits, any Max is slow, so it is
    kept for the readers whose trouble is a sum.
    """
    dtype = tensor.dtype.numpy
    sum_will_do = all(node.type not in ("ElementWiseSelect", "GroupNorm") for node in readers)
    if tensor.dtype is DataType.UFIXED_POINT_16 and tensor.encoding and sum_will_do:
        return "Add", np.array([tensor.encoding.zero], dtype)
    return "Max", np.array([np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min], dtype)


def _barrier(
    graph: Graph, tensor: Tensor, readers: list[Node], origin: str, unique: Callable[[str], str]
) -> list[Node]:
    """Its tensors are added to the graph. A binary op takes at most four axes."""
    nodes: list[Node] = []

    def then(type: str, shape: tuple[int, ...], *others: str, **params: Scalar) -> None:
        source, copy = nodes[-1].outputs[0] if nodes else tensor.name, unique(f"{tensor.name}_apart")
        graph.tensors[copy] = replace(tensor, name=copy, shape=shape, role=Role.INTERMEDIATE, source=None)
        nodes.append(Node(unique(f"{copy}_op"), type, [source, *others], [copy], {**params}, origin))

    (operation, value), other = _identity(tensor, readers), unique(f"{tensor.name}_neutral")
    graph.tensors[other] = Tensor(other, Role.CONSTANT, tensor.dtype, (1,), tensor.encoding, value)
    shape = tensor.shape if len(tensor.shape) <= 4 else (math.prod(tensor.shape[:-3]), *tensor.shape[-3:])
    if shape != tensor.shape:
        then("Reshape", shape)
    then("ElementWiseBinary", shape, other, operation=Scalar(DataType.UINT_32, BINARY[operation]))
    if shape != tensor.shape:
        then("Reshape", tensor.shape)
    return nodes


def with_barriers(graph: Graph, unique: Callable[[str], str]) -> Graph:
    around, nodes, copies = Around(graph), [], dict[str, str]()
    for node in graph.nodes:
        inputs = list(node.inputs)
        for index, name in enumerate(node.inputs):
            tensor = graph.tensors[name]
            if tensor.dtype is DataType.BOOL_8 or not any(rule(around, node, name) for rule in RULES):
                continue
            if name not in copies:
                nodes += _barrier(graph, tensor, around.readers(name), node.origin, unique)
                copies[name] = nodes[-1].outputs[0]
            inputs[index] = copies[name]
        nodes.append(replace(node, inputs=inputs))
    return Graph(graph.name, graph.tensors, nodes)
