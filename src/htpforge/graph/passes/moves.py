"""Chains of Reshape and Transpose become the shortest chain that puts every element in the same place."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule
from htpforge.graph.values import Shape, array, first, made_by, permutation, shape, used_once
from htpforge.graph.views import View, merged_runs

# An order of elements as nested loops, outermost first: each one's length, and its step in the source.
Loops = list[tuple[int, int]]
Step = tuple[str, Sequence[int]]  # a Reshape with its shape, or a Transpose with its permutation
_HIGHEST_RANK = 5  # on HTP
_LONGEST = 6


def to_reshape(g: Editor, node: ir.Node) -> ir.Value:
    return g.reshape(first(node), shape(node.outputs[0]))


def shorten(g: Editor, node: ir.Node) -> ir.Value | None:
    target = shape(node.outputs[0])
    if 0 in target:
        return None
    chain = [node]
    while len(chain) < _LONGEST and (earlier := made_by(first(chain[0]), "Reshape", "Transpose")):
        chain.insert(0, earlier)
    for start in range(len(chain)):
        steps = _shortest(chain[start:])
        if steps is not None and _is_better(steps, chain[start:]):
            x = first(chain[start])
            for op_type, numbers in steps:
                x = g.reshape(x, numbers) if op_type == "Reshape" else g.transpose(x, numbers)
            return x
    if node.op_type == "Reshape" and (written := array(node.inputs[1])) is not None and written.size:
        return g.reshape(first(node), target) if written.min() < 1 else None  # spell out 0 and -1
    return None


def _is_better(steps: list[Step], chain: list[ir.Node]) -> bool:
    freed = chain[-1:]
    while len(freed) < len(chain) and used_once(first(freed[-1])):
        freed.append(chain[-len(freed) - 1])
    old = (len(freed), sum(node.op_type == "Transpose" for node in freed))
    new = (len(steps), sum(op_type == "Transpose" for op_type, _ in steps))
    # At equal cost it still pays to reach past a shared node, which may then lose its last reader.
    return (new < old and new[1] <= old[1]) or (new == old and len(freed) < len(chain))


def _shortest(chain: list[ir.Node]) -> list[Step] | None:
    source, target = shape(first(chain[0])), shape(chain[-1].outputs[0])
    loops = list(View.dense(source).runs)
    for node in chain:
        if node.op_type == "Transpose":
            axes = View(shape(first(node)), tuple(loops)).runs_by_axis()
            if axes is None:
                return None
            loops = list(merged_runs(loop for axis in permutation(node) for loop in axes[axis]))
    if len(loops) <= 1:
        return [] if source == target else [("Reshape", target)]
    if (perm := _permutation_of(source, loops, target)) is not None:
        done = tuple(source[axis] for axis in perm) == target
        return [("Transpose", perm)] if done else [("Transpose", perm), ("Reshape", target)]
    axes = View(target, tuple(loops)).runs_by_axis()
    if axes is not None and all(len(axis) <= 1 for axis in axes):
        return _gather([axis[0] if axis else (1, 0) for axis in axes])
    return [*_gather(loops), ("Reshape", target)] if len(loops) <= _HIGHEST_RANK else None


def _permutation_of(source: Shape, loops: Loops, target: Shape) -> list[int] | None:
    """A Transpose of the source that gives this order, if the loops cut through none of its axes."""
    steps = [math.prod(source[axis + 1 :]) for axis in range(len(source))]
    order = []
    for length, step in loops:
        axes = [axis for axis, size in enumerate(source) if size > 1 and step <= steps[axis] < step * length]
        if not axes or steps[axes[-1]] != step or math.prod(source[axis] for axis in axes) != length:
            return None
        order += axes
    units = [axis for axis, size in enumerate(source) if size == 1]
    # Axes of size one go where the target has them, if that saves a Reshape.
    if len(target) == len(source) and [source[axis] for axis in order] == [n for n in target if n > 1]:
        return [(units if size == 1 else order).pop(0) for size in target]
    # Otherwise the batch stays first and the others keep their neighbour, so NCHW to NHWC still reads so.
    for axis in reversed(units):
        order.insert(0 if axis == 0 else order.index(axis + 1) if axis + 1 in order else len(order), axis)
    return order


def _gather(loops: Loops) -> list[Step]:
    """A Reshape to one axis for each loop, and the Transpose that nests them in this order."""
    moving = iter(
        sorted((i for i, (length, _) in enumerate(loops) if length > 1), key=lambda i: -loops[i][1])
    )
    stored = [next(moving) if length > 1 else i for i, (length, _) in enumerate(loops)]
    return [
        ("Reshape", [loops[i][0] for i in stored]),
        ("Transpose", [stored.index(i) for i in range(len(loops))]),
    ]


RULES: dict[str, Rule] = {
    "Reshape": shorten,
    "Transpose": shorten,
    **dict.fromkeys(["Flatten", "Squeeze", "Unsqueeze"], to_reshape),
}
