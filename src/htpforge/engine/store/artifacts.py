"""The artifacts/ folder. A task's folder there is replaced as a whole, by a rename, or not at all."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from htpforge.engine.store.content import ABSENT, EMPTY_FOLDER
from htpforge.engine.store.store import Outputs, Store, remove
from htpforge.engine.store.workspace import Memory
from htpforge.pipeline.model import ARTIFACTS, Plan, Task

WORK = f"{ARTIFACTS}/.work"


class Artifacts:
    def __init__(self, root: Path, store: Store, memory: Memory) -> None:
        self.root = root
        self.store = store
        self.memory = memory
        self.swapping = threading.Lock()
        self._serial = itertools.count()

    def faults(self, task: Task, outputs: Outputs) -> list[str]:
        """How a task's folder differs from these outputs."""
        found = []
        for name, file in task.outputs.items():
            path = f"{task.folder}/{file}"
            try:
                ref = self.memory.hasher.snapshot(f"{self.root}/{path}").ref
            except OSError:
                ref = ""
            if ref != outputs.get(name):
                found.append(f"{path} {'is missing' if ref == ABSENT else 'was edited'}")
        return found

    def _spare(self) -> Path:
        (self.root / WORK).mkdir(parents=True, exist_ok=True)
        return self.root / WORK / str(next(self._serial))

    def publish(self, task: Task, outputs: Outputs) -> None:
        if not task.outputs:
            self.withdraw(task.folder)
            return
        fresh, folder = self._spare(), self.root / task.folder
        try:
            written = {
                file: self.store.copy_out(outputs[n], fresh / file) for n, file in task.outputs.items()
            }
            with self.swapping:
                if task.axes:
                    if not folder.parent.is_dir():
                        remove(folder.parent)
                    folder.parent.mkdir(exist_ok=True)
                old = self._set_aside(folder)
                files = [
                    (f"{f}/{n}" if n else f, r) for f, found in written.items() for n, r in found.items()
                ]
                # Stamps are taken first: once the folder is in place, anyone may edit it.
                self.memory.hasher.note(fresh, folder, [(f, r) for f, r in files if r != EMPTY_FOLDER])
                os.rename(fresh, folder)
        except BaseException:
            remove(fresh)
            raise
        if old:
            remove(old)

    def _set_aside(self, folder: Path) -> Path | None:
        if not os.path.lexists(folder):
            return None
        os.rename(folder, old := self._spare())
        return old

    def withdraw(self, folder: str) -> bool:
        """Remove a task's folder, and say whether it was there. The store still has its content."""
        path = self.root / folder
        if not os.path.lexists(path):
            return False
        with self.swapping:
            try:
                old = self._set_aside(path)
            except OSError:  # On a full disk there is no room for even that.
                old = path
            remove(old or path)
            if folder.count("/") > 1:
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
        return True

    def leftovers(self, plan: Plan, known: Iterable[str]) -> list[str]:
        """The folders of tasks that the pipeline no longer has, which would look current."""
        found = []
        for name in {str(name): None for name in known if str(name) not in plan.tasks}:
            stage, _, variant = name.partition(":")
            if "/" in name or {stage, variant or stage} & {"", ".", ".."}:  # The names come from a file.
                continue
            if stage not in plan.stages:
                found.append(f"{ARTIFACTS}/{stage}")
            elif variant and stage in plan.tasks and not os.path.islink(self.root / ARTIFACTS / stage):
                found.append(f"{ARTIFACTS}/{stage}/{variant}")
        for stage, names in plan.variants.items():
            if stage in plan.tasks:
                continue
            if os.path.islink(folder := f"{self.root}/{ARTIFACTS}/{stage}"):  # What it leads to is not ours.
                found.append(f"{ARTIFACTS}/{stage}")
            elif os.path.isdir(folder):
                wanted = {name.partition(":")[2] for name in names}
                found += [
                    f"{ARTIFACTS}/{stage}/{entry}" for entry in os.listdir(folder) if entry not in wanted
                ]
        return found

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            remove(self.root / WORK)
