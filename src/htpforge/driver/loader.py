"""The doit plugin. doit gives selection, order, `-n`, `list` and `clean`; its database is never used."""

import atexit
import contextlib
import functools
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from doit import doit_cmd
from doit.cmd_base import TaskLoader2
from doit.reporter import ZeroReporter

from htpforge.errors import UserError
from htpforge.pipeline.files import read_json, write_json

if TYPE_CHECKING:
    from htpforge.engine.execute.prestart import PrestartedServer

_REFUSED = {
    "ignore": "`doit ignore` would leave stale files behind. Name the stages that you want instead.",
    "strace": "`doit strace` cannot follow stages. Run `strace -f doit` instead.",
    "reset-dep": "`doit reset-dep` would pass stale files off as current. Run doit instead.",
}


def _quiet_on_interrupt(kind: type[BaseException], *details: Any, show: Any = sys.excepthook) -> None:
    """For a Ctrl-C that comes while doit is still setting up, outside any code of ours."""
    if kind is not KeyboardInterrupt:
        show(kind, *details)


sys.excepthook = _quiet_on_interrupt


class _Reporter(ZeroReporter):
    """The session reports for itself."""


def _stop(error: UserError | OSError) -> NoReturn:
    text = f"{error.filename or 'doit'}: {error.strerror or error}." if isinstance(error, OSError) else error
    print(text, file=sys.stderr)
    raise SystemExit(3)


def _interrupt(number: int, frame: object) -> None:
    for other in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(other, lambda *_: None)  # A second one must not cut the cleaning up short.
    raise KeyboardInterrupt(number)


def _around(cmd: Any, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Run a doit command inside a context. doit has no hook that also sees an interrupt."""
    execute = cmd._execute

    @functools.wraps(execute)
    def guarded(**arguments: Any) -> Any:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            with contextlib.suppress(ValueError):  # Not in the main thread.
                if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:
                    signal.signal(number, _interrupt)
        try:
            with context():
                return min(execute(**arguments) or 0, 1)  # doit gives 2 if a failure blocked a task.
        except (UserError, OSError) as error:
            _stop(error)
        except KeyboardInterrupt as interrupt:
            with contextlib.suppress(OSError):
                print("Interrupted. Finished tasks are kept.", file=sys.stderr, flush=True)
            os._exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))

    cmd._execute = guarded


class Loader(TaskLoader2):
    cmd_options = (
        {
            "name": "locked",
            "long": "locked",
            "type": bool,
            "default": False,
            "help": "fail on any drift from pipeline.lock",
        },
    )

    def setup(self, opt_values: dict[str, Any]) -> None:
        self.params = opt_values
        # Stages have processes of their own. doit's worker processes would hang it if one were killed.
        opt_values["par_type"] = "thread"
        # doit opens a database before it asks for tasks. This one has no file, and is then replaced.
        opt_values["backend"], opt_values["dep_file"] = "json", os.path.join(os.devnull, "unused")

    def load_doit_config(self) -> dict[str, Any]:
        return {"reporter": _Reporter} if self.params.get("reporter") == "console" else {}

    def load_tasks(self, cmd: Any, pos_args: list[str]) -> list[Any]:
        gc.freeze()  # What is loaded so far stays: spare a short run the time to collect it.
        atexit.register(gc.freeze)  # Nor is the rest worth collecting at the end.
        try:
            return self._load(cmd, pos_args)
        except (UserError, OSError) as error:
            _stop(error)
        except KeyboardInterrupt:
            raise SystemExit(130) from None

    def _load(self, cmd: Any, words: list[str]) -> list[Any]:
        if os.name != "posix":
            raise UserError("htpforge builds on Linux and macOS.", "On Windows, run doit in WSL 2.")
        from htpforge.engine.store.workspace import Workspace

        command = cmd.get_name()
        if command in _REFUSED:
            raise UserError(_REFUSED[command])
        if self.params.get("single"):
            raise UserError(
                "`doit --single` would build from stale inputs.", "Tasks that are current cost nothing."
            )
        self.workspace = Workspace(Path.cwd())
        self._prestarted: PrestartedServer | None = None
        try:
            overrides = dict(doit_cmd._CMDLINE_VARS or {})
            self.plan = self.workspace.plan(overrides, self._start_early if command == "run" else None)
        except UserError:
            from htpforge.engine.session import LAST_RUN

            report = self.workspace.root / LAST_RUN
            if command == "run" and report.exists():  # It must not pass for the report of this run.
                with contextlib.suppress(OSError):
                    write_json(report, read_json(report) | {"version": 1, "tasks": {}})
            raise
        from htpforge.driver.doit_tasks import DoitTasks  # Not sooner: a fork server may be waiting to start.

        doit_tasks = cmd.dep_manager = DoitTasks(self.workspace, self.plan)
        if command in ("run", "clean", "forget"):
            # Through the plan's own matching, so that an unknown name gets a "did you mean".
            names = [name for word in cmd.sel_tasks or () for name in self.plan.match(word)]
            if command != "clean":
                cmd.sel_tasks = names or list(self.plan.tasks)
            sys.setrecursionlimit(max(sys.getrecursionlimit(), 4 * len(self.plan.tasks)))  # For doit's clean.
            self._session: Any = self._session_type(names) if command == "run" else None
            _around(cmd, lambda: self._run(doit_tasks, names) if command == "run" else self._alone())
        return doit_tasks.tasks()

    def _start_early(self, pipeline: bytes) -> None:
        """A new plan most often means that stages will run."""
        from htpforge.engine.execute.prestart import PrestartedServer, is_worth_it

        if is_worth_it(pipeline):
            self._prestarted = PrestartedServer(self.workspace.root, pipeline)

    def _session_type(self, names: list[str]) -> Any:
        from htpforge.engine.session import Session
        from htpforge.team.settings import read_settings

        settings, params = read_settings(self.plan, self.workspace.root), self.params
        if settings is None:
            return Session
        from htpforge.team.session import FARM_THREADS, TeamSession

        jobs = params["num_process"]
        if settings.scheduler and not jobs:
            params["num_process"] = min(len(self.plan.tasks), FARM_THREADS)
        return functools.partial(
            TeamSession, settings=settings, named=names, local_jobs=jobs or 1, keep_going=params["continue"]
        )

    @contextlib.contextmanager
    def _alone(self) -> Iterator[Any]:
        """One doit at a time changes a repo. The second then finds the first one's work done."""
        from htpforge.engine.store.locks import BUILDING, lock_on

        root = self.workspace.root
        if os.environ.get(BUILDING) == str(root):
            raise UserError("A stage cannot run doit in its own repo.", "Use needs to order stages.")
        note = functools.partial(print, "Waiting for another doit in this repo.", file=sys.stderr, flush=True)
        early = self._prestarted
        try:
            with lock_on(root, note, descriptor=early.folder if early else None) as descriptor:
                yield descriptor
        finally:
            if early:
                early.cancel()

    @contextlib.contextmanager
    def _run(self, doit_tasks: Any, names: list[str]) -> Iterator[None]:
        from htpforge.engine.display import Display
        from htpforge.engine.store.store import Store

        workspace, params = self.workspace, self.params
        selected = self.plan.upstream(names or self.plan.tasks)
        out = sys.stdout if params["reporter"] is _Reporter else None
        display = Display(out, workspace.shown, show_logs=params.get("verbosity") == 2)
        display.total = len(selected)
        store = Store(workspace.store_folder)
        with (
            self._alone() as lock,
            store.in_use(lambda: display.warn("Waiting for `htpforge cache` to finish.")),
        ):
            doit_tasks.session = self._session(
                workspace,
                self.plan,
                store,
                display,
                force=params["always"],
                repo_lock=lock,
                prestarted=self._prestarted,
            )
            with doit_tasks.session.running(selected, locked=params["locked"]):
                yield
