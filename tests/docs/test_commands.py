"""The commands in the docs work. tests/support/docs.py says how a page is read."""

import argparse
import importlib
import re
import shutil
import subprocess

import pytest

from htpforge.cli import COMMANDS
from support import REPO
from support.docs import PAGES, blocks, script
from support.repo import Repo, environment

# These would change the environment that runs the tests, or start the tests again.
NEVER_RUN = re.compile(r"\b(pip3? install|apt(-get)? install|sudo|pytest)\b")


def bash(text, folder, **variables):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    options = {"cwd": folder, "env": environment(**variables), "stdin": subprocess.DEVNULL, "timeout": 1500}
    return subprocess.run(["bash", "-c", text], **options, **output)


@pytest.fixture(scope="module")
def built_checkout(tmp_path_factory):
    """What a reader has after the README's first screen."""
    folder = tmp_path_factory.mktemp("docs") / "htpforge"
    local = shutil.ignore_patterns("artifacts", ".htpforge", "pipeline.lock", "__pycache__")
    for name in ("benchmarks", "docs", "examples", "schemas"):
        shutil.copytree(REPO / name, folder / name, ignore=local)
    for name in ("pipeline.yaml", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPO / name, folder)
    Repo(folder).doit()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if script(name, text)])
def test_the_commands_on_a_page_run(page, built_checkout, tmp_path, test_data):
    assert not any(NEVER_RUN.search(block.commands) for block in blocks(PAGES[page]) if block.runs)
    checkout = shutil.copytree(built_checkout, tmp_path / "htpforge")
    done = bash(script(page, PAGES[page]), checkout, HTPFORGE_TEST_DATA=str(test_data), HOME=str(tmp_path))
    assert done.returncode == 0, done.stdout[done.stdout.rfind(f"--- {page}:") :]


@pytest.mark.parametrize("page", PAGES)
def test_a_block_of_commands_runs_or_says_why_not(page):
    for block in blocks(PAGES[page]):
        place = f"{page}:{block.line}"
        assert block.marks.get("not run") != "", f"{place}: give a reason"
        assert not (block.runs and NEVER_RUN.search(block.commands)), (
            f"{place}: mark it <!-- not run: ... -->"
        )
        unlabelled = not block.language and re.match(r"(\$ |doit\b|htpforge )", block.text)
        assert not unlabelled, f"{place}: label it sh, console or text"


@pytest.mark.parametrize("page", PAGES)
def test_even_a_command_that_cannot_run_here_has_real_flags(page):
    for block in blocks(PAGES[page]):
        for name, rest in re.findall(
            r"^htpforge ([\w-]+)([^|;&#\n]*)", block.commands.replace("\\\n", ""), re.M
        ):
            assert name in COMMANDS, f"{page}:{block.line}"
            parser = argparse.ArgumentParser()
            importlib.import_module(f"htpforge.cli.{name.replace('-', '_')}").configure(parser)
            flags = set(re.findall(r" (--[\w-]+)", rest))
            known = parser._option_string_actions.keys()
            assert parser._subparsers or flags <= known, f"{page}:{block.line}"


@pytest.mark.parametrize(
    ("markdown", "works"),
    [
        ("```sh\nmkdir a; cd a\n```\n```console\n$ touch \\\n b\nfalse\n$ test -f ../a/b\n```", True),
        ("<!-- file: a/b.yaml -->\n```yaml\nx: '$y'\n```\n```sh\ngrep -F \"'\\$y'\" a/b.yaml\n```", True),
        ("<!-- setup: touch a -->\n<!-- not run: why -->\n```sh\nfalse\n```\n```sh\nrm a\n```", True),
        ("<!-- fails -->\n```sh\nfalse\ntrue\n```", True),
        ("<!-- fails -->\n```sh\ntrue\n```", False),
        ("```sh\nfalse\ntrue\n```", False),
        ("```sh\nfalse && true\n```\n```sh\ntrue\n```", False),
    ],
)
def test_a_page_fails_just_when_one_of_its_commands_misbehaves(markdown, works, tmp_path):
    assert (bash(script("page.md", markdown), tmp_path).returncode == 0) == works
