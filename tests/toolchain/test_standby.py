"""The compiler starts while the graph is still being generated, which changes nothing but the time."""

import contextlib
import os
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.models import onnx_model
from support.repo import is_alive, new_repo, wait_for

PIPELINE = """\
version: 1
stages:
  simplify: {uses: simplify, inputs: {model: model.onnx}}
  samples: {uses: samples, needs: [simplify], with: {random: 4}}
  calibrate: {uses: calibrate, needs: [samples], with: {precision: w8a16, recipe: fast}}
  codegen: {uses: qnn_codegen, needs: [calibrate]}
  compile: {uses: htp_compile, needs: [codegen], with: {soc: SM8650}}
"""
# For every Python of the build: holds codegen at its first output, and counts the compiler's processes.
SPY = """
import os, pathlib, sys, time

def spy(event, arguments):
    root = os.environ.get("SPIED")
    if event == "open" and str(arguments[0]).endswith("/model.cpp") and "--held" not in sys.argv:
        sys.argv.append("--held")
        pathlib.Path(root + ".pid").write_text(str(os.getpid()))
        os.rename(root + ".pid", root + "/started")
        while os.path.exists(root + ".hold"):
            time.sleep(0.02)
    elif event == "subprocess.Popen" and "sdk.worker" in str(arguments[1]):
        with open(root + ".workers", "a") as workers:
            print(os.getpid(), file=workers)

if any("forkserver" in word for word in sys.orig_argv):
    sys.addaudithook(spy)
"""


def model_repo(folder, **env):
    repo = new_repo(folder, PIPELINE, **env)
    weights = np.random.default_rng(0).uniform(-1, 1, (5, 3, 3, 3)).astype(np.float32)
    model = onnx_model("(float[1,3,8,8] x) => (float[1,5,6,6] y) {y = Conv(x, k)}", k=weights)
    onnx.save(model, repo / "model.onnx")
    return repo


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The binary of a compile stage that ran alone."""
    repo = model_repo(tmp_path_factory.mktemp("plain"))
    repo.doit("codegen")
    repo.doit()
    return (repo / "artifacts/compile/context.bin").read_bytes()


@pytest.fixture
def spied(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    return model_repo(tmp_path / "repo", PYTHONPATH=str(tmp_path), SPIED=str(tmp_path / "repo"))


def starters(repo):
    """For each compiler so far, the process that started it."""
    with contextlib.suppress(FileNotFoundError):
        return [int(pid) for pid in Path(f"{repo.root}.workers").read_text().split()]


def held(repo, *words):
    """A doit in the middle of codegen, the standby, and its compiler."""
    process, _ = repo.start_held(*words)
    (standby,) = wait_for(lambda: starters(repo))
    (compiler,) = wait_for(lambda: Path(f"/proc/{standby}/task/{standby}/children").read_text().split())
    return process, standby, int(compiler)


@pytest.mark.parametrize(
    ("observe", "settings", "count"), [("on", "", 1), ("off", "", 1), ("on", "env: {A: b}, ", 2)]
)
def test_the_early_compiler_gives_the_same_bytes_and_is_not_used_with_another_environment(
    spied, plain, observe, settings, count
):
    spied.env["HTPFORGE_OBSERVE"] = observe
    spied.edit("with: {soc", settings + "with: {soc")
    process, *early = held(spied)
    spied.hold.unlink()
    spied.finish(process)
    assert len(starters(spied)) == count
    assert (spied / "artifacts/compile/context.bin").read_bytes() == plain
    assert not any(map(is_alive, early))


def test_a_standby_that_has_died_is_replaced(spied, plain):
    process, standby, compiler = held(spied)
    os.kill(standby, signal.SIGKILL)
    wait_for(lambda: not is_alive(standby) and not is_alive(compiler))
    spied.hold.unlink()
    spied.finish(process)
    assert (spied / "artifacts/compile/context.bin").read_bytes() == plain


def test_a_standby_whose_turn_never_comes_does_not_outlive_the_build(spied):
    process, *early = held(spied, "codegen")
    spied.hold.unlink()
    spied.finish(process)
    assert not any(map(is_alive, early))
    assert not (spied / "artifacts/compile").exists()


@pytest.mark.parametrize("victim", ["doit", "the fork server"])
def test_a_standby_does_not_outlive_a_kill(spied, victim):
    process, *early = held(spied)
    server = int(Path(f"/proc/{early[0]}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(process.pid if victim == "doit" else server, signal.SIGKILL)
    spied.finish(process, fails=True)
    wait_for(lambda: not any(map(is_alive, early)))
