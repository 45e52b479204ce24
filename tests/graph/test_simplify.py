import numpy as np
import onnx
import pytest
import yaml

from htpforge import UserError
from htpforge.graph import check, opsets
from htpforge.graph.passes import noops
from htpforge.graph.simplify import simplify
from support.graph import assert_static, dims, model, ops, run, simplified


def refusal(source, **options):
    with pytest.raises(UserError) as caught:
        simplify(source, **options)
    return caught.value


def test_shape_arithmetic_is_folded_and_dead_nodes_go():
    body = """s = Shape(x) n = Gather(s, zero) rest = Constant<value_ints=[-1]>() to = Concat<axis=0>(n, rest)
              r = Reshape(x, to) dead = Exp(r) y = Tanh(r)"""
    source = model("float[N,3,W] x", body, zero=[0])
    before = source.SerializeToString()
    result = simplified(source, shapes={"x": [2, 3, 5]})
    assert ops(result) == ["Reshape", "Tanh"]
    assert dims(result.graph.output[0]) == [2, 15]
    assert source.SerializeToString() == before


def test_every_free_dimension_is_listed_with_the_yaml_to_add():
    source = model(
        "float[batch,3,height,width] x, float[batch,?] on", "y = Relu(x) z = Relu(on)", outputs="y, z"
    )
    error = refusal(source)
    for place in ["x: axis 0 (batch)", "x: axis 2 (height)", "x: axis 3 (width)", "on: axis 0", "on: axis 1"]:
        assert place in error.message
    suggested = yaml.safe_load(error.fix.split("\n", 1)[1])
    assert suggested == {"with": {"shapes": {"x": [1, 3, "<height>", "<width>"], "on": [1, "<size>"]}}}


def test_the_yaml_to_add_reuses_sizes_that_were_given():
    source = model("float[n,length] a, float[n,length] b", "y = Add(a, b)")
    options = yaml.safe_load(refusal(source, shapes={"a": [2, 8]}).fix.split("\n", 1)[1])["with"]
    assert options == {"shapes": {"a": [2, 8], "b": [2, 8]}}
    assert ops(simplified(source, **options)) == ["Add"]


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"imag": [1, 3, 8, 8]}, "Did you mean image?"),
        ({"image": [1, 8, 8, 3]}, "declares as [?, 3, ?, ?]"),
        ({"image": [3, 8, 8]}, "declares as [?, 3, ?, ?]"),
        ({"image": [1, 3, -1, 8]}, "under 1"),
        ({"image": [1, 3, 1, 1]}, "Conv (node stem) cannot take inputs of shape [1, 3, 1, 1]"),
        ({"image": [1, 3, 8, 9]}, "Reshape (node flat)"),
        ({"image": [1, 3, 10**6, 10**6]}, "more than 2 GB"),
    ],
)
def test_shapes_that_do_not_fit_are_explained(shapes, words):
    body = "[stem] c = Conv(image, w) [flat] y = Reshape(c, to)"
    assert words in str(
        refusal(model("float[N,3,H,W] image", body, w=(2, 3, 3, 3), to=[1, 72]), shapes=shapes)
    )


DETECTOR = "[head] scores = Sigmoid(x) noisy = Mul(scores, noise) [pick] y = NonZero(noisy)"


def test_a_cut_drops_what_follows_and_the_inputs_that_only_it_read():
    source = model("float[1,4] x, float[N] noise", DETECTOR + " z = my.Op(y)", outputs="z")
    result = simplify(source, outputs=["scores"])
    assert_static(result)
    assert [value.name for value in [*result.graph.input, *result.graph.output]] == ["x", "scores"]
    assert run(result, {"x": np.zeros((1, 4), np.float32)})[0].tolist() == [[0.5] * 4]


@pytest.mark.parametrize(
    ("name", "words"), [("score", "Did you mean scores?"), ("head", "its output: scores")]
)
def test_a_cut_at_no_tensor_gets_a_suggestion(name, words):
    assert words in str(refusal(model("float[1,4] x, float[4] noise", DETECTOR), outputs=[name]))


def test_an_op_whose_size_depends_on_the_data_is_named_with_the_place_to_cut():
    error = refusal(model("float[1,4] x, float[4] noise", DETECTOR))
    assert "NonZero: pick (the size of its output depends on the data" in error.message
    assert "`outputs`" in error.fix and "noisy" in error.fix


def test_all_unknown_ops_are_reported_at_once():
    error = refusal(model("float[4] x", "[one] a = Frobnicate(x) [two] b = my.Op(a) [three] y = my.Op(b)"))
    assert "Frobnicate: one" in error.message and "my.Op: two, three" in error.message


def test_random_ops_are_refused():
    assert "RandomNormal: n" in str(
        refusal(model("float[4] x", "[n] r = RandomNormal<shape=[4]>() y = Add(x, r)"))
    )


BRANCHES = """y = If(c) <
    then_branch = t () => (a) { k = Constant<value_float=2.0>() m = Mul(x, k) a = Tanh(m) },
    else_branch = e () => (b) { b = Exp(x) }>"""


@pytest.mark.parametrize(("size", "left"), [(1, ["Mul", "Tanh"]), (2, ["Exp"])])
def test_a_branch_on_a_shape_is_decided(size, left):
    source = model("float[N] x", f"n = Size(x) c = Equal(n, one) {BRANCHES}", one=1)
    assert ops(simplified(source, shapes={"x": [size]})) == left


def test_a_branch_on_the_data_is_refused():
    assert "control flow" in str(refusal(model("float[2] x, bool c", BRANCHES)))


def test_lists_of_tensors_are_unpacked():
    body = """l = SplitToSequence<axis=1, keepdims=0>(x) a = SequenceAt(l, last) r = Relu(a)
              m = SequenceInsert(l, r) y = ConcatFromSequence<axis=0, new_axis=1>(m)"""
    assert not any("Sequence" in op for op in ops(simplified(model("float[2,3] x", body, last=-1))))


def test_local_functions_are_inlined():
    source = model("float[4] x", "y = local.Square(x)")
    text = '<domain: "local", opset_import: ["": 21]> Square (a) => (b) { b = Mul(a, a) }'
    source.functions.append(onnx.parser.parse_function(text))
    source.opset_import.add(domain="local", version=1)
    assert ops(simplified(source)) == ["Mul"]


def test_outputs_that_are_equal_or_constant_keep_their_names():
    body = "a = Relu(x) b = Relu(x) c = Identity(x) d = Shape(x)"
    simplified(model("float[4] x", body, outputs="a, b, c, d"))


def test_weights_that_are_also_listed_as_inputs_are_constants():
    result = simplify(model("float[4] x, float[4] w", "y = Mul(x, w)", w=(4,)))
    assert [value.name for value in result.graph.input] == ["x"]


def test_nodes_out_of_order_and_stale_shapes_are_mended():
    source = model("float[N] x", "y = Tanh(r) r = Exp(x)", outputs="float[7] y")
    assert dims(simplify(source, shapes={"x": [3]}).graph.output[0]) == [3]


def test_a_half_precision_model_computes_in_float32():
    source = model("float16[2,4] x", "m = MatMul(x, w) y = Tanh(m)", w=np.eye(4, dtype=np.float16) / 2)
    result, feed = simplify(source), {"x": np.ones((2, 4), np.float16)}
    assert_static(result)
    np.testing.assert_allclose(run(result, feed)[0], np.tanh(np.full((2, 4), 0.5)), rtol=1e-6)


def test_the_models_metadata_is_kept_and_its_stack_traces_are_not():
    source = model("float[4] x", "y = Relu(x)")
    source.graph.node[0].doc_string = "/home/someone/model.py"
    onnx.helper.set_model_props(source, {"labels": "cat dog"})
    result = simplify(source)
    assert [(entry.key, entry.value) for entry in result.metadata_props] == [("labels", "cat dog")]
    assert b"someone" not in result.SerializeToString()


def test_a_wrong_rewrite_is_left_out_even_behind_a_saturated_output(monkeypatch):
    monkeypatch.setitem(noops.RULES, "Abs", noops.identity)
    source = model("float[64] x", "a = Abs(x) t = Tanh(a) s = Add(t, big) y = Sigmoid(s)", big=50.0)
    with pytest.warns(UserWarning, match="tensor t differs"):
        assert ops(simplify(source)) == ops(source)


def test_a_result_that_differs_without_any_rewrite_is_an_error(monkeypatch):
    monkeypatch.setattr(opsets, "adapt", lambda *_: None)
    with pytest.warns(UserWarning):
        assert "tensor y differs" in str(refusal(model("float[2,3,4] x", "y = Softmax(x)", opset=11)))


def test_the_check_gives_token_ids_that_reach_the_whole_table():
    table = np.arange(200.0).reshape(50, 4)
    one, other = (
        simplify(model("int64[1,64] ids", "y = Gather(table, ids)", table=rows))
        for rows in (table, np.where(table < 100, table, 0))
    )
    assert check.compare(one, one) is None
    assert check.compare(one, other).tensor == "y"


def test_the_check_takes_a_table_that_is_also_an_output():
    result = simplify(model("float[9,4] x, int64[5] ids", "t = Neg(x) y = Gather(t, ids)", outputs="t, y"))
    assert ops(result) == ["Neg", "Gather"]


@pytest.mark.filterwarnings("error")
def test_a_model_that_amplifies_rounding_errors_passes_the_check():
    lines = [f"p{i} = MatMul(x{i}, w) m{i} = Mul(p{i}, a) x{i + 1} = Sin(m{i})" for i in range(12)]
    result = simplify(model("float[1,16] x0", "\n".join(lines), outputs="x12", w=(16, 16), a=3.3))
    assert ops(result) == ["Gemm", "Sin"] * 12
