"""The OCR models as the benchmarks build them: their shapes, their images and their model repos."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LINE = {"resize": "pad", "color": "BGR", "mean": 0.5, "std": 0.5}
PAGE = {"resize": "stretch", "color": "BGR", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}

TO_BINARY: dict[str, Any] = {
    "codegen": {"uses": "qnn_codegen"},
    "compile": {"uses": "htp_compile", "with": {"soc": "SM8650"}},
}


@dataclass(frozen=True)
class Model:
    folder: str
    shape: tuple[int, ...]
    images: str
    preprocess: dict[str, Any] | None  # None: as the model's inference.yml says

    @property
    def peer_onnx(self) -> Path:
        return test_data() / "reference" / "paddle2onnx" / f"{self.folder}.onnx"


MODELS = {
    "rec": Model("ppocr_v4_rec", (1, 3, 48, 320), "lines", LINE),
    "det": Model("ppocr_v4_det", (1, 3, 320, 320), "pages", PAGE),
    "cls": Model("ppocr_v2_cls", (1, 3, 48, 192), "lines", LINE),
    "ori": Model("lcnet_textline_ori", (1, 3, 80, 160), "lines", None),
}


def test_data() -> Path:
    if "HTPFORGE_TEST_DATA" not in os.environ:
        sys.exit("Set HTPFORGE_TEST_DATA to the folder of real models (see docs/development.md).")
    return Path(os.environ["HTPFORGE_TEST_DATA"]).resolve()


def task_of(name: str) -> dict[str, Any]:
    """verify's options for a model whose rendered images have labels."""
    dictionary = test_data() / "models" / MODELS["rec"].folder / "ppocr_keys_v1.txt"
    tasks = {"rec": {"task": "text_recognition", "dictionary": dictionary}, "det": {"task": "text_detection"}}
    return tasks.get(name, {})  # type: ignore[return-value]


def write_repo(
    repo: Path,
    model: Model,
    images: int,
    calibrate: dict[str, Any],
    seed: int = 0,
    held_out: int = 0,
    **top: Any,
) -> None:
    """A repo that builds the model up to its binary, on the real images and enough rendered ones.

    With `held_out`, so many more are rendered, labelled and held out, with a quarter of the real ones.
    """
    import datasets

    real = sorted((test_data() / "images" / model.images).iterdir())[:images]
    apart = real[3::4] if held_out else []
    datasets.make_images(repo / "images", model.images, images - len(real) + len(apart), seed)
    if held_out:
        labels = datasets.make_images(repo / "held", model.images, held_out, seed, first=images)
        (repo / "labels.txt").write_text(labels)
    for file in real:
        shutil.copyfile(file, repo / ("held" if file in apart else "images") / file.name)
    stages: dict[str, dict[str, Any]] = {
        "convert": {
            "uses": "paddle_to_onnx",
            "inputs": {"model": str(test_data() / "models" / model.folder)},
        },
        "simplify": {"uses": "simplify", "with": {"shapes": {"x": model.shape}}},
        "samples": {
            "uses": "samples",
            "inputs": {"data": "images"} | ({"holdout": "held", "labels": "labels.txt"} if held_out else {}),
            "with": {"preprocess": model.preprocess} if model.preprocess else {},
        },
        "calibrate": {"uses": "calibrate", "with": calibrate},
        **TO_BINARY,
    }
    write_pipeline(repo, stages, **top)


def write_pipeline(repo: Path, stages: dict[str, Any], **top: Any) -> None:
    """Each stage needs the one before it."""
    for before, name in zip(stages, list(stages)[1:], strict=False):
        stages[name] = stages[name] | {"needs": [before]}
    (repo / "pipeline.yaml").write_text(json.dumps({"version": 1, **top, "stages": stages}, indent=1))
    (repo / "pyproject.toml").write_text('[tool.doit]\nloader = "htpforge"\n')


def emulated(repo: Path) -> Iterator[dict[str, Any]]:
    """What the repo's binary gives for its held-out samples."""
    from htpforge.runners.emulator import Emulator
    from htpforge.samples.store import read_samples

    binary = repo / "artifacts" / "compile" / "context.bin"
    info = json.loads(binary.with_suffix(".json").read_text())
    with Emulator(binary, info) as emulator:
        yield from emulator.run(None, read_samples(repo / "artifacts" / "samples" / "samples").holdout)


def doit(*words: str) -> list[str]:
    return [sys.executable, "-m", "doit", *words]


def peer(model: Model, repo: Path, precision: str, out: Path) -> list[str]:
    """The standard route's command, on the calibration samples that the repo has built."""
    samples = repo / "artifacts" / "samples" / "samples" / "calibration"
    script = Path(__file__).with_name("standard_route.py")
    shape = ",".join(map(str, model.shape))
    return [sys.executable, *map(str, (script, model.peer_onnx, shape, samples, precision, out))]


def environment() -> dict[str, str]:
    """Without the variables that would let a build use another's results."""
    shared = ("HTPFORGE_CACHE_DIR", "HTPFORGE_REMOTE_CACHE", "HTPFORGE_SCHEDULER")
    return {name: value for name, value in os.environ.items() if name not in shared}


def run(command: list[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)
