"""A process that runs one stage at a time for a build, and outlives neither the build nor a stage.

It reads orders from stdin and writes events to stdout, each a line of JSON. When stdin ends, however the
build died, it kills the stage with all its descendants. Python stages are forks of it, so the large
libraries are imported once, and a native crash is one failed task.
"""

import contextlib
import gc
import json
import os
import select
import shutil
import signal
import sys
import time
from typing import Any

from htpforge.allocator import keep_freed_memory
from htpforge.engine.execute.preload import needed_now, needed_soon, preload

_USUAL_GC = gc.get_threshold()
_RARE_GC = 50_000  # Imports and graph passes make many objects that last, and scanning them gains nothing.
_LONGEST_ARGUMENT = 100_000  # Linux takes 128 KiB. A command that gathers many inputs can pass that.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
            if int(status.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(pid))
    return found


def _kill_all(group: int) -> None:
    """Kill a stage's process group. Descendants that left it become our children as their parents die."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in _children():
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)
                os.waitpid(-1, 0)


class _Server:
    def __init__(self, held: list[int]) -> None:
        self.events = os.dup(1)
        os.dup2(2, 1)  # Whatever an import prints must not be taken for an event.
        self.woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        self.private = [self.woken, waker, *held]
        for descriptor in held:
            os.set_inheritable(descriptor, False)

    def send(self, **event: Any) -> None:
        data = f"\n{json.dumps(event)}\n".encode()  # A stage that was killed may have left half a line.
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(self.events, data) :]

    def _start(self, order: dict[str, Any], log: int) -> int:
        env = {name: value for name, value in (dict(os.environ) | order["env"]).items() if value is not None}
        if "shell" in order:
            streams: list[Any] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
            streams += [(os.POSIX_SPAWN_DUP2, log, 1), (os.POSIX_SPAWN_DUP2, log, 2)]
            command = ["sh", "-e", "-c", order["shell"]]
            if len(os.fsencode(order["shell"])) > _LONGEST_ARGUMENT:
                command[2:] = [f"{order['scratch'][0]}.sh"]
                with open(command[2], "wb") as script:
                    script.write(os.fsencode(order["shell"]))
            reset = (signal.SIGPIPE, signal.SIGXFSZ)
            return os.posix_spawn("/bin/sh", command, env, file_actions=streams, setpgroup=0, setsigdef=reset)
        from htpforge.engine.execute.child import run_stage
        from htpforge.pipeline.stage_types import built_in_types

        gc.freeze()
        if pid := os.fork():
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            return pid
        try:
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            for descriptor in self.private:
                os.close(descriptor)
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
                os.dup2(source, target)
            for name in order["env"]:
                os.environ.pop(name, None)
            os.environ.update({name: env[name] for name in order["env"] if name in env})
            if order["job"]["uses"] not in built_in_types():  # Its cycles may hold large arrays.
                gc.set_threshold(*_USUAL_GC)
            os._exit(run_stage(order["job"], order["outputs"], self.send))
        finally:
            os._exit(1)

    def _wait(self, pid: int, timeout: float | None, chores: list[str]) -> dict[str, Any] | None:
        """How the stage ended, or None if the build has gone. Meanwhile it imports `chores`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                return {"exit": os.waitstatus_to_exitcode(status)}
            left = None if deadline is None else min(max(deadline - time.monotonic(), 0), 3600)
            ready = select.select([0, self.woken], [], [], 0 if chores else left)[0]
            if 0 in ready or (ready and set(os.read(self.woken, 4096)) != {signal.SIGCHLD}):
                return None
            if deadline is not None and time.monotonic() >= deadline and not ready:
                return {"exit": None}
            if chores and not ready:
                preload(chores.pop(0))

    def serve(self) -> None:
        for line in sys.stdin.buffer:
            if not line.endswith(b"\n"):
                return
            order = json.loads(line)
            for module in needed_now(order["libraries"]):
                preload(module)
            if "log" not in order:  # There is no stage to run yet.
                continue
            try:
                with open(order["log"], "wb") as log:
                    pid = self._start(order, log.fileno())
            except OSError as error:
                self.send(exit=1, os_error=[error.errno, error.strerror, error.filename])
                continue
            try:
                self.send(started=pid)
                ending = self._wait(pid, order["timeout"], needed_soon(order["libraries"]))
            finally:
                _kill_all(pid)
            if ending is None:
                for folder in order["scratch"]:
                    shutil.rmtree(folder, ignore_errors=True)
                return
            self.send(**ending)


if __name__ == "__main__":
    os.umask(0o022)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    keep_freed_memory()
    gc.set_threshold(_RARE_GC)
    _Server([int(descriptor) for descriptor in sys.argv[1:]]).serve()
    os._exit(0)
