"""Which steps give other bytes on another kind of x86-64 CPU, and by how much.

Each step runs on this host, and then under qemu-user as older CPUs, always on the files that the host made
in the step before. Needs Debian's qemu-user.

    python benchmarks/cpu_types.py [--cpu Nehalem ...] [--model FOLDER --samples FOLDER --shape 1 3 48 48]
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from htpforge.engine.execute.client import STAGE_ENVIRONMENT

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "rotation"
HOST, OWN_KERNELS = "host", "this host, with its own BLAS kernels"
WITHOUT_AVX2 = ("Nehalem", "Westmere", "SandyBridge", "IvyBridge")
STEPS = {
    "paddle_to_onnx": "converted.onnx",
    "simplify": "static.onnx",
    "samples": "samples",
    "calibrate, `fast`": "fast.onnx",
    "calibrate, `accurate`, w8a16": "accurate.onnx",
    "calibrate, `accurate`, w8a8": "narrow.onnx",
    "qnn_codegen and htp_compile": "context.bin",
    "verify: the binary's output": "emulated.npy",
    "verify: the float model's output": "float.npy",
}


def run_steps(args: argparse.Namespace, host: Path, out: Path) -> None:
    from htpforge.graph.simplify import simplify
    from htpforge.model.io import load
    from htpforge.paddle.convert import convert
    from htpforge.qnn.compile.compiler import compile_graphs
    from htpforge.qnn.lowering import lower
    from htpforge.quant.calibrate import calibrate
    from htpforge.runners.emulator import emulate
    from htpforge.runtime import cpu_session
    from htpforge.samples.collect import collect
    from htpforge.samples.reader import Reader
    from htpforge.samples.store import read_samples

    def save(model: onnx.ModelProto, name: str) -> None:
        (out / name).write_bytes(model.SerializeToString(deterministic=True))

    save(converted := convert(args.model), "converted.onnx")
    save(simplify(host / "converted.onnx", shapes={converted.graph.input[0].name: args.shape}), "static.onnx")
    collect(out / "samples", Reader.for_model(host / "static.onnx"), args.samples, limit=args.limit)
    samples = read_samples(host / "samples")
    for name, options in {
        "fast": {"recipe": "fast"},
        "accurate": {},
        "narrow": {"precision": "w8a8"},
    }.items():
        save(calibrate(onnx.load(host / "static.onnx"), samples.calibration, **options), f"{name}.onnx")
    graph, feed = lower(onnx.load(host / "accurate.onnx"), name="model"), samples.holdout[0]
    (out / "context.bin").write_bytes(compile_graphs([graph], soc="SM8650"))
    np.save(out / "emulated.npy", next(iter(emulate(graph, [feed])[0].values())))
    np.save(out / "float.npy", cpu_session(load(host / "static.onnx")).run(None, feed)[0])


def run_as(cpu: str, host: Path) -> Path:
    """Child processes, in which the QNN libraries run, would be native but for a `python` that is qemu."""
    out, python = host.with_name(cpu), host.with_name(f"python-{cpu}")
    out.mkdir()
    environment = os.environ | STAGE_ENVIRONMENT
    emulator = [] if cpu in (HOST, OWN_KERNELS) else ["qemu-x86_64", "-cpu", cpu]
    if cpu == OWN_KERNELS or cpu in WITHOUT_AVX2:
        environment.pop("OPENBLAS_CORETYPE", None)
    if emulator:  # qemu 7.2 gets NumPy's AVX2 argsort wrong.
        environment["NPY_DISABLE_CPU_FEATURES"] = "X86_V3"
    python.write_text(f'#!/bin/sh\nexec {shlex.join([*emulator, sys.executable])} "$@"\n')
    python.chmod(0o755)
    command = [python, __file__, *sys.argv[1:], "--as-guest", python, host, out]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{cpu} stopped with {done.returncode}: {done.stderr[-600:]}", file=sys.stderr)
    return out


def content(path: Path) -> list[bytes]:
    return [file.read_bytes() for file in (sorted(path.rglob("*.*")) if path.is_dir() else [path])]


def numbers(path: Path) -> dict[str, np.ndarray]:
    if path.suffix == ".npy":
        return {"output": np.load(path)}
    return {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


def compare(ours: Path, theirs: Path) -> str:
    if not theirs.exists():
        return "did not run"
    if content(ours) == content(theirs):
        return "same"
    if ours.suffix not in (".onnx", ".npy"):
        return "differs"
    a, b = numbers(ours), numbers(theirs)
    shared = [name for name in a if name in b and a[name].shape == b[name].shape]

    def joined(test: Callable[[np.dtype], bool]) -> tuple[np.ndarray, ...]:
        names = [name for name in shared if test(a[name].dtype)]
        return tuple(np.concatenate([[], *(side[name].ravel() for name in names)]) for side in (a, b))

    (x, y), (p, q) = joined(lambda dtype: dtype.kind == "f"), joined(lambda dtype: dtype.kind != "f")
    apart = np.max(np.abs(x - y) / np.maximum(np.abs(x), 1e-30), initial=0)
    floats = f"{np.sum(x != y)} of {x.size} floats, by up to {apart:.0e} of their value" * bool(apart)
    integers = f"{np.sum(p != q)} of {p.size} integers" * bool(np.any(p != q))
    return "; ".join(filter(None, [floats, integers])) or "differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", nargs="+", default=["Haswell", "Nehalem"], help="AVX2 and SSE4.2 by default")
    parser.add_argument("--model", type=Path, default=EXAMPLE / "model")
    parser.add_argument("--samples", type=Path, default=EXAMPLE / "samples")
    parser.add_argument("--shape", type=int, nargs="+", default=[1, 3, 48, 48])
    parser.add_argument("--limit", type=int, default=12)
    parser.add_argument("--as-guest", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_guest:
        sys.executable = args.as_guest[0]
        run_steps(args, *map(Path, args.as_guest[1:]))
        return
    with tempfile.TemporaryDirectory() as scratch:
        host = run_as(HOST, Path(scratch, HOST))
        guests = [run_as(cpu, host) for cpu in [*args.cpu, OWN_KERNELS]]
        widest = [flag for flag in ("sse4_2", "avx2", "avx512f") if flag in Path("/proc/cpuinfo").read_text()]
        print(f"| Step, against this host ({widest[-1]}) | {' | '.join(guest.name for guest in guests)} |")
        print("|---" * (len(guests) + 1) + "|")
        for step, file in STEPS.items():
            print(f"| {step} | {' | '.join(compare(host / file, guest / file) for guest in guests)} |")


if __name__ == "__main__":
    main()
