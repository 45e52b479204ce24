"""Real models, from their source files to the emulator."""

import json
import shutil

import numpy as np
import onnx
import pytest

from htpforge.cli import main
from htpforge.graph.simplify import simplify
from htpforge.paddle.convert import convert
from htpforge.qnn.compile.compiler import compile_graphs
from htpforge.qnn.lowering import lower
from htpforge.runners.emulator import emulate
from support import REPO, require
from support.lowering import db_by_output, op_types, quantized, run_float
from support.models import noise
from support.paddle import with_seeded_weights
from support.repo import Repo

pytestmark = pytest.mark.slow

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHRASES = [  # Model-written, in the voice's phonemes.
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",
    "plˈiːz tˈɜːn ˈɔf ðə kˈɪtʃən lˈaɪts.",
    "hˌaʊ lˈɔŋ dˈʌz ɪt tˈeɪk tə bˈɔɪl ɐn ˈɛɡ?",
    "θˈæŋk juː vˈɛɹi mˈʌtʃ!",
    "ðə tɹˈeɪn lˈiːvz fɹʌm plˈætfɔːɹm fˈoːɹ æt sˈɛvən θˈɜːɾi, ænd ɐɹˈaɪvz æt nˈuːn.",
    "ʃiː sˈɛlz sˈiː ʃˈɛlz baɪ ðə ʃˈoːɹ.",
    "wiː mˈɛʒɚd ðə jˈɛloʊ hˈaʊs twˈaɪs.",
    "ɡˈʊd mˈɔːɹnɪŋ, ɪt ɪz ɹˈeɪnɪŋ ɐɡˈɛn tədˈeɪ.",
]


def from_hub(repository, file):
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(repository, file)
    except Exception as error:
        return require(False, f"cannot download {repository}: {error}")


@pytest.mark.parametrize(
    ("name", "shape", "peer_ops"),
    [("ppocr_v4_rec", [1, 3, 48, 320], 272), ("ppocr_v4_det", [1, 3, 320, 320], 246)],
)
def test_pp_ocr_needs_at_most_0_7_times_the_ops_of_the_standard_route(test_data, name, shape, peer_ops):
    model = simplify(convert(test_data / "models" / name), shapes={"x": shape})
    graph = lower(quantized(model, [{"x": noise(*shape, uniform=True)}], "w8a16"), name=name)
    assert len(graph.nodes) <= 0.7 * peer_ops
    assert op_types(graph).count("Transpose") <= 8  # Four for each attention layer of rec.


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ppocr_v5_mobile_det", [1, 3, 64, 96]),
        ("ppocr_v5_mobile_rec_korean", [1, 3, 48, 64]),
        ("ppocr_v5_server_rec", [1, 3, 48, 64]),
        ("uvdoc", [1, 3, 64, 64]),
    ],
)
def test_a_model_with_seeded_weights_compiles_whole(test_data, tmp_path, name, shape):
    with_seeded_weights(test_data / "models/graph_only" / name, tmp_path / name)
    source = convert(tmp_path / name)
    feed = {source.graph.input[0].name: noise(*shape, uniform=True)}
    model = simplify(source, shapes=dict.fromkeys(feed, shape))
    graph = lower(quantized(model, [feed], "w8a16"), name=name)
    weights = sum(tensor.data.nbytes for tensor in graph.tensors.values() if tensor.data is not None)
    assert all(tensor.dtype.numpy.kind != "f" for tensor in graph.tensors.values())
    assert len(compile_graphs([graph], soc="SM8650", optimization=1)) > weights / 2


def test_pipers_text_encoder_reaches_20_db():
    outputs = ["/enc_p/Split_output_0", "/enc_p/Split_output_1"]
    shapes = {"input": [1, 128], "input_lengths": [1]}
    model = simplify(from_hub("rhasspy/piper-voices", VOICE), shapes=shapes, outputs=outputs)
    with open(from_hub("rhasspy/piper-voices", VOICE + ".json"), encoding="utf-8") as file:
        numbers = json.load(file)["phoneme_id_map"]

    def encoded(phrase):
        ids = [numbers[phoneme][0] for phoneme in "_".join(f"^{phrase[:62]}$")]
        return {"input": np.array([ids + [0] * (128 - len(ids))]), "input_lengths": np.array([len(ids)])}

    feeds = list(map(encoded, PHRASES))
    graph = lower(quantized(model, feeds[:-2], "w8a16"), name="encoder")
    found = db_by_output(run_float(model, feeds[-2:]), emulate(graph, feeds[-2:]))
    assert min(found.values()) >= 20
    assert op_types(graph).count("Transpose") <= 24  # Four a layer; Qualcomm's converter leaves 30.


def test_the_minilm_example_reaches_20_db(tmp_path):
    from_hub("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    ignored = shutil.ignore_patterns("artifacts", ".htpforge", ".doit.db*", "pipeline.lock")
    repo = Repo(shutil.copytree(REPO / "examples/minilm", tmp_path / "minilm", ignore=ignored))
    repo.doit("recipe=fast", "verify_limit=2", "verify")
    assert "verify" in repo.tasks("ran")  # Its gate is 20 dB.
    inputs = repo.json("compile/context.json")["graphs"][0]["inputs"]
    assert [(port["dtype"], port["shape"]) for port in inputs] == [("int32", [1, 128])] * 3


def test_align_reads_the_net_json_of_qualcomms_converter(test_data, tmp_path):
    folder, output = test_data / "reference/converter/naf_block", tmp_path / "aligned.onnx"
    files = [str(folder / name) for name in ("naf_block_sota.onnx", "naf_block_sota_net.json")]
    assert main(["align", *files, "-o", str(output)]) == 0
    aligned = onnx.load(output)
    onnx.checker.check_model(aligned, full_check=True)
    ports = [onnx.helper.printable_value_info(info) for info in (*aligned.graph.input, *aligned.graph.output)]
    assert ports == ["%input.1[UINT8, 1x512x512x4]", "%73[UINT8, 1x512x512x32]"]
