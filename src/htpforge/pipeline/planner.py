"""Makes the plan: fans each stage out over its axes, and has each task filled in."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from htpforge.api import StageType
from htpforge.errors import UserError
from htpforge.pipeline.document import as_text
from htpforge.pipeline.imports import CodeFinder
from htpforge.pipeline.matrix import Matrix, Variant, variant_name
from htpforge.pipeline.model import Plan, Stage, dotted
from htpforge.pipeline.options import OptionSchema
from htpforge.pipeline.outline import read_outline
from htpforge.pipeline.problems import Problems
from htpforge.pipeline.stage_types import drop_bytecode, load_stage_type, module_of, split_file
from htpforge.pipeline.tasks import Draft, TaskMaker
from htpforge.pipeline.template import Gathered, references, substitute
from htpforge.pipeline.validation import choices

MAX_TASKS = 20_000


def _task_name(stage: str, variant: Variant) -> str:
    return f"{stage}:{variant_name(variant)}" if variant else stage


class _Planner:
    def __init__(
        self, root: Path, data: bytes, overrides: Mapping[str, str], watch: Callable[[Path], None]
    ) -> None:
        self.root = root
        self.problems = problems = Problems()
        self.outline = read_outline(data, overrides, problems)
        top = self.outline.top
        self.variables = top["vars"]
        settings = {
            key: substitute(value, {"vars": self.variables}, (key,), problems)
            for key, value in top.items()
            if key != "vars" and not key.startswith("x-")
        }
        self.matrix = Matrix(settings.get("matrix", {}), problems)
        if not self.matrix.cells:
            raise problems.error()
        name = as_text(settings.pop("name", "model"))
        self.plan = Plan(name, settings | {"vars": self.variables}, {}, {}, {})
        self.finder = CodeFinder(root, watch)
        self.maker = TaskMaker(root, self.plan, self.finder, problems)
        self.types: dict[str, StageType] = {}
        self.axes: dict[str, frozenset[str]] = {}
        self.gathered: dict[str, frozenset[str]] = {}
        self.lines: dict[Any, dict[str, int]] = {}
        for place, line in problems.lines.items():
            if len(place) > 1 and place[0] == "stages":
                self.lines.setdefault(place[1], {})[dotted(place[2:])] = line

    def _load(self, uses: str) -> StageType:
        if uses not in self.types:
            in_file = split_file(uses)
            code = self.finder.of_file(in_file[0]) if in_file else self.finder.of_module(module_of(uses)[0])
            drop_bytecode(code)
            self.types[uses] = found = load_stage_type(self.root, uses)
            code["packages"] |= {name: self.finder.version(name) for name in found.packages}
            self.plan.code[uses] = code
        return self.types[uses]

    def _type_of(self, name: str, body: dict[str, Any]) -> StageType | None:
        """The stage's type; None for a command. Raises if it cannot be known."""
        if ("uses" in body) == ("run" in body):
            if name in self.outline.broken and "uses" not in body:
                raise UserError("")
            raise UserError("a stage needs either uses or run.", "uses names a stage type; run is a command.")
        misplaced, owner = ("with", "uses") if "run" in body else ("outputs", "run")
        if misplaced in body:
            self.problems.add(
                ("stages", name, misplaced), f"{misplaced} goes only with {owner}.", "Remove it."
            )
        return self._load(body["uses"]) if "uses" in body else None

    def _fan_out(self, name: str, body: dict[str, Any], type_: StageType | None) -> None:
        """Work out the axes that a stage fans out over, and those that it gathers."""
        used = {r[1] for r in references(body) if r[0] == "matrix" and len(r) > 1} & set(self.matrix.axes)
        used = used.union(*(self.axes[need] for need in self.outline.needs[name]))
        listed = body.get("gather", [])
        gathered = [listed] if isinstance(listed, str) else listed
        for axis in gathered:
            place = ("stages", name, "gather")
            if axis not in self.matrix.axes:
                self.problems.add(place, f"the matrix has no axis {axis}.", choices(axis, self.matrix.axes))
            elif axis not in used and name not in self.outline.broken:
                message = f"there is no {axis} to gather: neither this stage nor its upstream varies by it."
                self.problems.add(place, message, f"Use ${{matrix.{axis}}} upstream, or remove it here.")
        self.gathered[name] = frozenset(used if type_ and type_.gathers_all else used.intersection(gathered))
        self.axes[name] = frozenset(used - self.gathered[name])

    def _scope(self, stage: str, variant: Variant) -> dict[str, Any]:
        values = self.matrix.axes
        scope: dict[str, Any] = dict.fromkeys(values) | {axis: values[axis][name] for axis, name in variant}
        for axis in self.gathered[stage]:
            scope[axis] = Gathered(values[axis][one[0][1]] for one in self.matrix.variants([axis], variant))
        return {"matrix": scope, "vars": self.variables}

    def _expand(self, name: str, body: dict[str, Any], type_: StageType | None) -> None:
        broken = self.outline.broken
        taken: dict[str, Variant] = {}
        for variant in self.matrix.variants(self.axes[name]):
            task = _task_name(name, variant)
            if (other := taken.setdefault(task.casefold(), variant)) != variant:
                message = (
                    f"two variants are both named {variant_name(variant)}: {dict(other)} and {dict(variant)}."
                )
                self.problems.add(("stages", name), message, "Rename one of the values.")
                broken.add(name)
                continue
            needs = {
                need: [_task_name(need, v) for v in self.matrix.variants(self.axes[need], variant)]
                for need in self.outline.needs[name]
            }
            each = self.matrix.variants(self.gathered[name], variant) if self.gathered[name] else []
            draft = Draft(
                name=task,
                stage=name,
                body=body,
                type=type_,
                axes=dict(variant),
                scope=self._scope(name, variant),
                needs=needs,
                gathered=[variant_name(one) for one in each],
                wired=name not in broken,
            )
            if not self.maker.add(draft):
                broken.add(name)

    def _describe(self, name: str, body: dict[str, Any], type_: StageType | None) -> Stage:
        typed = type_ is not None and any(output.type for output in type_.outputs.values())
        gathers_all = type_ is not None and type_.gathers_all
        return {
            "uses": body.get("uses", ""),
            "needs": self.outline.needs[name],
            "lines": {"": self.problems.lines.get(("stages",), 1)} | self.lines.get(name, {}),
            "has_tools": bool(type_ and type_.tools),
            "related": [key for key, spec in type_.inputs.items() if spec.related] if type_ else [],
            "provenance": bool(type_ and type_.provenance),
            "gate": gathers_all or bool(type_ and type_.gate),
            "unmeasured": list(type_.unmeasured) if type_ and type_.measure else None,
            "product": gathers_all or not typed,
            "local": body.get("local", False),
            "deliverable": bool(type_ and type_.deliverable),
            "freezable": bool(type_ and type_.freezable),
            "predictable": bool(type_ and type_.predictable),
            "why_varies": type_.why_varies if type_ else "",
            "defaults": OptionSchema(type_.options).complete({}) if type_ and type_.predictable else {},
        }

    def run(self) -> Plan:
        broken = self.outline.broken
        usable: dict[str, StageType | None] = {}
        for name, body in self.outline.stages.items():
            try:
                usable[name] = self._type_of(name, body)
            except UserError as error:
                if error.message:
                    self.problems.add(("stages", name, "uses"), error.message, error.fix)
                broken.add(name)
            if not broken.isdisjoint(self.outline.needs[name]):
                broken.add(name)
            self._fan_out(name, body, usable.get(name))
        count = sum(len(self.matrix.variants(axes)) for axes in self.axes.values())
        if count > MAX_TASKS:
            message = f"the pipeline expands to {count:,} tasks, past the limit of {MAX_TASKS:,}."
            self.problems.add(("stages",), message, "Use a smaller matrix, or split the pipeline.")
            raise self.problems.error()
        for name, type_ in usable.items():
            body = self.outline.stages[name]
            if not broken.isdisjoint(self.outline.needs[name]):
                broken.add(name)
            self.plan.stages[name] = self._describe(name, body, type_)
            self._expand(name, body, type_)
        self.problems.raise_any()
        return self.plan


def make_plan(
    root: Path, data: bytes, overrides: Mapping[str, str], watch: Callable[[Path], None] = lambda path: None
) -> Plan:
    """The plan for a pipeline.yaml, or one UserError with all that is wrong in it.

    `watch` is told of the other files that the plan depends on, before they are read.
    """
    return _Planner(root, data, overrides, watch).run()
