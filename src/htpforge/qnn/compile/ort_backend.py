"""`backend: ort`: let ONNX Runtime's QNN provider lower and compile QDQ models, in a fresh process."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from htpforge.errors import UserError, some
from htpforge.model.io import load, load_graph, save
from htpforge.qnn.compile import ort_compile
from htpforge.qnn.compile.compiler import out_of_time
from htpforge.qnn.graph import Source
from htpforge.qnn.lowering import lower
from htpforge.qnn.sdk.process import describe_exit, library_environment, reasons_in
from htpforge.qnn.socs import Soc, Target

_BOUNDARY_OPS = ("QuantizeLinear", "DequantizeLinear")
_LOG_PREFIX = re.compile(r"\x1b\[[\d;]*m|\d{4}-\d\d-\d\d [\d:.]+ \[\w:onnxruntime[^]]*\]")
_MISMATCH = re.compile(r"ort_version_supported|Unable to find a valid interface")
_NOISE = re.compile(r"File mapped weights|EPContext encryption|Some nodes were not|Rerunning with verbose")


def compile_with_ort(
    model: Path, libraries: Path, target: Target, limit: float, profile: Path | None = None
) -> tuple[bytes, str, dict[str, Source]]:
    """The binary, its graph's name, and what each of its inputs and outputs stands for.

    The compiler's profile is written to `profile`, as CSV.
    """
    soc = target.soc
    arguments = [
        str(value) for value in (libraries, soc.id, target.vtcm_mb, target.optimization, profile or "")
    ]
    search = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save(load(model), folder / "model.onnx", folder / "model.data")
        try:
            done = subprocess.run(
                [sys.executable, "-P", ort_compile.__file__, *arguments],
                cwd=folder,
                env={**library_environment(libraries), "PYTHONPATH": search},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                timeout=limit,
            )
        except subprocess.TimeoutExpired:
            raise out_of_time(target, limit) from None
        lines = _LOG_PREFIX.sub("", done.stderr.decode(errors="replace")).splitlines()
        reasons = reasons_in([line for line in lines if not _NOISE.search(line)])
        if _MISMATCH.search(reasons):
            raise UserError(
                f"ONNX Runtime, its QNN provider and the libraries in {libraries} do not suit each other:\n"
                f"{reasons}",
                "Use onnxruntime-qnn 2.5.0 or later, with no SDK older than it; or use backend: native.",
            )
        if done.returncode:
            raise UserError(
                f"ONNX Runtime could not compile the model for {soc.name} "
                f"({describe_exit(done.returncode)}):\n{reasons}",
                f"Try another precision{_or_native(model)}.",
            )
        result = folder / "model_ctx.onnx"
        name, sources = _read_result(load_graph(result if result.exists() else model), soc, reasons, model)
        [binary] = folder.glob("*.bin")
        return binary.read_bytes(), name, sources


def _or_native(model: Path) -> str:
    """Advice only where it leads somewhere: the other backend's refusals send their readers here."""
    try:
        lower(load(model), name="trial")
    except UserError:
        return ""
    return ", or backend: native"


def _read_result(
    model: onnx.ModelProto, soc: Soc, reasons: str, source: Path
) -> tuple[str, dict[str, Source]]:
    """All that may stay outside the one EPContext node is quantizing inputs and dequantizing outputs."""
    graph = model.graph
    sources = {value.name: _source(value) for value in [*graph.input, *graph.output]}
    contexts = [node for node in graph.node if node.op_type == "EPContext"]
    left = [
        node
        for node in graph.node
        if node.op_type != "EPContext"
        and not (node.op_type in _BOUNDARY_OPS and (node.input[0] in sources or node.output[0] in sources))
    ]
    if left or len(contexts) != 1:
        culprits = [node for node in left if node.op_type not in _BOUNDARY_OPS] or left
        listed = some([f"{node.op_type} {node.name or node.output[0]!r}" for node in culprits], 8)
        raise UserError(
            f"ONNX Runtime's QNN provider cannot put the whole model on the HTP of {soc.name}. It leaves "
            f"{listed or 'part of it'} on the CPU.\n{reasons}".strip(),
            f"Cut the model before those nodes with `outputs`, or try another precision{_or_native(source)}.",
        )
    return contexts[0].name, {
        name: source for outer, source in sources.items() for name in [outer, *_inner_names(graph, outer)]
    }


def _inner_names(graph: onnx.GraphProto, outer: str) -> Iterator[str]:
    """The binary calls a tensor by the model's name for it, or at times by the name beyond its Q or DQ."""
    for node in graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] == outer:
            yield node.output[0]
        elif node.op_type == "DequantizeLinear" and node.output[0] == outer:
            yield node.input[0]


def _source(value: onnx.ValueInfoProto) -> Source:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return Source(value.name, dtype, shape, tuple(range(len(shape))))
