"""Matrix products."""

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import move_axis, product, reduce, reshape, sizes_of


@converts("matmul", "matmul_v2", "legacy_matmul", "bmm", "mv")
def matmul(
    g: Builder,
    x: Value,
    y: Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> Value:
    x = move_axis(g, x, -1, -2) if transpose_x and x.rank > 1 else x
    y = move_axis(g, y, -1, -2) if transpose_y and y.rank > 1 else y
    return g.op("MatMul", x, y) * alpha


@converts("matmul_with_flatten")
def matmul_with_flatten(
    g: Builder, x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> Value:
    left, right = sizes_of(g, x), sizes_of(g, y)
    inner, rows, columns = product(right[:y_num_col_dims]), left[:x_num_col_dims], right[y_num_col_dims:]
    result = g.op("MatMul", reshape(g, x, [*rows, inner]), reshape(g, y, [inner, product(columns)]))
    return reshape(g, result, rows + columns)


@converts("linear_v2")
def linear(
    g: Builder, x: Value, weight: Value, bias: Value | None = None, *, transpose_weight: bool = False
) -> Value:
    return matmul(g, x, weight, transpose_y=transpose_weight) + (bias or 0)


@converts("addmm", "baddbmm")
def addmm(g: Builder, addend: Value, x: Value, y: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return matmul(g, x, y, alpha=alpha) + addend * beta


@converts("dot")
def dot(g: Builder, x: Value, y: Value) -> Value:
    return reduce(g, "ReduceSum", x * y, [-1], keep=False)


@converts("einsum")
def einsum(g: Builder, operands: list[Value], *, equation: str) -> Value:
    return g.op("Einsum", *operands, equation=equation.replace(" ", ""))
