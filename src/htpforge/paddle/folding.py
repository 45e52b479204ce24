"""Work out constants and sizes while the graph is built.

PIR passes axes, sizes and shapes as tensors, and ONNX wants many of them as constants. Folding the rest of
the graph is the simplify stage's job.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from htpforge.paddle.builder import Value

# No constant is made larger than this, or than its operands, so a damaged shape cannot exhaust memory.
MAX_ELEMENTS = 1 << 16

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


# These only move their first operand's elements, so they also work on sizes that are symbols.
_MOVES: dict[str, Callable[..., Any]] = {
    "Slice": _slice,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Transpose": lambda x, perm: x.transpose(perm),
}
# Each is exact, so the bytes do not depend on the machine.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.mod,
    "Neg": np.negative,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Where": np.where,
    "Tile": np.tile,
    "Cast": lambda x, to: x,
}


def fold(
    kind: str, inputs: Sequence["Value | None"], attributes: Mapping[str, Any], result: "Value"
) -> np.ndarray | None:
    """A node's result, as far as it is known: in an array of objects, a string is a dynamic size."""
    given = [value for value in inputs if value is not None]
    shape = [dim for dim in result.shape if isinstance(dim, int)]
    if len(shape) < result.rank or not given:
        return None
    if kind == "Shape":
        return np.array(given[0].shape, object)
    known: list[Any] = [value.entries if value.data is None else value.data for value in given]
    if math.prod(shape) > max(MAX_ELEMENTS, sum({id(a): a.size for a in known if a is not None}.values())):
        return None
    constant = [value.data is not None for value in given]

    if kind == "Concat" and (all(constant) or (result.rank == 1 and result.dtype.kind == "i")):
        pieces = [
            _symbols(value) if array is None else array for value, array in zip(given, known, strict=True)
        ]
        return np.concatenate(pieces, attributes["axis"])
    if known[0] is None or not all(constant[1:]):
        return None
    if kind in _RESHAPES:
        return known[0].reshape(shape)
    if kind in _MOVES:
        return np.asarray(_MOVES[kind](*known, **attributes), known[0].dtype)
    if not constant[0]:
        return known[0] if kind == "Cast" and result.dtype.name in ("int32", "int64") else None
    if kind == "Expand":
        return np.broadcast_to(known[0], shape)
    if kind == "Range":
        return known[0] + np.arange(shape[0]) * known[2]
    if kind in _ARITHMETIC:
        return np.asarray(_ARITHMETIC[kind](*known, **attributes))
    return None


def _symbols(value: "Value") -> np.ndarray:
    return np.array([value.builder.symbol() for _ in range(int(value.shape[0]))], object)
