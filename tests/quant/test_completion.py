"""`precision: keep` on models that encode only the inputs and the weights of their layers."""

import numpy as np
import pytest

from htpforge.qnn.graph import DataType
from htpforge.qnn.lowering import lower
from htpforge.quant.calibrate import calibrate
from support.models import noise
from support.quant import feeds_for, model, output_db


def paddle_style(between):
    return model(
        f"""(float[1,4,8,8] x) => (float[1,8,8,8] y) {{
            xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero)
            w = DequantizeLinear<axis=0>(w1, scales)  c = Conv<pads=[1,1,1,1]>(xd, w)
            {between}
            aq = QuantizeLinear(a, step, zero)  ad = DequantizeLinear(aq, step, zero)
            vq = QuantizeLinear(w2, fine, zero)  v = DequantizeLinear(vq, fine, zero)
            d = Conv(ad, v)  y = Add(d, column)
        }}""",
        step=0.04,
        fine=0.02,
        zero=np.int8(0),
        w1=np.int8(noise(8, 4, 3, 3, uniform=True) * 127),
        w2=noise(8, 8, 1, 1, uniform=True),
        scales=np.linspace(0.001, 0.002, 8),
        gain=noise(8),  # Some are negative.
        shift=noise(8, seed=1) / 2,
        variance=1 + noise(8) ** 2,
        column=noise(8, 1, 1),
    )


@pytest.mark.parametrize(
    "between",
    [
        "n = BatchNormalization(c, gain, shift, shift, variance)  a = Relu(n)",
        "n = Add(c, column)  a = HardSwish(n)",
        "s = Sigmoid(c)  a = Mul(c, s)",
    ],
)
def test_its_convolutions_run_on_integers_and_its_output_stays_a_float(between):
    source = paddle_style(between)
    kept = calibrate(source, None, precision="keep")
    graph = lower(kept, name="net")
    layers = [node for node in graph.nodes if node.type == "Conv2d"]
    assert len(layers) == 2 and all(
        graph.tensors[t].encoding for node in layers for t in (*node.inputs, *node.outputs)
    )
    assert graph.outputs[0].dtype in (DataType.FLOAT_16, DataType.FLOAT_32)
    assert output_db(source, kept, feeds_for(source, 4), emulated=True) > 33
    assert calibrate(kept, None, precision="keep") is kept
