"""Decides, before a build, which tasks the shared cache answers and which of them need not be downloaded.

A task's outputs stay in the cache only if every task that reads them is answered too. That is settled here,
downloads and all, so a build never finds halfway that an input it had counted on is damaged.
"""

import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from htpforge.api import Progress
from htpforge.engine.keys.freshness import Freshness
from htpforge.engine.keys.task_key import TaskKey, TaskKeys, digest
from htpforge.engine.store.store import Record, Store
from htpforge.pipeline.model import Plan, Task
from htpforge.team.cache import SharedCache, in_parallel
from htpforge.team.settings import Settings


def read_by(task: Task, plan: Plan) -> set[str]:
    """The tasks whose files a task may read. A command can take those of its `needs` from artifacts/."""
    linked = {link["task"] for link in task.all_links()}
    return linked if plan.stages[task.stage]["uses"] else linked.union(task.needs)


class Prefetch:
    def __init__(
        self, freshness: Freshness, cache: SharedCache, selected: list[Task], named: Iterable[str]
    ) -> None:
        self.freshness = freshness
        self.cache = cache
        self.selected = selected
        self.keys = TaskKeys(freshness.plan, freshness.keys.sources)
        self.shared: dict[str, Record] = {}  # By task: answered by the cache, and not yet downloaded.
        self.damaged: set[str] = set()  # Keys whose blobs could not be had.
        self._records: dict[str, list[Record]] = {}
        read = {name for task in selected for name in read_by(task, freshness.plan)}
        self._wanted = set(named) | {
            task.name
            for task in selected
            if task.name not in read or freshness.plan.stages[task.stage]["deliverable"]
        }

    def _mark(self, key: str, record: Record) -> str:
        return digest([self.cache.settings.url, key, sorted(record.outputs.items()), record.reads])

    def note_shared(self, key: TaskKey, record: Record) -> None:
        """Remember that the cache has these, so that a run with nothing to do need not ask it."""
        self.freshness.memory.lookups[f"shared {key.task.name}"] = self._mark(key.digest, record)

    def is_shared(self, key: TaskKey, record: Record) -> bool:
        return self.freshness.memory.lookups.get(f"shared {key.task.name}") == self._mark(key.digest, record)

    def record(self, key: TaskKey) -> Record | None:
        """What the cache has for a key. It is asked again about a miss, which a colleague may have filled."""
        record = self.keys.fitting(key, self._records.get(key.digest, ()))
        if record is None and key.digest not in self.damaged:
            self._records[key.digest] = self.cache.read_records(key.digest, key.task.outputs, key.task.name)
            record = self.keys.fitting(key, self._records[key.digest])
        if record is not None:
            self.note_shared(key, record)
        return record

    def download(self, key: TaskKey, record: Record, warn: Callable[[str], None]) -> bool:
        """Make the local store answer for a key."""
        task = key.task
        if self.cache.fetch(record.outputs.values()):
            self.freshness.store.write_record(key.digest, record, task.stage)
            return True
        if self.cache.readable and key.digest not in self.damaged:
            warn(f"The {self.cache.name} has a damaged or missing file of {task.name}. It is built anew.")
        self.damaged.add(key.digest)
        self._records.pop(key.digest, None)
        self.freshness.memory.lookups.pop(f"shared {task.name}", None)
        return False

    def _answer(self, key: TaskKey) -> bool:
        """Whether this machine knows the task's outputs without asking the cache."""
        freshness, name = self.freshness, key.task.name
        past = freshness.remembered(key)
        known = past if past and not past.faults else freshness.recorded(key)
        if known and (not known.faults or all(map(freshness.store.has, known.record.outputs.values()))):
            self.keys.done[name] = known.record
        elif past and self.is_shared(key, past.record):
            self.keys.done[name] = self.shared[name] = past.record
        return name in self.keys.done

    def look_up(self, progress_of: Callable[[str], Progress | None]) -> None:
        """Follow records from the sources down, as far as they go. It downloads no blob."""
        pending = [task for task in self.selected if not self.freshness.redo(task.name)]
        while pending:
            asked, later = [], []
            for task in pending:
                if not all(need in self.keys.done for need in task.needs):
                    later.append(task)
                    continue
                try:
                    key = self.keys.of(task, progress_of(task.name))
                except Exception:  # The build reports it.
                    continue
                if not self._answer(key):
                    asked.append(key)
            found = {r.task.name: o for r, o in zip(asked, in_parallel(self.record, asked), strict=True)}
            hits = {name: record for name, record in found.items() if record is not None}
            self.shared |= hits
            self.keys.done |= hits
            pending = later if hits else []

    def needed(self) -> list[str]:
        """Those of `shared` that were asked for, or that a task which may have to run reads."""
        wanted = set(self._wanted)
        open_: set[str] = set()  # Tasks that may have to run.
        for task in self.selected:
            answered = task.name in self.keys.done and self.keys.made[task.name].digest not in self.damaged
            if not answered or not open_.isdisjoint(task.needs):
                open_.add(task.name)
                wanted |= read_by(task, self.freshness.plan) | {task.name}
        return [name for name in self.shared if name in wanted or not self.shared[name].outputs]

    def download_needed(self, warn: Callable[[str], None]) -> None:
        """What is left in `shared` afterwards stays in the cache."""
        while names := self.needed():
            taken = [(self.keys.made[name], self.shared.pop(name)) for name in names]
            in_parallel(lambda pair: self.download(*pair, warn), taken)

    def was_left(self, name: str) -> bool:
        """Whether the last run already left these very outputs in the cache."""
        past, key = self.freshness.memory.tasks.get(name, {}), self.keys.made[name]
        same = past.get("key") == key.digest and past.get("outputs") == self.shared[name].outputs
        return same and not (self.freshness.artifacts.root / key.task.folder).exists()


def foresee(freshness: Freshness, settings: Settings, tasks: list[Task]) -> dict[str, tuple[Record, str]]:
    """For each task that the cache answers: its record, and why it would be restored, or "" if not."""

    def warn(text: str) -> None:
        print(f"warning: {text}", file=sys.stderr)

    with tempfile.TemporaryDirectory() as scratch:
        prefetch = Prefetch(freshness, SharedCache(settings, Store(Path(scratch)), warn), tasks, ())
        prefetch.look_up(lambda name: None)
    reasons = {
        name: "" if prefetch.was_left(name) else "it is in the shared cache" for name in prefetch.shared
    }
    reasons |= {
        name: f"it is in the shared cache, and `doit {name}` downloads it" for name in prefetch.needed()
    }
    return {name: (record, reasons[name]) for name, record in prefetch.shared.items()}
