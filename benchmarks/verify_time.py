"""The time of `doit verify`, beside the emulator's own for the same samples on one core.

python benchmarks/verify_time.py [--models rec det] [--held-out 200]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import ocr


def row(name: str, repo: Path, held_out: int) -> list[str]:
    ocr.write_repo(repo, ocr.MODELS[name], 48, {"precision": "w8a8", "recipe": "fast"}, held_out=held_out)
    stages = json.loads((repo / "pipeline.yaml").read_text())["stages"]
    gate = {key: str(value) for key, value in ocr.task_of(name).items()} | {"max_drop": 1}
    ocr.write_pipeline(repo, stages | {"verify": {"uses": "verify", "with": gate}})
    ocr.run(ocr.doit("compile"), repo)
    start = time.perf_counter()
    ocr.run(ocr.doit("verify"), repo)
    ours, cores = time.perf_counter() - start, os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    start = time.perf_counter()
    count = sum(1 for _ in ocr.emulated(repo))
    alone = time.perf_counter() - start
    os.sched_setaffinity(0, cores)
    return [
        name,
        str(count),
        f"{ours:.1f}",
        f"{alone:.1f}",
        str(len(cores)),
        f"{ours * len(cores) / alone:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["rec", "det"], default=["rec", "det"])
    parser.add_argument("--held-out", type=int, default=200)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row(name, Path(scratch, name), given.held_out) for name in given.models]
    ocr.print_table(["Model", "Samples", "verify, s", "Emulator, s", "Cores", "Ratio (aim: 1.15)"], rows)


if __name__ == "__main__":
    main()
