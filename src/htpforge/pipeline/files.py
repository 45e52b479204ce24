"""Telling whether a file has changed, and keeping small JSON files that are never half-written."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

_TICK_NS = 20_000_000  # File times move in steps: a kernel tick, or on some file systems whole seconds.
_COARSE_TICK_NS = 2_000_000_000
_TAG_BYTES = 6


def stamp(status: os.stat_result) -> str:
    """Changes whenever the file does. Unlike mtime, ctime cannot be set back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ino} {status.st_nlink} {status.st_ctime_ns}"


def signature(path: str | Path) -> str | None:
    try:
        return stamp(os.stat(path))
    except (OSError, ValueError):
        return None


def settle(status: os.stat_result) -> None:
    """Wait until a further write would get another time, so that the stamp can be trusted from here on."""
    tick = _TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    age = time.time_ns() - status.st_ctime_ns
    if -tick < age < tick:
        time.sleep((tick - age) / 1e9)


def settled_signature(path: str | Path) -> str | None:
    """The signature of a file that is about to be read."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    settle(status)
    return stamp(status)


def read_json(path: str | Path) -> dict[str, Any]:
    """The map in a file of ours; empty if the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            found = json.loads(file.read())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(_TAG_BYTES).hex()}")
    try:
        partial.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def sweep_partials(path: Path) -> None:
    """Remove what a killed `write_json` of this path left. No other may be under way."""
    prefix = f".{path.name}."
    with contextlib.suppress(OSError):
        for name in os.listdir(path.parent):
            if name.startswith(prefix) and len(name) == len(prefix) + 2 * _TAG_BYTES:
                os.unlink(path.with_name(name))
