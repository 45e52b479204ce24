"""Lower a model node by node, and report all that cannot be lowered at once."""

import json
import re
from collections import defaultdict
from itertools import zip_longest

import numpy as np
import onnx

from htpforge.errors import UserError, some
from htpforge.graph.support import Blocker
from htpforge.model.arrays import name_of
from htpforge.model.ops import QDQ, facts
from htpforge.model.ops import Role as Use
from htpforge.model.static import Node, StaticModel
from htpforge.qnn.graph import Graph, Role, Tensor
from htpforge.qnn.lowering import boundary
from htpforge.qnn.lowering.barriers import with_barriers
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.folded_rows import with_all_rows
from htpforge.qnn.lowering.formats import BeyondHalf, Unsupported
from htpforge.qnn.lowering.fusion import fuse_biases
from htpforge.qnn.lowering.registry import LOWERINGS
from htpforge.qnn.lowering.speedups.masks import without_row_minimum
from htpforge.qnn.lowering.speedups.projections import one_for_each_part
from htpforge.qnn.lowering.speedups.scalings import as_depthwise
from htpforge.qnn.lowering.speedups.shifts import leave_to_convolutions
from htpforge.qnn.lowering.speedups.softmax import in_two_lines
from htpforge.qnn.lowering.speedups.splice import rewritten
from htpforge.qnn.lowering.speedups.stems import with_packed_pixels
from htpforge.qnn.lowering.speedups.strides import on_blocks, thinned_first
from htpforge.qnn.lowering.speedups.tables import byte_by_byte
from htpforge.qnn.lowering.speedups.upsampling import stay_small
from htpforge.qnn.lowering.thin_batches import with_all_columns
from htpforge.qnn.lowering.values import Activation, Constant, Value
from htpforge.qnn.lowering.wanted import shape_of, wanted_format

IO_LAYOUTS = ("channel_last", "source")
NAMES_SHOWN = 5
SPEEDUPS = [
    ("ElementWiseBinary", leave_to_convolutions),
    ("ElementWiseBinary", as_depthwise),
    ("ElementWiseSelect", without_row_minimum),
    ("Gather", byte_by_byte),
    ("FullyConnected", one_for_each_part),
    ("Conv2d", with_packed_pixels),
    ("Conv2d", on_blocks),
    ("Conv2d", thinned_first),
    ("TransposeConv2d", stay_small),
    ("Softmax", in_two_lines),
]
REPAIRS = [("ElementWiseBinary", with_all_rows), ("ElementWiseBinary", with_all_columns)]
NO_LOWERING = "htpforge has no lowering for this op"
Refused = tuple[str, str, Unsupported]
"""An op and its node's name; or `input` or `output`, and the tensor's."""


def lower(
    model: onnx.ModelProto, *, name: str, io_layout: str = "channel_last", io_names: str = "source"
) -> Graph:
    """The QNN graph of a static model, with or without QuantizeLinear and DequantizeLinear."""
    if io_layout not in IO_LAYOUTS:
        raise ValueError(f"io_layout is {io_layout!r}, not one of {IO_LAYOUTS}")
    g, inputs, outputs, refused = _walk(StaticModel.of(model), io_layout)
    if refused:
        raise _refusal(model, refused)
    if not inputs:
        raise UserError(
            "the model's outputs depend on no input's values, and HTP takes no graph without an input.",
            "Check `outputs` and `values` on simplify.",
        )
    for tensor in (*inputs, *outputs) if io_names == "distinct" else ():
        side = "in" if tensor.role is Role.INPUT else "out"
        tensor.name = g.draft.unique(f"{name}_{side}_{re.sub(r'[^A-Za-z0-9]+', '_', tensor.name).strip('_')}")
    graph = g.draft.finish(name, inputs, outputs)
    return with_barriers(rewritten(graph, g.draft, SPEEDUPS + REPAIRS), g.draft.unique)


def unlowerable(model: onnx.ModelProto) -> list[Blocker]:
    """The nodes of a float or QDQ model that `calibrate` or `lower` would refuse."""
    net = StaticModel.of(model)
    found = []
    for op, name, reason in _walk(net, "source")[3]:
        if op == "input":
            found += [Blocker(node.op, node.name, f"its input: {reason}") for node in net.readers[name]]
        elif op == "output" and name in net.producer:
            found.append(Blocker(net.producer[name].op, net.producer[name].name, f"its output: {reason}"))
        elif not isinstance(reason, BeyondHalf):
            found.append(Blocker(op, name, str(reason)))
    for node in net.nodes:
        operands = [
            x for x, role in zip_longest(node.inputs, facts(node.op).roles) if x and role is not Use.SETTING
        ]
        if any(net.is_float_constant(x) and not np.isfinite(net.constants[x]).all() for x in operands):
            found.append(Blocker(node.op, node.name, "it has a constant that is not finite"))
    return list({blocker.node: blocker for blocker in found}.values())


def _walk(model: StaticModel, io_layout: str) -> tuple[Builder, list[Tensor], list[Tensor], list[Refused]]:
    source = fuse_biases(model)
    moved = boundary.channel_first(source) if io_layout == "channel_last" else set()
    g = Builder(source)
    values: dict[str, Value] = {key: Constant(key, _in_bytes(data)) for key, data in source.constants.items()}
    refused: list[Refused] = []

    inputs = []
    for key in source.inputs:
        g.step = Node(key, "input", [], [key], {})
        try:
            declared = boundary.declare_input(g, key, key in moved)
            inputs.append(declared.tensor)
            values[key] = boundary.widened(g, declared)
        except Unsupported as reason:
            refused.append(("input", key, reason))
    for g.step in source.nodes:
        try:
            values.update(_lower_step(g, values))
        except Unsupported as reason:
            refused.append((g.step.op, g.step.name, reason))
            values.update(_stand_ins(g))
    outputs = []
    for key in dict.fromkeys(source.outputs):
        g.step = Node(key, "output", [key], [key], {})
        try:
            if key in values or not refused:
                outputs.append(boundary.declare_output(g, key, values[key], key in moved))
        except Unsupported as reason:
            refused.append(("output", key, reason))
    return g, inputs, outputs, refused


def _in_bytes(data: np.ndarray) -> np.ndarray:
    """Four bits are held in eight."""
    return data.astype(name[:-1] + "8") if (name := name_of(data.dtype)) in ("int4", "uint4") else data


def _lower_step(g: Builder, values: dict[str, Value]) -> dict[str, Value]:
    step = g.step
    if step.op not in LOWERINGS:
        raise Unsupported(NO_LOWERING)
    lowering = LOWERINGS[step.op]
    if unknown := sorted(set(step.attributes) - set(lowering.attributes)):
        raise Unsupported(f"its attribute {unknown[0]} is not supported")
    if any(name and name not in values for name in step.inputs):
        return _stand_ins(g)  # What it reads was refused, and has been reported.
    if step.op not in QDQ and g.model.is_known(step.outputs[0]):
        shape_of(g.model, step.outputs[0])  # It refuses an empty one.
    results = lowering.function(g, *(values.get(name) for name in step.inputs), **step.attributes)
    results = results if isinstance(results, list) else [results]
    for name in step.outputs[len(results) :]:
        if name in g.model.outputs or g.model.readers[name]:
            raise Unsupported(f"its extra output '{name}' is not supported")
    return {name: value for name, value in zip(step.outputs, results, strict=False) if name}


def _stand_ins(g: Builder) -> dict[str, Value]:
    """Outputs for a refused node, so that the nodes after it can be judged too."""
    if g.step.inputs and g.step.inputs[0] in g.model.constants and g.step.op.endswith("uantizeLinear"):
        return {}
    values: dict[str, Value] = {}
    for name in filter(None, g.step.outputs):
        try:
            shape = shape_of(g.model, name)
            values[name] = Activation.of(g.draft.tensor(name, shape, wanted_format(g.model, name))).reshaped(
                shape
            )
        except Unsupported:
            continue
    return values


def _refusal(model: onnx.ModelProto, refused: list[Refused]) -> UserError:
    from htpforge.graph.partition import Flow

    grouped = defaultdict(list)
    for op, name, reason in refused:
        grouped[op, str(reason)].append(repr(name))
    lines = [f"{len(refused)} node{'s' * (len(refused) > 1)} cannot be lowered to QNN:"]
    lines += [f"  {op} {some(names, NAMES_SHOWN)}: {reason}." for (op, reason), names in grouped.items()]
    flow = Flow(model)
    best = flow.first_stretch(Blocker(op, name, "") for op, name, _ in refused)
    cut = []
    for name in best.outputs if 0 < best.share < 1 else ():  # By the names that they have in the float model.
        while name not in flow.net.outputs and flow.net.producer[name].op in QDQ:
            if (name := flow.net.producer[name].inputs[0]) not in flow.net.producer:
                break
        cut += [name] * (name in flow.net.producer)
    where = f"\n  outputs: {json.dumps(cut, ensure_ascii=False)}  # keeps {best.share:.0%} of the arithmetic"
    return UserError(
        "\n".join(lines),
        "Set `cpu_fallback: true` on simplify to run them on the CPU, or try `backend: ort` on htp_compile.\n"
        "`htpforge check` on the model says more, and docs/qnn-ops.md lists what is lowered.\n"
        "Or cut the model before them with `outputs` on simplify." + where * bool(cut),
    )
