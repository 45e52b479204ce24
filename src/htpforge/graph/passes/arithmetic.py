"""One spelling for simple arithmetic, so that the other passes have few forms to match.

A constant comes second and is as small as broadcasting allows. Sub and Div by a constant are Add and Mul.
"""

import functools
import math

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule, float32
from htpforge.graph.factors import compact, is_moderate
from htpforge.graph.values import (
    array,
    attributes,
    first,
    is_float,
    made_by,
    operands,
    optional,
    reduced_axes,
    scalar,
    shape,
    used_once,
    with_constant,
    with_scalar,
)

# x / 3 and x * (1 / 3) may fall on different sides of a whole number.
_ROUNDING = {"Cast", "Ceil", "Equal", "Floor", "Round"}


def add_or_multiply(g: Editor, node: ir.Node) -> ir.Value | bool | None:
    if _constant_second(node):
        return True
    found = with_constant(node)
    if found is None:
        return None
    x, constant = found
    small = compact(constant)
    if small.size == 1 and small.item() == (0 if node.op_type == "Add" else 1):
        return x
    inner = with_constant(made_by(x, node.op_type))
    if inner and used_once(x) and is_moderate(constant) and is_moderate(inner[1]):
        merged = constant + inner[1] if node.op_type == "Add" else constant * inner[1]
        if merged.size <= max(constant.size, inner[1].size):
            return g.op(node.op_type, inner[0], merged)
    if small.size < constant.size:
        g.set_input(node, 1, small)
        return True
    return _mean(g, x, small) if node.op_type == "Mul" else None


def _constant_second(node: ir.Node) -> bool:
    a, b = operands(node)
    if a.const_value is None or b.const_value is not None:
        return False
    node.replace_input_with(0, b)
    node.replace_input_with(1, a)
    return True


def _mean(g: Editor, x: ir.Value, factor: np.ndarray) -> ir.Value | None:
    """A sum over n things, divided by n."""
    total = made_by(x, "ReduceSum")
    if total is None or factor.size != 1 or not used_once(x):
        return None
    count = math.prod(shape(first(total))[axis] for axis in reduced_axes(total))
    if not math.isclose(factor.item() * count, 1, rel_tol=1e-6):
        return None
    return g.op("ReduceMean", *total.inputs, **attributes(total))


def subtract(g: Editor, node: ir.Node) -> ir.Value | None:
    constant = array(node.inputs[1])
    return g.op("Add", first(node), -constant) if constant is not None and is_float(first(node)) else None


def divide(g: Editor, node: ir.Node) -> ir.Value | None:
    x, divisor = operands(node)
    constant, output = array(divisor), node.outputs[0]
    if not is_float(x) or any(reader.op_type in _ROUNDING for reader in output.consumers()):
        return None
    if constant is None or not (np.abs(constant) > 1e-30).all():
        return None
    return g.op("Mul", x, float32(1 / constant.astype(np.float64)))


def power(g: Editor, node: ir.Node) -> ir.Value | None:
    found = with_scalar(node)
    if found is None:
        return None
    x, exponent = found
    if exponent == 1:
        return x
    if exponent == 2:
        return g.op("Mul", x, x)
    return g.op("Sqrt", x) if exponent == 0.5 else None


def total(g: Editor, node: ir.Node) -> ir.Value:
    return functools.reduce(lambda a, b: g.op("Add", a, b), operands(node))


def bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The limits of a Relu, a Clip, or a Min or Max with a number."""
    if node is None or not is_float(first(node)):
        return None
    if node.op_type == "Relu":
        return 0.0, math.inf
    if node.op_type == "Clip":
        low = -math.inf if optional(node, 1) is None else scalar(node.inputs[1])
        high = math.inf if optional(node, 2) is None else scalar(node.inputs[2])
        return None if low is None or high is None else (low, high)
    found = with_scalar(node) if node.op_type in ("Min", "Max") else None
    if found is None:
        return None
    return (found[1], math.inf) if node.op_type == "Max" else (-math.inf, found[1])


def clip(g: Editor, node: ir.Node) -> ir.Value | bool | None:
    """Two limits in a row are one Clip, and a lower limit of zero is a Relu."""
    if node.op_type in ("Min", "Max") and len(node.inputs) == 2 and _constant_second(node):
        return True
    outer, x = bounds(node), first(node)
    if outer is None:
        return None
    earlier = x.producer()
    inner = bounds(earlier) if earlier is not None and earlier.inputs and used_once(x) else None
    if earlier is not None and inner is not None:
        low, high = max(inner[0], outer[0]), min(inner[1], outer[1])
        if low < high:
            return g.op(
                "Clip", first(earlier), *(float32(b) if math.isfinite(b) else None for b in (low, high))
            )
    return g.op("Relu", x) if outer == (0, math.inf) and node.op_type != "Relu" else None


RULES: dict[str, Rule] = {
    "Add": add_or_multiply,
    "Div": divide,
    "Mul": add_or_multiply,
    "Pow": power,
    "Sub": subtract,
    "Sum": total,
    **dict.fromkeys(["Clip", "Max", "Min", "Relu"], clip),
}
