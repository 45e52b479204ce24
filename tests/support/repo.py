"""A model repo in a folder, driven through the real commands."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support import REPO

BIN = Path(sys.executable).parent
LOADER = '[tool.doit]\nloader = "htpforge"\n'
PATIENCE = 120  # Seconds. Only a test that is about to fail waits this long.

# For a command: says that it has started, then waits until the test lets it go on.
_HELD = '[ -e "$PWD.hold" ]'
HOLD = f"if {_HELD}; then echo $$ > pid; mv pid started; while {_HELD}; do sleep 0.02; done; fi"


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def pipeline_text(stages, top=""):
    body = textwrap.indent(textwrap.dedent(stages).strip("\n"), "  ")
    head = "".join(f"{line}\n" for line in textwrap.dedent(top).strip("\n").splitlines())
    return f"version: 1\n{head}stages:\n{body}\n"


def environment(**variables):
    """This Python's commands come first on PATH."""
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}


def new_repo(folder, pipeline=None, files=(), **env):
    repo = Repo(folder, **env)
    texts = {"pyproject.toml": LOADER, "pipeline.yaml": pipeline, **dict(files)}
    for name, text in texts.items():
        if text is not None:
            repo.write(name, text)
    return repo


def example_repo(folder):
    """The bundled example, outside the checkout."""
    shutil.copytree(REPO / "examples/rotation", folder / "examples/rotation")
    return new_repo(folder, (REPO / "pipeline.yaml").read_text())


class Repo:
    def __init__(self, root, **env):
        self.root = Path(root)
        self.env = env
        self.hold = Path(f"{root}.hold")  # In the repo, it would be something that the stage depends on.

    def __fspath__(self):
        return str(self.root)

    def copy(self, destination):
        return Repo(shutil.copytree(self.root, destination, symlinks=True), **self.env)

    def __truediv__(self, name):
        return self.root / name

    def write(self, name, text, *, executable=False):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        if executable:
            path.chmod(0o755)

    def sneak(self, name, text):
        """Edit a file, and keep its size and mtime."""
        before = (self.root / name).stat()
        self.write(name, text)
        assert (self.root / name).stat().st_size == before.st_size
        os.utime(self.root / name, ns=(before.st_atime_ns, before.st_mtime_ns))

    def read(self, name):
        return (self.root / name).read_text(encoding="utf-8")

    def replace(self, name, old, new):
        assert old in self.read(name)
        (self / name).write_text(self.read(name).replace(old, new), encoding="utf-8")

    def edit(self, old, new, name="pipeline.yaml"):
        self.replace(name, old, new)

    def pipeline(self, stages, top=""):
        self.write("pipeline.yaml", pipeline_text(stages, top))

    def start(self, *words, program="doit", env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        env = environment(**self.env | (env or {}))
        command = [BIN / program, *words]
        return subprocess.Popen(command, cwd=self.root, env=env, start_new_session=True, **options)

    def start_held(self, *words):
        """A doit that has reached a stage with HOLD in it, and that stage's process id."""
        (self / "started").unlink(missing_ok=True)
        self.hold.touch()
        process = self.start(*words)
        wait_for(lambda: (self / "started").exists() or process.poll() is not None)
        assert process.poll() is None, process.communicate()[0]
        return process, int(self.read("started"))

    def finish(self, process, code=0, *, fails=False, traceback=False, patience=PATIENCE):
        output = process.communicate(timeout=patience)[0]
        assert process.returncode != 0 if fails else process.returncode == code, output
        assert traceback or "Traceback" not in output, output
        return output

    def doit(self, *words, code=0, fails=False, traceback=False, **options):
        """What doit printed. Only the user's own code may show a traceback."""
        process = self.start(*words, **options)
        return self.finish(process, code, fails=fails, traceback=traceback, patience=10 * PATIENCE)

    def htpforge(self, *words, code=0):
        return self.doit(*words, code=code, program="htpforge")

    def build(self, *words, **options):
        """Each task's status after a doit."""
        self.doit(*words, **options)
        return self.last("status")

    def last(self, field):
        return {name: task[field] for name, task in self.json("last-run.json")["tasks"].items()}

    def tasks(self, status):
        return {name for name, found in self.last("status").items() if found == status}

    def artifact(self, name):
        return self.root / "artifacts" / name

    def json(self, name):
        return json.loads(self.artifact(name).read_bytes())

    def artifacts(self):
        folder = self / "artifacts"
        files = [path for path in folder.rglob("*") if path.is_file() and path.name != "last-run.json"]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
