"""A language model from `htpforge init` to libGenie's answer, beside llama.cpp's Q4_0 weights.

    pip install 'htpforge[hub]' gguf
    python benchmarks/language_model.py FOLDER                  SmolLM2-135M-Instruct, at w8a16 and w4a16
    python benchmarks/language_model.py FOLDER --seeded         1.5 billion seeded weights, for the memory

The text is Python's own reference manual, as `pydoc` has it. Memory is the peak of all the build's processes
together, with the files that they map.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from safetensors.numpy import load_file, save_file

from htpforge.language.export import export
from htpforge.language.settings import Settings, read_settings
from htpforge.model.io import load
from htpforge.release.wording import speed
from htpforge.samples.store import read_samples
from htpforge.verify.language import USUAL_TOKENS
from htpforge.verify.perplexity import logits, token_scores

BIN = Path(sys.executable).parent
PROMPT = "What is the capital of France?"
PRECISIONS = {"w8a16": "precision: w8a16, recipe: fast", "w4a16": "precision: w4a16, block_size: 32"}
QWEN_SIZES = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
}


def build(repo: Path, *words: str) -> str:
    """Runs doit, and says what that took."""
    start, peak = time.monotonic(), 0
    with subprocess.Popen([BIN / "doit", *words], cwd=repo, stdout=sys.stderr) as process:
        while process.poll() is None:
            peak = max(peak, _memory(process.pid))
            time.sleep(0.5)
    verdict = "FAILED" if process.returncode else "built"
    return f"{verdict} in {(time.monotonic() - start) / 60:.1f} minutes and {peak / 1e6:.2f} GB"


def _memory(pid: int) -> int:
    """In kB."""
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0])
        children = [
            word for file in Path(f"/proc/{pid}/task").glob("*/children") for word in file.read_text().split()
        ]
        return own + sum(_memory(int(child)) for child in children)
    return 0


def started(repo: Path, model: Path, text: Path, *words: str) -> Path:
    if not repo.exists():
        given = ["--samples", text, "--soc", "SM8750", "--into", repo, "--name", "model", *words]
        subprocess.run([BIN / "htpforge", "init", model, *given], check=True, stdout=sys.stderr)
    return repo


def q4_0_perplexity(model: Path, artifacts: Path, scratch: Path) -> float:
    """On verify's windows, with float activations and cache.

    The tied embedding is Q8_0, as llama.cpp leaves it.
    """
    from gguf import GGMLQuantizationType, dequantize, quantize

    weights = {name: x.astype(np.float32) for name, x in load_file(model / "model.safetensors").items()}
    for name in (name for name, x in weights.items() if x.ndim == 2):
        kind = GGMLQuantizationType.Q4_0 if ".layers." in name else GGMLQuantizationType.Q8_0
        weights[name] = dequantize(quantize(weights[name], kind), kind)
    shutil.copytree(model, scratch, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    save_file(weights, scratch / "model.safetensors")
    own = Settings.of(load(artifacts / "convert/model.onnx").metadata_props)
    settings = replace(read_settings(scratch), context_length=own.context_length, prompt_rows=own.prompt_rows)
    held = read_samples(artifacts / "samples/samples").holdout
    windows = [feed["input_ids"] for feed in held.spread(USUAL_TOKENS // held[0]["input_ids"].shape[1])]
    found = zip(windows, logits(export(scratch, settings), settings, windows), strict=True)
    return float(
        np.exp(np.concatenate([token_scores(x, x, window[0, 1:]) for window, x in found])[:, 0].mean())
    )


def real(folder: Path, precisions: list[str], tokens: int) -> None:
    from huggingface_hub import snapshot_download

    model, text = folder / "model", folder / "text.txt"
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"], local_dir=model
    )
    text.write_text("\n".join(topics.values())[:400_000], encoding="utf-8")
    sizes = {}
    for name in precisions:
        pipeline = (repo := started(folder / name, model, text)) / "pipeline.yaml"
        chosen = pipeline.read_text().replace(PRECISIONS["w8a16"], PRECISIONS[name])
        pipeline.write_text(chosen.replace("max_drop: 0.05", f"max_drop: {0.02 if name == 'w8a16' else 0.5}"))
        print(name, build(repo), flush=True)
        manifest = json.loads((repo / "artifacts/release/manifest.json").read_bytes())
        sizes[name] = sum(binary["size"] for binary in manifest["binaries"])
        print(f"  {sizes[name]} bytes, {speed(manifest['language_models'][0])}")
        print(" ", manifest["binaries"][0]["graphs"][0]["accuracy"]["language"], flush=True)
        if name == "w4a16":
            print(
                f"  Q4_0: perplexity {q4_0_perplexity(model, repo / 'artifacts', folder / 'q4_0'):.4f}",
                flush=True,
            )
        bundle = repo / "artifacts/release/model.tar.gz"
        if tokens:
            subprocess.run(
                [BIN / "htpforge", "generate", bundle, PROMPT, "--max-tokens", str(tokens)], check=True
            )
    if len(sizes) == 2:
        settings = read_settings(model)
        layers = settings.weights - 2 * settings.vocabulary * settings.width
        print(
            f"The 4-bit layers take {1 - (sizes['w8a16'] - sizes['w4a16']) / layers:.3f} of a byte "
            "for each weight."
        )


def seeded(folder: Path, targets: list[str]) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.language import words, write_language_model

    if not (model := folder / "seeded").exists():
        write_language_model(model, "qwen2", max_position_embeddings=4096, **QWEN_SIZES)
    (text := folder / "words.txt").write_text(words(1100, QWEN_SIZES["vocab_size"]))
    print("1.5 billion weights:", build(started(folder / "large", model, text), *targets))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--tokens", type=int, default=8, help="of the answer")
    parser.add_argument("--seeded", nargs="*", metavar="TASK", help="for doit; by default, all")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if given.seeded is None:
        real(given.folder.resolve(), given.precisions, given.tokens)
    else:
        seeded(given.folder.resolve(), given.seeded)
