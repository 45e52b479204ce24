"""Well-known models, each built by `htpforge init` and `doit` with no file edited, beside the standard route.

    python benchmarks/zoo.py FOLDER --python PYTHON [--models resnet18 piper ...] [--no-peer]

PYTHON has the makers' tools: see zoo_export.py. Exports and builds stay in FOLDER, so a second run is quick.
Both routes are at w8a16, on the same held-out samples. The standard route may leave nodes on the CPU too.
Latency is the estimate for QCS9100, summed over the graphs on HTP.
"""

import argparse
import csv
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import ocr
import onnx
import standard_route
from zoo_export import MODELS

from htpforge.evaluation.speech import mel, warped_error
from htpforge.runners.choice import open_runner
from htpforge.runtime import cpu_session
from htpforge.samples.store import read_samples
from htpforge.verify.metrics import Score, score
from htpforge.verify.pairing import paired, picked_outputs

BIN = Path(sys.executable).parent
QCS9100 = 77, 73
Feed = dict[str, np.ndarray]


def figure(name: str, repo: Path, results: list[Feed]) -> str:
    """The lowest SQNR of any output, as verify has it.

    For Piper, that of the mel spectrum, warped and plain.
    """
    warped, rows = 0.0, np.zeros(2, int)
    source = onnx.load(repo / "artifacts/simplify/source.onnx")
    session, names = cpu_session(source), [output.name for output in source.graph.output]
    picked, totals = (
        picked_outputs(onnx.load(repo / "artifacts/simplify/model.onnx")),
        dict.fromkeys(names, Score()),
    )
    for feed, actual in zip(read_samples(repo / "artifacts/samples/samples").holdout, results, strict=True):
        sides = [dict(zip(names, session.run(names, feed), strict=True)), actual]
        sides = (
            [{key: mel(x, 22050) for key, x in side.items()} for side in sides] if name == "piper" else sides
        )
        warped += warped_error(*(side[names[0]] for side in sides)) if name == "piper" else 0
        wanted, got, counts = paired(sides[0], sides[1], picked)
        rows += next(iter(counts.values()), (0, 0))
        totals = {key: total + score(wanted[key], got[key]) for key, total in totals.items()}
    plain = f"{min(total.sqnr_db for total in totals.values()):.1f}"
    if rows[1]:
        return f"{plain if rows[0] else 'none'} ({rows[0]} of {rows[1]} rows)"
    return f"{10 * math.log10(totals[names[0]].signal / warped):.1f} ({plain} unwarped)" if warped else plain


def ours(name: str, repo: Path, builds: bool = True) -> list[str]:
    if not (repo / "pipeline.yaml").exists():
        ocr.run([BIN / "htpforge", "init", "model.onnx", "--samples", "samples", "--soc", "QCS9100"], repo)
    if builds:
        subprocess.run([BIN / "doit", "--continue"], cwd=repo, stdout=sys.stderr)
    passed = (built := repo / "artifacts").joinpath("release/manifest.json").exists()
    if not (found := next(built.glob("verify/*accuracy.json"), None)):
        return ["no binary", "", "", ""]
    graph, info = (
        json.loads(found.read_bytes())["graphs"][0],
        json.loads((built / "compile/context.json").read_bytes()),
    )
    decibels = f"{min(output['sqnr_db'] for output in graph['outputs']):.1f}"
    decibels += "".join(
        " ({} of {} rows)".format(*o["paired_rows"]) for o in graph["outputs"] if "paired_rows" in o
    )
    if name == "piper":
        with open_runner(built / "compile/context.bin", info) as runner:
            results = runner.run(graph["name"], read_samples(built / "samples/samples").holdout)
            decibels = figure(name, repo, list(results))
    latency = sum(
        each["latency_ms"] for each in json.loads((built / "profile/profile.json").read_bytes())["graphs"]
    )
    share = math.floor(1000 * graph.get("placement", {}).get("htp_share", 1)) / 10
    return ["passes" if passed else "fails its gate", f"{share:g}%", decibels, f"{latency:.3g}"]


def peer(name: str, repo: Path) -> list[str]:
    import onnxslim

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the QNN libraries print as they go
    samples = read_samples(repo / "artifacts/samples/samples")
    with tempfile.TemporaryDirectory() as scratch:
        static, table = Path(scratch, "static.onnx"), Path(scratch, "profile.csv")
        shapes = [f"{key}:{','.join(map(str, x.shape))}" for key, x in samples.holdout[0].items()]
        onnx.save(onnxslim.slim(onnx.load(repo / "model.onnx"), input_shapes=shapes), static)
        qdq = standard_route.quantize(static, samples.calibration, "w8a16", Path(scratch, "qdq.onnx"))
        entries = {"ep.context_enable": "1", "ep.context_file_path": f"{scratch}/ctx.onnx"}
        settings = {"vtcm_mb": "8", "htp_graph_finalization_optimization_mode": "3"}
        standard_route.session(
            qdq, QCS9100, entries, **settings, profiling_level="basic", profiling_file_path=str(table)
        )
        rows = csv.DictReader(table.read_text().splitlines())
        times = [int(row["Time"]) for row in rows if row["Event Identifier"].endswith("exec time us)")]
        results = list(standard_route.emulate(Path(scratch, "ctx.onnx"), samples.holdout, QCS9100))
    return [
        figure(name, repo, results),
        f"{sum(times) / 1000:.3g}" + f" in {len(times)} graphs" * (len(times) > 1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--no-build", action="store_true", help="take our figures from the last build")
    given, rows = parser.parse_args(), []
    for name in given.models:
        if not ((repo := given.folder / name) / "samples/00.npz").exists():
            subprocess.run([given.python, Path(__file__).with_name("zoo_export.py"), name, repo], check=True)
        cells = ours(name, repo, not given.no_build)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                cells += ["not run", ""] if given.no_peer else pool.submit(peer, name, repo).result()
            except Exception as error:
                cells += [f"fails: {' '.join(str(error).split())[:120]}", ""]
        rows.append([name, *cells])
        print(*rows[-1], sep=" | ", flush=True)
    ocr.print_table(["Model", "`doit`", "On HTP", "dB", "ms", "Standard route, dB", "ms"], rows)


if __name__ == "__main__":
    main()
