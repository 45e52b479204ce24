"""One walk over the graph that brings each node to opset 21, fixes its shapes and folds it if it can."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from htpforge.errors import UserError
from htpforge.graph import evaluate, opsets
from htpforge.graph.editor import Editor, int64, is_exit, is_foldable, set_contents
from htpforge.graph.operator_form import READERS, is_quantized_operator
from htpforge.graph.support import CUT_BEFORE, is_random, refuse_unrunnable
from htpforge.graph.values import (
    OPSET,
    array,
    attribute,
    describe,
    dtype,
    first,
    operands,
    optional,
    set_attribute,
    shape,
)
from htpforge.model.io import LARGEST_FILE

_SIZE_FROM_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_SEQUENCE = "items"  # the key, in a sequence's `meta`, of the tensors in it


def freeze(g: Editor, opset: int) -> None:
    for value in g.graph.inputs:
        _refuse_huge(f"input {value.name}", value)
    _settle_all(g, list(g.graph), opset)
    for node in reversed(g.graph):
        g.prune(node)
    refuse_unrunnable(g.graph)


def _settle_all(g: Editor, nodes: Iterable[ir.Node], opset: int) -> None:
    for node in nodes:
        if node.graph is None:
            continue
        inputs = operands(node)
        g.look_at(node)
        try:
            _settle(g, node, opset)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # onnx, ONNX Runtime and numpy each have their own ways to refuse a node
            raise _invalid(node, inputs, error) from None


def _invalid(node: ir.Node, inputs: Sequence[ir.Value], error: Exception) -> UserError:
    shapes = ", ".join(str(list(value.shape)) if value.shape is not None else "?" for value in inputs)
    reason = str(error).strip().split("\n")[0].rpartition("] ")[2] or type(error).__name__
    return UserError(
        f"{describe(node)} cannot take inputs of shape {shapes}: {reason}",
        "Check that `shapes` gives sizes that the model accepts. If it does, export the model again.",
    )


def _settle(g: Editor, node: ir.Node, opset: int) -> None:
    if reader := READERS.get((node.domain, node.op_type)):
        return _read_as_standard(g, node, reader(g, node))
    if node.op_type == "Constant":
        return _become_constants(g, node, [_constant(node)])
    if node.op_type == "If" and (condition := array(first(node))) is not None:
        return _inline(g, node, attribute(node, "then_branch" if condition.item() else "else_branch"), opset)
    if node.op_type in ("If", "Loop", "Scan", "SequenceMap"):
        raise UserError(f"{describe(node)} is control flow, which HTP cannot run.", _cut_hint(node))
    if evaluate.schema(node.op_type) is None:
        return _expand(g, node, opset)
    if node.op_type in ("Shape", "Size"):
        dims = shape(first(node))[attribute(node, "start", 0) : attribute(node, "end")]
        return _become_constants(
            g, node, [int64(dims) if node.op_type == "Shape" else np.int64(math.prod(dims))]
        )
    if (other := opsets.adapt(g, node, opset)) is not None:
        return g.replace(node.outputs[0], other)
    if "Sequence" in node.op_type and node.op_type != "ReverseSequence":
        return _unpack_sequence(g, node)
    if node.op_type == "CastLike":
        return g.replace(node.outputs[0], g.op("Cast", first(node), to=int(operands(node)[1].dtype or 0)))
    if attribute(node, "ceil_mode", 0) and attribute(node, "auto_pad", "NOTSET") == "NOTSET":
        _drop_windows_in_padding(g, node)
    evaluate.infer(node)
    for value in node.outputs:
        _refuse_huge(f"the output of {describe(node)}", value)
    if is_foldable(node) and not is_exit(node) and not is_random(node):
        return _become_constants(g, node, evaluate.fold(node))
    if not all(_is_static(value) for value in node.outputs if value.name):
        _find_shapes_by_running(node)
    if any(size < 0 for value in node.outputs if value.name for size in shape(value)):
        raise ValueError("its output would have a negative size")
    if node.op_type == "Reshape" and math.prod(shape(first(node))) != math.prod(shape(node.outputs[0])):
        raise ValueError(f"that cannot be reshaped to {list(shape(node.outputs[0]))}")
    return None


def _read_as_standard(g: Editor, node: ir.Node, result: ir.Value) -> None:
    """The op at the heart of what stands for a quantized operator keeps the layer's name."""
    layer = result.producer()
    while layer is not None and layer.op_type in ("QuantizeLinear", "Reshape", "Transpose"):
        layer = first(layer).producer()
    if layer is not None and is_quantized_operator(node) and layer is not result.producer():
        layer.name, node.name = node.name, g.unique(f"{node.name}/Quantize")
    g.replace(node.outputs[0], result)


def _is_static(value: ir.Value) -> bool:
    return value.type is not None and value.shape is not None and value.shape.is_static()


def _refuse_huge(what: str, value: ir.Value) -> None:
    if _is_static(value) and math.prod(shape(value)) * dtype(value).itemsize > LARGEST_FILE:
        raise UserError(
            f"{what} has shape {list(shape(value))}, which takes more than 2 GB.", "Choose smaller `shapes`."
        )


def _cut_hint(node: ir.Node) -> str:
    names = [str(value.name) for value in operands(node) if value.producer() and value.const_value is None]
    return f"{CUT_BEFORE} It reads {', '.join(names)}." if names else CUT_BEFORE


def _constant(node: ir.Node) -> np.ndarray:
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    assert tensor is not None
    return tensor.numpy()


def _become_constants(g: Editor, node: ir.Node, results: Sequence[np.ndarray | np.generic]) -> None:
    for old, data in zip([value for value in node.outputs if value.name], results, strict=True):
        new = ir.Value(name=old.name)
        set_contents(new, np.asarray(data), g.large)
        old.replace_all_uses_with(new)
    g.graph.remove(node, safe=True)


def _find_shapes_by_running(node: ir.Node) -> None:
    """For the few ops that ONNX has no complete shape rule for."""
    rules = evaluate.schema(node.op_type)
    assert rules is not None
    at_run_time = [value for value in operands(node)[1:] if value.const_value is None]
    takes_sizes = node.op_type in ("ConstantOfShape", "OneHot", "Range", "Resize", "Upsample")
    if node.op_type in _SIZE_FROM_DATA or takes_sizes or any(dtype(v).kind in "iu" for v in at_run_time):
        raise UserError(
            f"the size of the output of {describe(node)} depends on the data, and HTP needs fixed shapes.",
            _cut_hint(node),
        )
    inputs = [
        array(v) if v is None or v.const_value is not None else np.zeros(shape(v), dtype(v))
        for v in node.inputs
    ]
    for value, data in zip([v for v in node.outputs if v.name], evaluate.run(node, inputs), strict=True):
        value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(data.dtype)), ir.Shape(data.shape)


def _drop_windows_in_padding(g: Editor, node: ir.Node) -> None:
    """Runtimes drop a last pooling window that starts in the padding; opset 21's shape rule counts it.

    So whatever lies beyond the last real window is taken away: padding first, then input.
    """
    sizes, kernel = shape(first(node))[2:], attribute(node, "kernel_shape")
    count = len(kernel)
    pads = list(attribute(node, "pads", [0] * 2 * count))
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        span = size + pads[axis] + pads[axis + count] - (kernel[axis] - 1) * dilations[axis] - 1
        if math.ceil(span / stride) * stride >= size + pads[axis]:
            left = pads[axis + count] - span % stride
            pads[axis + count] = max(left, 0)
            set_attribute(node, "pads", pads)
            if left < 0:
                g.set_input(node, 0, g.op("Slice", first(node), int64([0]), int64([left]), int64([axis + 2])))


def _expand(g: Editor, node: ir.Node, opset: int) -> None:
    """Write out an op that came after opset 21."""
    body = opsets.definition(node, opset)
    if body is None:
        raise UserError(
            f"{describe(node)} has no equivalent in opset {OPSET}.",
            f"Export the model at opset {OPSET} or lower. {_cut_hint(node)}",
        )
    for index, formal in enumerate(body.inputs):
        for reader, position in formal.uses():
            reader.replace_input_with(position, optional(node, index))
    _inline(g, node, body.graph, opset)


def _inline(g: Editor, node: ir.Node, body: ir.Graph, opset: int) -> None:
    """Put a branch's or a definition's nodes in the node's place."""
    inner, results, constants = list(body), list(body.outputs), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    body.remove(inner)
    for value in [*constants, *(value for each in inner for value in each.outputs if value.name)]:
        value.name = g.unique(f"{node.name}/{value.name}")
    for each in inner:
        each.name = g.unique(f"{node.name}/{each.name or each.op_type}")
    g.graph.insert_before(node, inner)
    for old, new in zip(node.outputs, results, strict=False):
        old.replace_all_uses_with(new)
        if old.name and new.producer() in inner:
            new.name = old.name
    for branch in [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]:
        for unused in ir.traversal.RecursiveGraphIterator(branch):
            unused.resize_inputs(0)
    g.graph.remove(node, safe=True)
    _settle_all(g, inner, opset)


def _unpack_sequence(g: Editor, node: ir.Node) -> None:
    """Follow lists of tensors, as PyTorch exports `split` and `unbind`, so that only the tensors are left."""
    inputs, output = operands(node), node.outputs[0]
    items = list(inputs[0].meta.get(_SEQUENCE, ())) if inputs else []
    known = [array(value) for value in inputs]
    axis = attribute(node, "axis", 0)
    if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
        output.meta[_SEQUENCE] = inputs
    elif node.op_type == "SequenceInsert" and (len(inputs) == 2 or known[2] is not None):
        items.insert(len(items) if len(inputs) == 2 else np.asarray(known[2]).item(), inputs[1])
        output.meta[_SEQUENCE] = items
    elif node.op_type == "SplitToSequence" and (len(inputs) == 1 or known[1] is not None):
        length, step = shape(inputs[0])[axis], np.asarray(1 if len(inputs) == 1 else known[1])
        sizes = step if step.ndim else np.diff([*range(0, length, step.item()), length])
        items = list(g.node("Split", [inputs[0], int64(sizes)], {"axis": axis}, len(sizes)).outputs)
        if len(inputs) == 1 and not attribute(node, "keepdims", 1):
            items = [g.op("Squeeze", item, int64([axis])) for item in items]
        output.meta[_SEQUENCE] = items
    elif node.op_type == "SequenceAt" and known[1] is not None:
        output.replace_all_uses_with(items[known[1].item()])
    elif node.op_type == "SequenceLength":
        output.replace_all_uses_with(g.constant(np.int64(len(items))))
    elif node.op_type == "ConcatFromSequence":
        if attribute(node, "new_axis", 0):
            items = [g.op("Unsqueeze", item, int64([axis])) for item in items]
        output.replace_all_uses_with(g.op("Concat", *items, axis=axis))
    else:
        raise UserError(f"{describe(node)} works on a list of tensors, which HTP cannot do.", _cut_hint(node))
