import importlib.util
import os
import shutil

import numpy as np
import onnx
import pytest

from support import require
from support.device import ssh_server
from support.models import noise, onnx_model
from support.repo import new_repo

# The outputs have one shape, and neither they nor the inputs are in the order of their names.
MODEL = """(float[1,3,4,4] z, int64[2] ids, float[1,3,4,4] a)
    => (float[1,3,4,4] y, float[2,5] rows, float[1,3,4,4] b) {
    c = Conv(z, w)  y = Add(c, a)  rows = Gather(table, ids)  b = Sub(c, a) }"""
PIPELINE = """\
version: 1
name: "tiny"
matrix: {soc: [SM8650, SM8550]}
stages:
  simplify: {uses: simplify, inputs: {model: model.onnx}}
  samples: {uses: samples, needs: [simplify], inputs: {data: arrays}}
  calibrate: {uses: calibrate, needs: [simplify, samples], with: {precision: w8a16, recipe: fast}}
  codegen: {uses: qnn_codegen, needs: [calibrate], with: {io_names: distinct}}
  compile: {uses: htp_compile, needs: [codegen], with: {soc: "${matrix.soc}"}}
  verify: {uses: verify, needs: [compile]}
  profile: {uses: profile, needs: [compile]}
  release: {uses: release, needs: [verify, profile]}
"""


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    repo, random = new_repo(tmp_path_factory.mktemp("released"), PIPELINE), np.random.default_rng(0)
    onnx.save(onnx_model(MODEL, w=noise(3, 3, 1, 1), table=noise(4, 5)), repo / "model.onnx")
    (repo / "arrays").mkdir()
    for number in range(12):
        z, a = random.uniform(-1, 1, (2, 1, 3, 4, 4)).astype(np.float32)
        np.savez(repo / f"arrays/{number}.npz", z=z, a=a, ids=random.integers(0, 4, 2))
    repo.doit("-n", "2")
    return repo


@pytest.fixture
def packed(released):
    return released.artifact("release/tiny.tar.gz")


@pytest.fixture
def unpacked(packed, tmp_path):
    shutil.unpack_archive(packed, tmp_path / "app", filter="data")
    return tmp_path / "app"


@pytest.fixture
def zig():
    require(importlib.util.find_spec("ziglang"), "install the device extra")


@pytest.fixture
def board(zig, tmp_path, monkeypatch):
    """The folder for commands that the device is to have."""
    (folder := tmp_path / "ssh").mkdir()
    with ssh_server(folder):
        monkeypatch.setenv("PATH", f"{folder / 'client'}:{os.environ['PATH']}")
        yield folder / "board"
