"""Run the QNN libraries in a child process, so that they start fresh, keep quiet and can crash safely."""

import contextlib
import ctypes
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from htpforge.errors import UserError
from htpforge.qnn.sdk import capi, library, worker

CRASH = "crash"
_DOING = {"build_id": "starting", "begin": "compiling", "compile": "compiling", "execute": "running a graph"}
_LOADER_SETTINGS = ("LD_", "QEMU_")  # Any other variable would only move what the compiler allocates.
# An empty stand-in for the top package, whose API the worker would take longer to import than its own code.
_START = """import sys
top = sys.modules["htpforge"] = type(sys)("htpforge")
top.__path__ = [{package!r}]
from {module} import serve
serve(sys.argv[1], sys.argv[2] == "1")"""

# Lines that the libraries log even when all is well.
_NOISE = re.compile(
    r"LIBNATIVE|GraphHtpSettings option|^(Starting|Completed) stage|^\[[# ]*\]|DDR bandwidth|^\w+_bytes="
    r"|Initializing HtpProvider|Performance Estimates unsupported|Cost Based unsupported"
)


class LibraryError(UserError):
    """A QNN `function` refused, or it is CRASH. `subject` has the `graph` and `node` at hand, if known."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.function = ""
        self.subject: dict[str, str] = {}
        self.reasons = ""


class Worker:
    """A process that has `native.Library`'s methods. It may be called from any thread."""

    def __init__(
        self, sdk: str | Path | None = None, *, compiles: bool = True, is_early: bool = False
    ) -> None:
        """One that `is_early` has time to fault in its heap."""
        self.folder = library.find_libraries(sdk)
        self._release = ""
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # -S spares the start-up of site-packages. The libraries look for settings in the working directory.
        package = str(Path(worker.__file__).parents[worker.__name__.count(".") - 1])
        code = _START.format(package=package, module=worker.__name__)
        with _fixed_addresses() if compiles else contextlib.nullcontext():
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, str(self.folder), str(int(is_early))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd="/",
                env=library_environment(self.folder, compiles=compiles),
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def release(self) -> str:
        """The libraries' QNN version, such as `2.51.0`."""
        self._release = self._release or library.release_of(self.call("build_id"))
        return self._release

    def call(self, method: str, *arguments: Any, limit: float | None = None) -> Any:
        """Raises TimeoutError if no reply has begun after `limit` seconds."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        with self._lock:
            if requests.closed:
                raise ValueError("The QNN process has been closed.")
            try:
                pickle.dump((method, arguments), requests)
                requests.flush()
                waiting = select.poll()
                waiting.register(replies, select.POLLIN)
                if not waiting.poll(limit and min(1000 * limit, 2**31 - 1)):
                    self._process.kill()
                    raise TimeoutError(f"the QNN library took more than {limit:g} s")
                status, value = pickle.load(replies)
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                raise self._crash(method) from None
        if status != "done":
            raise _error(status, value)
        return value

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                if stream:
                    stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _crash(self, method: str) -> UserError:
        code = self._process.wait()
        self._log.seek(0)
        last = reasons_in(self._log.read().decode(errors="replace").splitlines()[-6:])
        doing = _DOING.get(method, "loading a binary")
        message = f"The QNN library crashed ({describe_exit(code)}) while {doing}."
        message += f" Its last words:\n{last}" if last else ""
        if code == -signal.SIGKILL:
            return UserError(message, "It was killed, perhaps for want of memory. Run fewer tasks at once.")
        error = LibraryError(message, "Check that the files are whole, or try another QNN version.")
        error.function, error.reasons = CRASH, message
        return error


_started_ahead: list[Worker] = []


def start_ahead() -> None:
    """Load the wheel's libraries in a worker, which `fresh_worker` then gives."""
    early = Worker(is_early=True)
    early.release()
    _started_ahead.append(early)


def fresh_worker(sdk: str | Path | None) -> Worker:
    """One that was asked for its release at most."""
    return _started_ahead.pop() if _started_ahead and sdk is None else Worker(sdk)


def library_environment(folder: Path, *, compiles: bool = True) -> dict[str, str]:
    """The libraries find their own companions first, and no stray setting or locale reaches them."""
    inherited = {name: value for name, value in os.environ.items() if name != "LIBNATIVE_CONFIG"}
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    if compiles:  # The compiler pads some constants with what malloc gave it, so that must be zeros.
        inherited = {name: value for name, value in inherited.items() if name.startswith(_LOADER_SETTINGS)}
        inherited["GLIBC_TUNABLES"] = "glibc.malloc.perturb=255:glibc.malloc.tcache_count=0"
    return {**inherited, "LD_LIBRARY_PATH": search, "LC_ALL": "C", "ORT_DISABLE_TELEMETRY": "1"}


@contextlib.contextmanager
def _fixed_addresses() -> Iterator[None]:
    """For a process started here, where the system allows it. How the compiler pads some constants depends on
    where they lie in memory."""
    personality, ask, no_randomize = ctypes.CDLL(None).personality, 0xFFFFFFFF, 0x40000
    before = personality(ask)
    personality(before | no_randomize)
    try:
        yield
    finally:
        personality(before)


def describe_exit(code: int) -> str:
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"


def reasons_in(messages: list[str], limit: int = 12) -> str:
    """The library's log without its noise and repeats, indented."""
    lines = [re.sub(r"^\s*(<[EW]>)?\s*", "", line).strip() for text in messages for line in text.splitlines()]
    lines = [re.sub(r"^\w+\.(cc|h):\d+:+(WARNING|ERROR):", "", line) for line in lines]
    kept = list(dict.fromkeys(line for line in lines if line and not _NOISE.search(line)))
    if len(kept) > limit:
        kept[limit - 3 : -2] = ["..."]
    return "\n".join(f"  {line}" for line in kept)


def _error(status: str, value: Any) -> UserError:
    if status == "refused":
        function, code, subject, messages = value
        reasons = f"{function} gave error {code}.\n{reasons_in(messages)}".strip()
        error = LibraryError(f"The QNN library refused: {reasons}")
        error.function, error.subject, error.reasons = function, subject, reasons
        return error
    if status == "layout":
        return UserError(
            f"Unknown QNN layout: {value}. htpforge knows the C layouts of QNN {capi.KNOWN_RELEASES}, and "
            "does not guess at others.",
            f"Use libraries of one of those releases (`pip install '{library.WHEEL}>=2.3,<2.8'`), or a newer "
            "htpforge.",
        )
    if status == "load":
        return UserError(
            f"The QNN libraries do not load: {value}.",
            f"Run `pip install --force-reinstall --no-deps {library.WHEEL}`. An SDK's libraries also need "
            "the system's libc++.",
        )
    return UserError(f"{value}.")
