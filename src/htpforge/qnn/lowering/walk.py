"""Lower a model node by node, and report all that cannot be lowered at once."""

from collections import defaultdict

import numpy as np
import onnx

from htpforge.errors import UserError, some
from htpforge.model.static import Node, StaticModel
from htpforge.qnn.graph import Graph
from htpforge.qnn.lowering import boundary
from htpforge.qnn.lowering.barriers import with_barriers
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import Unsupported
from htpforge.qnn.lowering.fusion import fuse_biases
from htpforge.qnn.lowering.registry import LOWERINGS
from htpforge.qnn.lowering.speedups.shifts import leave_to_convolutions
from htpforge.qnn.lowering.speedups.softmax import in_two_lines
from htpforge.qnn.lowering.speedups.splice import rewritten
from htpforge.qnn.lowering.speedups.upsampling import stay_small
from htpforge.qnn.lowering.values import Activation, Constant, Value
from htpforge.qnn.lowering.wanted import shape_of, wanted_format

IO_LAYOUTS = ("channel_last", "source")
NAMES_SHOWN = 5
SPEEDUPS = {
    "ElementWiseBinary": leave_to_convolutions,
    "TransposeConv2d": stay_small,
    "Softmax": in_two_lines,
}
NO_LOWERING = "htpforge has no lowering for this op"


def lower(model: onnx.ModelProto, *, name: str, io_layout: str = "channel_last") -> Graph:
    """The QNN graph of a static model at opset 21, with or without QuantizeLinear and DequantizeLinear."""
    if io_layout not in IO_LAYOUTS:
        raise ValueError(f"io_layout is {io_layout!r}, not one of {IO_LAYOUTS}")
    source = fuse_biases(StaticModel.of(model))
    moved = boundary.channel_first(source) if io_layout == "channel_last" else set()
    g = Builder(source)
    values: dict[str, Value] = {key: Constant(key, _in_bytes(data)) for key, data in source.constants.items()}
    refused: dict[tuple[str, str], list[str]] = defaultdict(list)

    inputs = []
    for key in source.inputs:
        g.step = Node(key, "input", [], [key], {})
        try:
            declared = boundary.declare_input(g, key, key in moved)
            inputs.append(declared.tensor)
            values[key] = boundary.widened(g, declared)
        except Unsupported as reason:
            refused["input", str(reason)].append(key)
    for g.step in source.nodes:
        try:
            values.update(_lower_step(g, values))
        except Unsupported as reason:
            refused[g.step.op, str(reason)].append(g.step.name)
            values.update(_stand_ins(g))
    outputs = []
    for key in dict.fromkeys(source.outputs):
        g.step = Node(key, "output", [key], [key], {})
        try:
            if key in values or not refused:
                outputs.append(boundary.declare_output(g, key, values[key], key in moved))
        except Unsupported as reason:
            refused["output", str(reason)].append(key)
    if refused:
        raise _refusal(refused)
    graph = g.draft.finish(name, inputs, outputs)
    return with_barriers(rewritten(graph, g.draft, SPEEDUPS), g.draft.unique)


def _in_bytes(data: np.ndarray) -> np.ndarray:
    """Four bits are held in eight."""
    return data.astype(data.dtype.name[:-1] + "8") if data.dtype.name in ("int4", "uint4") else data


def _lower_step(g: Builder, values: dict[str, Value]) -> dict[str, Value]:
    step = g.step
    if step.op not in LOWERINGS:
        raise Unsupported(NO_LOWERING)
    lowering = LOWERINGS[step.op]
    if unknown := sorted(set(step.attributes) - set(lowering.attributes)):
        raise Unsupported(f"its attribute {unknown[0]} is not supported")
    if any(name and name not in values for name in step.inputs):
        return _stand_ins(g)  # What it reads was refused, and has been reported.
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


def _refusal(refused: dict[tuple[str, str], list[str]]) -> UserError:
    count = sum(map(len, refused.values()))
    lines = [f"{count} node{'s' * (count > 1)} cannot be lowered to QNN:"]
    for (op, reason), names in refused.items():
        lines.append(f"  {op} {some([repr(name) for name in names], NAMES_SHOWN)}: {reason}.")
    return UserError(
        "\n".join(lines),
        "Cut the model before them with `outputs` on the simplify stage, or try `backend: ort` on the\n"
        "htp_compile stage, which needs no qnn_codegen. docs/qnn-ops.md lists what is lowered.",
    )
