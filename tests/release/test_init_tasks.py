import numpy as np
import onnx
import pytest
import yaml

from support.models import noise, onnx_model
from support.paddle import run_with_paddle
from support.release import htpforge, write_images
from support.repo import Repo

MODELS = {
    "text_recognition": """(float[1,3,8,32] x) => (float[1,24,5] y) {
        s = Constant<value_ints=[1, 24, 32]>()  r = Reshape(x, s)  l = MatMul(r, w)  y = Softmax(l) }""",
    "text_detection": """(float[1,3,8,32] x) => (float[1,1,16,64] y) {
        c = ConvTranspose<strides=[2,2]>(x, up)  y = Sigmoid(c) }""",
    "classification": """(float[1,3,4,8] x) => (float[1,5] y) {
        s = Constant<value_ints=[1, 3, 32]>()  r = Reshape(x, s)  l = MatMul(r, w)
        a = Constant<value_ints=[1]>()  m = ReduceMean<keepdims=0>(l, a)  y = Softmax(m) }""",
    "object_detection": """(float[1,3,16,16] x) => (float[1,9,256] y) {
        c = Conv(x, head)  g = Sigmoid(c)  s = Constant<value_ints=[1, 9, 256]>()  y = Reshape(g, s) }""",
    "embedding": "(float[1,3,4,8] x) => (float[1,96] y) { f = Flatten(x)  y = LpNormalization(f) }",
    "speech": """(float[1,3,16,16] x) => (float[1,1,256] y) {
        c = Conv(x, one)  s = Constant<value_ints=[1, 1, 256]>()  r = Reshape(c, s)  y = Tanh(r) }""",
    None: "(float[1,3,16,16] x) => (float[1,9,16,16] y) { y = Conv(x, head) }",
}


def init(capsys, folder, model, *words):
    write_images(folder / "images")
    htpforge(
        capsys, "init", model, "--soc", "SM8650", "--samples", folder / "images", "--into", folder, *words
    )
    return yaml.safe_load((folder / "pipeline.yaml").read_bytes())["stages"]


@pytest.mark.parametrize("task", MODELS)
def test_the_task_its_dictionary_and_its_preprocessing_are_written(task, tmp_path, capsys):
    weights = {
        "w": noise(32, 5),
        "up": noise(3, 1, 2, 2),
        "head": noise(9, 3, 1, 1),
        "one": noise(1, 3, 1, 1),
    }
    onnx.save(onnx_model(MODELS[task], **weights), tmp_path / "net.onnx")
    (tmp_path / "three.txt").write_text("a\nb\nc\n")
    (tmp_path / "notes.txt").write_text("one line")
    stages = init(capsys, tmp_path, tmp_path / "net.onnx")
    gate, steps = stages["verify"]["with"], stages["samples"]["with"]["preprocess"]
    assert gate.get("task") == task and ("min_sqnr_db" in gate) == (task is None)
    assert gate.get("dictionary") == ("three.txt" if task == "text_recognition" else None)
    assert (steps.get("color") == "BGR") == str(task).startswith("text_")
    assert steps["resize"] == {"text_recognition": "pad", "object_detection": "letterbox"}.get(
        task, "stretch"
    )


def test_a_voice_that_ends_in_an_inverse_stft_is_speech(tmp_path, capsys):
    text = """(int64[1,4] ids) => (float[1,1,256] y) {
        e = Gather(table, ids)  s = Sin(e)  y = ConvTranspose<strides=[32]>(s, basis) }"""
    onnx.save(onnx_model(text, table=noise(9, 8), basis=noise(4, 1, 32)), tmp_path / "net.onnx")
    (tmp_path / "data").mkdir()
    for number in range(4):
        np.save(tmp_path / f"data/{number}.npy", np.arange(number, number + 4)[None])
    words = "--soc", "SM8650", "--samples", tmp_path / "data", "--into", tmp_path
    htpforge(capsys, "init", tmp_path / "net.onnx", *words)
    assert "task: speech" in (tmp_path / "pipeline.yaml").read_text()


@pytest.mark.slow
def test_a_model_from_paddles_quantizer_keeps_integer_convolutions(test_data, tmp_path, capsys):
    run_with_paddle("support.paddle_quantize", test_data / "models/ppocr_v2_cls", tmp_path / "model")
    stages = init(capsys, tmp_path, tmp_path / "model", "--shape", "1x3x48x192")
    assert stages["calibrate"]["with"] == {"precision": "keep"}
    (repo := Repo(tmp_path)).doit("compile")
    graph = repo.json("codegen/model_net.json")["graph"]
    layers = [node for node in graph["nodes"].values() if "Conv2d" in node["type"]]
    types = np.array([graph["tensors"][node["input_names"][0]]["data_type"] for node in layers])
    assert len(types) == 53 and np.isin(types, (0x408, 0x416)).all()
