"""Measuring every graph of a binary against its float model: accuracy.json, but for the verdict."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx

from htpforge.api import Progress, no_progress
from htpforge.errors import BuildWarning, UserError
from htpforge.evaluation.evaluate import Evaluation
from htpforge.model.io import load
from htpforge.model.metadata import SIMPLIFIED
from htpforge.model.regions import pieces
from htpforge.model.static import StaticModel
from htpforge.qnn.compile.context import models_in
from htpforge.quant.measure.diagnose import layer_errors
from htpforge.quant.measure.parts import find_parts
from htpforge.quant.regions import with_samples
from htpforge.runners.base import Runner
from htpforge.samples.inputs import model_inputs
from htpforge.samples.store import SampleSet, Split, read_samples
from htpforge.sources.receipt import sha256_of
from htpforge.verify.compare import agree, compare
from htpforge.verify.metrics import DB_LIMIT
from htpforge.verify.pairing import picked_outputs

FORMAT_VERSION = 1
_DIAGNOSED_SAMPLES = 4
_PLACEMENT = "graphs", "shares", "htp_share", "cpu"


@dataclass(frozen=True)
class Reference:
    """What a graph is held to."""

    model: Path
    samples: Path
    quantized: Path | None = None
    source: Path | None = None  # The model before simplify rewrote it.
    labels: Path | None = None

    def evaluation(
        self, options: Mapping[str, Any], model: onnx.ModelProto, samples: SampleSet, split: str
    ) -> Evaluation | None:
        return Evaluation.of(options, model, self.labels, samples, split) if "task" in options else None


def measure(
    runner: Runner,
    info: Mapping[str, Any],
    reference_for: Callable[[Mapping[str, str]], Reference],
    options: Mapping[str, Any],
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Each graph in `info` (context.json). `options` are the verify stage's."""
    graphs = []
    for graph in models_in(info):
        reference = reference_for(graph["axes"])
        model = load(reference.model)
        _check_interface(graph, model)
        samples = read_samples(reference.samples)
        if not (used := samples.holdout.spread(options.get("limit"))):
            raise UserError(
                "No sample is held out, so the binary cannot be tested.",
                "On the samples stage, raise `holdout_fraction` or add a `holdout` input.",
            )
        bgr = (samples.preprocess or {}).get("color") == "BGR"
        is_split = "cpu" in graph
        parts = {} if is_split else find_parts(StaticModel.of(model), samples.calibration or used)
        source = _source_of(reference, model, used)
        quantized = load(reference.quantized) if reference.quantized else None
        entry = {
            "name": graph["name"],
            "axes": graph["axes"],
            "samples": {
                "used": len(used),
                "held_out": len(samples.holdout),
                "limited": len(used) < len(samples.holdout),
                "random": samples.random,
            },
            "preprocess": samples.preprocess,
            "reference": "source" if source else "static",
            **({"placement": {key: graph[key] for key in _PLACEMENT}} if is_split else {}),
            **compare(
                runner,
                graph["name"],
                source or model,
                used,
                parts=parts,
                metric=options.get("metric"),
                evaluation=reference.evaluation(options, model, samples, "holdout"),
                bgr=bgr,
                picked=picked_outputs(model) if is_split else None,
                progress=progress,
            ),
            "layers": _layers(model, quantized, samples, info["arch"]),
        }
        graphs.append(entry)
    return {
        "version": FORMAT_VERSION,
        "soc": info["soc"],
        "context_sha256": info["sha256"],
        "ran_on": runner.name,
        # The emulator cannot load shared weights, so it runs the same graphs compiled without sharing.
        "ran_unshared_twin": bool(info.get("shared_weights_bytes")) and runner.name == "emulator",
        "sqnr_db": min(
            (
                p["sqnr_db"]
                for g in graphs
                for o in g["outputs"]
                if not o["discrete"]
                for p in [o, *o.get("parts", ())]
            ),
            default=None,
        ),
        "random_samples": any(graph["samples"]["random"] for graph in graphs),
        "graphs": graphs,
    }


def _check_interface(graph: Mapping[str, Any], model: onnx.ModelProto) -> None:
    wanted = {found.name: list(found.shape) for found in model_inputs(model)}
    taken = {tensor["source"]["name"]: list(tensor["source"]["shape"]) for tensor in graph["inputs"]}
    given = {tensor["source"]["name"] for tensor in graph["outputs"]}
    missing = [output.name for output in model.graph.output if output.name not in given]
    if missing or not taken.items() <= wanted.items():
        cause = f"lacks the outputs {missing}" if missing else f"takes {taken}, not {wanted}"
        raise UserError(
            f"Graph {graph['name']} was not built from this float model: it {cause}.",
            "List only the compile stage in `needs`; the model and samples are then found upstream of it.",
        )


def _source_of(reference: Reference, model: onnx.ModelProto, samples: Split) -> onnx.ModelProto | None:
    """None if the user has put another model in the place of simplify's: that one is then what they mean."""
    if reference.source is None:
        return None
    source = load(reference.source)
    if (SIMPLIFIED, sha256_of(reference.model)) in ((each.key, each.value) for each in source.metadata_props):
        return source
    if not agree(source, model, samples.spread(_DIAGNOSED_SAMPLES)):
        text = (
            "The model was changed after simplify, and no longer computes what its source does. "
            "The binary is compared with the changed model."
        )
        warnings.warn(text, BuildWarning, stacklevel=2)
    return None


def _layers(
    model: onnx.ModelProto, quantized: onnx.ModelProto | None, samples: SampleSet, arch: str | None
) -> list[dict[str, Any]]:
    """From calibration samples, since these figures steer the user's next choice."""
    if quantized is None or not samples.calibration:
        return []

    def plain(value: Any) -> Any:
        return value if isinstance(value, str) else round(max(-DB_LIMIT, min(DB_LIMIT, float(value))), 1)

    few = samples.calibration.spread(_DIAGNOSED_SAMPLES)
    return [
        {key: plain(value) for key, value in asdict(layer).items()}
        for (exact, reaching), rough in zip(with_samples(model, few), pieces(quantized), strict=True)
        for layer in layer_errors(
            exact, rough, reaching or few, int(arch.removeprefix("v")) if arch else None
        )
    ]
