"""Small models and samples for the quantization tests."""

import numpy as np
import onnx

from htpforge.qnn.lowering import lower
from htpforge.quant.core.read import read_model
from htpforge.quant.formats.qdq import read_grids
from htpforge.runners.emulator import emulate
from htpforge.runtime import cpu_session
from htpforge.samples.store import write_samples
from support.models import noise, onnx_model, sqnr_db


def model(text, **constants):
    """With shapes. A node is named after its output: `y` is made by `y_op`."""
    parsed = onnx_model(text, **constants)
    for node in parsed.graph.node:
        node.name = f"{next(filter(None, node.output))}_op"
    return onnx.shape_inference.infer_shapes(parsed, strict_mode=True)


def block(activation="Relu", spread=0.0):
    """A MobileNet block and a classifier. Its depthwise channels differ by up to 10**spread."""
    gains = np.logspace(0, spread, 8)
    return model(
        f"""(float[1,4,8,8] x) => (float[1,8,8,8] y) {{
            a = Conv(x, w1, b1) r = Relu(a)
            d = Conv<group = 8, pads = [1,1,1,1]>(r, w2, b2) s = {activation}(d)
            y = Conv(s, w3, b3)
        }}""",
        w1=noise(8, 4, 1, 1) / 2,
        b1=noise(8),
        w2=noise(8, 1, 3, 3) / 3 * gains[:, None, None, None],
        b2=noise(8, seed=1) * gains,
        w3=noise(8, 8, 1, 1) / 3 / gains[None, :, None, None],
        b3=noise(8, seed=2) / 10,
    )


def feeds_for(source, count, first_seed=100):
    net = read_model(source)
    return [
        {name: noise(*net.shape(name), seed=seed + 1000 * i) for i, name in enumerate(net.inputs)}
        for seed in range(first_seed, first_seed + count)
    ]


def split_of(folder, feeds):
    named = [(f"sample{number}.npy", feed) for number, feed in enumerate(feeds)]
    return write_samples(folder / "samples", list(feeds[0]), named, []).calibration


def run(source, feeds):
    session = cpu_session(source)
    return [session.run(None, feed)[0] for feed in feeds]


def output_db(source, quantized, feeds, *, emulated=False, soc="SM8650"):
    """Of the first output, by ONNX Runtime or on the HTP emulator."""
    if emulated:
        results = emulate(lower(quantized, name="net"), feeds, soc=soc)
        actual = [out[source.graph.output[0].name] for out in results]
    else:
        actual = run(quantized, feeds)
    return sqnr_db(run(source, feeds), actual)


def grids(quantized):
    activations, constants = read_grids(read_model(quantized))
    return activations | constants


def widths(quantized):
    """The bits of each layer's first input and of its output; 0 where that is a plain float."""
    net = read_model(quantized)

    def bits(node, op_type):
        return net.constants[node.inputs[2]].itemsize * 8 if node and node.op == op_type else 0

    return {
        node.name: (
            bits(net.producer.get(node.inputs[0]), "DequantizeLinear"),
            bits(net.only_reader(node.outputs[0]), "QuantizeLinear"),
        )
        for node in net.nodes
        if node.name.endswith("_op")
    }
