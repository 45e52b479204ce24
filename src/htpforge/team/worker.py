"""What a Dask worker does with a job: check its toolchain, fetch its files, run it, upload its outputs."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from htpforge.api import Progress, no_progress
from htpforge.engine.execute.executor import CutShortError, Executor, StageError
from htpforge.engine.execute.job import Job
from htpforge.engine.keys.reads import ReadChecker
from htpforge.engine.keys.task_key import PlacedError
from htpforge.engine.store import maintenance
from htpforge.engine.store.content import Hasher
from htpforge.engine.store.store import NotStoredError, Store, records_json, remove
from htpforge.team.cache import SharedCache
from htpforge.team.remote_job import RemoteJob
from htpforge.team.secrets import scrub
from htpforge.team.settings import Settings
from htpforge.team.toolchain import differences

PROTOCOL = 4
TOPIC = "htpforge-progress"

_POLL = 0.25
_GRACE = 2
_LONGEST_LOG = 1 << 24
_KEPT_BYTES = 4 << 30  # A thread's store is emptied when it passes this.

Reply = dict[str, Any]
"""Has one of `record`, `failed`, `os_error`, `refused`, `damaged` and `trouble`; maybe `log`, `reads`."""


class _Bench:
    """One thread's root, store and warm stage process, kept from one job to the next."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / "root"
        self.log = folder / "log"
        self.store = Store(folder / "store")
        self.hasher = Hasher(folder / "hashes.json")
        self.root.mkdir(parents=True, exist_ok=True)
        os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask sets it for itself. Stages would inherit it.
        self.executor = Executor(ReadChecker(str(self.root), self.hasher), self.store)

    def stop(self) -> None:
        self.executor.close()
        self.executor = Executor(self.executor.checker, self.store)

    def clear(self) -> None:
        for path in [*self.root.iterdir(), self.log]:
            remove(path)
        if sum(maintenance.blob_sizes(self.store).values()) > _KEPT_BYTES:
            maintenance.prune(self.store, None, 0)

    def _declared(self, job: Job, wanted: dict[str, str]) -> Iterator[str]:
        options = {"uses": job["uses"], "options": job["options"], "hashes": str(self.folder / "tools.json")}
        probe = job.copy()
        probe["uses"], probe["options"] = str(Path(__file__).with_name("probe.py")), options
        probe["paths"], probe["functions"], probe["staged"], probe["timeout"] = [], [], {}, None
        probe["outputs"], probe["step"] = {"tools": "tools.json"}, ""
        try:
            ref = self.executor.run(probe, self.log, no_progress).outputs["tools"]
        except StageError as error:
            yield error.message.rstrip(".")
            return
        with self.store.open_blob(ref) as blob:
            found = json.load(blob)
        for name in (name for name in wanted if found.get(name) != wanted[name]):
            here, there = found.get(name, "absent"), wanted[name]
            yield f"its {name} differs" if "sha256:" in there else f"its {name} is {here}, not {there}"

    def run(
        self, remote_job: RemoteJob, settings: Settings, progress: Progress, gone: threading.Event
    ) -> Reply:
        job, toolchain = remote_job["job"], remote_job["toolchain"]
        if refused := list(differences(toolchain, job["env"].get("PATH"), self.hasher)):
            return {"refused": refused}
        warnings: list[str] = []
        cache = SharedCache(settings, self.store, warnings.append)
        if not cache.fetch([*remote_job["files"].values(), *job["staged"].values()]):
            return {"trouble": warnings[0]} if warnings else {"damaged": True}
        for path, ref in remote_job["files"].items():
            self.store.copy_out(ref, self.root / path)
        for path, target in sorted(remote_job["layout"].items()):
            with contextlib.suppress(OSError):  # What is in the way shows in the task's reads.
                place = self.root / path
                (place if target == "/" else place.parent).mkdir(parents=True, exist_ok=True)
                if not os.path.lexists(place):
                    place.symlink_to(target) if target else place.touch()
        if toolchain["declared"] and (refused := list(self._declared(job, toolchain["declared"]))):
            return {"refused": refused}
        if gone.is_set():
            return {}
        try:
            record = self.executor.run(job, self.log, progress)
        except StageError as error:
            cut_short = isinstance(error, CutShortError)
            if cut_short and error.place != "timeout":  # If the worker is going down too, that comes first.
                gone.wait(_GRACE)
            return {
                "failed": error.args,
                "cut_short": cut_short,
                "reads": error.reads,
                "log": self._read_log(),
            }
        except PlacedError as error:
            return {"failed": [error.place, error.message, error.fix, True], "cut_short": False, "log": b""}
        except OSError as error:
            return {"os_error": [error.errno, error.strerror, error.filename], "log": self._read_log()}
        if not cache.push(cache.files_of(record.outputs.values())):
            return {"trouble": warnings[0] if warnings else "Its store is damaged."}
        return {
            "record": records_json(job["key"], "", record),
            "reads": record.reads,
            "log": self._read_log(),
        }

    def _read_log(self) -> bytes:
        with contextlib.suppress(OSError), open(self.log, "rb") as file:
            file.seek(max(self.log.stat().st_size - _LONGEST_LOG, 0))
            return file.read()
        return b""


_local = threading.local()


@contextlib.contextmanager
def _watched(worker: Any, key: str, bench: _Bench) -> Iterator[threading.Event]:
    """Kill the stage when its build no longer wants it, however that ended. Dask only marks the task."""
    gone, done = threading.Event(), threading.Event()

    def watch() -> None:
        while not done.wait(_POLL):
            if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
                gone.set()
                bench.executor.close()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield gone
    finally:
        done.set()
        watcher.join()
        if gone.is_set():
            bench.stop()


def run_remote_job(message: bytes) -> Reply:
    """Never raises: Dask would log the arguments, which may hold a secret."""
    from distributed import get_worker

    order, worker = json.loads(message), get_worker()
    if order["protocol"] != PROTOCOL:
        return {"refused": ["it has another version of htpforge"]}
    settings, told = Settings(**order["settings"]), 0.0

    def progress(label: str, done: int, total: int) -> None:
        nonlocal told
        if time.monotonic() - told > 2 * _POLL:
            told = time.monotonic()
            worker.log_event(TOPIC, {"key": order["key"], "progress": [label, done, total]})

    try:
        folder = Path(worker.local_directory).resolve() / f"htpforge-{threading.get_ident():x}"
        if not hasattr(_local, "bench") or not _local.bench.root.is_dir():
            _local.bench = _Bench(folder)
        try:
            with _watched(worker, order["key"], _local.bench) as gone:
                return _local.bench.run(order["remote_job"], settings, progress, gone)
        finally:
            _local.bench.clear()
    except NotStoredError:
        return {"damaged": True}
    except Exception as error:
        return {"trouble": scrub(f"{type(error).__name__}: {error}.", settings.url)}
