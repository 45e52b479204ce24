"""What ONNX Runtime's optimizer fuses, but for attention."""

import math

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor
from htpforge.graph.readers.reductions import statistics
from htpforge.graph.readers.registry import MICROSOFT, Blocked, Results, given, is_wanted, plus, reads
from htpforge.graph.values import attribute, attributes, first, operands, optional, rank, shape

_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Elu": ["alpha"]}


@reads("Gelu", "BiasGelu", "FastGelu")
def gelu(g: Editor, node: ir.Node) -> Results:
    x = plus(g, first(node), optional(node, 1))
    return g.op("Gelu", x, approximate="tanh" if node.op_type == "FastGelu" else "none")


@reads("QuickGelu")
def quick_gelu(g: Editor, node: ir.Node) -> Results:
    x = first(node)
    return g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, attribute(node, "alpha", 1.702))))


def _rms_norm(g: Editor, x: ir.Value, gain: ir.Value, axis: int, epsilon: float) -> ir.Value:
    """In the form that passes/norms.py knows."""
    power = g.op("ReduceMean", g.op("Mul", x, x), list(range(axis % rank(x), rank(x))))
    return g.op("Mul", g.op("Div", x, g.op("Sqrt", g.op("Add", power, epsilon))), gain)


@reads("SimplifiedLayerNormalization", domains=("", MICROSOFT))
@reads("RMSNormalization", domains=("",))
def rms_norm(g: Editor, node: ir.Node) -> Results:
    x, gain = operands(node)
    return _rms_norm(g, x, gain, attribute(node, "axis", -1), attribute(node, "epsilon", 1e-5))


@reads("SkipSimplifiedLayerNormalization")
def skip_rms_norm(g: Editor, node: ir.Node) -> Results:
    total = plus(g, first(node), optional(node, 3), given(node, 1))
    return [_rms_norm(g, total, given(node, 2), -1, attribute(node, "epsilon", 1e-12)), None, None, total]


@reads("SkipLayerNormalization")
def skip_layer_norm(g: Editor, node: ir.Node) -> Results:
    total, epsilon = (
        plus(g, first(node), optional(node, 4), given(node, 1)),
        attribute(node, "epsilon", 1e-12),
    )
    y = g.op("LayerNormalization", total, given(node, 2), optional(node, 3), epsilon=epsilon)
    return [y, *statistics(g, total, -1, epsilon), total]


@reads("EmbedLayerNormalization")
def embed_layer_norm(g: Editor, node: ir.Node) -> Results:
    ids, segments, mask = first(node), optional(node, 1), optional(node, 7)
    batch, length = shape(ids)
    places = optional(node, 8) or g.constant(np.arange(length)[None])
    total = plus(
        g,
        g.op("Gather", given(node, 2), ids),
        g.op("Gather", given(node, 3), places),
        segments and g.op("Gather", given(node, 4), segments),
    )
    y = g.op("LayerNormalization", total, *node.inputs[5:7], epsilon=attribute(node, "epsilon", 1e-12))
    lengths = g.op("ReduceSum", mask, [1], keepdims=0) if mask else g.constant(np.zeros(batch, np.int32))
    return [y, lengths if is_wanted(node, 1) else None, total]


@reads("FusedMatMul", "TransposeMatMul")
def fused_matmul(g: Editor, node: ir.Node) -> Results:
    factors = []
    for x, side in zip(operands(node), "AB", strict=True):
        order = list(range(rank(x)))
        if attribute(node, f"transBatch{side}", 0):
            order = [*order[1:-1], 0, order[-1]]
        if attribute(node, f"trans{side}", 0):
            order[-2:] = order[-2:][::-1]
        factors.append(g.transpose(x, order))
    return g.op("Mul", g.op("MatMul", *factors), attribute(node, "alpha", 1.0))


@reads("FusedConv", "FusedGemm")
def fused_layer(g: Editor, node: ir.Node) -> Results:
    options = {name: value for name, value in attributes(node).items() if not name.startswith("activation")}
    y = plus(g, g.op(node.op_type.removeprefix("Fused"), *node.inputs[:3], **options), optional(node, 3))
    function, listed = (
        attribute(node, "activation", "Identity"),
        list(attribute(node, "activation_params", ())),
    )
    if function == "Clip":
        return g.op("Clip", y, *listed)
    if function not in (
        "Identity",
        "Relu",
        "Sigmoid",
        "Tanh",
        "Softplus",
        "Softsign",
        "HardSwish",
        *_PARAMETERS,
    ):
        raise Blocked(f"its activation {function} is not supported")
    names = _PARAMETERS.get(function, [])
    named = {
        name: attribute(node, f"activation_{name}")
        for name in names
        if f"activation_{name}" in node.attributes
    }
    return g.op(function, y, **dict(zip(names, listed, strict=False)) | named)


@reads("BiasSoftmax")
def bias_softmax(g: Editor, node: ir.Node) -> Results:
    x, bias = operands(node)
    width = math.prod(shape(x)[attribute(node, "axis", 1) :])
    count = math.prod(shape(bias)) // width
    rows = [count, -1, width] if attribute(node, "is_inner_broadcast", 0) else [-1, count, width]
    total = g.op("Add", g.reshape(x, rows), g.reshape(bias, [abs(size) for size in rows]))
    return g.reshape(g.op("Softmax", total), shape(x))
