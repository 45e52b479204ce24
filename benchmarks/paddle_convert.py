"""Time and peak memory of converting PP-OCRv4 rec to ONNX, beside paddle2onnx.

    python benchmarks/paddle_convert.py --paddle2onnx /tmp/peer/bin/paddle2onnx

The model comes from HTPFORGE_TEST_DATA. Install the peer apart from htpforge. It must be 1.3.1, since 2.1.0
gives no loadable ONNX for this model:

    python3.11 -m venv /tmp/peer
    /tmp/peer/bin/pip install paddle2onnx==1.3.1 paddlepaddle==2.6.2 "numpy<2" setuptools
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OURS = """
import pathlib, sys
from htpforge.paddle.convert import convert
pathlib.Path(sys.argv[2]).write_bytes(convert(sys.argv[1]).SerializeToString())
"""


def paddle2onnx_command(program, model, out):
    files = ["--model_filename", "inference.pdmodel", "--params_filename", "inference.pdiparams"]
    return [str(program), "--model_dir", str(model), *files, "--save_file", str(out)]


def measure(command):
    """Seconds, CPU seconds and peak megabytes of one whole process, imports included."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = status
        if status:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read().decode()}")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def difference(first, second):
    """Imports late: a child's peak memory starts from its parent's size."""
    import numpy as np

    from htpforge.model.io import load
    from htpforge.runtime import cpu_session

    feed = {"x": np.random.default_rng(0).uniform(-1, 1, (1, 3, 48, 320)).astype(np.float32)}
    return np.abs(
        cpu_session(load(first)).run(None, feed)[0] - cpu_session(load(second)).run(None, feed)[0]
    ).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--paddle2onnx", default=shutil.which("paddle2onnx"), help="the peer's command")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    if not arguments.paddle2onnx or "HTPFORGE_TEST_DATA" not in os.environ:
        parser.error("give --paddle2onnx and set HTPFORGE_TEST_DATA")
    model = Path(os.environ["HTPFORGE_TEST_DATA"], "models", "ppocr_v4_rec")

    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours.onnx"), Path(scratch, "theirs.onnx")
        commands = {
            "htpforge": [sys.executable, "-c", OURS, model, ours],
            "paddle2onnx": paddle2onnx_command(arguments.paddle2onnx, model, theirs),
        }
        runs = [[measure(command) for command in commands.values()] for _ in range(arguments.repeats + 1)]
        apart = difference(ours, theirs)

    medians = [
        list(map(statistics.median, zip(*costs, strict=True))) for costs in zip(*runs[1:], strict=True)
    ]
    print("| Converter | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
    for name, (seconds, cpu, megabytes) in zip(commands, medians, strict=True):
        print(f"| {name} | {seconds:.2f} | {cpu:.2f} | {megabytes:.0f} |")
    print("| Ratio (target: at most 0.5) |", *(f"{a / b:.2f} |" for a, b in zip(*medians, strict=True)))
    print(f"\nMedians of {arguments.repeats} runs. The two models' outputs differ by at most {apart:.1e}.")


if __name__ == "__main__":
    main()
