"""`task: language_model`: many tokens in simulation, and a few on the binaries to confirm it."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from htpforge.api import Progress
from htpforge.errors import UserError
from htpforge.language import forms
from htpforge.language.settings import Settings
from htpforge.model.io import load
from htpforge.qnn.compile.context import Info
from htpforge.quant.core.run import decibels, energy
from htpforge.runners.base import Runner
from htpforge.runners.steps import run_part
from htpforge.samples.store import read_samples
from htpforge.verify.accuracy import FORMAT_VERSION, Reference
from htpforge.verify.metrics import DB_LIMIT
from htpforge.verify.perplexity import logits, token_scores

USUAL_TOKENS = 8192
USUAL_STEPS = 2

Part = tuple[Path, Info]


def in_order(parts: Sequence[Part], settings: Settings) -> list[Part]:
    ordered = sorted(parts, key=lambda part: part[1]["graphs"][0]["name"])
    names = [[graph["name"] for graph in info["graphs"]] for _, info in ordered]
    rows, count = (settings.prompt_rows, 1), len(ordered)
    if names != [[forms.graph_name(settings, n, part + 1, count) for n in rows] for part in range(count)]:
        raise UserError(
            f"the binaries hold {', '.join(each[0] for each in names)}, which is not one whole model.",
            "Put `gather: [part]` on this stage and on no other, "
            "with each of qnn_codegen's `parts` on that axis.",
        )
    return ordered


def measure_language(
    parts: Sequence[Part],
    open_runner: Callable[[Path, Info], Runner],
    reference: Reference,
    settings: Settings,
    options: Mapping[str, Any],
    progress: Progress,
) -> dict[str, Any]:
    held = read_samples(reference.samples).holdout
    if not held or not reference.quantized:
        raise UserError(
            "No text is held out, or no calibrate stage is upstream.",
            "On the samples stage, raise `holdout_fraction`.",
        )
    length = held[0][forms.TOKENS].shape[1]
    windows = [feed[forms.TOKENS] for feed in held.spread(options.get("limit", USUAL_TOKENS // length))]
    count = min(settings.prompt_rows + options.get("steps", USUAL_STEPS), length)
    scores, first = [], list[np.ndarray]()
    both = (
        logits(load(path), settings, windows, progress) for path in (reference.model, reference.quantized)
    )
    for window, exact, rough in zip(windows, *both, strict=True):
        scores.append(token_scores(exact, rough, window[0, 1:]))
        first = first or [exact[:count].copy(), rough[:count].copy()]
    stream = windows[0][:, :count]
    for number, (binary, info) in enumerate(parts):
        progress("confirming on the binaries", number, len(parts))
        with open_runner(binary, info) as runner:
            stream = run_part(runner, info, settings, stream)
    (exact, rough), real, info = first, stream[0], parts[0][1]
    of_real, of_rough = (token_scores(exact, each, np.zeros(count, int)) for each in (real, rough))
    loss, rough_loss, divergence, agreement = np.concatenate(scores).mean(0).tolist()
    language = {
        "simulated": {
            "tokens": sum(map(len, scores)),
            "float_perplexity": round(math.exp(loss), 4),
            "perplexity": round(math.exp(min(rough_loss, 100)), 4),
            "kl_divergence": round(divergence, 6),
            "top1_agreement": round(agreement, 4),
        },
        "confirmed": {
            "tokens": count,
            "steps": 1 + count - settings.prompt_rows,
            "kl_divergence": round(float(of_real[:, 2].mean()), 6),
            "simulated_kl_divergence": round(float(of_rough[:, 2].mean()), 6),
            "last_kl_divergence": round(float(of_real[settings.prompt_rows :, 2].mean()), 6),
            "sqnr_db_to_simulation": _sqnr(rough, real),
        },
    }
    cosine = np.vdot(exact, real) / (math.sqrt(energy(exact) * energy(real)) or 1)
    output = {
        "name": forms.LOGITS,
        "discrete": False,
        "sqnr_db": _sqnr(exact, real),
        "cosine": round(float(cosine), 6),
    }
    output |= {"top1_agreement": round(float(of_real[:, 3].mean()), 4)}
    output |= {"worst_sample": {"source": held.sources[0], "sqnr_db": output["sqnr_db"]}}
    entry: dict[str, Any] = {
        "name": "model",
        "axes": {},
        "covers": [graph["name"] for _, each in parts for graph in each["graphs"]],
        "samples": {
            "used": len(windows),
            "held_out": len(held),
            "limited": len(windows) < len(held),
            "random": False,
        },
        "language": language,
        "outputs": [output],
    } | {
        "preprocess": None,
        "reference": "static",
        "metric": None,
        "task": None,
        "worst_samples": [],
        "layers": [],
    }
    return {
        "version": FORMAT_VERSION,
        "soc": info["soc"],
        "context_sha256": info["sha256"],
        "parts_sha256": [each["sha256"] for _, each in parts],
        "ran_on": runner.name,
        "ran_unshared_twin": bool(info.get("shared_weights_bytes")) and runner.name == "emulator",
        "sqnr_db": output["sqnr_db"],
        "random_samples": False,
        "graphs": [entry],
    }


def _sqnr(expected: np.ndarray, found: np.ndarray) -> float:
    return round(float(np.clip(decibels(energy(expected), energy(expected - found)), -DB_LIMIT, DB_LIMIT)), 2)
