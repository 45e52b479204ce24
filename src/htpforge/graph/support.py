"""Ops that no later stage could do anything with, reported together."""

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from htpforge.errors import UserError, some
from htpforge.graph.evaluate import schema
from htpforge.graph.values import OPSET, optional, scalar

CUT_BEFORE = "Cut the graph before it with `outputs`, and run the rest in the app."
_DYNAMIC_QUANTIZATION = {
    "ConvInteger",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeLinear",
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "QAttention",
    "QEmbedLayerNormalization",
}
_BLOCK_QUANTIZATION = {"GatherBlockQuantized", "MatMulBnb4", "MatMulNBits"}
_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_FROM_FLOAT = "Start from the float model and let calibrate quantize it, or quantize it statically (QDQ)."


def refuse_unknown(graph: ir.Graph, opset: int, readable: Collection[tuple[str, str]]) -> None:
    """Refuse ops outside ONNX's default domain, other than the `readable` (domain, op type) pairs."""

    def unknown(node: ir.Node) -> bool:
        if (node.domain, node.op_type) in readable:
            return False
        return bool(node.domain) or not (schema(node.op_type, opset) or schema(node.op_type, OPSET))

    nodes = list(graph.all_nodes())
    _refuse(
        nodes,
        lambda node: node.op_type in _DYNAMIC_QUANTIZATION,
        "the model uses dynamic quantization or bare integer products, but HTP needs a fixed encoding for "
        "every tensor",
        _FROM_FLOAT,
    )
    _refuse(
        nodes,
        lambda node: node.op_type in _BLOCK_QUANTIZATION,
        "the model has block-quantized weights, which are not supported",
        _FROM_FLOAT,
    )
    _refuse(
        nodes,
        unknown,
        f"the model has unknown ops, which are not in ONNX opset {opset}",
        "Export it with standard ops only (not after ONNX Runtime's optimizer), or cut the graph before them "
        "with `outputs`.",
    )


def is_random(node: ir.Node) -> bool:
    training = node.op_type == "Dropout" and bool(scalar(optional(node, 2)))
    return training or node.op_type in _RANDOM


def refuse_unrunnable(graph: ir.Graph) -> None:
    """Refuse what is left, once constants are folded, that a compiled graph cannot do."""
    nodes = list(graph)
    _refuse(
        nodes,
        is_random,
        "the model draws random numbers, which a context binary cannot do",
        "Export it with the noise as an input, or cut the graph before these nodes with `outputs`.",
    )
    _refuse(
        nodes,
        lambda node: any(not isinstance(v.type, ir.TensorType) for v in node.outputs if v.uses()),
        "the model passes on lists or optional values, and HTP takes only tensors",
        CUT_BEFORE,
    )


def _refuse(nodes: Iterable[ir.Node], test: Callable[[ir.Node], bool], problem: str, fix: str) -> None:
    found: dict[str, list[str]] = {}
    for node in filter(test, nodes):
        found.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), []).append(str(node.name))
    lines = [f"  {op_type}: {some(names)}" for op_type, names in found.items()]
    if lines:
        raise UserError("\n".join([f"{problem}:", *lines]), fix)
