"""Explain, all at once, the ops that cannot be converted, and where to cut the graph before them."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from htpforge.errors import UserError, some
from htpforge.paddle.builder import Value
from htpforge.paddle.program import Op, Program
from htpforge.paddle.registry import NeedsShapes, Unsupported

CONTROL_FLOW = (
    *("if", "while", "conditional_block", "select_output", "pylayer", "create_array"),
    *("array_length", "array_read", "array_write", "array_to_tensor", "slice_array", "slice_array_dense"),
    *("lod_array_length", "read_from_array", "write_to_array", "tensor_array_to_tensor"),
)
DATA_DEPENDENT = (
    *("unique", "unique_consecutive", "generate_proposals", "generate_proposals_v2"),
    *("distribute_fpn_proposals", "collect_fpn_proposals"),
)
_LAYERS_SHOWN = 5


def why_unknown(op: Op) -> Unsupported:
    name = op.written_as.removesuffix("_")
    if name in CONTROL_FLOW:
        return Unsupported("control flow is read only where it passes on plain tensors")
    if name in DATA_DEPENDENT:
        return Unsupported("the size of its output depends on the data, and htpforge does not convert it")
    if name.startswith(("fake_quantize", "fake_dequantize", "fake_channel_wise")):
        return Unsupported("this form of quantization is not read; export with `onnx_format=True`")
    return Unsupported("this op is unknown to htpforge")


def refusal(
    graph: Path, program: Program, refused: Sequence[tuple[Op, Unsupported]], cut: Sequence[str]
) -> UserError:
    layers = defaultdict(list)
    for op, reason in refused:
        layers[op.written_as, str(reason)].append(op.layer)
    lines = [f"{graph} has {len(refused)} unsupported op{'s' * (len(refused) > 1)}:"]
    for (kind, why), names in layers.items():
        lines.append(f"  {kind}: {why} (at {some(names, _LAYERS_SHOWN)})")

    fixes = []
    dynamic = {name: found.shape for name, found in program.inputs.items() if -1 in found.shape}
    if dynamic and any(isinstance(reason, NeedsShapes) for _, reason in refused):
        shapes = ", ".join(f"{name}: {list(shape)}".replace("-1", "?") for name, shape in dynamic.items())
        fixes.append(f"Fix the input shapes, with a size for each ?:\n  with:\n    shapes: {{{shapes}}}")
    if any("opset" in str(reason) for _, reason in refused):
        fixes.append("Raise `opset`, or leave it at its default.")
    if cut:
        fixes.append(
            "To build what comes before, and do the rest in your app, cut the graph:\n"
            f"  with:\n    outputs: {json.dumps(list(cut), ensure_ascii=False)}"
        )
    return UserError("\n".join(lines), "\n".join(fixes) or "Export the model without these ops.")


def cut_before(
    program: Program, ops: Sequence[Op], outputs: Mapping[str, str], converted: Mapping[str, Value]
) -> list[str]:
    """The converted tensors that the rest of the graph needs, less what an app knows without the model."""
    computed = set(program.inputs)
    frontier = []
    for op in ops:
        if not any(name in converted for name in op.writes):
            frontier += op.reads
        elif op.type not in ("shape", "shape64", "numel", "full_like") and computed.intersection(op.reads):
            computed.update(op.writes)
    useful = (computed - set(program.inputs)).intersection(converted)
    whole = {tensor: name for name, tensor in outputs.items()}
    return [whole.get(tensor, tensor) for tensor in dict.fromkeys([*frontier, *whole]) if tensor in useful]
