"""A task's gate through the real commands."""

import importlib.util
import json
import re

import numpy as np
import pytest

from support import require
from support.chain import chain
from support.models import noise, onnx_model

# One large feature takes the range of 8 bits from the others, and says nothing about the class.
WEIGHTS = noise(16, 6) * (np.arange(16) > 0)[:, None]
CLASSIFIER = onnx_model("(float[1,16] x) => (float[1,6] y) {y = MatMul(x, w)}", w=np.float32(WEIGHTS))
NAMES = ["ant", "bee", "<b>cat</b>", "dog", "eel", "fox"]
COUNT = 160


def draw(seed):
    return {"x": noise(1, 16, seed=seed) * np.float32([100] + [1] * 15)}


def classifier(folder, calibrate, **verify):
    """The float model is right about three of four held-out samples."""
    repo = chain(
        folder,
        CLASSIFIER,
        calibrate,
        draw,
        COUNT,
        samples={"inputs": {"data": "data", "labels": "labels.csv"}},
        verify={"with": {"task": "classification", "dictionary": "names.txt", **verify}},
        release={"uses": "release", "needs": ["verify"]},
    )
    best = [int((draw(n)["x"] @ WEIGHTS).argmax() + (n % 16 == 3)) % 6 for n in range(COUNT)]
    repo.write("labels.csv", "".join(f"{n:02}.npz,{NAMES[index]}\n" for n, index in enumerate(best)))
    repo.write("names.txt", "\n".join(NAMES))
    return repo


def has_measured(repo):
    [log] = (repo / ".htpforge").rglob("verify.log")
    return "only judged" not in log.read_text()


def test_a_failed_gate_leaves_a_report_and_advice_that_works(tmp_path):
    require(importlib.util.find_spec("fsspec"), "the shared cache needs: pip install 'htpforge[remote]'")
    repo = classifier(tmp_path / "a", {"precision": "w8a8"})
    repo.env["HTPFORGE_REMOTE_CACHE"] = str(tmp_path / "cache")
    other = repo.copy(tmp_path / "b")
    output = repo.doit(code=1)
    assert "above max_drop: 0.01" in output and "SQNR" not in output
    assert {path.name for path in repo.artifact("verify").iterdir()} == {
        "failed-report.html",
        "failed-accuracy.json",
    }
    failed, page = repo.json("verify/failed-accuracy.json"), repo.read("artifacts/verify/failed-report.html")
    task = failed["graphs"][0]["task"]
    assert failed["passed"] is False and "FAILED" in page and "<b>cat" not in page
    assert task["changed_samples"] and all(each["source"] in page for each in task["changed_samples"])
    assert has_measured(repo) and not repo.artifact("release").exists()

    for each, limit in ((repo, 0.9), (other, 0.8)):  # The second finds the measurement in the shared cache.
        each.edit('"task"', f'"max_drop": {limit}, "task"')
        each.doit()
        assert not has_measured(each)
        assert each.json("verify/accuracy.json")["graphs"][0]["task"]["metrics"] == task["metrics"]
        assert not each.artifact("verify/failed-report.html").exists()

    repo.edit('"max_drop": 0.9, ', "")
    advised = re.search(r"precision: (w\d+a\d+)  #", output)[1]
    repo.edit("w8a8", advised)
    assert "too few to decide" in repo.doit()
    assert has_measured(repo) and "top1" in repo.read("artifacts/release/report.html")
    repo.htpforge("check", "artifacts/release/n.tar.gz")


def test_the_metrics_follow_the_labels_and_an_edit_of_them_calibrates_nothing(tmp_path):
    repo = classifier(tmp_path, {})
    repo.doit()
    held_out = [int(e["source"][:-4]) for e in repo.json("samples/samples/index.json")["holdout"]]
    top1 = repo.json("verify/accuracy.json")["graphs"][0]["task"]["metrics"]["top1"]
    assert top1["float"] == top1["binary"] == pytest.approx(np.mean([n % 16 != 3 for n in held_out]))
    repo.write("labels.csv", repo.read("labels.csv").replace(f"\n{held_out[0]:02}.npz", "\nlost.npz"))
    output = repo.doit()
    assert "lost.npz" in output and f"{held_out[0]:02}.npz" in output
    assert repo.tasks("ran") == {"samples", "verify", "release"}


def test_an_own_function_says_which_way_is_better(tmp_path):
    repo = chain(tmp_path, CLASSIFIER, {"precision": "w8a8"}, draw, verify={"with": {"task": "own.py:score"}})
    error = "sum(abs(o['y'] - l['y']).sum() for o, l in zip(outputs, labels))"
    repo.write("own.py", f"def score(outputs, labels): return {{'error': {error}, 'lower_is_better': True}}")
    assert "above max_drop" in repo.doit(code=1)
    repo.replace("own.py", "True", "False")
    repo.doit()
    repo.replace("own.py", ", 'lower_is_better': False", "")
    assert "does not say whether lower is better" in repo.doit(code=1)


@pytest.mark.parametrize(("max_drop", "bits"), [(0.01, "16"), (0.9, "8")])
def test_auto_goes_as_wide_as_the_task_needs(tmp_path, max_drop, bits):
    aim = {"precision": "auto", "task": "classification", "dictionary": "names.txt", "max_drop": max_drop}
    repo = classifier(tmp_path, aim, max_drop=max_drop)
    repo.doit()
    assert bits in json.dumps(repo.json("compile/context.json")["graphs"][0]["inputs"][0]["dtype"])
