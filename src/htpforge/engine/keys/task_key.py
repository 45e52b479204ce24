"""A task's key, and the facts that it is the hash of. They hold no absolute path and no time."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from htpforge.api import MEASUREMENT, OptionError, Progress, StageType
from htpforge.engine.keys.frozen import thaw
from htpforge.engine.keys.sources import Source, Sources
from htpforge.engine.store.content import ABSENT, REF, Snapshot, sha256_of
from htpforge.engine.store.store import Record
from htpforge.errors import UserError
from htpforge.pipeline.model import Link, Plan, Task, dotted, option_at, with_option

_KEY_VERSION = 2
UNKNOWN = "unknown"
"""Stands for the outputs of a task that has yet to run, when a build is only being foreseen."""


class PlacedError(UserError):
    """A UserError that belongs at a dotted place in the stage, such as `inputs.model`."""

    def __init__(self, place: str, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.place = place


@contextlib.contextmanager
def placed(place: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise PlacedError(f"with.{error.option}", error.message, error.fix) from None
    except UserError as error:
        raise PlacedError(place, error.message, error.fix) from None


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()


@dataclass
class TaskKey:
    """All that a task declares. With the reads in a record, that decides its outputs.

    facts: by `KIND NAME`, as in `option precision`. The key is their hash; two sets of them give the reasons.
    read:  every path that the task reads in place, as it was when it was hashed.
    doubt: why the facts may be incomplete. Outputs made from such a key are not kept.
    """

    task: Task
    digest: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    read: dict[str, Snapshot] = field(default_factory=dict)
    sources: dict[str, list[Source]] = field(default_factory=dict)
    path_options: list[Source] = field(default_factory=list)  # One for each of `task.paths`.
    related: dict[str, str] = field(default_factory=dict)  # Label -> ref.
    tools: dict[str, str] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    doubt: str = ""
    frozen: dict[str, str] = field(default_factory=dict)  # Output -> the repo's file for it; "" if empty.
    warnings: list[str] = field(default_factory=list)  # Those that were frozen with it.
    measures: bool = False  # It stands for a gate's first step.
    measurement: str = ""  # For the second step, the ref of what the first gave.

    def note(self, snapshot: Snapshot) -> str:
        self.read[snapshot.path] = snapshot
        return snapshot.ref


class TaskKeys:
    """Makes the key of each task, once the records of those that it needs are in `done`."""

    def __init__(self, plan: Plan, sources: Sources) -> None:
        self.plan = plan
        self.sources = sources
        self.made: dict[str, TaskKey] = {}
        self.done: dict[str, Record] = {}
        self._types: dict[str, StageType] = {}
        self._tools: dict[str, Mapping[str, str | Path]] = {}

    def of(self, task: Task, progress: Progress | None = None) -> TaskKey:
        if task.name not in self.made:
            key = TaskKey(task)
            self._code(key)
            self._inputs(key, progress)
            self._options(key, progress)
            self._environment(key)
            key.facts |= {f"output {name}": file for name, file in task.outputs.items()}
            if self.plan.stages[task.stage]["provenance"]:
                entries = [self.entry(other.name) for other in self.plan.upstream(task.needs)]
                key.provenance = {"name": self.plan.name, "tasks": entries}
                key.facts["provenance"] = {"name": self.plan.name} | {e["name"]: digest(e) for e in entries}
            if self.plan.stages[task.stage]["freezable"]:
                thaw(key, self)
            key.digest = digest([_KEY_VERSION, sorted(key.facts.items())])
            self.made[task.name] = key
        return self.made[task.name]

    def first_step(self, key: TaskKey) -> TaskKey:
        """The key of a gate's measurement, which is without its thresholds. Other tasks have one step."""
        unmeasured = self.plan.stages[key.task.stage]["unmeasured"]
        if unmeasured is None:
            return key
        left_out = {f"{kind} {name}" for name in unmeasured for kind in ("option", "input", "source")}
        facts = {fact: value for fact, value in key.facts.items() if fact not in left_out}
        return replace(
            key,
            task=replace(key.task, outputs={MEASUREMENT: MEASUREMENT}),
            facts=facts,
            digest=digest([_KEY_VERSION, MEASUREMENT, sorted(facts.items())]),
            measures=True,
        )

    def fitting(self, key: TaskKey, records: Iterable[Record]) -> Record | None:
        """The first of a key's records whose reads are still so."""
        holds, names, search = self.sources.checker.holds, key.task.outputs.keys(), key.env.get("PATH")
        return next((r for r in records if r.outputs.keys() == names and holds(r.reads, search)), None)

    def ref(self, task: str, output: str) -> str:
        return self.done[task].outputs[output] if task in self.done else UNKNOWN

    def _type(self, task: Task) -> StageType:
        uses = self.plan.stages[task.stage]["uses"]
        if uses not in self._types:
            from htpforge.pipeline.stage_types import drop_bytecode, load_stage_type

            drop_bytecode(self.plan.code[uses])
            self._types[uses] = load_stage_type(self.sources.workspace.root, uses)
        return self._types[uses]

    def _code(self, key: TaskKey) -> None:
        task = key.task
        if uses := self.plan.stages[task.stage]["uses"]:
            key.facts["uses"] = os.path.basename(uses) if os.path.isabs(uses) else uses.removeprefix("./")
        else:
            key.facts["command"] = task.command
        for name in task.code:
            code = self.plan.code[name]
            for label, path in code["files"].items():
                fact = f"code {label}"
                while fact in key.facts and path not in key.read:  # Another file has this name.
                    fact += "'"
                key.facts[fact] = sha256_of(key.note(self.sources.snapshot(path)))
            key.tools |= code["packages"]

    def _link(self, link: Link) -> dict[str, Any]:
        files = self.plan.tasks[link["task"]].outputs
        names = link["outputs"] + link["beside"]
        fact: dict[str, Any] = {"files": [[n, files[n], self.ref(link["task"], n)] for n in names]}
        companions = {type_: self._link(other) for type_, other in link["companions"].items()}
        optional = {"axes": link["axes"], "stage": link["stage"], "companions": companions}
        return fact | {name: value for name, value in optional.items() if value}

    def _inputs(self, key: TaskKey, progress: Progress | None) -> None:
        task, stage = key.task, self.plan.stages[key.task.stage]
        for name, links in task.links.items():
            key.facts[f"input {name}"] = [self._link(link) for link in links]
        for name, written in task.sources.items():
            with placed(f"inputs.{name}"):
                found = key.sources[name] = [self.sources.find(one, progress) for one in written]
            # A command sees the path itself, and may well write it out. A stage type may use only its name.
            key.facts[f"source {name}"] = [
                [os.path.basename(s.path) if stage["uses"] else s.label, key.note(s.snapshot)] for s in found
            ]
            for index, source in enumerate(found if name in stage["related"] else ()):
                if not source.snapshot.ref.endswith("/"):
                    self._related(key, name, index, source)
        if not stage["uses"]:  # A command can read what it needs straight from artifacts/.
            linked = {link["task"] for links in task.links.values() for link in links}
            for need in (name for name in task.needs if name not in linked):
                files = self.plan.tasks[need].outputs
                key.facts[f"needs {need}"] = [[file, self.ref(need, name)] for name, file in files.items()]

    def _related(self, key: TaskKey, name: str, index: int, source: Source) -> None:
        def ask(path: Path) -> list[Path]:
            hook = self._type(key.task).inputs[name].related
            return list(hook(path)) if hook else []

        code = digest({fact: value for fact, value in key.facts.items() if fact.startswith("code ")})
        try:
            found = self.sources.related(source, f"{key.task.stage}.{name} {code}", ask)
        except Exception as error:  # The stage itself will say better what is wrong with the file.
            key.doubt = f"the files that go with {source.path} could not be listed: {error}"
            key.facts[f"related {name}.{index}"] = UNKNOWN
            return
        refs = {relative: key.note(snapshot) for relative, snapshot in sorted(found.items())}
        # A file that is named by its absolute path has no lasting place beside this one.
        key.facts[f"related {name}.{index}"] = [[os.path.basename(path), ref] for path, ref in refs.items()]
        for relative, ref in refs.items():
            if ref != ABSENT:
                folder, slash, _ = source.label.rpartition("/")
                inside = os.path.basename(relative) if relative.startswith("..") else relative
                key.related[folder + slash + inside] = ref

    def _options(self, key: TaskKey, progress: Progress | None) -> None:
        task = key.task
        options = task.options
        for pointer in task.paths:
            with placed(f"with.{dotted(pointer)}"):
                source = self.sources.find(option_at(task.options, pointer), progress)
            key.path_options.append(source)
            name = os.path.basename(source.path)
            options = with_option(options, pointer, name)
            key.facts[f"source {dotted(['with', *pointer])}"] = [[name, key.note(source.snapshot)]]
        for pointer in task.functions:
            if os.path.isabs(reference := option_at(options, pointer)):
                options = with_option(options, pointer, os.path.basename(reference))
        key.facts |= {f"option {name}": value for name, value in options.items()}

    def _environment(self, key: TaskKey) -> None:
        task = key.task
        for name, value in task.env.items():
            key.env[name] = found = os.environ.get(name) if value is None else value
            key.facts[f"env {name}"] = None if found is None else digest(found)  # It may be a secret.
        search = key.env.get("PATH")
        for name in task.tools:
            found_tool = self.sources.program(name, search) or self.sources.program(f"./{name}", search)
            if found_tool is None:
                fix = "Install it, or correct its name."
                raise PlacedError("tools", f"the tool {name} is neither on PATH nor a file.", fix)
            label = os.path.basename(name) if os.path.isabs(name) else name
            while label in key.tools and found_tool.path not in key.read:
                label += "'"
            key.tools[label] = f"sha256:{sha256_of(key.note(found_tool))}"
        if self.plan.stages[task.stage]["has_tools"]:
            for name, tool in self._declared_tools(task).items():
                is_path = isinstance(tool, Path)
                key.tools[name] = (
                    f"sha256:{sha256_of(key.note(self.sources.snapshot(tool)))}" if is_path else str(tool)
                )
        key.facts |= {f"tool {name}": version for name, version in key.tools.items()}

    def _declared_tools(self, task: Task) -> Mapping[str, str | Path]:
        """Asked anew in every run: the answer may hang on the environment, or on any file."""
        options = json.dumps(task.options)
        question = f"{self.plan.stages[task.stage]['uses']} {options}"
        if question not in self._tools:
            with placed(""):
                hook = self._type(task).tools
                self._tools[question] = hook(json.loads(options)) if hook else {}
        return self._tools[question]

    def as_it_stands(
        self, old: Mapping[str, Any], new: Mapping[str, Any], search: str | None = None
    ) -> dict[str, Any]:
        """`new`, with the files and programs that only an `old` entry has seen, as they are now."""
        state, found = self.sources.checker.state, dict(new)
        for part, kind, prefix in (("sources", "file", ""), ("tools", "program", "sha256:")):
            now = {name: sha256_of(state(f"{kind} {name}", search)) for name in old.get(part, {})}
            found[part] = {n: prefix + ref for n, ref in now.items() if REF.fullmatch(ref)} | new.get(
                part, {}
            )
        return found

    def entry(self, name: str, key: TaskKey | None = None, *, observed: bool = True) -> dict[str, Any]:
        """A task as provenance has it, once its key is made. Outputs and reads come when it is done."""
        task = self.plan.tasks[name]
        key = key or self.made.get(name) or TaskKey(task)
        options = task.options
        for pointer, source in zip(task.paths, key.path_options, strict=False):
            options = with_option(options, pointer, source.label)
        inputs = {}
        for input_, links in task.links.items():
            for link in links:
                for output in link["outputs"]:
                    parts = [input_, link["task"] * (len(links) > 1), output * (len(link["outputs"]) > 1)]
                    inputs["/".join(filter(None, parts))] = self.ref(link["task"], output)
        for input_, found in key.sources.items():
            inputs |= {input_ + f"/{i}" * (len(found) > 1): s.snapshot.ref for i, s in enumerate(found)}
        everything = [*(s for found in key.sources.values() for s in found), *key.path_options]
        sources = {source.label: source.snapshot.ref for source in everything} | key.related
        sources |= {fact[7:]: ref for fact, ref in key.facts.items() if fact.startswith("code ./")}
        tools = dict(key.tools)
        for read, state in self.done[name].reads.items() if observed and name in self.done else ():
            kind, _, path = read.partition(" ")
            if REF.fullmatch(state) and not path.startswith(("/", ".git/")):  # Those differ between machines.
                if kind == "file":
                    sources[path] = state
                elif kind == "program":
                    tools[path] = f"sha256:{state}"
        return {
            "name": name,
            "stage": task.stage,
            "axes": task.axes,
            "uses": key.facts.get("uses", "run"),
            "needs": task.needs,
            "options": {"run": command_text(task.command)} if task.command else options,
            "tools": dict(sorted(tools.items())),
            "sources": _hashes(dict(sorted(sources.items()))),
            "inputs": _hashes(inputs),
            "outputs": recorded_outputs(task, self.done[name].outputs) if name in self.done else {},
            "warnings": self.done[name].warnings if name in self.done else [],
        }


def recorded_outputs(task: Task, refs: Mapping[str, str]) -> dict[str, str]:
    return _hashes({name: ref for name, ref in refs.items() if name not in task.varying})


def _hashes(refs: Mapping[str, str]) -> dict[str, str]:
    return {name: sha256_of(ref) for name, ref in refs.items()}


def command_text(pieces: list[Any]) -> str:
    """A command as it was written, with its matrix values and variables filled in."""
    import shlex

    def text(kind: str, value: Any) -> str:
        return shlex.join(value) if kind == "words" else f"${{{kind}s.{value}}}"

    return "".join(p if isinstance(p, str) else text(*next(iter(p.items()))) for p in pieces)
