"""`backend: ort`: let ONNX Runtime's QNN provider lower and compile QDQ models, in a fresh process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx

from htpforge.errors import UserError
from htpforge.qnn import ort_compile
from htpforge.qnn.graph import Source
from htpforge.qnn.process import describe_exit, library_environment, reasons_in
from htpforge.qnn.socs import Soc

_BOUNDARY_OPS = ("QuantizeLinear", "DequantizeLinear")


def compile_with_ort(
    models: Mapping[str, Path], libraries: Path, soc: Soc, vtcm_mb: int, optimization: int
) -> tuple[bytes, dict[str, dict[str, Source]]]:
    """One binary for the named models; and for each, by its graph's name, what its tensors stand for."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, path in models.items():
            (folder / f"{name}.onnx").write_bytes(onnx.load(path).SerializeToString())
        arguments = [str(value) for value in (libraries, soc.id, vtcm_mb, optimization, *models)]
        done = subprocess.run(
            [sys.executable, "-P", ort_compile.__file__, *arguments],
            cwd=folder,
            env={
                **library_environment(libraries),
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            check=False,
        )
        reasons = reasons_in(done.stderr.decode(errors="replace").splitlines())
        if done.returncode:
            raise UserError(
                f"ONNX Runtime could not compile the model for {soc.name} "
                f"({describe_exit(done.returncode)}):\n{reasons}",
                "Try backend: native, or another precision.",
            )
        graphs = dict(_read_result(onnx.load(folder / f"{name}_ctx.onnx"), soc, reasons) for name in models)
        [binary] = folder.glob("*.bin")
        return binary.read_bytes(), graphs


def _read_result(model: onnx.ModelProto, soc: Soc, reasons: str) -> tuple[str, dict[str, Source]]:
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
        listed = ", ".join(f"{node.op_type} {node.name or node.output[0]!r}" for node in culprits[:8])
        more = f" and {len(culprits) - 8} more" if len(culprits) > 8 else ""
        raise UserError(
            f"ONNX Runtime's QNN provider cannot put the whole model on the HTP of {soc.name}. It leaves "
            f"{listed or 'part of it'}{more} on the CPU.\n{reasons}".strip(),
            "Try backend: native or another precision, or cut the model before those nodes with `outputs`.",
        )
    return contexts[0].name, sources


def _source(value: onnx.ValueInfoProto) -> Source:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return Source(value.name, dtype, shape, tuple(range(len(shape))))
