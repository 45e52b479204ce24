"""Presents a plan to doit: as its tasks, and in place of its database."""

import functools
from typing import Any

from doit.action import BaseAction
from doit.dependency import DependencyStatus
from doit.exceptions import TaskFailed
from doit.task import Task as DoitTask

from htpforge.engine.keys.freshness import Freshness
from htpforge.engine.session import Session
from htpforge.engine.store.store import Store
from htpforge.engine.store.workspace import Workspace
from htpforge.pipeline.model import Plan, folder_of


class _Build(BaseAction):
    out = err = result = None

    def __init__(self, doit_tasks: "DoitTasks", name: str) -> None:
        self.doit_tasks = doit_tasks
        self.name = name
        self.values: dict[str, Any] = {}

    def execute(self, out: Any = None, err: Any = None) -> TaskFailed | None:
        session = self.doit_tasks.session
        assert session is not None
        if session.build(self.name):
            return None
        return TaskFailed(
            session.results[self.name].reason if self.name in session.results else "interrupted"
        )


class _Task(DoitTask):
    doit_tasks: "DoitTasks"

    def clean(self, outstream: Any, dryrun: bool) -> None:
        self.doit_tasks.clean(self.name, outstream, dryrun)


class DoitTasks:
    """Has those methods of doit's `Dependency` that its commands call."""

    def __init__(self, workspace: Workspace, plan: Plan) -> None:
        self.workspace = workspace
        self.plan = plan
        self.session: Session | None = None  # Set for `doit run` only.

    @functools.cached_property
    def _freshness(self) -> Freshness:
        return Freshness(self.workspace, self.plan, Store(self.workspace.store_folder))

    @functools.cached_property
    def _outdated(self) -> dict[str, str]:
        from htpforge.driver.dry_run import UP_TO_DATE, forecast

        found = forecast(self._freshness, self.plan.tasks.values())
        return {name: reason for name, action, reason in found if action != UP_TO_DATE}

    def tasks(self) -> list[DoitTask]:
        found = []
        for stage, names in self.plan.variants.items():
            doc = self.plan.stages[stage]["uses"] or "run"
            if names != [stage]:
                note = f"{doc}, {len(names)} variant{'s' * (len(names) > 1)}"
                found.append(_Task(stage, None, task_dep=names, has_subtask=True, doc=note))
            for task in (self.plan.tasks[name] for name in names):
                made = _Task(task.name, [_Build(self, task.name)], task_dep=task.needs, doc=doc)
                made.subtask_of = stage if task.axes else None
                made.targets = [f"{task.folder}/{file}" for file in task.outputs.values()]
                found.append(made)
        _Task.doit_tasks = self
        return found

    def clean(self, name: str, out: Any, dry_run: bool) -> None:
        artifacts = self._freshness.artifacts
        folder = folder_of(name)
        if (self.workspace.root / folder).exists():
            out.write(f"{name} - {'would remove' if dry_run else 'removing'} {folder}\n")
            if not dry_run:
                artifacts.withdraw(folder)
                artifacts.tidy()

    def get_status(self, task: DoitTask, tasks_dict: Any, get_log: bool = False) -> DependencyStatus:
        status = DependencyStatus(get_log)
        if self.session:
            current = task.name not in self.plan.tasks or self.session.is_current(task.name)
        else:
            current = self._outdated.keys().isdisjoint(self.plan.match(task.name))
        status.status = "up-to-date" if current else "run"
        return status

    def remove(self, name: str) -> None:
        """`doit forget`: the task's next run bypasses the store."""
        if name in self.plan.tasks:
            self._freshness.memory.update(name, {"redo": "doit forget"})

    def remove_all(self) -> None:
        for name in self.plan.tasks:
            self.remove(name)

    def close(self) -> None:
        if "_freshness" in vars(self):
            self._freshness.memory.save()

    def status_is_ignore(self, task: DoitTask) -> bool:
        return False

    def get_values(self, name: str) -> dict[str, Any]:
        return {}

    def save_success(self, task: DoitTask) -> None:
        """The session has already recorded it."""

    def remove_success(self, task: DoitTask) -> None:
        """The session has already recorded it."""
