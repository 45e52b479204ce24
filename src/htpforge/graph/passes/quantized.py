"""Models that are already quantized come out as plain QDQ: every op works on dequantized tensors."""

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule
from htpforge.graph.values import (
    array,
    attribute,
    attributes,
    dtype,
    first,
    made_by,
    operands,
    optional,
    permutation,
    rank,
    scalar,
)
from htpforge.model.ops import OPS

_ON_INTEGERS = [op for op, row in OPS.items() if row.on_integers]


def on_integers(g: Editor, node: ir.Node) -> bool:
    """An op whose integers are then dequantized becomes dequantize, op, quantize, with that encoding."""
    x, scale = operands(node)[:2]
    op = made_by(x, *_ON_INTEGERS)
    step = scalar(scale)
    constant_zero = optional(node, 2) is None or array(node.inputs[2]) is not None
    if op is None or step is None or step <= 0 or not constant_zero or dtype(x).itemsize > 2:
        return False
    if op.op_type == "MaxPool" and len(op.outputs) > 1:
        return False
    zero = np.zeros((), dtype(x)) if (given := array(optional(node, 2))) is None else given.reshape(())
    encoding = (np.float32(step), zero)
    g.look_at(op)
    inputs: list[ir.Value | None] = list(op.inputs)
    if op.op_type == "Pad" and optional(op, 2) is None:
        inputs[2:3] = [g.constant(np.zeros((), dtype(x)))]
    for index in range(len(inputs)):
        if index not in OPS[op.op_type].on_integers or inputs[index] is None:
            continue
        limit = scalar(inputs[index]) if index and op.op_type in ("Clip", "Pad") else None
        if limit is None:
            inputs[index] = g.op("DequantizeLinear", inputs[index], *encoding)
        else:
            inputs[index] = g.constant(np.float32(limit - int(zero)) * encoding[0])
    real = g.node(op.op_type, inputs, attributes(op), len(op.outputs))
    real.name, op.name = op.name, g.unique(f"{op.name}/QuantizeLinear")
    results = [g.op("QuantizeLinear", value, *encoding) for value in real.outputs]
    for old, new in zip(op.outputs, results, strict=True):
        if old.uses():
            g.replace(old, new)
    return True


def round_trip(g: Editor, node: ir.Node) -> ir.Value | None:
    """Quantizing what was just dequantized, with the same encoding, gives the same integers."""
    earlier = made_by(first(node), "DequantizeLinear")
    if earlier is None or first(earlier).dtype != node.outputs[0].dtype or scalar(node.inputs[1]) is None:
        return None
    old, new = (
        [scalar(n.inputs[1]), 0 if optional(n, 2) is None else scalar(n.inputs[2])] for n in (earlier, node)
    )
    return first(earlier) if old == new and None not in new else None


def moved_weights(g: Editor, node: ir.Node) -> ir.Value | None:
    """A Transpose or Reshape of quantized weights is done once, on the integers."""
    source = made_by(first(node), "DequantizeLinear")
    if source is None or any(array(value) is None for value in [*operands(source), *operands(node)[1:]]):
        return None
    options = {}
    if scalar(source.inputs[1]) is None:
        if node.op_type != "Transpose" or attribute(source, "block_size"):
            return None
        options["axis"] = permutation(node).index(attribute(source, "axis", 1) % rank(first(source)))
    if dtype(first(source)).isbuiltin != 1:  # four-bit types
        return None
    weights = g.op(node.op_type, first(source), *node.inputs[1:], **attributes(node))
    return g.op("DequantizeLinear", weights, *source.inputs[1:], **options)


RULES: dict[str, Rule] = {
    "DequantizeLinear": on_integers,
    "QuantizeLinear": round_trip,
    "Reshape": moved_weights,
    "Transpose": moved_weights,
}
