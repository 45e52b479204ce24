"""Decides, before a build, which tasks the shared cache answers and which of them need not be downloaded.

A task's outputs stay in the cache only if every task that reads them is answered too. That is settled here,
downloads and all, so a build never finds halfway that an input it had counted on is damaged.
"""

import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from htpforge.engine.keys.freshness import Judge
from htpforge.engine.keys.sources import Progress
from htpforge.engine.keys.task_key import Recipe, Recipes, digest
from htpforge.engine.store.store import Outputs, Store
from htpforge.pipeline.model import Plan, Task
from htpforge.team.cache import SharedCache, in_parallel
from htpforge.team.settings import Settings

_DELIVERED = ("htp_compile", "verify", "release")  # What a build is for, whatever reads it.


def read_by(task: Task, plan: Plan) -> set[str]:
    """The tasks whose files a task may read. A command can take those of its `needs` from artifacts/."""
    linked = {link["task"] for link in task.all_links()}
    return linked if plan.stages[task.stage]["uses"] else linked.union(task.needs)


class Survey:
    def __init__(self, judge: Judge, cache: SharedCache, selected: list[Task], named: Iterable[str]) -> None:
        self.judge = judge
        self.cache = cache
        self.selected = selected
        self.recipes = Recipes(judge.plan, judge.recipes.sources)
        self.shared: dict[str, Outputs] = {}  # By task: answered by the cache, and not yet downloaded.
        self.damaged: set[str] = set()  # Keys whose blobs could not be had.
        self._records: dict[str, Outputs | None] = {}
        read = {name for task in selected for name in read_by(task, judge.plan)}
        self._wanted = set(named) | {
            task.name
            for task in selected
            if task.name not in read or judge.plan.stages[task.stage]["uses"] in _DELIVERED
        }

    def _mark(self, key: str, outputs: Outputs) -> str:
        return digest([self.cache.settings.url, key, sorted(outputs.items())])

    def note_shared(self, recipe: Recipe, outputs: Outputs) -> None:
        """Remember that the cache has these, so that a run with nothing to do need not ask it."""
        self.judge.memory.lookups[f"shared {recipe.task.name}"] = self._mark(recipe.key, outputs)

    def is_shared(self, recipe: Recipe, outputs: Outputs) -> bool:
        return self.judge.memory.lookups.get(f"shared {recipe.task.name}") == self._mark(recipe.key, outputs)

    def record(self, recipe: Recipe) -> Outputs | None:
        """What the cache has for a key. It is asked again about a miss, which a colleague may have filled."""
        if recipe.key not in self.damaged and not self._records.get(recipe.key):
            self._records[recipe.key] = self.cache.read_record(
                recipe.key, recipe.task.outputs, recipe.task.name
            )
        if (outputs := self._records.get(recipe.key)) is not None:
            self.note_shared(recipe, outputs)
        return outputs

    def download(self, recipe: Recipe, outputs: Outputs, warn: Callable[[str], None]) -> bool:
        """Make the local store answer for a key."""
        task = recipe.task
        if self.cache.fetch(outputs.values()):
            self.judge.store.write_record(recipe.key, outputs, task.stage)
            return True
        if self.cache.readable and recipe.key not in self.damaged:
            warn(f"The {self.cache.name} has a damaged or missing file of {task.name}. It is built anew.")
        self.damaged.add(recipe.key)
        self._records.pop(recipe.key, None)
        self.judge.memory.lookups.pop(f"shared {task.name}", None)
        return False

    def _answer(self, recipe: Recipe) -> bool:
        """Whether this machine knows the task's outputs without asking the cache."""
        judge, name = self.judge, recipe.task.name
        past = judge.remembered(recipe)
        known = past if past and not past.faults else judge.recorded(recipe)
        if known and (not known.faults or all(map(judge.store.has, known.outputs.values()))):
            self.recipes.outputs[name] = known.outputs
        elif past and self.is_shared(recipe, past.outputs):
            self.recipes.outputs[name] = self.shared[name] = past.outputs
        return name in self.recipes.outputs

    def look_up(self, progress_of: Callable[[str], Progress | None]) -> None:
        """Follow records from the sources down, as far as they go. It downloads no blob."""
        pending = [task for task in self.selected if not self.judge.redo(task.name)]
        while pending:
            asked, later = [], []
            for task in pending:
                if not all(need in self.recipes.outputs for need in task.needs):
                    later.append(task)
                    continue
                try:
                    recipe = self.recipes.of(task, progress_of(task.name))
                except Exception:  # The build reports it.
                    continue
                if not self._answer(recipe):
                    asked.append(recipe)
            found = {r.task.name: o for r, o in zip(asked, in_parallel(self.record, asked), strict=True)}
            hits = {name: outputs for name, outputs in found.items() if outputs is not None}
            self.shared |= hits
            self.recipes.outputs |= hits
            pending = later if hits else []

    def needed(self) -> list[str]:
        """Those of `shared` that were asked for, or that a task which may have to run reads."""
        wanted = set(self._wanted)
        open_: set[str] = set()  # Tasks that may have to run.
        for task in self.selected:
            answered = (
                task.name in self.recipes.outputs and self.recipes.made[task.name].key not in self.damaged
            )
            if not answered or not open_.isdisjoint(task.needs):
                open_.add(task.name)
                wanted |= read_by(task, self.judge.plan) | {task.name}
        return [name for name in self.shared if name in wanted or not self.shared[name]]

    def download_needed(self, warn: Callable[[str], None]) -> None:
        """What is left in `shared` afterwards stays in the cache."""
        while names := self.needed():
            taken = [(self.recipes.made[name], self.shared.pop(name)) for name in names]
            in_parallel(lambda pair: self.download(*pair, warn), taken)

    def was_left(self, name: str) -> bool:
        """Whether the last run already left these very outputs in the cache."""
        past, recipe = self.judge.memory.tasks.get(name, {}), self.recipes.made[name]
        same = past.get("key") == recipe.key and past.get("outputs") == self.shared[name]
        return same and not (self.judge.artifacts.root / recipe.task.folder).exists()


def foresee(judge: Judge, settings: Settings, tasks: list[Task]) -> dict[str, tuple[Outputs, str]]:
    """For each task that the cache answers: its outputs, and why it would be restored, or "" if not."""

    def warn(text: str) -> None:
        print(f"warning: {text}", file=sys.stderr)

    with tempfile.TemporaryDirectory() as scratch:
        survey = Survey(judge, SharedCache(settings, Store(Path(scratch)), warn), tasks, ())
        survey.look_up(lambda name: None)
    reasons = {name: "" if survey.was_left(name) else "it is in the shared cache" for name in survey.shared}
    reasons |= {
        name: f"it is in the shared cache, and `doit {name}` downloads it" for name in survey.needed()
    }
    return {name: (outputs, reasons[name]) for name, outputs in survey.shared.items()}
