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
from collections.abc import Callable
from functools import partial
from typing import Any

from htpforge.allocator import NO_THREAD_CACHE, keep_freed_memory
from htpforge.engine.execute.ahead import Ahead
from htpforge.engine.execute.ending import kill_children, leave_memory_behind, reap_children
from htpforge.engine.execute.preload import FIRST, needed_now, needed_soon, preload
from htpforge.engine.execute.python_hook import sitecustomize
from htpforge.engine.execute.standby import Order, Standby
from htpforge.engine.execute.tracer import Tracer, prctl

_USUAL_GC = gc.get_threshold()
_RARE_GC = 50_000  # Imports and graph passes make many objects that last, and scanning them gains nothing.
_LONGEST_ARGUMENT = 100_000  # Linux takes 128 KiB. A command that gathers many inputs can pass that.
_CHILD = "htpforge.engine.execute.child"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _command(order: Order) -> list[str]:
    if len(os.fsencode(order["shell"])) <= _LONGEST_ARGUMENT:
        return ["sh", "-e", "-c", order["shell"]]
    with open(path := f"{order['scratch'][0]}.sh", "wb") as script:
        script.write(os.fsencode(order["shell"]))
    return ["sh", "-e", path]


def _module_of(order: Order) -> str:
    """Its stage type's, if that is built in."""
    return f"htpforge.stages.{order['job']['uses']}" if "job" in order else ""


class _Server:
    def __init__(self, held: list[int]) -> None:
        self.tracer = Tracer.start()
        self.ahead = Ahead(())
        self._standby: Standby | None = None
        self.events = os.dup(1)
        os.dup2(2, 1)  # Whatever an import prints must not be taken for an event.
        self.woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        self.nothing = os.open(os.devnull, os.O_RDWR)
        self.private = [self.woken, waker, *held]
        for descriptor in held:
            os.set_inheritable(descriptor, False)

    def send(self, **event: Any) -> None:
        data = f"\n{json.dumps(event)}\n".encode()  # A stage that was killed may have left half a line.
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(self.events, data) :]

    def _start(self, order: Order, log: int) -> int:
        if "shell" in order:
            run = partial(self._run_command, _command(order), order, log)
        else:
            preload(_CHILD)
            run = partial(self._run_stage, order, log)
            self.ahead.finish(_module_of(order))
            self.ahead.check(file for code in order["job"]["code"] for file in code["files"].values())
        if self.tracer:
            self.tracer.expect(order["scope"])
        if standby := self._standby:
            self._standby = None
            if standby.stage != _module_of(order) or order["env"] or self.ahead.was_dropped:
                standby.dismiss()
            elif standby.wake(order):
                return standby.pid
        return self._fork(run)

    def _fork(self, run: Callable[[], int]) -> int:
        gc.freeze()
        if pid := os.fork():
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            return pid
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            for descriptor in self.private:
                os.close(descriptor)
            for target in (0, 1, 2):
                os.dup2(self.nothing, target)
            os._exit(run())
        except OSError as error:
            self.send(os_error=[error.errno, error.strerror, error.filename])
        finally:
            os._exit(1)

    def _enter(self, order: Order, log: int) -> None:
        """The first thing that a fork does for its order."""
        changes = dict(order["env"])
        if self.tracer:
            self.tracer.join()
            hook, search = os.path.dirname(sitecustomize.__file__), (os.environ | changes).get("PYTHONPATH")
            changes |= {"PYTHONPATH": f"{hook}:{search}" if search else hook, sitecustomize.ROOT: os.getcwd()}
        for target in (1, 2):
            os.dup2(log, target)
        for name, value in changes.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _run_command(self, command: list[str], order: Order, log: int) -> int:
        self._enter(order, log)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execv("/bin/sh", command)

    def _run_stage(self, order: Order, log: int) -> int:
        from htpforge.engine.execute.child import run_stage

        self._enter(order, log)
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if self.tracer:
            sitecustomize.install(os.getcwd())
        if not order["is_ours"]:  # Its cycles may hold large arrays.
            gc.set_threshold(*_USUAL_GC)
        code = run_stage(order["job"], order["outputs"], self.send)
        if order["is_ours"]:
            leave_memory_behind()
        return code

    def _stand_by(self, running: Order) -> None:
        def run(order: Order) -> int:
            return self._run_stage(order, os.open(order["log"], os.O_WRONLY | os.O_APPEND))

        if stage := self.ahead.to_warm_up(after=_module_of(running)):
            with contextlib.suppress(OSError):
                self._standby = Standby(stage, self._fork, run)

    def close(self) -> None:
        """Later stages are not observed."""
        if self._standby:
            self._standby.dismiss()
        if self.tracer:
            self.tracer.close()
        self.tracer = self._standby = None
        kill_children()

    def _finish(self, pid: int, *, is_tidy: bool) -> dict[str, Any]:
        """Leave nothing of a stage running, and give what it was seen to use."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        seen = self.tracer.report() if self.tracer else {}
        if seen or (is_tidy and not self.tracer):  # The tracer has killed the rest, or there is none.
            reap_children()
        else:
            self.close()
        return seen

    def _wait(self, pid: int, order: Order) -> dict[str, Any] | None:
        """How the stage ended, or None if the build has gone. Meanwhile it prepares for later stages."""
        chores = [partial(preload, module) for module in needed_soon(order["libraries"])]
        chores.append(partial(self._stand_by, order))
        deadline = None if order["timeout"] is None else time.monotonic() + order["timeout"]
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
            if chores and not ready and not self.ahead.step():
                chores.pop(0)()

    def prepare(self, stages: list[str]) -> None:
        """Import what these modules of built-in stages need, until the first order comes."""
        for module in (*needed_now(FIRST), _CHILD):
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
            ending = None
            try:
                self.send(started=pid)
                ending = self._wait(pid, order)
            finally:
                seen = self._finish(pid, is_tidy=order["is_ours"] and ending == {"exit": 0})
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
