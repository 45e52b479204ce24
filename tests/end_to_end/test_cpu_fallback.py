"""Models of which some nodes stay on the CPU."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from htpforge import UserError
from htpforge.graph.simplify import simplify
from htpforge.model.regions import Placement, pieces
from htpforge.qnn.lowering import unlowerable
from htpforge.verify.pairing import paired
from support import REPO
from support.graph import model, ops, random_feed, run
from support.models import noise, sqnr_db
from support.repo import Repo

WEIGHTS = {"v": noise(32, 32) / 6, "w": noise(32, 32, seed=1) / 6}
LOOP = """Loop<body = b (int64 n, bool on, h) => (bool go, r) { go = Identity(on) m = Mul(h, half)
    s = Softmax<axis=1>(m) t = ReduceMax<axes=[1]>(s) r = Add(m, t) }>(turns, , a)"""
BETWEEN = model(
    "float[16,32] x",
    f"[one] p = MatMul(x, v) a = Tanh(p) [turn] l = {LOOP} [two] q = MatMul(l, w) y = Add(q, a) "
    "k = Greater(y, big) [where] z = NonZero(k) c = Shape<start=0, end=1>(z)",
    outputs="y, c",
    opset=15,
    turns=2,
    half=0.5,
    big=1.0,
    **WEIGHTS,
)


def split(source, **options):
    result = simplify(source, cpu_fallback=True, unlowerable=unlowerable, **options)
    feed = random_feed(result)
    for expected, found in zip(run(source, feed), run(result, feed), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    return result, Placement.of(result)


def test_layers_on_both_sides_of_a_loop_are_two_regions():
    result, placement = split(BETWEEN)
    assert [ops(piece) for piece in pieces(result)] == [["Gemm", "Tanh"], ["Gemm", "Add"]]
    assert {each["op"] for each in placement.cpu} == {"Loop", "NonZero", "others"}
    assert 0.95 < placement.htp_share < 1


def test_bodies_of_an_old_opset_are_brought_up_to_date():
    body = """y = If(c) <then_branch = t () => (a) { u = Unsqueeze<axes=[0]>(p) a = Softmax<axis=1>(u) },
        else_branch = e () => (b) { b = Unsqueeze<axes=[0]>(p) }>"""
    source = model("float[16,32] x, bool c", f"p = MatMul(x, w) {body}", opset=11, w=WEIGHTS["w"])
    assert split(source)[1].regions[0].outputs == ["p"]


def test_the_cut_is_at_floats_and_a_last_top_k_stays_on_the_cpu():
    body = "p = MatMul(x, w) s = Sigmoid(p) best, at = TopK(s, k) y = Mod(at, k)"
    result, placement = split(model("float[16,32] x", body, outputs="y, best", w=WEIGHTS["w"], k=[3]))
    assert placement.regions[0].outputs == ["s"] and placement.cpu[0]["op"] == "TopK"
    assert {"TopK", "Mod"} < set(ops(result))


def test_an_op_without_a_lowering_goes_to_the_cpu_and_a_region_too_small_to_cross_for_follows():
    body = "p = MatMul(x, w) r = Reshape(p, squares) [det] d = Det(r) y = Tanh(d)"
    result, placement = split(model("float[16,32] x", body, w=WEIGHTS["w"], squares=[-1, 2, 2]))
    assert [ops(piece) for piece in pieces(result)] == [["Gemm"]]
    assert placement.cpu[0]["nodes"] == ["det"]


def test_a_model_that_needs_no_cpu_is_left_as_it_would_be():
    source = model("float[16,32] x", "p = MatMul(x, w) y = ArgMax(p)", w=WEIGHTS["w"])
    assert split(source)[0] == simplify(source)


def test_without_it_one_error_has_every_blocker_and_a_cut_that_works():
    source = onnx.ModelProto.FromString(BETWEEN.SerializeToString())
    source.graph.node.append(onnx.parser.parse_node("[det] d = Det(square)"))
    source.graph.input.append(onnx.helper.make_tensor_value_info("square", 1, [2, 2]))
    source.graph.output.add(name="d")
    with pytest.raises(UserError, match=r"(?s)3 nodes.*Loop: turn.*NonZero: where.*Det: det") as error:
        simplify(source, unlowerable=unlowerable)
    assert "cpu_fallback: true" in error.value.fix
    assert ops(simplify(source, outputs=json.loads(error.value.fix.partition("outputs: ")[2]))) == [
        "Gemm",
        "Tanh",
    ]


def test_a_pinned_value_decides_a_branch():
    body = """wide = Equal(sr, rate) y = If(wide) <then_branch = t () => (a) { a = Tanh(x) },
        else_branch = e () => (b) { b = Exp(x) }>"""
    source = model("float[4] x, int64 sr", body, rate=16000)
    with pytest.raises(UserError, match=r"values: \{sr: "):
        simplify(source)
    assert [ops(simplify(source, values={"sr": rate})) for rate in (16000, 8000)] == [["Tanh"], ["Exp"]]
    for wrong, words in [({"sr": 0.5}, "does not fit input sr"), ({"SR": 1}, "Did you mean sr")]:
        with pytest.raises(UserError, match=words):
            simplify(source, values=wrong)


def test_rows_are_paired_whatever_their_order_and_number():
    boxes = np.float32([[0, 0, 9, 9], [20, 20, 40, 40], [50, 0, 60, 9]])
    expected = {"boxes": boxes, "labels": np.array([1, 2, 3])}
    actual = {"boxes": boxes[[2, 0]] + 0.1, "labels": np.array([3, 1])}
    wanted, got, rows = paired(expected, actual, {"boxes": 0, "labels": 0})
    assert rows["boxes"] == (2, 3) and wanted["labels"].tolist() == got["labels"].tolist() == [1, 3]
    assert paired(expected, {name: x[:0] for name, x in actual.items()}, {"boxes": 0, "labels": 0})[2][
        "boxes"
    ] == (0, 3)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("fallback"))
    onnx.save(BETWEEN, repo / "model.onnx")
    (repo / "data").mkdir()
    for seed in range(12):
        np.save(repo / f"data/{seed:02}.npy", noise(16, 32, seed=seed))
    assert "Loop: turn" in repo.htpforge("check", "model.onnx", code=1)
    said = repo.htpforge("init", "model.onnx", "--samples", "data", "--soc", "SM8650")
    assert "cpu_fallback is on, as HTP cannot run its Loop, NonZero" in said
    assert "arithmetic on HTP in 2 graphs" in repo.doit()
    return repo


@pytest.mark.slow
def test_init_and_doit_build_it_whole_and_say_what_runs_where(built):
    [whole] = built.json("compile/context.json")["placement"]
    [graph] = built.json("verify/accuracy.json")["graphs"]
    assert whole["graphs"] == ["model_0", "model_1"] and graph["outputs"][0]["sqnr_db"] > 30
    assert "CPU, Loop: turn" in built.artifact("release/report.html").read_text()
    assert "2 graphs" in built.htpforge("check", next(built.artifact("release").glob("*.tar.gz")))
    assert "y  float32 [16, 32]" in built.htpforge("run", "artifacts/compile/context.bin", "data/00.npy")


@pytest.mark.slow
def test_onnx_runtimes_provider_runs_the_wrapper_as_the_whole_model(built, tmp_path):
    code = """import sys, pathlib, numpy as np, standard_route
[found] = standard_route.emulate(pathlib.Path(sys.argv[1]), [{"x": np.load(sys.argv[2])}])
np.savez(sys.argv[3], **found)"""
    files = built.artifact("compile/model_ctx.onnx"), built / "data/03.npy", tmp_path / "found.npz"
    subprocess.run([sys.executable, "-c", code, *files], cwd=REPO / "benchmarks", check=True)
    assert sqnr_db(run(BETWEEN, {"x": np.load(files[1])})[0], np.load(files[2])["y"]) > 30


@pytest.mark.slow
def test_min_htp_share_is_a_gate(built, tmp_path):
    repo = built.copy(tmp_path / "repo")
    repo.edit("cpu_fallback: true", "cpu_fallback: true\n      min_htp_share: 0.9999")
    assert "below min_htp_share: 0.9999" in repo.doit(fails=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tail", "is_amplified"), [("m = Mul(k, large) y = Sin(m)", True), ("y = Abs(k)", False)]
)
def test_a_failed_gate_says_whether_the_cpu_amplifies_what_htp_gives_it(tmp_path, tail, is_amplified):
    body = f"p = MatMul(x, w) f = Flatten<axis=0>(p) k = Compress(f, keep) {tail}"
    source = model("float[16,32] x, bool[512] keep", body, w=WEIGHTS["w"], large=1e4)
    onnx.save(source, (repo := Repo(tmp_path)) / "model.onnx")
    (repo / "data").mkdir()
    for seed in range(8):
        np.savez(repo / f"data/{seed}.npz", x=noise(16, 32, seed=seed), keep=np.arange(512) > seed)
    repo.htpforge("init", "model.onnx", "--samples", "data", "--soc", "SM8650")
    repo.edit("min_sqnr_db: 20", "min_sqnr_db: 90")
    said = repo.doit("verify", code=1)
    assert 30 < float(re.search(r"worst result of HTP's part is \S+, at ([\d.]+) dB", said)[1]) < 90
    assert ("amplifies small errors" in said) == is_amplified
