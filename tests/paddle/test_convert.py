import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from htpforge import OptionError, UserError
from htpforge.paddle.convert import convert
from support import REPO
from support.paddle_models import Legacy, Pir, legacy_classifier, pir_classifier, run

IMAGE = np.random.default_rng(0).normal(size=(2, 3, 6, 9)).astype(np.float32)


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def counting(shape):
    return np.arange(int(np.prod(shape)), dtype=np.float32).reshape(shape)


def test_both_formats_give_the_same_plain_graph(tmp_path):
    pir, legacy = pir_classifier(tmp_path / "pir"), legacy_classifier(tmp_path / "legacy")
    ops = [
        "Conv",
        "HardSwish",
        "Resize",
        "Tile",
        "MaxPool",
        "GlobalAveragePool",
        "Reshape",
        "MatMul",
        "Softmax",
    ]
    for graph in (pir, legacy):
        model = convert(graph)
        onnx.checker.check_model(model, full_check=True)
        assert [node.op_type for node in model.graph.node] == ops
    np.testing.assert_array_equal(run(pir, {"x": IMAGE}), run(legacy, {"x": IMAGE}))


def test_dynamic_dimensions_stay_dynamic_unless_shapes_fixes_them(tmp_path):
    graph = pir_classifier(tmp_path)
    model = convert(graph)
    assert dims(model.graph.input[0]) == ["x_dim0", 3, "x_dim2", "x_dim3"]
    assert dims(model.graph.output[0]) == ["x_dim0", 4]
    assert dims(convert(graph, shapes={"x": [1, -1, 8, -1]}).graph.input[0]) == [1, 3, 8, "x_dim3"]


def test_nodes_are_named_after_their_layers(tmp_path):
    assert convert(pir_classifier(tmp_path)).graph.node[0].name == "Net/Stem/Conv2D/conv2d.0"


def test_the_preprocessing_spec_travels_with_the_model(tmp_path):
    (tmp_path / "inference.yml").write_text("PreProcess: {}\n")
    (entry,) = convert(pir_classifier(tmp_path)).metadata_props
    assert (entry.key, entry.value) == ("paddle.inference_yml", "PreProcess: {}\n")


def test_the_bytes_depend_on_neither_folder_nor_hash_seed_and_paddle_is_never_imported(tmp_path):
    script = (
        "import sys; from htpforge.paddle.convert import convert; model = convert(sys.argv[1]);"
        "assert 'paddle' not in sys.modules; sys.stdout.buffer.write(model.SerializeToString())"
    )
    command = [sys.executable, "-c", script, legacy_classifier(tmp_path / "one")]
    other = subprocess.run(command, env={"PYTHONHASHSEED": "7"}, capture_output=True, check=True).stdout
    assert other == convert(legacy_classifier(tmp_path / "two")).SerializeToString()


@pytest.mark.parametrize(
    ("options", "place", "words"),
    [
        ({"shapes": {"xx": [1, 3, 8, 8]}}, "shapes.xx", "Did you mean x?"),
        ({"shapes": {"x": [1, 8, 8, 3]}}, "shapes.x", "which is [-1, 3, -1, -1]"),
        ({"shapes": {"x": [3, 8, 8]}}, "shapes.x", "does not fit"),
        ({"outputs": ["logit"]}, "outputs", "Did you mean logits?"),
        ({"opset": 9}, "opset", "Use 13 to 23"),
    ],
)
def test_a_wrong_option_is_named(options, place, words, tmp_path):
    with pytest.raises(OptionError) as error:
        convert(legacy_classifier(tmp_path), **options)
    assert error.value.option == place
    assert words in str(error.value)


def test_a_cut_at_a_reassigned_variable_gives_its_last_value(tmp_path):
    model = convert(legacy_classifier(tmp_path), outputs=["conv"])
    assert [node.op_type for node in model.graph.node] == ["Conv", "HardSwish"]
    assert [output.name for output in model.graph.output] == ["conv"]
    assert len(model.graph.initializer) == 1


def test_all_unsupported_ops_are_reported_at_once_with_a_cut_that_works(tmp_path):
    m = Pir()
    x, factor = m.input("x", [-1, 3, 6, 9]), m.input("scale_factor", [-1, 2])
    head = m.op("sigmoid", x, struct_name="/Head/")
    m.op("unused_and_unknown", x)
    odd = m.op("pad3d", m.op("unsqueeze", head, m.ints([0])), m.ints([1] * 6), mode="mirror")
    boxes = m.op(
        "generate_proposals", m.op("frobnicate", head, factor, struct_name="/Post/"), struct_name="/Nms/"
    )
    graph = m.save(tmp_path, m.op("relu", boxes), odd)
    with pytest.raises(UserError) as error:
        convert(graph)
    assert error.value.message.splitlines() == [
        f"{graph} has 3 unsupported ops:",
        "  pad3d: the mode mirror is not supported (at pad3d.0)",
        "  frobnicate: this op is unknown to htpforge (at Post/frobnicate.0)",
        "  generate_proposals: the size of its output depends on the data, and htpforge does not convert it "
        "(at Nms/generate_proposals.0)",
    ]
    cut = json.loads(error.value.fix.partition("outputs: ")[2])
    assert cut == ["unsqueeze.0", "Head/sigmoid.0"]
    np.testing.assert_allclose(run(graph, {"x": IMAGE}, outputs=cut)[1], 1 / (1 + np.exp(-IMAGE)), atol=1e-6)


def test_legacy_control_flow_that_overwrites_a_variable_is_not_skipped(tmp_path):
    m = Legacy()
    state = m.op("relu", "state", X=m.input("x", [2]))
    m.op("while", state, X=["only_in_the_body"], Condition="x")
    with pytest.raises(UserError, match=r'while: control flow(.|\n)*outputs: \["state@1"\]'):
        convert(m.save(tmp_path, state))


def test_outputs_may_be_an_input_a_constant_or_one_tensor_twice(tmp_path):
    m = Pir()
    x = m.input("x", [2])
    y = m.op("relu", x)
    graph = m.save(tmp_path, m.op("assign", x), m.weight("w", [5, 6]), y, y)
    onnx.checker.check_model(convert(graph), full_check=True)
    found = run(graph, {"x": np.float32([-1, 2])})
    assert np.array(found).tolist() == [[-1, 2], [5, 6], [0, 2], [0, 2]]


def test_an_old_file_keeps_its_one_element_scalars_and_its_way_to_reverse(tmp_path):
    m = Legacy()
    x = m.input("x", [4])
    m.declare("last", [1])
    last = m.op("slice", "last", Input=x, axes=[0], starts=[-1], ends=[0], decrease_axis=[0])
    back = m.op("strided_slice", "back", Input=x, axes=[0], starts=[2**31 - 1], ends=[-1], strides=[-1])
    found = run(m.save(tmp_path, last, back), {"x": counting([4])})
    assert [array.tolist() for array in found] == [[3], [3, 2, 1, 0]]


def test_legacy_ops_that_paddle_3_has_dropped_match_numpy(tmp_path):
    m = Legacy()
    x, ones = m.input("x", IMAGE.shape), m.weight("ones", np.ones(3))
    wide = m.op("unsqueeze", "wide", X=x, axes=[1])
    results = {
        m.op("pad2d", "edge", X=x, paddings=[1, 2, 3, 0], mode="edge"): np.pad(
            IMAGE, [(0, 0), (0, 0), (1, 2), (3, 0)], "edge"
        ),
        m.op("pad2d", "filled", X=x, paddings=[1, 2, 3, 0], pad_value=2.0, data_format="NHWC"): np.pad(
            IMAGE, [(0, 0), (1, 2), (3, 0), (0, 0)], constant_values=2
        ),
        m.op("fill_zeros_like", "zeros", X=x): IMAGE * 0,
        m.op("reshape", "flat", X=x, shape=[0, -1]): IMAGE.reshape(2, -1),
        m.op("transpose", "turned", X=x, axis=[3, 2, 1, 0]): IMAGE.T,
        wide: IMAGE[:, None],
        m.op("squeeze", "narrow", X=wide, axes=[1]): IMAGE,
        m.op("sync_batch_norm", "norm", "Y", X=x, Mean=ones, Variance=ones, epsilon=3.0): (IMAGE - 1) / 2,
        m.op("assign_value", "typed", shape=[2], dtype=5, fp32_values=[1.5, 2.0]): np.float32([1.5, 2]),
        m.op("hard_swish", "swish", X=x, threshold=2.0, scale=4.0, offset=1.0): (
            IMAGE * np.clip(IMAGE + 1, 0, 2) / 4
        ),
    }
    for found, wanted in zip(run(m.save(tmp_path, *results), {"x": IMAGE}), results.values(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6, strict=True)


def one_op(folder, kind, shape, dynamic, operand, **attributes):
    m = Pir()
    x = m.input("x", [-1 if dynamic else size for size in shape])
    return run(m.save(folder, m.op(kind, x, m.ints(operand), **attributes)), {"x": counting(shape)})[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("op")


@given(array_shapes(min_dims=0, max_dims=3), st.booleans(), st.lists(st.integers(1, 3), max_size=5))
def test_tile_matches_numpy(folder, shape, dynamic, repeats):
    found = one_op(folder, "tile", shape, dynamic, repeats)
    np.testing.assert_array_equal(found, np.tile(counting(shape), repeats), strict=True)


@given(array_shapes(max_dims=3), st.booleans(), st.data())
def test_roll_matches_numpy(folder, shape, dynamic, data):
    axes = data.draw(st.lists(st.integers(-len(shape), len(shape) - 1), max_size=3))
    shifts = [data.draw(st.integers(-40, 40)) for _ in axes or [None]]
    found = one_op(folder, "roll", shape, dynamic, shifts, axis=axes)
    np.testing.assert_array_equal(found, np.roll(counting(shape), shifts, axes or None), strict=True)


@given(
    st.sampled_from(
        [("constant", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
    ),
    st.sampled_from(["NCDHW", "NDHWC"]),
    st.booleans(),
    st.lists(st.integers(0, 2), min_size=6, max_size=6),
)
def test_pad3d_matches_numpy(folder, modes, layout, dynamic, amounts):
    shape = (2, 3, 4, 5, 3)
    found = one_op(folder, "pad3d", shape, dynamic, amounts, mode=modes[0], data_format=layout)
    pairs = {"W": amounts[0:2], "H": amounts[2:4], "D": amounts[4:6]}
    wanted = np.pad(counting(shape), [pairs.get(axis, (0, 0)) for axis in layout], modes[1])
    np.testing.assert_array_equal(found, wanted, strict=True)


def test_the_op_table_in_the_docs_is_current():
    script = REPO / "docs/make_paddle_ops.py"
    page = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    current = (REPO / "docs/paddle-ops.md").read_text(encoding="utf-8")
    assert page == current, "run: python docs/make_paddle_ops.py > docs/paddle-ops.md"
