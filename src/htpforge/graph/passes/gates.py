"""`x + x * gate`, as in residual squeeze-and-excite, is `x * (gate + 1)`: one pass over x, not two."""

import math

import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule, float32
from htpforge.graph.values import attribute, first, is_float, made_by, operands, shape, used_once


def residual(g: Editor, node: ir.Node) -> ir.Value | None:
    for x, gated in (operands(node), operands(node)[::-1]):
        product = made_by(gated, "Mul")
        if product is None or not used_once(gated) or not is_float(x) or x not in product.inputs:
            continue
        gate = operands(product)[1] if first(product) is x else first(product)
        if math.prod(shape(gate)) < math.prod(shape(x)) or gate.const_value is not None:
            return g.op("Mul", x, _plus_one(g, gate))
    return None


def _plus_one(g: Editor, gate: ir.Value) -> ir.Value:
    """A hard sigmoid plus one is a Clip, and the layer in front takes in the slope and the offset."""
    node = made_by(gate, "HardSigmoid")
    if node is None or not (
        used_once(gate) and used_once(first(node)) and made_by(first(node), "Conv", "Gemm")
    ):
        return g.op("Add", gate, float32(1))
    sloped = g.op("Mul", first(node), float32(attribute(node, "alpha", 0.2)))
    return g.op(
        "Clip", g.op("Add", sloped, float32(attribute(node, "beta", 0.5) + 1)), float32(1), float32(2)
    )


RULES: dict[str, Rule] = {"Add": residual}
