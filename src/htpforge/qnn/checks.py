"""What must hold of a graph before it is compiled. The library takes much of this without a word."""

import math

from htpforge.errors import UserError
from htpforge.qnn.graph import DataType, Graph, Node, Role, Tensor
from htpforge.qnn.socs import Soc

LAYERS = {"Conv2d", "DepthWiseConv2d", "TransposeConv2d", "Conv3d", "FullyConnected"}
_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = 1.5e-45, 3.4e38


def check_graph(graph: Graph) -> None:
    known = {
        name for name, tensor in graph.tensors.items() if tensor.role not in (Role.OUTPUT, Role.INTERMEDIATE)
    }
    params = [value for node in graph.nodes for value in node.params.values() if isinstance(value, Tensor)]
    for tensor in [*graph.tensors.values(), *params]:
        if problem := _problem_with(tensor):
            raise UserError(f"Tensor {tensor.name!r} of graph {graph.name!r} {problem}.")
    for node in graph.nodes:
        for name in [*node.inputs, *node.outputs]:
            if name not in graph.tensors or (name in node.inputs and name not in known):
                raise UserError(f"{describe_node(node)} uses {name!r}, which nothing before it gives.")
        known.update(node.outputs)
    for tensor in graph.outputs:
        if tensor.name not in known:
            raise UserError(f"No node of graph {graph.name!r} gives its output {tensor.name!r}.")


def check_fits(graph: Graph, soc: Soc) -> None:
    """Catches what the plan cannot see: an already quantized model may hold anything."""
    for node in graph.nodes:
        tensors = [graph.tensors[name] for name in [*node.inputs, *node.outputs]]
        half = next((tensor for tensor in tensors if tensor.dtype is DataType.FLOAT_16), None)
        if half and not soc.fp16:
            raise UserError(
                f"{soc.name} has no fp16 support, but {describe_node(node)} uses {half.name!r} in fp16.",
                "Quantize the whole model (precision: w8a16), or choose another SoC.",
            )
        wide = node.type in LAYERS and tensors[1].dtype.is_quantized and tensors[1].dtype.bits == 16
        if wide and not soc.wide_weights:
            raise UserError(
                f"{soc.name} (v{soc.arch}) has no 16-bit weights, but {describe_node(node)} has them.",
                "Use precision: w8a16, or a SoC of v73 or later.",
            )


def describe_node(node: Node) -> str:
    return f"{node.origin} (QNN {node.type} {node.name!r})" if node.origin else f"{node.type} {node.name!r}"


def _problem_with(tensor: Tensor) -> str:
    count, encoding = math.prod(tensor.shape), tensor.encoding
    if not tensor.name or "\0" in tensor.name:
        return "has a name that is empty or holds a NUL"
    if tensor.role is Role.NULL:
        return ""
    if tensor.role is Role.CONSTANT and (tensor.data is None or tensor.data.size != count):
        return f"has shape {list(tensor.shape)} but {0 if tensor.data is None else tensor.data.size} values"
    if count * tensor.dtype.bits // 8 >= 2**32:
        return "is 4 GB or more, which QNN cannot address"
    if encoding is None:
        return f"is {tensor.dtype.name} but has no encoding" if tensor.dtype.is_quantized else ""
    if encoding.axis is not None and not 0 <= encoding.axis < len(tensor.shape):
        return f"has rank {len(tensor.shape)} but is quantized along axis {encoding.axis}"
    if encoding.block_size:
        return "" if encoding.is_lpbq else "is quantized in blocks that are not LPBQ"
    wanted = 1 if encoding.axis is None else tensor.shape[encoding.axis]
    if encoding.scale.size != wanted:
        return f"needs {wanted} scales and offsets, and has {encoding.scale.size}"
    bad = [scale for scale in encoding.scale.tolist() if not _SMALLEST_FLOAT32 <= scale <= _LARGEST_FLOAT32]
    return f"has the scale {bad[0]}; a scale must be a positive float32" if bad else ""
