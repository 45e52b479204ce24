"""Small ONNX models written as text, data for them, and how far apart two results are."""

import numpy as np
import onnx


def noise(*shape, seed=0, uniform=False):
    """Normal, or uniform between -1 and 1."""
    random = np.random.default_rng([seed, *shape])
    return (random.uniform(-1, 1, shape) if uniform else random.normal(size=shape)).astype(np.float32)


def onnx_model(text, opsets='"": 21', **constants):
    """From ONNX's text syntax: `(float[2] x) => (float[2] y) {y = Mul(x, c)}`. Doubles become floats."""
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> net {text}")
    for name, value in constants.items():
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def sqnr_db(expected, found):
    """Integers and booleans are right or wrong: infinity or minus infinity."""
    expected, found = np.asarray(expected), np.asarray(found)
    assert expected.shape == found.shape
    if np.array_equal(expected, found):
        return np.inf
    if expected.dtype.kind != "f" or not np.isfinite(found).all():
        return -np.inf
    expected = expected.astype(np.float64)
    return 10 * np.log10(np.sum(expected**2) / np.sum((expected - found) ** 2))


def run_once(runner, feed, graph=None):
    return next(runner.run(graph, [feed]))
