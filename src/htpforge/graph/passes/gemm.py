"""A product with a constant matrix becomes a plain Gemm: HTP's FullyConnected, which has room for a bias."""

import math

import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule, float32
from htpforge.graph.values import array, attribute, is_float, operands, optional, rank, shape


def from_matmul(g: Editor, node: ir.Node) -> ir.Value | None:
    x, weights = operands(node)
    if weights.const_value is None or rank(weights) != 2 or not is_float(x):
        return None
    rows = g.reshape(x, [math.prod(shape(x)[:-1]), shape(x)[-1]])
    product = g.node("Gemm", [rows, weights], {})
    result = g.reshape(product.outputs[0], shape(node.outputs[0]))
    # The layer keeps its name, for overrides.
    if result is not product.outputs[0]:
        product.name, node.name = node.name, g.unique(f"{node.name}/Reshape")
    return result


def plain(g: Editor, node: ir.Node) -> bool:
    """Multiply `alpha` and `beta` into the constants."""
    changed = False
    for index, name in ((1, "alpha"), (2, "beta")):
        factor, value = attribute(node, name, 1.0), optional(node, index)
        constant = array(value)
        if factor != 1 and is_float(node.outputs[0]) and (value is None or constant is not None):
            del node.attributes[name]
            if constant is not None:
                g.set_input(node, index, float32(constant * factor))
            changed = True
    return changed


RULES: dict[str, Rule] = {"Gemm": plain, "MatMul": from_matmul}
