"""Turns a task into a job that a worker with no checkout can run, and the files that it takes."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from htpforge.engine.execute.job import Job, make_job
from htpforge.engine.keys.reads import FOLDER, folder_of_read
from htpforge.engine.keys.task_key import TaskKey, TaskKeys
from htpforge.engine.store.content import ABSENT, EMPTY_FOLDER, Snapshot, encode_listing, sha256_of
from htpforge.engine.store.store import Store
from htpforge.pipeline.model import option_at, with_option
from htpforge.pipeline.stage_types import split_file
from htpforge.team.toolchain import Toolchain, this_host

_OUTSIDE = ".outside"  # On a worker, holds the files from outside the repo, under their absolute paths.
_LARGEST_LIST = 1 << 24


class RemoteJob(TypedDict):
    job: Job
    files: dict[str, str]  # Path from the worker's root -> ref. `job["staged"]` comes on top.
    toolchain: Toolchain
    layout: dict[str, str]  # Further paths, which the task only looks at: a link's target, `/` or "".


class Packed(NamedTuple):
    remote_job: RemoteJob
    snapshots: list[Snapshot]  # Those of its files that are not in the store.
    bound: str  # Why no worker can run it, or "".

    def source_blobs(self, store: Store) -> dict[str, Path]:
        """A file on this machine for each blob of the snapshots."""
        found = {}
        for snapshot in self.snapshots:
            for name, ref in snapshot.listing.items():
                if ref != EMPTY_FOLDER:
                    found[sha256_of(ref)] = Path(snapshot.path, name)
            if snapshot.ref.endswith("/"):
                sha256 = store.add_stream(io.BytesIO(encode_listing(snapshot.listing)))
                found[sha256] = store.blob_path(sha256)
        return found


class _Packer:
    def __init__(self, key: TaskKey, keys: TaskKeys) -> None:
        self.key = key
        self.task = key.task
        self.plan = keys.plan
        self.sources = keys.sources
        self.workspace = keys.sources.workspace
        self.toolchain = this_host(self.plan)
        self.sent: dict[str, Snapshot] = {}
        self.seen: set[str] = set()  # The paths in `key.read` that are accounted for.

    def _moved(self, path: str) -> str:
        """Where a path of this machine is on the worker."""
        path = self.workspace.shown(os.path.normpath(self.workspace.root / os.path.expanduser(path)))
        return _OUTSIDE + path if os.path.isabs(path) else path

    def _send(self, snapshot: Snapshot) -> None:
        self.seen.add(snapshot.path)
        if snapshot.ref != ABSENT:
            self.sent[self._moved(snapshot.path)] = snapshot

    def _is_inside(self, path: str) -> bool:
        return not self._moved(path).startswith(f"{_OUTSIDE}/")

    def _code(self) -> None:
        """The user's own files travel. What is installed must be installed there too."""
        for name in self.task.code:
            files = self.plan.code[name]["files"]
            movable = files and split_file(name)
            home = os.path.dirname(next(iter(files.values()))) if movable else None
            for label, path in files.items():
                snapshot = self.sources.snapshot(path)
                beside = home and not self._is_inside(home) and Path(path).is_relative_to(home)
                if label.startswith("./") or (beside and not label.startswith("htpforge/")):
                    self._send(snapshot)
                else:
                    self.seen.add(snapshot.path)
                    self.toolchain["code"][label] = [path, sha256_of(snapshot.ref)]

    def _programs(self) -> set[str]:
        """Those that the repo holds travel. Gives the labels that all have among the key's tools."""
        labels = set()
        search = self.key.env.get("PATH")
        for name in self.task.tools:
            labels.add(os.path.basename(name) if os.path.isabs(name) else name)
            on_path = self.sources.program(name, search)
            if found := on_path or self.sources.program(f"./{name}", search):
                self.seen.add(found.path)
                if (not on_path or "/" in name) and not os.path.isabs(name) and self._is_inside(found.path):
                    self._send(found)
                else:
                    self.toolchain["programs"][name] = sha256_of(found.ref)
        return labels

    def _observed(self, reads: Iterable[str]) -> dict[str, str]:
        """Send the files of these reads. Gives stand-ins for the rest, so that no unread file is uploaded."""
        layout: dict[str, str] = {}
        state = self.sources.checker.state
        for read in reads:
            kind, _, name = read.partition(" ")
            folder = folder_of_read(read)
            if kind in ("list", "module"):
                entries = {
                    os.path.normpath(f"{folder}/{n}"): "/" * n.endswith("/") for n in state(read).splitlines()
                }
                layout = entries | layout
                names = [*entries, *(f"{entry}/__init__.py" for entry in entries)] if kind == "module" else []
            elif kind == "link" and state(read):
                layout[name], names = state(read), []
            else:
                names = [name] if kind in ("file", "stat") else []
            for path in names:
                if state(f"stat {path}") == FOLDER:
                    layout.setdefault(path, "/")
                elif os.path.isfile(self.workspace.root / path):
                    self._send(self.sources.memory.hasher.snapshot(str(self.workspace.root / path)))
        return layout

    def _declared_tools(self, programs: set[str]) -> None:
        known = programs.union(*(self.plan.code[name]["packages"] for name in self.task.code))
        declared = {name: found for name, found in self.key.tools.items() if name.rstrip("'") not in known}
        self.toolchain["declared"] = declared
        for path, snapshot in self.key.read.items():
            if f"sha256:{sha256_of(snapshot.ref)}" in declared.values():
                self.seen.add(path)
                if self._is_inside(path):
                    self._send(snapshot)

    def _related(self) -> str:
        """Send the files that go with an input. If they would not be found there, say why."""
        rest = [s for path, s in self.key.read.items() if path not in self.seen and s.ref != ABSENT]
        folders = {os.fsencode(os.path.dirname(snapshot.path)) + b"/" for snapshot in rest}
        naming = [
            source
            for name in self.plan.stages[self.task.stage]["related"]
            for source in self.key.sources.get(name, ())
            if rest and not source.snapshot.ref.endswith("/")
        ]
        for snapshot in rest:
            self._send(snapshot)
            if all(self._is_inside(source.path) != self._is_inside(snapshot.path) for source in naming):
                return f"it reads {snapshot.path}, which a worker would not find beside its input"
        for source in naming:
            file = Path(source.snapshot.path)
            text = file.read_bytes() if file.stat().st_size < _LARGEST_LIST else b""
            if any(folder in text for folder in folders):
                return f"{source.label} names files by their absolute paths"
        return ""

    def _moved_reference(self, reference: str) -> str:
        file, name = split_file(reference) or ("", "")
        return self._moved(file) + f":{name}" * bool(name) if file else reference

    def _job(self, job: Job) -> Job:
        for name, found in self.key.sources.items():
            for given, source in zip(job["inputs"][name], found, strict=True):
                given["files"][name] = moved = self._moved(source.path)
                if source.path in job["known_as"]:
                    job["known_as"][moved] = job["known_as"].pop(source.path)
        options: Any = job["options"]
        for pointer in job["paths"]:
            options = with_option(options, pointer, self._moved(option_at(options, pointer)))
        for pointer in job["functions"]:
            options = with_option(options, pointer, self._moved_reference(option_at(options, pointer)))
        job["known_as"][f"{_OUTSIDE}/"] = "/"
        job["code"] = [code | {"files": {}} for code in job["code"]]
        job["uses"], job["options"] = self._moved_reference(job["uses"]), options
        job["sources"] = {self._moved(path): ref for path, ref in job["sources"].items()} | job["sources"]
        return job

    def pack(self, keys: TaskKeys, reads: Iterable[str]) -> Packed:
        key = self.key
        for source in [*(s for found in key.sources.values() for s in found), *key.path_options]:
            self._send(source.snapshot)
        self._code()
        self._declared_tools(self._programs())
        bound = self._related()
        layout = self._observed(read for read in reads if is_in_repo(read))
        sent = {  # A file inside a folder that is sent is sent with it.
            path: snapshot
            for path, snapshot in self.sent.items()
            if not any(str(folder) in self.sent for folder in Path(path).parents)
        }
        files = {path: snapshot.ref for path, snapshot in sent.items()}
        layout = {path: target for path, target in layout.items() if path not in sent}
        if not self.plan.stages[self.task.stage]["uses"]:  # A command may read its needs from artifacts/.
            for need in (self.plan.tasks[name] for name in self.task.needs):
                files |= {f"{need.folder}/{f}": keys.ref(need.name, n) for n, f in need.outputs.items()}
        job = self._job(make_job(key, keys))
        remote_job: RemoteJob = {"job": job, "files": files, "toolchain": self.toolchain, "layout": layout}
        return Packed(remote_job, list(sent.values()), bound)


def is_in_repo(read: str) -> bool:
    kind, _, name = read.partition(" ")
    return kind not in ("program", "unobserved") and not os.path.isabs(name) and ".." not in name.split("/")


def pack(key: TaskKey, keys: TaskKeys, reads: Iterable[str]) -> Packed:
    """`reads` are what the task is expected to read beyond what it declares."""
    return _Packer(key, keys).pack(keys, reads)
