"""Attention masks without their huge constants.

Logits plus -10000 share one encoding with that constant, which leaves them a handful of levels; -3.4e38
leaves them none. Any fixed smaller constant would be wrong for logits that are large enough. So a masked
position gets the smallest logit of its row, less a margin: its weight is nothing, whatever the logits, and
the range hardly grows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule, float32, int64
from htpforge.graph.factors import compact
from htpforge.graph.passes.arithmetic import bounds
from htpforge.graph.values import (
    array,
    attribute,
    attributes,
    first,
    is_float,
    made_by,
    operands,
    rank,
    scalar,
    shape,
    with_scalar,
)

MARGIN = 20.0  # exp(-20) is 2e-9, under the precision of float32
_HUGE = -500.0
_SWALLOWS = -1e9  # adding this to a logit leaves nothing of it
_MOVES = ("Expand", "Reshape", "Slice", "Tile", "Transpose")
_DEEPEST = 10


class Mask(NamedTuple):
    places: ir.Value  # 1.0 where it masks, and 0.0 elsewhere
    swallows: bool  # a row that is all masked comes out uniform, not as if it had no mask
    infinite: bool  # or it comes out as NaN


class Masked(NamedTuple):
    """A tensor as the sum of an ordinary part, if it has one, and huge negative numbers in some places."""

    rest: ir.Value | None
    masks: Sequence[Mask] = ()


def softmax(g: Editor, node: ir.Node) -> bool:
    x = first(node)
    parts = _split(g, x, 1.0, _DEEPEST) if is_float(x) else None
    if parts is None or parts.rest is None:
        return False
    axis = int64([attribute(node, "axis", -1) % rank(x) - rank(x)])
    count = _count(g, parts.masks, x)
    if not all(mask.swallows for mask in parts.masks):
        count = g.op("Sub", count, g.op("ReduceMin", count, axis))
    # Exporters follow the softmax with a test for NaN, to find the rows that are all -inf.
    for test in [reader for reader in node.outputs[0].consumers() if reader.op_type == "IsNaN"]:
        closed = g.op("ReduceMin", _count(g, [mask for mask in parts.masks if mask.infinite], x), axis)
        g.replace(test.outputs[0], _broadcast(g, _is_set(g, closed), x))
    logits = _broadcast(g, parts.rest, x)
    floor = g.op("Add", g.op("ReduceMin", logits, axis), float32(-MARGIN))
    g.set_input(node, 0, g.op("Where", _is_set(g, count), floor, logits))
    return True


def open_places(g: Editor, node: ir.Node) -> ir.Value | None:
    """`causal + flags == 0`, with which transformers' decoders find the padding that is not yet masked."""
    total = made_by(first(node), "Add") if scalar(node.inputs[1]) == 0 and is_float(first(node)) else None
    for causal, flags in itertools.permutations(operands(total)) if total else ():
        known, inputs = array(causal), _flag_inputs(flags, _DEEPEST)
        if known is None or inputs is None or not inputs <= g.may_be_flags:
            continue
        if known.any() and ((known == 0) | (known <= _HUGE)).all():
            g.flags |= inputs
            unset = g.op("Equal", flags, node.inputs[1])
            return _broadcast(g, g.op("And", unset, g.constant(compact(known == 0))), node.outputs[0])
    return None


def _count(g: Editor, masks: Sequence[Mask], logits: ir.Value) -> ir.Value:
    """How many of the masks cover each place."""
    places = [mask.places for mask in masks] or [g.constant(float32(0))]
    count = functools.reduce(lambda a, b: g.op("Add", a, b), places)
    return g.reshape(count, (1,) * (rank(logits) - rank(count)) + shape(count))


def _added(places: ir.Value, level: float) -> Mask:
    return Mask(places, level <= _SWALLOWS, level == -math.inf)


def _split(g: Editor, value: ir.Value, factor: float, depth: int) -> Masked | None:
    """Find the masks in a tensor that reaches the softmax multiplied by `factor`."""
    constant, node = array(value), value.producer()
    if constant is not None:
        return _constant(g, constant, factor)
    if node is None or not depth or not is_float(value):
        return None
    if found := _from_flags(g, value, factor):
        return found
    if node.op_type in ("Add", "Sub"):
        return _sum(g, node, factor, depth - 1)
    if node.op_type == "Where":
        return _where(g, node, factor, depth - 1)
    if node.op_type == "Mul" and (scaled := with_scalar(node)):
        parts = _split(g, scaled[0], factor * scaled[1], depth - 1)
        if parts is None or parts.rest is None:
            return parts
        return Masked(g.op("Mul", parts.rest, node.inputs[1]), parts.masks)
    if (limits := bounds(node)) and limits[0] * factor <= _HUGE and limits[1] == math.inf:
        parts = _split(g, first(node), factor, depth - 1)  # the limit only keeps masks from reaching -inf
        return parts and Masked(parts.rest, [mask._replace(infinite=False) for mask in parts.masks])
    if node.op_type in _MOVES and (parts := _split(g, first(node), factor, depth - 1)):
        masks = [mask._replace(places=_moved(g, node, mask.places)) for mask in parts.masks]
        return Masked(None if parts.rest is None else _moved(g, node, parts.rest), masks)
    return None


def _constant(g: Editor, constant: np.ndarray, factor: float) -> Masked | None:
    effect = constant.astype(np.float64) * factor
    huge = effect <= _HUGE
    # A position bias may fall smoothly to any depth; a mask has a gap.
    if not huge.any() or huge.all() or np.abs(effect[~huge]).max() > -_HUGE / 4:
        return None
    rest = np.where(huge, 0, constant)
    mask = _added(g.constant(compact(float32(huge))), effect[huge].max())
    return Masked(g.constant(float32(rest)) if rest.any() else None, [mask])


def _sum(g: Editor, node: ir.Node, factor: float, depth: int) -> Masked | None:
    a, b = operands(node)
    left = _split(g, a, factor, depth)
    right = _split(g, b, factor if node.op_type == "Add" else -factor, depth)
    if left is None and right is None:
        return None
    left, right = left or Masked(a), right or Masked(b)
    if right.rest is None:
        rest = left.rest
    elif left.rest is None:
        rest = right.rest if node.op_type == "Add" else g.op("Neg", right.rest)
    else:
        rest = g.op(node.op_type, left.rest, right.rest)
    return Masked(rest, [*left.masks, *right.masks])


def _where(g: Editor, node: ir.Node, factor: float, depth: int) -> Masked | None:
    condition, if_true, if_false = operands(node)
    for fill, other in ((if_true, if_false), (if_false, if_true)):
        constant = array(fill)
        if constant is None or not constant.size or not (constant.astype(np.float64) * factor <= _HUGE).all():
            continue
        chosen = condition if fill is if_true else g.op("Not", condition)
        mask = _added(g.op("Cast", chosen, to=int(ir.DataType.FLOAT)), float(constant.flat[0]) * factor)
        test, known = made_by(condition, "Cast"), array(other)
        # `m.masked_fill(m.bool(), huge)` leaves only zeros of m.
        if (known is not None and not known.any()) or (fill is if_true and test and first(test) is other):
            return Masked(None, [mask])
        parts = _split(g, other, factor, depth) or Masked(other)
        return Masked(parts.rest, [*parts.masks, mask._replace(swallows=True)])
    return None


def _from_flags(g: Editor, value: ir.Value, factor: float) -> Masked | None:
    """Arithmetic that turns 0 and 1 into 0 and a huge number: `(1 - mask) * -10000`, `log(mask)`."""
    steps = []
    while (inputs := _flag_inputs(value, _DEEPEST)) is None:
        node = made_by(value, "Add", "Log", "Mul", "Neg", "Sub")
        variables = [] if node is None else [x for x in operands(node) if scalar(x) is None]
        if node is None or len(variables) != 1:
            return None
        steps.append(node)
        value = variables[0]
    levels = np.array([0.0, 1.0])
    with np.errstate(all="ignore"):
        for node in reversed(steps):
            levels = _STEPS[node.op_type](
                *(levels if scalar(x) is None else scalar(x) for x in operands(node))
            )
        levels = levels * factor
    if not (levels.max() == 0 and levels.min() <= _HUGE) or not inputs <= g.may_be_flags:
        return None
    g.flags |= inputs
    return Masked(None, [_added(value if levels[1] else g.op("Sub", float32(1), value), levels.min())])


def _times(a: np.ndarray | float, b: np.ndarray | float) -> np.ndarray:
    """Whoever multiplies a mask by -inf means its zeros to stay zeros."""
    return np.where(np.equal(a, 0) | np.equal(b, 0), 0, np.multiply(a, b))


_STEPS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Log": np.log,
    "Mul": _times,
    "Neg": np.negative,
    "Sub": np.subtract,
}


def _flag_inputs(value: ir.Value, depth: int) -> set[str] | None:
    """The graph inputs that must hold only 0 and 1 for the tensor to; None if that would not be enough."""
    constant, node = array(value), value.producer()
    if value.dtype == ir.DataType.BOOL:
        return set()
    if constant is not None:
        return set() if ((constant == 0) | (constant == 1)).all() else None
    if node is None:
        return {str(value.name)}
    if node.op_type in (*_MOVES, "Cast", "Gather", "Trilu"):
        sources = [first(node)]
    elif node.op_type in ("Concat", "Max", "Min", "Mul") or (
        node.op_type == "Sub" and scalar(first(node)) == 1
    ):
        sources = operands(node)
    else:
        return None
    inputs: set[str] = set()
    for source in sources:
        found = _flag_inputs(source, depth - 1) if depth else None
        if found is None:
            return None
        inputs |= found
    return inputs


def _broadcast(g: Editor, x: ir.Value, like: ir.Value) -> ir.Value:
    return x if shape(x) == shape(like) else g.op("Expand", x, int64(shape(like)))


def _moved(g: Editor, move: ir.Node, x: ir.Value) -> ir.Value:
    if move.op_type == "Expand":
        return x
    return g.op(move.op_type, _broadcast(g, x, first(move)), *move.inputs[1:], **attributes(move))


def _is_set(g: Editor, count: ir.Value) -> ir.Value:
    move = made_by(count, "Reshape")
    cast = made_by(count if move is None else first(move), "Cast")
    if cast is not None and first(cast).dtype == ir.DataType.BOOL:
        return g.reshape(first(cast), shape(count))
    return g.op("Greater", count, float32(0.5))


RULES: dict[str, Rule] = {"Equal": open_places, "Softmax": softmax}
