"""Runs tasks on the workers of a Dask scheduler. Only remote jobs, logs and hashes pass through Dask."""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from htpforge.api import Progress
from htpforge.engine.execute.executor import CutShortError, StageError
from htpforge.engine.keys.reads import CHANGING, UNOBSERVED
from htpforge.engine.keys.task_key import TaskKey, TaskKeys, digest
from htpforge.engine.store.store import NotStoredError, Record, parse_records
from htpforge.errors import UserError
from htpforge.team.cache import SharedCache
from htpforge.team.remote_job import Packed, is_in_repo, pack
from htpforge.team.secrets import public, scrub
from htpforge.team.settings import SCHEDULER
from htpforge.team.slots import POLL, Slot, SlotPool, Worker
from htpforge.team.toolchain import other_program
from htpforge.team.worker import PROTOCOL, TOPIC, Reply, run_remote_job

_ATTEMPTS = 3  # Workers that one task may lose: it may be what kills them.
_ROUNDS = 12  # How often a task is started to learn which files it reads.


class Farm:
    """Whatever is wrong with the farm as a whole, the build goes on on this machine, with a warning."""

    def __init__(
        self, cache: SharedCache, keys: TaskKeys, local_jobs: int, warn: Callable[[str], None]
    ) -> None:
        self.cache = cache
        self.keys = keys
        self._warn = warn
        self._address = cache.settings.scheduler
        self._ranks = {name: rank for rank, name in enumerate(keys.plan.tasks)}
        self._slots = SlotPool(self._look, local_jobs)
        self._prefix = f"htpforge-{os.urandom(6).hex()}"
        self._serial = itertools.count()
        self._packed: dict[str, Packed] = {}
        self._reads: dict[str, set[str]] = {}  # By stage: what its tasks are known to read.
        self._progress: dict[str, Progress] = {}
        self._refused: dict[tuple[str, str], str] = {}  # By a worker's address and a toolchain's digest.
        self._unfit: set[str] = set()  # Addresses of workers that cannot do their part.
        self._client: Any = None
        self._usable = True
        self._connect()
        self._manned = time.monotonic()

    def _connect(self) -> None:
        try:
            import dask
            import distributed
        except ImportError:
            fix = f"Run `pip install 'htpforge[farm]'`, or set {SCHEDULER}=off."
            raise UserError(f"{SCHEDULER} is set, but Dask is not installed.", fix) from None
        for library in ("distributed", "tornado", "asyncio"):  # They log each lost connection as a traceback.
            logging.getLogger(library).setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", module="distributed")
        self._patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        try:
            self._client = distributed.Client(self._address, name=self._prefix, set_as_default=False)
            self._client.subscribe_topic(TOPIC, self._on_progress)
        except Exception as error:
            self._give_up(f"cannot be reached: {error.__cause__ or error}")

    def _give_up(self, cause: str) -> None:
        if self._usable:
            self._usable = False
            cause = scrub(" ".join(cause.split()), self._address).rstrip(".")
            self._warn(f"The scheduler {public(self._address)} {cause}. Building on this machine.")

    def _on_progress(self, event: tuple[float, dict[str, Any]]) -> None:
        if progress := self._progress.get(event[1]["key"]):
            progress(*event[1]["progress"])

    def _look(self) -> list[Worker]:
        if not self._usable:
            return []
        try:
            scheduler = self._client.scheduler
            found = self._client.sync(scheduler.identity, n_workers=-1, callback_timeout=self._patience)
            busy = self._client.sync(scheduler.processing, callback_timeout=self._patience)
        except Exception:
            self._give_up("was lost")
            return []
        workers = []
        for address, info in found["workers"].items():
            theirs = sum(self._prefix not in str(key) for key in busy.get(address, ()))
            workers.append(Worker(address, str(info["name"]), info["nthreads"] - theirs))
        if workers:
            self._manned = time.monotonic()
        elif time.monotonic() - self._manned > self._patience:
            self._give_up(f"has had no worker for {self._patience:g} s")
        else:
            self._warn(f"The scheduler {public(self._address)} has no worker. Waiting for one.")
        return workers

    def _pack(self, key: TaskKey, reads: Iterable[str]) -> Packed:
        known = self._reads[key.task.stage] = self._reads.get(key.task.stage, set()).union(reads)
        self._packed[key.task.name] = pack(key, self.keys, sorted(known))
        return self._packed[key.task.name]

    def _toolchain(self, key: TaskKey) -> str:
        """A command's programs are known only once it has run, so a refusal holds for its stage alone."""
        return digest(
            [self._packed[key.task.name].remote_job["toolchain"], key.task.command and key.task.stage]
        )

    def _misread(self, key: TaskKey, reply: Reply) -> list[str]:
        """What the task found there that is otherwise here. Other programs make the reply a refusal."""
        checker, search = self.keys.sources.checker, key.env.get("PATH")
        reads = {read: state for read, state in reply.get("reads", {}).items() if state != CHANGING}
        checker.forget()
        differing = list(checker.differing(reads, search))
        programs = [read for read in differing if read.startswith("program ")]
        if programs and not any(map(is_in_repo, differing)):
            reply["refused"] = [other_program(r[8:], reads[r], checker.state(r, search)) for r in programs]
            return []
        if not differing and "failed" in reply and (UNOBSERVED in reads or "../" in str(key.task.command)):
            return [UNOBSERVED]  # It may have missed a file that no read names.
        return differing

    def slot_for(self, key: TaskKey) -> contextlib.AbstractContextManager[Slot]:
        """Wait for a worker that may run a task, or for this machine if that is where it must run."""
        task = key.task
        if self.keys.plan.stages[task.stage]["local"]:
            return self._slots.slot(self._ranks[task.name], lambda workers: None)
        past = self.keys.sources.memory.tasks.get(task.name, {}).get("reads", {})
        packed = self._pack(key, past)
        if packed.bound:
            self._warn(f"{task.stage} runs on this machine: {packed.bound}.")
        toolchain = self._toolchain(key)

        def choose(workers: list[Worker]) -> list[Worker] | None:
            if packed.bound or not self._usable or not self.cache.writable:
                return None
            fit = [worker for worker in workers if worker.address not in self._unfit]
            refusals = [self._refused.get((worker.address, toolchain)) for worker in fit]
            if workers and not fit:
                return None
            if fit and all(refusals):
                raise UserError(
                    "\n  ".join(["no worker has its toolchain:", *map(str, refusals)]),
                    f"Install there what this machine has, give it `local: true`, or set {SCHEDULER}=off.",
                )
            return [worker for worker, refusal in zip(fit, refusals, strict=True) if not refusal]

        return self._slots.slot(self._ranks[task.name], choose)

    def _upload(self, packed: Packed, *, again: bool) -> bool:
        sources = {snapshot.ref for snapshot in packed.snapshots}
        refs = {*packed.remote_job["files"].values(), *packed.remote_job["job"]["staged"].values()} - sources
        try:
            files = self.cache.files_of(refs) | packed.source_blobs(self.cache.store)
        except NotStoredError:
            return False
        if again:
            self.cache.distrust(files)
        return self.cache.push(files)

    def _ask(self, worker: Worker, packed: Packed, progress: Progress) -> Reply | None:
        """None if the worker, or the scheduler, was lost."""
        from distributed import KilledWorker

        key = f"{self._prefix}-{next(self._serial)}"
        order = {"protocol": PROTOCOL, "key": key, "settings": self.cache.settings._asdict()}
        message = json.dumps(order | {"remote_job": packed.remote_job}).encode()
        self._progress[key] = progress
        done, future = threading.Event(), None
        try:
            future = self._client.submit(run_remote_job, message, key=key, workers=[worker.address])
            future.add_done_callback(lambda _: done.set())
            while True:
                if done.wait(POLL):
                    with contextlib.suppress(TimeoutError):  # The worker died with the reply.
                        return future.result(timeout=self._patience)
                if all(other.address != worker.address for other in self._slots.workers()):
                    return None
        except KilledWorker:
            return None
        except Exception as error:
            if future is None or future.status != "error":
                time.sleep(POLL)  # So that the next look at the scheduler is a fresh one.
                return None
            cause = scrub(f"{error.__cause__ or error}", self.cache.settings.url)
            return {"refused": [f"it or the scheduler cannot load htpforge ({cause[:200]})"]}
        finally:
            del self._progress[key]
            if future is not None:
                future.release()

    def run(self, key: TaskKey, slot: Slot, log: Path, progress: Progress) -> Record | None:
        """As an executor would. None leaves the task to this machine, where its slot then is."""
        name, lost, resent, resend = key.task.name, [], False, False
        rounds = 0
        while worker := slot.worker:
            packed = self._packed[name]
            if not self._upload(packed, again=resend):
                break
            reply, resend = self._ask(worker, packed, progress), False
            if reply and (misread := self._misread(key, reply)):
                rounds += 1
                if rounds < _ROUNDS and self._pack(key, misread).remote_job != packed.remote_job:
                    continue
                what = misread[0].partition(" ")[2]
                self._warn(f"{key.task.stage} runs on this machine: a worker cannot be given its {what}.")
                break
            if reply is None:
                if self._usable:
                    lost.append(str(worker))
                    if len(lost) == _ATTEMPTS:
                        fix = "It may need more memory than they have."
                        raise UserError(f"each worker that ran it was lost: {', '.join(lost)}.", fix)
                    self._warn(f"Worker {worker} was lost while it ran {name}, which is retried.")
            elif "refused" in reply:
                why = "; ".join(reply["refused"])
                self._refused[worker.address, self._toolchain(key)] = f"{worker}: {why}"
                self._warn(f"Worker {worker} is refused: {why}.")
            elif "damaged" in reply and not resent:
                self._warn(f"The {self.cache.name} has a damaged input of {name}. It is uploaded again.")
                resent = resend = True
            elif "log" not in reply:
                cause = reply.get(
                    "trouble", f"It does not find this machine's files in the {self.cache.name}."
                )
                self._unfit.add(worker.address)
                self._warn(f"Worker {worker} is left out. {cause}")
            elif record := self._receive(key, worker, reply, log):
                return record
            else:
                break
            slot.move()
        if slot.worker:
            slot.move(home=True)
        return None

    def _receive(self, key: TaskKey, worker: Worker, reply: Reply, log: Path) -> Record | None:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(reply["log"])
        if "os_error" in reply:
            _, text, file = reply["os_error"]
            raise CutShortError("", f"on worker {worker}: {f'{file}: ' if file else ''}{text}.")
        if "failed" in reply:
            place, message, fix, explained = reply["failed"]
            if reply["cut_short"]:
                raise CutShortError(place, message, f"{fix}\nIt ran on worker {worker}.".strip())
            if not explained:
                fix = f"{fix}\nIt ran on worker {worker}.".strip()
            raise StageError(place, message, fix, explained)
        record = next(iter(parse_records(reply["record"], key.digest)), None)
        if record and self.cache.fetch(record.outputs.values()):
            return record
        if self.cache.readable:
            self._warn(f"The {self.cache.name} has a damaged output of {key.task.name}. It is built here.")
        return None

    def close(self) -> None:
        """The workers then stop whatever they still run for this build."""
        self._usable = False
        if self._client is not None:
            with contextlib.suppress(Exception):
                self._client.close(timeout=2)
