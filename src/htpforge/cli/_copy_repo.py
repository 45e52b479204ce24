"""Copying a model repo to another folder, so that its paths still lead to the same bytes."""

import json
import os
import re
import shutil
from pathlib import Path

from htpforge.engine.keys.lockfile import LOCK
from htpforge.engine.store.workspace import STORE, Workspace
from htpforge.pipeline.model import ARTIFACTS, Plan


def copy_repo(workspace: Workspace, plan: Plan, scratch: Path) -> Path:
    """The copy's root. It has no artifacts, store, lock, git history or virtual environment."""
    root = workspace.root
    left_out = {root / ARTIFACTS, root / STORE, root / LOCK, root / ".git", workspace.store_folder, scratch}

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if (path := Path(folder, name)) in left_out or _is_of_no_use(path)]

    copy = _surround(root, _levels_above(plan), scratch / "elsewhere")
    shutil.copytree(root, copy, symlinks=True, ignore=ignored)
    for folder, folders, files in os.walk(copy):
        os.chmod(folder, 0o700)
        for link in filter(Path.is_symlink, (Path(folder, name) for name in folders + files)):
            target = Path(os.path.realpath(root / link.relative_to(copy)))
            link.unlink()
            link.symlink_to(copy / target.relative_to(root) if target.is_relative_to(root) else target)
    return copy


def _is_of_no_use(path: Path) -> bool:
    plain = path.is_symlink() or path.is_file() or path.is_dir()
    return not plain or path.name == "__pycache__" or os.path.exists(path / "pyvenv.cfg")


def _levels_above(plan: Plan) -> int:
    """How far the pipeline reaches out of the repo with `../`."""
    text = json.dumps([list(plan.code), [vars(task) for task in plan.tasks.values()]])
    return max((len(run) // 3 for run in re.findall(r"(?:\.\./)+", text)), default=0)


def _surround(root: Path, levels: int, place: Path) -> Path:
    """Where the copy goes: below stand-ins for the repo's parents, which link to all else in those."""
    for real in reversed([root, *root.parents][: min(levels, len(root.parents))]):
        place.mkdir()
        for sibling in real.parent.iterdir():
            if sibling != real:
                (place / sibling.name).symlink_to(sibling)
        place /= real.name
    return place
