import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge.quant.core.assign import at_width
from htpforge.quant.core.grid import covering, for_operand, snap, symmetric
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.read import read_model
from htpforge.quant.improve.rounding import Fit, Moments
from support.models import noise
from support.quant import model, run

ends = st.floats(-1e6, 1e6, allow_subnormal=False, width=32)


@given(ends, ends, st.sampled_from([8, 16]))
def test_a_grid_holds_zero_and_both_ends_and_wastes_little(one, other, bits):
    low, high = sorted((one, other))
    grid = covering(low, high, bits)
    least, greatest = grid.range
    assert least <= low + abs(low) * 1e-6
    assert greatest >= high - abs(high) * 1e-6
    assert greatest - least <= max(max(high, 0) - min(low, 0), 1e-4) * 1.01
    assert grid.round(np.zeros(1)) == 0


@given(ends, ends)
def test_snapping_widens_a_range_by_at_most_a_thirty_second(one, other):
    low, high = -abs(one), abs(other)
    for snapped, end in zip(snap(low, high), (low, high), strict=True):
        assert abs(end) * 0.9998 <= abs(snapped) <= abs(end) * (1 + 1 / 32)


@pytest.mark.parametrize("value", [1.0, 6.0, 0.375, 2.7182817])
def test_snapping_hides_differences_in_the_last_bits(value):
    assert snap(-value * (1 + 1e-6), value * (1 - 1e-6)) == snap(-value, value)


@given(ends, ends)
def test_widening_a_grid_keeps_every_value_of_it(one, other):
    narrow = covering(*sorted((one, other)), 8)
    values = narrow.dequantize(np.arange(256))
    np.testing.assert_allclose(at_width(narrow, 16).round(values), values, rtol=1e-6)


@given(st.sampled_from([2.0, -20.0, 0.1, 1e-12, 3.0]), st.sampled_from([8, 16]))
def test_a_lone_constant_is_held_exactly(value, bits):
    constant = np.array(value, np.float32)
    assert for_operand(constant, bits).round(constant) == constant


def test_each_channel_of_the_weights_uses_its_whole_range():
    weights = noise(4, 9) * np.logspace(-3, 0, 4, dtype="f")[:, None]
    assert np.abs(symmetric(weights, 8, 0).quantize(weights)).max(1).tolist() == [127] * 4


@pytest.mark.parametrize(
    ("op", "source", "weights"),
    [
        ("Conv<strides = [2,1], dilations = [1,2], pads = [1,2,0,1]>", [2, 3, 7, 6], [4, 3, 3, 2]),
        ("Conv<group = 2, pads = [1,1]>", [1, 4, 9], [6, 2, 3]),
        ("Conv<group = 2, strides = [2,1]>", [1, 4, 5, 4], [6, 2, 3, 2]),
        (
            "ConvTranspose<strides = [2,3], pads = [1,0,0,1], output_padding = [1,0]>",
            [1, 3, 4, 3],
            [3, 2, 3, 2],
        ),
        ("ConvTranspose<group = 2, strides = [2,2]>", [1, 4, 3, 3], [4, 3, 2, 2]),
        ("Gemm<transB = 1>", [5, 3], [4, 3]),
        ("Gemm", [5, 3], [3, 4]),
        ("MatMul", [2, 5, 3], [3, 4]),
    ],
)
def test_matrices_times_columns_is_what_onnx_runtime_computes(op, source, weights):
    unknown = ",".join("?" * len(source))
    layer_model = model(f"(float{source} x) => (float[{unknown}] y) {{ y = {op}(x, w) }}", w=noise(*weights))
    net, x = read_model(layer_model), noise(*source, seed=1)
    layer = Linear.of(net, net.nodes[0])
    positions, matrices = np.arange(layer.positions), layer.matrices(net.constants["w"])
    (y,) = run(layer_model, [{"x": x}])
    np.testing.assert_allclose(matrices @ layer.columns(x, positions), layer.results(y, positions), atol=1e-5)
    np.testing.assert_array_equal(layer.weights(matrices), net.constants["w"])
    means = noise(source[layer.channel_axis], seed=2)
    flat = np.moveaxis(np.moveaxis(np.ones_like(x), layer.channel_axis, -1) * means, -1, layer.channel_axis)
    expected = layer.columns(flat, positions).mean(2, keepdims=True)
    np.testing.assert_allclose(layer.mean_column(means), expected, atol=1e-6)


def test_compensated_rounding_beats_the_nearest_on_correlated_inputs():
    columns = (noise(80, 6) @ noise(6, 2000) + noise(80, 2000) / 4)[None]
    moments = Moments()
    moments.add(columns, np.zeros((1, 5, 2000), np.float32))
    steps = noise(1, 5, 80).astype(np.float64) * 30
    whole, _ = Fit(moments, has_bias=False).round(steps, -127, 127)
    assert np.array_equal(whole, np.rint(whole))
    assert (
        np.square((whole - steps) @ columns).sum() < np.square((np.rint(steps) - steps) @ columns).sum() / 5
    )


@given(st.integers(1, 3), st.integers(2, 7), st.sampled_from([None, 16]))
def test_a_slice_of_the_inputs_is_rounded_within_its_limits_and_makes_up_for_itself(groups, slices, block):
    columns = (noise(groups, 160, 2) @ noise(2, 1000) + noise(groups, 160, 1000) / 8).astype(np.float32)
    moments = Moments(slices)
    moments.add(columns, np.full((groups, 5, 1000), 0.25, np.float32))
    units = np.random.default_rng(slices).integers(1, 5, (groups, 5, 160 // block)) if block else None
    each = units.repeat(block, 2) if block else 1
    steps, fit = noise(groups, 5, 160).astype(np.float64) * 2 * each, Fit(moments, has_bias=True)
    whole, loss = fit.round(steps, -8, 7, units)
    assert np.isin(whole / each, np.arange(-8, 8)).all() and loss.shape == (groups, 5)
    errors = [np.square((x - steps) @ columns).sum() for x in (whole, np.rint(steps / each) * each)]
    assert errors[0] < errors[1] / 2
    assert fit.bias_correction(fit.correction()) == pytest.approx(0.25)


def test_a_few_columns_are_enough_to_round_along_an_outlier():
    random = np.random.default_rng(0)
    outlier = random.standard_normal((256, 1))
    outlier[:3] = 30  # As on a transformer's special tokens.

    def draw(count):
        values = outlier * random.standard_normal(count) + 0.1 * random.standard_normal((256, count))
        return values[None].astype(np.float32)

    moments, unseen, steps = Moments(), draw(500), random.uniform(-60, 60, (1, 40, 256))
    moments.add(draw(8), np.zeros((1, 40, 8), np.float32))
    whole, _ = Fit(moments, has_bias=False).round(steps, -127, 127)
    errors = [np.square((each - steps) @ unseen).sum() for each in (whole, np.rint(steps))]
    assert errors[0] < errors[1] / 50


@pytest.mark.parametrize("count", [4, 3000])
def test_inputs_that_never_vary_are_fitted_by_the_bias(count):
    columns, moments = np.repeat(3 * noise(1, 600, 1), count, 2), Moments()
    moments.add(columns, np.full((1, 5, count), 0.25, np.float32))
    fit = Fit(moments, has_bias=True)
    steps = noise(1, 5, 600).astype(np.float64) * 30
    assert np.abs(fit.round(steps, -127, 127)[0] - steps).max() < 1
    change = fit.correction()
    assert (change @ columns[..., :1]).ravel() + fit.bias_correction(change) == pytest.approx(0.25)
    assert np.abs(change).max() < 0.01
