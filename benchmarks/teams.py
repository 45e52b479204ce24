"""The shared cache, a release matrix and the farm, on PP-OCRv4 recognition.

    python benchmarks/teams.py [cache] [matrix] [farm] [--socs N] [--widths N] [--peer-cells N]

cache   a fresh checkout over a warm cache, beside the cold build (1 minute)
matrix  10 SoCs x 4 widths through compile, beside the standard route run once for each cell (3 minutes)
farm    that matrix on two workers that have one core each, beside one such worker (2 minutes)

The standard route shares nothing between cells, so by default it is timed on 12 of the 40, which cover every
SoC and every width, and scaled up. `--peer-cells 40` times them all. Needs HTPFORGE_TEST_DATA, the `farm`
extra and onnxslim.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from htpforge.qnn.socs import find_soc
from htpforge.samples.store import read_samples

BIN = Path(sys.executable).parent
SOCS = ["SM8650", "SM8550", "SM8750", "SM8850", "SM8845", "SM8635", "SC8380XP", "SA8255", "QCS9100", "SM7750"]
WIDTHS = [320, 160, 480, 640]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def stages(data, recipe, last):
    width = "${matrix.width}"
    chain = {
        "convert": {"uses": "paddle_to_onnx", "inputs": {"model": str(data / "models/ppocr_v4_rec")}},
        "simplify": {"uses": "simplify", "needs": ["convert"], "with": {"shapes": {"x": [1, 3, 48, width]}}},
        "samples": {
            "uses": "samples",
            "needs": ["simplify"],
            "inputs": {"data": str(data / "images/lines")},
            "with": {"preprocess": {"resize": "pad", "color": "BGR", "mean": 0.5, "std": 0.5}},
        },
        "calibrate": {"uses": "calibrate", "needs": ["simplify", "samples"], "with": {"recipe": recipe}},
        "codegen": {"uses": "qnn_codegen", "needs": ["calibrate"]},
        "compile": {"uses": "htp_compile", "needs": ["codegen"], "with": {"soc": "${matrix.soc}"}},
        "verify": {"uses": "verify", "needs": ["compile"]},
        "release": {"uses": "release", "needs": ["verify"]},
    }
    return dict(list(chain.items())[: list(chain).index(last) + 1])


class Bench:
    def __init__(self, scratch, data, clock):
        self.scratch = scratch
        self.data = data
        self.clock = clock
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("HTPFORGE_")}

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def timed(self, command, folder, **env):
        started = self.clock()
        done = subprocess.run(command, cwd=folder, env=self.env | env, capture_output=True, text=True)
        if done.returncode or "warning: " in done.stderr:
            sys.exit(f"{command} went wrong:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")
        return self.clock() - started

    def build(self, socs, widths, recipe, last, **env):
        """A fresh checkout's folder, its build's seconds, and the stage of each task that ran."""
        repo = self.folder()
        matrix = {"width": widths, "soc": socs}
        pipeline = {"version": 1, "name": "rec", "matrix": matrix, "stages": stages(self.data, recipe, last)}
        (repo / "pipeline.yaml").write_text(json.dumps(pipeline, indent=1))
        (repo / "pyproject.toml").write_text('[tool.doit]\nloader = "htpforge"\n')
        seconds = self.timed([BIN / "doit"], repo, **env)
        tasks = json.loads((repo / "artifacts/last-run.json").read_text())["tasks"]
        ran = [name.partition(":")[0] for name, task in tasks.items() if task["status"] == "ran"]
        return repo, seconds, ran

    def standard_route(self, repo, soc, width):
        """The seconds of one cell, on the calibration samples of our own build."""
        folder, chip = self.folder(), find_soc(soc)
        (folder / "samples").mkdir()
        for index, feed in enumerate(read_samples(repo / f"artifacts/samples/{width}/samples").calibration):
            np.save(folder / f"samples/{index:03}.npy", feed["x"])
        script = Path(__file__).resolve().with_name("standard_route.py")
        model = self.data / "reference/paddle2onnx/ppocr_v4_rec.onnx"
        target = f"{chip.id}:{str(chip.arch).lstrip('v')}"
        arguments = [model, f"1,3,48,{width}", "samples", "w8a16", "out", "--soc", target]
        return self.timed([sys.executable, script, *arguments], folder)

    @contextlib.contextmanager
    def farm(self, cores):
        """The address of a scheduler that has one worker on each of these cores."""
        folder = self.folder()

        def start(name, *words, ready, core=None):
            with open(folder / name, "wb") as log:
                pin = [] if core is None else ["taskset", "-c", str(core)]
                command = [*pin, BIN / "dask", *words, *LOOPBACK]
                process = subprocess.Popen(command, cwd=folder, env=self.env, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            while ready not in (log := (folder / name).read_text()):
                if process.poll() is not None:
                    sys.exit(f"dask {words[0]} failed:\n{log}")
                time.sleep(0.1)
            return log

        with contextlib.ExitStack() as stack:
            log = start("scheduler", "scheduler", "--port", "0", ready="dashboard at")
            address = log.partition("Scheduler at:")[2].split()[0]
            for core in cores:
                options = ["--nthreads", "1", "--no-nanny", "--local-directory", folder / f"worker{core}"]
                start(f"worker{core}.log", "worker", address, *options, ready="Registered to", core=core)
            yield address


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def measure_cache(bench, args):
    cell = (SOCS[:1], WIDTHS[:1], "accurate", "release")
    shared = {"HTPFORGE_REMOTE_CACHE": str(bench.folder())}
    repo, cold, _ = bench.build(*cell)
    bench.timed([BIN / "doit"], repo, **shared)
    runs = [bench.build(*cell, **shared) for _ in range(3)]
    warm = statistics.median(seconds for _, seconds, _ in runs)
    row("Fresh checkout, warm cache: stages run", sum(len(ran) for *_, ran in runs), "", "", "0")
    row("The same, beside the cold build", f"{warm:.2f} s", f"{cold:.1f} s", f"{warm / cold:.3f}", "≤ 0.15")


def measure_matrix(bench, args):
    socs, widths = SOCS[: args.socs], WIDTHS[: args.widths]
    repo, ours, ran = bench.build(socs, widths, "fast", "compile")
    name = f"{len(socs)} SoCs x {len(widths)} widths"
    counts = f"{ran.count('convert')}, {ran.count('calibrate')}"
    row(f"{name}: conversions, calibrations", counts, "", "", f"1, {len(widths)}")
    each = max(min(args.peer_cells // len(widths), len(socs)), 1)
    peer = 0.0
    for index, width in enumerate(widths):
        chosen = [socs[(index * each + step) % len(socs)] for step in range(each)]
        peer += len(socs) * statistics.mean(bench.standard_route(repo, soc, width) for soc in chosen)
    scaled = f" (scaled from {each * len(widths)} cells)" * (each < len(socs))
    label = "The same, beside the standard route for each cell"
    row(label, f"{ours:.0f} s", f"{peer:.0f} s{scaled}", f"{ours / peer:.2f}", "≤ 0.35")


def measure_farm(bench, args):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("The farm's benchmark needs two cores.")
    socs, widths = SOCS[: args.socs], WIDTHS[: args.widths]
    seconds, locks = [], []
    for count in (1, 2):
        with bench.farm(cores[:count]) as address:
            env = {"HTPFORGE_SCHEDULER": address, "HTPFORGE_REMOTE_CACHE": str(bench.folder())}
            repo, taken, _ = bench.build(socs, widths, "fast", "compile", **env)
        seconds.append(taken)
        locks.append((repo / "pipeline.lock").read_text())
    if locks[0] != locks[1]:
        sys.exit("One worker and two workers built different bytes.")
    one, two = seconds
    label = f"{len(socs)} SoCs x {len(widths)} widths: two single-core workers, beside one"
    row(label, f"{two:.0f} s", f"{one:.0f} s", f"{one / two:.2f} times as fast", "≥ 1.6")


PARTS = {"cache": measure_cache, "matrix": measure_matrix, "farm": measure_farm}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--socs", type=int, default=len(SOCS), choices=range(1, len(SOCS) + 1), metavar="N")
    parser.add_argument("--widths", type=int, default=len(WIDTHS), choices=range(1, 5), metavar="N")
    parser.add_argument("--peer-cells", type=int, default=12, metavar="N")
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, for a busy machine; no farm")
    args = parser.parse_args()
    clock = (lambda: sum(os.times()[2:4])) if args.cpu else time.perf_counter
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if not os.environ.get("HTPFORGE_TEST_DATA"):
        sys.exit("Set HTPFORGE_TEST_DATA to the folder of real models (see docs/development.md).")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), Path(os.environ["HTPFORGE_TEST_DATA"]).resolve(), clock)
        row("Case", "Measured", "Beside", "Ratio", "Target")
        print("|---" * 5 + "|")
        for part in args.parts or PARTS:
            if not (args.cpu and part == "farm"):
                PARTS[part](bench, args)


if __name__ == "__main__":
    main()
