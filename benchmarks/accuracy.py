"""Accuracy on the HTP emulator, QNN ops and binary size, beside the standard route.

    python benchmarks/accuracy.py [--models rec det cls ori] [--precisions w8a8 w8a16 auto]

Both routes calibrate on the same three quarters of the images (the real ones, and rendered text), and are
scored on the rest against their own float model. `auto` has a target of 30 dB and may widen weights.
"""

import argparse
import itertools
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

from htpforge.model.io import load
from htpforge.runners.emulator import Emulator
from htpforge.runtime import cpu_session
from htpforge.samples.store import Split, read_samples

AUTO = {"target_sqnr_db": 30, "max_weight_bits": 16}
Score = dict[str, Any]


def text_of(probabilities: np.ndarray) -> list[int]:
    """Greedy CTC decoding, to character numbers."""
    return [int(best) for best, _ in itertools.groupby(probabilities[0].argmax(-1)) if best]


def score(name: str, float_model: Path, holdout: Split, results: Iterable[np.ndarray]) -> Score:
    session, signal, noise, same = cpu_session(load(float_model)), 0.0, 0.0, 0
    for feed, result in zip(holdout, results, strict=True):
        expected = session.run(None, feed)[0].astype(np.float64)
        signal += np.square(expected).sum()
        noise += np.square(expected - result).sum()
        same += name == "rec" and text_of(expected) == text_of(result)
    return {"db": 10 * np.log10(signal / max(noise, 1e-30)), "text": same / len(holdout)}


def holdout_of(repo: Path) -> Split:
    return read_samples(repo / "artifacts" / "samples" / "samples").holdout


def ours(name: str, precision: str, repo: Path) -> Score:
    ocr.run(ocr.doit(), repo)
    artifacts, holdout = repo / "artifacts", holdout_of(repo)
    binary = artifacts / "compile" / "context.bin"
    info = json.loads(binary.with_suffix(".json").read_text())
    with Emulator(binary, info) as emulator:
        results = (next(iter(out.values())) for out in emulator.run(info["graphs"][0]["name"], holdout))
        found = score(name, artifacts / "simplify" / "model.onnx", holdout, results)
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
        results = standard_route.emulate(wrapper, (feed["x"] for feed in holdout))
        found = score(name, out / "static.onnx", holdout, results)
        found |= {"ops": standard_route.op_count(wrapper), "bytes": standard_route.binary_size(wrapper)}
        saved.write_text(json.dumps(found))
    return json.loads(saved.read_text())


def job(route: str, name: str, precision: str, recipe: str, held_out: int, seed: int, work: Path) -> Score:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the QNN libraries print as they go
    repo = work / f"{route}-{name}-{precision}-{held_out}-{seed}"
    options = {"precision": precision, "recipe": recipe} | (AUTO if precision == "auto" else {})
    ocr.write_repo(repo, ocr.MODELS[name], 4 * held_out, options, seed)
    found = (ours if route == "ours" else theirs)(name, precision, repo)
    os.write(2, f"{route} {name} {precision}: {found['db']:.1f} dB\n".encode())
    return found


def row(name: str, precision: str, scores: dict[tuple[str, str, str], Score]) -> list[str]:
    own, peer = scores["ours", name, precision], scores.get(("peer", name, precision))
    cells = [name, precision, f"{own['db']:.1f}"]
    size = f"{own['bytes'] / 1e6:.2f}"
    text = f"{own['text']:.0%}" + (f" / {peer['text']:.0%}" if peer else "") if name == "rec" else ""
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
    parser.add_argument("--precisions", nargs="+", default=["w8a8", "w8a16", "auto"])
    parser.add_argument("--recipe", default="accurate")
    parser.add_argument("--held-out", type=int, default=32)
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
        futures = {
            run: pool.submit(job, *run, given.recipe, given.held_out, given.seed, work) for run in runs
        }
        scores = {run: future.result() for run, future in futures.items()}
    print(
        f"SM8650 on the emulator; {3 * given.held_out} calibration and {given.held_out} held-out samples.\n"
    )
    header = ["Model", "Precision", "dB", "Peer dB", "Gain", "QNN ops / peer's", "MB / peer's"]
    ocr.print_table([*header, "Same text / peer's"], [row(*case, scores) for case in cases])


if __name__ == "__main__":
    main()
