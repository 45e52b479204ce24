import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.graph import model, ops, run, simplified

LOWEST = float(np.finfo(np.float32).min)
INPUTS = "float[2,3,6,6] x, int64[2,6] mask"
KEEP = "u = Unsqueeze(mask, axes) keep = Cast<to=1>(u) drop = Sub(one, keep)"
FORMS = {
    "additive": "m = Mul(drop, huge) l = Add(x, m)",
    "subtracted": "m = Mul(drop, positive) l = Sub(x, m)",
    "minus one": "d = Sub(keep, one) m = Mul(d, positive) l = Add(m, x)",
    "multiplicative": "k = Mul(x, keep) m = Mul(drop, huge) l = Add(k, m)",
    "masked fill": "c = Equal(u, nought) l = Where(c, huge, x)",
    "where": "c = Cast<to=9>(u) l = Where(c, x, huge)",
    "bias from where": "c = Cast<to=9>(u) m = Where(c, zero, huge) l = Add(x, m)",
    "filled with itself": "e = Expand(drop, full) c = Cast<to=9>(e) m = Where(c, huge, e) l = Add(x, m)",
    "before the scale": "c = Equal(u, nought) w = Where(c, huge, x) l = Div(w, eight)",
    "with a position bias": "m = Mul(drop, huge) b = Add(bias, m) l = Add(x, b)",
    "causal": "l = Add(x, causal)",
    "causal and padding": "w = Where(triangle, x, huge) m = Mul(drop, huge) a = Add(w, m) l = Max(a, lowest)",
    "reshaped": "m = Mul(drop, huge) a = Add(x, m) l = Reshape(a, flat)",
}
PADDED = np.array([[1, 1, 1, 1, 0, 0], [1, 0, 1, 0, 0, 0]])


def attention(body, huge):
    triangle = np.tril(np.ones((6, 6), bool))
    numbers = {"zero": 0.0, "one": 1.0, "eight": 8.0, "nought": 0, "lowest": LOWEST, "positive": -huge}
    shapes = {"axes": [1, 2], "full": [2, 1, 6, 6], "flat": [6, 6, 6], "bias": (3, 6, 6)}
    masks = {"huge": huge, "triangle": triangle, "causal": np.where(triangle, 0, huge)}
    return model(INPUTS, f"{KEEP} {body} y = Softmax(l)", **numbers, **shapes, **masks)


def largest_logit(proto, feed):
    probe = onnx.ModelProto()
    probe.CopyFrom(proto)
    probe.graph.output.add(name=next(node.input[0] for node in proto.graph.node if node.op_type == "Softmax"))
    return np.abs(run(probe, feed)[-1]).max()


def logits(spread=1.0):
    return (np.random.default_rng(0).standard_normal((2, 3, 6, 6)) * spread).astype(np.float32)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("huge", [-1e4, LOWEST])
def test_a_mask_no_longer_takes_the_range_from_the_logits(form, huge):
    feed = {"x": logits(), "mask": PADDED}
    result = simplified(attention(FORMS[form], huge), feed)
    assert largest_logit(result, feed) < 30
    constants = [onnx.numpy_helper.to_array(tensor) for tensor in result.graph.initializer]
    assert max(np.abs(constant).max() for constant in constants) <= 20


@pytest.mark.parametrize(
    "body", [FORMS["masked fill"], FORMS["bias from where"], FORMS["causal"], "m = Log(keep) l = Add(x, m)"]
)
def test_minus_infinity_is_tamed_too(body):
    feed = {"x": logits(), "mask": PADDED}
    assert largest_logit(simplified(attention(body, -np.inf), feed), feed) < 30


@pytest.mark.parametrize(
    ("form", "huge"),
    [("additive", -1e4), ("additive", LOWEST), ("masked fill", -1e4), ("multiplicative", -1e4)],
)
def test_a_row_that_is_all_masked_comes_out_as_it_did(form, huge):
    feed = {"x": logits(), "mask": PADDED * [[1], [0]]}
    simplified(attention(FORMS[form], huge), feed, tolerance=1e-3)  # -1e4 itself rounds the logits so


@pytest.mark.parametrize("huge", [-np.inf, LOWEST])
def test_rows_that_are_zeroed_for_being_nan_still_are(huge):
    source = attention(FORMS["bias from where"], huge)
    guard = model("float y", "n = IsNaN(y) z = Where(n, zero, y)", outputs="z").graph
    source.graph.node.extend(guard.node)
    source.graph.output[0].name = "z"
    assert "IsNaN" not in ops(simplified(source, {"x": logits(), "mask": PADDED * [[1], [0]]}))


@given(
    st.sampled_from(sorted(FORMS)),
    st.sampled_from([0.01, 1, 300]),
    st.lists(st.integers(0, 1), min_size=5, max_size=5),
)
def test_the_result_is_the_same_for_any_mask_and_logits_of_any_size(form, spread, rest):
    feed = {"x": logits(spread), "mask": np.array([[1, *rest], [1, *rest[::-1]]])}
    simplified(attention(FORMS[form], -1e9), feed, tolerance=1e-4)


@pytest.mark.parametrize("mask", [PADDED, PADDED[:, ::-1]], ids=["padded at the end", "at the start"])
def test_a_decoders_padding_that_is_written_into_its_causal_mask_is_tamed(mask):
    body = """u = Unsqueeze(mask, axes) keep = Cast<to=1>(u) s = Add(causal, keep) c = Equal(s, zero)
              w = Where(c, lowest, causal) m = ScatterND(causal, places, w) l = Add(x, m) y = Softmax(l)"""
    causal = np.triu(np.full((2, 1, 6, 6), LOWEST), 1)
    places, feed = np.moveaxis(np.indices(causal.shape), 0, -1), {"x": logits(), "mask": mask.copy()}
    result = simplified(
        model(INPUTS, body, axes=[1, 2], causal=causal, zero=0.0, lowest=LOWEST, places=places), feed
    )
    assert largest_logit(result, feed) < 30
    assert max(np.abs(onnx.numpy_helper.to_array(x)).max() for x in result.graph.initializer) <= 20


@pytest.mark.parametrize(("rows", "stays"), [([0, 1, 2], False), ([0, 2, 1], True), ([0, 1], True)])
def test_only_a_scatter_that_overwrites_all_in_order_is_dropped(rows, stays):
    inputs = f"float[3,4] x, float[{len(rows)},4] z"
    body = "s = ScatterND(x, places, z) y = Add(s, x)"
    assert ("ScatterND" in ops(simplified(model(inputs, body, places=np.array(rows)[:, None])))) == stays


def test_a_mask_given_as_floats_is_checked_with_zeros_and_ones():
    body = "d = Sub(one, mask) m = Mul(d, huge) l = Add(x, m) y = Softmax(l)"
    source = model("float[2,6] x, float[2,6] mask", body, one=1.0, huge=-1e4)
    assert "Where" in ops(simplified(source, {"mask": PADDED.astype(np.float32)}))


@pytest.mark.parametrize(
    "body",
    [
        "l = Add(x, ramp)",
        "t = Tanh(x) m = Mul(t, huge) l = Add(x, m)",
        "l = Mul(x, huge)",
    ],
)
def test_large_numbers_that_are_no_mask_stay(body):
    source = model("float[2,64] x", f"{body} y = Softmax(l)", huge=-1e4, ramp=np.linspace(0, -2000, 64))
    assert "Where" not in ops(simplified(source))
