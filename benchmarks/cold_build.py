"""Time and memory of a cold build to context.bin at w8a16, beside the standard route; and with more samples.

    python benchmarks/cold_build.py [--models rec det] [--repeats 3] [--fast-only] [--paddle2onnx PATH]

htpforge starts from the Paddle files and the images. The peer is given a head start: paddle2onnx's model, and
samples that are preprocessed already. The routes take turns, and each time is a median. Memory is the peak
of all of a build's processes together (PSS). Watching it slows a build, so it has a round of its own.
"""

import argparse
import compileall
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import ocr
from paddle_convert import paddle2onnx_command

import htpforge.stages

REAL_IMAGES = {"lines": 35, "pages": 18}
FEW_IMAGES = 16
RECIPES = ("fast", "accurate")
PEER = "standard route"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def tree_megabytes(pid: int, kind: str = "Pss") -> float:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = [
            int(c) for file in Path(f"/proc/{pid}/task").glob("*/children") for c in file.read_text().split()
        ]
    except OSError:  # it has just ended
        return 0
    own = sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:")) / 1024
    return own + sum(tree_megabytes(child, kind) for child in children)


def measure(command: list[str], folder: Path, watch_memory: bool) -> Cost:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryFile() as log:
        start, cpu_before, peak = time.perf_counter(), cpu(), 0.0
        process = subprocess.Popen(command, cwd=folder, env=ocr.environment(), stdout=log, stderr=log)
        while watch_memory and process.poll() is None:
            peak = max(peak, tree_megabytes(process.pid))
            time.sleep(0.04)
        if process.wait():
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read().decode()}")
    return Cost(time.perf_counter() - start, cpu() - cpu_before, peak)


def in_turns(routes: dict[str, Callable[[bool], Cost]], repeats: int) -> dict[str, Cost]:
    """Each route's median. They alternate, so that a slow spell of the machine falls on all alike."""
    watched = {name: route(True) for name, route in routes.items()}
    rounds = [{name: route(False) for name, route in routes.items()} for _ in range(repeats)]
    return {
        name: Cost(
            statistics.median(costs[name].seconds for costs in rounds),
            statistics.median(costs[name].cpu_seconds for costs in rounds),
            watched[name].megabytes,
        )
        for name in routes
    }


def cold(repo: Path, model: ocr.Model, images: int, recipe: str, watch_memory: bool) -> Cost:
    shutil.rmtree(repo, ignore_errors=True)
    ocr.write_repo(repo, model, images, {"precision": "w8a16", "recipe": recipe})
    return measure(ocr.doit(), repo, watch_memory)


def unobserved(*build) -> Cost:
    with mock.patch.dict("os.environ", HTPFORGE_OBSERVE="off"):
        return cold(*build)


def peer(repo: Path, model: ocr.Model, paddle2onnx: Path | None, watch_memory: bool) -> Cost:
    """On the samples of the repo's last build. With `paddle2onnx`, it first converts the model itself."""
    with tempfile.TemporaryDirectory(dir=repo) as scratch:
        command = ocr.peer(model, repo, "w8a16", Path(scratch, "out"))
        if paddle2onnx is None:
            return measure(command, repo, watch_memory)
        converted = f"{scratch}/model.onnx"
        source = ocr.test_data() / "models" / model.folder
        first = measure(paddle2onnx_command(paddle2onnx, source, converted), repo, watch_memory)
        command = [converted if word == str(model.peer_onnx) else word for word in command]
        then = measure(command, repo, watch_memory)
    return Cost(
        first.seconds + then.seconds,
        first.cpu_seconds + then.cpu_seconds,
        max(first.megabytes, then.megabytes),
    )


def cells(cost: Cost, base: Cost) -> list[str]:
    return [
        f"{value:.{digits}f} ({value / other:.2f})"
        for value, other, digits in zip(cost, base, (1, 1, 0), strict=True)
    ]


def against_peer(repo: Path, name: str, given: argparse.Namespace) -> list[list[str]]:
    model = ocr.MODELS[name]
    images = REAL_IMAGES[model.images]
    routes: dict[str, Callable[[bool], Cost]] = {
        recipe: partial(cold, repo, model, images, recipe)
        for recipe in RECIPES[: 1 if given.fast_only else 2]
    }
    routes["fast, without observing reads"] = partial(unobserved, repo, model, images, "fast")
    routes[PEER] = partial(peer, repo, model, None)
    if given.paddle2onnx:
        routes[f"paddle2onnx, then the {PEER}"] = partial(peer, repo, model, given.paddle2onnx.absolute())
    costs = in_turns(routes, given.repeats)
    bar = costs.pop(PEER)
    return [[name, route, str(images), *cells(cost, bar)] for route, cost in {PEER: bar, **costs}.items()]


def scaling(repo: Path, name: str, recipe: str, repeats: int) -> list[str]:
    sizes = {"few": FEW_IMAGES, "many": 10 * FEW_IMAGES}
    costs = in_turns(
        {key: partial(cold, repo, ocr.MODELS[name], n, recipe) for key, n in sizes.items()}, repeats
    )
    return [name, recipe, f"{sizes['few']} to {sizes['many']}", *cells(costs["many"], costs["few"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(ocr.MODELS), default=["rec", "det"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fast-only", action="store_true", help="only `fast` beside the standard route")
    parser.add_argument("--paddle2onnx", type=Path, help="its program; adds a peer that also converts")
    given = parser.parse_args()
    header = ["Model", "Route", "Images", "Seconds", "CPU seconds", "Peak MB"]
    for package in (htpforge, htpforge.stages):  # pip does this, except for an editable install.
        compileall.compile_dir(package.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        repo = Path(scratch, "repo")
        print("In brackets: as a share of the standard route's.\n")
        ocr.print_table(header, [row for name in given.models for row in against_peer(repo, name, given)])
        if not given.fast_only:
            print("\nWith ten times the samples. In brackets: as a multiple of the smaller build's.\n")
            rows = [scaling(repo, name, recipe, given.repeats) for name in given.models for recipe in RECIPES]
            ocr.print_table(header, rows)


if __name__ == "__main__":
    main()
