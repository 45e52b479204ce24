"""`htpforge jobs`: split a build into CI jobs that meet in the shared cache."""

import argparse
import json
import shlex
from typing import Any

from htpforge.cli._repo import add_selection, open_selection
from htpforge.errors import UserError
from htpforge.pipeline.model import PIPELINE, Task

_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--by", metavar="AXIS", help="the matrix axis that gets one job for each value (default: soc)"
    )


def _axis(asked: str | None, tasks: list[Task]) -> str:
    axes = list(dict.fromkeys(axis for task in tasks for axis in task.axes))
    axis = asked or (axes[0] if len(axes) == 1 else "soc")
    if axis in axes or not (asked or axes):
        return axis
    fix = f"Give --by one of {', '.join(axes)}." if axes else "Leave out --by."
    raise UserError(f"{PIPELINE}: no selected task varies by {axis}.", fix)


def _job(tasks: list[Task], variables: list[str]) -> dict[str, Any]:
    """Names only the last tasks: doit adds what they need. A bare `doit` would build everything."""
    needed = {name for task in tasks for name in task.needs}
    names = [task.name for task in tasks if task.name not in needed]
    return {"tasks": names, "command": shlex.join(["doit", "run", *names, *variables]) if names else "true"}


def run(args: argparse.Namespace) -> None:
    _, _, tasks = open_selection(args)
    axis = _axis(args.by, tasks)
    common: dict[str, Task] = {}
    final: dict[str, Task] = {}
    split: dict[str, list[Task]] = {}
    for task in tasks:
        if axis in task.axes and final.keys().isdisjoint(task.needs):
            split.setdefault(task.axes[axis], []).append(task)
        else:
            (common if all(need in common for need in task.needs) else final)[task.name] = task
    variables = [word for word in args.words if "=" in word]
    found = {
        "version": _VERSION,
        "axis": axis,
        "common": _job(list(common.values()), variables),
        "jobs": [{"name": name} | _job(own, variables) for name, own in split.items()],
        "final": _job(list(final.values()), variables),
    }
    print(json.dumps(found))
