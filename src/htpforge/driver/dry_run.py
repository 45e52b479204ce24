"""Foresees a build without running or changing anything."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from htpforge.engine.keys.freshness import Judge
from htpforge.engine.keys.reasons import some
from htpforge.engine.keys.sources import NotDownloadedError
from htpforge.errors import UserError
from htpforge.pipeline.model import Task
from htpforge.team.settings import read_settings

UP_TO_DATE = "up-to-date"


class Forecast(NamedTuple):
    task: str
    action: str  # up-to-date, restore, run, wait (it runs if its inputs come out changed) or fail.
    reason: str


def _foresee(judge: Judge, task: Task, coming: dict[str, str]) -> tuple[str, str]:
    recipes = judge.recipes
    recipe = recipes.of(task)
    stage = judge.plan.stages[task.stage]
    read = [link["task"] for link in task.all_links()] + ([] if stage["uses"] else task.needs)
    if stage["provenance"]:
        read = [other.name for other in judge.plan.upstream(task.needs)]
    if pending := [name for name in dict.fromkeys(read) if name not in recipes.outputs]:
        reason = judge.reason(recipe, foreseen=True)
        return ("run", reason) if reason else ("wait", f"only if the outputs of {some(pending)} change")
    if not judge.redo(task.name):
        known = judge.remembered(recipe)
        if known is None or known.faults:
            known = judge.recorded(recipe)
        if known and not known.faults:
            recipes.outputs[task.name] = known.outputs
            return UP_TO_DATE, ""
        if known and all(judge.store.has(ref) for ref in known.outputs.values()):
            recipes.outputs[task.name] = known.outputs
            return "restore", judge.reason(recipe)
    if (twin := coming.setdefault(recipe.key, task.name)) != task.name:
        return "restore", f"{judge.reason(recipe)}; the same work as {twin}"
    return "run", judge.reason(recipe)


def forecast(judge: Judge, tasks: Iterable[Task]) -> Iterator[Forecast]:
    """What `doit` would do with each task. They must come with all that they need, in the plan's order."""
    coming: dict[str, str] = {}
    tasks, shared = list(tasks), {}
    if settings := read_settings(judge.plan, judge.artifacts.root):
        from htpforge.team.prefetch import foresee

        shared = foresee(judge, settings, tasks)
    for task in tasks:
        try:
            if task.name in shared:
                judge.recipes.of(task)
                judge.recipes.outputs[task.name], reason = shared[task.name]
                action = "restore" if reason else UP_TO_DATE
            else:
                action, reason = _foresee(judge, task, coming)
        except NotDownloadedError:
            action, reason = "run", "an input is not downloaded yet"
        except UserError as error:
            action, reason = "fail", error.message
        except OSError as error:
            action, reason = "fail", f"{error.filename}: {error.strerror}."
        yield Forecast(task.name, action, reason)
