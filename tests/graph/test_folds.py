import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graph import counts, model, ops, simplified

IMAGE = "float[1,4,6,6] x"
NORM = {"gamma": (4,), "beta": (4,), "mean": (4,), "var": np.array([0.5, 1, 2, 3])}
LAYERS = {
    "dense": ("Conv", "", (4, 4, 3, 3)),
    "padded": ("Conv", "<pads=[1,0,1,2]>", (4, 4, 3, 3)),
    "same": ("Conv", '<auto_pad="SAME_UPPER", strides=[2,2]>', (4, 4, 3, 3)),
    "depthwise": ("Conv", "<group=4>", (4, 1, 3, 3)),
    "grouped": ("Conv", "<group=2, dilations=[2,2]>", (4, 2, 2, 2)),
    "transposed": ("ConvTranspose", "<strides=[2,2]>", (4, 4, 3, 3)),
    "transposed grouped": ("ConvTranspose", "<group=2>", (4, 2, 2, 2)),
}
TAKES_A_SHIFT = {"dense", "depthwise", "grouped"}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("constant", [(), (4, 1, 1)])
def test_a_batch_norm_and_arithmetic_after_a_convolution_fold_into_it(layer, constant):
    op, options, weights = LAYERS[layer]
    body = f"""c = {op}{options}(x, w)  n = BatchNormalization(c, gamma, beta, mean, var)
               m = Mul(a, n)  s = Sub(m, b)  y = Div(s, a)"""
    assert ops(simplified(model(IMAGE, body, w=weights, a=constant, b=constant, **NORM))) == [op]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("scale", [-0.3, np.array([1, 2, -1.5, 3]).reshape(4, 1, 1)])
def test_a_multiply_goes_forward_through_padding_but_an_add_does_not(layer, scale):
    op, options, weights = LAYERS[layer]
    source = model(IMAGE, f"m = Mul(x, a) s = Add(m, b) y = {op}{options}(s, w)", w=weights, a=scale, b=0.7)
    assert ops(simplified(source)) == ([op] if layer in TAKES_A_SHIFT else ["Add", op])


def test_channels_are_not_driven_apart_to_save_a_multiply():
    scale = np.array([1, 1e-3, 1, 0]).reshape(4, 1, 1)
    body = "m = Mul(x, a) s = Add(m, b) y = Conv<pads=[1,1,1,1]>(s, w)"
    assert ops(simplified(model(IMAGE, body, w=(4, 4, 3, 3), a=scale, b=0.7))) == ["Mul", "Add", "Conv"]


def test_a_batch_norm_in_front_of_a_convolution_folds_forward():
    body = "n = BatchNormalization(x, gamma, beta, mean, var) y = Conv(n, w, b)"
    assert ops(simplified(model(IMAGE, body, w=(3, 4, 1, 1), b=(3,), **NORM))) == ["Conv"]


def test_a_constant_that_varies_over_the_image_is_left_alone():
    source = model(IMAGE, "c = Conv(x, w) m = Mul(c, a) y = Conv(m, w)", w=(4, 4, 1, 1), a=(6,))
    assert ops(simplified(source)) == ["Conv", "Mul", "Conv"]


def test_a_convolution_that_has_another_reader_keeps_its_weights():
    source = model(IMAGE, "c = Conv(x, w) y = Mul(c, a)", outputs="y, c", w=(4, 4, 1, 1), a=2.0)
    assert ops(simplified(source)) == ["Conv", "Mul"]


def test_shared_weights_are_changed_only_for_the_layer_that_folds():
    body = "c = Conv(x, w, b) m = Mul(c, a) r = Tanh(m) y = Conv(r, w, b)"
    assert ops(simplified(model(IMAGE, body, w=(4, 4, 1, 1), b=(4,), a=2.0))) == ["Conv", "Tanh", "Conv"]


def test_a_scale_passes_through_squeeze_and_excite():
    body = """m = Mul(x, a) p = GlobalAveragePool(m) c = Conv(p, w) s = Sigmoid(c) e = Mul(m, s)
              y = Conv(e, w)"""
    assert counts(simplified(model(IMAGE, body, w=(4, 4, 1, 1), a=0.3)))["Mul"] == 1


def test_a_scale_is_not_counted_once_where_it_arrives_twice():
    body = "m = Mul(x, a) p = GlobalAveragePool(m) e = Mul(m, p) y = Conv(e, w)"
    assert counts(simplified(model(IMAGE, body, w=(4, 4, 1, 1), a=0.3)))["Mul"] == 2


@pytest.mark.parametrize(("scale", "left"), [(2.0, ["Conv", "Relu"]), (-2.0, ["Conv", "Relu", "Mul"])])
def test_only_a_positive_scale_passes_through_relu(scale, left):
    source = model(IMAGE, "c = Conv(x, w) r = Relu(c) y = Mul(r, a)", w=(4, 4, 1, 1), a=scale)
    assert ops(simplified(source)) == left


def test_a_residual_gate_becomes_one_clip_and_one_multiply():
    body = """p = GlobalAveragePool(x) c = Conv(p, w) s = HardSigmoid<alpha=0.3>(c) e = Mul(x, s)
              y = Add(x, e)"""
    assert ops(simplified(model(IMAGE, body, w=(4, 4, 1, 1)))) == ["GlobalAveragePool", "Conv", "Clip", "Mul"]


def test_linear_layers_become_gemms_that_keep_their_names():
    body = """s = Mul(x, a) t = Add(s, a) [first] p = MatMul(t, w) q = Add(b, p) r = Relu(q)
              [second] u = MatMul(r, w) y = Mul(u, b)"""
    result = simplified(model("float[2,3,4] x", body, w=(4, 4), a=(4,), b=(4,)))
    assert ops(result) == ["Reshape", "Gemm", "Relu", "Gemm", "Reshape"]
    assert [node.name for node in result.graph.node if node.op_type == "Gemm"] == ["first", "second"]
    assert [node.output[0] for node in result.graph.node[1:3]] == ["q", "r"]


@pytest.mark.parametrize("options", ["<transB=1>", "<alpha=0.5, beta=2.0>", "<transA=1>"])
@pytest.mark.parametrize("bias", [(), (4,), (4, 1), (4, 4)])
def test_every_kind_of_gemm_keeps_its_result(options, bias):
    body = f"s = Mul(x, a) t = Add(s, a) p = Gemm{options}(t, w, c) q = Mul(p, a) y = Add(q, a)"
    result = simplified(model("float[4,4] x", body, w=(4, 4), a=(4,), c=bias))
    assert ops(result) == ["Gemm"] or "transA" in options


def test_the_scale_of_attention_goes_into_the_query_part_of_a_fused_projection():
    body = """p = MatMul(x, w) r = Reshape(p, heads) t = Transpose<perm=[2,0,3,1,4]>(r)
              q = Gather(t, zero) k = Gather(t, one) v = Gather(t, two) kt = Transpose<perm=[0,1,3,2]>(k)
              l = MatMul(q, kt) s = Div(l, root) a = Softmax(s) y = MatMul(a, v)"""
    source = model("float[1,5,8] x", body, w=(8, 24), heads=[1, 5, 3, 2, 4], zero=0, one=1, two=2, root=20.0)
    expected = {"Reshape": 2, "Gemm": 1, "Transpose": 2, "Split": 1, "MatMul": 2, "Softmax": 1}
    assert counts(simplified(source)) == expected


def test_a_scale_goes_into_an_embedding_table():
    source = model("int64[1,5] x", "e = Gather(table, x) y = Mul(e, a)", table=(256, 4), a=16.0)
    assert ops(simplified(source)) == ["Gather"]


@pytest.mark.parametrize(
    ("pad", "amounts", "reader", "left"),
    [
        ("Pad(x, pads)", [0, 0, 1, 2, 0, 0, 0, 1], "Conv<pads=[1,1,1,1]>(p, w)", 0),
        ("Pad(x, pads, , axes)", [1, 2], "Conv(p, w)", 0),
        ("Pad(x, pads)", [0, 0, 1, 1, 0, 0, 1, 1], "AveragePool<kernel_shape=[3,3]>(p)", 0),
        ("Pad(x, pads)", [0, 0, 1, 1, 0, 0, 1, 1], "MaxPool<kernel_shape=[3,3]>(p)", 1),
        ("Pad(x, pads, fill)", [0, 0, 1, 1, 0, 0, 1, 1], "Conv(p, w)", 1),
        ('Pad<mode="reflect">(x, pads)', [0, 0, 1, 1, 0, 0, 1, 1], "Conv(p, w)", 1),
        ("Pad(x, pads)", [0, 0, -1, 1, 0, 0, 1, 1], "Conv(p, w)", 1),
    ],
)
def test_only_zero_padding_goes_into_its_reader(pad, amounts, reader, left):
    source = model(IMAGE, f"p = {pad} y = {reader}", pads=amounts, axes=[-1], fill=1.0, w=(4, 4, 3, 3))
    assert ops(simplified(source)).count("Pad") == left


@pytest.mark.parametrize(
    ("window", "left"),
    [
        ("kernel_shape=[3,3], strides=[2,2]", 0),
        ("kernel_shape=[2,2], ceil_mode=1", 0),
        ("kernel_shape=[2,2], strides=[2,2], ceil_mode=1", 1),
        ("kernel_shape=[2,2], pads=[0,0,1,1]", 1),
    ],
)
def test_padding_with_minus_infinity_goes_into_a_max_pool(window, left):
    body = f"p = Pad(x, pads, fill) y = MaxPool<{window}>(p)"
    assert (
        ops(simplified(model(IMAGE, body, pads=[0, 0, 0, 0, 0, 0, 1, 1], fill=-np.inf))).count("Pad") == left
    )


def test_changed_weights_and_tensors_lose_their_names():
    body = "c = Conv(x, w) m = Mul(c, a) r = Tanh(m) y = Conv(r, v)"
    graph = simplified(model(IMAGE, body, w=(4, 4, 1, 1), v=(4, 4, 1, 1), a=2.0)).graph
    assert [tensor.name for tensor in graph.initializer] == ["w_folded", "v"]
    assert [node.output[0] for node in graph.node] == ["m", "r", "y"]


def test_simplifying_twice_changes_nothing():
    body = "m = Mul(x, a) s = Add(m, a) c = Conv<pads=[1,1,1,1]>(s, w) t = Tanh(c) y = MatMul(t, v)"
    once = simplified(model(IMAGE, body, w=(4, 4, 3, 3), v=(6, 2), a=2.0))
    assert simplified(once) == once


STEPS = [
    "Mul({x}, number)",
    "Mul(channels, {x})",
    "Mul({x}, columns)",
    "Div({x}, positive)",
    "Add({x}, number)",
    "Sub({x}, channels)",
    "Sub(number, {x})",
    "Neg({x})",
    "BatchNormalization({x}, gamma, beta, mean, var)",
    "LayerNormalization({x}, gamma)",
    "InstanceNormalization({x}, gamma, beta)",
    "Conv({x}, point, beta)",
    "Conv<pads=[1,1,1,1], group=2>({x}, kernel)",
    "ConvTranspose<pads=[1,1,1,1], group=2>({x}, kernel)",
    "MatMul({x}, matrix)",
    "MatMul({x}, {other})",
    "Relu({x})",
    "LeakyRelu({x})",
    "Min({x}, positive)",
    "HardSigmoid({x})",
    "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x})",
    "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>({x})",
    "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>({x})",
    "Transpose<perm=[0,2,3,1]>({x})",
    "Transpose<perm=[0,3,1,2]>({x})",
    "Add({x}, {other})",
    "Mul({x}, {other})",
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3)), min_size=3, max_size=10), st.booleans())
def test_any_mix_of_layers_and_arithmetic_keeps_its_results(steps, second_output):
    names = ["x", *(f"t{index}" for index in range(len(steps)))]
    lines = [
        f"{names[index + 1]} = " + step.format(x=names[index], other=names[max(0, index - back)])
        for index, (step, back) in enumerate(steps)
    ]
    constants = {"number": -0.7, "positive": 1.5, "channels": (4, 1, 1), "columns": (4,), "matrix": (4, 4)}
    outputs = ", ".join([names[-1], names[2]][: 1 + second_output])
    weights = {"point": (4, 4, 1, 1), "kernel": (4, 2, 3, 3)}
    source = model("float[1,4,4,4] x", "\n".join(lines), outputs=outputs, **constants, **weights, **NORM)
    simplified(source, tolerance=2e-4)
