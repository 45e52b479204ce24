"""Matrix products."""

from dataclasses import replace
from math import prod

import numpy as np

from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import FP16, Format, Unsupported
from htpforge.qnn.lowering.layouts import MAX_RANK, Layout, arrange, in_order, moves
from htpforge.qnn.lowering.ops.elementwise import binary, number
from htpforge.qnn.lowering.ops.shapes import padded, repeated
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Activation, Constant, Value, with_rank
from htpforge.qnn.lowering.weights import layer_inputs, second_factor, weighted_format


@lowers("MatMul", to="FullyConnected MatMul")
def matmul(g: Builder, a: Value, b: Value) -> Value:
    """With a constant matrix it is a FullyConnected, which also takes in a following Add of a bias."""
    a = a.reshaped([1, *a.shape]) if len(a.shape) == 1 else a
    b = b.reshaped([*b.shape, 1]) if len(b.shape) == 1 else b
    return _multiply(g, a, b).reshaped(g.shape)


def _multiply(g: Builder, a: Value, b: Value) -> Value:
    if isinstance(b, Constant) and prod(b.shape[:-2]) == 1:
        return dense_layer(g, a, b.reshaped(b.shape[-2:]), None, weighted_format(g, a, b))
    return product(g, a, b, weighted_format(g, a, b))


@lowers("Gemm", to="FullyConnected MatMul")
def gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a = g.transpose(a, [1, 0]) if transA else a
    b = g.transpose(b, [1, 0]) if transB else b
    format = weighted_format(g, a, b)
    b, c = _scaled(g, b, alpha), None if c is None else _scaled(g, c, beta)
    if isinstance(b, Constant) and (c is None or (isinstance(c, Constant) and prod(c.shape[:-1]) == 1)):
        return dense_layer(g, a, b, c, format)
    if c is None:
        return product(g, a, b, format)
    addend = g.activation(c, format)
    (low, high), (least, most) = format.bounds, addend.format.bounds
    partial = format.spanning(low - most, high - least)
    result = dense_layer(g, a, b, None, partial) if isinstance(b, Constant) else product(g, a, b, partial)
    return binary(g, "Add", result, addend, format)


def _scaled(g: Builder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if isinstance(x, Activation):
        return binary(
            g, "Mul", x, number(factor), x.format.spanning(*sorted(factor * end for end in x.format.bounds))
        )
    if x.encoding is None:
        return Constant(x.name, x.data * np.float32(factor))
    if factor <= 0:
        raise Unsupported("with quantized constants, its alpha and beta must be above zero")
    return Constant(x.name, x.data, replace(x.encoding, scale=x.encoding.scale * np.float32(factor)))


def dense_layer(g: Builder, x: Value, w: Value, b: Value | None, format: Format) -> Activation:
    """x @ w + b over the last axis. The rows stay in whatever order they are stored."""
    if x.shape[-1] == 1 and isinstance(w, Constant):
        # The compiler never finishes with a single value, and can lose all rows but the first of one column.
        x = padded(g, x, {len(x.shape) - 1: (0, 1)}, "constant")
        w = replace(w, data=np.repeat(w.data, 2, 0))
    x, features = g.settled(g.activation(x, format)), len(x.shape) - 1
    layout = (tuple(axis for group in arrange([x], last=[features])[:-1] for axis in group), (features,))
    has_rows = (
        2 <= len(x.tensor.shape) <= MAX_RANK and x.tensor.shape[-1] == w.shape[0] and not moves(x, layout)
    )
    if isinstance(w, Constant) and w.encoding and w.encoding.block_size and format.is_quantized:
        return _as_convolution(g, x, w, b, layout, format)
    data = x.tensor if has_rows else g.place(x, layout)  # The op itself flattens the leading axes.
    if b is not None and format == FP16 and w.shape[0] == w.shape[1] and not has_rows:
        # Between two reshapes that undo each other, HTP would add the bias along the wrong axis.
        rows = g.read(data, layout, x.shape)
        return binary(g, "Add", dense_layer(g, rows, w, None, format), b, format)
    inputs = layer_inputs(g, data, g.transpose(w, [1, 0]), b, 0, w.shape[1], format)
    return g.op("FullyConnected", inputs, layout, format, (*x.shape[:-1], w.shape[1]))


def _as_convolution(
    g: Builder, x: Value, w: Value, b: Value | None, rows: Layout, format: Format
) -> Activation:
    """The compiler refuses most FullyConnected layers whose weights are in blocks."""
    layout = ((), (), *rows)
    inputs = layer_inputs(g, g.place(x, layout), w.reshaped((1, 1, *w.shape)), b, 3, w.shape[1], format)
    window = {"stride": [1, 1], "pad_amount": [[0, 0], [0, 0]], "dilation": [1, 1], "group": 1}
    return g.op("Conv2d", inputs, layout, format, (*x.shape[:-1], w.shape[1]), **window)


def product(g: Builder, a: Value, b: Value, format: Format) -> Activation:
    """a @ b with batch axes that broadcast. A factor that is stored transposed is read so by the op."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank, shape = len(batch) + 2, (*batch, a.shape[-2], b.shape[-1])
    a, b = with_rank(a, rank), with_rank(second_factor(g, b, format), rank)
    groups = in_order(range(rank - 2)) if batch else ()
    if rank > MAX_RANK:
        a, b = (repeated(g, x, (*batch, *x.shape[-2:])) for x in (a, b))
        groups = (tuple(range(rank - 2)),)
    straight, swapped = (*groups, (rank - 2,), (rank - 1,)), (*groups, (rank - 1,), (rank - 2,))
    flip_a, flip_b = (
        isinstance(x, Activation) and moves(x, straight) and not moves(x, swapped) for x in (a, b)
    )
    inputs = [
        g.place(a, swapped if flip_a else straight, format),
        g.place(b, swapped if flip_b else straight),
    ]
    return g.op("MatMul", inputs, straight, format, shape, transpose_in0=flip_a, transpose_in1=flip_b)


@lowers("Einsum", to="FullyConnected MatMul")
def einsum(g: Builder, *inputs: Value, equation: str) -> Value:
    """Those that are a transpose of one input, or a matrix product of two."""
    terms, result = _subscripts(equation, [len(x.shape) for x in inputs])
    if len(inputs) == 1 and sorted(terms[0]) == sorted(result):
        return g.transpose(inputs[0], [terms[0].index(label) for label in result])
    sizes = {
        label: size
        for term, x in zip(terms, inputs, strict=True)
        for label, size in zip(term, x.shape, strict=True)
    }
    plain = all(
        len(set(term)) == len(term) and x.shape == tuple(map(sizes.get, term))
        for term, x in zip(terms, inputs, strict=True)
    )
    if len(inputs) != 2 or not plain or (set(terms[0]) ^ set(terms[1])) - set(result):
        raise Unsupported(f"'{equation}' is neither a transpose nor a product of two matrices")
    left, right = terms
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    inner = [label for label in left if label not in result]

    def matrices(x: Value, term: str, *groups: list[str]) -> Value:
        moved = g.transpose(x, [term.index(label) for group in groups for label in group])
        return moved.reshaped([prod(sizes[label] for label in group) for group in groups])

    a, b = matrices(inputs[0], left, batch, rows, inner), matrices(inputs[1], right, batch, inner, columns)
    order = batch + rows + columns
    found = _multiply(g, a, b).reshaped([sizes[label] for label in order])
    return g.transpose(found, [order.index(label) for label in result])


def _subscripts(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of each input and of the result. Digits stand for the axes of an ellipsis."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    digits = "0123456789"[: max(hidden)]
    if not arrow:
        result = "..." + "".join(
            sorted(label for label in given if label.isalpha() and given.count(label) == 1)
        )
    spelt = [
        term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    return spelt, result.replace("...", digits)
