"""Time and memory of a cold build to context.bin at w8a16, beside the standard route; and with more samples.

    python benchmarks/cold_build.py [--models rec det] [--repeats 1]

htpforge starts from the Paddle files and the images. The peer is given a head start: paddle2onnx's model, and
samples that are preprocessed already. Memory is the peak of all of a build's processes together (PSS).
"""

import argparse
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import ocr

REAL_IMAGES = {"lines": 35, "pages": 18}
FEW_IMAGES = 16


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def tree_megabytes(pid: int) -> float:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = [
            int(c) for file in Path(f"/proc/{pid}/task").glob("*/children") for c in file.read_text().split()
        ]
    except OSError:  # it has just ended
        return 0
    own = sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024
    return own + sum(map(tree_megabytes, children))


def measure(command: list[str], folder: Path) -> Cost:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryFile() as log:
        start, cpu_before, peak = time.perf_counter(), cpu(), 0.0
        process = subprocess.Popen(command, cwd=folder, env=ocr.environment(), stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, tree_megabytes(process.pid))
            time.sleep(0.04)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read().decode()}")
    return Cost(time.perf_counter() - start, cpu() - cpu_before, peak)


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def cold(repo: Path, model: ocr.Model, images: int, recipe: str, repeats: int) -> Cost:
    costs = []
    for _ in range(repeats):
        shutil.rmtree(repo, ignore_errors=True)
        ocr.write_repo(repo, model, images, {"precision": "w8a16", "recipe": recipe})
        costs.append(measure(ocr.doit(), repo))
    return median(costs)


def cells(cost: Cost, base: Cost) -> list[str]:
    return [
        f"{value:.{digits}f} ({value / other:.2f})"
        for value, other, digits in zip(cost, base, (1, 1, 0), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(ocr.MODELS), default=["rec", "det"])
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    against_peer, scaling = [], []
    with tempfile.TemporaryDirectory() as scratch:
        repo = Path(scratch, "repo")
        for name in given.models:
            model = ocr.MODELS[name]
            images = REAL_IMAGES[model.images]
            costs = {
                recipe: cold(repo, model, images, recipe, given.repeats) for recipe in ("fast", "accurate")
            }
            commands = [ocr.peer(model, repo, "w8a16", repo / f"peer{n}") for n in range(given.repeats)]
            peer = median([measure(command, repo) for command in commands])
            for route, cost in {"standard route": peer, **costs}.items():
                against_peer.append([name, route, str(images), *cells(cost, peer)])
            for recipe in ("fast", "accurate"):
                few, many = (
                    cold(repo, model, n, recipe, given.repeats) for n in (FEW_IMAGES, 10 * FEW_IMAGES)
                )
                scaling.append([name, recipe, f"{FEW_IMAGES} to {10 * FEW_IMAGES}", *cells(many, few)])
    header = ["Model", "Route", "Images", "Seconds", "CPU seconds", "Peak MB"]
    print("In brackets: as a share of the standard route's.\n")
    ocr.print_table(header, against_peer)
    print("\nWith ten times the samples. In brackets: as a multiple of the smaller build's.\n")
    ocr.print_table(header, scaling)


if __name__ == "__main__":
    main()
