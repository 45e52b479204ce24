"""A run of `doit` with a shared cache, and perhaps a farm."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from htpforge.engine.display import Result
from htpforge.engine.keys.task_key import TaskKey
from htpforge.engine.session import Session
from htpforge.engine.store.store import Record
from htpforge.errors import UserError
from htpforge.pipeline.model import Task
from htpforge.team.cache import SharedCache
from htpforge.team.prefetch import Prefetch, read_by
from htpforge.team.settings import Settings

if TYPE_CHECKING:
    from htpforge.team.farm import Farm
    from htpforge.team.slots import Slot

FARM_THREADS = 256
"""How many tasks doit has under way on a farm, unless -n says otherwise. Most only wait for a worker."""

_UPLOADS = 4


class _StoppedError(Exception):
    """The build stopped while a task was waiting for a worker."""


class TeamSession(Session):
    """`named` are the tasks on the command line, and `local_jobs` is how many may run here at once."""

    def __init__(
        self,
        *arguments: Any,
        settings: Settings,
        named: list[str],
        local_jobs: int,
        keep_going: bool,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self.cache = SharedCache(settings, self.store, self._warn)
        self._named = named
        self._local_jobs = local_jobs
        self._keep_going = keep_going
        self._stopping = False
        self._warned: set[str] = set()
        self._uploads = ThreadPoolExecutor(_UPLOADS)
        self._farm: Farm | None = None
        self._connecting = threading.Lock()
        self._slots: dict[str, Slot] = {}
        self._waited: dict[str, float] = {}
        self._redone: set[str] = set()  # Keys whose files in the cache are in doubt.

    def _warn(self, text: str) -> None:
        if text not in self._warned and not self._over:
            self._warned.add(text)
            self.display.warn(f"warning: {text}")

    @contextlib.contextmanager
    def running(self, selected: list[Task], *, locked: bool = False) -> Iterator[None]:
        self.prefetch = Prefetch(self.freshness, self.cache, selected, self._named)
        with super().running(selected, locked=locked):
            try:
                if not self.force:
                    self.prefetch.look_up(self.display.progress_of)
                    self.prefetch.download_needed(self._warn)
                yield
                self._uploads.shutdown()
            finally:
                self._over = True
                self._uploads.shutdown(wait=False, cancel_futures=True)
                if self._farm:
                    self._farm.close()

    def _left(self, key: TaskKey) -> Record | None:
        """A task's record, if its outputs stay in the cache."""
        record = self.prefetch.shared.get(key.task.name)
        same = record and record.outputs and self.prefetch.keys.made[key.task.name].digest == key.digest
        return self.keys.fitting(key, [record]) if record and same else None

    def is_current(self, name: str) -> bool:
        if name not in self.prefetch.shared:
            return super().is_current(name)
        try:
            key = self._key(self.plan.tasks[name], download=False)
            if not (record := self._left(key)) or not self.prefetch.was_left(name):
                return False
            self.lock.check_outputs(key, record.outputs)
        except Exception:  # `build` reports it.
            return False
        self._done(key, record, Result("up-to-date", "", 0.0))
        return True

    def _restore(self, key: TaskKey) -> tuple[str, Record] | None:
        if record := self._left(key):
            self.artifacts.withdraw(key.task.folder)  # It is from another key.
            self.display.elsewhere[key.task.name] = "(in the shared cache)"
            return "restored", record
        self.prefetch.shared.pop(key.task.name, None)
        if self._is_forced(key):
            self._redone.add(key.digest)
            return None
        if found := super()._restore(key):
            return found
        record = self.prefetch.record(key)
        if record is not None and self.prefetch.download(key, record, self._warn):
            return super()._restore(key)
        return None

    def _bring_inputs(self, task: Task) -> None:
        """The prefetch did not foresee that this task runs, as when the local store turns out damaged."""
        with self._connecting:
            for name in sorted(read_by(task, self.plan).intersection(self.prefetch.shared)):
                key, record = self.keys.made[name], self.prefetch.shared[name]
                if not self.prefetch.download(key, record, self._warn):
                    raise UserError(f"the outputs of {name} are no longer to be had.", "Run doit again.")
                self.artifacts.publish(key.task, record.outputs)
                del self.prefetch.shared[name]
                self.display.elsewhere.pop(name, None)

    def _stock(self, task: Task) -> None:
        """Uploads come from the store, which may have been pruned of what artifacts/ still has."""
        for name, ref in self.keys.done[task.name].outputs.items():
            if not self.store.has(ref):
                with contextlib.suppress(OSError):
                    self.store.add(self.workspace.root / task.folder / task.outputs[name])

    def _run(self, key: TaskKey, reason: str) -> Record:
        task = key.task
        self._bring_inputs(task)
        if not self.cache.settings.scheduler or key.frozen:
            return super()._run(key, reason)
        for name in read_by(task, self.plan):
            self._stock(self.plan.tasks[name])
        asked = time.monotonic()
        with self._connecting:
            if self._farm is None:
                from htpforge.team.farm import Farm

                self._farm = Farm(self.cache, self.keys, self._local_jobs, self._warn)
        with self._farm.slot_for(self.keys.first_step(key)) as slot:
            if self._stopping or self._over:
                raise _StoppedError
            self._slots[task.name], self._waited[task.name] = slot, time.monotonic() - asked
            try:
                return super()._run(key, f"{reason} (on {slot.worker.name})" if slot.worker else reason)
            except Exception:
                self._stopping = not self._keep_going  # Before the next task gets the slot.
                raise

    def _execute(self, key: TaskKey) -> Record:
        name = key.task.name
        if self._farm and name in self._slots and not key.measurement:  # A verdict is quick, and given here.
            log: Path = self.workspace.log_path(name)
            record = self._farm.run(key, self._slots[name], log, self.display.progress_of(name))
            if record is not None:
                return record
        return super()._execute(key)

    def _find_measurement(self, step: TaskKey) -> Record | None:
        if record := super()._find_measurement(step):
            return record
        shared = self.cache.read_records(step.digest, step.task.outputs, step.task.name)
        if (record := self.keys.fitting(step, shared)) and self.cache.fetch(record.outputs.values()):
            super()._keep_measurement(step, record)
            return record
        return None

    def _keep_measurement(self, step: TaskKey, record: Record) -> None:
        super()._keep_measurement(step, record)
        if self.cache.writable:
            self._uploads.submit(self.cache.write_record, step.digest, record, step.task.stage)

    def _done(self, key: TaskKey, record: Record, result: Result) -> None:
        seconds = result.seconds - self._waited.get(key.task.name, 0)
        super()._done(key, record, result._replace(seconds=seconds))
        ran = result.status == "ran"
        if self.cache.writable and not self._over and (ran or not self.prefetch.is_shared(key, record)):
            self._uploads.submit(self._share, key, record, ran)

    def _share(self, key: TaskKey, record: Record, ran: bool) -> None:
        """Results from before the cache was set up, or from while it was down, go up too."""
        if not ran and self.prefetch.record(key) is not None:
            return
        self._stock(key.task)
        distrusted = key.digest in self._redone or key.digest in self.prefetch.damaged
        if self.cache.write_record(key.digest, record, key.task.stage, distrusted=distrusted):
            self.prefetch.note_shared(key, record)

    def _fail(self, task: Task, error: Exception, seconds: float) -> None:
        if isinstance(error, _StoppedError):
            del self._running[task.name]  # So it is reported as blocked.
            return
        self._stopping = not self._keep_going
        super()._fail(task, error, seconds - self._waited.get(task.name, 0))
