"""Private memory of each stage on a model too large for one ONNX file, as a ratio to its weights.

    python benchmarks/large_model.py [--gigabytes 2.5] [--precision w8a16] [--stages simplify calibrate ...]

Private memory is anonymous memory, summed over a build's processes at its peak. Mapped files do not count,
since the kernel can drop their pages. It needs about five times the weights in free disk space.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import ocr
from cold_build import tree_megabytes
from onnx import TensorProto, helper

WIDTH = 4096


def write_model(folder: Path, gigabytes: float) -> int:
    """Layers of MatMul and Relu. Gives the size of the weights."""
    nodes, weights, random = [], [], np.random.default_rng(0)
    layers = round(gigabytes * 2**30 / (4 * WIDTH**2))
    with (folder / "weights.data").open("wb") as file:
        for layer in range(layers):
            values = random.standard_normal((WIDTH, WIDTH), np.float32) * np.float32((2 / WIDTH) ** 0.5)
            tensor = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=values.shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", "weights.data"), ("offset", file.tell()):
                tensor.external_data.add(key=key, value=str(value))
            file.write(values.data)
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"h{layer}"]))
            nodes.append(helper.make_node("Relu", [f"h{layer}"], [f"x{layer + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [1, 8, WIDTH]) for n in (0, layers))
    graph = helper.make_graph(nodes, "large", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return (folder / "weights.data").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.5)
    parser.add_argument("--precision", default="w8a16")
    parser.add_argument("--stages", nargs="+", default=["simplify", "calibrate", "codegen"])
    arguments = parser.parse_args()
    quantize = {"precision": arguments.precision, "recipe": "fast"}
    stages = {
        "simplify": {"uses": "simplify", "inputs": {"model": "model.onnx"}},
        "samples": {"uses": "samples", "needs": ["simplify"], "with": {"random": 5}},
        "calibrate": {"uses": "calibrate", "needs": ["simplify", "samples"], "with": quantize},
        "codegen": {"uses": "qnn_codegen", "needs": ["calibrate"]},
        "compile": {"uses": "htp_compile", "needs": ["codegen"], "with": {"soc": "SM8650"}},
        "verify": {"uses": "verify", "needs": ["compile"], "with": {"min_sqnr_db": 5}},
    }
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        repo = Path(scratch)
        size = write_model(repo, arguments.gigabytes) / 2**20
        (repo / "pipeline.yaml").write_text(json.dumps({"version": 1, "stages": stages}))
        (repo / "pyproject.toml").write_text('[tool.doit]\nloader = "htpforge"\n')
        for stage in arguments.stages:
            start, peak = time.perf_counter(), 0.0
            process = subprocess.Popen(ocr.doit(stage), cwd=repo, env=ocr.environment(), stdout=sys.stderr)
            while process.poll() is None:
                peak = max(peak, tree_megabytes(process.pid, "Pss_Anon"))
                time.sleep(0.04)
            if process.returncode:
                sys.exit(f"{stage} failed.")
            rows.append([stage, f"{peak:.0f}", f"{peak / size:.2f}", f"{time.perf_counter() - start:.0f}"])
    ocr.print_table(["Stage", "Private MB", f"Of {size:.0f} MB of weights", "Seconds"], rows)


if __name__ == "__main__":
    main()
