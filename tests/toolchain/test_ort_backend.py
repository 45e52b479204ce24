import numpy as np
import onnx
import pytest

from htpforge import Artifact, UserError
from htpforge.quant.calibrate import calibrate
from htpforge.runners.emulator import Emulator
from htpforge.runtime import cpu_session
from support.models import onnx_model, run_once
from support.toolchain import example_feed, quantized_example, run_compile_stage, run_in_stock_ort


def compile_with_ort(folder, model, **options):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return run_compile_stage(folder, [Artifact({"model": folder / "model.onnx"})], backend="ort", **options)


@pytest.mark.parametrize("precision", ["w8a16", "fp16"])
def test_it_keeps_the_float_models_inputs_and_outputs(tmp_path, precision):
    model = onnx_model(
        """(float[1,3,4,4] image, int64[2] ids) => (float[1,3,4,4] doubled, float[2,4] rows) {
            doubled = Add(image, image)
            picked = Gather(table, ids)
            rows = Tanh(picked)
        }""",
        table=np.linspace(-1, 1, 20, dtype="f").reshape(5, 4),
    )
    model = onnx.shape_inference.infer_shapes(model)
    feed = {"image": np.linspace(-1, 1, 48, dtype="f").reshape(1, 3, 4, 4), "ids": np.array([4, 0])}
    info = compile_with_ort(
        tmp_path, calibrate(model, [feed], precision=precision, recipe="fast"), soc="SM8550"
    )
    assert (info["backend"], info["soc"], info["vtcm_mb"], info["optimization"]) == ("ort", "SM8550", 8, 3)
    with Emulator(tmp_path / "context.bin", info) as emulator:
        ours = run_once(emulator, feed)
    [stock] = run_in_stock_ort(tmp_path / "model_ctx.onnx", [feed])
    for name, expected in zip(("doubled", "rows"), cpu_session(model).run(None, feed), strict=True):
        np.testing.assert_allclose(ours[name], expected, atol=0.005, strict=True)
        np.testing.assert_array_equal(stock[name], ours[name])


def test_a_node_that_would_run_on_the_cpu_is_named(tmp_path):
    model = onnx_model("(float[2,3,3] x) => (float[2] y) {t = Relu(x) [volume] y = Det(t)}")
    with pytest.raises(UserError, match="leaves Det 'volume' on the CPU"):
        compile_with_ort(tmp_path, model)


def test_gathering_is_refused(tmp_path):
    models = [Artifact({"model": tmp_path / "unread.onnx"}, {"width": width}) for width in "12"]
    with pytest.raises(UserError, match="compiles one graph into a binary, but this task gathers 2"):
        run_compile_stage(tmp_path, models, backend="ort")


@pytest.mark.slow
def test_two_folders_give_the_same_bytes(tmp_path):
    model = quantized_example("w8a16")
    info, _ = (compile_with_ort(tmp_path / name, model) for name in ("here", "elsewhere"))
    for file in ("context.bin", "context.json", "model_ctx.onnx"):
        assert (tmp_path / "here" / file).read_bytes() == (tmp_path / "elsewhere" / file).read_bytes()
    with Emulator(tmp_path / "here/context.bin", info) as emulator:
        [found] = run_once(emulator, example_feed()).values()
    [expected] = cpu_session(model).run(None, example_feed())
    np.testing.assert_allclose(found, expected, atol=0.02)
