import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from htpforge.errors import BuildWarning
from htpforge.graph.simplify import simplify
from htpforge.qnn.lowering import unlowerable
from support import require
from support.graph import assert_static, counts, run, simplified
from support.models import sqnr_db

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:The rewrites")]
MINILM = "Xenova/all-MiniLM-L6-v2"
TOKENS = {name: [1, 32] for name in ("input_ids", "attention_mask", "token_type_ids")}


def from_hub(repository, file):
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(repository, file)
    except Exception as error:
        return require(False, f"cannot download {repository}: {error}")


@pytest.mark.parametrize(
    ("name", "shape", "most_nodes"),
    [
        ("ppocr_v2_cls", [1, 3, 48, 192], 125),
        ("ppocr_v4_rec", [1, 3, 48, 320], 151),
        ("ppocr_v4_det", [1, 3, 320, 320], 155),
        ("lcnet_textline_ori", [1, 3, 80, 160], 70),
    ],
)
def test_pp_ocr_keeps_its_results_with_few_nodes(test_data, name, shape, most_nodes):
    source = onnx.load(test_data / f"reference/paddle2onnx/{name}.onnx")
    stripes = np.broadcast_to(np.sign(np.sin(np.arange(shape[-1]) / 2)), shape).astype(np.float32)
    result = simplified(source, {"x": stripes}, shapes={"x": shape}, tolerance=1e-3)
    assert len(result.graph.node) <= most_nodes
    assert "BatchNormalization" not in counts(result)


def test_the_bytes_do_not_depend_on_the_hash_seed(test_data):
    script = (
        "import hashlib, sys; from htpforge.graph.simplify import simplify;"
        "model = simplify(sys.argv[1], shapes={'x': [1, 3, 48, 64]});"
        "print(hashlib.sha256(model.SerializeToString()).hexdigest())"
    )
    command = [sys.executable, "-c", script, test_data / "reference/paddle2onnx/ppocr_v4_rec.onnx"]
    one, two = (subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": s}) for s in "12")
    assert one == two


def test_minilm_has_its_norms_gelus_and_masks_recognised():
    rng = np.random.default_rng(0)
    feed = {
        "input_ids": rng.integers(1000, 30000, (1, 32)),
        "attention_mask": np.int64([np.arange(32) < 11]),
        "token_type_ids": np.zeros((1, 32), np.int64),
    }
    found = counts(simplified(onnx.load(from_hub(MINILM, "onnx/model.onnx")), feed, shapes=TOKENS))
    assert [found[op] for op in ("LayerNormalization", "Gelu", "Where", "Gemm")] == [13, 6, 6, 36]
    assert not {"Mul", "Div", "Erf"} & set(found)


def minilm_feed():
    ids = np.int64([[101, 2023, 2003, 2019, 2742, 6251, 1012, 102] + [0] * 24])
    return {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": ids * 0}


def test_the_dynamically_quantized_minilm_gets_its_floats_back():
    with pytest.warns(BuildWarning, match="restored to float"):
        result = simplify(from_hub(MINILM, "onnx/model_quantized.onnx"), shapes=TOKENS)
    assert not [op for op in counts(result) if "Quant" in op or "Integer" in op]
    expected = run(onnx.load(from_hub(MINILM, "onnx/model.onnx")), minilm_feed())[0]
    assert sqnr_db(expected[:, :8], run(result, minilm_feed())[0][:, :8]) > 15


def test_minilm_is_read_after_onnx_runtimes_optimizer(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(from_hub(MINILM, "onnx/model.onnx"), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert {"BiasGelu", "FusedMatMul", "SkipLayerNormalization"} & set(counts(fused))
    assert not unlowerable(simplified(fused, minilm_feed(), shapes=TOKENS))


def test_pipers_text_encoder_is_cut_out_of_the_voice():
    path = from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    outputs = ["/enc_p/Split_output_0", "/enc_p/Split_output_1"]
    result = simplify(path, shapes={"input": [1, 32], "input_lengths": [1]}, outputs=outputs)
    assert_static(result)
    assert [value.name for value in result.graph.input] == ["input", "input_lengths"]
    assert counts(result)["LayerNormalization"] == 12
    voice = onnx.load(path)
    voice.graph.output.extend(result.graph.output)
    feed = {
        "input": np.arange(32)[None] * 3,
        "input_lengths": np.array([20]),
        "scales": np.ones(3, np.float32),
    }
    for expected, actual in zip(run(voice, feed)[1:], run(result, feed), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
