import hashlib
import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from htpforge.engine.keys.lockfile import read_lock
from htpforge.schemas import load
from support.release import htpforge
from support.repo import Repo, new_repo

PIPELINE = """\
version: 1
vars: {word: one}
stages:
  first:
    inputs: {text: in.txt}
    outputs: {out: out.txt}
    env: [TOKEN]
    run: ./tool ${vars.word} < ${inputs.text} > ${outputs.out}
  second:
    inputs: {text: {stage: first, output: out}}
    outputs: {out: out.txt}
    run: cat ${inputs.text} > ${outputs.out}
"""


@pytest.fixture
def repo(tmp_path, monkeypatch):
    folder = new_repo(
        tmp_path / "a" / "repo", PIPELINE, {"in.txt": "in\n", "tool": '#!/bin/sh\ncat; echo "$1"\n'}
    ).root
    (folder / "tool").chmod(0o755)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TOKEN", "a secret")
    Repo(folder).doit()
    return folder


def times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if ".htpforge" not in path.parts}


def lock_of(repo):
    return (repo / "pipeline.lock").read_text()


def test_the_lock_of_a_release_fits_its_schema_and_has_the_bundles_hash(built, bundle):
    jsonschema.validate(lock := json.loads(lock_of(built)), load("lock"))
    assert lock["tasks"]["release"]["outputs"]["bundle"] == hashlib.sha256(bundle.read_bytes()).hexdigest()
    assert {"htpforge", "onnxruntime-qnn"} <= lock["tasks"]["compile:SM8650"]["tools"].keys()
    assert str(built) not in lock_of(built)


def test_a_lock_of_version_1_still_opens():
    assert read_lock(Path(__file__).with_name("version_1"))["copy"]["outputs"].keys() == {"out"}


def test_a_fresh_clone_passes_and_a_run_with_nothing_to_do_leaves_the_file_alone(repo, tmp_path):
    clone = shutil.copytree(repo, tmp_path / "clone", ignore=shutil.ignore_patterns("artifacts", ".htpforge"))
    before = (clone / "pipeline.lock").stat()
    Repo(clone).doit("--locked")
    assert set(Repo(clone).last("status").values()) == {"ran"}
    Repo(clone).doit()
    assert (clone / "pipeline.lock").stat().st_ino == before.st_ino
    assert "secret" not in lock_of(clone)


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("in.txt", "in", "other", "first: it has drifted from pipeline.lock:\n  source in.txt: "),
        ("tool", "cat;", "cat ;", "source tool: "),
        ("pipeline.yaml", "word: one", "word: two", "-> ./tool two"),
        ("pipeline.yaml", "second:", "third:", "third is not in the lock\n  second is not in the pipeline"),
    ],
)
def test_drift_fails_before_the_task_runs_and_is_named(repo, file, old, new, said):
    lock = lock_of(repo)
    Repo(repo).edit(old, new, file)
    output = Repo(repo).doit("--locked", fails=True)
    assert said in output
    assert "running" not in output
    assert lock_of(repo) == lock
    Repo(repo).doit()
    Repo(repo).doit("--locked")


def test_other_outputs_from_the_same_inputs_are_drift_even_when_they_are_up_to_date(repo):
    Repo(repo).edit(read_lock(repo)["first"]["outputs"]["out"], "0" * 64, "pipeline.lock")
    assert "output out: 000000000000 -> " in Repo(repo).doit("--locked", fails=True)
    assert Repo(repo).last("status") == {"first": "failed", "second": "blocked"}


def test_a_partial_run_keeps_the_other_entries_and_they_then_show_as_drift(repo):
    before = read_lock(repo)
    Repo(repo).doit("first", "word=two")
    after = read_lock(repo)
    assert (after["first"] != before["first"], after["second"]) == (True, before["second"])
    Repo(repo).doit("--locked", "first", "word=two")
    assert "input text: " in Repo(repo).doit("--locked", "word=two", fails=True)


@pytest.mark.parametrize(
    ("text", "said", "mended"),
    [
        (None, "There is no pipeline.lock", True),
        ("<<<<<<< HEAD\n", "pipeline.lock is damaged", True),
        ('{"version": 1, "tasks": {"first": {"tools": 3}}}', "entry of first is malformed", True),
        ('{"version": 2}', "format version 2", False),
    ],
)
def test_a_bad_lock_is_refused_and_a_plain_run_renews_it_unless_it_is_newer(repo, text, said, mended):
    good = lock_of(repo)
    (repo / "pipeline.lock").unlink()
    if text:
        (repo / "pipeline.lock").write_text(text)
    assert said in Repo(repo).doit("--locked", fails=True)
    Repo(repo).doit()
    assert lock_of(repo) == (good if mended else text)


def test_reproduce_follows_links_and_paths_out_of_the_repo_and_changes_nothing(repo, tmp_path, capfd):
    (repo / "in.txt").rename(tmp_path / "in.txt")
    (repo / "tool").rename(repo.parent / "tool")
    (repo / "tool").symlink_to("../tool")
    Repo(repo).edit("in.txt", "../../in.txt")
    Repo(repo).doit("word=two")
    before = times(tmp_path)
    said = htpforge(capfd, "reproduce", "word=two")
    assert "2 ran" in said
    assert "Reproduced" in said
    assert times(tmp_path) == before


def test_reproduce_names_the_first_stage_that_differs_and_any_cause_that_it_knows(repo, capfd):
    said = htpforge(capfd, "reproduce", "word=two", fails=True)
    assert "differs from pipeline.lock is first:" in said
    assert "first: option run: " in said
    Repo(repo).edit("run: cat ${inputs.text}", "run: pwd")
    Repo(repo).doit()
    said = htpforge(capfd, "reproduce", fails=True)
    assert "differs from pipeline.lock is second:" in said
    assert "Its inputs and tools are the same" in said
