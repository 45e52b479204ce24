"""Reductions, and searches along an axis."""

from collections.abc import Iterable

from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import BOOL, FP16, INT32, Format, Unsupported
from htpforge.qnn.lowering.layouts import arrange, position, stored_shape
from htpforge.qnn.lowering.ops.elementwise import binary, number, on_integers, unary
from htpforge.qnn.lowering.ops.shapes import cut, padded
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Value, known


@lowers("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", to="*")
def reduce_(
    g: Builder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    x = g.activation(x)
    format = x.format if g.step.op in ("ReduceMax", "ReduceMin") else g.result_format(x)
    return reduced(g, g.step.op, x, _axes(x, axes, noop_with_empty_axes), format).reshaped(g.shape)


@lowers("ReduceL1", "ReduceL2", "ReduceSumSquare", to="ElementWiseBinary ElementWiseUnary ReduceSum")
def reduce_norm(
    g: Builder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    """Squares are held in 16 bits. In fp16, their sum must stay below 65504."""
    wide, along = g.result_format(x).with_bits(16), _axes(x, axes, noop_with_empty_axes)
    peak = max(map(abs, g.activation(x, wide).format.bounds))
    if g.step.op == "ReduceL1":
        terms = unary(g, "Abs", x, wide.spanning(0, peak))
    else:
        terms = binary(g, "Mul", x, x, wide.spanning(0, peak**2))
    if g.step.op != "ReduceL2":
        return reduced(g, "ReduceSum", terms, along, wide).reshaped(g.shape)
    total = reduced(g, "ReduceSum", terms, along, wide.spanning(0, wide.bounds[1] ** 2))
    return unary(g, "Sqrt", total, wide).reshaped(g.shape)


def _axes(x: Value, axes: Value | None, noop_with_empty_axes: int) -> list[int]:
    named = [] if axes is None else known(axes, "axes").ravel().tolist()
    return [axis % len(x.shape) for axis in named or range(0 if noop_with_empty_axes else len(x.shape))]


def reduced(g: Builder, type: str, x: Value, axes: Iterable[int], format: Format) -> Value:
    """The reduced axes stay, with size 1."""
    axes = [axis for axis in axes if x.shape[axis] > 1]
    if not axes:
        return x
    if format == BOOL:
        return on_integers(g, g.activation(x), lambda whole: reduced(g, type, whole, axes, INT32))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    layout = arrange([x], axes)
    return g.op(
        type, [x], layout, format, shape, axes=sorted(position(layout, axis) for axis in axes), keep_dims=True
    )


@lowers("ArgMax", "ArgMin", to="Argmax Argmin")
def arg_extreme(
    g: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    if select_last_index:
        raise Unsupported("HTP gives the first of equal values, so select_last_index must be 0")
    axis, type = axis % len(x.shape), g.step.op.capitalize()
    if type == "Argmin" and not x.is_real:  # HTP has only the other for integers.
        x, type = binary(g, "Sub", number(-1), x, INT32), "Argmax"
    elif type == "Argmin" and x.shape[axis] == 2 and g.activation(x).format == FP16:  # That can be wrong.
        x, type = unary(g, "Neg", x, FP16), "Argmax"
    layout = arrange([x], [axis])
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    found = g.op(type, [x], layout, INT32, shape, axis=position(layout, axis), keep_dims=True)
    return found.reshaped(g.shape)


@lowers("TopK", to="TopK")
def top_k(
    g: Builder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """Equal values may come in another order than ONNX's."""
    x = g.activation(x)
    layout = arrange([x], last=[axis % len(x.shape)])
    stored = stored_shape(g.shape, layout)
    results = [(stored, x.format), (stored, INT32)]
    found = g.nodes("TopK", [g.place(x, layout)], results, k=int(known(k, "k").item()), largest=bool(largest))
    return [g.read(tensor, layout, g.shape) for tensor in found]


@lowers("CumSum", to="CumulativeSum")
def cumulative_sum(g: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = int(known(axis, "axis").item()) % len(x.shape)
    flip = {along: range(x.shape[along])[:: -1 if reverse else 1]}
    x, format = cut(g, x, flip), g.result_format(x).with_bits(16)  # HTP's 8-bit sums go wrong.
    if exclusive:
        x = cut(g, padded(g, x, {along: (1, 0)}, "constant"), {along: range(x.shape[along])})
    layout = arrange([x], last=[along])
    sums = g.op("CumulativeSum", [x], layout, format, axis=len(layout) - 1, exclusive=False, reverse=False)
    return cut(g, sums, flip)
