"""Runs jobs on this machine: inputs out of the store, the stage under a fork server, outputs back in."""

import contextlib
import errno
import os
import signal
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from htpforge.api import Progress
from htpforge.engine.execute.client import ForkServer
from htpforge.engine.execute.job import EVIDENCE, Job, is_all_built_in
from htpforge.engine.execute.observed import NOT_OBSERVED, reads_of, scope_of
from htpforge.engine.execute.shell import render
from htpforge.engine.keys.reads import ReadChecker
from htpforge.engine.keys.task_key import PlacedError
from htpforge.engine.store.store import Reads, Record, Store, remove
from htpforge.errors import UserError
from htpforge.pipeline.model import folder_of
from htpforge.pipeline.stage_types import drop_bytecode

if TYPE_CHECKING:
    from htpforge.engine.execute.prestart import PrestartedServer


class StageError(PlacedError):
    """A stage failed. `explained` is set if it said why itself, so that its log adds little."""

    def __init__(self, place: str, message: str, fix: str = "", explained: bool = False) -> None:
        super().__init__(place, message, fix)
        self.explained = explained
        self.reads: Reads = {}  # Up to the failure.
        self.evidence: dict[str, str] = {}  # File name -> ref: what a gate has left to look at.
        self.args = (place, message, fix, explained)


class CutShortError(StageError):
    """A stage was killed, so it gave no verdict on its inputs."""


def _ending(told: dict[str, Any], job: Job) -> StageError:
    """The error for a stage that did not say why it failed."""
    what, place = ("the stage", "") if job["uses"] else ("the command", "run")
    if "exit" not in told:
        return CutShortError(place, f"the process that watched {what} was killed.", "Run doit again.")
    code = told["exit"]
    if code is None:
        message = f"{what} timed out after {job['timeout']:g} s."
        return CutShortError("timeout", message, "Raise its timeout if it needs longer.")
    number = -code if code < 0 else code - 128 if not job["uses"] else 0  # The shell's code for a signal.
    if number in list(signal.Signals):
        name = signal.Signals(number).name
        fix = "The system may have run out of memory." if name == "SIGKILL" else ""
        return CutShortError(place, f"{what} was killed by {name} ({signal.strsignal(number)}).", fix)
    return StageError(place, f"{what} failed with exit code {code}.")


def _check_space(folder: Path) -> None:
    """On a full disk a stage cannot even log why it failed, and one that succeeds may have lost writes."""
    with contextlib.suppress(FileNotFoundError):
        disk = os.statvfs(folder)
        if disk.f_blocks and not (disk.f_bavail if os.geteuid() else disk.f_bfree):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Executor:
    """Stages work in `root`. Fork servers inherit the descriptors in `held`, and their locks."""

    def __init__(
        self,
        checker: ReadChecker,
        store: Store,
        held: Iterable[int] = (),
        prestarted: "PrestartedServer | None" = None,
    ) -> None:
        self.checker = checker
        self.root = Path(checker.root)
        self.store = store
        self._held = list(held)
        self._prestarted = prestarted
        self._servers: list[ForkServer] = []
        self._idle: list[ForkServer] = []
        self._lock = threading.Lock()
        self._closed = False

    def _tell(self, order: dict[str, Any], progress: Progress) -> dict[str, Any]:
        with self._lock:
            if self._closed:
                return {}
            if not self._idle:
                early = self._prestarted and self._prestarted.take(set(order["libraries"]))
                self._servers.append(early or ForkServer(self.root, self._held))
                self._idle.append(self._servers[-1])
            server = self._idle.pop()
        told = server.run(order, progress)
        if "exit" in told and "scope" in order:
            self._idle.append(server)
        return told

    def _inputs(self, job: Job) -> contextlib.AbstractContextManager[None]:
        """A user's code gets copies, since it may write to them."""
        staged = {self.root / path: ref for path, ref in job["staged"].items()}
        if is_all_built_in(job):
            return self.store.lent(staged)
        for path, ref in staged.items():
            self.store.copy_out(ref, path)
        return contextlib.nullcontext()

    def _shell(self, job: Job, outputs: dict[str, str]) -> str:
        def words(piece: dict[str, Any]) -> list[str]:
            if "input" in piece:
                paths = [
                    p for given in job["inputs"].get(piece["input"], ()) for p in given["files"].values()
                ]
                return [f"./{path}" if path.startswith("-") else path for path in paths]
            return [outputs[piece["output"]]] if "output" in piece else piece["words"]

        try:
            return render(piece if isinstance(piece, str) else words(piece) for piece in job["command"])
        except UserError as error:
            raise PlacedError("run", error.message, error.fix) from None

    def run(self, job: Job, log: Path, progress: Progress, *, observed: bool = True) -> Record:
        """Run a job, from any thread, and leave its outputs in the store and what it printed in `log`.

        Raises StageError, OSError, or NotStoredError if one of `job["staged"]` is not to be had.
        """
        scratch, work = self.store.scratch(), self.root / job["work"]
        outputs = {name: str(scratch / file) for name, file in job["outputs"].items()}
        order: dict[str, Any] = {"log": str(log), "env": job["env"], "timeout": job["timeout"]}
        order["libraries"] = [name for code in job["code"] for name in code["libraries"] if job["uses"]]
        order |= {"scratch": [str(scratch), str(work)], "is_ours": is_all_built_in(job)}
        order |= {"job": job, "outputs": outputs} if job["uses"] else {"shell": self._shell(job, outputs)}
        if job["step"] == "judge":
            order |= {"outputs": outputs | {EVIDENCE: str(scratch / EVIDENCE)}, "append": True}
            os.makedirs(scratch / EVIDENCE)
        if observed:
            order["scope"] = scope_of(job, self.root, self.store.folder, order.get("shell", ""))
        try:
            for folder in {scratch, log.parent, *(Path(path).parent for path in outputs.values())}:
                os.makedirs(folder, exist_ok=True)
            for code in job["code"]:
                drop_bytecode(code)
            with self._inputs(job):
                told = self._tell(order, progress)
            _check_space(scratch)
            if told.get("exit") and told.get("seen", {}).get("hindered"):  # As sudo and debuggers are.
                remove(work)
                return self.run(job, log, progress, observed=False)
            reads, warnings = (
                reads_of(told.get("seen", {}), job, self.checker) if observed else ({}, [NOT_OBSERVED])
            )
            warnings += [self._familiar(text, job, scratch) for text in told.get("warnings", ())]
            if warnings and told.get("exit") == 0:
                with open(log, "a", encoding="utf-8", errors="replace") as file:
                    file.writelines(f"warning: {text}\n" for text in warnings)
            if told.get("exit") != 0:
                raise self._failure(told, job, scratch, log)
            for name, path in outputs.items():
                if not os.path.exists(path):
                    where = f"ctx.outputs[{name!r}]" if job["uses"] else f"${{outputs.{name}}}"
                    message = f"its output {name} ({job['outputs'][name]}) was not written."
                    raise StageError(f"outputs.{name}", message, f"Write it to {where}.")
            return Record(self.store.take(scratch, job["outputs"]), warnings, reads)
        except StageError as error:
            error.reads = error.reads or reads
            if error.explained and job["step"] == "judge":
                error.evidence = {file.name: self.store.add(file) for file in (scratch / EVIDENCE).iterdir()}
            raise
        except OSError as error:
            if isinstance(error.filename, str):
                error.filename = self._familiar(error.filename, job, scratch)
            raise
        finally:
            for folder in (scratch, work):
                with contextlib.suppress(OSError):
                    remove(folder)

    def _familiar(self, text: str, job: Job, scratch: Path) -> str:
        """A text with the paths that the user knows in place of scratch ones."""
        text = text.replace(f"{scratch}/{EVIDENCE}/", f"{scratch}/")
        text = text.replace(f"{scratch}/", f"{folder_of(job['task'])}/")
        text = text.replace(f"{self.root}/", "")
        for path, name in job["known_as"].items():
            text = text.replace(path, name)
        return text

    def _failure(self, told: dict[str, Any], job: Job, scratch: Path, log: Path) -> Exception:
        with contextlib.suppress(OSError):
            if 0 < log.stat().st_size < 1 << 24:
                text = self._familiar(log.read_bytes().decode(errors="surrogateescape"), job, scratch)
                with open(log, "r+b") as file:  # Not truncated first: the disk may be full.
                    file.truncate(file.write(text.encode(errors="surrogateescape")))
        if "os_error" in told:
            return OSError(*told["os_error"])
        if "error" not in told:
            return _ending(told, job)
        place, message, fix = (self._familiar(text, job, scratch) for text in told["error"])
        return StageError(place, message, fix, explained=not told.get("crashed"))

    def close(self) -> None:
        """Stop all jobs, and return when nothing of them is left."""
        with self._lock:
            self._closed = True
        for server in self._servers:
            server.dismiss()
        for server in self._servers:
            server.process.wait()
