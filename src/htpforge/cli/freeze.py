"""`htpforge freeze`: keep the current calibrations in the repo."""

import argparse
import shutil
import tempfile
from pathlib import Path

from htpforge.driver.dry_run import UP_TO_DATE, forecast
from htpforge.engine.keys import frozen
from htpforge.engine.keys.freshness import Freshness
from htpforge.engine.keys.task_key import TaskKeys
from htpforge.engine.store.content import hash_file, sha256_of
from htpforge.engine.store.store import Store
from htpforge.engine.store.workspace import Workspace
from htpforge.errors import UserError
from htpforge.pipeline.files import write_json
from htpforge.pipeline.model import Task


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="TASK",
        help="calibrate stages or tasks (default: all), and NAME=VALUE as for doit",
    )


def run(args: argparse.Namespace) -> None:
    workspace = Workspace(Path.cwd())
    plan = workspace.plan(dict(word.split("=", 1) for word in args.words if "=" in word))
    named = [plan.tasks[name] for word in args.words if "=" not in word for name in plan.match(word)]
    tasks = [task for task in named or plan.tasks.values() if plan.stages[task.stage]["freezable"]]
    if not tasks or len(tasks) < len(named):
        raise UserError("Only a stage with `uses: calibrate` can be frozen.", "`doit list` shows the stages.")
    freshness = Freshness(workspace, plan, Store(workspace.store_folder))
    for name, action, reason in forecast(freshness, plan.upstream(task.name for task in tasks)):
        if action != UP_TO_DATE:
            raise UserError(f"{name} is not up to date: {reason}", "Run doit first.")
    for task in {task.name: task for task in tasks}.values():
        fresh = not freshness.keys.made[task.name].frozen
        if fresh:
            _freeze(workspace.root, task, freshness.keys)
        print(f"{task.name}: {'now' if fresh else 'already'} frozen in {frozen.folder_of(task)}/")
    print(f"Run doit to update the lock, and commit {frozen.FROZEN}/. To calibrate again, delete it.")


def _freeze(root: Path, task: Task, keys: TaskKeys) -> None:
    """The folder appears whole, or not at all."""
    target = root / frozen.folder_of(task)
    target.parent.mkdir(parents=True, exist_ok=True)
    attributes = root / frozen.FROZEN / ".gitattributes"
    if not attributes.exists():
        attributes.write_text(
            "# The hashes must survive a checkout on any system.\n* -text\n", encoding="utf-8"
        )
    outputs = {name: sha256_of(ref) for name, ref in keys.done[task.name].outputs.items()}
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        (fresh := Path(scratch, "fresh")).mkdir()
        for name, file in task.outputs.items():
            if hash_file(shutil.copyfile(root / task.folder / file, fresh / file)) != outputs[name]:
                raise UserError(f"{task.folder}/{file} changed meanwhile.", "Run doit, and freeze again.")
        origin = frozen.origin(keys.made[task.name], keys)
        record = {"version": frozen.FROZEN_VERSION, "outputs": outputs, "made_from": origin}
        write_json(fresh / frozen.RECORD, record | {"warnings": keys.done[task.name].warnings}, indent=2)
        fresh.rename(target)
