"""Element-wise arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import cast, dtype_of, scalar, squeeze, unsqueeze

Unary = Callable[[Builder, Value], Value]
Binary = Callable[[Builder, Value, Value], Value]


def _node(kind: str) -> Callable[..., Value]:
    return lambda g, *operands: g.op(kind, *operands)


def _as_float(g: Builder, x: Value) -> Value:
    return x if x.is_float else cast(g, x, "float32")


def _logic(kind: str) -> Callable[..., Value]:
    return lambda g, *operands: g.op(kind, *(cast(g, x, "bool") for x in operands))


def _bitwise(kind: str) -> Callable[..., Value]:
    return lambda g, *operands: g.op(kind if operands[0].dtype == bool else f"Bitwise{kind}", *operands)


def at_least(g: Builder, x: Value, y: Value) -> Value:
    if g.opset < 16:  # ONNX cannot infer GreaterOrEqual's shape there.
        return g.op("Or", g.op("Greater", x, y), g.op("Equal", x, y))
    return g.op("GreaterOrEqual", x, y)


def _remainder(g: Builder, x: Value, y: Value) -> Value:
    return x - g.op("Floor", x / y) * y if x.is_float else x % y


def _floor_divide(g: Builder, x: Value, y: Value) -> Value:
    return g.op("Floor", x / y) if x.is_float else (x - x % y) / y


_REAL_FUNCTIONS = "acos acosh asin asinh atan atanh cos cosh erf exp log reciprocal sin sinh sqrt tan tanh"
_OF_FLOATS: dict[str, Unary] = {
    **{name: _node(name.capitalize()) for name in _REAL_FUNCTIONS.split()},
    "expm1": lambda g, x: g.op("Exp", x) - 1,
    "log1p": lambda g, x: g.op("Log", x + 1),
    "log2": lambda g, x: g.op("Log", x) / math.log(2),
    "log10": lambda g, x: g.op("Log", x) / math.log(10),
    "rsqrt": lambda g, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "isnan": _node("IsNaN"),
    "isinf": _node("IsInf"),
    "isfinite": lambda g, x: g.op("Not", g.op("Or", g.op("IsNaN", x), g.op("IsInf", x))),
}
_UNARY: dict[str, Unary] = {
    "abs": _node("Abs"),
    "sign": _node("Sign"),
    "square": lambda g, x: x * x,
    "floor": lambda g, x: g.op("Floor", x) if x.is_float else x,
    "ceil": lambda g, x: g.op("Ceil", x) if x.is_float else x,
    "logical_not": _logic("Not"),
    "bitwise_not": _bitwise("Not"),
}
_BINARY: dict[str, Binary] = {
    "add": _node("Add"),
    "subtract": _node("Sub"),
    "multiply": lambda g, x, y: g.op("And" if x.dtype == bool else "Mul", x, y),
    "divide": _node("Div"),
    "elementwise_pow": _node("Pow"),
    "maximum": _node("Max"),
    "minimum": _node("Min"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "equal": _node("Equal"),
    "not_equal": lambda g, x, y: g.op("Not", g.op("Equal", x, y)),
    "greater_than": _node("Greater"),
    "greater_equal": at_least,
    "less_than": _node("Less"),
    "less_equal": lambda g, x, y: at_least(g, y, x),
    **{f"logical_{kind.lower()}": _logic(kind) for kind in ("And", "Or", "Xor")},
    **{f"bitwise_{kind.lower()}": _bitwise(kind) for kind in ("And", "Or", "Xor")},
}


def _unary(compute: Unary, of_floats: bool) -> Unary:
    return lambda g, x: compute(g, _as_float(g, x) if of_floats else x)


def _binary(compute: Binary) -> Binary:
    def convert(g: Builder, x: Value, y: Value, *, axis: int = -1) -> Value:
        if axis != -1 and x.rank != y.rank:
            x, y = _line_up(g, x, y.rank, axis), _line_up(g, y, x.rank, axis)
        return compute(g, *promote(g, x, y))

    return convert


def _line_up(g: Builder, x: Value, rank: int, axis: int) -> Value:
    """Legacy broadcasting: the operand of lower rank starts at `axis` of the other."""
    if x.rank >= rank or x.shape in ((), (1,)):
        return x
    if not 0 <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    x = squeeze(g, x, range(rank - axis, x.rank))  # Trailing ones may overhang.
    return unsqueeze(g, x, range(x.rank, rank - axis))


def promote(g: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """Both in one type: a float wins over an integer, and a tensor over a scalar of its kind."""
    if x.dtype == y.dtype:
        return x, y
    winner = max(x, y, key=lambda v: (v.is_float, v.dtype != bool, v.rank > 0, v.dtype.itemsize))
    return cast(g, x, winner.dtype), cast(g, y, winner.dtype)


for _name, _function in (_OF_FLOATS | _UNARY).items():
    converts(_name)(_unary(_function, _name in _OF_FLOATS))
for _name, _operation in _BINARY.items():
    converts(_name)(_binary(_operation))


@converts("scale")
def scale(
    g: Builder,
    x: Value,
    factor: Value | None = None,
    bias_tensor: Value | None = None,
    *,
    bias: float = 0.0,
    bias_after_scale: bool = True,
) -> Value:
    if x.dtype == bool:
        return cast(g, scale(g, cast(g, x, "float32"), factor, bias=bias), "bool")
    times: Value | float = scalar(g, factor, x.dtype) if factor else 1
    if isinstance(times, Value) and times.data == 1:
        times = 1
    plus = scalar(g, bias_tensor, x.dtype) if bias_tensor else bias
    return x * times + plus if bias_after_scale else (x + plus) * times


@converts("increment")
def increment(g: Builder, x: Value, *, value: float = 1.0, step: float | None = None) -> Value:
    return x + (value if step is None else step)


@converts("pow")
def power(g: Builder, x: Value, exponent: Value | None = None, *, y: float = 1.0) -> Value:
    return g.op("Pow", x, scalar(g, exponent, x.dtype) if exponent else y)


@converts("round")
def round_(g: Builder, x: Value, *, decimals: int = 0) -> Value:
    """Halves go to the even neighbour, as in Paddle 3."""
    if not x.is_float:
        return x
    return g.op("Round", x * 10.0**decimals) / 10.0**decimals


@converts("clip")
def clip(g: Builder, x: Value, low: Value, high: Value) -> Value:
    def bound(value: Value) -> Value:
        if value.data is not None and not x.is_float:  # An absent bound is written as the largest float.
            limits = np.iinfo(x.dtype)
            return g.constant(int(min(max(value.data.item(), limits.min), limits.max)), x.dtype)
        return scalar(g, value, x.dtype)

    bounds = [bound(low), bound(high)]
    return g.op("Clip", x, *(None if b.data is not None and abs(b.data) > 3e38 else b for b in bounds))


@converts("add_n")
def add_n(g: Builder, terms: list[Value]) -> Value:
    return functools.reduce(Value.__add__, terms)


@converts("where")
def where(g: Builder, condition: Value, x: Value, y: Value) -> Value:
    x, y = promote(g, x, y)
    if x.dtype == bool:  # ONNX Runtime has no Where for booleans.
        return g.op("Or", g.op("And", condition, x), g.op("And", g.op("Not", condition), y))
    return g.op("Where", cast(g, condition, "bool"), x, y)


@converts("masked_fill")
def masked_fill(g: Builder, x: Value, mask: Value, value: Value) -> Value:
    return where(g, mask, cast(g, value, x.dtype), x)


@converts("cast")
def cast_(g: Builder, x: Value, *, dtype: str | int) -> Value:
    return cast(g, x, dtype_of(dtype))


@converts("assign", "assign_out", "share_data", "memcpy", "memcpy_d2h", "memcpy_h2d")
def assign(g: Builder, x: Value) -> Value:
    return x
