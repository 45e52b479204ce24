"""A model repo: where its store is, and what it remembers of earlier runs."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from htpforge.engine.store.content import Hasher
from htpforge.pipeline.cached import load_plan
from htpforge.pipeline.files import read_json, write_json
from htpforge.pipeline.model import Plan

STORE = ".htpforge"
_VERSION = 1


class Past(TypedDict, total=False):
    """What is remembered of a task. Losing it costs nothing but the reasons for the next run."""

    key: str
    facts: dict[str, Any]
    outputs: dict[str, str]
    warnings: list[str]
    reads: dict[str, str]
    failed: str  # The key under which it last failed.
    redo: str  # Why it must run again, whatever the store has.


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        moved = os.environ.get("HTPFORGE_CACHE_DIR")
        self.store_folder = Path(os.path.abspath(root / os.path.expanduser(moved or STORE)))
        self.folder = self.store_folder
        if self.store_folder != root / STORE:  # Other repos may be using it.
            self.folder /= f"repos/{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}"

    def plan(self, overrides: Mapping[str, str], on_planning: Callable[[bytes], None] | None = None) -> Plan:
        plan = load_plan(self.root, overrides, self.folder / "plan.json", on_planning)
        ignore = self.root / STORE / ".gitignore"
        if self.store_folder == ignore.parent and not ignore.exists():
            with contextlib.suppress(OSError):
                ignore.write_text("*\n")
        return plan

    def log_path(self, task: str) -> Path:
        return self.folder / "logs" / f"{task.replace(':', '.', 1)}.log"

    def shown(self, path: str | Path) -> str:
        """A path as the user knows it: from the repo's root if it is inside."""
        return str(path).removeprefix(f"{self.root}{os.sep}")


class Memory:
    """What a repo remembers between runs. All of it is checked before it is relied on."""

    def __init__(self, workspace: Workspace) -> None:
        self._path = workspace.folder / "state.json"
        saved = read_json(self._path)
        saved = saved if saved.get("version") == _VERSION else {}
        self.hasher = Hasher(workspace.folder / "hashes.json")
        self.tasks: dict[str, Past] = saved.get("tasks", {})
        self.lookups: dict[str, Any] = saved.get("lookups", {})  # Of downloads and `related` hooks.
        self._saved = (dict(self.tasks), dict(self.lookups))

    def update(self, task: str, past: Past) -> None:
        self.tasks[task] = self.tasks.get(task, {}) | past

    def save(self) -> None:
        with contextlib.suppress(OSError):
            now = (self.tasks.copy(), self.lookups.copy())
            if now != self._saved:
                write_json(self._path, {"version": _VERSION, "tasks": now[0], "lookups": now[1]})
            self.hasher.save()
