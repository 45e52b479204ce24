"""How a task differs from a record of it: in the lock, beside frozen outputs, or in a bundle."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from htpforge.pipeline.model import Stage

Entry = dict[str, Any]
CAUSES = ("uses", "options", "env", "tools", "code", "sources", "inputs")
_ONE_OF = {"options": "option", "sources": "source", "inputs": "input", "outputs": "output", "tools": "tool"}


def drift(old: Mapping[str, Any], new: Mapping[str, Any], parts: Iterable[str]) -> list[str]:
    """A line for each difference, such as `option precision: w8a8 -> w8a16`."""
    return [
        line for part in parts for line in _lines(_ONE_OF.get(part, part), " ", old.get(part), new.get(part))
    ]


def why_outputs_vary(stage: Stage) -> str:
    """The likely reason, if a task's outputs differ and none of its causes do."""
    return (
        stage["why_varies"] or "The stage may depend on something undeclared, such as the time or its folder."
    )


def _lines(name: str, joint: str, old: Any, new: Any) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict | None) and isinstance(new, dict | None):  # An empty map may be left out.
        old, new = old or {}, new or {}
        for key in old | new:
            yield from _lines(f"{name}{joint}{key}", ".", old.get(key), new.get(key))
    else:
        yield f"{name}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    if not isinstance(value, str):
        return "none" if value is None else json.dumps(value, ensure_ascii=False)
    digest = value.removeprefix("sha256:")
    return digest[:12] if len(digest) == 64 and digest.isalnum() else value
