"""Builds that would pass with a wrong binary if verify trusted simplify, or one figure for a whole output."""

from functools import partial

import numpy as np
import onnxruntime
import pytest

from htpforge.quant.core.read import read_model
from htpforge.quant.measure.parts import find_parts
from htpforge.runners.emulator import Emulator
from support.chain import chain
from support.models import noise, onnx_model, run_once, sqnr_db
from support.quant import feeds_for, model, split_of

HEAD = """(float[1,8,64] x) => (float[1,64,7] y) {
    b = Conv(x, wb)  unit = Sigmoid(b)  boxes = Mul(unit, size)
    s = Conv(x, ws)  scores = Sigmoid(s)  j = Concat<axis=1>(boxes, scores)  y = Transpose<perm=[0,2,1]>(j)
}"""
MASKED = """(float[1,8,64] x, float[1,1,64] m) => (float[1,8,64] y) {
    closed = Sub(one, m)  bias = Mul(closed, huge)  logits = Add(x, bias)  y = Softmax(logits)
}"""
WEIGHTS = {"wb": noise(4, 8, 1) / 3, "ws": noise(3, 8, 1) / 3, "size": 640.0}


@pytest.mark.parametrize("precision", ["w8a8", "auto"])
def test_scores_survive_beside_boxes(tmp_path, precision):
    repo = chain(tmp_path, onnx_model(HEAD, **WEIGHTS), {"precision": precision})
    repo.doit()
    feed = {"x": noise(1, 8, 64, seed=3)}
    [expected] = onnxruntime.InferenceSession(repo / "model.onnx").run(None, feed)
    with Emulator(repo.artifact("compile/context.bin"), repo.json("compile/context.json")) as emulator:
        assert sqnr_db(expected[..., 4:], run_once(emulator, feed)["y"][..., 4:]) > 35
    parts = repo.json("verify/accuracy.json")["graphs"][0]["outputs"][0]["parts"]
    assert [(part["axis"], part["channels"]) for part in parts] == [(2, [0, 1, 2, 3]), (2, [4, 5, 6])]


def test_lost_scores_fail_the_gate(tmp_path):
    repo = chain(tmp_path, onnx_model(HEAD, **WEIGHTS), {"overrides": {"y": {"precision": "w8a8"}}})
    assert "y, channels 4-6 of axis 2: SQNR is 0.00 dB" in repo.doit(code=1)


@pytest.mark.parametrize(
    ("body", "gains", "expected"),
    [
        ("y = Mul(x, g)", [100] * 4 + [1] * 36, [4, 36]),
        ("y = Mul(x, g)", [100] * 39 + [1], [39, 1]),
        ("y = Mul(x, g)", [1] * 20 + [1e-3] + [1] * 19, []),  # One weak feature among many.
        ("y = Mul(x, g)", np.random.default_rng(0).permutation(np.geomspace(1, 100, 40)), []),  # Features.
        ("y = Mul(x, g)", np.random.default_rng(0).permutation([100] * 12 + [1] * 28), [12, 28]),
        ("y = Mul(x, g)", [0] * 20 + [1] * 20, []),
        ("a = Sub(x, g) y = Softplus(a)", [0] * 20 + [9] * 20, []),
        ("a = Sub(x, g) y = Sigmoid(a)", [0] * 20 + [9] * 20, []),  # Classes that the samples lack.
    ],
)
def test_what_counts_as_a_part(tmp_path, body, gains, expected):
    source = model(f"(float[1,8,40] x) => (float[1,8,40] y) {{{body}}}", g=np.float32(gains))
    parts = find_parts(read_model(source), split_of(tmp_path, feeds_for(source, 4)))
    assert [len(part.channels) for part in parts.get("y", ())] == expected


def test_a_mask_that_is_not_0_or_1_is_refused_or_left_alone(tmp_path):
    def draw(seed, every=False):
        soft = 1 - np.abs(noise(1, 1, 64, seed=seed, uniform=True)) * (every or seed == 11) / 1e4
        return {"x": noise(1, 8, 64, seed=seed), "m": np.float32(soft)}

    source = onnx_model(MASKED, one=1.0, huge=-1e4)
    assert "11.npz: input 'm' holds 0.99" in chain(tmp_path / "a", source, {}, draw).doit(code=1)
    repo = chain(
        tmp_path / "b", source, {}, partial(draw, every=True), simplify={"with": {"binary_masks": False}}
    )
    repo.doit()
    info, feed = repo.json("compile/context.json"), draw(3, every=True)
    # The model multiplies the mask by 10,000, and its rounding to 16 bits with it. So both get the same mask.
    step = np.float32(
        next(t for t in info["graphs"][0]["inputs"] if t["source"]["name"] == "m")["encoding"]["scale"]
    )
    feed["m"] = np.rint(feed["m"] / step) * step
    [expected] = onnxruntime.InferenceSession(repo / "model.onnx").run(None, feed)
    with Emulator(repo.artifact("compile/context.bin"), info) as emulator:
        assert sqnr_db(expected, run_once(emulator, feed)["y"]) > 40


def test_a_bad_rewrite_cannot_hide(tmp_path):
    """The samples get past the check on masks, by way of a stage that leaves it out."""
    stage = """
    from htpforge import Input, Output, stage

    @stage(inputs={"model": Input("static_onnx")}, outputs={"samples": Output("samples", "samples")})
    def mine(ctx):
        import numpy as np
        from htpforge.samples.store import write_samples

        feeds = [(str(n), dict(np.load(f"data/{n:02}.npz"))) for n in range(12)]
        write_samples(ctx.outputs["samples"], ["x", "m"], feeds[:8], feeds[8:])
    """

    def draw(seed):
        return {"x": noise(1, 8, 64, seed=seed), "m": np.abs(noise(1, 1, 64, seed=seed, uniform=True))}

    source = onnx_model(MASKED, one=1.0, huge=-1e4)
    repo = chain(tmp_path, source, {}, draw, samples={"uses": "./mine.py", "inputs": {}})
    repo.write("mine.py", stage)
    assert "is not accurate enough" in repo.doit(code=1)


def test_partial_metrics_wrappers_in_commands_warnings_and_files_from_stages(tmp_path):
    long_name = "a" * 251 + ".txt"
    repo = chain(
        tmp_path,
        onnx_model("(float[1,8,64] x) => (float[1,4,64] y) {y = Conv(x, wb)}", **WEIGHTS),
        {},
        verify={"with": {"metric": "metrics.py:close", "min_metric": 0.9}},
        labels={"outputs": {"o": long_name}, "run": "echo > ${outputs.o}"},
        careful={"uses": "./careful.py"},
        load={
            "inputs": {"w": {"stage": "compile", "output": "wrapper"}, "m": {"stage": "simplify"}},
            "run": 'ls "$(dirname ${inputs.w})/context.bin" ${inputs.m}',
        },
        release={
            "uses": "release",
            "needs": ["verify"],
            "inputs": {"files": [{"stage": "labels"}, {"stage": "careful"}]},
        },
    )
    metric = "def within(a, b, limit): return float((abs(a['y'] - b['y']) < limit).mean())"
    repo.write("metrics.py", f"import functools\n{metric}\nclose = functools.partial(within, limit=0.5)")
    stage = "def careful(ctx): ctx.warn('Mind <the> gap.'); ctx.outputs['o'].touch()"
    repo.write("careful.py", f"from htpforge import *\n@stage(outputs={{'o': Output('notes')}})\n{stage}")
    repo.doit()
    assert repo.json("verify/accuracy.json")["graphs"][0]["metric"] == {"name": "within", "value": 1.0}
    files = {file["path"] for file in repo.json("release/manifest.json")["files"]}
    assert files == {f"files/{long_name}", "files/notes"}
    assert "careful: Mind &lt;the&gt; gap." in repo.read("artifacts/release/report.html")
    repo.htpforge("check", "artifacts/release/n.tar.gz")
