"""accuracy.json: every graph of a binary against its float model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from htpforge.api import Progress, no_progress
from htpforge.errors import BuildWarning, UserError
from htpforge.model.io import load
from htpforge.model.metadata import RECIPE, SIMPLIFIED
from htpforge.model.static import StaticModel
from htpforge.quant.core.read import read_model
from htpforge.quant.formats.qdq import from_qdq
from htpforge.quant.measure.diagnose import layer_errors
from htpforge.quant.measure.parts import find_parts
from htpforge.runners.base import Runner
from htpforge.samples.inputs import model_inputs
from htpforge.samples.store import SampleSet, Split, read_samples
from htpforge.sources.receipt import sha256_of
from htpforge.verify.compare import Metric, agree, compare
from htpforge.verify.gate import InUse, Thresholds, enforce
from htpforge.verify.metrics import DB_LIMIT

FORMAT_VERSION = 1
_DIAGNOSED_SAMPLES = 4


@dataclass(frozen=True)
class Reference:
    """What a graph is held to."""

    model: Path
    samples: Path
    quantized: Path | None = None
    source: Path | None = None  # The model before simplify rewrote it.


def verify(
    runner: Runner,
    info: Mapping[str, Any],
    reference_for: Callable[[Mapping[str, str]], Reference],
    limits: Thresholds,
    *,
    limit: int | None = None,
    metric: Metric | None = None,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Measure each graph in `info` (context.json), and raise at the first that fails the gate."""
    graphs = []
    for graph in info["graphs"]:
        reference = reference_for(graph["axes"])
        model = load(reference.model)
        _check_interface(graph, model)
        samples = read_samples(reference.samples)
        if not (used := samples.holdout.spread(limit)):
            raise UserError(
                "No sample is held out, so the binary cannot be tested.",
                "On the samples stage, raise `holdout_fraction` or add a `holdout` input.",
            )
        bgr = (samples.preprocess or {}).get("color") == "BGR"
        parts = find_parts(StaticModel.of(model), samples.calibration or used)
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
            **compare(
                runner,
                graph["name"],
                source or model,
                used,
                parts=parts,
                metric=metric,
                bgr=bgr,
                progress=progress,
            ),
            "layers": _layers(model, quantized, samples, info["arch"]),
        }
        print(*_summary(entry, runner.name), sep="\n")
        enforce(entry, limits, partial(_in_use, quantized))
        graphs.append(entry)
    return {
        "version": FORMAT_VERSION,
        "soc": info["soc"],
        "context_sha256": info["sha256"],
        "ran_on": runner.name,
        # The emulator cannot load shared weights, so it runs the same graphs compiled without sharing.
        "ran_unshared_twin": bool(info.get("shared_weights_bytes")),
        "passed": True,
        "thresholds": asdict(limits),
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


def headline(accuracy: Mapping[str, Any]) -> str:
    """The lowest figure, and what it rests on."""
    figure = "passed" if accuracy["sqnr_db"] is None else f"{accuracy['sqnr_db']:.1f} dB"
    return f"{figure} on {_count(accuracy['graphs'][0]['samples'])}"


def _count(samples: Mapping[str, Any]) -> str:
    count = f"{samples['used']} of {samples['held_out']}" if samples["limited"] else samples["used"]
    return f"{count} {'RANDOM' if samples['random'] else 'held-out'} samples"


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


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _source_of(reference: Reference, model: onnx.ModelProto, samples: Split) -> onnx.ModelProto | None:
    """None if the user has put another model in the place of simplify's: that one is then what they mean."""
    if reference.source is None:
        return None
    source = load(reference.source)
    if _metadata(source).get(SIMPLIFIED) == sha256_of(reference.model):
        return source
    if not agree(source, model, samples.spread(_DIAGNOSED_SAMPLES)):
        text = (
            "The model was changed after simplify, and no longer computes what its source does. "
            "The binary is compared with the changed model."
        )
        warnings.warn(text, BuildWarning, stacklevel=2)
    return None


def _in_use(quantized: onnx.ModelProto | None) -> InUse:
    if quantized is None:
        return InUse()
    net, grids = from_qdq(read_model(quantized))
    bits = {name: grid.bits for name, grid in grids.tensors.items()}
    weights = {
        n.name: bits[n.input(1)] for n in net.nodes if n.input(1) in bits and n.input(1) in net.constants
    }
    results = {n.name: bits[n.outputs[0]] for n in net.nodes if n.outputs[0] in bits}
    return InUse(results, weights, _metadata(quantized).get(RECIPE, ""))


def _layers(
    model: onnx.ModelProto, quantized: onnx.ModelProto | None, samples: SampleSet, arch: str | None
) -> list[dict[str, Any]]:
    """From calibration samples, since these figures steer the user's next choice."""
    if quantized is None or not samples.calibration:
        return []

    def plain(value: Any) -> Any:
        return value if isinstance(value, str) else round(max(-DB_LIMIT, min(DB_LIMIT, float(value))), 1)

    few = samples.calibration.spread(_DIAGNOSED_SAMPLES)
    found = layer_errors(model, quantized, few, int(arch.removeprefix("v")) if arch else None)
    return [{key: plain(value) for key, value in asdict(layer).items()} for layer in found]


def _summary(graph: Mapping[str, Any], ran_on: str) -> Sequence[str]:
    lines = [f"{graph['name']}: {_count(graph['samples'])} on the {ran_on}"]
    for output in graph["outputs"]:
        top1 = "" if output["top1_agreement"] is None else f", top-1 {output['top1_agreement']:.1%}"
        lines.append(f"  {output['name']}: {output['sqnr_db']:.1f} dB, cosine {output['cosine']:.5f}{top1}")
        lines += [f"    {part['name']}: {part['sqnr_db']:.1f} dB" for part in output.get("parts", ())]
    if graph["metric"]:
        lines.append(f"  {graph['metric']['name']}: {graph['metric']['value']:.4g}")
    return lines
