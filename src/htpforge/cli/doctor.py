"""`htpforge doctor`: check this host and its toolchain."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from htpforge import __version__
from htpforge.errors import UserError

Check = Callable[[], str]
_PACKAGES = ("doit", "numpy", "onnx", "onnx-ir", "onnxruntime", "pillow")
_EXTRAS = {"HTPFORGE_REMOTE_CACHE": ("fsspec", "remote"), "HTPFORGE_SCHEDULER": ("distributed", "farm")}
_LITTLE_SPACE = 2**28
_PORTABLE_STAGES = "paddle_to_onnx, simplify, samples, calibrate (but not `precision: auto`) and qnn_codegen"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sdk", metavar="FOLDER", help="check this SDK's libraries, not the installed wheel's"
    )


def run(args: argparse.Namespace) -> int:
    problems = 0
    for name, check in _checks(args.sdk):
        try:
            verdict, text = "ok", check()
        except (UserError, OSError, ImportError) as error:
            verdict, text = "PROBLEM", str(error)
            problems += 1
        print(f"{verdict:8}{name:10}{text}".replace("\n", "\n" + " " * 18), flush=True)
    print(
        f"\nFound {problems} problem{'s' * (problems > 1)}." if problems else "\nThis host runs every stage."
    )
    return int(problems > 0)


def _checks(sdk: str | None) -> Iterator[tuple[str, Check]]:
    yield "host", _host
    yield "packages", _packages
    yield "doit", _doit
    if _has_qnn():
        yield "QNN", partial(_qnn, sdk)
    yield "store", _store
    if Path("pipeline.yaml").exists():
        yield "repo", _repo


def _has_qnn() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def _host() -> str:
    system = {"Darwin": "macOS"}.get(platform.system(), platform.system())
    host = f"{system} on {platform.machine()}, Python {platform.python_version()}, htpforge {__version__}"
    if _has_qnn():
        return host
    if system == "Windows":
        raise UserError(
            f"{host}. No stage runs here: builds need Linux or macOS, and QNN needs Linux on x86-64.",
            "Run `wsl --install`, and install htpforge inside WSL 2 (x86-64), where every stage runs.\n"
            "`htpforge check`, `diff` and `socs` need neither.",
        )
    raise UserError(
        f"{host}.\nThese stages run here: {_PORTABLE_STAGES}. `doit codegen` builds just those.\n"
        "These do not: htp_compile, verify and so release. The QNN libraries need Linux on x86-64.",
        "For those, build in CI or in a container (`docker run --platform linux/amd64`).",
    )


def _packages() -> str:
    try:
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    except importlib.metadata.PackageNotFoundError as error:
        raise UserError(f"{error.name} is not installed.", "Install htpforge again, with pip.") from None
    for variable, (module, extra) in _EXTRAS.items():
        if os.environ.get(variable, "") not in ("", "off") and importlib.util.find_spec(module) is None:
            raise UserError(
                f"{variable} is set, but {module} is not installed.",
                f"In htpforge's checkout, run `pip install '.[{extra}]'`.",
            )
    return versions


def _doit() -> str:
    if not importlib.metadata.entry_points(group="doit.LOADER", name="htpforge"):
        raise UserError(
            "doit does not know htpforge's loader.", "Install htpforge with pip, not by PYTHONPATH."
        )
    own, found = shutil.which("doit", path=Path(sys.executable).parent), shutil.which("doit")
    if own and found and not os.path.samefile(own, found):
        raise UserError(
            f"The doit on PATH, {found}, belongs to another Python.", f"Run {own}, or put it first."
        )
    return found or f"not on PATH: run {own or f'{sys.executable} -m doit'}"


def _qnn(sdk: str | None) -> str:
    """Compile a sum and run it, since libraries that load may still not work."""
    import numpy as np

    from htpforge.model.encoding import Encoding
    from htpforge.qnn.compile.compiler import compile_graphs
    from htpforge.qnn.compile.context import describe_binary
    from htpforge.qnn.graph import DataType, Graph, Node, Role, Scalar, Tensor
    from htpforge.qnn.sdk.process import Worker
    from htpforge.runners.emulator import Emulator

    roles = {"a": Role.INPUT, "b": Role.INPUT, "sum": Role.OUTPUT}
    whole = Encoding.of("uint8", 1.0)
    tensors = {name: Tensor(name, role, DataType.UFIXED_POINT_8, (4,), whole) for name, role in roles.items()}
    add = Node("add", "ElementWiseBinary", ["a", "b"], ["sum"], {"operation": Scalar(DataType.UINT_32, 0)})
    binary = compile_graphs([Graph("doctor", tensors, [add])], soc="SM8650", sdk=sdk)
    with Worker(sdk) as worker:
        info = describe_binary(worker, binary)
    values = np.arange(4, dtype=np.float32)
    with Emulator(binary, info, sdk=sdk) as emulator:
        total = next(emulator.run("doctor", [{"a": values, "b": 2 * values}]))["sum"]
    if not np.array_equal(total, 3 * values):
        raise UserError(f"The emulator gave {total} for {3 * values}.", "Install the QNN libraries again.")
    return f"{info['qnn_version']} compiled a graph for SM8650, and the emulator ran it correctly"


def _store() -> str:
    store = Path(os.environ.get("HTPFORGE_CACHE_DIR") or ".htpforge").expanduser().absolute()
    nearest = next(folder for folder in (store, *store.parents) if folder.exists())
    fix = "Set HTPFORGE_CACHE_DIR to another folder."
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"{store} cannot be written: {error.strerror}.", fix) from None
    if (free := shutil.disk_usage(nearest).free) < _LITTLE_SPACE:
        raise UserError(
            f"{store} has only {free >> 20} MB free.", f"Prune it with `htpforge cache`. Or: {fix}"
        )
    return f"{store}, {free / 2**30:.1f} GB free"


def _repo() -> str:
    from htpforge.pipeline.planner import make_plan

    try:
        loader = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["tool"]["doit"]["loader"]
    except (OSError, ValueError, LookupError, TypeError):
        loader = None
    if loader != "htpforge":
        raise UserError("pyproject.toml does not name the loader.", 'Add:\n[tool.doit]\nloader = "htpforge"')
    plan = make_plan(Path.cwd(), Path("pipeline.yaml").read_bytes(), {})
    return f"pipeline.yaml is sound: {len(plan.stages)} stages, {len(plan.tasks)} tasks"
