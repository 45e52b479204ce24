"""Keeps the checked plan, so that a run with nothing to do imports neither PyYAML nor jsonschema."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from htpforge.errors import UserError
from htpforge.pipeline.files import read_json, settled_signature, signature, write_json
from htpforge.pipeline.model import PIPELINE, Plan, Task

MAX_BYTES = 1 << 20
_VERSION = 2


def _read(root: Path) -> bytes:
    try:
        with open(root / PIPELINE, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        near = [name for name in os.listdir(root) if name.lower().startswith("pipeline.y")]
        fix = f"Rename {near[0]}." if near else "Run this in a model repo, or make one with `htpforge init`."
        raise UserError(f"There is no {PIPELINE} in {root}.", fix) from None
    except OSError as error:
        raise UserError(f"{PIPELINE} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{PIPELINE} is larger than the limit of 1 MiB.", "Use a matrix, or split it.")
    return data


def load_plan(
    root: Path, overrides: Mapping[str, str], kept: Path, on_planning: Callable[[bytes], None] | None = None
) -> Plan:
    """The plan of a repo, from the file `kept` if nothing that it was made from has changed.

    Otherwise `on_planning` is first called with the pipeline's text.
    """
    data = _read(root)
    search = [
        folder
        for folder in sys.path
        if (folder and not Path(folder).is_relative_to(root)) or "-packages" in folder
    ]
    context = [
        _VERSION,
        hashlib.sha256(data).hexdigest(),
        dict(overrides),
        str(root),
        sys.version,
        sys.path[:],
    ]
    saved = read_json(kept)
    if saved.get("context") != context or any(signature(p) != was for p, was in saved["watched"].items()):
        if on_planning:
            on_planning(data)
        import htpforge.schemas
        from htpforge.pipeline.planner import make_plan

        watched: dict[str, str | None] = {}

        def watch(path: Path) -> None:
            if str(path) not in watched:
                watched[str(path)] = settled_signature(path)

        schemas = Path(htpforge.schemas.__file__).parent
        # Installing or removing a package changes its folder on sys.path.
        for path in [*map(Path, search), *Path(__file__).parent.glob("*.py"), *schemas.rglob("*.json")]:
            watch(path)
        made = make_plan(root, data, overrides, watch)
        fields = {key: getattr(made, key) for key in ("name", "settings", "stages", "code")}
        plan = fields | {"tasks": [vars(task) for task in made.tasks.values()]}
        # A fresh plan goes through JSON too, so that it cannot differ from a kept one.
        saved = json.loads(json.dumps({"context": context, "watched": watched, "plan": plan}))
        with contextlib.suppress(OSError):  # Then it is made again next time.
            write_json(kept, saved)
    return Plan(**saved["plan"] | {"tasks": {task["name"]: Task(**task) for task in saved["plan"]["tasks"]}})
