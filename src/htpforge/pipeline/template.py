"""`${...}` substitutions."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from htpforge.errors import UserError, did_you_mean
from htpforge.pipeline.document import as_text
from htpforge.pipeline.problems import Place, Problems
from htpforge.pipeline.validation import choices

MAX_TEXT = 1 << 20
_TOKEN = re.compile(r"\$\$\{|\$\{([^{}]*)\}|\$\{")

Reference = tuple[str, ...]


class Gathered(list[Any]):
    """All values of a gathered axis. A field of it is the list of their fields."""


def split(text: str) -> list[str | Reference]:
    """A text as its literal parts and its references."""
    parts: list[str | Reference] = []
    literal, end = "", 0
    for token in _TOKEN.finditer(text):
        literal += text[end : token.start()]
        end = token.end()
        if token[0] == "$${":
            literal += "${"
        elif token[1] is None:
            raise UserError("a ${ is never closed.", "Close it with }, or write $${ for a literal ${.")
        else:
            parts += [literal, tuple(token[1].strip().split("."))]
            literal = ""
    return [part for part in [*parts, literal + text[end:]] if part]


def references(value: Any) -> Iterator[Reference]:
    """All references in a value, however deep."""
    if isinstance(value, str):
        yield from (tuple(t[1].strip().split(".")) for t in _TOKEN.finditer(value) if t[1])
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from references(item)


def look_up(reference: Reference, scope: Mapping[str, Any]) -> Any:
    written = "${" + ".".join(reference) + "}"
    if reference[0] not in scope or len(reference) < 2:
        roots = ", ".join(f"${{{root}.NAME}}" for root in scope)
        hint = did_you_mean(reference[0], set(scope) - {reference[0]})
        fix = f"{hint} Here you can use {roots}. For a literal {written}, write ${written}."
        raise UserError(f"{written} is not known.", fix.strip())

    def field(value: Any, depth: int) -> Any:
        step = reference[depth]
        if isinstance(value, Gathered):
            return Gathered(field(item, depth) for item in value)
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            return value[int(step)]
        if not isinstance(value, Mapping) or step not in value:
            fix = choices(step, value) if isinstance(value, Mapping) else ""
            raise UserError(f"{written} is not known: {'.'.join(reference[:depth])} has no {step}.", fix)
        return value[step]

    value = scope[reference[0]]
    for depth in range(1, len(reference)):
        value = field(value, depth)
    return value


def word(value: Any) -> str:
    """A value as part of a text. A map stands for its `name`."""
    if isinstance(value, dict) and "name" in value:
        value = value["name"]
    if isinstance(value, dict | list) or value is None:
        kind = "an empty value" if value is None else "a list or a map"
        raise UserError(
            f"{kind} cannot be part of a text.", "Substitute a single value, or one of its fields."
        )
    return as_text(value)


def _fill(text: str, scope: Mapping[str, Any]) -> Any:
    parts = split(text)
    if len(parts) == 1 and isinstance(parts[0], tuple):
        return look_up(parts[0], scope)
    words = [part if isinstance(part, str) else word(look_up(part, scope)) for part in parts]
    if sum(map(len, words)) > MAX_TEXT:
        raise UserError(f"this text grows past the limit of {MAX_TEXT:,} characters.")
    return "".join(words)


def substitute(value: Any, scope: Mapping[str, Any], place: Place, problems: Problems) -> Any:
    """A value with its references filled in. One that is only a reference keeps that value's type."""
    if isinstance(value, list):
        return [substitute(item, scope, (*place, i), problems) for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {
            as_text(substitute(key, scope, (*place, key), problems)): substitute(
                item, scope, (*place, key), problems
            )
            for key, item in value.items()
        }
    if isinstance(value, str) and "${" in value:
        try:
            value = _fill(value, scope)
        except UserError as error:
            problems.add(place, error.message, error.fix)
    problems.expand(place, size_of(value))
    return value


def size_of(value: Any) -> int:
    if isinstance(value, dict | list):
        return 1 + sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return 1 + len(value) // 100 if isinstance(value, str) else 1
