import numpy as np
import pytest

from support.graph import model, ops, simplified

NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "five": 5.0,
    "six": 6.0,
    "sixth": 0.166667,
    "root2": 1.4142135,
    "inverse": 0.70710678,
    "k": 0.044715,
    "c": 0.7978845608,
}
RELU6 = "a = Add(x, three) r = Clip(a, zero, six)"
ERF = "d = Div(x, root2) e = Erf(d) p = Add(e, one)"
CUBIC = "u = Pow(x, three) v = Mul(k, u) w = Add(x, v) z = Mul(c, w)"
FACTORED = "u = Mul(x, k) v = Mul(u, x) w = Add(v, one) s = Mul(x, c) z = Mul(s, w)"
TANH = "t = Tanh(z) p = Add(one, t) h = Mul(x, half) y = Mul(h, p)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{RELU6} m = Mul(x, r) y = Div(m, six)", "HardSwish"),
        (f"{RELU6} m = Mul(r, sixth) y = Mul(m, x)", "HardSwish"),
        (f"{RELU6} m = Div(x, six) y = Mul(m, r)", "HardSwish"),
        ("a = Add(x, three) r = Relu(a) l = Min(six, r) m = Mul(x, l) y = Div(m, six)", "HardSwish"),
        ("h = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, h)", "HardSwish"),
        (f"{RELU6} y = Div(r, six)", "HardSigmoid"),
        ("m = Div(x, five) a = Add(m, half) y = Clip(a, zero, one)", "HardSigmoid"),
        ("m = Div(x, five) a = Add(m, half) l = Min(a, one) y = Max(l, zero)", "HardSigmoid"),
        (f"{ERF} m = Mul(x, p) y = Mul(m, half)", "Gelu"),
        (f"{ERF} m = Mul(half, x) y = Mul(m, p)", "Gelu"),
        (f"{ERF} m = Div(p, two) y = Mul(x, m)", "Gelu"),
        ("d = Mul(x, inverse) e = Erf(d) h = Mul(x, half) m = Mul(h, e) y = Add(h, m)", "Gelu"),
        (f"{CUBIC} {TANH}", "Gelu"),
        (f"{FACTORED} {TANH}", "Gelu"),
        (f"{CUBIC} d = Mul(z, two) s = Sigmoid(d) y = Mul(x, s)", "Gelu"),
    ],
)
def test_a_written_out_activation_becomes_one_op(body, expected):
    assert ops(simplified(model("float[4,64] x", body, **NUMBERS))) == [expected]


@pytest.mark.parametrize(
    "body",
    [
        "h = HardSigmoid<alpha=0.2>(x) y = Mul(x, h)",
        "a = Add(x, three) r = Clip(a, zero, five) m = Mul(x, r) y = Div(m, six)",
        f"{RELU6} m = Mul(other, r) y = Div(m, six)",
        "d = Div(x, two) e = Erf(d) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)",
        f"z = Mul(x, c) {TANH}",
        "s = Sigmoid(x) y = Mul(x, s)",
    ],
)
def test_a_function_that_is_only_similar_is_left_as_it_is(body):
    result = simplified(model("float[4,64] x, float[4,64] other", body, **NUMBERS))
    assert not {"HardSwish", "Gelu"} & set(ops(result))


def test_hard_swish_is_found_between_the_scales_that_surround_it():
    body = """f = Conv(i, w) s = Mul(f, two) x = Add(s, one) a = Add(x, three) r = Clip(a, zero, six)
              m = Mul(x, r) h = Div(m, six) t = Mul(h, five) y = Conv(t, w)"""
    source = model("float[1,4,3,3] i", body, w=(4, 4, 1, 1), **NUMBERS)
    assert ops(simplified(source)) == ["Conv", "HardSwish", "Conv"]


CENTRE = "m = ReduceMean(x, axes) d = Sub(x, m)"
VARIANCE = f"{CENTRE} q = Pow(d, two) v = ReduceMean(q, axes)"
ROOT = "e = Add(v, eps) s = Sqrt(e)"
AFFINE = "g = Mul(n, gamma) y = Add(g, beta)"


def norm(body, axes=(-1,), parameters=(8,)):
    constants = {"axes": list(axes), "eps": 0.1, "gamma": parameters, "beta": parameters, "count": 8.0}
    return model("float[2,8,3,8] x", body, minus_half=-0.5, bessel=8 / 7, **constants, **NUMBERS)


@pytest.mark.parametrize(
    "body",
    [
        f"{VARIANCE} {ROOT} n = Div(d, s) {AFFINE}",
        f"{VARIANCE} {ROOT} y = Div(d, s)",
        f"{VARIANCE} {ROOT} again = Sub(x, m) n = Div(again, s) {AFFINE}",
        f"{VARIANCE} {ROOT} g = Mul(gamma, d) n = Div(g, s) y = Add(n, beta)",
        f"{VARIANCE} {ROOT} r = Div(one, s) n = Mul(r, d) {AFFINE}",
        f"{VARIANCE} e = Add(eps, v) r = Pow(e, minus_half) n = Mul(d, r) {AFFINE}",
        f"{VARIANCE} u = Mul(v, bessel) e = Add(u, eps) s = Sqrt(e) n = Div(d, s) {AFFINE}",
        f"{CENTRE} q = Mul(d, d) t = ReduceSum(q, axes) v = Div(t, count) {ROOT} n = Div(d, s) {AFFINE}",
        f"""{VARIANCE} {ROOT} r = Reciprocal(s) i = Mul(r, gamma) a = Mul(x, i) b = Mul(m, i)
            o = Sub(beta, b) y = Add(a, o)""",
        f"""{CENTRE} q = Mul(x, x) p = ReduceMean(q, axes) mm = Mul(m, m) u = Sub(p, mm) v = Max(zero, u)
            {ROOT} n = Div(d, s) {AFFINE}""",
    ],
)
def test_a_written_out_layer_norm_becomes_one_op(body):
    assert ops(simplified(norm(body))) == ["LayerNormalization"]


def test_a_layer_norm_over_two_axes_becomes_one_op():
    source = norm(f"{VARIANCE} {ROOT} n = Div(d, s) {AFFINE}", axes=(3, 2), parameters=(3, 8))
    assert ops(simplified(source)) == ["LayerNormalization"]


def test_a_layer_norm_over_channels_runs_channel_last():
    source = norm(f"{VARIANCE} {ROOT} n = Div(d, s) {AFFINE}", axes=(1,), parameters=(8, 1, 1))
    assert ops(simplified(source)) == ["Transpose", "LayerNormalization", "Transpose"]


@pytest.mark.parametrize(
    "body",
    [
        f"{VARIANCE} s = Sqrt(v) e = Add(s, eps) y = Div(d, e)",
        f"{VARIANCE} {ROOT} y = Div(x, s)",
    ],
)
def test_what_only_looks_like_a_norm_is_left_as_it_is(body):
    assert "LayerNormalization" not in ops(simplified(norm(body)))


@pytest.mark.parametrize("tail", ["n = Div(x, s)", "r = Div(one, s) n = Mul(x, r)"])
def test_an_rms_norm_has_no_tensor_of_squares_left(tail):
    source = norm(f"q = Pow(x, two) v = ReduceMean(q, axes) {ROOT} {tail} y = Mul(gamma, n)")
    feed = {"x": np.random.default_rng(0).normal(5, 1, (2, 8, 3, 8)).astype(np.float32)}
    assert ops(simplified(source, feed)) == ["Neg", "Concat", "LayerNormalization", "Slice"]
