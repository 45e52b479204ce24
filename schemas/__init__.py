"""JSON Schemas of the pipeline, the built-in stages' options, the lock file and the manifest."""

import json
from pathlib import Path
from typing import Any


def load(name: str) -> dict[str, Any]:
    """The schema in `<name>.json`, such as `pipeline` or `stages/simplify`."""
    return json.loads((Path(__file__).parent / f"{name}.json").read_text(encoding="utf-8"))
