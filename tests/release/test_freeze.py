import json
import shutil

import pytest

from support.release import htpforge
from support.repo import Repo


def binary(repo):
    return (repo / "artifacts/compile/SM8650/context.bin").read_bytes()


@pytest.fixture
def frozen(repo, capsys):
    assert "calibrate:16: now frozen in frozen/calibrate/16/" in htpforge(capsys, "freeze")
    return repo


@pytest.mark.slow
def test_a_clone_builds_the_same_binary_from_the_frozen_files_without_calibrating(frozen, built, capsys):
    shutil.rmtree(frozen / "artifacts")
    shutil.rmtree(frozen / ".htpforge")
    Repo(frozen).doit("compile:SM8650")
    assert binary(frozen) == binary(built)
    assert not list((frozen / ".htpforge" / "logs").glob("calibrate*"))
    entry = json.loads((frozen / "pipeline.lock").read_bytes())["tasks"]["calibrate:8"]
    assert entry["sources"]["frozen/calibrate/8/model.onnx"] == entry["outputs"]["model"]
    assert "tools" not in entry
    assert "already frozen" in htpforge(capsys, "freeze", "calibrate:8")


def test_freezing_rebuilds_nothing_but_the_release_which_names_the_frozen_files(frozen):
    Repo(frozen).doit()
    assert {name for name, status in Repo(frozen).last("status").items() if status == "ran"} <= {
        "calibrate:8",
        "calibrate:16",
        "release",
    }
    assert "frozen/calibrate/8/model.onnx" in (frozen / "artifacts/release/manifest.json").read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("pipeline.yaml", "recipe: fast", "recipe: accurate", "calibrate:8: option recipe: fast -> accurate"),
        ("pipeline.yaml", "mean: 0.5", "mean: 0.4", "samples:8: option preprocess.mean: 0.5 -> 0.4"),
        ("frozen/calibrate/8/encodings.json", "{", "{ ", "encodings.json is missing or was edited"),
        ("frozen/calibrate/8/frozen.json", '"version": 1', '"version": 2', "format version 2"),
        ("frozen/calibrate/8/frozen.json", '"made_from"', "<<<<", "frozen.json is missing or damaged"),
    ],
)
def test_a_frozen_calibration_is_never_used_stale_or_damaged(frozen, file, old, new, said):
    Repo(frozen).edit(old, new, file)
    assert said in Repo(frozen).doit("calibrate:8", fails=True)


@pytest.mark.slow
def test_a_removed_sample_makes_it_stale_and_deleting_it_calibrates_again(frozen):
    min((frozen / "images").iterdir()).unlink()
    assert "samples:8: source images: " in Repo(frozen).doit("calibrate:8", fails=True)
    shutil.rmtree(frozen / "frozen")
    Repo(frozen).doit("calibrate:8")
    assert Repo(frozen).last("status")["calibrate:8"] == "ran"


def test_an_option_that_a_later_version_adds_does_not_make_it_stale(frozen):
    Repo(frozen).edit('"weight_scheme": "per_channel",', "", "frozen/calibrate/8/frozen.json")
    assert "1 ran" in Repo(frozen).doit("calibrate:8")


def test_only_a_current_calibration_is_frozen(repo, capsys):
    assert "uses: calibrate" in htpforge(capsys, "freeze", "verify", fails=True)
    assert "calibrate:8 is not up to date" in htpforge(capsys, "freeze", "precision=w8a16", fails=True)
    assert not (repo / "frozen").exists()
