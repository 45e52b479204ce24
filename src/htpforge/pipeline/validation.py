"""Checks values against a JSON Schema, and puts what is wrong in plain words."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, ValidationError

from htpforge.errors import did_you_mean
from htpforge.pipeline.model import dotted
from htpforge.pipeline.problems import Place

_KINDS = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a map",
    "null": "empty",
}
_BOUNDS = {
    "minimum": "be at least {}",
    "maximum": "be at most {}",
    "exclusiveMinimum": "be more than {}",
    "exclusiveMaximum": "be less than {}",
    "minItems": "have at least {} item(s)",
    "maxItems": "have at most {} item(s)",
    "minProperties": "have at least {} entry(s)",
    "minLength": "have at least {} character(s)",
    "const": "be {}",
    "pattern": "match {}",
}


class Fault(NamedTuple):
    place: Place
    message: str
    fix: str = ""


def shown(value: Any) -> str:
    text = "empty" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def choices(word: str, known: Any, what: str = "Known") -> str:
    """The closest known word, or else all of them."""
    names = list(dict.fromkeys(map(str, known)))
    return did_you_mean(word, names) or (f"{what}: {', '.join(names[:30])}." if names else "")


def _kinds(error: ValidationError) -> list[str]:
    wanted: Any = error.validator_value
    return [_KINDS[kind] for kind in ([wanted] if isinstance(wanted, str) else wanted)]


def _alternatives(error: ValidationError, name: str, skip: int) -> Iterator[Fault]:
    """Explain a failed anyOf by the branch that is for this kind of value, and fits best."""
    branches: dict[Any, list[ValidationError]] = {}
    for inner in error.context:
        branches.setdefault(inner.relative_schema_path[0], []).append(inner)
    wrong_kind = [e for e in error.context if e.validator == "type" and not e.relative_path]
    fitting = [found for found in branches.values() if not any(e in wrong_kind for e in found)]
    if fitting:
        for inner in min(fitting, key=len):
            yield from _explain(inner, skip)
    else:
        kinds = dict.fromkeys(kind for inner in wrong_kind for kind in _kinds(inner))
        message = f"{name} must be {' or '.join(kinds)}, not {shown(error.instance)}."
        yield Fault(tuple(error.absolute_path), message)


def _explain(error: ValidationError, skip: int) -> Iterator[Fault]:
    place = tuple(error.absolute_path)
    inner = dotted(place[skip:])
    name, within = inner or "it", f" in {inner}" if inner else ""
    value: Any = error.instance
    wanted: Any = error.validator_value
    schema: Any = error.schema
    if "propertyNames" in error.relative_schema_path:
        yield Fault(
            (*place, value), f"{shown(value)} cannot be a name{within}.", schema.get("description", "")
        )
    elif error.validator == "additionalProperties":
        known = schema.get("properties", {})
        for key in value:
            if key not in known and not any(re.search(p, key) for p in schema.get("patternProperties", {})):
                yield Fault((*place, key), f"unknown key {key}{within}.", choices(key, known))
    elif error.validator == "required":
        for key in wanted:
            if key not in value:
                about = schema.get("properties", {}).get(key, {}).get("description", "")
                yield Fault(place, f"{key} is missing{within}.", about and f"Add it. {about}")
    elif error.validator in ("anyOf", "oneOf") and error.context:
        yield from _alternatives(error, name, skip)
    elif error.validator == "type":
        yield Fault(place, f"{name} must be {' or '.join(_kinds(error))}, not {shown(value)}.")
    elif error.validator == "enum":
        yield Fault(place, f"{name} cannot be {shown(value)}.", choices(str(value), wanted, "Use one of"))
    elif error.validator in _BOUNDS:
        yield Fault(place, f"{name} must {_BOUNDS[str(error.validator)].format(wanted)}, not {shown(value)}.")
    else:
        yield Fault(place, f"{name}: {error.message[:200]}.")


def faults(schema: Mapping[str, Any], value: Any) -> Iterator[Fault]:
    """All that is wrong with a value. Messages leave out `stages.NAME`, which the report puts in front."""
    for error in Draft202012Validator(schema).iter_errors(value):
        in_stage = len(error.absolute_path) > 1 and error.absolute_path[0] == "stages"
        yield from _explain(error, 2 if in_stage else 0)
