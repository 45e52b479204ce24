"""Sorts the paths that a task's processes use into what it depends on and what is its own work.

Each method is called while the process waits to make its call, so it finds what the process will find.
"""

import contextlib
import os
import re
import sys
from collections.abc import Container
from typing import TypedDict

from htpforge.engine.keys.reads import CHANGING, find_program, folder_of_read, layout_state
from htpforge.engine.store.content import ABSENT, file_ref, hash_file
from htpforge.engine.store.store import Reads
from htpforge.pipeline.files import settled_signature, signature

_SYSTEM = ("/usr/lib", "/usr/share", "/lib", "/lib64", "/etc", "/proc", "/sys", "/dev")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_BYTECODE = re.compile(r"(.*?)(/__pycache__)?/([^/]+?)\.[a-z]+-?\d+[^/]*\.pyc")
_SCRIPT_ENDINGS = (".py", ".sh", ".bash", ".pl", ".rb", ".js")
_INSTALLED = re.compile(r"^/usr/|/\.|/lib(64|exec)?/(python|pypy|perl|ruby)|-packages/|/node_modules/")
_DEEPEST_LINK = 40


class Scope(TypedDict):
    root: str
    declared: list[str]  # Paths that are in the key already.
    ignored: list[str]
    search: str | None  # The task's PATH, if it has its own.
    command: str  # "" for a stage type, whose code and tools are declared.


class Report(TypedDict):
    reads: Reads
    stamps: dict[str, str]  # Of the files that were read and are still to be hashed, as they were then.
    amended: dict[str, str]  # Files that it changed and then read, with the refs that they had before.
    programs: list[str]


def _above(path: str, paths: Container[str]) -> str:
    """The path itself or the folder above it that is one of these, or ""."""
    while path and path not in paths:
        path = path.rpartition("/")[0]
    return path


class Accesses:
    """Paths come in absolute. A name is a path from the repo's root."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._root = scope, scope["root"]
        self._declared = {os.path.normpath(os.path.join(self._root, path)) for path in scope["declared"]}
        self._skipped = self._declared | {os.path.join(self._root, path) for path in scope["ignored"]}
        system = (*_SYSTEM, f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
        self.system = tuple(f"{path}/" for path in system if not self._root.startswith(f"{path}/"))
        search = os.environ.get("PATH", "") if scope["search"] is None else scope["search"]
        self._search = set(search.split(os.pathsep)) if scope["command"] else set()
        self._folders = {"": ""}  # Each with its links resolved.
        self._environments: dict[str, bool] = {}
        self._programs: dict[str, str | None] = {}
        self._aliases: dict[str, str] = {}  # What a link leads to outside the repo -> the link.
        self._own: set[str] = set()  # Paths that it made, replaced or removed.
        self._changed: dict[str, str] = {}  # Names that it may have changed -> their refs before.
        self._seen: dict[str, set[str]] = {}
        self._report: Report = {"reads": {}, "stamps": {}, "amended": {}, "programs": []}

    def _real(self, path: str, follow: bool = True, depth: int = 0) -> str:
        """As the kernel resolves it. The repo's links on the way are noted."""
        folder, _, last = path.rpartition("/")
        if folder not in self._folders:
            self._folders[folder] = self._real(folder, True, depth)
        folder = self._folders[folder]
        if last in ("", ".", ".."):
            return folder.rpartition("/")[0] if last == ".." else folder
        path = f"{folder}/{last}"
        if not follow or depth > _DEEPEST_LINK or not os.path.islink(path):
            return path
        real = self._real(os.path.join(f"{folder}/", os.readlink(path)), True, depth + 1)
        if _above(path, self._skipped):
            self._skipped.add(real)
        elif name := self._name(path):
            self._aliases.setdefault(real, f"{self._root}/{name}")
            if f"{real}/".startswith(f"{self._root}/"):
                self._note("link", name)
        return real

    def _in_environment(self, folder: str) -> bool:
        """Installed packages are tools, also where they lie in the repo."""
        if folder not in self._environments:
            self._environments[folder] = len(folder) > len(self._root) and (
                self._in_environment(os.path.dirname(folder))
                or any(os.path.exists(f"{folder}/{mark}") for mark in _ENVIRONMENT_MARKS)
            )
        return self._environments[folder]

    def _name(self, real: str) -> str:
        """Empty for a path that the task does not depend on."""
        if _above(real, self._own) or _above(real, self._skipped) or "/__pycache__/" in f"{real}/":
            return ""
        if not f"{real}/".startswith(f"{self._root}/"):
            if not (target := _above(real, self._aliases)):
                return ""
            real = self._aliases[target] + real[len(target) :]
        if self._in_environment(real if os.path.isdir(real) else os.path.dirname(real)):
            return ""
        return real[len(self._root) + 1 :] or "."

    def _note(self, kind: str, name: str) -> None:
        if name:
            read = f"{kind} {name}"
            self._seen.setdefault(read, set()).add(layout_state(self._root, read))

    def _program(self, name: str) -> str | None:
        """A shell asks for it in every folder of PATH."""
        if not self._programs.get(name):
            self._programs[name] = find_program(self._root, name, self._scope["search"])
        return self._programs[name]

    def look(self, path: str) -> None:
        folder, _, last = path.rpartition("/")
        if folder in self._search and not self._program(last):
            self._report["reads"][f"program {last}"] = ABSENT
        if (name := self._name(self._real(path))) not in (".", "artifacts"):
            self._note("stat", name)

    def read_link(self, path: str) -> None:
        real = self._real(path, follow=False)
        if real in self._declared and real.startswith(f"{self._root}/") and os.path.islink(real):
            if self._scope["command"]:  # The key has its bytes, but not the folder that they lie in.
                self._note("link", real[len(self._root) + 1 :])
        elif (name := self._name(real)) not in (".", "artifacts"):
            self._note("link", name)

    def list_folder(self, path: str) -> None:
        if (name := self._name(self._real(path))) != "artifacts":
            self._note("list", name)

    def look_for_module(self, folder: str, module: str) -> None:
        if name := self._name(self._real(folder)):
            self._note("module", os.path.normpath(f"{name}/{module}"))

    def read(self, path: str) -> None:
        if path.endswith(".pyc") and (source := self._source_of(path)):
            path = source
        real = self._real(path)
        name = self._name(real) or self._script_outside(real)
        if not name:
            if real in self._own and self._seen.get(f"stat {real[len(self._root) + 1 :]}") == {ABSENT}:
                self._report["amended"][real[len(self._root) + 1 :]] = ABSENT  # Made where it is missing.
        elif not os.path.isfile(real):
            self.look(path)
        elif name in self._changed:
            self._report["amended"][name] = self._changed[name]
        elif name not in self._report["stamps"]:
            settled_signature(real)
            self._report["stamps"][name] = signature(real) or ""

    def _source_of(self, bytecode: str) -> str:
        """Python trusts bytecode while its source keeps its size and its second, so what is in doubt goes."""
        if not (parts := _BYTECODE.fullmatch(bytecode)):
            return ""
        folder = parts[1]
        if not parts[2]:  # Under PYTHONPYCACHEPREFIX, which may itself lie in the repo.
            folder = folder[max(folder.rfind(self._root), 0) :]
        source = f"{folder}/{parts[3]}.py"
        if not os.path.isfile(source):
            return ""
        if not _INSTALLED.search(source.removeprefix(self._root)):
            with contextlib.suppress(OSError):
                if os.stat(source).st_ctime_ns >= os.stat(bytecode).st_mtime_ns:
                    os.unlink(bytecode)
        return source

    def _script_outside(self, real: str) -> str:
        if not self._scope["command"] or not real.endswith(_SCRIPT_ENDINGS) or _INSTALLED.search(real):
            return ""
        if real.startswith(f"{self._root}/") or _above(real, self._own) or _above(real, self._skipped):
            return ""
        return self._outside(real) if os.path.isfile(real) else ""

    def _outside(self, real: str) -> str:
        return os.path.relpath(real, self._root) if "../" in self._scope["command"] else real

    def run(self, path: str) -> None:
        if not os.path.isfile(path):
            self.look(path)
            return
        real, last = self._real(path), os.path.basename(path)
        if name := self._name(real):
            self.read(path)
            with open(real, "rb") as file:
                first = file.readline(256)
            if first.startswith(b"#!") and (words := first[2:].split()):  # The kernel opens that by itself.
                self.read(os.path.join(self._root, os.fsdecode(words[0])))
        if self._scope["command"] and not (_above(real, self._own) or _above(real, self._skipped)):
            if (found := self._program(last)) and os.path.samefile(found, path):
                self._report["programs"].append(last)
            elif not name:
                inside = path.startswith(f"{self._root}/") and "/../" not in path
                self._report["programs"].append(
                    f".{path[len(self._root) :]}" if inside else self._outside(real)
                )

    def change(self, path: str, *, replaces: bool, follow: bool = True) -> None:
        """With `replaces`, nothing is left of what the path held."""
        real = self._real(path, follow)
        if (name := self._name(real)) and name not in self._changed and os.path.isfile(real):
            stamp = self._report["stamps"].get(name)
            if stamp is not None or not replaces:
                self._changed[name] = file_ref(hash_file(real), os.stat(real).st_mode)
            if stamp == signature(real):
                del self._report["stamps"][name]
                self._report["reads"][f"file {name}"] = self._changed[name]
        if replaces or not os.path.lexists(real):
            self._own.add(real)
        if not follow:
            self._folders = {"": ""}

    def make(self, path: str) -> None:
        if not os.path.lexists(path):
            self.change(path, replaces=True, follow=False)

    def report(self) -> Report:
        reads = self._report["reads"]
        for read, states in self._seen.items():
            kind, _, name = read.partition(" ")
            now = layout_state(self._root, read)
            if kind in ("list", "module"):
                folder = os.path.realpath(os.path.join(self._root, folder_of_read(read)))
                others = {
                    frozenset(n for n in state.splitlines() if f"{folder}/{n.rstrip('/')}" not in self._own)
                    for state in (*states, now)
                }
                reads[read] = now if len(others) == 1 else CHANGING
            elif _above(f"{self._root}/{name}", self._own) or name in self._changed:
                continue
            elif kind == "link" or name not in self._report["stamps"] or len(states) > 1:
                reads[read] = now if states == {now} else CHANGING
        return self._report
