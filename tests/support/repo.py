"""A copy of a model repo, built with the real `doit`."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support import REPO


@dataclass
class Repo:
    root: Path

    def doit(self, *arguments, ok=True, env=None, python=sys.executable):
        """What it printed, which is never a traceback."""
        done = subprocess.run(
            [python, "-m", "doit", *arguments],
            cwd=self.root,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (done.returncode == 0) == ok, done.stdout
        assert "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def edit(self, old, new):
        path = self.root / "pipeline.yaml"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def artifact(self, name):
        return self.root / "artifacts" / name

    def json(self, name):
        return json.loads(self.artifact(name).read_text())

    def tasks(self, status):
        return {
            name for name, task in self.json("last-run.json")["tasks"].items() if task["status"] == status
        }

    def copy(self, destination):
        return Repo(shutil.copytree(self.root, destination, symlinks=True))


def new_repo(folder, pipeline):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text('[tool.doit]\nloader = "htpforge"\n')
    (folder / "pipeline.yaml").write_text(pipeline)
    return Repo(folder)


def example_repo(folder):
    """The bundled example, outside the checkout."""
    shutil.copytree(REPO / "examples/rotation", folder / "examples/rotation")
    return new_repo(folder, (REPO / "pipeline.yaml").read_text())
