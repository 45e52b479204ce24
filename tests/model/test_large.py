"""The way of large models, taken by a small one: the sizes at which it begins are lowered."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from htpforge import UserError
from htpforge.graph.simplify import simplify
from htpforge.model import arrays, io, weights
from htpforge.paddle.convert import convert
from htpforge.qnn.lowering import lower
from htpforge.quant.calibrate import calibrate
from htpforge.runners.emulator import emulate
from support import REPO
from support.models import noise, onnx_model
from support.quant import split_of

FEEDS = [{"x": noise(2, 512, seed=seed)} for seed in range(4)]


def write(folder, external):
    body = "h = MatMul(x, a) s = Mul(h, c) r = Relu(s) y = Gemm<transB = 1>(r, b)"
    constants = {"a": noise(512, 512) / 20, "b": noise(512, 512, seed=1) / 20, "c": noise(512)}
    model = onnx_model(f"(float[2,512] x) => (float[2,512] y) {{{body}}}", **constants)
    onnx.save(model, folder / "source.onnx", save_as_external_data=external, location="weights")
    return folder / "source.onnx"


def through_a_file(model, folder):
    """Read back by us, and what ONNX Runtime makes of the same files."""
    folder.mkdir()
    io.save(model, folder / "model.onnx", folder / "model.data")
    onnx.checker.check_model(folder / "model.onnx")
    return io.load(folder / "model.onnx"), onnxruntime.InferenceSession(folder / "model.onnx")


def build(source, folder, options):
    folder.mkdir()
    static, _ = through_a_file(simplify(source), folder / "static")
    quantized, session = through_a_file(calibrate(static, split_of(folder, FEEDS), **options), folder / "qdq")
    return static, [session.run(None, FEEDS[0])[0], emulate(lower(quantized, name="net"), FEEDS[:1])[0]["y"]]


@pytest.mark.parametrize(
    ("external", "data_file", "options"),
    [
        (True, True, {"recipe": "fast"}),
        (False, False, {"recipe": "accurate", "precision": "w8a8"}),
        (False, True, {"precision": "fp16"}),
    ],
)
def test_mapped_weights_give_the_same_results(tmp_path, monkeypatch, external, data_file, options):
    source = write(tmp_path, external)
    _, expected = build(source, tmp_path / "small", options)
    monkeypatch.setattr(weights, "LARGE_MODEL", 2**16)
    if data_file:
        monkeypatch.setattr(io, "LARGEST_INLINE", 2**18)
    static, found = build(source, tmp_path / "large", options)
    assert sum(map(weights.is_mapped, static.graph.initializer)) == 2
    assert (tmp_path / "large/static/model.data").exists() == data_file
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_paddle_model_takes_the_same_way(tmp_path, monkeypatch):
    feed = {"x": noise(1, 3, 48, 48)}
    _, small = through_a_file(convert(REPO / "examples/rotation/model"), tmp_path / "small")
    monkeypatch.setattr(weights, "LARGE_MODEL", 1)
    monkeypatch.setattr(io, "LARGEST_INLINE", 1)
    monkeypatch.setattr("htpforge.model.arrays._LARGE_TENSOR", 2**10)
    _, large = through_a_file(convert(REPO / "examples/rotation/model"), tmp_path / "large")
    assert (tmp_path / "large/model.data").stat().st_size
    np.testing.assert_array_equal(large.run(None, feed), small.run(None, feed))


def test_a_model_past_the_limit_is_refused_before_its_weights_are_looked_for(tmp_path):
    model = onnx.load(write(tmp_path, external=True), load_external_data=False)
    model.graph.initializer[0].dims[:] = [2**16, 2**17]
    (tmp_path / "source.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "weights").unlink()
    with pytest.raises(UserError, match="32.0 GB of weights.*The limit is 16 GB"):
        io.external_files(tmp_path / "source.onnx")


def test_unloading_frees_a_mapped_array_and_keeps_its_values():
    def resident_kb():
        return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])

    values = arrays.mapped(np.full(2**25, 3, np.uint8))
    assert values.min() == 3
    before = resident_kb()
    arrays.unload_maps()
    assert before - resident_kb() > 2**14 and values.min() == 3


@pytest.mark.parametrize("size", [0, 1, 2**18, 2**20 + 1])
def test_a_file_that_is_written_in_pieces_is_whole(tmp_path, size):
    arrays.write_file(tmp_path / "file", data := np.random.default_rng(0).bytes(size))
    assert (tmp_path / "file").read_bytes() == data
