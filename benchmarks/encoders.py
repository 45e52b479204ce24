"""Three transformers at w8a8 on the HTP emulator, beside the standard route.

    python benchmarks/encoders.py --distilbert MODEL.onnx [--models minilm distilbert piper] [--seed 0]

MiniLM and Piper are downloaded. DistilBERT SST-2 is published without ONNX; docs/benchmarks.md says how to
export it. Piper's phonemes come from the program espeak-ng.
"""

import argparse
import json
import runpy
import shutil
import subprocess
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import datasets
import numpy as np
import ocr
import standard_route

from htpforge.model.arrays import Feed
from htpforge.model.io import load
from htpforge.runtime import cpu_session
from htpforge.samples.store import read_samples
from htpforge.sources.remote import fetch, parse_source

MINILM = "hf://Xenova/all-MiniLM-L6-v2@751bff37182d3f1213fa05d7196b954e230abad9"
PIPER = (
    "hf://rhasspy/piper-voices@787e2bde51f316fdd6727dbe37b765f37c766413"
    "/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
)
PIPER_OUTPUTS = ["/enc_p/encoder/Mul_2_output_0", "/enc_p/Split_output_0", "/enc_p/Split_output_1"]
TOKENS, PHONEMES, CALIBRATION = 64, 128, 128
TASKS = {"minilm": "embedding", "distilbert": "classification"}
AIMS = {"minilm": "cosine 0.99", "distilbert": "97% the same", "piper": "30 dB"}


def downloaded(url: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return fetch(parse_source(url), Path(folder)).read_text(encoding="utf-8")


def tokens(sentences: Sequence[str], *, segments: bool) -> Iterator[Feed]:
    """Both models have uncased BERT's vocabulary, which the MiniLM example splits words into."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/minilm/encode.py"))
    vocabulary = json.loads(downloaded(f"{MINILM}/tokenizer.json"))["model"]["vocab"]
    for sentence in sentences:
        pieces = [each for word in example["words"](sentence) for each in example["pieces"](word, vocabulary)]
        ids = [vocabulary[each] for each in ["[CLS]", *pieces[: TOKENS - 2], "[SEP]"]]
        feed = {"input_ids": ids, "attention_mask": [1] * len(ids)} | (
            {"token_type_ids": []} if segments else {}
        )
        yield {name: np.array([x + [0] * (TOKENS - len(x))], np.int64) for name, x in feed.items()}


def phonemes(sentences: Sequence[str]) -> Iterator[Feed]:
    table = json.loads(downloaded(f"{PIPER}.json"))["phoneme_id_map"]
    for sentence in sentences:
        spoken = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us", sentence], text=True)
        sounds = [c for c in unicodedata.normalize("NFD", " ".join(spoken.split())) if c in table]
        ids = [table[c][0] for c in "_".join(["^", *sounds[: PHONEMES // 2 - 2], "$"])]
        padded = ids + [0] * (PHONEMES - len(ids))
        yield {"input": np.array([padded], np.int64), "input_lengths": np.array([len(ids)], np.int64)}


def write_repo(repo: Path, name: str, given: argparse.Namespace) -> None:
    text = datasets.sentences(CALIBRATION + given.held_out, given.seed)
    feeds = list(phonemes(text) if name == "piper" else tokens(text, segments=name == "minilm"))
    for number, feed in enumerate(feeds):
        (folder := repo / ("data" if number < CALIBRATION else "held")).mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{number:03}.npz", **feed)  # type: ignore[arg-type]
    model = {"minilm": f"{MINILM}/onnx/model.onnx", "piper": PIPER}.get(name) or str(
        given.distilbert.resolve()
    )
    shapes = {input_: values.shape for input_, values in feeds[0].items()}
    gate = {"task": TASKS[name], "max_drop": 1} if name in TASKS else {"min_sqnr_db": -100}
    wide = {PIPER_OUTPUTS[1]: {"precision": "w8a16"}} if name == "piper" and given.wide_means else {}
    stages = {
        "simplify": {
            "uses": "simplify",
            "inputs": {"model": model},
            "with": {"shapes": shapes, "outputs": PIPER_OUTPUTS if name == "piper" else []},
        },
        "samples": {"uses": "samples", "inputs": {"data": "data", "holdout": "held"}},
        "calibrate": {
            "uses": "calibrate",
            "with": {"precision": "w8a8", "recipe": given.recipe, "overrides": wide},
        },
        **ocr.TO_BINARY,
        "verify": {"uses": "verify", "with": gate},
    }
    ocr.write_pipeline(repo, stages)


def figure(name: str, feeds: Sequence[Feed], expected: Sequence[Feed], actual: Sequence[Feed]) -> str:
    """Worked out here, not by htpforge."""
    wanted, got = ([np.concatenate([x[k] for x in each]) for k in expected[0]] for each in (expected, actual))
    decibels = [10 * np.log10(np.sum(a**2) / np.sum((a - b) ** 2)) for a, b in zip(wanted, got, strict=True)]
    words = f"{', '.join(f'{each:.1f}' for each in decibels)} dB"
    if name == "minilm":
        mask = np.concatenate([feed["attention_mask"] for feed in feeds])[..., None]
        a, b = ((each[0] * mask).sum(1) for each in (wanted, got))
        return f"cosine {np.mean((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))):.4f}, {words}"
    if name == "distilbert":
        return f"{np.mean(wanted[0].argmax(1) == got[0].argmax(1)):.1%} the same, {words}"
    return words


def narrow_layers(repo: Path) -> str:
    """How many of the layers with weights take 8-bit inputs."""
    graph = json.loads((repo / "artifacts/codegen/model_net.json").read_text())["graph"]
    layers = [node for node in graph["nodes"].values() if node["type"] in ("FullyConnected", "Conv2d")]
    narrow = [node for node in layers if graph["tensors"][node["input_names"][0]]["data_type"] & 0xFF == 8]
    return f"{len(narrow)} of {len(layers)}"


def row(name: str, repo: Path, given: argparse.Namespace) -> list[str]:
    write_repo(repo, name, given)
    ocr.run(ocr.doit("compile"), repo)
    static, samples = repo / "artifacts/simplify/model.onnx", read_samples(repo / "artifacts/samples/samples")
    session, feeds = cpu_session(load(static)), list(samples.holdout)
    names = [output.name for output in load(static).graph.output]
    expected = [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
    cells = [name, AIMS[name], figure(name, feeds, expected, list(ocr.emulated(repo))), narrow_layers(repo)]
    if given.no_peer:
        return [*cells, ""]
    shutil.rmtree(peer := repo / "peer", ignore_errors=True)
    peer.mkdir()
    qdq = standard_route.quantize(static, samples.calibration, "w8a8", peer / "qdq.onnx")
    try:
        actual = list(standard_route.emulate(standard_route.compile_model(qdq, peer / "binary"), feeds))
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        print(f"{name}: the standard route does not compile, and runs on the CPU instead: {error}")
        run = cpu_session(load(qdq)).run
        actual = [dict(zip(names, run(None, feed), strict=True)) for feed in feeds]
        return [*cells, f"{figure(name, feeds, expected, actual)} (CPU)"]
    return [*cells, figure(name, feeds, expected, actual)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(AIMS), default=list(AIMS))
    parser.add_argument("--distilbert", type=Path)
    parser.add_argument("--recipe", default="accurate")
    parser.add_argument("--held-out", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wide-means", action="store_true", help="give Piper's second output 16 bits")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--work", type=Path, help="keep the builds here")
    given = parser.parse_args()
    if "distilbert" in given.models and not given.distilbert:
        parser.error("give --distilbert, or leave it out of --models")
    with tempfile.TemporaryDirectory() as scratch:
        work = (given.work or Path(scratch)).resolve()
        rows = [row(name, work / f"{name}-{given.seed}", given) for name in given.models]
    ocr.print_table(["Model", "Aim", "htpforge", "Layers with 8-bit inputs", "Standard route"], rows)


if __name__ == "__main__":
    main()
