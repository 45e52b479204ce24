"""Looks at what a task reads from outside the build: paths, URLs, programs and code."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from htpforge.api import Progress
from htpforge.engine.keys.reads import ReadChecker
from htpforge.engine.store.content import ABSENT, Snapshot
from htpforge.engine.store.workspace import Memory, Workspace
from htpforge.errors import UserError, did_you_mean
from htpforge.pipeline.model import is_url


class NotDownloadedError(Exception):
    """A URL has to be fetched, and the caller only wanted to look."""


class Source(NamedTuple):
    """A path or a URL, found and hashed."""

    label: str  # The same on every machine: a URL, a path from the repo's root, or else a base name.
    path: str  # What the stage is given: from the repo's root if it is inside, else absolute.
    snapshot: Snapshot


class Sources:
    """Each path is hashed once in a run, so all tasks see one version of it or fail."""

    def __init__(self, workspace: Workspace, memory: Memory) -> None:
        self.workspace = workspace
        self.memory = memory
        self._root = str(workspace.root)
        self.checker = ReadChecker(self._root, memory.hasher)
        self._snapshots: dict[str, Snapshot] = {}
        self._programs: dict[tuple[str, str | None], str] = {}

    def snapshot(self, path: str | Path) -> Snapshot:
        full = os.path.join(self._root, path)
        if full not in self._snapshots or self._snapshots[full].ref == ABSENT:
            self._snapshots[full] = self.memory.hasher.snapshot(full, source=True)
        return self._snapshots[full]

    def program(self, name: str, search: str | None) -> Snapshot | None:
        """A program on PATH, or else a file or a folder."""
        if (name, search) not in self._programs:
            found = shutil.which(name, path=search) if "/" not in name else os.path.expanduser(name)
            if found is None:
                return None
            self._programs[name, search] = found
        snapshot = self.snapshot(self._programs[name, search])
        return None if snapshot.ref == ABSENT else snapshot

    def find(self, written: Any, progress: Progress | None) -> Source:
        """Without `progress`, nothing is downloaded."""
        if is_url(written):
            return self._download(written, progress)
        full = os.path.join(self._root, os.path.expanduser(written))
        # Past a link, `..` is not the folder above in the text.
        full = (
            os.path.join(os.path.realpath(os.path.dirname(full)), os.path.basename(full))
            if ".." in full
            else full
        )
        path = self.workspace.shown(os.path.normpath(full))
        snapshot = self.snapshot(path)
        if snapshot.ref == ABSENT:
            raise UserError(f"{written} does not exist.", self._hint(written, path))
        return Source(os.path.basename(path) if os.path.isabs(path) else path, path, snapshot)

    def _hint(self, written: str, path: str) -> str:
        if "\\" in written:
            return "Write paths with /, not \\."
        folder, name = os.path.split(path)
        if os.path.islink(os.path.join(self._root, path)):
            return "It is a link that leads nowhere."
        full = os.path.join(self._root, folder)
        near = did_you_mean(name, os.listdir(full)) if os.path.isdir(full) else ""
        return near or "Paths start at the folder of pipeline.yaml."

    def _download(self, written: Any, progress: Progress | None) -> Source:
        downloads = self.workspace.store_folder / "downloads"
        name = hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()
        label, path, ref = self.memory.lookups.get(name, ("", "", ""))
        if not path or self.memory.hasher.snapshot(os.path.join(self._root, path), source=True).ref != ref:
            if progress is None:
                raise NotDownloadedError
            from htpforge.sources.remote import fetch, parse_source

            source = parse_source(written)
            fetched = fetch(source, downloads, progress)
            label, path = source.label, self.workspace.shown(fetched)
            self._snapshots.pop(str(fetched), None)
            self.memory.lookups[name] = [label, path, self.snapshot(path).ref]
        for folder in Path(self._root, path).parents:  # Pruning takes the longest unused first.
            if folder.parent == downloads:
                with contextlib.suppress(OSError):
                    os.utime(folder)
                break
        return Source(label, path, self.snapshot(path))

    def related(self, source: Source, asker: str, ask: Callable[[Path], list[Path]]) -> dict[str, Snapshot]:
        """The files that a hook names for a file, by their paths from its folder.

        The answer is kept while the hook's code (`asker`), the file, the names beside it and the named files
        stay the same, since a hook may have to parse a whole model.
        """
        folder = os.path.dirname(source.snapshot.path)
        beside = sorted(set(os.listdir(folder)) - {"artifacts", ".htpforge", "pipeline.lock"})
        context = hashlib.sha256(json.dumps([asker, source.snapshot.ref, beside]).encode()).hexdigest()
        entry = f"related {asker.partition(' ')[0]} {source.path}"
        was, refs = self.memory.lookups.get(entry, ("", {}))
        if was != context or any(self.snapshot(path).ref != ref for path, ref in refs.items()):
            paths = [self.workspace.shown(os.path.abspath(p)) for p in ask(Path(source.snapshot.path))]
            refs = {path: self.snapshot(path).ref for path in paths}
            if source.snapshot.still_holds(()):  # Or the answer may be for another version of the file.
                self.memory.lookups[entry] = [context, refs]
        return {os.path.relpath(os.path.join(self._root, path), folder): self.snapshot(path) for path in refs}
