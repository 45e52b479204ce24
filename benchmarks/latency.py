"""The compiler's latency estimate on QCS9100, beside the standard route at its best settings.

    python benchmarks/latency.py [--models rec det ...] [--resnet MODEL.onnx] [--recipes fast accurate]

Both have quantized, channel-last inputs and outputs, and the best of optimization levels 2 and 3 with 8, 4, 2
or 1 MB of VTCM. ResNet-18 is calibrated on random values, which latency does not depend on.
"""

import argparse
import csv
import json
import math
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import encoders
import numpy as np
import ocr
import onnx
import standard_route

from htpforge.qnn.compile.estimate import estimate
from htpforge.qnn.lowering import walk
from htpforge.qnn.lowering.ops import matmul, norms, pools
from htpforge.qnn.socs import Target
from htpforge.samples.store import read_samples

SETTINGS = [(level, vtcm) for level in (3, 2) for vtcm in (8, 4, 2, 1)]
QCS9100 = 77, 73
SAMPLES = 32


def write_repo(repo: Path, name: str, precision: str, recipe: str, resnet: Path | None) -> None:
    stages: dict[str, Any]
    if name in ocr.MODELS:
        ocr.write_repo(repo, ocr.MODELS[name], SAMPLES, {})
    elif name == "minilm":
        encoders.write_repo(repo, name, argparse.Namespace(held_out=1, seed=0, recipe=recipe))
    else:
        repo.mkdir(parents=True, exist_ok=True)
        stages = {"simplify": {"uses": "simplify", "inputs": {"model": str(resnet)}}}
        ocr.write_pipeline(repo, stages | {"samples": {"uses": "samples", "with": {"random": 8}}})
    stages = json.loads((repo / "pipeline.yaml").read_text())["stages"]
    stages = {stage: body for stage, body in stages.items() if stage != "verify"} | {
        "calibrate": {"uses": "calibrate", "with": {"precision": precision, "recipe": recipe}},
        "codegen": {"uses": "qnn_codegen"},
        "compile": {"uses": "htp_compile", "with": {"soc": "QCS9100", "tune": True}},
        "profile": {"uses": "profile"},
        "by_ort": {"uses": "htp_compile", "with": {"soc": "QCS9100", "backend": "ort"}},
        "ort_profile": {"uses": "profile"},
    }
    ocr.write_pipeline(repo, stages)


def channel_last(source: Path, out: Path) -> Path:
    """Transposes at both ends, which ONNX Runtime cancels against its own."""
    model = onnx.load(source)
    graph = model.graph
    for value, is_input in [*((x, True) for x in graph.input), *((x, False) for x in graph.output)]:
        if len(sizes := [dim.dim_value for dim in value.type.tensor_type.shape.dim]) != 4:
            continue
        inner, value.name = value.name, f"{value.name}_nhwc"
        for dim, axis in zip(value.type.tensor_type.shape.dim, (0, 2, 3, 1), strict=True):
            dim.dim_value = sizes[axis]
        ends, perm = (
            (([value.name], [inner]), (0, 3, 1, 2)) if is_input else (([inner], [value.name]), (0, 2, 3, 1))
        )
        graph.node.insert(
            0 if is_input else len(graph.node), onnx.helper.make_node("Transpose", *ends, perm=perm)
        )
    onnx.save(model, out)
    return out


def microseconds(qdq: Path, level: int, vtcm: int) -> float:
    """What ONNX Runtime's provider reports. Quantizing the inputs and outputs is left to the CPU."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the QNN libraries print as they go
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "profile.csv")
        entries = {"ep.context_enable": "1", "ep.context_file_path": f"{folder}/ctx.onnx"}
        settings = {"vtcm_mb": str(vtcm), "htp_graph_finalization_optimization_mode": str(level)}
        profiling = {"profiling_level": "basic", "profiling_file_path": str(table)}
        standard_route.session(
            qdq, QCS9100, entries, offload_graph_io_quantization="1", **settings, **profiling
        )
        rows = csv.DictReader(table.read_text().splitlines() if table.exists() else ())
        times = [int(row["Time"]) for row in rows if row["Event Identifier"].endswith("exec time us)")]
    return times[0] if len(times) == 1 else math.inf  # Several are the parts of a graph that was split.


def peer(name: str, repo: Path, precision: str, resnet: Path | None, pool: ProcessPoolExecutor) -> float:
    shutil.rmtree(out := repo / "peer", ignore_errors=True)
    out.mkdir()
    samples = read_samples(repo / "artifacts/samples/samples").calibration.spread(4)
    if name == "minilm":
        static, feeds = repo / "artifacts/simplify/model.onnx", list(samples)
    else:
        (images,) = zip(*(feed.values() for feed in samples), strict=True)
        source = ocr.MODELS[name].peer_onnx if name in ocr.MODELS else resnet
        assert source
        static = channel_last(
            standard_route.fix_shapes(source, images[0].shape, out / "a.onnx"), out / "b.onnx"
        )
        feeds = [{onnx.load(static).graph.input[0].name: np.moveaxis(image, 1, 3).copy()} for image in images]
    qdq = standard_route.quantize(static, feeds, precision, out / "qdq.onnx")
    return min(pool.map(microseconds, [qdq] * len(SETTINGS), *zip(*SETTINGS, strict=True)))


def ours(repo: Path, stage: str = "profile") -> float:
    ocr.run(ocr.doit(stage), repo)
    return (
        1000 * json.loads((repo / f"artifacts/{stage}/profile.json").read_text())["graphs"][0]["latency_ms"]
    )


def as_a_pool(g, op, x, axes, format):
    window = {"filter_size": [*x.shape[2:]], "stride": [*x.shape[2:]], "pad_amount": [[0, 0], [0, 0]]}
    return g.op("PoolAvg2d", [x], pools.channel_last(4), format, g.shape, count_pad_for_edges=True, **window)


def in_8_bits(g, x, format):
    return g.convert(x, x.format.symmetric().with_bits(8) if x.format.is_fixed_16 else x.format)


def beside_onnx_runtime(repo: Path, pool: ProcessPoolExecutor) -> list[str]:
    """Our QDQ model at the default settings: three estimates of ours, each over the provider's.

    The first is the profile stage's with `backend: ort`. The second is of our own lowering, without the
    rewrites. The third takes three of the provider's choices: PoolAvg2d for a global pool, and 8 bits for the
    second factor of a 16-bit product and for a LayerNorm of any width.
    """
    qdq = repo / "artifacts/calibrate/model.onnx"
    theirs = pool.submit(microseconds, qdq, 3, 8)
    with mock.patch.object(walk, "SPEEDUPS", []):
        graphs = [walk.lower(onnx.load(qdq), name="model", io_layout="source")]
        with (
            mock.patch.object(pools, "reduced", as_a_pool),
            mock.patch.object(matmul, "second_factor", in_8_bits),
            mock.patch.object(norms, "pads_its_gains", return_value=False),
        ):
            graphs.append(walk.lower(onnx.load(qdq), name="model", io_layout="source"))
    lowered = [estimate(graph, Target.of("QCS9100")).microseconds for graph in graphs]
    try:
        staged = f"{ours(repo, 'ort_profile') / theirs.result():.3f}"
    except RuntimeError as error:
        if "cannot put the whole model on the HTP" not in str(error):
            raise
        staged = "partly on the CPU"
    return [staged, *(f"{time / theirs.result():.3f}" for time in lowered)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--models", nargs="+", choices=[*ocr.MODELS, "minilm"], default=[*ocr.MODELS, "minilm"]
    )
    parser.add_argument("--resnet", type=lambda text: Path(text).resolve())
    parser.add_argument("--recipes", nargs="+", default=["fast", "accurate"])
    parser.add_argument("--precisions", nargs="+", default=["w8a8", "w8a16"])
    given, rows, agreements = parser.parse_args(), [], []
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(None, spawn, max_tasks_per_child=1) as pool,
    ):
        for name in given.models + ["resnet18"] * bool(given.resnet):
            for precision in given.precisions:
                repo, times = Path(scratch, name), []
                for recipe in given.recipes:
                    write_repo(repo, name, precision, recipe, given.resnet)
                    times.append(ours(repo))
                    agreements.append([name, precision, recipe, *beside_onnx_runtime(repo, pool)])
                theirs = peer(name, repo, precision, given.resnet, pool)
                cells = [f"{time:.0f} ({time / theirs:.2f})" for time in times]
                rows.append([name, precision, f"{theirs:.0f}", *cells])
                print(*rows[-1], flush=True)
    recipes = [f"`{recipe}`" for recipe in given.recipes]
    ocr.print_table(["Model", "Precision", "Standard route, µs", *recipes], rows)
    print("\nOn the same QDQ model, over the provider's own figure.\n")
    ways = ["`backend: ort`", "Our lowering", "With the provider's choices"]
    ocr.print_table(["Model", "Precision", "Recipe", *ways], agreements)


if __name__ == "__main__":
    main()
