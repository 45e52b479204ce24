"""The matrix: its axes, the cells that `exclude` leaves, and the variants that they lead to."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from htpforge.pipeline.document import as_text
from htpforge.pipeline.problems import Place, Problems
from htpforge.pipeline.validation import choices, shown

MAX_CELLS = 10_000

Variant = tuple[tuple[str, str], ...]
"""Some axes in their declared order, each with the name of one value."""


def variant_name(variant: Variant) -> str:
    return "-".join(name for _, name in variant)


def _name_of(value: Any) -> str | None:
    name = value.get("name") if isinstance(value, dict) else value
    return None if name is None or isinstance(name, dict | list) else as_text(name)


def _is_fit_for_a_folder(name: str) -> bool:
    plain = name.isprintable() and not set(name) & set("/\\=*")
    return plain and name.strip(". ") != "" and len(name.encode()) <= 100


class Matrix:
    def __init__(self, declared: dict[str, Any], problems: Problems) -> None:
        self._problems = problems
        self.axes = {axis: self._values(axis, v) for axis, v in declared.items() if axis != "exclude"}
        size = math.prod(len(values) for values in self.axes.values())
        if size > MAX_CELLS:
            message = f"the matrix has {size:,} cells, past the limit of {MAX_CELLS:,}."
            problems.add(("matrix",), message, "Use fewer values, or split the pipeline.")
            raise problems.error()
        cells = list(itertools.product(*([(a, n) for n in values] for a, values in self.axes.items())))
        self.cells: list[Variant] = self._without(cells, declared.get("exclude", []))
        self._groups: dict[tuple[frozenset[str], frozenset[str]], dict[Variant, list[Variant]]] = {}

    def _values(self, axis: str, values: Any) -> dict[str, Any]:
        named: dict[str, Any] = {}
        taken = set()
        if values == []:
            self._problems.add(
                ("matrix", axis), f"matrix.{axis} has no values.", "Add one, or remove the axis."
            )
        for index, value in enumerate(values if isinstance(values, list) else [values]):
            place = ("matrix", axis, index)
            name = _name_of(value)
            if name is None:
                message = f"{shown(value)} in matrix.{axis} needs a name."
                self._problems.add(place, message, "Write it as a map: {name: small, shape: [1, 3]}.")
            elif not _is_fit_for_a_folder(name):
                message = f"{shown(name)} in matrix.{axis} cannot name a task and its folder."
                fix = "Keep it short and without / \\ = *, or write a map: {name: small, value: ...}."
                self._problems.add(place, message, fix)
            elif name.casefold() in taken:
                self._problems.add(place, f"matrix.{axis} has {name} twice.", "Remove or rename one.")
            else:
                named[name] = value
                taken.add(name.casefold())
        return named

    def _rule(self, rule: Any, place: Place) -> Variant | None:
        if not isinstance(rule, dict) or not rule:
            self._problems.add(
                place, "each entry of exclude must be a map, such as {soc: SM8550, width: 640}."
            )
            return None
        wanted = {}
        for axis, value in rule.items():
            if axis not in self.axes:
                self._problems.add(
                    (*place, axis), f"the matrix has no axis {axis}.", choices(axis, self.axes)
                )
                continue
            name = _name_of(value) or shown(value)
            for known, candidate in self.axes[axis].items():
                if known.casefold() == name.casefold() or (candidate == value and axis not in wanted):
                    wanted[axis] = known
            if axis not in wanted:
                fix = choices(name, self.axes[axis])
                self._problems.add((*place, axis), f"matrix.{axis} has no value {name}.", fix)
        return tuple((a, wanted[a]) for a in self.axes if a in wanted) if len(wanted) == len(rule) else None

    def _without(self, cells: list[Variant], rules: Any) -> list[Variant]:
        by_axes: dict[frozenset[str], set[Variant]] = {}
        for index, written in enumerate(rules if isinstance(rules, list) else [rules]):
            if rule := self._rule(written, ("matrix", "exclude", index)):
                by_axes.setdefault(frozenset(dict(rule)), set()).add(rule)
        left = [c for c in cells if not any(project(c, axes) in found for axes, found in by_axes.items())]
        if cells and not left:
            self._problems.add(("matrix", "exclude"), "exclude leaves nothing to build.", "Exclude less.")
        return left

    def variants(self, axes: Iterable[str], within: Variant = ()) -> list[Variant]:
        """The variants over these axes that some cell leads to, among the cells that match `within`."""
        wanted, fixed = frozenset(axes), frozenset(dict(within))
        if (wanted, fixed) not in self._groups:
            groups: dict[Variant, dict[Variant, None]] = {}
            for cell in self.cells:
                groups.setdefault(project(cell, fixed), {})[project(cell, wanted)] = None
            self._groups[wanted, fixed] = {key: list(found) for key, found in groups.items()}
        return self._groups[wanted, fixed].get(within, [])


def project(variant: Variant, axes: frozenset[str]) -> Variant:
    return tuple(pair for pair in variant if pair[0] in axes)
