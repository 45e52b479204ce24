"""Decides what a task needs, and why. A build and `htpforge status` both ask here."""

from collections.abc import Iterable
from typing import NamedTuple

from htpforge.engine.keys.sources import Sources
from htpforge.engine.keys.task_key import TaskKey, TaskKeys
from htpforge.engine.store.artifacts import Artifacts
from htpforge.engine.store.store import Record, Store
from htpforge.engine.store.workspace import Memory, Workspace
from htpforge.errors import some
from htpforge.pipeline.model import Plan


class Known(NamedTuple):
    """What a key is known to give, and how artifacts/ differs from that."""

    record: Record
    faults: list[str]


class Freshness:
    """Only looks: it changes neither the store's content nor artifacts/."""

    def __init__(self, workspace: Workspace, plan: Plan, store: Store) -> None:
        self.plan = plan
        self.store = store
        self.memory = Memory(workspace)
        self.keys = TaskKeys(plan, Sources(workspace, self.memory))
        self.artifacts = Artifacts(workspace.root, store, self.memory)

    def redo(self, task: str) -> str:
        """Why a task must run whatever the store has, or ""."""
        return self.memory.tasks.get(task, {}).get("redo", "")

    def remembered(self, key: TaskKey) -> Known | None:
        """What this repo last had for the task, if that was for the same key."""
        past = self.memory.tasks.get(key.task.name, {})
        if past.get("key") != key.digest:
            return None
        return self._known(key, [Record(past["outputs"], past.get("warnings", []), past.get("reads", {}))])

    def recorded(self, key: TaskKey) -> Known | None:
        return self._known(key, self.store.read_records(key.digest))

    def _known(self, key: TaskKey, records: Iterable[Record]) -> Known | None:
        record = self.keys.fitting(key, records)
        return record and Known(record, self.artifacts.faults(key.task, record.outputs))

    def reason(self, key: TaskKey, *, foreseen: bool = False) -> str:
        """Why a task is not up to date. With `foreseen`, its upstream has yet to run, and it may be ""."""
        from htpforge.engine.keys.reasons import changes

        past = self.memory.tasks.get(key.task.name, {})
        if past.get("redo"):
            return past["redo"]
        found = changes(past["facts"], key, self.store, foreseen=foreseen) if "facts" in past else []
        found += self.keys.sources.checker.reasons(past.get("reads", {}), key.env.get("PATH"))
        if past.get("failed") == key.digest:
            found.append("it failed last time")
        elif "facts" not in past:
            found.append("never built")
        if not found and not foreseen:
            known = self.remembered(key)
            return some(known.faults) if known and known.faults else "its key changed"
        return "; ".join(found)
