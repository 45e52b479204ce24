import os
from dataclasses import replace

import numpy as np
import pytest

from htpforge import UserError
from htpforge.model.encoding import Encoding
from htpforge.qnn.compile.compiler import compile_graphs
from htpforge.qnn.graph import DataType, Graph, Node, Role, Tensor
from htpforge.runners.emulator import emulate
from support.toolchain import constant, conv_graph, feed_for


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(DataType.UFIXED_POINT_8, 0.02), (DataType.UFIXED_POINT_16, 0.005), (DataType.FLOAT_16, 0.002)],
)
def test_a_convolution_computes_what_numpy_does(dtype, tolerance):
    graph, function = conv_graph(dtype=dtype)
    feed = feed_for(graph)
    [result] = emulate(graph, [feed])
    assert result["y"].dtype == np.float32
    np.testing.assert_allclose(result["y"], function(feed["x"]), atol=tolerance)


def test_the_bytes_depend_on_neither_folder_nor_locale_nor_cores(tmp_path, monkeypatch):
    graph, _ = conv_graph(width=64, channels=(32, 64))
    first = compile_graphs([graph], soc="SM8650")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert compile_graphs([graph], soc="SM8650") == first
    finally:
        os.sched_setaffinity(0, cores)


def test_the_library_prints_nothing_to_the_terminal(capfd):
    graph, _ = conv_graph()
    emulate(graph, [feed_for(graph)])
    assert capfd.readouterr() == ("", "")


def test_a_refusal_names_the_source_node_its_types_and_the_reason():
    graph, _ = conv_graph()
    graph.nodes[0].params["stride"] = constant("stride", [1, 1, 1])
    with pytest.raises(UserError) as raised:
        compile_graphs([graph], soc="SM8650")
    for part in ("Conv 'stem/conv'", "Conv2d", "SM8650", "sfixed_point_8[1, 1, 3, 4]", "Stride expected"):
        assert part in str(raised.value)


def test_a_failure_of_the_whole_graph_is_traced_to_its_node():
    """A softmax over three million values is valid, and fails only when the graph is prepared."""
    wide, grid = DataType.UFIXED_POINT_16, Encoding.of("uint16", 2.0**-16)
    roles = {"x": Role.INPUT, "a": Role.INTERMEDIATE, "b": Role.INTERMEDIATE, "y": Role.OUTPUT}
    tensors = {name: Tensor(name, role, wide, (1, 1, 1, 8), grid) for name, role in roles.items()}
    for name, role in (("logits", Role.INPUT), ("scores", Role.OUTPUT)):
        tensors[name] = Tensor(name, role, wide, (1, 1, 1, 3_000_000), grid)
    nodes = [
        Node("first", "Relu", ["x"], ["a"]),
        Node("second", "Relu", ["a"], ["b"]),
        Node("huge", "Softmax", ["logits"], ["scores"], origin="Softmax 'head'"),
        Node("last", "Relu", ["b"], ["y"]),
    ]
    with pytest.raises(UserError, match="(?s)refuses Softmax 'head'.*does not fit in 2 MB of VTCM"):
        compile_graphs([Graph("net", tensors, nodes)], soc="QCS6490")


def test_an_op_that_the_library_does_not_have_is_named():
    graph, _ = conv_graph()
    graph.nodes[0].type = "Imaginary"
    with pytest.raises(UserError, match="Conv 'stem/conv'.*Imaginary"):
        compile_graphs([graph], soc="SM8650")


@pytest.mark.parametrize(
    ("tensor", "change", "complaint"),
    [
        ("x", {"encoding": Encoding.of("uint8", 0.0)}, "has the scale 0.0"),
        ("x", {"encoding": Encoding.of("uint8", float("nan"))}, "has the scale nan"),
        ("x", {"encoding": None}, "has no encoding"),
        ("w", {"encoding": Encoding.of("int8", 1.0, axis=3)}, "needs 4 scales"),
        ("w", {"data": np.zeros(5, np.int8)}, "but 5 values"),
        ("y", {"shape": (1, 65536, 65536, 4)}, "4 GB"),
    ],
)
def test_what_the_library_would_take_in_silence_is_refused(tensor, change, complaint):
    graph, _ = conv_graph()
    graph.tensors[tensor] = replace(graph.tensors[tensor], **change)
    with pytest.raises(UserError, match=f"'{tensor}'.*{complaint}"):
        compile_graphs([graph], soc="SM8650")


def test_what_a_chip_lacks_is_refused_for_a_graph_that_the_plan_could_not_see():
    with pytest.raises(UserError, match="QCS6490 has no fp16 support, but Conv 'stem/conv'"):
        compile_graphs([conv_graph(dtype=DataType.FLOAT_16)[0]], soc="QCS6490")
    with pytest.raises(UserError, match="no 16-bit weights, but Conv 'stem/conv'"):
        compile_graphs([conv_graph(dtype=DataType.UFIXED_POINT_16, weight_bits=16)[0]], soc="SM8450")


def test_two_graphs_with_one_name_are_refused():
    with pytest.raises(UserError, match="different names"):
        compile_graphs([conv_graph()[0], conv_graph()[0]], soc="SM8650")
