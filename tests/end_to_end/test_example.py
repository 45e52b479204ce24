"""The bundled example, through the real command, compiler and emulator."""

import shutil

import numpy as np
import onnxruntime
import pytest

from htpforge.cli import main
from htpforge.samples.store import read_samples
from support import REPO
from support.repo import example_repo
from support.toolchain import run_in_stock_ort

STAGES = {"convert", "simplify", "samples", "calibrate", "codegen", "compile", "verify", "release"}
MODEL = "examples/rotation/model"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    repo = example_repo(tmp_path_factory.mktemp("example"))
    repo.doit()
    assert repo.tasks("ran") == STAGES
    return repo


@pytest.fixture
def repo(built, tmp_path):
    return built.copy(tmp_path / "another földer")


def test_the_example_is_small():
    assert sum(path.stat().st_size for path in (REPO / "examples/rotation").rglob("*")) < 1_000_000


def test_stock_onnx_runtime_runs_the_wrapper_agrees_with_verify_and_gets_the_rotations_right(built):
    holdout = read_samples(built.artifact("samples/samples")).holdout
    session = onnxruntime.InferenceSession(built.artifact("simplify/model.onnx"))
    expected = np.concatenate([session.run(None, feed)[0] for feed in holdout])
    results = run_in_stock_ort(built.artifact("compile/model_ctx.onnx"), holdout)
    (reported,) = built.json("verify/accuracy.json")["graphs"][0]["outputs"]
    actual = np.concatenate([result[reported["name"]] for result in results])
    sqnr_db = 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))
    assert reported["sqnr_db"] == pytest.approx(sqnr_db, abs=0.05)
    angles = [int(source.split("_")[1]) for source in holdout.sources]
    assert np.mean(actual.argmax(1) * 90 == angles) > 0.8


def test_a_second_run_does_nothing_and_another_chip_reruns_only_from_compile(repo):
    repo.doit()
    assert repo.tasks("ran") == set()
    repo.edit("SM8650", "SM8550")
    repo.doit("-n", "2")
    assert repo.tasks("ran") == {"compile", "verify", "release"}
    assert repo.json("compile/context.json")["soc"] == "SM8550"


def test_a_cold_build_in_another_folder_gives_the_same_binary(built, tmp_path):
    other = example_repo(tmp_path)
    other.doit("compile")
    assert (
        other.artifact("compile/context.bin").read_bytes()
        == built.artifact("compile/context.bin").read_bytes()
    )


def truncate(repo, name):
    path = repo.root / MODEL / name
    path.write_bytes(path.read_bytes()[:9000])


def rename_an_op(repo):
    path = repo.root / MODEL / "inference.json"
    path.write_text(path.read_text().replace('"1.hardswish"', '"1.frobnicate"'))


def remove_the_samples(repo):
    for path in (repo.root / "examples/rotation/samples").iterdir():
        path.unlink()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda repo: shutil.rmtree(repo.root / MODEL), MODEL),
        (lambda repo: truncate(repo, "inference.pdiparams"), f"{MODEL}/inference.pdiparams"),
        (lambda repo: truncate(repo, "inference.json"), f"{MODEL}/inference.json"),
        (rename_an_op, "frobnicate"),
        (lambda repo: repo.edit("SM8650", "SM8560X"), "Did you mean"),
        (remove_the_samples, "examples/rotation/samples: it holds no samples"),
        (lambda repo: repo.edit("[1, 3, 48, 48]", "[-1, 3, 48, 48]"), "shapes"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_earlier_artifacts_stay_whole(built, repo, damage, words):
    damage(repo)
    output = repo.doit(fails=True)
    assert "pipeline.yaml:" in output
    assert words in output
    for name in ("convert/model.onnx", "compile/context.bin"):
        assert repo.artifact(name).read_bytes() == built.artifact(name).read_bytes()


def test_a_failed_gate_names_layers_and_leaves_no_release(repo):
    repo.edit("min_sqnr_db: 25", "min_sqnr_db: 150")
    output = repo.doit(fails=True)
    assert "below min_sqnr_db: 150" in output
    assert "dB from its weights" in output
    assert (repo.tasks("failed"), repo.tasks("blocked")) == ({"verify"}, {"release"})
    assert not repo.artifact("release/text-rotation.tar.gz").exists()


def test_a_users_metric_and_a_limit_are_applied_and_reported(repo):
    (repo.root / "mine.py").write_text(
        "def total(expected, actual):\n    return sum(actual.values()).sum()\n"
    )
    repo.edit("min_sqnr_db: 25", 'limit: 3, metric: "mine.py:total", min_metric: 0.9')
    repo.doit("verify")
    (graph,) = repo.json("verify/accuracy.json")["graphs"]
    assert graph["metric"] == {"name": "total", "value": pytest.approx(1, abs=0.01)}
    assert graph["samples"] == {"used": 3, "held_out": 16, "limited": True, "random": False}
    (repo.root / "mine.py").write_text("def total(expected, actual):\n    return 0.5\n")
    assert "total is 0.5, below min_metric" in repo.doit("verify", fails=True)


def test_run_prepares_an_image_as_verify_did(built, tmp_path, capsys):
    holdout = read_samples(built.artifact("samples/samples")).holdout
    np.save(tmp_path / "prepared.npy", holdout[0]["x"])
    printed = []
    for sample in (built.root / "examples/rotation/samples" / holdout.sources[0], tmp_path / "prepared.npy"):
        assert main(["run", str(built.artifact("compile/context.bin")), str(sample)]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert "float32 [1, 4]" in printed[0]
