import platform

import pytest

from support.release import TINY_PIPELINE, htpforge
from support.repo import environment, new_repo


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", environment()["PATH"])


def test_it_compiles_and_runs_a_graph_and_leaves_nothing_behind(tmp_path, capsys):
    said = htpforge(capsys, "doctor")
    assert "the emulator ran it correctly" in said
    assert said.endswith("This host runs every stage.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("system", "machine", "advice"),
    [
        (
            "Darwin",
            "arm64",
            ["macOS on arm64", "run here: paddle_to_onnx", "do not: htp_compile", "linux/amd64"],
        ),
        ("Linux", "aarch64", ["do not: htp_compile"]),
        ("Windows", "AMD64", ["No stage runs here", "WSL 2"]),
    ],
)
def test_other_hosts_are_told_which_stages_run_and_what_to_do(monkeypatch, capsys, system, machine, advice):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    said = htpforge(capsys, "doctor", fails=True)
    assert [words for words in advice if words not in said] == []


def test_all_problems_are_reported_at_once(tmp_path, monkeypatch, capsys):
    new_repo(tmp_path, TINY_PIPELINE.replace("SM8550", "SM855"), {"bin/doit": ""})
    (tmp_path / "bin" / "doit").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HTPFORGE_CACHE_DIR", "pipeline.yaml/store")
    said = htpforge(capsys, "doctor", "--sdk", "bin", fails=True)
    for problem in ("belongs to another Python", "holds no libQnnHtp.so", "cannot be written", "Unknown SoC"):
        assert problem in said
    assert "Found 4 problems." in said
