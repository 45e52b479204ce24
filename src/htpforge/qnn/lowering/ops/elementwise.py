"""Arithmetic, comparisons and logic, with broadcasting."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import BOOL, FP16, INT32, Format, Unsupported
from htpforge.qnn.lowering.layouts import MAX_RANK, arrange
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Activation, Constant, Value, with_rank

BINARY = {
    "Add": 0,
    "And": 1,
    "Div": 2,
    "Equal": 3,
    "Greater": 6,
    "GreaterOrEqual": 7,
    "Less": 8,
    "LessOrEqual": 9,
    "Max": 10,
    "Min": 11,
    "Mod": 12,
    "Mul": 13,
    "NotEqual": 14,
    "Or": 15,
    "Pow": 16,
    "Sub": 18,
    "Xor": 19,
}
UNARY = {
    "Abs": 0,
    "Atan": 2,
    "Ceil": 3,
    "Cos": 4,
    "Exp": 5,
    "Floor": 6,
    "Log": 7,
    "Neg": 8,
    "Not": 9,
    "Round": 11,
    "Sign": 13,
    "Sin": 14,
    "Sqrt": 15,
}
_PEAKS = {"Atan": 1.58, "Cos": 1.01, "Sin": 1.01}
"""At 16 bits these wrap round instead of saturating, so their outputs span all that they can give."""


def number(value: float) -> Constant:
    """A real scalar for a float, an integer one for an int."""
    return Constant("number", np.array(value, np.int32 if isinstance(value, int) else np.float32))


def pointwise(g: Builder, type: str, x: Value, format: Format, **params: Any) -> Activation:
    """An op on each element alone runs on the tensor as it is stored."""
    x = g.activation(x, format)
    if len(x.tensor.shape) > MAX_RANK:
        return g.op(type, [x], arrange([x]), format, x.shape, **params)
    return Activation(g.node(type, [x.tensor], x.tensor.shape, format, **params), x.view)


def recast(g: Builder, x: Activation, format: Format) -> Activation:
    """The stored numbers in another type."""
    return x if x.format == format else Activation(g.node("Cast", [x.tensor], x.tensor.shape, format), x.view)


def as_flags(g: Builder, x: Activation) -> Activation:
    return x if x.format == BOOL else binary(g, "NotEqual", x, number(0.0 if x.is_real else 0), BOOL)


def on_integers(g: Builder, flags: Activation, function: Callable[[Activation], Value]) -> Activation:
    """For an op that HTP has for integers but not for booleans."""
    return as_flags(g, g.activation(function(recast(g, flags, INT32))))


def broadcast(g: Builder, type: str, inputs: list[Value], format: Format, **params: Any) -> Activation:
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    like = format if format.is_real else _common_format(inputs)
    varying = [x for x in inputs if prod(x.shape) > 1]
    if lead := _stored_alike(varying):  # No layout is needed, so even a pending shuffle stays pending.
        stored = lead.tensor.shape
        tensors = [
            g.dense(
                Activation.of(g.activation(x).tensor).reshaped(stored) if x in varying else x.reshaped([1]),
                like,
            )
            for x in inputs
        ]
        return Activation(g.node(type, tensors, stored, format, **params), lead.view.reshaped(shape))
    inputs = [with_rank(x, len(shape)) for x in inputs]
    layout = arrange(inputs)
    return g.op(type, [g.place(x, layout, like) for x in inputs], layout, format, shape, **params)


def _stored_alike(values: list[Value]) -> Activation | None:
    """The first of the values, if all are read from their tensors in the same way."""
    lead = values[0] if values else None
    if not isinstance(lead, Activation) or len(lead.tensor.shape) > MAX_RANK:
        return None
    return lead if all(isinstance(x, Activation) and x.view == lead.view for x in values) else None


def binary(g: Builder, operation: str, a: Value, b: Value, format: Format) -> Activation:
    if operation == "Sub" and format.is_quantized and isinstance(b, Constant) and b.data.size == 1:
        operation, b = "Add", _negated(b)  # Soon after a Convert, HTP can get a scalar's subtraction wrong.
    return broadcast(g, "ElementWiseBinary", [a, b], format, operation=BINARY[operation])


def _negated(x: Constant) -> Constant:
    if (own := x.encoding) is None:
        return replace(x, data=np.asarray(-x.data))
    mirrored = Encoding.of(own.dtype, own.scale, sum(own.limits) - own.zero)  # So nothing is rounded.
    return Constant(x.name, np.asarray(~x.data), mirrored)


def unary(g: Builder, operation: str, x: Value, format: Format) -> Activation:
    if format == INT32 and operation == "Sign":
        return binary(g, "Min", binary(g, "Max", x, number(-1), format), number(1), format)
    if format == INT32 and operation != "Abs":
        raise Unsupported(f"HTP's {operation} takes no integers")
    if format.is_fixed_16 and (peak := _PEAKS.get(operation)):
        format = format.spanning(-peak, peak)
    return pointwise(g, "ElementWiseUnary", x, format, operation=UNARY[operation])


def select(g: Builder, condition: Value, a: Value, b: Value, format: Format) -> Activation:
    return broadcast(g, "ElementWiseSelect", [condition, a, b], format)


def _common_format(inputs: list[Value]) -> Format | None:
    formats = [x.format for x in inputs if isinstance(x, Activation) and x.is_real]
    return FP16 if FP16 in formats else max(formats, key=lambda format: format.bits, default=None)


@lowers("Add", "Sub", "Mul", "Div", to="ElementWiseBinary")
def arithmetic(g: Builder, a: Value, b: Value) -> Value:
    return binary(g, g.step.op, a, b, g.result_format(a, b))


@lowers("Pow", to="ElementWiseBinary")
def power(g: Builder, x: Value, exponent: Value) -> Value:
    """Of reals. A square is a multiplication."""
    if isinstance(exponent, Constant) and np.allclose(exponent.values, 2) and x.shape == g.shape:
        return binary(g, "Mul", x, x, g.result_format(x))
    if not x.is_real or not (exponent.is_real or isinstance(exponent, Constant)):
        raise Unsupported("HTP has no powers of integers")
    if isinstance(exponent, Constant):
        exponent = Constant(exponent.name, exponent.values.astype(np.float32))
    return binary(g, "Pow", x, exponent, g.result_format(x, exponent))


@lowers("Max", "Min", to="ElementWiseBinary")
def extreme(g: Builder, *inputs: Value) -> Value:
    format = g.result_format(*inputs)
    return reduce(lambda a, b: a if a is b else binary(g, g.step.op, a, b, format), inputs)


@lowers("Sum", "Mean", to="ElementWiseBinary")
def total(g: Builder, *inputs: Value) -> Value:
    format = g.result_format(*inputs)
    result, *rest = (g.activation(x, format) for x in inputs)
    for x in rest:
        (low, high), (more_low, more_high) = result.format.bounds, x.format.bounds
        partial = format.spanning(low + more_low, high + more_high)
        result = binary(g, "Add", result, x, format if x is rest[-1] and g.step.op == "Sum" else partial)
    return result if g.step.op == "Sum" else binary(g, "Mul", result, number(1 / len(inputs)), format)


@lowers(
    "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor", to="ElementWiseBinary"
)
def predicate(g: Builder, a: Value, b: Value) -> Value:
    if g.step.op == "Equal" and g.activation(a).format == BOOL:
        return unary(g, "Not", binary(g, "Xor", a, b, BOOL), BOOL)
    return binary(g, g.step.op, a, b, BOOL)


@lowers("Where", to="ElementWiseSelect")
def where(g: Builder, condition: Value, a: Value, b: Value) -> Value:
    if a is b and a.shape == g.shape:
        return a
    if isinstance(condition, Constant) and condition.data.all() == condition.data.any():
        chosen = a if condition.data.all() else b
        if chosen.shape == g.shape:
            return chosen
    return select(g, condition, a, b, g.result_format(a, b))


@lowers("IsNaN", to="ElementWiseBinary")
def is_nan(g: Builder, x: Value) -> Value:
    """A quantized tensor holds none."""
    return binary(g, "Less" if g.activation(x).format.is_quantized else "NotEqual", x, x, BOOL)


@lowers("Abs", "Ceil", "Cos", "Exp", "Floor", "Not", "Round", "Sign", "Sin", "Sqrt", to="ElementWiseUnary")
def function(g: Builder, x: Value) -> Value:
    return unary(g, g.step.op, x, g.result_format(x))


@lowers("Neg", to="ElementWiseUnary ElementWiseBinary")
def negate(g: Builder, x: Value) -> Value:
    return unary(g, "Neg", x, g.result_format(x)) if x.is_real else binary(g, "Sub", number(0), x, g.wanted)


@lowers("Log", to="ElementWiseUnary")
def log(g: Builder, x: Value) -> Value:
    """At 16 bits HTP overflows on an output scale of 1/16384 or less, so the finest used is 1/8192."""
    format = g.result_format(x)
    return unary(g, "Log", x, format.no_finer_than(2**-13) if format.is_fixed_16 else format)


@lowers("Mod", to="ElementWiseBinary")
def modulo(g: Builder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    """Of integers, with the divisor's sign."""
    if fmod:
        raise Unsupported("HTP has only the integer form, with fmod = 0")
    return binary(g, "Mod", a, b, g.wanted)


@lowers("Reciprocal", to="ElementWiseBinary")
def reciprocal(g: Builder, x: Value) -> Value:
    return binary(g, "Div", number(1.0), x, g.result_format(x))
