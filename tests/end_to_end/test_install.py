"""The example builds with an installed htpforge, far from the checkout."""

import shutil
import site
import subprocess
import sys
import venv
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

import htpforge
from support import REPO
from support.repo import example_repo


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_public_surface_is_the_documented_one():
    names = {"Artifact", "Context", "Input", "OptionError", "Output", "Planned", "UserError", "stage"}
    assert set(htpforge.__all__) == names | {"__version__"}
    manual = (REPO / "docs/writing-a-stage.md").read_text()
    assert [name for name in names if name not in manual] == []


def test_the_default_install_is_under_600_mb():
    needed, waiting = {}, ["htpforge"]
    while waiting:
        if (package := distribution(waiting.pop())).name not in needed:
            needed[package.name] = package
            wanted = map(Requirement, package.requires or ())
            waiting += [
                each.name for each in wanted if not each.marker or each.marker.evaluate({"extra": ""})
            ]
    files = {file.locate() for package in needed.values() for file in package.files}
    files |= {*(REPO / "src").rglob("*")}  # An editable install lists none of these.
    assert {"onnxruntime", "sympy"} <= needed.keys() and not {"torch", "paddlepaddle"} & needed.keys()
    assert sum(file.stat().st_size for file in files if file.is_file()) < 600e6


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_example_builds_after_an_install_from(origin, tmp_path):
    source = tmp_path / "source"
    for name in ("src", "stages", "schemas"):
        shutil.copytree(
            REPO / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPO / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *words, cwd=source)
        requirement = f"git+{source.as_uri()}"

    # The dependencies are borrowed from this environment, whose own htpforge a plain path does not bring in.
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (packages,) = (tmp_path / "venv/lib").glob("python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(source)

    repo = example_repo(tmp_path / "repo")
    assert str(packages) in run(python, "-c", "import htpforge.stages as s; print(s.__file__)", cwd=repo.root)
    repo.doit("-m", "doit", program=python)
    assert repo.artifact("release/text-rotation.tar.gz").is_file()
