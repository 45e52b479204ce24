"""4-bit weights, judged by ONNX Runtime and the emulator."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.errors import BuildWarning
from htpforge.qnn.compile.compiler import compile_graphs
from htpforge.qnn.formats.files import read_graph, write_graph
from htpforge.qnn.lowering import lower
from htpforge.quant.calibrate import calibrate
from htpforge.quant.core.four_bits import four_bit_grid
from htpforge.runners.emulator import emulate
from htpforge.runtime import cpu_session
from htpforge.samples.store import write_samples
from support.models import noise, onnx_model, sqnr_db

LAYERS = """(float[1,32,6,6] x) => (float[1,64,6,32] y) {
    a = Conv<pads=[1,1,1,1]>(x, window)  b = Conv<group=32, pads=[1,1,1,1]>(a, depthwise)  c = Conv(b, point)
    wide = MatMul(c, few)  y = MatMul(wide, dense) }"""
SHAPES = {"window": (32, 32, 3, 3), "depthwise": (32, 1, 3, 3), "point": (64, 32, 1, 1), "few": (6, 64)}
STACK = """(float[16,256] x) => (float[16,256] y) {
    a = MatMul(x, loud)  b = MatMul(x, quiet)  y = Add(a, b) }"""


def prepared(text, folder, **weights):
    model, random = onnx.shape_inference.infer_shapes(onnx_model(text, **weights)), np.random.default_rng(0)
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    common = random.normal(size=(4, *shape))  # Rounding can make up for errors only where inputs go together.
    feeds = [
        {"x": np.float32(np.tensordot(random.normal(size=4), common, 1) + random.normal(size=shape) / 4)}
        for _ in range(25)
    ]
    return (
        model,
        write_samples(folder, ["x"], [(str(n), x) for n, x in enumerate(feeds[1:])], []).calibration,
        feeds[0],
    )


def narrow(graph):
    return {name.split("_")[0] for name, x in graph.tensors.items() if x.encoding and x.encoding.bits == 4}


def against(model, graph, feed):
    return sqnr_db(cpu_session(model).run(None, feed)[0], emulate(graph, [feed])[0]["y"])


@given(st.sampled_from([0, 16, 32]), st.integers(0, 1), st.integers(0, 99), st.sampled_from([0, 0.01, 9]))
def test_a_grid_is_one_that_htp_has_and_about_as_good_as_four_bits_allow(block_size, axis, seed, least):
    weights = np.random.default_rng(seed).normal(size=(64, 96)).astype(np.float32)
    grid = four_bit_grid(weights, axis, block_size, least)
    assert (
        grid.is_lpbq == bool(block_size) and grid.in_bytes.axis == axis and grid.in_bytes.scale.min() >= least
    )
    np.testing.assert_allclose(grid.in_bytes.round(grid.round(weights)), grid.round(weights), rtol=1e-5)
    assert least or sqnr_db(weights, grid.round(weights)) > 19


@pytest.mark.parametrize(
    ("precision", "block_size", "layers", "least_db"),
    [
        ("w4a16", 0, {"window", "point", "dense"}, 45),
        ("w4a16", 16, {"point", "dense"}, 45),
        ("w4a8", 0, {"window", "point", "dense"}, 25),
        ("w4a8", 32, {"point", "dense"}, 25),
    ],
)
def test_the_layers_that_can_have_four_bits_get_them_and_the_emulator_agrees(
    precision, block_size, layers, least_db, tmp_path
):
    weights = {name: noise(*shape) for name, shape in (SHAPES | {"dense": (64, 32)}).items()}
    model, samples, feed = prepared(LAYERS, tmp_path, **weights)
    quantized = calibrate(model, samples, precision=precision, block_size=block_size, recipe="fast")
    files = [tmp_path / name for name in ("model.cpp", "model.bin", "model_net.json")]
    write_graph(lower(quantized, name="model"), *files)
    graph = read_graph(files[2], files[1])
    assert narrow(graph) == layers
    assert against(quantized, graph, feed) > least_db and against(model, graph, feed) > 12


@pytest.mark.slow
@pytest.mark.parametrize("block_size", [0, 32])
def test_compensated_rounding_gains_and_the_weights_take_little_over_half(block_size, tmp_path):
    model, samples, feed = prepared(STACK, tmp_path, loud=noise(256, 256), quiet=noise(256, 256) / 99)
    options = [
        {"recipe": "fast"},
        *({"precision": "w4a16", "block_size": block_size, "recipe": r} for r in ("fast", "accurate")),
    ]
    wide, fast, accurate = (lower(calibrate(model, samples, **each), name="model") for each in options)
    assert against(model, accurate, feed) > against(model, fast, feed) + 2
    saved = len(compile_graphs([wide], soc="SM8650")) - len(compile_graphs([accurate], soc="SM8650"))
    assert saved > 0.4 * 2 * 256 * 256


@pytest.mark.slow
def test_auto_narrows_the_weights_that_matter_least_to_meet_a_size(tmp_path):
    model, samples, _ = prepared(STACK, tmp_path, loud=noise(256, 256), quiet=noise(256, 256) / 99)
    options = {"precision": "auto", "recipe": "fast", "target_sqnr_db": 25}
    limit = (
        len(compile_graphs([lower(calibrate(model, samples, **options), name="model")], soc="SM8650")) - 9000
    )
    graph = lower(calibrate(model, samples, **options, max_size_mb=limit / 1e6), name="model")
    assert narrow(graph) == {"quiet"} and len(compile_graphs([graph], soc="SM8650")) <= limit
    with pytest.raises(UserError, match="to fit max_size_mb"):
        calibrate(model, samples, **options, max_size_mb=0.01)


@pytest.mark.parametrize(("size", "zero", "said"), [(64, 0, "rounded to LPBQ"), (32, 3, "get 8 bits")])
def test_keep_takes_a_model_whose_weights_alone_have_four_bits(size, zero, said, tmp_path):
    random, blocks = np.random.default_rng(1), (128 // size, 16)
    text = (
        f"(float[4,128] x) => (float[4,16] y) {{ w = DequantizeLinear<axis=0, block_size={size}>(q, s, "
        f"z) y = MatMul(x, w) }}"
    )
    q, z = (x.astype(ml_dtypes.int4) for x in (random.integers(-8, 8, (128, 16)), np.full(blocks, zero)))
    model, samples, feed = prepared(
        text, tmp_path, q=q, z=z, s=np.float32(random.uniform(0.03, 0.05, blocks))
    )
    with pytest.warns(BuildWarning, match=said):
        graph = lower(calibrate(model, samples, precision="keep"), name="model")
    assert bool(narrow(graph)) == (zero == 0) and against(model, graph, feed) > 30
