import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge.api import no_progress
from htpforge.qnn.lowering import lower
from htpforge.quant.calibrate import calibrate
from htpforge.quant.core.read import read_model
from htpforge.quant.core.run import CpuSession
from htpforge.quant.core.scheme import PRECISIONS, Scheme
from htpforge.quant.measure.diagnose import layer_errors
from htpforge.quant.search.recipes import Calibrator
from support.models import noise, sqnr_db
from support.quant import feeds_for, model, output_db, split_of

DEFAULT_GATE_DB = 20


def encoder(seed=0, outputs="float[16,32] y"):
    """One block with BERT's troubles: a huge channel in the stream, and a huge neuron that writes to it."""
    gain, up, down = np.ones(32), noise(32, 128, seed=seed) / 6, noise(128, 32, seed=seed) / 11
    gain[5], up[5] = 40, up[5] / 40
    up[:, 77] *= 30
    down[77] = np.eye(32)[9] / 10
    square = {name: noise(32, 32, seed=seed + n) / 6 / gain[:, None] for n, name in enumerate(("wq", "wv"))}
    return model(
        f"""(float[16,32] x) => ({outputs}) {{
            e = Gemm(x, we)  s = Add(x, e)  n = LayerNormalization(s, gain, shift)
            q = Gemm(n, wq)  v = Gemm(n, wv)  k = Transpose(v)  l = MatMul(q, k)  p = Softmax(l)
            a = MatMul(p, v)  o = Gemm(a, we)  t = Add(n, o)
            u = Gemm(t, up, bias)  g = Gelu(u)  d = Gemm(g, down, shift)  r = Add(t, d)
            m = LayerNormalization(r, back, shift)  y = Gemm(m, we)
        }}""",
        **square | {"wq": square["wq"] / 4},
        we=noise(32, 32, seed=seed + 5) / 6,
        gain=gain,
        back=4 / gain,
        shift=noise(32) / 10,
        up=up,
        bias=noise(128) / 10,
        down=down,
    )


@pytest.mark.parametrize("soc", ["SM8650", "SM8350"])
@pytest.mark.parametrize("outputs", ["float[16,32] y", "float[16,32] y, float[16,32] m"])
@pytest.mark.filterwarnings("ignore:Chips before v73")
def test_a_transformer_survives_with_8_bit_layers_inputs_and_outputs(tmp_path, outputs, soc):
    source = encoder(outputs=outputs)
    samples, feeds = split_of(tmp_path, feeds_for(source, 48)), feeds_for(source, 4, first_seed=0)
    plain, careful = (calibrate(source, samples, precision="w8a8", recipe=r) for r in ("fast", "accurate"))
    reached = output_db(source, careful, feeds, emulated=True, soc=soc)
    assert reached > max(DEFAULT_GATE_DB, 10 + output_db(source, plain, feeds, emulated=True, soc=soc))
    graph = lower(careful, name="net")
    read = [graph.tensors[node.inputs[0]] for node in graph.nodes if node.type == "FullyConnected"]
    assert len(read) == 9 and {t.dtype.bits for t in (*read, *graph.inputs, *graph.outputs)} == {8}
    assert (
        min(min(layer.weights_db, layer.cumulative_db) for layer in layer_errors(source, careful, samples))
        > 15
    )


@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_the_rewrites_are_exact(tmp_path_factory, seed):
    net, scheme = read_model(source := encoder(seed)), Scheme(PRECISIONS["w8a8"])
    samples = split_of(tmp_path_factory.mktemp("samples"), feeds_for(source, 16))
    rewritten = Calibrator(net, scheme, samples, "accurate", no_progress).quantize(scheme).prepared.net
    [feed] = feeds_for(source, 1, first_seed=0)
    assert len(rewritten.nodes) > len(net.nodes)
    assert sqnr_db(CpuSession(net)(feed)["y"], CpuSession(rewritten)(feed)["y"]) > 100


@pytest.mark.filterwarnings("ignore:Chips before v73")
def test_a_norms_gain_has_16_bits_where_the_chip_takes_them(tmp_path):
    text = "(float[8,64] x) => (float[8,64] y) {y = LayerNormalization(x, gain, shift)}"
    source = model(text, gain=np.exp(noise(64)), shift=noise(64))
    feeds = feeds_for(source, 16)
    quantized = calibrate(source, split_of(tmp_path, feeds))
    assert output_db(source, quantized, feeds[:2], emulated=True) > 65
    assert output_db(source, quantized, feeds[:2], emulated=True, soc="SM8350") > 40
