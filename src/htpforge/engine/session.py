"""One run of `doit`. doit says when each task's turn has come; the session decides and does the rest."""

import contextlib
import errno
import io
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from htpforge.api import MEASUREMENT
from htpforge.engine.display import Display, Result
from htpforge.engine.keys.freshness import Freshness
from htpforge.engine.keys.lockfile import LOCK, Lock
from htpforge.engine.keys.reads import CHANGING
from htpforge.engine.keys.sources import NotDownloadedError
from htpforge.engine.keys.task_key import PlacedError, TaskKey
from htpforge.engine.store.store import NotStoredError, Record, Store
from htpforge.engine.store.workspace import Workspace
from htpforge.errors import UserError
from htpforge.pipeline.files import read_json, sweep_partials, write_json
from htpforge.pipeline.model import ARTIFACTS, Plan, Task

if TYPE_CHECKING:
    from htpforge.engine.execute.executor import Executor
    from htpforge.engine.execute.prestart import PrestartedServer

LAST_RUN = f"{ARTIFACTS}/last-run.json"


class Session:
    def __init__(
        self,
        workspace: Workspace,
        plan: Plan,
        store: Store,
        display: Display,
        *,
        force: bool,
        repo_lock: int,
        prestarted: "PrestartedServer | None" = None,
    ) -> None:
        self.workspace = workspace
        self.plan = plan
        self.store = store
        self.display = display
        self.force = force
        self.freshness = Freshness(workspace, plan, store)
        self.keys, self.memory, self.artifacts = (
            self.freshness.keys,
            self.freshness.memory,
            self.freshness.artifacts,
        )
        self.results: dict[str, Result] = {}
        self._repo_lock = repo_lock
        self._prestarted = prestarted
        self._executor: Executor | None = None
        self._starting = threading.Lock()
        self._built: set[str] = set()  # Keys that ran in this session: a forced run need not repeat them.
        self._running: dict[str, float] = {}
        self._over = False

    @contextlib.contextmanager
    def running(self, selected: list[Task], *, locked: bool = False) -> Iterator[None]:
        """Surrounds the run. However that ends, it is reported and leaves no process behind."""
        started = time.monotonic()
        self.lock = Lock(self.workspace.root, self.keys, enforced=locked)
        self.lock.check_tasks(selected)
        self.artifacts.tidy()
        for written in (LAST_RUN, LOCK):
            sweep_partials(self.workspace.root / written)
        self._withdraw_leftovers()
        for name in [name for name in self.memory.tasks if name not in self.plan.tasks]:
            del self.memory.tasks[name]
        try:
            yield
        finally:
            with self._starting:
                self._over = True
            if self._executor:
                self._executor.close()
            with self.artifacts.swapping:
                self.artifacts.tidy()
                self.lock.update(selected, self.display.warn)
                self.memory.save()
                self._report(selected, time.monotonic() - started)

    def _withdraw_leftovers(self) -> None:
        """artifacts/ itself says which of its folders are ours, and does so before any of them is written."""
        path = self.workspace.root / LAST_RUN
        last = read_json(path)
        known = [*self.memory.tasks, *(name for part in ("stages", "tasks") for name in last.get(part) or ())]
        for folder in self.artifacts.leftovers(self.plan, known):
            self.artifacts.withdraw(folder)
        if last.get("stages") != list(self.plan.stages):
            with contextlib.suppress(OSError):
                write_json(path, {"version": 1, "tasks": {}, "stages": list(self.plan.stages)})

    def is_current(self, name: str) -> bool:
        """Whether there is nothing to do for a task. Any trouble is left for `build` to report."""
        if self.force or self.freshness.redo(name):
            return False
        try:
            key = self._key(self.plan.tasks[name], download=False)
            if known := self.freshness.remembered(key):
                self.lock.check_outputs(key, known.record.outputs)
        except Exception:
            return False
        if known is None or known.faults:
            return False
        self.store.touch(key.digest)
        self._done(key, known.record, Result("up-to-date", "", 0.0))
        return True

    def build(self, name: str) -> bool:
        """Restore or run a task, from any thread. False if it failed."""
        task = self.plan.tasks[name]
        started = self._running[name] = time.monotonic()
        try:
            key = self._key(task, download=True)
            reason = "forced" if self.force else self.freshness.reason(key)
            work = self.keys.first_step(key).digest  # Gates with other keys may share a measurement.
            with self.store.claim(work, lambda: self.display.waiting(name)):
                status, record = self._restore(key) or ("ran", self._run(key, reason))
            self.lock.check_outputs(key, record.outputs)
            reason = "" if status == "up-to-date" else reason
            self._done(key, record, Result(status, reason, time.monotonic() - started))
            return True
        except Exception as error:
            if not self._over:
                self._fail(task, error, time.monotonic() - started)
            return False

    def _key(self, task: Task, *, download: bool) -> TaskKey:
        """Every task passes here once its key is known, before it is looked up."""
        key = self.keys.of(task, self.display.progress_of(task.name) if download else None)
        self.lock.check_causes(key)
        return key

    def _is_forced(self, key: TaskKey) -> bool:
        return (self.force or bool(self.freshness.redo(key.task.name))) and key.digest not in self._built

    def _restore(self, key: TaskKey) -> tuple[str, Record] | None:
        known = None if self._is_forced(key) else self.freshness.recorded(key)
        if known is None:
            return None
        self.store.touch(key.digest)
        past = self.memory.tasks.get(key.task.name, {})
        renamed = {
            fact[7:]: file for fact, file in past.get("facts", {}).items() if fact.startswith("output ")
        }
        if not known.faults and renamed in ({}, key.task.outputs):
            return "up-to-date", known.record
        try:
            self.artifacts.publish(key.task, known.record.outputs)
        except NotStoredError:
            return None
        return "restored", known.record

    def _execute(self, key: TaskKey) -> Record:
        from htpforge.engine.execute.executor import Executor
        from htpforge.engine.execute.job import make_job

        with self._starting:
            if self._over:
                raise UserError("interrupted.")
            self._executor = executor = self._executor or Executor(
                self.keys.sources.checker, self.store, [self._repo_lock], self._prestarted
            )
        name = key.task.name
        job, log = make_job(key, self.keys), self.workspace.log_path(name)
        try:
            return executor.run(job, log, self.display.progress_of(name))
        except NotStoredError:
            self._restock(key.task)
            return executor.run(job, log, self.display.progress_of(name))

    def _in_steps(self, key: TaskKey) -> Record:
        """A gate's measurement is kept whatever its verdict, and serves any thresholds."""
        step = self.keys.first_step(key)
        if step is key:
            return self._execute(key)
        measured = None if self._is_forced(key) else self._find_measurement(step)
        if measured is None:
            self.store.drop_record(step.digest)
            measured = self._execute(step)
            self._check_inputs(step, measured)
            self._keep_measurement(step, measured)
        else:
            (log := self.workspace.log_path(key.task.name)).parent.mkdir(parents=True, exist_ok=True)
            log.write_text("This was measured before, so it is only judged.\n")
        judged = self._execute(replace(key, measurement=measured.outputs[MEASUREMENT]))
        warnings = list(dict.fromkeys(measured.warnings + judged.warnings))
        return Record(judged.outputs, warnings, judged.reads | measured.reads)

    def _find_measurement(self, step: TaskKey) -> Record | None:
        record = self.keys.fitting(step, self.store.read_records(step.digest))
        self.store.touch(step.digest)
        return record if record and self.store.has(record.outputs[MEASUREMENT]) else None

    def _keep_measurement(self, step: TaskKey, record: Record) -> None:
        self.store.write_record(step.digest, record, step.task.stage)

    def _restock(self, task: Task) -> None:
        """The store has lost an input of this task. Take it back from artifacts/, where it was up to date."""
        for link in task.all_links():
            producer = self.plan.tasks[link["task"]]
            for output in link["outputs"] + link["beside"]:
                path = self.workspace.root / producer.folder / producer.outputs[output]
                if not path.exists() or self.store.add(path) != self.keys.ref(producer.name, output):
                    raise UserError(
                        f"{self.workspace.shown(path)} changed during the build.", "Run doit again."
                    )

    def _check_inputs(self, key: TaskKey, record: Record) -> None:
        """Refuse a result that may have been made from anything but what its key says."""
        changed = [path for path, snapshot in key.read.items() if not snapshot.still_holds(self.store.linked)]
        changed += [r[5:] for r, state in record.reads.items() if r.startswith("file ") and state == CHANGING]
        for need in (fact[6:] for fact in key.facts if fact.startswith("needs ")):
            if self.artifacts.faults(self.plan.tasks[need], self.keys.done[need].outputs):
                changed.append(self.plan.tasks[need].folder)
        if changed:
            message = (
                f"{self.workspace.shown(changed[0])} changed during the build, so the result was not kept."
            )
            raise UserError(message, "Run doit again. A stage must not write to its own inputs.")
        if key.doubt:
            raise UserError(f"{key.doubt}.", "The result was not kept, since it could go stale.")

    def _run(self, key: TaskKey, reason: str) -> Record:
        task = key.task
        self.display.started(task.name, reason)
        if self._is_forced(key):  # What was recorded is in doubt until this run has succeeded.
            self.store.drop_record(key.digest)
            self.memory.update(task.name, {"redo": "its forced run did not finish"})
        frozen = {
            name: self.store.add(Path(file)) if file else self.store.add_stream(io.BytesIO())
            for name, file in key.frozen.items()
        }
        record = Record(frozen, key.warnings, {}) if frozen else self._in_steps(key)
        self._check_inputs(key, record)
        self.store.write_record(key.digest, record, task.stage)
        self._built.add(key.digest)
        for snapshot in key.read.values():
            if snapshot.ref.endswith("/"):  # So that a later run can say which of its files changed.
                self.store.add_listing(snapshot.listing)
        self.artifacts.publish(task, record.outputs)
        return record

    def _done(self, key: TaskKey, record: Record, result: Result) -> None:
        """Every task that has its outputs passes here."""
        name = key.task.name
        self.keys.done[name] = record
        if result.status != "up-to-date":  # A later task may read what this one has written.
            self.keys.sources.checker.forget()
        self.memory.tasks[name] = {"key": key.digest, "facts": key.facts, **record._asdict()}  # type: ignore[typeddict-item]
        self.results[name] = result = result._replace(warnings=record.warnings)
        self.display.finished(name, result, self.workspace.log_path(name) if result.status == "ran" else None)

    def _explain(self, error: Exception) -> UserError:
        if isinstance(error, UserError):
            return error
        if isinstance(error, OSError):
            where = f"{self.workspace.shown(error.filename)}: " if error.filename else ""
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "Free some space, as `htpforge cache prune` does, and run doit again." if full else ""
            return UserError(f"{where}{error.strerror or error}.", fix)
        if isinstance(error, NotStoredError | NotDownloadedError):
            return UserError("files were removed from the store during the build.", "Run doit again.")
        from htpforge.pipeline.stage_types import describe_crash

        return UserError(f"{describe_crash(error, self.workspace.root)}.")

    def _fail(self, task: Task, error: Exception, seconds: float) -> None:
        problem = self._explain(error)
        self.results[task.name] = Result("failed", problem.message, seconds)
        if task.name in self.keys.made:
            self.memory.update(task.name, {"failed": self.keys.made[task.name].digest})
        place = self.plan.locate(task, error.place if isinstance(error, PlacedError) else "")
        explained = getattr(error, "explained", None)  # Only a stage that ran has a log.
        log = None if explained is None else self.workspace.log_path(task.name)
        self.display.failed(task.name, f"{place}: {task.name}: {problem}", log, brief=bool(explained))
        self._withdraw_after(task, error)

    def _withdraw_after(self, task: Task, error: Exception) -> None:
        """What a failed gate had let through must not look current. Other failures leave artifacts whole."""
        from htpforge.engine.execute.executor import CutShortError, StageError

        stages = self.plan.stages
        stage = stages[task.stage]
        said_no = isinstance(error, StageError) and not isinstance(error, CutShortError)
        if not (stage["gate"] or not task.outputs or (stage["product"] and said_no)):
            return
        stale = [task] if stage["gate"] else []
        stale += [other for other in self.plan.downstream(task.name) if stages[other.stage]["product"]]
        for other in stale:
            with contextlib.suppress(OSError):
                if self.artifacts.withdraw(other.folder):
                    self.display.withdrawn.append(other.folder)
        if isinstance(error, StageError) and error.evidence:
            with contextlib.suppress(OSError):
                self.artifacts.publish(replace(task, outputs={f: f for f in error.evidence}), error.evidence)

    def _report(self, selected: list[Task], seconds: float) -> None:
        results = self.results.copy()
        first = next((name for name, result in results.items() if result.status == "failed"), None)
        causes = {name: name for name, result in results.items() if result.status == "failed"}
        for task in (task for task in selected if task.name not in results):
            cause = next((causes[need] for need in task.needs if need in causes), None)
            if task.name in self._running:
                results[task.name] = Result(
                    "failed", "interrupted", time.monotonic() - self._running[task.name]
                )
            elif cause:
                causes[task.name] = cause
                results[task.name] = Result("blocked", f"{cause} failed", 0.0)
            else:
                reason = f"the build stopped when {first} failed" if first else "the build was interrupted"
                results[task.name] = Result("blocked", reason, 0.0)
        tasks = {
            t.name: results[t.name]._asdict() | {"seconds": round(results[t.name].seconds, 3)}
            for t in selected
        }
        path = self.workspace.root / LAST_RUN
        try:
            report = {"version": 1, "tasks": tasks, "stages": list(self.plan.stages)}
            write_json(path, report, indent=1 if len(tasks) < 100 else None)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(path)
            self.display.warn(f"{LAST_RUN} could not be written: {error.strerror}.")
        self.display.summary([(task, results[task.name]) for task in selected], seconds)
