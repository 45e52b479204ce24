"""Bringing one node from its model's opset to opset 21. Its inputs' shapes are known by then."""

import math
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from htpforge.errors import UserError
from htpforge.graph.editor import Editor, int64
from htpforge.graph.evaluate import schema, type_proto
from htpforge.graph.values import (
    OPSET,
    attribute,
    describe,
    dtype,
    first,
    is_static,
    operands,
    optional,
    rank,
    set_attribute,
    shape,
)

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)  # all computed in float32
Upgrade = Callable[[Editor, ir.Node], ir.Value | None]


def adapt(g: Editor, node: ir.Node, opset: int) -> ir.Value | None:
    """Change the node in place, or return a tensor to use instead of its output."""
    if opset > OPSET:
        _drop_newer_attributes(node, opset)
        if node.op_type == "Gemm" and is_static(first(node)) and rank(first(node)) != 2:
            return _gemm_of_any_rank(g, node)
    elif node.op_type in _UPGRADES:
        changed_in, upgrade = _UPGRADES[node.op_type]
        if opset < changed_in:
            return upgrade(g, node)
    return None


def definition(node: ir.Node, opset: int) -> ir.Function | None:
    """ONNX's own definition of an op in terms of others, for this node's inputs."""
    rules = schema(node.op_type, opset)
    if rules is None or not (rules.has_function or rules.has_context_dependent_function):  # type: ignore[attr-defined]
        return None
    if rules.has_function:  # type: ignore[attr-defined]
        body = rules.function_body
    else:
        types = [(onnx.TypeProto() if x is None else type_proto(x)).SerializeToString() for x in node.inputs]
        call = ir.serde.serialize_node(node).SerializeToString()
        body = onnx.FunctionProto.FromString(rules.get_context_dependent_function(call, types))  # type: ignore[attr-defined]
    made = {name for inner in body.node for name in inner.output}
    while body.output and body.output[-1] not in made:
        body.output.pop()
    for index, name in enumerate(body.output):
        if name not in made:  # an optional output that this node does not ask for
            body.output[index] = body.output[0]
    given = {name: ir.serde.serialize_attribute(value) for name, value in node.attributes.items()}
    values = {name: a.default_value for name, a in rules.attributes.items() if a.default_value.type} | given
    for inner in body.node:
        for reference in [a for a in inner.attribute if a.ref_attr_name]:
            if reference.ref_attr_name in values:
                name = reference.name
                reference.CopyFrom(values[reference.ref_attr_name])
                reference.name = name
            else:
                inner.attribute.remove(reference)
    return ir.serde.deserialize_function(body) if body.node else None


def _drop_newer_attributes(node: ir.Node, opset: int) -> None:
    old, new = schema(node.op_type), schema(node.op_type, opset)
    assert old is not None and new is not None
    if attribute(node, "reduction") == "mean" and node.op_type.startswith("Scatter"):
        raise _too_new(node, "reduction", "mean")
    for name in [name for name in node.attributes if name not in old.attributes and name in new.attributes]:
        value = node.attributes.pop(name).value
        default = new.attributes[name].default_value
        harmless = name == "round_mode" or (name in ("output_dtype", "precision") and value in _FLOATS)
        if not harmless and not (default.type and ir.serde.deserialize_attribute(default).value == value):
            raise _too_new(node, name, value)


def _too_new(node: ir.Node, name: str, value: object) -> UserError:
    return UserError(
        f"{describe(node)} has {name}={value}, which opset {OPSET} cannot express.",
        f"Export the model at opset {OPSET} or lower.",
    )


def _gemm_of_any_rank(g: Editor, node: ir.Node) -> ir.Value:
    factors = []
    for x, flag in zip(operands(node), ("transA", "transB"), strict=False):
        swapped = [*range(rank(x) - 2), rank(x) - 1, rank(x) - 2]
        factors.append(g.transpose(x, swapped) if attribute(node, flag, 0) else x)
    alpha, beta = (np.array(attribute(node, name, 1.0), dtype(first(node))) for name in ("alpha", "beta"))
    product = g.op("Mul", g.op("MatMul", *factors), alpha)
    return product if optional(node, 2) is None else g.op("Add", product, g.op("Mul", node.inputs[2], beta))


def _axes_to_input(g: Editor, node: ir.Node) -> None:
    if "axes" in node.attributes:
        g.set_input(node, 1, int64(node.attributes.pop("axes").value))


def _split(g: Editor, node: ir.Node) -> None:
    if "split" in node.attributes:
        g.set_input(node, 1, int64(node.attributes.pop("split").value))
    elif len(node.inputs) < 2 or node.inputs[1] is None:
        set_attribute(node, "num_outputs", len(node.outputs))


def _softmax(g: Editor, node: ir.Node) -> ir.Value | None:
    """It used to work on all the axes from `axis` on, as one."""
    x = first(node)
    if not is_static(x):
        rows = g.op("Flatten", x, axis=attribute(node, "axis", 1))
        return g.op("Reshape", g.op(node.op_type, rows, axis=1), g.op("Shape", x), allowzero=1)
    dims, axis = shape(x), attribute(node, "axis", 1) % rank(x)
    if math.prod(dims[axis + 1 :]) == 1:
        set_attribute(node, "axis", axis)
        return None
    rows = g.reshape(x, [*dims[:axis], math.prod(dims[axis:])])
    return g.reshape(g.op(node.op_type, rows, axis=axis), dims)


def _dropout(g: Editor, node: ir.Node) -> None:
    node.attributes.pop("ratio", None)


def _roi_align(g: Editor, node: ir.Node) -> None:
    set_attribute(node, "coordinate_transformation_mode", "output_half_pixel")


def _grid_sample(g: Editor, node: ir.Node) -> None:
    set_attribute(node, "mode", attribute(node, "mode", "bilinear").removeprefix("bi"))


def _dft(g: Editor, node: ir.Node) -> None:
    axis = attribute(node, "axis", 1)
    node.attributes.pop("axis", None)
    g.set_input(node, 2, np.int64(axis))


def _group_norm(g: Editor, node: ir.Node) -> None:
    """Its scale and bias used to have one value for each group."""
    channels = shape(first(node))[1]
    for index, value in enumerate(node.inputs[1:], 1):
        if value is not None and shape(value) != (channels,):
            ones = np.ones(channels // shape(value)[0], dtype(value))
            g.set_input(node, index, g.reshape(g.op("Mul", g.reshape(value, [-1, 1]), ones), [channels]))


_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]
# The ops whose meaning or spelling changed after opset 11, each with the opset that changed it.
_UPGRADES: dict[str, tuple[int, Upgrade]] = {
    "DFT": (20, _dft),
    "Dropout": (12, _dropout),
    "GridSample": (20, _grid_sample),
    "GroupNormalization": (21, _group_norm),
    "RoiAlign": (16, _roi_align),
    "Split": (18, _split),
    **dict.fromkeys(["Hardmax", "LogSoftmax", "Softmax"], (13, _softmax)),
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, _axes_to_input)),
    **{f"Reduce{kind}": (18, _axes_to_input) for kind in _REDUCTIONS},
}
