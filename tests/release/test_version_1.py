"""What commit fa66fd6 stored still opens. repo.tar.xz is a tiny repo that it built, froze and released."""

import json
import tarfile
from pathlib import Path

import pytest

from htpforge.engine.keys.lockfile import read_lock
from htpforge.engine.store.content import sha256_of
from htpforge.engine.store.store import Store
from support.release import htpforge, members_of
from support.repo import Repo


@pytest.fixture
def old(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("version_1") / "repo.tar.xz") as archive:
        archive.extractall(tmp_path / "repo", filter="data")
    monkeypatch.chdir(tmp_path / "repo")
    return Repo(tmp_path / "repo")


def test_the_store_gives_back_every_output_that_the_lock_names(old, tmp_path, capsys):
    records = sorted((old / ".htpforge/records").glob("*/*.json"))
    htpforge(capsys, "cache", "verify")
    htpforge(capsys, "cache", "prune", "--max-size", "1GB")
    store = Store(old / ".htpforge")
    refs = {
        ref for path in records for each in store.read_records(path.stem) for ref in each.outputs.values()
    }
    for number, ref in enumerate(refs):
        store.copy_out(ref, tmp_path / str(number))
    locked = {sha256 for task in read_lock(old.root).values() for sha256 in task["outputs"].values()}
    assert len(locked) > 10 and locked <= set(map(sha256_of, refs))


def test_the_lock_is_read_and_its_drift_is_named(old):
    assert "it has drifted from pipeline.lock" in old.doit("--locked", fails=True)


def test_the_frozen_calibration_builds_on_though_its_stage_has_gained_an_output(old, capsys):
    assert "model_data" not in json.loads(old.read("frozen/calibrate/8/frozen.json"))["outputs"]
    old.doit()
    assert not list((old / ".htpforge/logs").glob("calibrate*"))
    assert old.artifacts()["calibrate/8/model.onnx"] == (old / "frozen/calibrate/8/model.onnx").read_bytes()
    htpforge(capsys, "diff", "tiny.tar.gz", "artifacts/release/tiny.tar.gz")


def test_the_bundle_is_checked_and_its_binary_described(old, capsys):
    htpforge(capsys, "check", "tiny.tar.gz")
    for name, content in members_of(old / "tiny.tar.gz").items():
        if Path(name).name in ("context.bin", "context.json"):
            (old / Path(name).name).write_bytes(content)
    assert "SM8650" in htpforge(capsys, "inspect", "context.bin")
