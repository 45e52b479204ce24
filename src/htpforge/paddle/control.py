"""Paddle's branches and loops, as ONNX's If and Loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx import helper

from htpforge.paddle.builder import Body, Builder, Node, Value
from htpforge.paddle.registry import Unsupported
from htpforge.paddle.tensors import cast, scalar

Convert = Callable[[Sequence[Value]], list[Value | None]]
"""Adds a block's nodes for these arguments, and gives its results."""


def branch(g: Builder, condition: Value, then: Convert, otherwise: Convert) -> list[Value]:
    """A result that one branch lacks is never read there, so zeros stand for it."""
    if condition.data is not None and all(chosen := (then if condition.data.item() else otherwise)([])):
        return [value for value in chosen if value]
    test, scope = scalar(g, condition, "bool"), g.scope
    (first, ones), (second, others) = (_apart(g, each, []) for each in (then, otherwise))
    g.scope, outputs, ends = scope, [], []
    for one, other in zip(ones, others, strict=True):
        if not (known := one or other):
            raise Unsupported("neither branch gives one of its results")
        zeros = np.zeros([dim if isinstance(dim, int) else 1 for dim in known.shape], known.dtype)
        one, other = one or g.constant(zeros), other or g.constant(zeros)
        if (one.rank, one.dtype) != (other.rank, other.dtype):
            raise Unsupported("its branches give results of different ranks or types")
        shape = tuple(a if a == b else g.symbol() for a, b in zip(one.shape, other.shape, strict=True))
        outputs.append(Value(g, f"{scope}/If", one.dtype, shape))
        ends.append((one, other))
    bodies = {
        name: _body(g, [], nodes, [pair[side] for pair in ends])
        for side, (name, nodes) in enumerate([("then_branch", first), ("else_branch", second)])
    }
    g.nodes.append(Node(helper.make_node("If", [], []), [test], outputs, bodies))
    return outputs


def loop(g: Builder, condition: Value, initial: Sequence[Value], convert: Convert) -> list[Value]:
    """The body is converted again until all sizes that a turn changes are dynamic."""
    test, scope = scalar(g, condition, "bool"), g.scope
    carried = [Value(g, f"{scope}/carried", value.dtype, value.shape) for value in initial]
    opened: set[tuple[int, int]] = set()

    def turn(arguments: Sequence[Value]) -> list[Value | None]:
        again, *results = (value for value in convert(arguments) if value)
        pairs = zip(results, arguments, strict=True)
        return [scalar(g, again, "bool"), *(_like(g, result, argument) for result, argument in pairs)]

    while True:
        nodes, found = _apart(g, turn, carried)
        ends = [value for value in found if value]
        changed = {
            (index, axis)
            for index, (before, after) in enumerate(zip(carried, ends[1:], strict=True))
            for axis in range(before.rank)
            if before.shape[axis] != after.shape[axis]
        }
        if changed <= opened:
            break
        opened |= changed
        carried = [
            replace(x, shape=tuple(g.symbol() if (n, a) in opened else dim for a, dim in enumerate(x.shape)))
            for n, x in enumerate(carried)
        ]
    g.scope = scope
    counters = [
        Value(g, f"{scope}/{name}", np.dtype(kind), ()) for name, kind in (("turn", "int64"), ("on", "bool"))
    ]
    outputs = [replace(value, name=f"{scope}/Loop") for value in carried]
    body = _body(g, [*counters, *carried], nodes, ends)
    g.nodes.append(Node(helper.make_node("Loop", [], []), [None, test, *initial], outputs, {"body": body}))
    return outputs


def _like(g: Builder, result: Value, argument: Value) -> Value:
    """Paddle lets a scalar turn into a vector of one, and back."""
    if result.rank != argument.rank:
        if set(result.shape + argument.shape) != {1}:
            raise Unsupported("a turn changes the rank of a variable")
        result = g.op("Reshape", result, [1] * argument.rank, shape=argument.shape)
    return cast(g, result, argument.dtype)


def _apart(g: Builder, convert: Convert, arguments: Sequence[Value]) -> tuple[list[Node], list[Value | None]]:
    outer, g.nodes = g.nodes, []
    try:
        return g.nodes, convert(arguments)
    finally:
        g.nodes = outer


def _body(g: Builder, inputs: list[Value], nodes: list[Node], results: Sequence[Value]) -> Body:
    """Each output has to be made by a node of the body's own."""
    outputs = [Value(g, f"{g.scope}/result", value.dtype, value.shape) for value in results]
    copies = [
        Node(helper.make_node("Identity", [], []), [a], [b]) for a, b in zip(results, outputs, strict=True)
    ]
    return Body(inputs, nodes + copies, outputs)
