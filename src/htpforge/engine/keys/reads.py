"""What a task was seen to read, and whether that is still so. A result is reused only while it is.

A read is `KIND PATH`, with the path from the repo's root, and has the state that the task found:

    file     opened or run: its ref. Several, joined by `|`, if the task itself turns one into the other.
    stat     looked at: `absent`, `folder`, or a file's size
    link     where it leads, or "" if it is no link
    list     the names in a folder, one a line, with `/` after a folder's
    module   looked for by Python's importer: the names that could be that module
    program  started from outside the repo, by its name on PATH or else its path: its sha256
"""

import functools
import os
import shutil
import stat
from collections.abc import Iterator

from htpforge.engine.store.content import ABSENT, Hasher, sha256_of
from htpforge.engine.store.store import Reads
from htpforge.errors import some

FOLDER = "folder"
CHANGING = "changing"
"""The state of what changed while the task ran. Nothing is ever found in it."""
UNOBSERVED = "unobserved reads"
"""Holds only on a machine that cannot observe, so no other takes the result for checked."""
METADATA = "*-info"
"""As a module's name: what importlib.metadata looks for."""

_NEVER_LISTED = {"__pycache__"}
_NOT_LISTED_IN_ROOT = _NEVER_LISTED | {"artifacts", ".htpforge", "pipeline.lock", ".git"}
_MODULE_ENDINGS = (".py", ".pyc", ".so", "/")


def status_of(path: str) -> str:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return ABSENT
    if stat.S_ISREG(found.st_mode):
        return f"{found.st_size} bytes" + "*" * bool(found.st_mode & stat.S_IXUSR)
    return FOLDER if stat.S_ISDIR(found.st_mode) else "special"


def _link(root: str, name: str) -> str:
    try:
        target = os.readlink(os.path.join(root, name))
    except (OSError, ValueError):
        return ""
    inside = f"{target}/".startswith(f"{root}/")
    return os.path.relpath(target, os.path.dirname(os.path.join(root, name))) if inside else target


def _names(root: str, folder: str) -> list[str]:
    left_out = _NOT_LISTED_IN_ROOT if folder == "." else _NEVER_LISTED
    try:
        with os.scandir(os.path.join(root, folder)) as entries:
            return sorted(e.name + "/" * os.path.isdir(e) for e in entries if e.name not in left_out)
    except (OSError, ValueError):
        return []


def _module(names: list[str], module: str) -> str:
    if module == METADATA:
        return "\n".join(name for name in names if name.rstrip("/").endswith((".dist-info", ".egg-info")))
    starts = (f"{module}.", f"{module}/")
    return "\n".join(name for name in names if name.startswith(starts) and name.endswith(_MODULE_ENDINGS))


def folder_of_read(read: str) -> str:
    """The folder whose names a `list` or a `module` has."""
    kind, _, name = read.partition(" ")
    return name if kind == "list" else os.path.dirname(name) or "."


def layout_state(root: str, read: str, names: list[str] | None = None) -> str:
    """The state of a read of any kind that needs no hash. `names` are those of its folder, if known."""
    kind, _, name = read.partition(" ")
    if kind == "stat":
        return status_of(os.path.join(root, name))
    if kind == "link":
        return _link(root, name)
    names = _names(root, folder_of_read(read)) if names is None else names
    return "\n".join(names) if kind == "list" else _module(names, os.path.basename(name))


def find_program(root: str, name: str, search: str | None) -> str | None:
    """`search` is the task's own PATH, if it has one."""
    if "/" in name:
        return os.path.join(root, name)
    folders = (os.environ.get("PATH", os.defpath) if search is None else search).split(os.pathsep)
    return shutil.which(name, path=os.pathsep.join(os.path.join(root, folder) for folder in folders))


@functools.cache
def _can_observe() -> bool:
    import subprocess
    import sys

    return subprocess.run([sys.executable, "-P", "-m", "htpforge.engine.execute.tracer"]).returncode == 0


class ReadChecker:
    """Looks at each path once, until it is told that a task may have changed the repo."""

    def __init__(self, root: str, hasher: Hasher) -> None:
        self.root = root
        self.hasher = hasher
        self._programs: dict[tuple[str, str | None], str | None] = {}
        self.forget()

    def forget(self) -> None:
        self._states: dict[tuple[str, str | None], str] = {}
        self._folders: dict[str, list[str]] = {}

    def state(self, read: str, search: str | None = None) -> str:
        states = self._states
        if (read, search) not in states:
            states[read, search] = self._look(read, search)
        return states[read, search]

    def _look(self, read: str, search: str | None) -> str:
        kind, _, name = read.partition(" ")
        if kind == "program":
            found = self._programs[name, search] = self._programs.get((name, search)) or find_program(
                self.root, name, search
            )
            return sha256_of(self._ref(found)) if found else ABSENT
        if kind == "file":
            return self._ref(os.path.join(self.root, name))
        if kind in ("list", "module"):
            folder, folders = folder_of_read(read), self._folders
            if folder not in folders:
                folders[folder] = _names(self.root, folder)
            return layout_state(self.root, read, folders[folder])
        if kind in ("stat", "link"):
            return layout_state(self.root, read)
        return "" if read == UNOBSERVED and not _can_observe() else "observable"

    def _ref(self, path: str) -> str:
        try:
            return self.hasher.snapshot(path).ref if os.path.isfile(path) else status_of(path)
        except OSError:
            return "unreadable"

    def differing(self, reads: Reads, search: str | None) -> Iterator[str]:
        for read, was in reads.items():
            now = self.state(read, search)
            if now != was and not (read.startswith("file ") and now in was.split("|")):
                yield read

    def holds(self, reads: Reads, search: str | None) -> bool:
        return next(self.differing(reads, search), None) is None

    def reasons(self, reads: Reads, search: str | None) -> list[str]:
        """Each difference in a few words."""
        changed = {read: self.state(read, search) for read in self.differing(reads, search)}
        programs = {now for read, now in changed.items() if read.startswith("program ")} - {ABSENT}
        verbs: dict[str, list[str]] = {}
        for read, now in changed.items():
            if sha256_of(now) not in programs or read.startswith("program "):
                for verb, name in _differences(read, reads[read], now):
                    verbs.setdefault(verb, []).append(name)
        return [verb.format(some(list(dict.fromkeys(names)))) for verb, names in verbs.items()]


def _differences(read: str, was: str, now: str) -> Iterator[tuple[str, str]]:
    kind, _, name = read.partition(" ")
    name = "".join(char if char.isprintable() else "?" for char in name)
    if read == UNOBSERVED:
        yield "its reads were not observed", ""
    elif was == CHANGING:
        yield "{} changed while it last ran", name
    elif kind in ("list", "module"):
        before, after = set(was.splitlines()), set(now.splitlines())
        for entry in sorted(before ^ after):
            yield (
                "added {}" if entry in after else "removed {}",
                os.path.normpath(f"{folder_of_read(read)}/{entry}"),
            )
    elif kind == "program":
        yield "tool {} changed", name
    elif ABSENT in (was, now):
        yield "added {}" if was == ABSENT else "removed {}", name
    else:
        yield "code changed ({})" if name.endswith(".py") else "{} changed", name
