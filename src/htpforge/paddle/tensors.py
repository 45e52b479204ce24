"""What many converters need: operands as numbers, sizes as ints or values, and small reshapings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from htpforge.paddle.builder import Builder, Dim, Value, element_type
from htpforge.paddle.folding import MAX_ELEMENTS
from htpforge.paddle.program import DTYPE_CODES
from htpforge.paddle.registry import NeedsShapes, Unsupported

Size = int | Value  # A value here is int64[1].
Ints = Value | Sequence[Size]  # Paddle gives a list of integers as one tensor, or as a list of tensors.
END = 2**63 - 1
MAX_TABLE = 1 << 22  # Elements of a constant that has one entry for each pixel.


def dtype_of(written: str | int | None, default: Any = None) -> np.dtype:
    """An element type from PIR's name or the legacy code."""
    if default is not None and (written in (None, -1) or str(written).lower().startswith("undefined")):
        return np.dtype(default)
    name = DTYPE_CODES.get(written) if isinstance(written, int) else written
    if name not in DTYPE_CODES.values() or str(name).startswith("complex"):
        raise Unsupported(f"the element type {name or written} is not supported")
    return np.dtype(name)


def cast(g: Builder, x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else g.op("Cast", x, to=element_type(dtype))


def axis_of(axis: int, rank: int) -> int:
    if not -max(rank, 1) <= axis < max(rank, 1):
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % max(rank, 1)


def bounded(count: int, limit: int = MAX_ELEMENTS) -> int:
    """A count that a converter is about to loop over or allocate."""
    if not 0 <= count <= limit:
        raise Unsupported(f"a size of {count} is out of range")
    return count


def fixed(dim: Dim | Size, what: str) -> int:
    if not isinstance(dim, int):
        raise NeedsShapes(f"{what} must be fixed")
    return dim


def numbers(operand: Ints | None, what: str) -> list[Any]:
    """The elements of an operand that ONNX takes only as a constant."""
    found: list[Any] = []
    for piece in [operand] if isinstance(operand, Value) else operand or []:
        if not isinstance(piece, Value):
            found.append(piece)
        elif piece.data is None:
            raise NeedsShapes(f"its {what} must be constant")
        else:
            found += piece.data.ravel().tolist()
    return found


def ints(operand: Ints | None, what: str) -> list[int]:
    return [int(number) for number in numbers(operand, what)]


def scalar(g: Builder, operand: Value | list[Value], dtype: Any) -> Value:
    """A one-element operand, with no axes."""
    value = cast(g, operand[0] if isinstance(operand, list) else operand, dtype)
    return g.op("Reshape", value, [], shape=[]) if value.rank else value


def sizes(g: Builder, operand: Ints | None) -> list[Size]:
    """An operand's integers, each an int if it is known now."""
    found: list[Size] = []
    for piece in [operand] if isinstance(operand, Value) else operand or []:
        if not isinstance(piece, Value):
            found.append(int(piece))
        elif piece.data is not None:
            found += ints(piece, "sizes")
        else:
            length = math.prod(fixed(dim, "the number of its sizes") for dim in piece.shape)
            if length > 256:
                raise ValueError(f"it cannot take {length} sizes")
            flat = cast(g, piece if piece.rank == 1 else g.op("Reshape", piece, [length]), "int64")
            parts = [flat] if length == 1 else [g.op("Slice", flat, [i], [i + 1], [0]) for i in range(length)]
            found += [part if part.data is None else int(part.data[0]) for part in parts]
    return found


def sizes_of(g: Builder, x: Value) -> list[Size]:
    return sizes(g, g.op("Shape", x))


def vector(g: Builder, entries: Sequence[Size]) -> Value:
    """Sizes as one int64 vector."""
    pieces = [entry if isinstance(entry, Value) else g.constant([entry], "int64") for entry in entries]
    if not pieces:
        return g.constant([], "int64")
    return pieces[0] if len(pieces) == 1 else g.op("Concat", *pieces, axis=0)


def as_dim(size: Size) -> Dim | None:
    """What a shape says of a size: its number, its symbol, or nothing."""
    if isinstance(size, Value):
        return None if size.entries is None else size.entries[0]
    return size if size >= 0 else None


def product(entries: Sequence[Size]) -> Size:
    result: Size = 1
    for entry in entries:
        result = result * entry
    return result


def reshape(g: Builder, x: Value, target: Sequence[Size]) -> Value:
    """Reshape, to a constant shape wherever 0 (copy) and -1 (infer) can stand for the dynamic sizes."""
    target = [
        0 if isinstance(size, Value) and i < x.rank and as_dim(size) == x.shape[i] else size
        for i, size in enumerate(target)
    ]
    shape = [x.shape[i] if size == 0 else as_dim(size) for i, size in enumerate(target)]
    if tuple(shape) == x.shape:
        return x
    dynamic = [i for i, size in enumerate(target) if isinstance(size, Value)]
    if len(dynamic) == 1 and -1 not in target:
        target[dynamic[0]] = -1
    result = g.op("Reshape", x, vector(g, target), shape=shape)
    before, after = ([d for d in v.shape if isinstance(d, int)] for v in (x, result))
    if (len(before), len(after)) == (x.rank, result.rank) and math.prod(before) != math.prod(after):
        raise ValueError(f"{before} cannot be reshaped to {after}")
    return result


def expand(g: Builder, x: Value, target: Sequence[Size]) -> Value:
    """Broadcast to `target`, where a 1 keeps the size that is there."""
    own = [1] * (len(target) - x.rank) + list(x.shape)
    target = [1] * (x.rank - len(target)) + list(target)
    pairs = list(zip(own, map(as_dim, target), strict=True))
    if len(own) == x.rank and all(wanted in (1, dim) for dim, wanted in pairs):
        return x
    return g.op("Expand", x, vector(g, target), shape=[_broadcast(*pair) for pair in pairs])


def _broadcast(dim: Dim, other: Dim | None) -> Dim | None:
    if other in (1, dim) or (isinstance(dim, int) and dim != 1):
        return dim
    return other if dim == 1 or isinstance(other, int) else None  # A dynamic size may turn out to be 1.


def unsqueeze(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    return g.op("Unsqueeze", x, list(axes)) if axes else x


def squeeze(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    if not axes:
        return x
    source, added = g.before_unsqueeze(x)
    return source if added == sorted(axes) else g.op("Squeeze", x, list(axes))


def transpose(g: Builder, x: Value, perm: Sequence[int]) -> Value:
    if sorted(perm) != list(range(x.rank)):
        raise ValueError(f"{list(perm)} is no order of {x.rank} axes")
    return x if list(perm) == sorted(perm) else g.op("Transpose", x, perm=list(perm))


def move_axis(g: Builder, x: Value, source: int, destination: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(destination % x.rank, perm.pop(source))
    return transpose(g, x, perm)


def is_channel_last(data_format: str) -> bool:
    if data_format in ("NHWC", "NDHWC", "NLC", "NWC"):
        return True
    if data_format in ("NCHW", "NCDHW", "NCL", "NCW", "NC", "AnyLayout", "ANYLAYOUT", "Undefined(AnyLayout)"):
        return False
    raise Unsupported(f"the data format {data_format} is not supported")


def channel_first(g: Builder, x: Value, data_format: str) -> Value:
    return move_axis(g, x, -1, 1) if is_channel_last(data_format) else x


def restore_layout(g: Builder, x: Value, data_format: str) -> Value:
    return move_axis(g, x, 1, -1) if is_channel_last(data_format) else x


def take(g: Builder, x: Value, axis: int, start: Size, end: Size = END, step: int = 1) -> Value:
    """A slice of one axis."""
    shape = [None if i == axis else dim for i, dim in enumerate(x.shape)]
    steps = None if step == 1 else [step]
    return g.op("Slice", x, vector(g, [start]), vector(g, [end]), [axis], steps, shape=shape)


def positions(g: Builder, size: Size) -> Value:
    """0, 1, ... size - 1."""
    return g.op("Range", 0, scalar(g, vector(g, [size]), "int64"), 1, shape=[as_dim(size)])


def reduce(g: Builder, kind: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """A Reduce op. No axes means all of them."""
    if x.rank == 0:
        return x
    listed = sorted({axis_of(axis, x.rank) for axis in axes}) or list(range(x.rank))
    if g.opset >= 18 or kind == "ReduceSum":
        return g.op(kind, x, listed, keepdims=int(keep))
    return g.op(kind, x, axes=listed, keepdims=int(keep))


def choose(options: dict[Any, Any], key: Any, what: str) -> Any:
    if key not in options:
        raise Unsupported(f"the {what} {key} is not supported")
    return options[key]
