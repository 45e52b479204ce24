import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge.errors import UserError
from htpforge.quant.core import ranges
from htpforge.quant.core.assign import assign
from htpforge.quant.core.read import read_model
from htpforge.quant.core.run import Walker
from htpforge.quant.core.scheme import PRECISIONS, Scheme
from support.quant import block, feeds_for, model, split_of


def test_every_bit_of_a_measurement_is_the_same_on_any_number_of_threads(tmp_path, monkeypatch):
    source = block("Softmax")
    feeds = feeds_for(source, 23)
    net, samples = read_model(source), split_of(tmp_path, feeds)
    found = []
    for threads in (1, 4):
        monkeypatch.setattr(ranges, "thread_count", lambda _, threads=threads: threads)
        found.append(ranges.measure(net, samples, {"x": 1}))
    np.testing.assert_equal(vars(found[0]), vars(found[1]))
    inputs = np.concatenate([feed["x"] for feed in feeds])
    np.testing.assert_array_equal(found[1].channels["x"], [inputs.min((0, 2, 3)), inputs.max((0, 2, 3))])
    np.testing.assert_allclose(found[1].means["a_op"], inputs.mean((0, 2, 3)), atol=1e-6)
    assert list(found[1].row_peaks) == ["d"]


def test_the_first_of_several_bad_samples_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "thread_count", lambda _: 4)
    source = block()
    feeds = feeds_for(source, 8)
    for feed in feeds[2:]:
        feed["x"][0, 0, 0, 0] = np.inf
    with pytest.raises(UserError, match="sample2.npy: tensor 'x', an input, holds NaN or infinity"):
        ranges.measure(read_model(source), split_of(tmp_path, feeds))


def test_a_walks_peak_counts_the_tensors_that_are_alive_together():
    source = model("(float[10] x) => (float[10] y) { a = Relu(x) b = Neg(a) c = Abs(b) y = Add(c, x) }")
    assert Walker(read_model(source)).peak_bytes == 3 * 10 * 4


@settings(max_examples=20)
@given(st.integers(1, 3000))
def test_nodes_that_share_a_step_show_the_same_tensors_in_the_same_order(values_at_once):
    source = block("Softmax")
    net, (feed,) = read_model(source), feeds_for(source, 1)
    np.testing.assert_equal(list(Walker(net, values_at_once)(feed)), list(Walker(net)(feed)))


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_activations_get_the_same_grids_when_the_weights_are_left_out(tmp_path, precision):
    source = block("HardSwish")
    net, scheme = read_model(source), Scheme(PRECISIONS[precision])
    measured = ranges.measure(net, split_of(tmp_path, feeds_for(source, 2)))
    whole, quick = assign(net, scheme, measured), assign(net, scheme, measured, weights=False)
    assert "w1" in whole.tensors
    assert quick.tensors == {name: whole.tensors[name] for name in net.activations}
