"""Brings a stage's `with` into the one form that its key and its code see."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator

from htpforge.pipeline.document import Integer, Real
from htpforge.pipeline.model import Pointer

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


class OptionSchema:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.schema = schema
        self._validator = Draft202012Validator(schema)

    def _fits(self, schema: Any, value: Any) -> bool:
        return self._validator.evolve(schema=schema).is_valid(value)

    def _applying(self, schema: Any, value: Any) -> Iterator[Mapping[str, Any]]:
        """A schema, and those of its references and branches that speak of this value."""
        if not isinstance(schema, Mapping):
            return
        yield schema
        inner = list(schema.get("allOf", ()))
        if schema.get("$ref", "").startswith("#"):
            target = self.schema
            for step in schema["$ref"].split("/")[1:]:
                target = target[step]
            inner.append(target)
        for keyword in ("oneOf", "anyOf"):
            inner += [branch for branch in schema.get(keyword, ()) if self._fits(branch, value)][:1]
        if "if" in schema:
            inner.append(schema.get("then" if self._fits(schema["if"], value) else "else"))
        for branch in inner:
            yield from self._applying(branch, value)

    def _children(self, schemas: list[Mapping[str, Any]], step: str | int, value: Any) -> list[Any]:
        found: list[Any] = []
        for schema in schemas:
            if isinstance(step, int):
                found += schema.get("prefixItems", [])[step : step + 1] or [schema.get("items")]
                continue
            named = [s for p, s in schema.get("patternProperties", {}).items() if re.search(p, step)]
            named += [s for name, s in schema.get("properties", {}).items() if name == step]
            found += named or [schema.get("additionalProperties")]
        return [inner for schema in found for inner in self._applying(schema, value)]

    def complete(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options with their defaults, in a fixed order and a plain spelling."""
        return self._complete(options, list(self._applying(self.schema, options)))

    def _complete(self, value: Any, schemas: list[Mapping[str, Any]]) -> Any:
        if isinstance(value, list):
            return [self._complete(v, self._children(schemas, i, v)) for i, v in enumerate(value)]
        if not isinstance(value, dict):
            return _respell(value, schemas)
        declared = {name: s for schema in schemas for name, s in schema.get("properties", {}).items()}
        defaults = {
            name: inner["default"]
            for name, schema in declared.items()
            for inner in reversed(list(self._applying(schema, None)))
            if "default" in inner
        }
        filled = defaults | value
        # The order of declared keys means nothing. That of a free map may, so it is kept.
        order = [name for name in declared if name in filled] + [n for n in filled if n not in declared]
        return {n: self._complete(filled[n], self._children(schemas, n, filled[n])) for n in order}

    def formats(self, options: dict[str, Any]) -> Iterator[tuple[str, Pointer]]:
        """The format and the place of each string whose schema names one."""
        pending: list[tuple[Pointer, Any, list[Any]]]
        pending = [([], options, list(self._applying(self.schema, options)))]
        for pointer, value, schemas in pending:
            if isinstance(value, str):
                yield from [(schema["format"], pointer) for schema in schemas if "format" in schema][:1]
            elif isinstance(value, dict | list):
                for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                    pending.append(([*pointer, step], item, self._children(schemas, step, item)))


def _respell(value: Any, schemas: list[Mapping[str, Any]]) -> Any:
    """Read a single value as its schema means it: `1.10` as text, `yes` as true, `W8A8` as `w8a8`."""
    kinds: set[str] = set()
    for schema in schemas:
        kind = schema.get("type", [])
        kinds.update([kind] if isinstance(kind, str) else kind)
    if isinstance(value, Integer | Real):
        if kinds - {"null"} == {"string"}:
            return value.text
        whole = isinstance(value, Integer) or ("integer" in kinds and value.is_integer())
        return int(value) if whole else float(value)
    if isinstance(value, str):
        if kinds == {"boolean"}:
            return _SWITCHES.get(value.lower(), value)
        known = [word for schema in schemas for word in schema.get("enum", ()) if isinstance(word, str)]
        if value not in known:
            return next((word for word in known if word.lower() == value.lower()), value)
    return value
