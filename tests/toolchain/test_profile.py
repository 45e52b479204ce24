"""Estimates, `tune` and the profile stage, through the real commands."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge.cli import main
from htpforge.qnn.compile.breakdown import stretches
from htpforge.qnn.compile.estimate import estimate
from htpforge.qnn.compile.target import targets_of
from htpforge.qnn.formats.files import read_graph
from htpforge.qnn.graph import DataType, Graph, Node, Role, Tensor
from htpforge.qnn.socs import Target, all_socs
from support.chain import chain
from support.models import noise, onnx_model

LAYERS = onnx_model(
    """(float[1,32,96,96] x) => (float[1,4] y) {
        a = Conv<pads=[2,2,2,2]>(x, w)  b = Sigmoid(a)  c = GlobalAveragePool(b)  d = Flatten(c)
        y = MatMul(d, v)
    }""",
    w=noise(64, 32, 5, 5) / 20,
    v=noise(64, 4),
)
PROFILE = {"uses": "profile", "needs": ["compile"]}
RELEASE = {"uses": "release", "needs": ["verify", "profile"]}


def layers(folder, calibrate=(), matrix=None, **more):
    def draw(seed):
        return {"x": noise(1, 32, 96, 96, seed=seed)}

    repo = chain(
        folder, LAYERS, {"precision": "w8a8", **dict(calibrate)}, draw, 2, **{"profile": PROFILE} | more
    )
    edit(repo, lambda pipeline: pipeline.update({"matrix": matrix} if matrix else {}))
    return repo


def edit(repo, change):
    change(pipeline := read(repo, "pipeline.yaml"))
    repo.write("pipeline.yaml", json.dumps(pipeline))


def read(repo, name):
    return json.loads((repo / name).read_text())


def graph_of(repo):
    return read_graph(repo / "artifacts/codegen/model_net.json", repo / "artifacts/codegen/model.bin")


def test_each_figure_says_its_kind_and_the_stand_in_works_once(tmp_path):
    socs = ["SM8650", "SM8550", "QCS9100", "SA8797"]
    repo = layers(tmp_path, matrix={"soc": socs}, compile={"with": {"soc": "${matrix.soc}"}})
    assert "stand-in QCS9100's estimate, times 0.61" in repo.doit("profile")
    scaled, plain, own, other = (
        read(repo, f"artifacts/profile/{soc}/profile.json")["graphs"][0] for soc in socs
    )
    assert [g["latency_kind"] for g in (scaled, plain, own, other)] == [
        "scaled_stand_in",
        "stand_in",
        "estimate",
        "estimate",
    ]
    assert plain["latency_ms"] == own["latency_ms"] == pytest.approx(scaled["latency_ms"] / 0.61, rel=0.01)
    assert other["estimated_on"] == "SA8797" and other["latency_ms"] != own["latency_ms"]
    assert own["latency_range_ms"][0] < own["latency_ms"] < own["latency_range_ms"][1]
    assert min(own["ddr_read_bytes"], own["memory_bytes"]["inputs_and_outputs"]) >= 32 * 96 * 96
    assert own["memory_bytes"]["weights"] >= 64 * 32 * 25
    logs = [
        log.read_text()
        for log in (repo / ".htpforge").rglob("*.log")
        if "profile" in str(log.relative_to(repo / "."))
    ]
    assert len(logs) == 4 and sum("measured before" in log for log in logs) == 2


def test_the_gates_stop_a_release_and_the_figures_reach_it(tmp_path, capsys):
    precision = {"precision": "${matrix.precision}"}
    repo = layers(
        tmp_path,
        precision,
        {"precision": ["w8a8", "w8a16"]},
        release=RELEASE,
        verify={"with": {"min_sqnr_db": 10}},
    )
    repo.doit()
    narrow, wide = sorted(
        read(repo, "artifacts/release/manifest.json")["binaries"], key=lambda b: b["memory_mb"]
    )
    assert narrow["variant"] == "w8a8"
    times = [binary["graphs"][0]["profile"]["latency_ms"] for binary in (narrow, wide)]
    assert times[0] < times[1]
    report = (repo / "artifacts/release/report.html").read_text()
    assert "SQNR, dB against estimated latency, ms" in report and report.count('<circle class="point') == 4
    assert main(["check", str(repo / "artifacts/release/n.tar.gz")]) == 0
    assert f"{times[1]:.3g} ms (stand-in" in capsys.readouterr().out

    (repo / "old.json").write_bytes((repo / "artifacts/release/manifest.json").read_bytes())
    edit(repo, lambda pipeline: pipeline["stages"]["compile"]["with"].update(optimization=1))
    repo.doit()
    main(["diff", str(repo / "old.json"), str(repo / "artifacts/release/manifest.json")])
    assert f"latency_ms: {times[1]} ->" in capsys.readouterr().out

    edit(
        repo,
        lambda p: p["stages"]["profile"].update({"with": {"max_latency_ms": 0.001, "max_memory_mb": 0.1}}),
    )
    failed = repo.doit(fails=True)
    assert all(f"above max_{limit}" in failed for limit in ("latency_ms", "memory_mb"))
    assert not (repo / "artifacts/release/n.tar.gz").exists()
    assert read(repo, "artifacts/profile/w8a8/failed-profile.json")["passed"] is False


def test_tune_takes_the_lowest_estimate_within_the_limit(tmp_path):
    options = {"soc": "QCS9100", "tune": True, "vtcm_mb": 2}
    repo = layers(tmp_path, {"precision": "w8a16"}, compile={"with": options})
    repo.doit("profile")
    times = {
        (t.optimization, t.vtcm_mb): estimate(graph_of(repo), t).microseconds for t in targets_of(options)
    }
    info = read(repo, "artifacts/compile/context.json")
    assert list(times) == [(3, 2), (2, 2), (3, 1), (2, 1)] and len(set(times.values())) > 1
    assert (info["optimization"], info["vtcm_mb"]) == min(times, key=times.get)
    assert (
        read(repo, "artifacts/profile/profile.json")["graphs"][0]["latency_ms"] == min(times.values()) / 1000
    )
    assert [t.optimization for t in targets_of(options | {"optimization": 1})] == [1, 1]


def test_onnx_runtime_gives_the_same_estimate_and_the_command_finds_the_slow_part(tmp_path, capsys):
    repo = layers(tmp_path)
    repo.doit("profile")
    ours = read(repo, "artifacts/profile/profile.json")["graphs"][0]["latency_ms"]
    assert (
        main(["profile", str(repo / "artifacts/compile/context.bin"), "--parts", "3", "--soc", "SM8650"]) == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert f"{ours:.3g} ms" in lines[0] and "Conv2d" in lines[-3] and "FullyConnected" in lines[-1]
    assert float(lines[-3].split()[0]) > 2 * float(lines[-1].split()[0])

    edit(repo, lambda p: p["stages"]["codegen"].update({"with": {"io_layout": "source"}}))
    repo.doit("profile")
    ours = read(repo, "artifacts/profile/profile.json")["graphs"][0]["latency_ms"]
    edit(repo, lambda p: p["stages"]["compile"]["with"].update(backend="ort"))
    repo.doit("profile")
    assert read(repo, "artifacts/profile/profile.json")["graphs"][0]["latency_ms"] == pytest.approx(
        ours, rel=0.03
    )


def test_a_profile_does_not_stand_for_a_verification(tmp_path):
    second = {"uses": "htp_compile", "needs": ["codegen"], "with": {"soc": "SM8550"}}
    repo = layers(
        tmp_path,
        other=second,
        profile=PROFILE | {"needs": ["other"]},
        release=RELEASE,
        verify={"with": {"min_sqnr_db": 10}},
    )
    failed = repo.doit(fails=True)
    assert "other is not verified" in failed


@pytest.mark.slow
@pytest.mark.parametrize("soc", [soc for soc in all_socs() if soc.estimates], ids=lambda soc: soc.name)
def test_chips_that_are_said_to_estimate_do(tmp_path, soc):
    (repo := layers(tmp_path)).doit("codegen")
    assert estimate(graph_of(repo), Target.of(soc.name)).microseconds > 0


@settings(max_examples=40)
@given(st.lists(st.integers(1, 99), min_size=1, max_size=30), st.integers(1, 40))
def test_stretches_get_their_own_time_whatever_a_cut_costs(costs, count):
    roles = [Role.INPUT, *[Role.INTERMEDIATE] * (len(costs) - 1), Role.OUTPUT]
    tensors = {
        f"t{n}": Tensor(f"t{n}", role, DataType.FLOAT_16, (1 + n % 3,)) for n, role in enumerate(roles)
    }
    graph = Graph("g", tensors, [Node(str(n), "Op", [f"t{n}"], [f"t{n + 1}"]) for n in range(len(costs))])

    def time_of(part):
        return sum(costs[int(node.name)] for node in part.nodes) + 7 * (part is not graph)

    found = stretches(graph, count, time_of)
    assert [node for each in found for node in each.nodes] == graph.nodes and len(found) <= count
    own = [sum(costs[int(node.name)] for node in each.nodes) for each in found]
    assert np.allclose([each.share * sum(costs) for each in found], own)
