"""Attention and rotary embeddings, as ONNX and ONNX Runtime have them.

Masks come out as passes/masks.py reads them.
"""

import functools

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor
from htpforge.graph.readers.registry import Blocked, Results, given, is_wanted, plus, reads
from htpforge.graph.values import array, attribute, dtype, first, operands, optional, rank, shape


def _heads(g: Editor, x: ir.Value, count: int) -> ir.Value:
    """As [batch, head, row, feature]."""
    return x if rank(x) == 4 else g.transpose(g.reshape(x, [*shape(x)[:2], count, -1]), [0, 2, 1, 3])


def _merged(g: Editor, x: ir.Value) -> ir.Value:
    return g.reshape(g.transpose(x, [0, 2, 1, 3]), [shape(x)[0], shape(x)[2], -1])


def _after(g: Editor, past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None or not shape(past)[2] else g.op("Concat", past, new, axis=2)


def _product(g: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    """Several heads of `a` may share one of `b`."""
    batch, heads, rows, _ = shape(a)
    return g.reshape(
        g.op("MatMul", g.reshape(a, [batch, shape(b)[1], -1, shape(a)[3]]), b), [batch, heads, rows, -1]
    )


def _scores(g: Editor, node: ir.Node, q: ir.Value, k: ir.Value) -> ir.Value:
    scaled = g.op("Mul", q, attribute(node, "scale", 0.0) or shape(q)[3] ** -0.5)
    return _product(g, scaled, g.transpose(k, [0, 1, 3, 2]))


def _all(g: Editor, conditions: list[ir.Value]) -> ir.Value:
    return functools.reduce(lambda a, b: g.op("And", a, b), conditions)


@reads("Attention", domains=("",))
def attention(g: Editor, node: ir.Node) -> Results:
    """Write a mask as booleans, or with finite numbers: an input that holds -inf cannot be quantized."""
    q = _heads(g, first(node), attribute(node, "q_num_heads", 0))
    k, v = (
        _after(g, optional(node, 3 + at), _heads(g, given(node, at), attribute(node, "kv_num_heads", 0)))
        for at in (1, 2)
    )
    steps = [_scores(g, node, q, k)]
    cap = attribute(node, "softcap", 0.0)
    steps.append(g.op("Mul", g.op("Tanh", g.op("Mul", steps[0], 1 / cap)), cap) if cap > 0 else steps[0])
    bias, allowed = _mask_parts(g, optional(node, 3), shape(k)[2])
    allowed += _visible(g, node, shape(q)[2], shape(k)[2])
    logits = plus(g, steps[1], bias)
    steps.append(g.op("Where", _all(g, allowed), logits, -np.inf) if allowed else logits)
    shares = g.op("Softmax", g.op("Where", _all(g, allowed), logits, -1e30) if allowed else logits)
    if allowed:  # A row that sees nothing gives zeros.
        is_open = g.op("ReduceMax", g.cast(_all(g, allowed)), [-1])
        shares = shares if np.all(array(is_open)) else g.op("Mul", shares, is_open)
    y = _product(g, shares, v)
    shown = [*steps, shares][attribute(node, "qk_matmul_output_mode", 0)]
    return [y if rank(first(node)) == 4 else _merged(g, y), k, v, shown]


def _mask_parts(g: Editor, mask: ir.Value | None, columns: int) -> tuple[ir.Value | None, list[ir.Value]]:
    """What is added to the scores, and where they count. A mask that is too short shuts out the rest."""
    if mask is None:
        return None, []
    allowed = []
    if missing := columns - shape(mask)[-1]:
        allowed.append(g.constant(np.arange(columns) < shape(mask)[-1]))
        mask = g.op("Concat", mask, np.zeros([*shape(mask)[:-1], missing], dtype(mask)), axis=-1)
    if dtype(mask) == np.bool_:
        return None, [*allowed, mask]
    if (values := array(mask)) is not None and (shut := np.isneginf(values)).any():
        return g.constant(np.where(shut, 0, values)), [*allowed, g.constant(~shut)]
    return g.cast(mask), allowed


def _visible(g: Editor, node: ir.Node, rows: int, columns: int) -> list[ir.Value]:
    found, past, keys = [], optional(node, 4), np.arange(columns)
    distance = g.constant(np.arange(rows)[:, None] - keys + (shape(past)[2] if past else 0))
    if lengths := optional(node, 6):
        lengths = g.reshape(lengths, [-1, 1, 1, 1])
        found.append(g.op("Greater", lengths, keys))
        distance = g.op("Add", lengths, g.op("Sub", distance, [rows]))
    ahead = 0 if attribute(node, "is_causal", 0) else attribute(node, "right_window_size", -1)
    if ahead >= 0:
        found.append(g.op("GreaterOrEqual", distance, [-ahead]))
    if (behind := attribute(node, "left_window_size", -1)) >= 0:
        found.append(g.op("LessOrEqual", distance, [behind]))
    return found


def _attend(
    g: Editor, node: ir.Node, qkv: list[ir.Value], mask: ir.Value | None, bias: ir.Value | None
) -> ir.Value:
    """ONNX Runtime's forms add a large number where they mask."""
    q, k, v = qkv
    (batch, _, rows, _), columns = shape(q), shape(k)[2]
    logits, keys = plus(g, _scores(g, node, q, k), bias), np.arange(columns, dtype=np.int32)
    if mask is not None:
        if shape(mask) == (batch,):
            shut = g.op("LessOrEqual", g.reshape(mask, [batch, 1, 1, 1]), keys)
        elif shape(mask) in ((batch, columns), (batch, rows, columns)):
            shut = g.op("LessOrEqual", g.reshape(mask, [batch, 1, -1, columns]), np.int32(0))
        else:
            raise Blocked(f"a mask of shape {list(shape(mask))} is not supported")
        logits = g.op(
            "Add", logits, g.op("Mul", g.cast(shut), attribute(node, "mask_filter_value", -10000.0))
        )
    if attribute(node, "unidirectional", 0):
        logits = g.op("Where", np.arange(rows)[:, None] + columns - rows >= keys, logits, -1e30)
    return _merged(g, _product(g, g.op("Softmax", logits), v))


def packed_attention(
    g: Editor,
    node: ir.Node,
    weights: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    bias: ir.Value | None,
) -> Results:
    if attribute(node, "do_rotary", 0) or attribute(node, "past_present_share_buffer", 0):
        raise Blocked("do_rotary and past_present_share_buffer are not supported")
    ends = np.cumsum([0, *(attribute(node, "qkv_hidden_sizes") or [shape(weights)[1] // 3] * 3)]).tolist()
    qkv, shift = [], optional(node, 2)
    for index, span in enumerate(zip(ends, ends[1:], strict=False)):  # noqa: RUF007
        x = plus(g, g.op("MatMul", first(node), g.cut(weights, 1, *span)), shift and g.cut(shift, 0, *span))
        held = g.op("Gather", past, np.int64(index - 1)) if past and index else None
        qkv.append(_after(g, held, _heads(g, x, attribute(node, "num_heads"))))
    present = [g.op("Unsqueeze", x, [0]) for x in qkv[1:]]
    return [
        _attend(g, node, qkv, mask, bias),
        g.op("Concat", *present, axis=0) if is_wanted(node, 1) else None,
    ]


@reads("Attention")
def runtime_attention(g: Editor, node: ir.Node) -> Results:
    return packed_attention(g, node, given(node, 1), optional(node, 3), optional(node, 4), optional(node, 5))


@reads("MultiHeadAttention")
def multi_head_attention(g: Editor, node: ir.Node) -> Results:
    if rank(first(node)) != 3 or optional(node, 2) is None or any(node.inputs[8:]):
        raise Blocked("packed inputs and shared cache buffers are not supported")
    qkv, shift, start = [], optional(node, 3), 0
    for index, x in enumerate(operands(node)[:3]):
        if shift and rank(x) == 3:
            x = g.op("Add", x, g.cut(shift, 0, start, start := start + shape(x)[2]))
        qkv.append(
            _after(
                g, optional(node, 5 + index) if index else None, _heads(g, x, attribute(node, "num_heads"))
            )
        )
    return [_attend(g, node, qkv, optional(node, 4), optional(node, 5)), *qkv[1:]]


def _rotated(g: Editor, node: ir.Node, x: ir.Value, cos: ir.Value, sin: ir.Value) -> ir.Value:
    """The tables are [batch, row, angle]."""
    width = attribute(node, "rotary_embedding_dim", 0)
    y = _heads(g, x, attribute(node, "num_heads", 0) or shape(x)[2] // (2 * shape(cos)[2]))
    size = shape(y)[3]
    half = (width or size) // 2
    cos, sin = (g.op("Unsqueeze", g.cut(table, 2, 0, half), [1]) for table in (cos, sin))
    is_interleaved = attribute(node, "interleaved", 0)
    spans = [(0, 2 * half, 2), (1, 2 * half, 2)] if is_interleaved else [(0, half, 1), (half, 2 * half, 1)]
    a, b = (g.cut(y, 3, *span) for span in spans)
    parts = [
        g.op("Sub", g.op("Mul", a, cos), g.op("Mul", b, sin)),
        g.op("Add", g.op("Mul", b, cos), g.op("Mul", a, sin)),
    ]
    if is_interleaved:
        parts = [
            g.reshape(
                g.op("Concat", *(g.op("Unsqueeze", p, [4]) for p in parts), axis=4), [*shape(y)[:3], -1]
            )
        ]
    y = g.op("Concat", *parts, *([g.cut(y, 3, 2 * half, size)] if 2 * half < size else []), axis=3)
    return y if rank(x) == 4 else _merged(g, y)


@reads("RotaryEmbedding", domains=("",))
def rotary(g: Editor, node: ir.Node) -> Results:
    places = optional(node, 3)
    cos, sin = (g.op("Gather", table, places) if places else table for table in operands(node)[1:3])
    return _rotated(g, node, first(node), cos, sin)


@reads("RotaryEmbedding")
def runtime_rotary(g: Editor, node: ir.Node) -> Results:
    x, places, cos, sin = operands(node)
    if rank(places) < 2:  # only that of the first row
        places = g.op("Add", places, np.arange(shape(x)[-2])[None])
    return _rotated(g, node, x, g.op("Gather", cos, places), g.op("Gather", sin, places))
