"""Hard swish, hard sigmoid and GELU, written out in small ops.

Exporters spell these in too many ways to list. So a group of element-wise nodes that depends on a single
tensor is taken as a function of one number, and compared with each activation over the whole number line.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule, float32
from htpforge.graph.passes.arithmetic import bounds
from htpforge.graph.values import (
    attribute,
    first,
    is_float,
    made_by,
    only_reader,
    operands,
    scalar,
    shape,
    used_once,
    with_scalar,
)

_FAR = np.geomspace(8, 1e12, 60)
_POINTS = np.concatenate([-_FAR, np.linspace(-8, 8, 257), _FAR])
# Exporters round constants such as 1/6 to five digits or more. The two GELUs are 2e-4 apart.
_TOLERANCE = 2e-5
_DEEPEST = 12
_erf = np.vectorize(math.erf)

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
_ELEMENTWISE = {*_FUNCTIONS, "Clip", "HardSigmoid", "Max", "Min", "Relu"}
_INNER = math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)
_ACTIVATIONS: list[tuple[str, dict[str, str], np.ndarray]] = [
    ("HardSwish", {}, _POINTS * np.clip(_POINTS / 6 + 0.5, 0, 1)),
    ("Gelu", {}, _POINTS * (0.5 + 0.5 * _erf(_POINTS / math.sqrt(2)))),
    ("Gelu", {"approximate": "tanh"}, _POINTS * (0.5 + 0.5 * np.tanh(_INNER))),
]


def gated(g: Editor, node: ir.Node) -> ir.Value | bool | None:
    """Where two paths from one tensor meet, they may have made a multiple of an activation."""
    output = node.outputs[0]
    if not is_float(output) or len(_variables(node)) != 2:
        return None
    sources = _sole_sources(output, {}, _DEEPEST)
    if len(sources) < 2 or shape(sources[1]) != shape(output):
        return None
    with np.errstate(all="ignore"):
        curve = _curve(output, {sources[1]: _POINTS})
    factor = curve[-1] / _POINTS[-1]
    if not np.isfinite(curve).all() or factor == 0:
        return None
    for op_type, options, wanted in _ACTIVATIONS:
        if (np.abs(curve / factor - wanted) <= _TOLERANCE * np.maximum(1, np.abs(wanted))).all():
            return _scaled(g, node, g.op(op_type, sources[1], **options), factor)
    return None


def _scaled(g: Editor, node: ir.Node, y: ir.Value, factor: float) -> ir.Value | bool:
    """The last factor, such as 1/6, is often a node of its own, and then takes this one in."""
    last = only_reader(node.outputs[0], "Mul")
    if last is not None and (found := with_scalar(last)) and abs(factor * found[1] - 1) <= _TOLERANCE:
        g.replace(last.outputs[0], y)
        return True
    return y if abs(factor - 1) <= _TOLERANCE else g.op("Mul", y, float32(factor))


def _variables(node: ir.Node) -> list[ir.Value]:
    return [value for value in operands(node) if value.const_value is None]


def _sole_sources(value: ir.Value, known: dict[ir.Value, list[ir.Value]], depth: int) -> list[ir.Value]:
    """The tensor, and then, nearest first, each tensor that it is an element-wise function of."""
    node = value.producer()
    if value not in known:
        known[value] = [value]
        if depth and node is not None and node.op_type in _ELEMENTWISE and _has_only_numbers(node):
            paths = [_sole_sources(x, known, depth - 1) for x in _variables(node)]
            known[value] += [x for x in paths[0] if all(x in path for path in paths[1:])] if paths else []
    return known[value]


def _has_only_numbers(node: ir.Node) -> bool:
    if node.op_type in ("Clip", "Max", "Min"):
        return bounds(node) is not None
    return all(value.const_value is None or value.const_value.size == 1 for value in operands(node))


def _curve(value: ir.Value, known: dict[ir.Value, np.ndarray]) -> np.ndarray:
    """The tensor's values at the probe points."""
    node = value.producer()
    if node is None and value not in known:
        return np.full_like(_POINTS, scalar(value))
    if node is not None and value not in known:
        inputs = [_curve(x, known) for x in operands(node)]
        if node.op_type == "HardSigmoid":
            known[value] = np.clip(
                inputs[0] * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5), 0, 1
            )
        elif limits := bounds(node):
            known[value] = np.clip(inputs[0], *limits)
        else:
            known[value] = _FUNCTIONS[node.op_type](*inputs)
    return known[value]


def hard_sigmoid(g: Editor, node: ir.Node) -> ir.Value | bool | None:
    """`Clip(a * x + b, 0, 1)`, or `Clip(x + 3, 0, 6) / 6` and the like."""
    limits, end = bounds(node), node
    if limits is None or limits[0] != 0 or not 0 < limits[1] < math.inf:
        return None
    if limits[1] != 1:
        last = only_reader(node.outputs[0], "Mul")
        found = with_scalar(last)
        if last is None or found is None or abs(found[1] * limits[1] - 1) > _TOLERANCE:
            return None
        end = last
    x, alpha, beta = first(node), 1 / limits[1], 0.0
    while used_once(x) and (found := with_scalar(made_by(x, "Add", "Mul"))):
        alpha, beta = (alpha, beta + alpha * found[1]) if made_by(x, "Add") else (alpha * found[1], beta)
        x = found[0]
    if x is first(node) or alpha <= 0:
        return None
    g.replace(end.outputs[0], g.op("HardSigmoid", x, alpha=alpha, beta=beta))
    return True


RULES: dict[str, Rule] = {"Add": gated, "Clip": hard_sigmoid, "Mul": gated}
