"""The one model of benchmarks/zoo.py that is published as ONNX. The others' exporters need torch."""

import importlib.util
import shutil

import numpy as np
import pytest
from zoo_export import piper

from support import require
from support.release import htpforge
from support.repo import Repo


@pytest.mark.slow
def test_pipers_whole_voice_builds_with_no_file_edited(tmp_path, capsys):
    require(shutil.which("espeak-ng"), "install espeak-ng")
    require(importlib.util.find_spec("huggingface_hub"), "install the hub extra")
    (samples := tmp_path / "samples").mkdir()
    for number, arrays in enumerate(piper(tmp_path)):
        np.savez(samples / f"{number:02}.npz", **arrays)
    given = ["--samples", samples, "--soc", "QCS9100", "--into", tmp_path]
    said = htpforge(capsys, "init", tmp_path / "model.onnx", *given)
    assert "cpu_fallback is on" in said and "Task: speech." in said
    (repo := Repo(tmp_path)).doit("verify")
    [graph] = repo.json("verify/accuracy.json")["graphs"]
    assert graph["placement"]["htp_share"] >= 0.95 and graph["task"]["metrics"]["mel_error"]["binary"] <= 0.01
