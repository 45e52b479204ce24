"""Export a model of the zoo with its maker's usual tool, and write samples for it. zoo.py runs this.

    python benchmarks/zoo_export.py NAME FOLDER

It needs espeak-ng, and torch, timm, transformers, optimum-onnx and ultralytics, which htpforge never does.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import wave
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

COUNT = 11  # init holds out every fourth.
SENTENCES = (Path(__file__).parents[1] / "examples/minilm/sentences.txt").read_text().splitlines()[:COUNT]
Feed = dict[str, np.ndarray]


def pictures(side: int) -> Iterator[np.ndarray]:
    from PIL import Image

    for file in sorted(Path(os.environ["HTPFORGE_TEST_DATA"], "images/pages").iterdir())[:COUNT]:
        pixels = np.asarray(Image.open(file).convert("RGB").resize((side, side))) / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield pixels.transpose(2, 0, 1)[None].astype(np.float32)


def speech(seconds: float) -> Iterator[np.ndarray]:
    """Synthetic, at 16 kHz."""
    for sentence in SENTENCES:
        with tempfile.NamedTemporaryFile() as file:
            subprocess.run(["espeak-ng", "-w", file.name, sentence], check=True)
            with wave.open(file.name) as sound:
                rate, steps = sound.getframerate(), np.frombuffer(sound.readframes(2**30), np.int16)
        times = np.arange(int(16000 * seconds)) * rate / 16000
        yield np.interp(times, np.arange(len(steps)), steps / 2**15, right=0).astype(np.float32)


def with_optimum(name: str, task: str, folder: Path, file: str = "model.onnx") -> None:
    from optimum.exporters.onnx import main_export

    with tempfile.TemporaryDirectory() as scratch:
        main_export(name, scratch, task=task, do_validation=False, no_post_process=True)
        shutil.move(Path(scratch, file), folder / "model.onnx")


def from_timm(name: str, pretrained: bool, folder: Path) -> Iterable[Feed]:
    import timm
    import torch

    torch.manual_seed(0)
    model, example = timm.create_model(name, pretrained=pretrained).eval(), torch.zeros(1, 3, 224, 224)
    torch.onnx.export(model, (example,), folder / "model.onnx", input_names=["x"], dynamo=False)
    return ({"x": x} for x in pictures(224))


def image_model(name: str, task: str, side: int, folder: Path) -> Iterable[Feed]:
    with_optimum(name, task, folder)
    mask = {"pixel_mask": np.ones((1, side, side), np.int64)} if task == "object-detection" else {}
    return ({"pixel_values": x} | mask for x in pictures(side))


def distilbert(folder: Path) -> Iterable[Feed]:
    from transformers import AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with_optimum(name, "text-classification", folder)
    encode = partial(
        AutoTokenizer.from_pretrained(name), padding="max_length", max_length=32, truncation=True
    )
    return (dict(encode(sentence, return_tensors="np")) for sentence in SENTENCES)


def _spectra() -> Iterator[np.ndarray]:
    from transformers import AutoFeatureExtractor

    extract = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    return (extract(x, sampling_rate=16000, return_tensors="np").input_features for x in speech(6))


def whisper_encoder(folder: Path) -> Iterable[Feed]:
    with_optimum("openai/whisper-tiny", "automatic-speech-recognition", folder, "encoder_model.onnx")
    return ({"input_features": x} for x in _spectra())


def whisper_step(folder: Path) -> Iterator[Feed]:
    """The eighth token, with the cache that the float model has made for the seven before it."""
    import torch
    from transformers import WhisperForConditionalGeneration

    name, task = "openai/whisper-tiny", "automatic-speech-recognition-with-past"
    with_optimum(name, task, folder, "decoder_with_past_model.onnx")
    model = WhisperForConditionalGeneration.from_pretrained(name).eval()
    for spectrum in _spectra():
        ids = torch.tensor([[50258, 50259, 50359, 50363]])  # Transcribe English, without times.
        with torch.no_grad():
            heard = model.model.encoder(torch.tensor(spectrum))
            while ids.shape[1] < 8:
                step = model(encoder_outputs=heard, decoder_input_ids=ids, use_cache=True)
                ids = torch.cat([ids, step.logits[:, -1:].argmax(-1)], 1)
        feed = {"input_ids": ids[:, -1:].numpy(), "cache_position": np.array([7])}
        kinds = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
        for layer, held in enumerate(step.past_key_values):
            feed |= {f"past_key_values.{layer}.{k}": x.numpy() for k, x in zip(kinds, held[:4], strict=True)}
        yield feed


def wav2vec2(folder: Path, hiss: float = 0) -> Iterable[Feed]:
    """The synthetic speech is exactly 0 in its pauses. `hiss` adds a noise floor, as a microphone does."""
    with_optimum("facebook/wav2vec2-base-960h", "automatic-speech-recognition", folder)
    random = np.random.default_rng(0)
    clips = (x + hiss * x.std() * random.standard_normal(len(x), np.float32) for x in speech(1))
    return ({"input_values": ((x - x.mean()) / x.std())[None]} for x in clips)


def piper(folder: Path) -> Iterator[Feed]:
    """As it is published. Both noise scales are 0, so that two runs can be compared."""
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), folder / "model.onnx")
    table = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{voice}.json")).read_bytes())
    for sentence in SENTENCES:
        sounds = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us", sentence], text=True)
        known = [table["phoneme_id_map"][c][0] for c in sounds.strip() if c in table["phoneme_id_map"]]
        ids = [1, 0, *(each for sound in known[:30] for each in (sound, 0)), 2]
        yield {
            "input": np.array([ids + [0] * (64 - len(ids))]),
            "input_lengths": np.array([len(ids)]),
            "scales": np.array([0, 1, 0], np.float32),
        }


def _rectangles(random: np.random.Generator, side: int) -> tuple[np.ndarray, list[list[float]]]:
    """A picture with a red, green or blue one in some of its quarters, and each one's class, centre and
    size."""
    pixels, boxes = random.uniform(0, 0.3, (3, side, side)).astype(np.float32), []
    for quarter in random.permutation(4)[: random.integers(1, 4)]:
        kind, size = random.integers(3), random.integers(side // 5, side // 2 - 4, 2)
        corner = np.array(divmod(quarter, 2)) * side // 2 + random.integers(0, side // 2 - size)
        pixels[kind, corner[1] : corner[1] + size[1], corner[0] : corner[0] + size[0]] += 0.7
        boxes.append([kind, *(corner + size / 2) / side, *size / side])
    return pixels, boxes


def yolo(folder: Path) -> Iterable[Feed]:
    """Trained from a seed for a minute, on drawn rectangles. Untrained, all that its NMS decides are ties."""
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    import torch
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg

    torch.manual_seed(0)
    maker, random, side, steps = YOLO("yolov8n.yaml"), np.random.default_rng(0), 96, 250
    model: Any = maker.model.train()
    model.args, settings = get_cfg(), model.args
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for _ in range(steps):
        images, boxes = zip(*(_rectangles(random, side) for _ in range(8)), strict=True)
        rows = torch.tensor([[index, *box] for index, each in enumerate(boxes) for box in each]).float()
        batch = {"batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}
        optimizer.zero_grad()
        model.loss(batch | {"img": torch.tensor(np.stack(images))})[0].sum().backward()
        optimizer.step()
        schedule.step()
    model.args = settings
    os.chdir(folder)
    shutil.move(maker.export(format="onnx", imgsz=side, nms=True, simplify=False), "model.onnx")
    return ({"images": _rectangles(random, side)[0][None]} for _ in range(4 * COUNT))


MODELS: dict[str, Callable[[Path], Iterable[Feed]]] = {
    "resnet18": partial(from_timm, "resnet18.a1_in1k", True),
    "vit": partial(image_model, "google/vit-base-patch16-224", "image-classification", 224),
    "dinov2": partial(image_model, "facebook/dinov2-small", "feature-extraction", 224),
    "detr": partial(image_model, "facebook/detr-resnet-50", "object-detection", 320),
    "distilbert": distilbert,
    "whisper-encoder": whisper_encoder,
    "whisper-step": whisper_step,
    "wav2vec2": wav2vec2,
    "wav2vec2-hiss": partial(wav2vec2, hiss=0.01),
    "piper": piper,
    "yolo": yolo,
    "swin": partial(from_timm, "swin_tiny_patch4_window7_224", False),
}

if __name__ == "__main__":
    target = Path(sys.argv[2]).absolute()
    (target / "samples").mkdir(parents=True, exist_ok=True)
    for number, arrays in enumerate(MODELS[sys.argv[1]](target)):
        np.savez(target / f"samples/{number:02}.npz", **arrays)
