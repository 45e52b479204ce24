"""Padding goes into the convolution or pool that reads it, and `auto_pad` becomes numbers."""

import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule
from htpforge.graph.values import (
    attribute,
    first,
    ints,
    made_by,
    operands,
    optional,
    rank,
    scalar,
    set_attribute,
    shape,
)

_LOWEST = -3.4e38  # of float32


def absorb(g: Editor, node: ir.Node) -> bool:
    spelled_out = _spell_out(node)
    pad = made_by(first(node), "Pad")
    if pad is None or not _is_neutral(pad, node) or (extra := _amounts(pad)) is None:
        return spelled_out
    own = attribute(node, "pads", [0] * len(extra))
    total = [a + b for a, b in zip(own, extra, strict=True)]
    if node.op_type != "Conv" and not _fits_a_pool(node, total):
        return spelled_out
    if node.op_type == "AveragePool":
        if any(own) and not attribute(node, "count_include_pad"):
            return spelled_out
        set_attribute(node, "count_include_pad", 1)
    set_attribute(node, "pads", total)
    g.set_input(node, 0, first(pad))
    return True


def _is_neutral(pad: ir.Node, reader: ir.Node) -> bool:
    """Whether it fills in what the reader's own padding would: zeros, or for a maximum, minus infinity."""
    fill = 0 if optional(pad, 2) is None else scalar(pad.inputs[2])
    if fill is None or attribute(pad, "mode", "constant") != "constant":
        return False
    return fill <= _LOWEST if reader.op_type == "MaxPool" else fill == 0


def _fits_a_pool(node: ir.Node, amounts: list[int]) -> bool:
    """Whether its windows stay the same, and none lies wholly in the padding."""
    rounds_up = attribute(node, "ceil_mode") and max(attribute(node, "strides", [1])) > 1
    is_plain = len(node.outputs) == 1 and (
        node.op_type != "MaxPool" or max(attribute(node, "dilations", [1])) == 1
    )
    return (
        is_plain
        and not rounds_up
        and all(n < size for n, size in zip(amounts, _kernel(node) * 2, strict=True))
    )


def _kernel(node: ir.Node) -> list[int]:
    return list(shape(operands(node)[1])[2:] if node.op_type == "Conv" else attribute(node, "kernel_shape"))


def _spell_out(node: ir.Node) -> bool:
    mode = attribute(node, "auto_pad", "NOTSET")
    if mode == "NOTSET":
        return False
    kernel = _kernel(node)
    strides, dilations = (attribute(node, name, [1] * len(kernel)) for name in ("strides", "dilations"))
    starts, ends = [], []
    for axis, (size, wanted) in enumerate(
        zip(shape(first(node))[2:], shape(node.outputs[0])[2:], strict=True)
    ):
        needed = (wanted - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 - size
        total = 0 if mode == "VALID" else max(needed, 0)
        starts.append(total - total // 2 if mode == "SAME_LOWER" else total // 2)
        ends.append(total - starts[-1])
    del node.attributes["auto_pad"]
    if mode != "VALID":
        node.attributes.pop("ceil_mode", None)
    set_attribute(node, "pads", starts + ends)
    return True


def _amounts(pad: ir.Node) -> list[int] | None:
    """The amounts, as a convolution lists them, of a Pad that only adds on spatial axes."""
    dims = rank(first(pad))
    amounts = ints(pad.inputs[1])
    axes = list(range(dims)) if optional(pad, 3) is None else ints(pad.inputs[3])
    if amounts is None or axes is None:
        return None
    starts, ends = [0] * dims, [0] * dims
    for index, axis in enumerate(axes):
        starts[axis], ends[axis] = amounts[index], amounts[index + len(axes)]
    return None if min(amounts) < 0 or any(starts[:2] + ends[:2]) else starts[2:] + ends[2:]


RULES: dict[str, Rule] = {"AveragePool": absorb, "Conv": absorb, "MaxPool": absorb}
