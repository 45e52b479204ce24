import math
import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge.api import no_progress
from htpforge.errors import UserError
from htpforge.qnn.compile.compiler import compile_graphs
from htpforge.qnn.lowering import lower
from htpforge.quant.calibrate import calibrate
from htpforge.quant.core.read import read_model
from htpforge.quant.core.scheme import PRECISIONS, Scheme
from htpforge.quant.improve import smoothing
from htpforge.quant.improve.equalize import Prepared, equalize
from htpforge.quant.measure.cost import added_bytes
from htpforge.quant.measure.diagnose import layer_errors
from htpforge.quant.measure.output_error import leads_by_one_sample, typical_share
from htpforge.quant.search import recipes
from htpforge.quant.search.validation import ValidationScore
from support.models import noise
from support.quant import block, feeds_for, grids, model, output_db, split_of, widths


def both_recipes(source, folder, precision, **options):
    samples, held_out = split_of(folder, feeds_for(source, 20)), feeds_for(source, 4, first_seed=500)
    return [
        output_db(source, calibrate(source, samples, precision=precision, recipe=recipe), held_out, **options)
        for recipe in ("fast", "accurate")
    ]


@pytest.mark.parametrize(("precision", "spread"), [("w8a8", 2), ("w8a16", 3)])
def test_uneven_channels_are_equalised(tmp_path, precision, spread):
    fast, accurate = both_recipes(block(spread=spread), tmp_path, precision)
    assert accurate > fast + 6


def test_uneven_channels_are_equalised_through_a_hard_swish_on_the_emulator(tmp_path):
    fast, accurate = both_recipes(block("HardSwish", spread=1.5), tmp_path, "w8a8", emulated=True)
    assert accurate > fast + 6


@pytest.mark.parametrize(("channels", "groups", "taps"), [(41, 1, 127), (768, 16, 128), (96, 96, 2001)])
def test_a_layer_with_many_inputs_is_fitted_in_bounded_memory(tmp_path, channels, groups, taps):
    """The second is as wide as wav2vec2's. The inputs' correlations would take 0.2, 4.8 and 3.1 GB."""
    outputs = max(groups, 8)
    source = model(
        f"(float[1,{channels},{taps + 23}] x) => (float[1,{outputs},24] y)"
        f"{{ y = Conv<group = {groups}>(x, w) }}",
        w=noise(outputs, channels // groups, taps),
    )
    level = np.s_[:, :1, :1]  # All inputs share it, so that a few samples show how they are correlated.
    feeds = [{"x": feed["x"][level] + feed["x"] / 8} for feed in feeds_for(source, 12)]
    samples = split_of(tmp_path, feeds[:8])
    tracemalloc.start()
    built = [calibrate(source, samples, recipe=recipe) for recipe in ("fast", "accurate")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    fast, accurate = (output_db(source, each, feeds[8:]) for each in built)
    assert accurate > fast + 3 and peak < 1e9


STEPS = {
    "relu": "{o} = Relu({i})",
    "leaky": "{o} = LeakyRelu({i})",
    "sigmoid": "{o} = Sigmoid({i})",
    "hard swish": "{o} = HardSwish({i})",
    "pool": "{o} = AveragePool<kernel_shape = [3,3], pads = [1,1,1,1]>({i})",
    "shift": "{o} = Add({i}, half)",
    "subtract from": "{o} = Sub(half, {i})",
    "scale": "{o} = Mul(half, {i})",
    "square": "{o} = Mul({i}, {i})",
    "residual": "{o} = Add({i}, t0)",
    "input residual": "{o} = Add({i}, x)",
    "gate": "{o}m = GlobalAveragePool({i}) {o}g = Conv({o}m, w) {o}s = Sigmoid({o}g) {o} = Mul({o}s, {i})",
    "broadcast": "{o}m = GlobalAveragePool({i}) {o} = Add({i}, {o}m)",
    "concat": "{o}c = Concat<axis = 1>({i}, t0, x) {o} = Conv({o}c, wide)",
    "stack": "{o}c = Concat<axis = 2>({i}, t0) {o} = MaxPool<kernel_shape = [5,1]>({o}c)",
    "swap": "{o} = Transpose<perm = [0,2,1,3]>({i})",
    "rows": "{o}r = Reshape({i}, flat) {o} = Reshape({o}r, cube)",
    "matmul": "{o} = MatMul({i}, square)",
    "norm": "{o} = LayerNormalization({i}, gain, gain)",
    "depthwise": "{o} = Conv<group = 4, pads = [1,1,1,1]>({i}, taps, gain)",
    "transposed": "{o} = ConvTranspose({i}, w)",
}


@settings(max_examples=60)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4))
def test_equalising_and_smoothing_never_changes_what_the_model_computes(tmp_path_factory, steps):
    body = " ".join(STEPS[step].format(i=f"t{n}", o=f"t{n + 1}") for n, step in enumerate(steps))
    uneven = np.logspace(-1, 0.3, 4)
    source = model(
        f"(float[1,4,4,4] x) => (float[1,4,4,4] y) {{ t0 = Conv(x, w) {body} y = Conv(t{len(steps)}, w) }}",
        w=noise(4, 4, 1, 1) * uneven[:, None, None, None],
        wide=noise(4, 12, 1, 1),
        taps=noise(4, 1, 3, 3),
        square=noise(4, 4) * uneven,
        gain=uneven,
        half=0.5,
        flat=[1, 4, 16],
        cube=[1, 4, 4, 4],
    )
    feeds, net, scheme = feeds_for(source, 2), read_model(source), Scheme(PRECISIONS["w8a8"])
    samples = split_of(tmp_path_factory.mktemp("equalize"), feeds)
    measured = recipes.Calibrator(net, scheme, samples, "accurate", no_progress).measured
    equalized = equalize(Prepared(net, scheme, measured), [node.name for node in net.nodes])
    assert output_db(source, equalized.net.to_onnx(), feeds) > 90
    with mock.patch.multiple(smoothing, LEAST_GAIN=0, ADDED_SHARE=1):
        wide = smoothing.smoothed(replace(equalized, scheme=Scheme(PRECISIONS["w8a16"])), measured)
    assert output_db(source, wide.net.to_onnx(), feeds) > 90


def test_the_plain_result_wins_when_fitting_does_harm(tmp_path, monkeypatch):
    def harmful(net, scheme, found, *_, **__):
        spoilt = net.copy()
        spoilt.constants["w3"] = -net.constants["w3"]
        return spoilt, found, {}

    monkeypatch.setattr(recipes, "correct", harmful)
    assert min(both_recipes(block(), tmp_path, "w8a16")) > 30


def energies(decibels):
    return np.array([[[1], [10 ** (-each / 10)]] for each in decibels])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(20, 40), min_size=3, max_size=16), st.data())
def test_one_touchy_sample_makes_no_lead(levels, data):
    plain = np.array(levels)
    fitted = plain + 6
    fitted[data.draw(st.integers(0, len(plain) - 1))] = -10
    assert typical_share(energies(plain)) < typical_share(energies(fitted))
    assert leads_by_one_sample(energies(plain), energies(fitted))
    assert not leads_by_one_sample(energies(plain), energies(plain - 3))


@pytest.mark.parametrize("count", [1, 5])
def test_the_same_samples_give_the_same_bytes_however_few(tmp_path, count):
    source = block("HardSwish", spread=1)
    samples = split_of(tmp_path, feeds_for(source, count))
    first, second = (calibrate(source, samples, precision="w8a8").SerializeToString() for _ in range(2))
    assert first == second


def test_memory_does_not_grow_with_the_samples(tmp_path):
    source = model("(float[1,8,64,64] x) => (float[1,8,64,64] y) { y = Conv(x, w) }", w=noise(8, 8, 1, 1))
    peaks = []
    for count in (6, 60):
        samples = split_of(tmp_path / str(count), feeds_for(source, count))
        tracemalloc.start()
        calibrate(source, samples)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def bottleneck():
    """Harmless layers, and in their midst a tensor `big` whose range one channel takes from the others."""
    return model(
        """(float[16,8] x) => (float[16,8] y) {
            a = Gemm(x, w) b = Gelu(a) c = Gemm(b, v) d = Gelu(c) big = Add(d, up) e = Min(big, six)
            f = Gemm(e, u) g = Gelu(f) h = Gemm(g, t) y = Gelu(h)
        }""",
        **{name: noise(8, 8, seed=seed) / 2 for seed, name in enumerate("wvut")},
        up=[255.0] + [0.0] * 7,
        six=6.0,
    )


def auto(folder, **options):
    source = bottleneck()
    quantized = calibrate(source, split_of(folder, feeds_for(source, 10)), precision="auto", **options)
    return quantized, output_db(source, quantized, feeds_for(source, 10), emulated=True)


def test_auto_widens_only_the_sensitive_layers(tmp_path):
    quantized, found_db = auto(tmp_path, target_sqnr_db=30)
    assert {name for name, (_, bits) in widths(quantized).items() if bits == 16} - {"d_op"} == {
        "big_op",
        "e_op",
    }
    assert found_db > 30


def test_auto_widens_nothing_if_8_bits_suffice(tmp_path):
    assert set(widths(auto(tmp_path, target_sqnr_db=1, recipe="fast")[0]).values()) == {(8, 8)}


def test_auto_widens_weights_only_when_allowed(tmp_path):
    with pytest.raises(UserError, match="60 dB is out of reach.* w8a16.*\n.*max_weight_bits: 16"):
        auto(tmp_path / "8", target_sqnr_db=60)
    quantized, found_db = auto(tmp_path / "16", target_sqnr_db=60, max_weight_bits=16)
    assert "int16" in {grid.dtype for grid in grids(quantized).values()}
    assert found_db > 60


def test_diagnosis_shows_where_the_signal_is_lost(tmp_path):
    source = bottleneck()
    samples = split_of(tmp_path, feeds_for(source, 4))
    errors = layer_errors(source, calibrate(source, samples, precision="w8a8", recipe="fast"), samples)
    by_tensor = {error.tensor: error for error in errors}
    assert list(by_tensor) == ["a", "b", "c", "d", "big", "e", "f", "g", "h", "y"]
    assert by_tensor["d"].cumulative_db > 28 > 23 > by_tensor["e"].cumulative_db
    assert by_tensor["b"].weights_db == math.inf > by_tensor["a"].weights_db > 35


def test_diagnosis_does_not_depend_on_the_order_of_the_nodes(tmp_path):
    source = model("(float[1,8] x) => (float[1,8] y) {a = Tanh(x) b = Sigmoid(x) y = Add(a, b)}")
    samples = split_of(tmp_path, feeds_for(source, 4))
    quantized = calibrate(source, samples, precision="w8a8", recipe="fast")
    expected = set(layer_errors(source, quantized, samples))
    source.graph.node.insert(0, source.graph.node.pop(1))
    assert set(layer_errors(source, quantized, samples)) == expected
    assert len(expected) == 3


def test_diagnosis_sees_through_equalisation(tmp_path):
    source = block("HardSwish", spread=2)
    samples = split_of(tmp_path, feeds_for(source, 8))
    quantized = calibrate(source, samples, precision="w8a8")
    errors = layer_errors(source, quantized, samples)
    assert quantized.metadata_props
    assert min(min(error.cumulative_db, error.weights_db, error.activations_db) for error in errors) > 15
    assert errors[-1].cumulative_db == pytest.approx(
        output_db(source, quantized, list(samples.spread(4))), abs=0.1
    )
    assert layer_errors(source, source, samples) == layer_errors(quantized, quantized, samples) == []


def test_auto_counts_a_depthwise_layer_by_what_it_adds_to_the_binary(tmp_path):
    source = model(
        """(float[1,256,8,8] x) => (float[1,256,8,8] y) {
            d = Conv<group = 256, pads = [2,2,2,2]>(x, taps) y = Conv(d, w)
        }""",
        taps=noise(256, 1, 5, 5),
        w=noise(256, 256, 1, 1),
    )
    samples = split_of(tmp_path, feeds_for(source, 1))

    def size(*wide):
        overrides = {name: {"precision": "w16a16"} for name in wide}
        quantized = calibrate(source, samples, recipe="fast", overrides=overrides)
        return len(compile_graphs([lower(quantized, name="net")], soc="SM8650"))

    for name in ("taps", "w"):
        assert size(name) - size() == pytest.approx(added_bytes(read_model(source), name), rel=0.25)


def amplifier():
    """Its depthwise layers add up 25 neighbours, and so amplify an error that a whole channel shares."""
    body = " ".join(
        f"a{n} = Conv(t{n}, w{n}, b) t{n + 1} = Conv<group = 16, pads = [2,2,2,2]>(a{n}, taps, b)"
        for n in range(2)
    )
    return model(
        f"(float[1,16,32,32] t0) => (float[1,16,1,1] y) {{ {body} y = GlobalAveragePool(t2) }}",
        **{f"w{n}": noise(16, 16, 1, 1, seed=n) / 4 for n in range(2)},
        taps=np.full((16, 1, 5, 5), 0.2),
        b=np.zeros(16),
    )


def test_weights_are_fitted_to_the_rounding_of_the_chip_that_is_named(tmp_path):
    source = amplifier()
    samples, held_out = split_of(tmp_path, feeds_for(source, 20)), feeds_for(source, 8, first_seed=500)
    chips = ("SM8650", "SM8450")
    models = {chip: calibrate(source, samples, precision="w8a8", soc=chip) for chip in chips}
    for chip, other in (chips, chips[::-1]):
        own_db, other_db = (
            output_db(source, models[c], held_out, emulated=True, soc=chip) for c in (chip, other)
        )
        assert own_db > other_db + 2


def behind_a_gelu(layer):
    """The last layer's largest weights are for its weakest inputs, and the Gelu keeps equalisation out."""
    weak = np.logspace(0, -2, 16)
    first, last = noise(16, 16) * weak, noise(16, 16, seed=1) / weak[:, None]
    if layer == "Conv":
        first, last = (weights.T[..., None, None] for weights in (first, last))
    shape = "1,16,8,8" if layer == "Conv" else "64,16"
    body = f"{{ a = {layer}(x, first) g = Gelu(a) y = {layer}(g, last) }}"
    return model(f"(float[{shape}] x) => (float[{shape}] y) {body}", first=first, last=last)


@pytest.mark.parametrize("layer", ["Conv", "Gemm", "MatMul"])
def test_large_weights_on_weak_channels_get_a_mul_of_their_own(tmp_path, monkeypatch, layer):
    source = behind_a_gelu(layer)
    samples, held_out = split_of(tmp_path, feeds_for(source, 20)), feeds_for(source, 4, first_seed=500)
    quantized = calibrate(source, samples)
    monkeypatch.setattr(smoothing, "LEAST_GAIN", math.inf)
    assert (
        output_db(source, quantized, held_out) > output_db(source, calibrate(source, samples), held_out) + 10
    )
    assert [node.op_type for node in quantized.graph.node].count("Mul") == 1
    assert layer_errors(source, quantized, samples)[-1].weights_db > 35


def test_an_even_model_gets_no_mul(tmp_path):
    quantized = calibrate(block(), split_of(tmp_path, feeds_for(block(), 8)))
    assert "Mul" not in [node.op_type for node in quantized.graph.node]


def test_the_margin_of_auto_grows_when_one_sample_makes_the_error():
    def margin(noises):
        score = ValidationScore(np.array([[[1.0], [noise]] for noise in noises]), checked=[0])
        return score.overall_db - score.assured_db

    assert margin([1e-3] * 6) == pytest.approx(3)
    assert margin([1e-3] * 96) == pytest.approx(1.5)
    assert margin([1e-6] * 95 + [0.1]) > 4.5
