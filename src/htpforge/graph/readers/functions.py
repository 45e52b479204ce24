"""Functions of one number that HTP has no op for."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor
from htpforge.graph.readers.registry import Results, expands, is_wanted, reads
from htpforge.graph.values import attribute, attributes, first, is_float, is_random, shape


def _root(g: Editor, x: ir.Value, sign: float, constant: float) -> ir.Value:
    """sqrt(sign * x^2 + constant), which rounding cannot make negative."""
    return g.op("Sqrt", g.op("Relu", g.op("Add", g.op("Mul", g.op("Mul", x, x), sign), constant)))


def _asin(g: Editor, x: ir.Value) -> ir.Value:
    return g.op("Mul", g.op("Atan", g.op("Div", x, g.op("Add", _root(g, x, -1.0, 1.0), 1.0))), 2.0)


def _hyperbolic(g: Editor, x: ir.Value, op_type: str) -> ir.Value:
    return g.op("Mul", g.op(op_type, g.op("Exp", x), g.op("Exp", g.op("Neg", x))), 0.5)


def _asinh(g: Editor, x: ir.Value) -> ir.Value:
    return g.op("Mul", g.op("Sign", x), g.op("Log", g.op("Add", g.op("Abs", x), _root(g, x, 1.0, 1.0))))


def _atanh(g: Editor, x: ir.Value) -> ir.Value:
    return g.op("Mul", g.op("Sub", g.op("Log", g.op("Add", x, 1.0)), g.op("Log", g.op("Sub", 1.0, x))), 0.5)


_FORMULAS: dict[str, Callable[[Editor, ir.Value], ir.Value]] = {
    "Acos": lambda g, x: g.op("Sub", math.pi / 2, _asin(g, x)),
    "Acosh": lambda g, x: g.op("Log", g.op("Add", x, _root(g, x, 1.0, -1.0))),
    "Asin": _asin,
    "Asinh": _asinh,
    "Atanh": _atanh,
    "Cosh": lambda g, x: _hyperbolic(g, x, "Add"),
    "Sinh": lambda g, x: _hyperbolic(g, x, "Sub"),
    "Tan": lambda g, x: g.op("Div", g.op("Sin", x), g.op("Cos", x)),
}


@expands(*_FORMULAS)
def by_formula(g: Editor, node: ir.Node) -> Results:
    return _FORMULAS[node.op_type](g, first(node)) if is_float(first(node)) else None


@reads("Expm1", "Log1p", domains=("",))
def near_zero(g: Editor, node: ir.Node) -> Results:
    """Without their extra digits near zero, which no encoding would hold."""
    if node.op_type == "Expm1":
        return g.op("Sub", g.op("Exp", first(node)), 1.0)
    return g.op("Log", g.op("Add", first(node), 1.0))


@expands("Celu")
def celu(g: Editor, node: ir.Node) -> Results:
    alpha = attribute(node, "alpha", 1.0)
    return g.op("Mul", g.op("Elu", g.op("Mul", first(node), 1 / alpha)), alpha)


@expands("Dropout")
def dropout(g: Editor, node: ir.Node) -> Results:
    """Its mask is all true."""
    if is_random(node) or not is_wanted(node, 1):
        return None
    return [first(node), g.constant(np.ones(shape(first(node)), bool))]


@expands("OneHot")
def one_hot(g: Editor, node: ir.Node) -> Results:
    if not is_float(first(node)):
        return None
    return g.op("OneHot", g.cast(first(node), ir.DataType.INT64), *node.inputs[1:], **attributes(node))
