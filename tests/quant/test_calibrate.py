import json

import numpy as np
import onnx
import pytest

from htpforge.errors import UserError
from htpforge.pipeline.planner import make_plan
from htpforge.quant.calibrate import calibrate
from htpforge.quant.formats.aimet import encodings_json
from support.models import noise
from support.quant import block, feeds_for, grids, model, output_db, run, split_of, widths


def fast(source, folder, feeds=None, **options):
    return calibrate(source, split_of(folder, feeds or feeds_for(source, 6)), recipe="fast", **options)


@pytest.mark.parametrize(("precision", "least_db"), [("w8a8", 28), ("w8a16", 40), ("w16a16", 70)])
def test_the_result_is_standard_qdq_with_the_float_models_interface(tmp_path, precision, least_db):
    source = block()
    quantized = fast(source, tmp_path, precision=precision)
    onnx.checker.check_model(quantized, full_check=True)
    assert (quantized.graph.input, quantized.graph.output) == (source.graph.input, source.graph.output)
    assert set(widths(quantized).values()) == {(int(precision.split("a")[1]),) * 2}
    assert output_db(source, quantized, feeds_for(source, 6)) > least_db


def test_weights_are_per_channel_and_the_bias_is_in_the_units_of_the_products(tmp_path):
    found = grids(fast(block(), tmp_path))
    assert (found["w1"].dtype, found["w1"].axis, found["b1"].dtype) == ("int8", 0, "int32")
    np.testing.assert_allclose(found["b1"].scale, np.multiply(found["x"].scale, found["w1"].scale), 1e-6)


def test_the_per_tensor_scheme_is_the_converters(tmp_path):
    weights = noise(8, 4, 1, 1) / 2
    grid = grids(fast(block(), tmp_path, weight_scheme="per_tensor"))["w1"]
    assert (grid.dtype, grid.axis) == ("uint8", None)
    assert grid.step == pytest.approx(np.ptp(weights) / 255)
    assert grid.zero == round(-weights.min() / grid.step)


def test_range_that_the_reader_ignores_is_not_paid_for(tmp_path):
    found = grids(fast(block("HardSwish", spread=1), tmp_path, precision="w8a8"))
    assert found["a"] == found["r"]
    assert found["a"].range[0] == 0
    assert -3.3 < found["d"].range[0] <= -3


def test_what_only_a_concat_reads_is_put_on_its_grid_at_once(tmp_path):
    source = model(
        """(float[2,4] x) => (float[2,8] y) {
            a = MatMul(x, w) r = Relu(a) b = Add(x, x) y = Concat<axis = 1>(r, b)
        }""",
        w=noise(4, 4),
    )
    quantized = fast(source, tmp_path)
    assert len({grids(quantized)[name] for name in "arby"}) == 1
    assert output_db(source, quantized, feeds_for(source, 6)) > 40


def test_whole_numbers_stay_whole(tmp_path):
    source = model("(int64[4] n) => (int64[4] m) { f = Cast<to = 1>(n) m = Cast<to = 7>(f) }")
    feeds = [{"n": np.array([-3, 1, 7, 100])}]
    assert run(fast(source, tmp_path, feeds, precision="w8a8"), feeds)[0].tolist() == [-3, 1, 7, 100]


def test_a_huge_mask_does_not_take_the_range_from_a_softmax(tmp_path):
    source = model(
        "(float[4,8] x) => (float[4,8] y) { z = Where(keep, x, huge) y = Softmax(z) }",
        keep=np.arange(8) < 5,
        huge=-10000.0,
    )
    assert output_db(source, fast(source, tmp_path, precision="w8a8"), feeds_for(source, 6)) > 25


def test_integers_booleans_and_settings_are_left_alone(tmp_path):
    source = model(
        """(int64[1,6] ids, float[1,6,4] x) => (float[1,6,4] y, int64[1,6,1] best) {
            e = Gather(table, ids) s = Add(e, x) n = LayerNormalization(s, gain, shift)
            big = Greater(n, one) w = Where(big, one, n) c = Clip(w, low, one)
            p = Pow(c, two) y = Sub(p, one) best = ArgMax<axis = 2>(y)
        }""",
        table=noise(10, 4),
        gain=noise(4),
        shift=noise(4, seed=1),
        one=1.0,
        low=-1.5,
        two=2.0,
    )
    feeds = [{"ids": np.arange(seed, seed + 6)[None], "x": noise(1, 6, 4, seed=seed)} for seed in range(4)]
    quantized = fast(source, tmp_path, feeds)
    found = grids(quantized)
    assert not {"ids", "big", "best", "low"} & set(found)
    assert found["e"] == found["table"]
    assert output_db(source, quantized, feeds) > 50


@pytest.mark.parametrize("recipe", ["fast", "accurate"])
def test_a_shared_weight_and_an_output_that_is_read_again_work(tmp_path, recipe):
    source = model(
        "(float[3,4] x) => (float[3,4] y, float[3,4] h) { h = MatMul(x, w) y = MatMul(h, w) }", w=noise(4, 4)
    )
    feeds = feeds_for(source, 8)
    assert output_db(source, calibrate(source, split_of(tmp_path, feeds), recipe=recipe), feeds) > 35


def test_biases_make_up_for_the_mean_error_of_the_weights(tmp_path):
    source = model(
        "(float[50,64] x) => (float[50,8] y) { y = Gemm(x, w, b) }", w=noise(64, 8), b=np.zeros(8, "f")
    )
    feeds = [{"x": feed["x"] / 10 + 3} for feed in feeds_for(source, 4)]
    errors = np.subtract(run(fast(source, tmp_path, feeds), feeds), run(source, feeds))
    assert np.abs(errors.mean((0, 1))).max() < 0.01  # plain rounding leaves about 0.3


def test_16_bit_weights_keep_their_accuracy_on_the_emulator(tmp_path):
    source = model("(float[1,32,8,8] x) => (float[1,32,8,8] y) { y = Conv(x, w) }", w=noise(32, 32, 1, 1))
    quantized = fast(source, tmp_path, precision="w16a16")
    assert (
        output_db(source, quantized, feeds_for(source, 1), emulated=True) > 72
    )  # 60 with weights up to 32767


def test_a_pruned_channel_does_not_saturate_on_the_emulator(tmp_path):
    weights = noise(64, 32, 1, 1) / 6
    weights[::8] *= 1e-9
    source = model(
        "(float[1,32,8,8] x) => (float[1,64,8,8] y) { c = Conv(x, w, b) y = HardSwish(c) }",
        w=weights,
        b=np.full(64, 0.064),
    )
    assert (
        output_db(source, fast(source, tmp_path, precision="w8a8"), feeds_for(source, 1), emulated=True) > 25
    )


def test_fp16_is_the_float_model_and_needs_no_samples():
    source = block()
    assert calibrate(source, None, precision="fp16") == source
    assert {e["dtype"] for e in json.loads(encodings_json(source))["activation_encodings"]} == {"FLOAT"}


def test_keep_takes_a_quantized_model_as_it_is_and_nothing_else_does(tmp_path):
    quantized = fast(block(), tmp_path)
    assert calibrate(quantized, None, precision="keep") == quantized
    with pytest.raises(UserError, match="already quantized.*\nUse precision: keep"):
        calibrate(quantized, None, precision="w8a8")
    with pytest.raises(UserError, match="has no quantized tensors"):
        calibrate(block(), None, precision="keep")


def test_keep_refuses_activations_in_blocks_by_name():
    source = model(
        """(float[4,2] x) => (float[4,2] y) {
            q = QuantizeLinear<axis = 0, block_size = 2>(x, scales)
            y = DequantizeLinear<axis = 0, block_size = 2>(q, scales)
        }""",
        scales=np.ones((2, 2)),
    )
    with pytest.raises(UserError, match="QuantizeLinear 'q_op' has an activation in blocks"):
        calibrate(source, None, precision="keep")


def test_missing_or_unfit_samples_are_errors(tmp_path):
    with pytest.raises(UserError, match="needs calibration samples"):
        calibrate(block(), None)
    with pytest.raises(UserError, match=r"sample0.npy: input 'x' has shape \[1, 4, 8, 8\]"):
        fast(block(), tmp_path, [{"x": noise(1, 4, 8, 9)}])


def test_a_nan_names_the_sample_and_the_layer(tmp_path):
    source = model("(float[4] x) => (float[4] y) { y = Sqrt(x) }")
    with pytest.raises(UserError, match="sample1.npy: tensor 'y', the output of Sqrt 'y_op', holds NaN"):
        fast(source, tmp_path, [{"x": np.ones(4, "f")}, {"x": -np.ones(4, "f")}])


def test_a_float16_model_is_not_passed_off_as_quantized(tmp_path):
    source = model("(float16[4] x) => (float16[4] y) { y = Relu(x) }")
    with pytest.raises(UserError, match="Relu 'y_op' works on float16"):
        fast(source, tmp_path, [{"x": np.ones(4, np.float16)}])


def test_an_override_widens_a_layer_or_a_tensor(tmp_path):
    overrides = {"a_op": {"precision": "w16a16"}, "s": {"precision": "w8a16"}}
    source = block()
    quantized = fast(source, tmp_path, precision="w8a8", overrides=overrides)
    wide, narrow = (16, 16), (8, 8)
    assert widths(quantized) == {"a_op": wide, "r_op": narrow, "d_op": narrow, "s_op": wide, "y_op": wide}
    assert [grids(quantized)[name].bits for name in ("w1", "w2", "w3")] == [16, 8, 8]
    assert output_db(source, quantized, feeds_for(source, 1), emulated=True) > 28


def test_an_fp16_layer_stays_fp16_between_quantized_ones(tmp_path):
    source = block("Sigmoid")
    quantized = fast(source, tmp_path, overrides={"s_*": {"precision": "fp16"}})
    assert widths(quantized)["s_op"] == (16, 0)
    entries = json.loads(encodings_json(quantized))["activation_encodings"]
    assert [entry["name"] for entry in entries if entry["dtype"] == "FLOAT"] == ["s"]
    assert output_db(source, quantized, feeds_for(source, 1), emulated=True) > 35


@pytest.mark.parametrize("recipe", ["fast", "accurate"])
def test_an_overridden_range_is_kept_and_reaches_back_through_a_relu(tmp_path, recipe):
    source = block(spread=1)
    samples = split_of(tmp_path, feeds_for(source, 6))
    found = grids(calibrate(source, samples, recipe=recipe, overrides={"s": {"range": [0, 60]}}))
    assert found["s"].range == found["d"].range == pytest.approx((0, 60))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"d_opp": {"precision": "fp16"}}, "'d_opp' matches no layer.*\nDid you mean d_op?"),
        ({"d": {"range": [3, 1]}}, r"the range of 'd' is \[3, 1\]"),
        ({"w1": {"range": [0, 1]}}, "'w1' has a range, but is no float activation"),
    ],
)
def test_a_bad_override_is_an_error(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        fast(block(), tmp_path, overrides=overrides)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{soc: SM8540}", "pipeline.yaml:5.*Unknown SoC 'SM8540'. Did you mean"),
        ("{soc: SM8450, precision: auto, max_weight_bits: 16}", "SM8450 is HTP v69, which takes no 16-bit"),
    ],
)
def test_a_chip_that_will_not_do_is_refused_in_the_plan(tmp_path, options, message):
    onnx.save(block(), tmp_path / "net.onnx")
    text = f"""version: 1\nstages:
        simplify: {{uses: simplify, inputs: {{model: net.onnx}}}}
        samples: {{uses: samples, needs: [simplify], with: {{random: 4}}}}
        calibrate: {{uses: calibrate, needs: [simplify, samples], with: {options}}}"""
    with pytest.raises(UserError, match=message):
        make_plan(tmp_path, text.encode(), {})


def test_a_scalar_is_subtracted_rightly_after_a_change_of_width(tmp_path):
    body = "{ d = Gelu(x) b = Add(d, up) y = Sub(b, down) }"
    source = model(f"(float[16,8] x) => (float[16,8] y) {body}", up=10.0, down=9.5)
    feeds = feeds_for(source, 2)
    overrides = {"b": {"precision": "w8a16"}}
    quantized = calibrate(source, split_of(tmp_path, feeds), precision="w8a8", overrides=overrides)
    assert output_db(source, quantized, feeds, emulated=True) > 35
