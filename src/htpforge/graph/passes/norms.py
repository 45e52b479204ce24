"""Layer norm and RMS norm, written out in small ops.

Written out, the squares get an encoding of their own, which has to span the square of the input's range, and
in fp16 they overflow. Inside one LayerNorm op they do neither. The scale and bias are folded in afterwards.
"""

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule, float32, int64
from htpforge.graph.values import (
    array,
    attribute,
    first,
    is_float,
    made_by,
    operands,
    optional,
    rank,
    reduced_axes,
    scalar,
    shape,
    with_constant,
    with_scalar,
)

Statistic = tuple[ir.Value, list[int]]  # a tensor, and the axes that it is taken over


def divided(g: Editor, node: ir.Node) -> ir.Value | None:
    """`y / sqrt(variance + epsilon)`"""
    y, deviation = operands(node)
    root = made_by(deviation, "Sqrt")
    return None if root is None else _normalized(g, y, first(root))


def multiplied(g: Editor, node: ir.Node) -> ir.Value | None:
    """`y * rsqrt(variance + epsilon)`, where the scale may be multiplied into the second factor."""
    a, b = operands(node)
    return _times_inverse(g, a, b) or _times_inverse(g, b, a)


def distributed(g: Editor, node: ir.Node) -> ir.Value | None:
    """TensorFlow's `x * inverse + (bias - mean * inverse)`."""
    for left, right in _both_orders(node):
        product, rest = made_by(left, "Mul"), made_by(right, "Sub")
        other = None if rest is None else made_by(rest.inputs[1], "Mul")
        if product is None or rest is None or other is None or array(first(rest)) is None:
            continue
        for x, inverse in _both_orders(product):
            for mean in [mean for mean, factor in _both_orders(other) if factor is inverse and _mean(mean)]:
                if y := _times_inverse(g, g.op("Sub", x, mean), inverse):
                    return g.op("Add", y, first(rest))
    return None


def complete(g: Editor, node: ir.Node) -> bool:
    """Give a LayerNormalization a bias, so that later stages meet one form."""
    if optional(node, 2) is not None or array(node.inputs[1]) is None or not is_float(first(node)):
        return False
    g.set_input(node, 2, np.zeros(shape(operands(node)[1]), np.float32))
    return True


def _both_orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    a, b = operands(node)
    return [(a, b), (b, a)]


def _times_inverse(g: Editor, y: ir.Value, inverse: ir.Value) -> ir.Value | None:
    node = inverse.producer()
    if node is None:
        return None
    if node.op_type == "Mul" and array(node.inputs[1]) is not None:
        plain = _times_inverse(g, y, first(node))
        return None if plain is None else g.op("Mul", plain, node.inputs[1])
    if node.op_type == "Pow" and scalar(node.inputs[1]) == -0.5:
        return _normalized(g, y, first(node))
    if node.op_type == "Reciprocal" or (node.op_type == "Div" and scalar(first(node)) == 1):
        root = made_by(node.inputs[-1], "Sqrt")
        return None if root is None else _normalized(g, y, first(root))
    return None


def _normalized(g: Editor, y: ir.Value, radicand: ir.Value) -> ir.Value | None:
    """`y / sqrt(radicand)` as a norm, if it is one."""
    variance, epsilon = with_scalar(made_by(radicand, "Add")) or (radicand, 0.0)
    # The unbiased variance has a factor of n / (n - 1).
    variance, factor = with_scalar(made_by(variance, "Mul")) or (variance, 1.0)
    if not is_float(y) or epsilon < 0 or factor <= 0:
        return None
    spread, power = _variance(variance), _mean_square(variance)
    if spread is not None and _centred(y) == spread:
        normal = _layer_norm(g, *spread, epsilon / factor)
    elif power is not None and power[0] is y:
        normal = _rms_norm(g, *power, epsilon / factor)
    elif scaled := with_constant(made_by(y, "Mul")):
        plain = _normalized(g, scaled[0], radicand)
        return None if plain is None else g.op("Mul", plain, scaled[1])
    else:
        return None
    return normal if factor == 1 else g.op("Mul", normal, float32(factor**-0.5))


def _mean(value: ir.Value | None) -> Statistic | None:
    node = made_by(value, "ReduceMean")
    if node is None or not attribute(node, "keepdims", 1) or not reduced_axes(node):
        return None
    return first(node), reduced_axes(node)


def _centred(value: ir.Value) -> Statistic | None:
    """`x - mean(x)`"""
    node = made_by(value, "Sub")
    mean = None if node is None else _mean(node.inputs[1])
    return mean if node is not None and mean is not None and mean[0] is first(node) else None


def _squared(value: ir.Value | None) -> ir.Value | None:
    node = made_by(value, "Mul")
    return first(node) if node is not None and node.inputs[0] is node.inputs[1] else None


def _mean_square(value: ir.Value) -> Statistic | None:
    mean = _mean(value)
    x = None if mean is None else _squared(mean[0])
    return None if mean is None or x is None else (x, mean[1])


def _variance(value: ir.Value) -> Statistic | None:
    """`mean((x - mean(x))^2)`, or `mean(x^2) - mean(x)^2`, which may be kept from going negative."""
    if power := _mean_square(value):
        centred = _centred(power[0])
        return centred if centred is not None and centred[1] == power[1] else None
    limit = made_by(value, "Relu")
    difference = made_by(value if limit is None else first(limit), "Sub")
    if difference is None:
        return None
    power = _mean_square(first(difference))
    return power if power == _mean(_squared(difference.inputs[1])) else None


def _layer_norm(g: Editor, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    order = [axis for axis in range(rank(x)) if axis not in axes] + axes
    x = g.transpose(x, order)
    axis = rank(x) - len(axes)
    ones = np.ones(shape(x)[axis:], np.float32)
    y = g.op("LayerNormalization", x, ones, np.zeros_like(ones), axis=axis, epsilon=epsilon)
    return g.transpose(y, np.argsort(order))


def _rms_norm(g: Editor, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    """Opset 21 has no RMS norm. But x and -x side by side have mean 0, and their variance is mean(x^2)."""
    axis = axes[-1]
    y = _layer_norm(g, g.op("Concat", x, g.op("Neg", x), axis=axis), axes, epsilon)
    return g.op("Slice", y, int64([0]), int64([shape(x)[axis]]), int64([axis]))


RULES: dict[str, Rule] = {
    "Add": distributed,
    "Div": divided,
    "LayerNormalization": complete,
    "Mul": multiplied,
}
