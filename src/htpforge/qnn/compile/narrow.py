"""Matrix products for chips before v73, which multiply a 16-bit tensor only by an 8-bit one."""

import warnings
from dataclasses import replace

import numpy as np

from htpforge.errors import BuildWarning, some
from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Graph, Node, Role, Tensor


def with_narrow_factors(graph: Graph) -> Graph:
    """The graph with the second input of each 16-bit MatMul in 8 bits, as a w8a16 layer's weights are."""
    tensors, nodes, narrowed = dict(graph.tensors), [], []
    taken = {*graph.tensors, *(node.name for node in graph.nodes)}
    for node in graph.nodes:
        if node.type == "MatMul" and (wide := tensors[node.inputs[1]]).dtype is DataType.UFIXED_POINT_16:
            name = f"{node.name}_narrow"
            while name in taken or f"{name}_op" in taken:
                name += "_"
            taken |= {name, f"{name}_op"}
            narrowed.append(node.origin or node.name)
            tensors[name] = _narrowed(wide, name)
            if wide.data is None:
                nodes.append(Node(f"{name}_op", "Convert", [wide.name], [name], origin=node.origin))
            node = replace(node, inputs=[node.inputs[0], name, *node.inputs[2:]])
        nodes.append(node)
    if narrowed:
        text = f"Chips before v73 take the second input of {some(narrowed)} in 8 bits only."
        warnings.warn(text, BuildWarning, stacklevel=2)
    used = {name for node in nodes for name in node.inputs}
    kept = {name: tensor for name, tensor in tensors.items() if tensor.data is None or name in used}
    return Graph(graph.name, kept, nodes)


def _narrowed(wide: Tensor, name: str) -> Tensor:
    assert wide.encoding is not None
    encoding = Encoding.of("uint8", wide.encoding.step * 257, round(wide.encoding.zero / 257))
    if wide.data is None:
        return Tensor(name, Role.INTERMEDIATE, DataType.UFIXED_POINT_8, wide.shape, encoding)
    steps = np.rint((wide.data.astype(np.int32) - wide.encoding.zero) / 257) + encoding.zero
    return Tensor(
        name,
        Role.CONSTANT,
        DataType.UFIXED_POINT_8,
        wide.shape,
        encoding,
        steps.clip(0, 255).astype(np.uint8),
    )
