"""The plan: pipeline.yaml checked, expanded and wired. It is plain data, so that it can be kept as JSON."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from htpforge.errors import UserError, did_you_mean

PIPELINE = "pipeline.yaml"
ARTIFACTS = "artifacts"

Pointer = list[str | int]
"""The keys and indices that lead to a value inside the options."""

Piece = str | dict[str, Any]
"""Part of a command: shell text, `{"words": [...]}`, `{"input": name}` or `{"output": name}`."""


class Link(TypedDict):
    """Outputs of an upstream task that arrive as one Artifact."""

    task: str
    outputs: list[str]
    beside: list[str]  # Further outputs, which those refer to.
    axes: dict[str, str]
    stage: str
    companions: dict[str, "Link"]


class Code(TypedDict):
    """A Python file with all that it imports."""

    files: dict[str, str]  # A name that is the same on every machine -> the path on this one.
    packages: dict[str, str]  # Distribution -> version.
    libraries: list[str]  # Top-level modules that it imports from installed packages.


class Stage(TypedDict):
    """What all tasks of a stage share."""

    uses: str  # "" for a command.
    needs: list[str]
    lines: dict[str, int]  # By dotted place, such as `with.soc`; "" is the stage's own line.
    has_tools: bool
    related: list[str]  # The inputs that have a `related` hook.
    provenance: bool
    gate: bool  # Its artifacts are removed when it fails.
    unmeasured: list[str] | None  # The options and inputs that its measurement leaves out, if it has one.
    product: bool  # Not a typed intermediate: its artifacts are removed when a gate upstream fails.
    local: bool  # It never goes to a farm.
    deliverable: bool
    freezable: bool
    predictable: bool
    why_varies: str
    defaults: dict[str, Any]  # Of its options, if it is predictable.


@dataclass
class Task:
    """One variant of a stage."""

    name: str
    stage: str
    axes: dict[str, str]
    needs: list[str]
    links: dict[str, list[Link]] = field(default_factory=dict)
    sources: dict[str, list[Any]] = field(default_factory=dict)  # Paths and URLs, as written.
    outputs: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    paths: list[Pointer] = field(default_factory=list)  # The options of format `path`.
    functions: list[Pointer] = field(default_factory=list)  # The options of format `function`.
    command: list[Piece] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    env: dict[str, str | None] = field(default_factory=dict)  # None takes the caller's value.
    code: list[str] = field(default_factory=list)  # Keys of `Plan.code`.
    timeout: float | None = None
    varying: list[str] = field(default_factory=list)  # The outputs that differ from run to run.

    @property
    def folder(self) -> str:
        """Where its outputs appear, from the repo's root."""
        return folder_of(self.name)

    def all_links(self) -> list[Link]:
        """Its links, and their companions."""
        links = [link for found in self.links.values() for link in found]
        return links + [companion for link in links for companion in link["companions"].values()]


@dataclass
class Plan:
    name: str
    settings: dict[str, Any]  # The other top-level keys of the pipeline, with `vars` as overridden.
    stages: dict[str, Stage]
    tasks: dict[str, Task]  # Each comes after all that it needs.
    code: dict[str, Code]

    @cached_property
    def variants(self) -> dict[str, list[str]]:
        """The names of each stage's tasks."""
        found: dict[str, list[str]] = {stage: [] for stage in self.stages}
        for task in self.tasks.values():
            found[task.stage].append(task.name)
        return found

    def upstream(self, names: Iterable[str]) -> list[Task]:
        """These tasks and all that they need, in the plan's order."""
        wanted = set(names)
        for task in reversed(self.tasks.values()):
            if task.name in wanted:
                wanted.update(task.needs)
        return [task for task in self.tasks.values() if task.name in wanted]

    def downstream(self, name: str) -> list[Task]:
        """All tasks that need this one, however indirectly."""
        reached = {name}
        for task in self.tasks.values():
            if not reached.isdisjoint(task.needs):
                reached.add(task.name)
        return [task for task in self.tasks.values() if task.name in reached and task.name != name]

    def match(self, word: str) -> list[str]:
        """The tasks that a stage name, a task name, a pattern with `*` or an artifact's path stands for."""
        if word in self.stages:
            return self.variants[word]
        if word in self.tasks:
            return [word]
        if "*" in word:
            tasks = self.tasks.values()
            found = [t.name for t in tasks if fnmatch.filter((t.name, t.stage), word)]
        else:
            found = [t.name for t in self.tasks.values() if f"{word}/".startswith(f"{t.folder}/")]
        if word.startswith("-"):
            raise UserError(f"The option {word} comes after a task's name.", "Put options first.")
        if not found:
            hint = did_you_mean(word, [*self.stages, *self.tasks])
            raise UserError(f"{PIPELINE} has no task {word}.", hint or "`doit list --all` shows them.")
        return found

    def select(self, words: Sequence[str]) -> list[Task]:
        """The tasks that `doit WORDS` looks at."""
        if not words:
            return list(self.tasks.values())
        return self.upstream(name for word in words for name in self.match(word))

    def locate(self, task: Task, place: str = "") -> str:
        """`pipeline.yaml:LINE` of a place in the task's stage, or of the nearest place around it."""
        lines = self.stages[task.stage]["lines"]
        while place not in lines:
            place = place.rpartition(".")[0]
        return f"{PIPELINE}:{lines[place]}"


def folder_of(task: str) -> str:
    return f"{ARTIFACTS}/{task.replace(':', '/', 1)}"


def is_url(source: Any) -> bool:
    return isinstance(source, dict) or "://" in source


def option_at(options: Any, pointer: Pointer) -> Any:
    for step in pointer:
        options = options[step]
    return options


def with_option(options: Any, pointer: Pointer, value: Any) -> Any:
    """A copy of the options, with another value at the pointer."""
    if not pointer:
        return value
    changed = options.copy()
    changed[pointer[0]] = with_option(options[pointer[0]], pointer[1:], value)
    return changed


def dotted(pointer: Iterable[str | int]) -> str:
    return ".".join(map(str, pointer))
