"""`htpforge reproduce`: rebuild from nothing in another folder, and name the first stage that differs."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from htpforge.cli._copy_repo import copy_repo
from htpforge.engine.keys.drift import CAUSES, Entry, drift, why_outputs_vary
from htpforge.engine.keys.lockfile import LOCK, read_lock
from htpforge.engine.store.store import remove
from htpforge.engine.store.workspace import Workspace
from htpforge.errors import UserError
from htpforge.pipeline.model import Plan
from htpforge.release import provenance
from htpforge.sources.receipt import sha256_of

_NOT_IN_A_BUNDLE = ("env", "code")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="WORD",
        help=f"tasks and NAME=VALUE as for doit; a .tar.gz to use in place of {LOCK}",
    )
    add("-n", type=int, default=1, metavar="JOBS", help="run this many tasks at once")
    add("--keep", action="store_true", help="keep the other folder, to compare its files")


def run(args: argparse.Namespace) -> int:
    workspace = Workspace(Path.cwd())
    bundle = next((word for word in args.words if word.endswith(".tar.gz") and os.path.isfile(word)), None)
    settings = [word for word in args.words if "=" in word and word != bundle]
    targets = [word for word in args.words if word not in settings and word != bundle]
    plan = workspace.plan(dict(word.split("=", 1) for word in settings))
    expected = _entries_in(Path(bundle), plan) if bundle else read_lock(workspace.root)
    reference = bundle or LOCK
    names = [task.name for task in plan.select(targets) if task.name in expected or not bundle]
    strays = [name for name in names if name not in expected]
    strays += [name for name in expected if name not in plan.tasks]
    if strays:
        raise UserError(
            f"The pipeline and {reference} have different tasks: {', '.join(strays)}.",
            "Give the build's own NAME=VALUE words, check out the commit that it came from, or run doit.",
        )
    scratch = Path(tempfile.mkdtemp(prefix="htpforge-reproduce-")).resolve()
    try:
        copy = copy_repo(workspace, plan, scratch)
        print(f"Building in {copy}, with an empty store.", flush=True)
        _build(copy, ["-n", str(args.n * (args.n > 1)), *settings, *(names if targets or bundle else ())])
        parts = [part for part in CAUSES if not (bundle and part in _NOT_IN_A_BUNDLE)]
        return _compare({name: expected[name] for name in names}, read_lock(copy), parts, reference, plan)
    finally:
        if args.keep:
            print(f"The other build is kept in {scratch}.")
        else:
            remove(scratch)


def _entries_in(bundle: Path, plan: Plan) -> dict[str, Entry]:
    """The bundle's provenance in the lock's form, and an entry for the release task that made it."""
    from htpforge.release.reading import check_bundle

    manifest = check_bundle(bundle)
    version = provenance.tools_in(manifest)["htpforge"]
    entries = {}
    for task in provenance.tasks_in(manifest):
        own = {"htpforge": version} if task["tools"] and task["uses"] != "run" else {}
        outputs = provenance.outputs_in(manifest, task["name"])
        entries[task["name"]] = {**task, "tools": own | task["tools"], "outputs": outputs}
    for last in plan.tasks.values():
        is_release = plan.stages[last.stage]["uses"] == "release"
        if is_release and {other.name for other in plan.upstream(last.needs)} == entries.keys():
            return entries | {last.name: {"outputs": {"bundle": sha256_of(bundle)}}}
    raise UserError(
        f"No release stage of this pipeline has the tasks that {bundle} was made by.",
        "Give the build's own NAME=VALUE words, or check out the commit that it came from.",
    )


def _build(root: Path, words: list[str]) -> None:
    local = {
        "HTPFORGE_CACHE_DIR": str(root / ".htpforge"),
        "HTPFORGE_REMOTE_CACHE": "off",
        "HTPFORGE_SCHEDULER": "off",
    }
    command = [sys.executable, "-P", "-m", "doit", "run", *words]
    if subprocess.run(command, cwd=root, env=os.environ | local | {"PWD": str(root)}).returncode:
        raise UserError(
            "\nNot reproduced: the build failed, as shown above.", "Add --keep to look at its logs."
        )


def _compare(
    expected: Mapping[str, Entry], built: Mapping[str, Entry], parts: list[str], reference: str, plan: Plan
) -> int:
    print()
    earlier: list[str] = []
    for name, old in expected.items():
        new = built[name]
        if "uses" not in old:  # A bundle holds no record of the task that packed it.
            new = {"outputs": {"bundle": new["outputs"]["bundle"]}}
        causes = drift(old, new, parts)
        if outputs := drift(old, new, ["outputs"]):
            print(
                f"Not reproduced. The first task that differs from {reference} is {name}:",
                *outputs,
                sep="\n  ",
            )
            if causes or earlier:
                print(
                    "What else differs, up to there:", *earlier, *(f"{name}: {c}" for c in causes), sep="\n  "
                )
            else:
                cause = why_outputs_vary(plan.stages[plan.tasks[name].stage])
                print(f"Its inputs and tools are the same. {cause}")
            return 1
        earlier += [f"{name}: {cause}" for cause in causes]
    if earlier:
        print("These differ, and changed no output:", *earlier, sep="\n  ")
    print(f"Reproduced: every output of every task ({len(expected)}) is as {reference} has it.")
    return 0
