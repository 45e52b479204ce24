"""Fills in one task: its options, inputs, outputs and command."""

import copy
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from htpforge.api import Input, OptionError, Planned, StageType
from htpforge.errors import UserError
from htpforge.pipeline.command import parse_command
from htpforge.pipeline.document import as_text
from htpforge.pipeline.imports import CodeFinder
from htpforge.pipeline.model import ARTIFACTS, Plan, Task, dotted, is_url, option_at
from htpforge.pipeline.options import OptionSchema
from htpforge.pipeline.problems import Place, Problems
from htpforge.pipeline.stage_types import describe_crash, split_file
from htpforge.pipeline.template import substitute, word
from htpforge.pipeline.validation import choices, faults, shown
from htpforge.pipeline.wiring import Wiring

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclass
class Draft:
    """A variant of a stage, as the planner hands it over."""

    name: str
    stage: str
    body: dict[str, Any]
    type: StageType | None  # None for a command.
    axes: dict[str, str]
    scope: dict[str, Any]
    needs: dict[str, list[str]]  # Stage -> those of its tasks that this one needs.
    gathered: list[str]  # The names of the variants that it gathers.
    wired: bool  # False after an error upstream: only what the stage itself says can be checked.

    def was_refused(self, key: str, problems: Problems) -> bool:
        """Whether the file has this key, but it was left out for not fitting the schema."""
        return not self.wired and key not in self.body and self.at(key) in problems.lines

    def at(self, *place: str | int) -> Place:
        return ("stages", self.stage, *place)


class TaskMaker:
    def __init__(self, root: Path, plan: Plan, finder: CodeFinder, problems: Problems) -> None:
        self.root = root
        self.plan = plan
        self.finder = finder
        self.problems = problems
        self.wiring = Wiring(plan.tasks)
        self._unchecked: set[str] = set()  # Tasks whose options are wrong, or follow such a task.

    def add(self, draft: Draft) -> bool:
        """Add a task to the plan. False if the tasks that follow cannot be wired to it."""
        needs = [name for names in draft.needs.values() for name in names]
        task = Task(draft.name, draft.stage, draft.axes, needs)
        self._process(draft, task)
        self.wiring.types[task.name] = {}
        try:
            self._fill(draft, task)
        except UserError:
            raise  # A limit was passed.
        except Exception as error:
            if draft.type is None:
                raise
            self.problems.add(draft.at("uses"), f"{draft.body['uses']}: {describe_crash(error, self.root)}.")
            draft.wired = False  # One of the type's hooks, or its schema, is faulty.
        self.plan.tasks[task.name] = task
        return draft.wired

    def _fill(self, draft: Draft, task: Task) -> None:
        sound = self._options(draft, draft.type, task) if draft.type else True
        if not sound or not self._unchecked.isdisjoint(task.needs):
            self._unchecked.add(task.name)
        if draft.type and sound:
            self._check(draft, draft.type, task)
            self._formats(draft, draft.type, task)
        self._inputs(draft, task, sound)
        self._outputs(draft, task, sound)
        if draft.type is None:
            self._command(draft, task)

    def _filled(self, draft: Draft, key: str, default: Any) -> Any:
        """A part of the stage with its substitutions made, or the default if that fails."""
        before = self.problems.count
        value = substitute(draft.body.get(key, default), draft.scope, draft.at(key), self.problems)
        return value if self.problems.count == before else default

    def _word(self, value: Any, place: Place) -> str:
        try:
            return word(value)
        except UserError as error:
            self.problems.add(place, error.message, error.fix)
            return "?"

    def _process(self, draft: Draft, task: Task) -> None:
        task.tools = [self._word(tool, draft.at("tools")) for tool in self._filled(draft, "tools", [])]
        env = self._filled(draft, "env", {})
        for name, value in (env if isinstance(env, dict) else dict.fromkeys(env)).items():
            task.env[name] = None if value is None else self._word(value, draft.at("env", name))
        if (timeout := self._filled(draft, "timeout", None)) is not None:
            found = re.fullmatch(r"(\d+\.?\d*(?:e-?\d)?|\.\d+) ?([smh]?)", as_text(timeout))
            task.timeout = float(found[1]) * _SECONDS[found[2]] if found else None
            if not task.timeout:
                fix = "Give seconds, or a time such as 90s, 10m or 2h."
                self.problems.add(draft.at("timeout"), f"timeout cannot be {shown(timeout)}.", fix)

    def _options(self, draft: Draft, type_: StageType, task: Task) -> bool:
        before = self.problems.count
        given = self._filled(draft, "with", {})
        if self.problems.count > before or draft.was_refused("with", self.problems):
            return False
        task.options = json.loads(json.dumps(OptionSchema(type_.options).complete(given)))
        # A default of null says that the option is unset, even where null could not be written.
        written = {name: value for name, value in task.options.items() if value is not None or name in given}
        for fault in faults(type_.options, written):
            self.problems.add(draft.at("with", *fault.place), fault.message, fault.fix)
        return self.problems.count == before

    def _check(self, draft: Draft, type_: StageType, task: Task) -> None:
        if type_.check is None or not draft.wired:
            return
        upstream = [
            Planned(other.stage, self.plan.stages[other.stage]["uses"] or "run", other.options)
            for level in self.wiring.levels(task.needs)
            for other in level
        ]
        if not self._unchecked.isdisjoint(task.needs):
            upstream = []
        try:
            canonical = type_.check(copy.deepcopy(task.options), upstream)
        except UserError as error:
            place = ["with", *error.option.split(".")] if isinstance(error, OptionError) else []
            self.problems.add(draft.at(*place), error.message, error.fix)
        else:
            task.options = task.options if canonical is None else json.loads(json.dumps(canonical))

    def _formats(self, draft: Draft, type_: StageType, task: Task) -> None:
        task.code.append(draft.body["uses"])
        for format_, pointer in OptionSchema(type_.options).formats(task.options):
            value, place = option_at(task.options, pointer), draft.at("with", *pointer)
            if format_ == "path":
                task.paths.append(pointer)
                self._source(value, place)
            elif format_ == "function":
                file, name = split_file(value) or ("", "")
                if not name:
                    self.problems.add(
                        place, f"{dotted(pointer)} must be FILE.py:FUNCTION, not {shown(value)}."
                    )
                elif not self._add_code(task, file):
                    self.problems.add(place, f"{file} does not exist.", "Paths start at the repo's root.")
                task.functions.append(pointer)

    def _add_code(self, task: Task, file: str) -> bool:
        key = f"function {file}"
        if key not in self.plan.code:
            self.plan.code[key] = self.finder.of_file(file)
        task.code.append(key)
        return bool(self.plan.code[key]["files"])

    def _source(self, source: Any, place: Place) -> Any:
        """Check a path or a URL, as far as can be done without looking at it."""
        if not isinstance(source, dict):
            source = self._word(source, place)
        if is_url(source):
            from htpforge.sources.remote import parse_source

            if isinstance(source, dict):
                source = {key: self._word(value, place) for key, value in source.items()}
            try:
                parse_source(source)
            except UserError as error:
                self.problems.add(place, error.message, error.fix)
            return source
        path, built = Path(os.path.normpath(self.root / os.path.expanduser(source))), self.root / ARTIFACTS
        if not source or "\0" in source:
            self.problems.add(place, f"{shown(source)} is not a path.")
        elif path.is_relative_to(built):
            fix = "Name the stage that makes it: {stage: NAME, output: NAME}."
            self.problems.add(place, f"{source} is in {ARTIFACTS}/, which the build rewrites.", fix)
        elif built.is_relative_to(path):
            fix = "Name the files or folders that the stage reads."
            self.problems.add(place, f"{source} holds {ARTIFACTS}/, so it changes with every build.", fix)
        return source

    def _inputs(self, draft: Draft, task: Task, sound: bool) -> None:
        before = self.problems.count
        given = self._filled(draft, "inputs", {})
        declared = draft.type.inputs if draft.type else dict.fromkeys(given, Input(many=True))
        for name in given.keys() - declared.keys():
            message = f"{draft.body['uses']} has no input {name}."
            self.problems.add(draft.at("inputs", name), message, choices(name, declared, "It has"))
        complete = draft.wired and self.problems.count == before
        for name, spec in declared.items():
            if spec.when and not (sound and spec.when(task.options)):
                continue
            try:
                count = self._input(draft, task, name, spec, given.get(name))
                if count > 1 and not spec.many:
                    fix = "Give it one: leave out gather, or gather in a later stage."
                    raise UserError(f"input {name} takes one {spec.type or 'path'}, but gets {count}.", fix)
                if not count and not spec.optional and complete:
                    by_type = (
                        f"List a stage that gives {spec.type} under needs, or give" if spec.type else "Give"
                    )
                    raise UserError(
                        f"nothing fills its input {name}.", f"{by_type} inputs: {{{name}: PATH}}."
                    )
            except UserError as error:
                place = ("inputs", name) if name in given else ("needs",) if spec.type else ("inputs",)
                self.problems.add(draft.at(*place), error.message, error.fix)

    def _input(self, draft: Draft, task: Task, name: str, spec: Input, given: Any) -> int:
        gathers_all = bool(draft.type and draft.type.gathers_all)
        listed = given if isinstance(given, list) else [] if given is None else [given]
        staged = [one for one in listed if isinstance(one, dict) and "stage" in one]
        if staged and len(staged) < len(listed):
            raise UserError(
                f"input {name} mixes the outputs of stages with paths or URLs.",
                "Give those in an input or an option of their own, or have a stage copy them.",
            )
        if given is not None and not staged:
            task.sources[name] = [self._source(one, draft.at("inputs", name)) for one in listed]
            return len(listed)
        if not draft.wired:
            return 0
        links = [] if staged else self.wiring.by_type(task, name, spec, gathers_all)
        for one in staged:
            if one["stage"] not in draft.needs:
                raise UserError(
                    f"input {name} cannot take its stage from a substitution.", "Write the name out."
                )
            output = None if one.get("output") is None else as_text(one["output"])
            links += self.wiring.by_name(task, draft.needs[one["stage"]], output, spec, gathers_all)
        if links:
            task.links[name] = links
        return len(links)

    def _outputs(self, draft: Draft, task: Task, sound: bool) -> None:
        types = self.wiring.types[task.name]
        if draft.type is None:
            for name, file in self._filled(draft, "outputs", {}).items():
                task.outputs[name], types[name] = self._word(file, draft.at("outputs", name)), None
        else:
            for name, output in draft.type.outputs.items():
                if sound and output.when and not output.when(task.options):
                    continue
                file = output.file.replace("{name}", self.plan.name).rstrip("/")
                stem, suffix = os.path.splitext(file)
                each = [f".{variant}" for variant in draft.gathered] if output.each else []
                for tag in each or [""]:
                    task.outputs[name + tag], types[name + tag] = stem + tag + suffix, output.type
                    self.wiring.declared[task.name, name + tag] = output
                    task.varying += [name + tag] * output.varies
        taken: dict[PurePosixPath, str] = {}
        for name, file in task.outputs.items():
            path, place = PurePosixPath(file), draft.at("outputs", name)
            clash = [other for p, other in taken.items() if p.is_relative_to(path) or path.is_relative_to(p)]
            if path.is_absolute() or ".." in path.parts or not path.parts or "\\" in file or "\0" in file:
                message = f"output {name} ({file}) is not inside {ARTIFACTS}/{draft.stage}/."
                self.problems.add(place, message, "Give a relative name, with / and without '..'.")
                continue
            if clash:
                self.problems.add(place, f"outputs {clash[0]} and {name} overlap at {file}.", "Rename one.")
            taken[path] = name
            task.outputs[name] = path.as_posix()

    def _command(self, draft: Draft, task: Task) -> None:
        if draft.was_refused("inputs", self.problems) or draft.was_refused("outputs", self.problems):
            return  # Every mention of them would be refused too.
        names = {key: {name: name for name in draft.body.get(key, {})} for key in ("inputs", "outputs")}
        task.command = parse_command(
            as_text(draft.body["run"]), draft.scope | names, draft.at("run"), self.problems
        )
