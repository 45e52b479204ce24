import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge.api import no_progress
from htpforge.quant.calibrate import calibrate
from htpforge.quant.core.read import read_model
from htpforge.quant.core.run import CpuSession
from htpforge.quant.core.scheme import PRECISIONS, Scheme
from htpforge.quant.measure.diagnose import layer_errors
from htpforge.quant.search.recipes import Calibrator
from support.models import noise, sqnr_db
from support.quant import feeds_for, model, output_db, split_of

LOUD = np.where(np.arange(128) % 50 == 7, 17, 1)
FRAMES = 24


def signs(*shape, seed):
    """Weights that 8 bits hold exactly, so that all error is from the activations."""
    return np.sign(noise(*shape, seed=seed))


def front_end(seed=0):
    """As in wav2vec2: two Gelus with a few loud channels, and a norm that raises quiet frames."""
    return model(
        f"""(float[1,4,{FRAMES}] x) => (float[1,{FRAMES},16] y) {{
            a = Conv(x, w1)  n = InstanceNormalization(a, gain, shift)  g = Gelu(n)
            b = Conv(g, w2)  h = Gelu(b)  c = Conv(h, w3)
            t = Transpose<perm = [0,2,1]>(c)  y = LayerNormalization<epsilon = 1e-9>(t, ones)
        }}""",
        w1=signs(128, 4, 1, seed=seed) / 2,
        gain=LOUD / 2,
        shift=np.zeros(128),
        w2=signs(128, 128, 1, seed=seed) / 16 * LOUD[::-1, None, None],
        w3=signs(16, 128, 1, seed=seed) / 64,
        ones=np.ones(16),
    )


def dense(seed=0):
    """The Gelu has two readers, and the second layer's weights are stored the other way round."""
    return model(
        f"""(float[{FRAMES},4] x) => (float[{FRAMES},16] y) {{
            a = Gemm(x, w1)  h = Gelu(a)  b = Gemm<transB = 1>(h, w2)  c = MatMul(h, w3)
            s = Add(b, c)  y = LayerNormalization<epsilon = 1e-9>(s, ones)
        }}""",
        w1=signs(4, 128, seed=seed) / 2 * LOUD,
        w2=signs(16, 128, seed=seed) / 64,
        w3=signs(128, 16, seed=seed + 1) / 64,
        ones=np.ones(16),
    )


def with_pauses(source, count, first_seed=100, pause=0.003):
    """Every frame comes with both signs, so a norm over time leaves the quiet ones quiet."""
    for feed in feeds_for(source, count, first_seed):
        frames = np.moveaxis(feed["x"], feed["x"].shape.index(FRAMES), 0)
        frames[:6] *= pause
        frames[1::2] = -frames[::2]
        yield feed


def joins(net):
    return sum(node.op == "Concat" for node in net.nodes)


@pytest.mark.parametrize("build", [front_end, dense])
@pytest.mark.filterwarnings("ignore:Chips before v73")
def test_quiet_frames_survive_beside_loud_channels(tmp_path, monkeypatch, build):
    source = build()
    samples, feeds = split_of(tmp_path, list(with_pauses(source, 16))), list(with_pauses(source, 2, 0))
    cut = calibrate(source, samples)
    monkeypatch.setattr("htpforge.quant.search.recipes.HARMFUL_NOISE", np.inf)
    whole = calibrate(source, samples)
    assert output_db(source, cut, feeds, emulated=True) > 5 + output_db(source, whole, feeds, emulated=True)
    loud = list(with_pauses(source, 2, 0, pause=1))
    assert output_db(source, cut, loud, emulated=True, soc="SM8350") > 40
    assert min(layer.cumulative_db for layer in layer_errors(source, cut, samples)) > 20


@settings(max_examples=4)
@given(st.sampled_from([front_end, dense]), st.integers(0, 1000))
def test_the_cut_is_exact(tmp_path_factory, build, seed):
    net, scheme = read_model(source := build(seed)), Scheme(PRECISIONS["w8a16"])
    samples = split_of(tmp_path_factory.mktemp("samples"), list(with_pauses(source, 16)))
    cut = Calibrator(net, scheme, samples, "accurate", no_progress).quantize(scheme).prepared.net
    assert joins(cut) == sum(node.op == "Gelu" for node in net.nodes)
    assert sqnr_db(CpuSession(net)(samples[0])["y"], CpuSession(cut)(samples[0])["y"]) > 80


@pytest.mark.parametrize(
    ("pause", "overrides"),
    [(1, {}), (0.003, {"h": {"range": [-1, 200]}}), (0.003, {"c_op": {"precision": "fp16"}})],
    ids=["harmless", "pinned", "fp16 reader"],
)
def test_a_gelu_stays_whole_without_need_or_against_an_override(tmp_path, pause, overrides):
    samples = split_of(tmp_path, list(with_pauses(source := dense(), 16, pause=pause)))
    assert joins(read_model(calibrate(source, samples, overrides=overrides))) == 0
