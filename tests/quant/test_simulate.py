import numpy as np
import pytest

from htpforge.api import no_progress
from htpforge.qnn.lowering import lower
from htpforge.qnn.socs import find_soc
from htpforge.quant.core.read import read_model
from htpforge.quant.core.run import CpuSession
from htpforge.quant.core.scheme import PRECISIONS, Scheme
from htpforge.quant.formats.export import to_qdq
from htpforge.quant.formats.qdq import from_qdq
from htpforge.quant.measure.simulate import simulated
from htpforge.quant.search.recipes import Calibrator
from htpforge.runners.emulator import emulate
from support.models import noise
from support.quant import block, feeds_for, model, split_of

IMAGES = "(float[1,32,16,16] x) => (float[1,32,{0},{0}] y)"
ROWS = "(float[256,32] x) => (float[256,32] y)"
LAYERS = {
    "conv": (IMAGES.format(16), "Conv<pads = [1,1,1,1]>(x, w, b)", (32, 32, 3, 3)),
    "no bias": (IMAGES.format(16), "Conv(x, w)", (32, 32, 1, 1)),
    "depthwise": (IMAGES.format(16), "Conv<group = 32, pads = [1,1,1,1]>(x, w, b)", (32, 1, 3, 3)),
    "transposed": (IMAGES.format(32), "ConvTranspose<strides = [2,2]>(x, w, b)", (32, 32, 2, 2)),
    "gemm": (ROWS, "Gemm(x, w, b)", (32, 32)),
    "matmul": (ROWS, "MatMul(x, w)", (32, 32)),
}


def errors(source, folder, precision, soc="SM8650"):
    """How far the emulator lies from the simulation and from the QDQ model: mean squares, in steps."""
    feeds = feeds_for(source, 1)
    scheme = Scheme(PRECISIONS[precision], soc=find_soc(soc))
    result = Calibrator(read_model(source), scheme, split_of(folder, feeds), "fast", no_progress).quantize(
        scheme
    )
    qdq, step = to_qdq(result.net, result.grids), result.grids.tensors["y"].step
    actual = emulate(lower(qdq.to_onnx(), name="net"), feeds, soc=soc)[0]["y"]
    return [
        np.square((CpuSession(net)(feeds[0])["y"] - actual) / step).mean()
        for net in (simulated(result.net, result.grids), qdq)
    ]


def layer(kind, then="Identity"):
    signature, call, shape = LAYERS[kind]
    return model(f"{signature} {{ a = {call} y = {then}(a) }}", w=noise(*shape) / 4, b=noise(32))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("soc", ["SM8650", "SM8450"])
def test_an_8_bit_layer_is_simulated_as_the_emulator_runs_it(tmp_path, kind, soc):
    ours, of_qdq = errors(layer(kind), tmp_path, "w8a8", soc)
    assert ours < of_qdq / 10


@pytest.mark.parametrize("kind", ["conv", "depthwise", "matmul"])
@pytest.mark.parametrize(
    ("precision", "soc"), [("w8a16", "SM8650"), ("w16a16", "SM8650"), ("w8a16", "SM8450")]
)
def test_a_16_bit_layer_too(tmp_path, kind, precision, soc):
    ours, of_qdq = errors(layer(kind), tmp_path, precision, soc)
    assert ours < of_qdq / 10


@pytest.mark.parametrize("soc", ["SM8650", "SM8450"])
@pytest.mark.parametrize(
    ("activation", "precision"), [("HardSwish", "w8a8"), ("LeakyRelu", "w8a8"), ("HardSwish", "w8a16")]
)
def test_and_an_activation_after_it(tmp_path, activation, precision, soc):
    ours, of_qdq = errors(layer("conv", activation), tmp_path, precision, soc)
    assert ours < of_qdq / 2


def test_no_channel_of_a_16_bit_layer_loses_a_unit_of_its_bias(tmp_path):
    """Outputs far smaller than inputs make a unit many steps. Whether HTP loses one depends on the scales."""
    for seed in range(6):
        signature, call, shape = LAYERS["depthwise"]
        body = f"{signature} {{ a = {call} y = Clip(a, low, high) }}"
        source = model(body, w=noise(*shape, seed=seed), b=noise(32, seed=seed), low=-0.5, high=0.5)
        ours, of_qdq = errors(source, tmp_path / str(seed), "w8a16")
        assert ours < of_qdq / 20


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_a_qdq_model_is_read_back_to_the_same_simulation(tmp_path, precision):
    source = block("HardSwish", spread=1)
    feeds = feeds_for(source, 1)
    scheme = Scheme(PRECISIONS[precision], layers={"r_op": PRECISIONS["w8a16"], "y_op": PRECISIONS["w8a8"]})
    result = Calibrator(read_model(source), scheme, split_of(tmp_path, feeds), "fast", no_progress).quantize(
        scheme
    )
    net, grids = from_qdq(read_model(to_qdq(result.net, result.grids).to_onnx()))
    again = simulated(net.part(net.nodes, net.nodes[-1].outputs), grids)
    (actual,) = CpuSession(again)(feeds[0]).values()
    np.testing.assert_array_equal(actual, CpuSession(simulated(result.net, result.grids))(feeds[0])["y"])
