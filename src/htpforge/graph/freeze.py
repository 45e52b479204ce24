"""One walk over the graph that brings each node to opset 21, fixes its shapes and folds it if it can."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from htpforge.errors import UserError
from htpforge.graph import dynamic, evaluate, opsets, support
from htpforge.graph.editor import Editor, int64, is_exit, is_foldable, remove, set_contents
from htpforge.graph.readers.catalog import EXPANSIONS, READERS
from htpforge.graph.readers.operator_form import is_quantized_operator
from htpforge.graph.readers.registry import MICROSOFT, Blocked, Results
from htpforge.graph.values import (
    OPSET,
    array,
    attribute,
    describe,
    dtype,
    first,
    is_random,
    is_static,
    made_by,
    operands,
    optional,
    reads,
    set_attribute,
    shape,
)
from htpforge.model.io import LARGEST_FILE

_SIZE_FROM_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_SEQUENCE = "items"  # the key, in a sequence's `meta`, of the tensors in it
_WHY = "why"  # the key, in a node's `meta`, of why it cannot run on HTP
BY_DEFINITION = (
    *("AffineGrid", "CenterCropPad", "MeanVarianceNormalization", "Shrink"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
)
"""Written out as ONNX defines them, like the ops that came after opset 21."""
LONGEST_SCAN = 64
_STATIC = "static"


def freeze(g: Editor, opset: int) -> list[support.Blocker]:
    """The nodes that HTP cannot run. They stay in the graph, as do those whose shapes they leave open."""
    for value in g.graph.inputs:
        _refuse_huge(f"input {value.name}", value)
    _settle_all(g, list(g.graph), opset)
    for node in reversed(g.graph):
        g.prune(node)
    opened: set[ir.Value] = set()  # A size that comes from an open shape is no cause of its own.
    for node in g.graph:
        if any(_SEQUENCE in value.meta for value in node.outputs):
            node.meta[_WHY] = support.LISTS
        if node.op_type == "Shape" or opened.intersection(operands(node)):
            if node.meta.get(_WHY) == support.DATA_DEPENDENT and node.op_type not in _SIZE_FROM_DATA:
                del node.meta[_WHY]
            opened.update(node.outputs)
    return [
        support.Blocker(
            f"{node.domain}.{node.op_type}".lstrip("."), str(node.name), node.meta[_WHY], _STATIC in node.meta
        )
        for node in g.graph
        if _WHY in node.meta
    ]


def _settle_all(g: Editor, nodes: Iterable[ir.Node], opset: int) -> None:
    for node in nodes:
        if node.graph is None:
            continue
        inputs = operands(node)
        g.look_at(node)
        try:
            try:
                _settle(g, node, opset)
            except Blocked as why:
                node.meta[_WHY] = str(why)
                dynamic.leave(g, node, node.meta.get("opset", opset))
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


def _why_blocked(node: ir.Node, opset: int) -> str:
    """Whatever its inputs are."""
    is_standard = not node.domain and (evaluate.schema(node.op_type, opset) or evaluate.schema(node.op_type))
    if not is_standard and (node.domain, node.op_type) not in READERS:
        return (
            "htpforge does not read this op of ONNX Runtime's"
            if node.domain == MICROSOFT
            else support.UNKNOWN
        )
    if node.op_type in _SIZE_FROM_DATA and not is_foldable(node):
        return support.DATA_DEPENDENT
    if node.op_type in ("Loop", "SequenceMap") or (node.op_type == "If" and not is_foldable(node)):
        return support.CONTROL_FLOW
    return support.RANDOM if is_random(node) else ""


def _settle(g: Editor, node: ir.Node, opset: int) -> None:
    if why := _why_blocked(node, opset):
        raise Blocked(why)
    if node.op_type == "If":
        is_true = np.asarray(array(first(node))).item()
        return _inline(g, node, attribute(node, "then_branch" if is_true else "else_branch"), opset)
    if not all(is_static(value) or _SEQUENCE in value.meta for value in reads(node)):
        return dynamic.leave(g, node, opset)
    if (
        node.op_type == "Range"
    ):  # Runtimes take a vector of one for a scalar, and ONNX's definitions count on it.
        for index, value in enumerate(operands(node)):
            g.set_input(node, index, g.reshape(value, []))
    if node.op_type == "DFT":
        opsets.adapt(g, node, opset)
        node.meta["opset"] = OPSET
    if reader := READERS.get((node.domain, node.op_type)):
        return _read_as_standard(g, node, reader(g, node))
    if node.op_type == "Constant":
        return _become_constants(g, node, [_constant(node)])
    if node.op_type == "Scan":
        return _unroll(g, node, opset)
    if evaluate.schema(node.op_type) is None or node.op_type in BY_DEFINITION:
        return _expand(g, node, opset)
    if node.op_type == "DequantizeLinear" and g.restores_weights and _restore(g, node):
        return None
    if node.op_type in ("Shape", "Size"):
        dims = shape(first(node))[attribute(node, "start", 0) : attribute(node, "end")]
        return _become_constants(
            g, node, [int64(dims) if node.op_type == "Shape" else np.int64(math.prod(dims))]
        )
    if (other := opsets.adapt(g, node, opset)) is not None:
        return g.replace(node.outputs[0], other)
    node.meta["opset"] = OPSET
    if "Sequence" in node.op_type and node.op_type != "ReverseSequence":
        return _unpack_sequence(g, node)
    if node.op_type == "CastLike":
        return g.replace(node.outputs[0], g.op("Cast", first(node), to=int(operands(node)[1].dtype or 0)))
    if attribute(node, "ceil_mode", 0) and attribute(node, "auto_pad", "NOTSET") == "NOTSET":
        _drop_windows_in_padding(g, node)
    evaluate.infer(node)
    for value in node.outputs:
        _refuse_huge(f"the output of {describe(node)}", value)
    if is_foldable(node) and not is_exit(node):
        return _become_constants(g, node, evaluate.fold(node))
    if any(not isinstance(value.type, ir.TensorType | None) for value in node.outputs):
        raise Blocked(support.LISTS)
    if not all(is_static(value) for value in node.outputs if value.name):
        _find_shapes_by_running(node)
    if any(size < 0 for value in node.outputs if value.name for size in shape(value)):
        raise ValueError("its output would have a negative size")
    if node.op_type == "Reshape" and math.prod(shape(first(node))) != math.prod(shape(node.outputs[0])):
        raise ValueError(f"that cannot be reshaped to {list(shape(node.outputs[0]))}")
    try:
        if node.op_type in EXPANSIONS and (results := EXPANSIONS[node.op_type](g, node)) is not None:
            _read_as_standard(g, node, results)
    except Blocked as why:
        node.meta[_WHY], node.meta[_STATIC] = str(why), True
    return None


def _restore(g: Editor, node: ir.Node) -> bool:
    """Quantized weights, or a look-up in them, in floats."""
    look_up = made_by(first(node), "Gather")
    table = first(look_up or node)
    if table.const_value is None or any(array(value) is None for value in operands(node)[1:]):
        return False
    floats = g.constant(evaluate.run(node, [array(table), *map(array, node.inputs[1:])])[0])
    g.replace(
        node.outputs[0],
        g.op("Gather", floats, look_up.inputs[1], **look_up.attributes) if look_up else floats,
    )
    return True


def _read_as_standard(g: Editor, node: ir.Node, results: Results) -> None:
    """The op at the heart of what stands for a quantized operator keeps the layer's name."""
    result, *others = [results] if isinstance(results, ir.Value) else results or []
    assert result is not None
    pairs = [pair for pair in itertools.zip_longest(node.outputs[1:], others) if pair[0] and pair[0].uses()]
    for old, new in pairs:
        if new is None:
            raise Blocked(f"its extra output {old.name} is not supported")
    layer = result.producer()
    while layer is not None and layer.op_type in ("QuantizeLinear", "Reshape", "Transpose"):
        layer = first(layer).producer()
    if layer is not None and is_quantized_operator(node) and layer is not result.producer():
        layer.name, node.name = node.name, g.unique(f"{node.name}/Quantize")
    for old, new in [*pairs, (node.outputs[0], result)]:
        assert new is not None
        g.replace(old, new)


def _refuse_huge(what: str, value: ir.Value) -> None:
    if is_static(value) and math.prod(shape(value)) * dtype(value).itemsize > LARGEST_FILE:
        raise UserError(
            f"{what} has shape {list(shape(value))}, which takes more than 2 GB.", "Choose smaller `shapes`."
        )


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
    if takes_sizes or any(dtype(v).kind in "iu" for v in at_run_time):
        raise Blocked(support.DATA_DEPENDENT)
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
    """Write out an op by ONNX's definition."""
    body = opsets.definition(node, max(opset, OPSET))
    if body is None:
        raise UserError(
            f"{describe(node)} has no equivalent in opset {OPSET}.",
            f"Export the model at opset {OPSET} or lower, or cut the graph before it with `outputs`.",
        )
    for index, formal in enumerate(body.inputs):
        for reader, position in formal.uses():
            reader.replace_input_with(position, optional(node, index))
    _inline(g, node, body.graph, body.opset_imports.get("", opset))


def _unroll(g: Editor, node: ir.Node, opset: int) -> None:
    """A Scan as one copy of its body for each step."""
    body, count = attribute(node, "body"), attribute(node, "num_scan_inputs")
    states, scanned = operands(node)[:-count], operands(node)[-count:]
    axes, backwards = (attribute(node, f"scan_input_{key}", [0] * count) for key in ("axes", "directions"))
    steps, collected = shape(scanned[0])[axes[0]], list[list[ir.Value]]()
    if not 0 < steps <= LONGEST_SCAN:
        raise Blocked(f"it is control flow of {steps} steps, and at most {LONGEST_SCAN} are unrolled")
    for step in range(steps):
        g.look_at(node)
        rows = zip(scanned, axes, backwards, strict=True)
        given = [
            *states,
            *(g.op("Gather", x, np.int64(~step if back else step), axis=a) for x, a, back in rows),
        ]
        copy = body.clone(allow_outer_scope_values=True)
        for formal, actual in zip(copy.inputs, given, strict=True):
            formal.replace_all_uses_with(actual, replace_graph_outputs=False)
        results = [dict(zip(copy.inputs, given, strict=True)).get(value, value) for value in copy.outputs]
        node.prepend(holder := ir.node("Identity", results))  # It follows the results as they are settled.
        _settle_all(g, _moved_out(g, copy, holder, f"{node.name}/{step}"), opset)
        states, rest = operands(holder)[: len(states)], operands(holder)[len(states) :]
        collected.append(rest)
    g.look_at(node)
    axes, backwards = (
        attribute(node, f"scan_output_{key}", [0] * len(rest)) for key in ("axes", "directions")
    )
    for parts, axis, back in zip(zip(*collected, strict=True), axes, backwards, strict=True):
        states.append(
            g.op("Concat", *(g.op("Unsqueeze", x, [axis]) for x in parts[:: 1 - 2 * back]), axis=axis)
        )
    _read_as_standard(g, node, states)


def _moved_out(g: Editor, body: ir.Graph, before: ir.Node, stem: str) -> list[ir.Node]:
    """A body's nodes, now in the main graph."""
    inner, constants = list(body), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    body.remove(inner)
    for value in [*constants, *(value for each in inner for value in each.outputs if value.name)]:
        value.name = g.unique(f"{stem}/{value.name}")
    for each in inner:
        each.name = g.unique(f"{stem}/{each.name or each.op_type}")
    g.graph.insert_before(before, inner)
    return inner


def _inline(g: Editor, node: ir.Node, body: ir.Graph, opset: int) -> None:
    """Put a branch's or a definition's nodes in the node's place."""
    results = list(body.outputs)
    inner = _moved_out(g, body, node, str(node.name))
    for old, new in zip(node.outputs, results, strict=False):
        old.replace_all_uses_with(new)
        if old.name and new.producer() in inner:
            new.name = old.name
    remove(node)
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
        raise Blocked(support.LISTS)
