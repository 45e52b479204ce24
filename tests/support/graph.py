"""Small ONNX models written as text, and ONNX Runtime as the judge of what simplify makes of them."""

import warnings
from collections import Counter

import numpy as np
import onnx

from htpforge.graph.simplify import simplify
from htpforge.runtime import cpu_session
from support.models import onnx_model


def model(inputs, body, *, outputs="y", opset=21, **constants):
    """`model("float[1,3] x", "y = Mul(x, c)", c=2.0)`. A tuple stands for random floats of that shape."""
    rng = np.random.default_rng(1)
    arrays = {name: rng.standard_normal(v) if isinstance(v, tuple) else v for name, v in constants.items()}
    return onnx_model(f"({inputs}) => ({outputs}) {{ {body} }}", f'"": {opset}, "com.microsoft": 1', **arrays)


def ops(proto):
    return [node.op_type for node in proto.graph.node]


def counts(proto):
    return dict(Counter(ops(proto)))


def dims(value):
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def run(proto, feed):
    return cpu_session(proto).run(None, {v.name: feed[v.name] for v in proto.graph.input})


def random_feed(proto, spread=3.0):
    rng = np.random.default_rng(7)
    feed = {}
    for value in proto.graph.input:
        kind = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        size = dims(value)
        data = rng.standard_normal(size) * spread if kind.kind == "f" else rng.integers(0, 256, size)
        feed[value.name] = np.asarray(data).astype(kind)
    return feed


def assert_static(proto):
    """What later stages rely on."""
    onnx.checker.check_model(proto, full_check=True)
    graph = proto.graph
    assert (proto.ir_version, [(o.domain, o.version) for o in proto.opset_import]) == (10, [("", 21)])
    typed = {value.name: value.type.tensor_type for value in [*graph.input, *graph.value_info, *graph.output]}
    for name in (name for node in graph.node for name in node.output if name):
        assert typed[name].elem_type and typed[name].HasField("shape")
        assert all(dim.HasField("dim_value") for dim in typed[name].shape.dim)
    assert len({node.name for node in graph.node} - {""}) == len(graph.node)
    read = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    assert all(read.intersection(node.output) for node in graph.node)
    assert all(tensor.name in read for tensor in graph.initializer)
    assert "Constant" not in ops(proto)


def simplified(source, feed=None, *, tolerance=1e-5, **options):
    """The simplified model, once ONNX Runtime has given the same results for it as for the source."""
    with warnings.catch_warnings(action="error"):  # it warns if it had to leave the rewrites out
        result = simplify(source, **options)
    assert_static(result)
    assert [v.name for v in result.graph.output] == [v.name for v in source.graph.output]
    feed = {**random_feed(source), **random_feed(result), **(feed or {})}
    for value, expected, actual in zip(
        result.graph.output, run(source, feed), run(result, feed), strict=True
    ):
        assert (actual.dtype, list(actual.shape), dims(value)) == (
            expected.dtype,
            *[list(expected.shape)] * 2,
        )
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        peak = np.abs(expected).max(initial=1, where=np.isfinite(expected))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * peak)
    return result
