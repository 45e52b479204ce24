"""htp_compile's outputs, judged by stock ONNX Runtime."""

import numpy as np
import onnx
import pytest

from htpforge import Artifact, UserError
from htpforge.qnn.compile.context import confirm_target
from htpforge.qnn.graph import DataType, Graph, Node, Role, Source, Tensor
from htpforge.qnn.socs import Target
from htpforge.runners.emulator import Emulator
from support.models import run_once
from support.toolchain import (
    compile_files,
    conv_graph,
    feed_for,
    mixed_graph,
    run_compile_stage,
    run_in_stock_ort,
    write_files,
)


def assert_wrapper_agrees_with_emulator(folder, info, feed, *, wrapper="model_ctx.onnx", graph=None):
    onnx.checker.check_model(folder / wrapper)
    [stock] = run_in_stock_ort(folder / wrapper, [feed])
    with Emulator(folder / "context.bin", info) as emulator:
        ours = run_once(emulator, feed, graph)
    assert list(stock) == list(ours)
    for name in ours:
        np.testing.assert_array_equal(stock[name], ours[name], strict=True)
    return ours


def test_context_json_says_what_the_binary_says(tmp_path):
    info = compile_files(tmp_path, conv_graph()[0], soc="snapdragon 8 gen 2", vtcm_mb=4, optimization=2)
    target = {key: info[key] for key in ("soc", "soc_id", "arch", "vtcm_mb", "optimization", "backend")}
    assert list(target.values()) == ["SM8550", 43, "v73", 4, 2, "native"]
    assert info["graphs"][0]["inputs"] == [
        {
            "name": "x",
            "dtype": "uint8",
            "shape": [1, 5, 6, 3],
            "layout": "NHWC",
            "encoding": {"scale": float(np.float32(2 / 255)), "offset": -128},
            "source": {"name": "x", "dtype": "float32", "shape": [1, 3, 5, 6], "permutation": [0, 3, 1, 2]},
        }
    ]
    with pytest.raises(UserError, match="asked for SM8650 with soc_id 57, but its binary says 43"):
        confirm_target(info, Target.of("SM8650"))


def test_the_wrapper_binds_several_oddly_named_inputs_and_outputs(tmp_path):
    graph, feed, _ = mixed_graph(('a="1"', "b/é:0", "ids", "b/é:0_qnn", "0"))
    assert_wrapper_agrees_with_emulator(tmp_path, compile_files(tmp_path, graph), feed)


def test_the_wrapper_casts_fp16_and_restores_a_scalar(tmp_path):
    def port(name, role):
        return Tensor(name, role, DataType.FLOAT_16, (1,), source=Source(name, "float32", (), (0,)))

    tensors = {"x": port("x", Role.INPUT), "y": port("y", Role.OUTPUT)}
    info = compile_files(
        tmp_path, Graph("scalar", tensors, [Node("add", "ElementWiseAdd", ["x", "x"], ["y"])])
    )
    result = assert_wrapper_agrees_with_emulator(tmp_path, info, {"x": np.array(1.5, np.float32)})
    assert result["y"].tolist() == 3


def buckets(folder):
    graphs = {width: conv_graph(width=int(width), channels=(256, 256)) for width in ("8", "4")}
    artifacts = [Artifact(write_files(graph, folder / w), {"width": w}) for w, (graph, _) in graphs.items()]
    return graphs, artifacts


def test_gathered_graphs_of_one_name_share_a_binary_and_each_has_a_wrapper(tmp_path):
    graphs, artifacts = buckets(tmp_path)
    info = run_compile_stage(tmp_path, artifacts)
    assert [(g["name"], g["axes"]) for g in info["graphs"]] == [
        ("net_8", {"width": "8"}),
        ("net_4", {"width": "4"}),
    ]
    for width, (graph, function) in graphs.items():
        feed = feed_for(graph)
        result = assert_wrapper_agrees_with_emulator(
            tmp_path, info, feed, wrapper=f"model_ctx.{width}.onnx", graph=width
        )
        np.testing.assert_allclose(result["y"], function(feed["x"]), atol=0.02)


def test_shared_weights_are_stored_once_and_the_emulator_runs_the_unshared_twin(tmp_path):
    graphs, artifacts = buckets(tmp_path)
    info = run_compile_stage(tmp_path, artifacts, share_weights=True)
    binary, twin = tmp_path / "context.bin", tmp_path / "context.unshared.bin"
    assert info["shared_weights_bytes"] >= 256 * 256
    assert twin.stat().st_size - binary.stat().st_size > 256 * 256 * 0.8
    graph, function = graphs["4"]
    feed = feed_for(graph)
    with Emulator(binary, info) as emulator:
        np.testing.assert_allclose(run_once(emulator, feed, "net_4")["y"], function(feed["x"]), atol=0.02)
    twin.write_bytes(twin.read_bytes() + b"edited")
    with pytest.raises(UserError, match="shares weights between its graphs, which only a device can load"):
        Emulator(binary, info)


def test_a_compile_past_its_time_limit_is_stopped(tmp_path):
    with pytest.raises(UserError, match="had not finished.*\n.*time_limit"):
        compile_files(tmp_path, conv_graph()[0], soc="SM8650", time_limit=1e-4)
