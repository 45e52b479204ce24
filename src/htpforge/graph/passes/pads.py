"""Zero padding goes into the convolution or average pool that reads it, and `auto_pad` becomes numbers."""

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


def absorb(g: Editor, node: ir.Node) -> bool:
    spelled_out = _spell_out(node)
    pad = made_by(first(node), "Pad")
    extra = None if pad is None else _zero_padding(pad)
    if pad is None or extra is None or node.op_type == "MaxPool":
        return spelled_out
    own = attribute(node, "pads", [0] * len(extra))
    total = [a + b for a, b in zip(own, extra, strict=True)]
    if node.op_type == "AveragePool":
        fits = all(amount < size for amount, size in zip(total, _kernel(node) * 2, strict=True))
        if (
            not fits
            or attribute(node, "ceil_mode")
            or (any(own) and not attribute(node, "count_include_pad"))
        ):
            return spelled_out
        set_attribute(node, "count_include_pad", 1)
    set_attribute(node, "pads", total)
    g.set_input(node, 0, first(pad))
    return True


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


def _zero_padding(pad: ir.Node) -> list[int] | None:
    """The amounts, as a convolution lists them, of a Pad that only adds zeros on spatial axes."""
    dims = rank(first(pad))
    amounts = ints(pad.inputs[1])
    axes = list(range(dims)) if optional(pad, 3) is None else ints(pad.inputs[3])
    zeros = optional(pad, 2) is None or scalar(pad.inputs[2]) == 0
    if amounts is None or axes is None or not zeros or attribute(pad, "mode", "constant") != "constant":
        return None
    starts, ends = [0] * dims, [0] * dims
    for index, axis in enumerate(axes):
        starts[axis], ends[axis] = amounts[index], amounts[index + len(axes)]
    return None if min(amounts) < 0 or any(starts[:2] + ends[:2]) else starts[2:] + ends[2:]


RULES: dict[str, Rule] = {"AveragePool": absorb, "Conv": absorb, "MaxPool": absorb}
