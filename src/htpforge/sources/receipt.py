"""A download's receipt. It is written last, so it marks the download as whole, and it shows later edits."""

import hashlib
import json
import os
from pathlib import Path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_receipt(home: Path) -> None:
    files = {name: {"sha256": sha256_of(path), "stat": _stamp(path)} for name, path in _files(home).items()}
    scratch = home / f"receipt.{os.getpid()}"
    scratch.write_text(json.dumps({"version": 1, "files": files}), encoding="utf-8")
    scratch.replace(home / "receipt.json")


def is_intact(home: Path) -> bool:
    """Whether the files are the ones that were downloaded. Only those that were touched are hashed."""
    try:
        recorded = json.loads((home / "receipt.json").read_text(encoding="utf-8"))["files"]
        found = _files(home)
        if found.keys() != recorded.keys():
            return False
        touched = [name for name, path in found.items() if _stamp(path) != recorded[name]["stat"]]
        if any(sha256_of(found[name]) != recorded[name]["sha256"] for name in touched):
            return False
        if touched:
            write_receipt(home)
    except (OSError, ValueError, KeyError):
        return False
    return True


def _files(home: Path) -> dict[str, Path]:
    return {path.relative_to(home).as_posix(): path for path in (home / "files").rglob("*") if path.is_file()}


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
