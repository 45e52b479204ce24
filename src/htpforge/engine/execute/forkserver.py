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

from htpforge.allocator import NO_THREAD_CACHE, keep_freed_memory
from htpforge.engine.execute.ahead import Ahead
from htpforge.engine.execute.preload import FIRST, needed_now, needed_soon, preload
from htpforge.engine.execute.python_hook import sitecustomize
from htpforge.engine.execute.tracer import Tracer, prctl

_USUAL_GC = gc.get_threshold()
_RARE_GC = 50_000  # Imports and graph passes make many objects that last, and scanning them gains nothing.
_LONGEST_ARGUMENT = 100_000  # Linux takes 128 KiB. A command that gathers many inputs can pass that.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
            if int(status.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(pid))
    return found


def _kill_children() -> None:
    """Descendants that left a stage's process group become our children as their parents die."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in _children():
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)
                os.waitpid(-1, 0)


class _Server:
    def __init__(self, held: list[int]) -> None:
        self.tracer = Tracer.start()
        self.ahead = Ahead(())
        self.events = os.dup(1)
        os.dup2(2, 1)  # Whatever an import prints must not be taken for an event.
        self.woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        self.nothing = os.open(os.devnull, os.O_RDONLY)
        self.private = [self.woken, waker, *held]
        for descriptor in held:
            os.set_inheritable(descriptor, False)

    def send(self, **event: Any) -> None:
        data = f"\n{json.dumps(event)}\n".encode()  # A stage that was killed may have left half a line.
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(self.events, data) :]

    def _start(self, order: dict[str, Any], log: int) -> int:
        changes = dict(order["env"])
        if self.tracer:
            hook, search = os.path.dirname(sitecustomize.__file__), (os.environ | changes).get("PYTHONPATH")
            changes |= {"PYTHONPATH": f"{hook}:{search}" if search else hook, sitecustomize.ROOT: os.getcwd()}
        if "shell" in order:
            command = ["sh", "-e", "-c", order["shell"]]
            if len(os.fsencode(order["shell"])) > _LONGEST_ARGUMENT:
                command[2:] = [f"{order['scratch'][0]}.sh"]
                with open(command[2], "wb") as script:
                    script.write(os.fsencode(order["shell"]))
        else:
            from htpforge.engine.execute.child import run_stage
            from htpforge.pipeline.stage_types import built_in_types

            is_built_in = order["job"]["uses"] in built_in_types()
            self.ahead.finish(f"htpforge.stages.{order['job']['uses']}")
            self.ahead.check(file for code in order["job"]["code"] for file in code["files"].values())
        gc.freeze()
        if pid := self.tracer.fork(order["scope"]) if self.tracer else os.fork():
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            return pid
        try:
            os.setpgid(0, 0)
            for source, target in ((self.nothing, 0), (log, 1), (log, 2)):
                os.dup2(source, target)
            for name, value in changes.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})
            if "shell" in order:
                for number in (signal.SIGPIPE, signal.SIGXFSZ):
                    signal.signal(number, signal.SIG_DFL)
                os.execv("/bin/sh", command)
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            for descriptor in self.private:
                os.close(descriptor)
            if self.tracer:
                sitecustomize.install(os.getcwd())
            if not is_built_in:  # Its cycles may hold large arrays.
                gc.set_threshold(*_USUAL_GC)
            os._exit(run_stage(order["job"], order["outputs"], self.send))
        except OSError as error:
            self.send(os_error=[error.errno, error.strerror, error.filename])
        finally:
            os._exit(1)

    def close(self) -> None:
        """Later stages are not observed."""
        if self.tracer:
            self.tracer.close()
            self.tracer = None
        _kill_children()

    def _finish(self, pid: int) -> dict[str, Any]:
        """Leave nothing of a stage running, and give what it was seen to use."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        if self.tracer and (seen := self.tracer.report()):  # It has killed the rest.
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            return seen
        self.close()
        return {}

    def _wait(self, pid: int, timeout: float | None, chores: list[str]) -> dict[str, Any] | None:
        """How the stage ended, or None if the build has gone. Meanwhile it imports ahead, then `chores`."""
        deadline, is_busy = None if timeout is None else time.monotonic() + timeout, True
        while True:
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                return {"exit": os.waitstatus_to_exitcode(status)}
            left = None if deadline is None else min(max(deadline - time.monotonic(), 0), 3600)
            ready = select.select([0, self.woken], [], [], 0 if is_busy else left)[0]
            if 0 in ready or (ready and set(os.read(self.woken, 4096)) != {signal.SIGCHLD}):
                return None
            if deadline is not None and time.monotonic() >= deadline and not ready:
                return {"exit": None}
            if ready or self.ahead.step():
                continue
            if chores:
                preload(chores.pop(0))
            else:
                is_busy = False

    def prepare(self, stages: list[str]) -> None:
        """Import what these modules of built-in stages need, until the first order comes."""
        for module in (*needed_now(FIRST), "htpforge.engine.execute.child"):
            preload(module)
        self.ahead = Ahead(stages)
        while not select.select([0], [], [], 0)[0] and self.ahead.step():
            pass

    def serve(self) -> None:
        for line in sys.stdin.buffer:
            if not line.endswith(b"\n"):
                return
            order = json.loads(line)
            for module in needed_now(order["libraries"]):
                preload(module)

            if "scope" not in order:
                self.close()
            try:
                with open(order["log"], "ab" if order.get("append") else "wb") as log:
                    pid = self._start(order, log.fileno())
            except OSError as error:
                self.send(exit=1, os_error=[error.errno, error.strerror, error.filename])
                continue
            try:
                self.send(started=pid)
                ending = self._wait(pid, order["timeout"], needed_soon(order["libraries"]))
            finally:
                seen = self._finish(pid)
            if ending is None:
                for folder in order["scratch"]:
                    shutil.rmtree(folder, ignore_errors=True)
                return
            self.send(**ending, seen=seen)


if __name__ == "__main__":
    os.umask(0o022)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    keep_freed_memory()
    for name, _ in NO_THREAD_CACHE.items() & os.environ.items():  # Not for the programs that stages start.
        del os.environ[name]
    gc.set_threshold(_RARE_GC)
    held, stages = json.loads(sys.argv[1])
    server = _Server(held)
    if stages is not None:
        server.prepare(stages)
    server.serve()
    server.close()
    os._exit(0)
