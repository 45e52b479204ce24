"""Ops that simplify writes out in others. ONNX Runtime judges the result, and the emulator its binary."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.graph.readers.catalog import EXPANSIONS
from htpforge.graph.simplify import simplify
from htpforge.qnn.lowering import lower, unlowerable
from htpforge.runners.emulator import emulate
from support.graph import model, ops, random_feed, simplified
from support.lowering import db_by_output, quantized, run_float

X, IMAGE, QKV = "float[2,5,8] x", "float[1,2,7,8] x", {"w": (8, 24), "b": (24,)}
NORM = {"g": (8,), "b": (8,)}
TABLES = {"c": (9, 2), "s": (9, 2), "at": [[0, 2, 4, 6, 8]] * 2}
MS = "y = com.microsoft"


def case(inputs, body, opset=21, outputs="y", **constants):
    return model(inputs, body, opset=opset, outputs=outputs, **constants)


CASES = {
    "functions": case(
        X,
        """t = Tanh(x) h = Mul(t, k) a = Acos(h) b = Asin(h) c = Atanh(h) d = Tan(h) e = Sinh(h) f = Cosh(h)
        g = Acosh(f) i = Asinh(x) j = Celu<alpha=2.0>(x) l = Shrink(x) y = Sum(a, b, c, d, e, g, i, j)""",
        k=0.8,
    ),
    "log sums": case(X, "a = ReduceLogSumExp(x, n) e = Abs(x) b = ReduceLogSum(e, n) y = Add(a, b)", n=[-1]),
    "product": case(X, "s = Sigmoid(x) t = Add(s, k) y = ReduceProd<keepdims=0>(t, n)", n=[1], k=0.5),
    "l1 norm": case(X, "y = LpNormalization<p=1, axis=1>(x)"),
    "hardmax": case(X, "y = Hardmax<axis=1>(x)"),
    "last": case(
        X, "y = ArgMax<select_last_index=1, axis=2>(x) z = ArgMin<select_last_index=1>(x)", outputs="y, z"
    ),
    "statistics": case(X, "y, m, d = LayerNormalization(x, g, b)", outputs="y, m, d", **NORM),
    "reverse": case(X, "y = ReverseSequence<batch_axis=0, time_axis=1>(x, n)", n=[3, 5]),
    "pools": case(
        "float[1,2,6,8,8] x",
        """p = MaxPool<kernel_shape=[2,3,2], strides=[2,2,2], pads=[0,1,0,0,1,0]>(x)
        y = AveragePool<kernel_shape=[2,2,2]>(p)""",
    ),
    "lp pools": case(IMAGE, "p = LpPool<kernel_shape=[2,3], strides=[2,1]>(x) y = GlobalLpPool<p=3>(p)"),
    "columns": case("float[1,8,6] x", "y = Col2Im<strides=[2,1]>(x, i, k)", i=[4, 4], k=[2, 2]),
    "scatter": case(
        "float[6,8] x, float[3,8] u",
        'a = ScatterND<reduction="add">(x, at, u) y = ScatterElements<reduction="max">(a, e, u)',
        at=[[1], [-2], [1]],
        e=np.arange(24).reshape(3, 8) % 2,
    ),
    "computed scatter": case(
        "float[6,8] x, float[3,8] u, float[3,6] v",
        'at = ArgMax<axis=1>(v) a = ScatterND<reduction="add">(x, at, '
        'u) y = ScatterND<reduction="min">(a, at, u)',
    ),
    "dft": case("float[2,9,2] x", "a = DFT(x) y = DFT<inverse=1>(a, n)", n=12),
    "stft": case("float[2,100,1] x", "y = STFT(x, hop, w)", hop=12, w=np.hanning(32)),
    "roi": case(
        IMAGE,
        "y = RoiAlign<output_height=3, output_width=2, sampling_ratio=2>(x, r, n)",
        r=[[1.0, 2, 6, 5.5], [-3, 0, 11, 6]],
        n=[0, 0],
    ),
    "deform": case(f"{IMAGE}, float[1,8,6,7] o", "y = DeformConv(x, w, o)", w=(3, 2, 2, 2)),
    "affine grid": case("float[2,2,3] x", "y = AffineGrid(x, n)", n=[2, 1, 4, 5]),
    "scan": case(
        X,
        """last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            body = b (h, r) => (n, o) {
            t = Add(h, r) n = Tanh(t) o = Mul(n, r) }>(start, x)""",
        outputs="y, last",
        start=(2, 8),
    ),
    "attention": case(
        f"{X}, float[2,5,4] k, float[2,5,4] v, float[2,1,3,4] p",
        "y, a, b = Attention<q_num_heads=2, kv_num_heads=1, is_causal=1, softcap=9.0>(x, k, v, , p, p)",
        opset=23,
        outputs="y, a, b",
    ),
    "rotary": case(X, "y = RotaryEmbedding<num_heads=2, interleaved=1>(x, c, s, at)", opset=23, **TABLES),
    "rms": case(X, "y = RMSNormalization(x, g)", opset=23, g=(8,)),
    "runtime rotary": case(X, f"{MS}.RotaryEmbedding(x, at, c, s)", **TABLES),
    "skip norm": case(
        f"{X}, float[2,5,8] r",
        'y, "", "", t = com.microsoft.SkipLayerNormalization(x, r, g, b, b)',
        outputs="y, t",
        **NORM,
    ),
    "skip rms": case(f"{X}, float[2,5,8] r", f"{MS}.SkipSimplifiedLayerNormalization(x, r, g)", g=(8,)),
    "fused product": case(X, f"{MS}.FusedMatMul<alpha=0.5, transA=1>(x, w)", w=(5, 3)),
    "fused conv": case(
        IMAGE, f'{MS}.FusedConv<activation="LeakyRelu", activation_params=[0.2]>(x, w)', w=(3, 2, 2, 2)
    ),
    "packed attention": case(
        X,
        f"h = Mul(x, k) {MS}.Attention<num_heads=2, unidirectional=1>(h, w, b, n)",
        k=0.1,
        n=np.int32([4, 5]),
        **QKV,
    ),
    "heads": case(
        f"{X}, float[2,3,8] k, float[2,3,8] v",
        f"{MS}.MultiHeadAttention<num_heads=2, scale=0.1>(x, k, v, b, m)",
        b=(24,),
        m=np.int32([[1, 1, 0], [1, 1, 1]]),
    ),
    "embedding": case(
        "float[2,5,9] x",
        """n = ArgMax<axis=2, keepdims=0>(x) i = Cast<to=6>(n)
        y, m = com.microsoft.EmbedLayerNormalization(i, , w, p, , g, b)""",
        w=(9, 8),
        p=(6, 8),
        **NORM,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_is_written_out_exactly_in_ops_that_are_lowered(name):
    assert not unlowerable(simplified(CASES[name], tolerance=1e-4))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_is_right_on_the_emulator(name):
    static = simplify(CASES[name])
    feeds = [random_feed(static, spread=1.0)]
    found = emulate(lower(quantized(static, feeds, "w8a16"), name="case"), feeds)
    assert min(db_by_output(run_float(static, feeds), found).values()) > 30


def test_every_expansion_has_a_case_here_or_among_the_node_tests():
    tried = {op for each in CASES.values() for op in ops(each)}
    assert set(EXPANSIONS) - tried == {"Dropout", "GRU", "LSTM", "OneHot", "RNN"}


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["MaxPool", "AveragePool"]),
    *[
        st.lists(st.integers(low, high), min_size=3, max_size=3)
        for low, high in ((2, 3), (1, 3), (1, 2), (0, 1))
    ],
    st.booleans(),
)
def test_any_pool_in_three_dimensions_matches_onnx_runtime(op, kernel, strides, dilations, pads, counts):
    options = f"kernel_shape={kernel}, strides={strides}, dilations={dilations}, pads={pads + pads[::-1]}"
    options += ", count_include_pad=1" * (counts and op == "AveragePool")
    assert op not in ops(simplified(model("float[1,2,6,7,8] x", f"y = {op}<{options}>(x)")))


def test_a_form_that_cannot_be_written_out_is_named_with_the_reason(capsys):
    source = model(f"{IMAGE}, float[1,4] r", "[pool] y = RoiAlign(x, r, n)", n=[0])
    left = simplify(source)  # Pipelines with `backend: ort` build this.
    assert "RoiAlign: pool (only mode avg with a fixed sampling_ratio" in capsys.readouterr().out
    with pytest.raises(UserError, match="RoiAlign 'pool'"):
        lower(left, name="g")
