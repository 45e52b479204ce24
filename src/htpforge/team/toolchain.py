"""What a key says of the machine that runs a task, and how a worker differs from that."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from htpforge import __version__
from htpforge.engine.store.content import ABSENT, Hasher, sha256_of
from htpforge.errors import some
from htpforge.pipeline.model import Plan


class Toolchain(TypedDict):
    host: dict[str, str]
    packages: dict[str, str]  # Distribution -> version, for all stages of the pipeline.
    code: dict[str, list[str]]  # Label of an installed file -> its path where doit runs, and its sha256.
    programs: dict[str, str]  # Of `tools`: a name on PATH or a path -> sha256.
    declared: dict[str, str]  # What the stage type's `tools` hook gave.


def _host() -> dict[str, str]:
    return {
        "htpforge": __version__,
        "Python": "{}.{}".format(*sys.version_info),
        "platform": f"{sys.platform} {platform.machine()}",
    }


def this_host(plan: Plan) -> Toolchain:
    """What holds for every task of a plan."""
    packages = {name: version for code in plan.code.values() for name, version in code["packages"].items()}
    return {"host": _host(), "packages": packages, "code": {}, "programs": {}, "declared": {}}


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _installed(label: str) -> str | None:
    """The file that a label such as `htpforge/qnn/graph.py` stands for here."""
    parts = label.rstrip("'").split("/")
    depth = 2 if parts[:2] in (["htpforge", "stages"], ["htpforge", "schemas"]) else 1  # These lie elsewhere.
    try:
        spec = importlib.util.find_spec(".".join(parts[:depth]).removesuffix(".py"))
    except (ImportError, ValueError):
        return None
    if spec is None or len(parts) == 1:
        return spec.origin if spec else None
    files = (Path(folder, *parts[depth:]) for folder in spec.submodule_search_locations or ())
    return next((str(file) for file in files if file.is_file()), None)


def differences(wanted: Toolchain, search: str | None, hasher: Hasher) -> Iterator[str]:
    """How this machine differs, but for `declared`. `search` is the task's own PATH, if it has one."""

    def sha256(path: str | None) -> str:
        return sha256_of(hasher.snapshot(path, source=True).ref) if path else ABSENT

    here = _host() | {name: _version(name) for name in wanted["packages"]}
    for name, version in (wanted["host"] | wanted["packages"]).items():
        if here.get(name) != version:
            yield f"its {name} is {here.get(name)}, not {version}"
    code = wanted["code"].items()
    if changed := [label for label, (path, ref) in code if sha256(_installed(label) or path) != ref]:
        yield f"it has other code in {some(changed)}"
    for name, expected in wanted["programs"].items():
        found = sha256(os.path.expanduser(name) if "/" in name else shutil.which(name, path=search))
        if found != expected:
            yield other_program(name, found, expected)


def other_program(name: str, found: str, expected: str) -> str:
    if found == ABSENT:
        return f"it lacks {name}"
    return f"it has {name}, which this machine lacks" if expected == ABSENT else f"its {name} differs"
