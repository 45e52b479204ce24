"""Matrix products and norms for chips before v73, which multiply a 16-bit tensor only by an 8-bit one."""

import warnings
from dataclasses import replace

import numpy as np

from htpforge.errors import BuildWarning, some
from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import DataType, Graph, Node, Role, Tensor


def with_narrow_factors(graph: Graph) -> Graph:
    """The graph with the second input of each 16-bit MatMul and LayerNorm in 8 bits."""
    tensors, nodes, narrowed = dict(graph.tensors), [], []
    taken = {*graph.tensors, *(node.name for node in graph.nodes)}
    for node in graph.nodes:
        wide = tensors[node.inputs[1]] if node.type in ("MatMul", "LayerNorm") else None
        if wide and wide.dtype is DataType.UFIXED_POINT_16:
            name = f"{node.name}_narrow"
            while name in taken or f"{name}_op" in taken:
                name += "_"
            taken |= {name, f"{name}_op"}
            narrowed.append(node.origin or node.name)
            tensors[name] = _narrowed(wide, name)
            if wide.data is None:
                nodes.append(Node(f"{name}_op", "Convert", [wide.name], [name], origin=node.origin))
            elif node.type == "LayerNorm":
                tensors[name] = _gain(wide, name)
                tensors[node.inputs[2]] = _bias(
                    tensors[node.inputs[2]], tensors[node.inputs[0]], tensors[name]
                )
            node = replace(node, inputs=[node.inputs[0], name, *node.inputs[2:]])
        nodes.append(node)
    if narrowed:
        text = f"Chips before v73 take the second input of {some(narrowed)} in 8 bits only."
        warnings.warn(text, BuildWarning, stacklevel=2)
    used = {name for node in nodes for name in node.inputs}
    kept = {name: tensor for name, tensor in tensors.items() if tensor.data is None or name in used}
    return Graph(graph.name, kept, nodes)


def _gain(wide: Tensor, name: str) -> Tensor:
    """Gains are mostly positive, so they get a range of their own."""
    assert wide.encoding and wide.data is not None
    values = wide.encoding.dequantize(wide.data)
    low, high = float(values.min(initial=0)), float(values.max(initial=1e-4))
    encoding = Encoding.of("uint8", (high - low) / 255, round(-low / (high - low) * 255))
    return Tensor(
        name, Role.CONSTANT, DataType.UFIXED_POINT_8, wide.shape, encoding, encoding.quantize(values)
    )


def _bias(bias: Tensor, data: Tensor, gain: Tensor) -> Tensor:
    """On the grid of the products, unless its own is coarser."""
    assert bias.encoding and data.encoding and gain.encoding and bias.data is not None
    encoding = Encoding.of("int32", max(data.encoding.step * gain.encoding.step, bias.encoding.step))
    steps = np.rint(bias.data * (bias.encoding.step / encoding.step)).astype(np.int32)
    return replace(bias, encoding=encoding, data=steps)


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
