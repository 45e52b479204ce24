"""What the rewrites are for: accuracy on the HTP emulator."""

import numpy as np
import pytest

from htpforge.graph.simplify import simplify
from htpforge.qnn.lowering import lower
from htpforge.quant.calibrate import calibrate
from htpforge.runners.emulator import emulate
from htpforge.samples.store import write_samples
from support.graph import model, run
from support.models import sqnr_db


def sqnr_at_eight_bits(source, feeds, folder):
    samples = write_samples(folder, list(feeds[0]), [(str(i), feed) for i, feed in enumerate(feeds[1:])], [])
    quantized = calibrate(simplify(source), samples.calibration, precision="w8a8", recipe="fast")
    expected, actual = run(source, feeds[0])[0], emulate(lower(quantized, name="case"), feeds[:1])[0]["y"]
    return sqnr_db(expected, actual)


@pytest.mark.parametrize("huge", [-1e4, -3.4e38])
def test_masked_attention_survives_eight_bits(tmp_path, huge):
    body = "k = Cast<to=1>(mask) d = Sub(one, k) m = Mul(d, huge) l = Add(x, m) y = Softmax(l)"
    source = model("float[1,2,16,16] x, int64[1,16] mask", body, one=1.0, huge=huge)
    rng = np.random.default_rng(0)
    feeds = [
        {"x": 2 * rng.standard_normal((1, 2, 16, 16), np.float32), "mask": np.int64([np.arange(16) < length])}
        for length in (10, 4, 8, 12, 16)
    ]
    assert sqnr_at_eight_bits(source, feeds, tmp_path / "samples") > 28


def test_an_rms_norm_survives_eight_bits_with_rows_of_different_sizes(tmp_path):
    body = "q = Mul(x, x) v = ReduceMean(q, axes) e = Add(v, eps) s = Sqrt(e) y = Div(x, s)"
    source = model("float[1,8,64] x", body, axes=[-1], eps=1e-6)
    rng, sizes = np.random.default_rng(0), np.geomspace(0.3, 3, 8, dtype=np.float32)[:, None]
    feeds = [{"x": rng.standard_normal((1, 8, 64), np.float32) * sizes} for _ in range(8)]
    assert sqnr_at_eight_bits(source, feeds, tmp_path / "samples") > 22
