"""One self-contained schema for editors: the pipeline's, with the options of each built-in stage type."""

from typing import Any

from htpforge import schemas
from htpforge.pipeline.stage_types import built_in_types

_SUBSTITUTION = {"type": "string", "pattern": r"\$\{"}


def editor_schema() -> dict[str, Any]:
    schema = schemas.load("pipeline")
    stage = schema["$defs"]["stage"]
    stage["properties"]["uses"]["examples"] = list(built_in_types())
    stage["allOf"] = []
    for name in built_in_types():
        options = schemas.load(f"stages/{name}")
        options.pop("$schema", None)
        schema["$defs"][name] = _substitutable(options, f"#/$defs/{name}")
        stage["allOf"].append(
            {
                "if": {"required": ["uses"], "properties": {"uses": {"const": name}}},
                "then": {"properties": {"with": {"$ref": f"#/$defs/{name}"}}},
            }
        )
    return schema


def _substitutable(schema: Any, home: str) -> Any:
    """The schema as it applies before substitution: any value in it may be `${...}`."""
    if not isinstance(schema, dict):
        return schema

    def value(inner: Any) -> Any:
        if not isinstance(inner, dict):
            return inner
        notes = {key: inner[key] for key in ("description", "default") if key in inner}
        rest = {key: item for key, item in inner.items() if key not in notes}
        return notes | {"anyOf": [_substitutable(rest, home), _SUBSTITUTION]}

    changed = dict(schema)
    for keyword, inner in schema.items():
        if keyword in ("properties", "patternProperties", "$defs"):
            changed[keyword] = {name: value(item) for name, item in inner.items()}
        elif keyword in ("items", "additionalProperties"):
            changed[keyword] = value(inner)
        elif keyword in ("anyOf", "oneOf", "allOf"):
            changed[keyword] = [_substitutable(branch, home) for branch in inner]
        elif keyword == "$ref":
            changed[keyword] = home + inner.removeprefix("#")
    return changed
