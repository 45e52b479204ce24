"""Accuracy on the HTP emulator, QNN ops and binary size, beside the standard route.

    python benchmarks/accuracy.py [--models rec det cls ori] [--precisions w8a8 w8a16 auto] [--seed 0]

Both routes calibrate on the same 96 images, and are scored against their own float model on others: a quarter
of the real ones, and 200 rendered ones (64 for cls and ori), whose labels give CER and hmean.
`auto` has a target of 30 dB and may widen weights.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import ocr
import standard_route

from htpforge.evaluation.evaluate import Evaluation
from htpforge.model.arrays import Feed
from htpforge.model.io import load
from htpforge.runtime import cpu_session
from htpforge.samples.store import Split, read_samples

AUTO = {"target_sqnr_db": 30, "max_weight_bits": 16}
CALIBRATION = 96
Score = dict[str, Any]


def score(name: str, float_model: Path, repo: Path, results: Iterable[Feed]) -> Score:
    model, samples = load(float_model), read_samples(repo / "artifacts" / "samples" / "samples")
    labels, task = repo / "artifacts" / "samples" / "labels.json", ocr.task_of(name)
    evaluation = Evaluation.of(task, model, labels, samples, "holdout") if task else None
    session, signal, noise, cases = cpu_session(model), 0.0, 0.0, []
    for index, (feed, result) in enumerate(zip(samples.holdout, results, strict=True)):
        expected, (actual,) = session.run(None, feed)[0].astype(np.float64), result.values()
        signal += np.square(expected).sum()
        noise += np.square(expected - actual).sum()
        if evaluation:
            cases += evaluation.cases(
                index, samples.holdout.sources[index], feed, {"y": expected}, {"y": actual}
            )
    metric = next(iter(evaluation.metrics(cases).values())) if evaluation else None
    return {"db": 10 * np.log10(signal / max(noise, 1e-30)), "metric": metric}


def holdout_of(repo: Path) -> Split:
    return read_samples(repo / "artifacts" / "samples" / "samples").holdout


def ours(name: str, precision: str, repo: Path) -> Score:
    ocr.run(ocr.doit(), repo)
    artifacts = repo / "artifacts"
    binary = artifacts / "compile" / "context.bin"
    found = score(name, artifacts / "simplify" / "model.onnx", repo, ocr.emulated(repo))
    nodes = json.loads((artifacts / "codegen" / "model_net.json").read_text())["graph"]["nodes"]
    return found | {"ops": len(nodes), "bytes": binary.stat().st_size}


def theirs(name: str, precision: str, repo: Path) -> Score:
    saved = repo / "score.json"
    if not saved.exists():
        ocr.run(ocr.doit("samples"), repo)
        model, holdout, out = ocr.MODELS[name], holdout_of(repo), repo / "peer"
        shutil.rmtree(out, ignore_errors=True)
        samples = holdout.files[0].parents[1] / "calibration"
        (wrapper,) = standard_route.build(model.peer_onnx, model.shape, samples, precision, out, dump=True)
        found = score(name, out / "static.onnx", repo, standard_route.emulate(wrapper, holdout))
        found |= {"ops": standard_route.op_count(wrapper), "bytes": standard_route.binary_size(wrapper)}
        saved.write_text(json.dumps(found))
    return json.loads(saved.read_text())


def job(route: str, name: str, precision: str, recipe: str, seed: int, work: Path) -> Score:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the QNN libraries print as they go
    repo = work / f"{route}-{name}-{precision}-{seed}"
    options = {"precision": precision, "recipe": recipe} | (AUTO if precision == "auto" else {})
    ocr.write_repo(repo, ocr.MODELS[name], CALIBRATION, options, seed, 200 if ocr.task_of(name) else 64)
    found = (ours if route == "ours" else theirs)(name, precision, repo)
    os.write(2, f"{route} {name} {precision}: {found['db']:.1f} dB {found['metric'] or ''}\n".encode())
    return found


def row(name: str, precision: str, scores: dict[tuple[str, str, str], Score]) -> list[str]:
    own, peer = scores["ours", name, precision], scores.get(("peer", name, precision))
    cells = [name, precision, f"{own['db']:.1f}"]
    size = f"{own['bytes'] / 1e6:.2f}"
    metrics = [each["metric"] for each in (own, peer) if each and each["metric"]]
    values = [metric["float"] for metric in metrics[:1]] + [metric["binary"] for metric in metrics]
    text = " / ".join(f"{100 * value:.2f}" for value in values)
    if peer:
        cells += [f"{peer['db']:.1f}", f"{own['db'] - peer['db']:+.1f}"]
        cells += [f"{own['ops']} / {peer['ops']} = {own['ops'] / peer['ops']:.2f}"]
        return [*cells, f"{size} / {peer['bytes'] / 1e6:.2f}", text]
    if base := scores.get(("ours", name, "w8a16")):
        size += f" ({own['bytes'] / base['bytes']:.2f} of w8a16)"
    return [*cells, "", "", str(own["ops"]), size, text]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(ocr.MODELS), default=list(ocr.MODELS))
    parser.add_argument("--precisions", nargs="+", default=["w8a8", "w8a16"])
    parser.add_argument("--recipe", default="accurate")
    parser.add_argument("--seed", type=int, default=0, help="of the rendered images")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--work", type=Path, help="keep the builds and the peer's scores here, for a next run"
    )
    given = parser.parse_args()
    cases = [
        (name, precision)
        for name in given.models
        for precision in given.precisions
        if precision != "auto" or name in ("rec", "det")
    ]
    runs = [("ours", *case) for case in cases] + [("peer", *c) for c in cases if c[1] in ("w8a8", "w8a16")]
    runs.sort(key=lambda run: (run[1] not in ("rec", "det"), run[2] == "w8a8"))  # the slow ones first
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(given.jobs, spawn) as pool:
        work = (given.work or Path(scratch)).resolve()
        futures = {run: pool.submit(job, *run, given.recipe, given.seed, work) for run in runs}
        scores = {run: future.result() for run, future in futures.items()}
    header = ["Model", "Precision", "dB", "Peer dB", "Gain", "QNN ops / peer's", "MB / peer's"]
    ocr.print_table(
        [*header, "CER or hmean, %: float / ours / peer's"], [row(*case, scores) for case in cases]
    )


if __name__ == "__main__":
    main()
