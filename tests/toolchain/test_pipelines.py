"""htp_compile's options through the real doit, with verify behind it."""

import json

import numpy as np
import onnx
import pytest

from htpforge.qnn.sdk.library import find_libraries
from support.models import onnx_model
from support.repo import new_repo

PIPELINE = """\
version: 1
name: buckets
matrix:
  width: [8, 16]
stages:
  simplify:
    uses: simplify
    inputs: {model: model.onnx}
    with: {shapes: {x: [1, 64, 4, "${matrix.width}"]}}
  samples: {uses: samples, needs: [simplify], with: {random: 8}}
  calibrate: {uses: calibrate, needs: [simplify, samples], with: {precision: PRECISION, recipe: fast}}
  codegen: {uses: qnn_codegen, needs: [calibrate]}
  compile:
    uses: htp_compile
    COMPILE
  verify: {uses: verify, needs: [compile]}
"""


def doit(folder, *settings, precision="w8a16", words=()):
    weights = np.random.default_rng(0).uniform(-1, 1, (64, 64, 3, 3)).astype(np.float32)
    model = onnx_model("(float[1,64,4,w] x) => (float[1,64,2,v] y) {y = Conv(x, k)}", k=weights)
    onnx.save(model, folder / "model.onnx")
    text = PIPELINE.replace("PRECISION", precision).replace("COMPILE", "\n    ".join(settings))
    process = new_repo(folder, text).start(*words)
    output = process.communicate()[0]
    return process.returncode, output


def test_a_chip_without_fp16_is_refused_at_its_line_before_any_stage_runs(tmp_path):
    status, output = doit(tmp_path, "needs: [codegen]", "with: {soc: qcs6490}", precision="fp16")
    assert status != 0
    assert "pipeline.yaml:16: compile" in output
    assert "QCS6490 has no fp16 support, but calibrate asks for precision: fp16." in output
    assert not (tmp_path / "artifacts/simplify").exists()


@pytest.mark.slow
@pytest.mark.parametrize("share", [False, True])
def test_each_gathered_graph_is_verified(tmp_path, share):
    options = f"with: {{soc: Snapdragon 8 Gen 3, arch: 75, share_weights: {share}}}"
    status, output = doit(tmp_path, "needs: [codegen]", "gather: [width]", options)
    assert status == 0, output
    files = {"context.bin", "context.json", "model_ctx.8.onnx", "model_ctx.16.onnx"}
    files |= {"context.unshared.bin"} if share else set()
    assert {path.name for path in (tmp_path / "artifacts/compile").iterdir()} == files
    accuracy = json.loads((tmp_path / "artifacts/verify/accuracy.json").read_text())
    assert len(accuracy["graphs"]) == 2
    assert accuracy["ran_unshared_twin"] == share


@pytest.mark.slow
def test_the_ort_backend_needs_no_codegen_and_is_verified(tmp_path):
    status, output = doit(
        tmp_path, "needs: [calibrate]", "with: {soc: SM8650, backend: ort}", words=["verify:8"]
    )
    assert status == 0, output
    assert json.loads((tmp_path / "artifacts/compile/8/context.json").read_text())["backend"] == "ort"
    assert (tmp_path / "artifacts/verify/8/accuracy.json").exists()
    assert not (tmp_path / "artifacts/codegen").exists()


@pytest.mark.slow
def test_swapping_the_sdk_at_the_same_path_compiles_again(tmp_path):
    sdk = tmp_path / "sdk/onnxruntime_qnn"
    sdk.mkdir(parents=True)
    for name in ("libQnnHtp.so", "libQnnSystem.so"):
        (sdk / name).symlink_to(find_libraries() / name)
    (sdk.parent / "onnxruntime_qnn.libs").symlink_to(find_libraries().with_name("onnxruntime_qnn.libs"))

    def statuses():
        status, output = doit(
            tmp_path, "needs: [codegen]", "with: {soc: SM8650, sdk: sdk}", words=["verify:8"]
        )
        assert status == 0, output
        tasks = json.loads((tmp_path / "artifacts/last-run.json").read_text())["tasks"]
        return [tasks[f"{name}:8"]["status"] for name in ("codegen", "compile", "verify")]

    assert statuses() == ["ran"] * 3
    other_build = (sdk / "libQnnSystem.so").read_bytes() + b"\0"
    (sdk / "libQnnSystem.so").unlink()
    (sdk / "libQnnSystem.so").write_bytes(other_build)
    assert statuses() == ["up-to-date", "ran", "ran"]
