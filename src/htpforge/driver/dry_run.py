"""Foresees a build without running or changing anything."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from htpforge.engine.keys.freshness import Freshness
from htpforge.engine.keys.sources import NotDownloadedError
from htpforge.errors import UserError, some
from htpforge.pipeline.model import Task
from htpforge.team.settings import read_settings

UP_TO_DATE = "up-to-date"


class Forecast(NamedTuple):
    task: str
    action: str  # up-to-date, restore, run, wait (it runs if its inputs come out changed) or fail.
    reason: str


def _foresee(freshness: Freshness, task: Task, coming: dict[str, str]) -> tuple[str, str]:
    keys = freshness.keys
    key = keys.of(task)
    stage = freshness.plan.stages[task.stage]
    read = [link["task"] for link in task.all_links()] + ([] if stage["uses"] else task.needs)
    if stage["provenance"]:
        read = [other.name for other in freshness.plan.upstream(task.needs)]
    if pending := [name for name in dict.fromkeys(read) if name not in keys.done]:
        reason = freshness.reason(key, foreseen=True)
        return ("run", reason) if reason else ("wait", f"only if the outputs of {some(pending)} change")
    if not freshness.redo(task.name):
        known = freshness.remembered(key)
        if known is None or known.faults:
            known = freshness.recorded(key)
        if known and not known.faults:
            keys.done[task.name] = known.record
            return UP_TO_DATE, ""
        if known and all(freshness.store.has(ref) for ref in known.record.outputs.values()):
            keys.done[task.name] = known.record
            return "restore", freshness.reason(key)
    if (twin := coming.setdefault(key.digest, task.name)) != task.name:
        return "restore", f"{freshness.reason(key)}; the same work as {twin}"
    return "run", freshness.reason(key)


def forecast(freshness: Freshness, tasks: Iterable[Task]) -> Iterator[Forecast]:
    """What `doit` would do with each task. They must come with all that they need, in the plan's order."""
    coming: dict[str, str] = {}
    tasks, shared = list(tasks), {}
    if settings := read_settings(freshness.plan, freshness.artifacts.root):
        from htpforge.team.prefetch import foresee

        shared = foresee(freshness, settings, tasks)
    for task in tasks:
        try:
            if task.name in shared:
                freshness.keys.of(task)
                freshness.keys.done[task.name], reason = shared[task.name]
                action = "restore" if reason else UP_TO_DATE
            else:
                action, reason = _foresee(freshness, task, coming)
        except NotDownloadedError:
            action, reason = "run", "an input is not downloaded yet"
        except UserError as error:
            action, reason = "fail", error.message
        except OSError as error:
            action, reason = "fail", f"{error.filename}: {error.strerror}."
        yield Forecast(task.name, action, reason)
