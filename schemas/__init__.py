"""JSON Schemas of the pipeline, the built-in stages' options, the lock file and the manifest."""

import json
from pathlib import Path
from typing import Any


def load(name: str) -> dict[str, Any]:
    """The schema in `<name>.json`, such as `pipeline` or `stages/simplify`, with its borrowed options."""
    file = Path(__file__).parent / f"{name}.json"

    def whole(schema: dict[str, Any]) -> dict[str, Any]:
        other, is_outside, option = str(schema.get("$ref", "")).partition(".json#/properties/")
        if not is_outside:
            return schema
        del schema["$ref"]
        return load(str(file.with_name(other)))["properties"][option] | schema

    return json.loads(file.read_text(encoding="utf-8"), object_hook=whole)
