"""The pipeline before it is expanded: its shape checked, its variables set, its stages in order."""

import graphlib
import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from htpforge.errors import UserError
from htpforge.pipeline import document
from htpforge.pipeline.model import PIPELINE
from htpforge.pipeline.problems import Problems
from htpforge.pipeline.validation import choices, faults
from htpforge.schemas import load


@dataclass
class Outline:
    top: dict[str, Any]
    stages: dict[str, dict[str, Any]]  # Each after those that it needs.
    needs: dict[str, list[str]]
    broken: set[str]  # Stages with a part missing, so that nothing can be said of what follows them.


def _without_empty(mapping: Any) -> Any:
    """A key with nothing under it, as commenting out its entries leaves, is as good as absent."""
    return {k: v for k, v in mapping.items() if v is not None} if isinstance(mapping, dict) else mapping


def _variables(declared: dict[str, Any], overrides: Mapping[str, str]) -> dict[str, Any]:
    found = dict(declared)
    for name, text in overrides.items():
        if name not in declared:
            fix = choices(name, declared) or f"Declare it, with a default, under vars in {PIPELINE}."
            raise UserError(f"{name}={text}: {PIPELINE} has no variable {name}.", fix)
        try:
            as_written = isinstance(declared[name], str)
            found[name] = text if as_written else document.parse(text, Problems())
            if isinstance(declared[name], list) and not isinstance(found[name], list):
                found[name] = document.parse(f"[{text}]", Problems())
        except UserError:
            raise UserError(f"{name}={text}: the value is not valid YAML.") from None
    return found


def _needs(stages: dict[str, dict[str, Any]], broken: set[str], problems: Problems) -> dict[str, list[str]]:
    needs = {}
    for name, body in stages.items():
        listed = body.get("needs", [])
        wanted: list[tuple[Any, str]]
        wanted = [(("needs", i), n) for i, n in enumerate([listed] if isinstance(listed, str) else listed)]
        for key, given in body.get("inputs", {}).items():
            for one in given if isinstance(given, list) else [given]:
                if isinstance(one, dict) and "stage" in one:
                    wanted.append((("inputs", key), one["stage"]))
        for place, need in wanted:
            if need not in stages:
                fix = choices(need, stages) if problems.count < 100 else ""
                problems.add(("stages", name, *place), f"there is no stage {need}.", fix)
                broken.add(name)
        needs[name] = list(dict.fromkeys(need for _, need in wanted if need in stages))
    return needs


def _order(needs: dict[str, list[str]], broken: set[str], problems: Problems) -> list[str]:
    """The file's own order, as far as `needs` allows. Each cycle is reported, and cut."""
    position = {name: index for index, name in enumerate(needs)}
    while True:
        sorter = graphlib.TopologicalSorter(needs)
        try:
            sorter.prepare()
            break
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            message = f"these stages need each other in a cycle: {' -> '.join(cycle)}."
            problems.add(("stages", cycle[0], "needs"), message, "Remove one of the links.")
            if problems.count > 100:
                raise problems.error() from None
            needs[cycle[0]].remove(cycle[1])
            broken.update(cycle)
    order: list[str] = []
    ready: list[tuple[int, str]] = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (position[name], name))
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
    return order


def read_outline(data: bytes, overrides: Mapping[str, str], problems: Problems) -> Outline:
    """Parts that do not fit the schema are reported and left out, so that the rest can still be checked."""
    top = _without_empty(document.read(data, problems))
    if not isinstance(top, dict):
        problems.add(
            (), "the file must be a map with version, name and stages.", "`htpforge init` writes one."
        )
        raise problems.error()
    if isinstance(top.get("stages"), dict):
        top["stages"] = {name: _without_empty(body) for name, body in top["stages"].items()}
    found = list(faults(load("pipeline"), top))
    broken = set()
    for place, message, fix in found:
        problems.add(place, message, fix)
        if len(place) > 1 and place[0] == "stages":
            name = str(place[1])
            broken.add(name)
            if len(place) == 2:
                top["stages"][name] = {}
            else:
                top["stages"][name].pop(place[2], None)
    if "stages" not in top or any(
        f.place[:1] in (("vars",), ("matrix",)) or f.place == ("stages",) for f in found
    ):
        raise problems.error()
    top["vars"] = _variables(top.get("vars", {}), overrides)
    stages = top.pop("stages")
    needs = _needs(stages, broken, problems)
    return Outline(top, {name: stages[name] for name in _order(needs, broken, problems)}, needs, broken)
