"""What the commands that read pipeline.yaml share."""

import argparse
from pathlib import Path

from htpforge.engine.store.workspace import Workspace
from htpforge.pipeline.model import Plan, Task


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="TASK | VAR=VALUE", help="as for doit; by default, all tasks"
    )


def open_selection(args: argparse.Namespace) -> tuple[Workspace, Plan, list[Task]]:
    """The repo in the current folder, and the tasks that `doit` would look at for the same words."""
    workspace = Workspace(Path.cwd())
    plan = workspace.plan(dict(word.split("=", 1) for word in args.words if "=" in word))
    return workspace, plan, plan.select([word for word in args.words if "=" not in word])
