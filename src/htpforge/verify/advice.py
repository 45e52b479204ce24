"""What to change after a failed gate. Each change is tried in simulation, on calibration samples."""

import contextlib
import io
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from htpforge.api import Progress
from htpforge.errors import UserError, some
from htpforge.evaluation.evaluate import Evaluation
from htpforge.model.io import load
from htpforge.model.metadata import RECIPE
from htpforge.model.static import StaticModel
from htpforge.qnn.socs import Soc
from htpforge.quant.core import ops
from htpforge.quant.core.assign import Grids
from htpforge.quant.core.read import read_model
from htpforge.quant.core.run import CpuSession, decibels, energy
from htpforge.quant.core.scheme import FP16, PRECISIONS, Precision, Scheme, with_overrides
from htpforge.quant.formats.qdq import from_qdq
from htpforge.quant.measure.output_error import typical_share
from htpforge.quant.measure.parts import Parts, find_parts, pieces
from htpforge.quant.measure.simulate import simulated
from htpforge.quant.search.recipes import Calibrator
from htpforge.samples.store import Split, read_samples
from htpforge.verify.accuracy import Reference

SIMULATED_SAMPLES = 48
LEAST_GAIN_DB = 1
_SHOWN_LAYERS = 5
_WIDENED_LAYERS = 3
_SIMULATION_GAP_DB = 10
_HUGE_STEP = 1e4
_NAMES = {precision: name for name, precision in PRECISIONS.items()}
Layer = Mapping[str, Any]


@dataclass(frozen=True)
class _Figures:
    sqnr_db: float  # Of a typical sample.
    drop: float


@dataclass(frozen=True)
class _Models:
    source: onnx.ModelProto
    net: StaticModel
    built: StaticModel
    grids: Grids
    recipe: str

    @classmethod
    def of(cls, model: Path, quantized: Path, soc: Soc) -> "_Models":
        source, qdq = load(model), load(quantized)
        built, grids = from_qdq(read_model(qdq))
        grids.arch = soc.arch
        recipe = next((entry.value for entry in qdq.metadata_props if entry.key == RECIPE), "accurate")
        return cls(source, read_model(source), built, grids, recipe)


def advise(
    graph: Mapping[str, Any], reference: Reference, options: Mapping[str, Any], soc: Soc, progress: Progress
) -> Iterator[str]:
    """`graph` is the entry of accuracy.json that failed, and `options` are the verify stage's."""
    layers: Sequence[Layer] = graph["layers"]
    if not layers or reference.quantized is None:
        yield "htpforge chose no encodings for this model, so it has no change to simulate."
        yield "Check that the samples are prepared as in training. In fp16, values past 65504 overflow."
        return
    measured = min(output["sqnr_db"] for output in graph["outputs"])
    is_unexplained = layers[-1]["cumulative_db"] > measured + _SIMULATION_GAP_DB
    models = None if "placement" in graph else _Models.of(reference.model, reference.quantized, soc)
    least = _least_simulated_db(models, reference) if is_unexplained and models else -np.inf
    if least > measured + _SIMULATION_GAP_DB:
        yield (
            f"Simulated, the quantized model has at least {least:.1f} dB on every held-out sample. So the "
            "binary computes something else, and more samples would not help."
        )
        yield (
            "Either HTP's compiler got some ops wrong at these shapes, or the model amplifies HTP's own "
            "rounding, as in a division by a small sum. Try another batch size, `precision: fp16`, or "
            "`backend: ort` on htp_compile, and please report the model."
        )
        return
    ranked = sorted(layers, key=lambda layer: min(layer["weights_db"], layer["activations_db"]))
    yield "The layers that add the most error, simulated on calibration samples:"
    for layer in ranked[:_SHOWN_LAYERS]:
        cause = _cause(layer)
        yield f"  {layer['node']} ({layer['op_type']}): {layer[f'{cause}_db']:.1f} dB from its {cause}"
    if models is None:
        yield (
            "On calibrate, widen those in `overrides`. "
            "No change is simulated for a model with nodes on the CPU."
        )
        return
    yield from _simulated_changes(graph, ranked, models, reference, options, soc, progress)
    if is_unexplained:
        yield "The calibration samples do much better than the held-out ones, so they may lack variety."


def _least_simulated_db(models: _Models, reference: Reference) -> float:
    """Of any output on any held-out sample. It only finds the cause, and tunes nothing."""
    exact, rough = CpuSession(models.net), CpuSession(simulated(models.built, models.grids))
    pairs = (
        pair
        for feed in read_samples(reference.samples).holdout
        for pair in zip(exact(feed).values(), rough(feed).values(), strict=True)
    )
    return min((decibels(energy(a), energy(a.astype(float) - b)) for a, b in pairs), default=-np.inf)


def _cause(layer: Layer) -> str:
    return "weights" if layer["weights_db"] < layer["activations_db"] else "activations"


def _simulated_changes(
    graph: Mapping[str, Any],
    ranked: Sequence[Layer],
    models: _Models,
    reference: Reference,
    options: Mapping[str, Any],
    soc: Soc,
    progress: Progress,
) -> Iterator[str]:
    net, built, grids, recipe = models.net, models.built, models.grids, models.recipe
    everything = read_samples(reference.samples)
    samples = everything.calibration.spread(SIMULATED_SAMPLES)
    evaluation = reference.evaluation(options, models.source, everything, "calibration")
    parts = find_parts(net, samples)
    if huge := [x for x in built.activations if x in grids.tensors and grids.tensors[x].step > _HUGE_STEP]:
        yield (
            f"The range of {some(huge)} leaves no step for ordinary values. If that is an attention mask, "
            "allow `binary_masks` on simplify, or export the model with a mask of about -50."
        )
    in_use = _scheme_of(net, built, grids, soc)
    now, helpful, tried = _simulate(net, built, grids, samples, parts, evaluation), [], []
    calibrators: dict[str, Calibrator] = {}
    for change, scheme, its_recipe in _changes(net, in_use, recipe, ranked):
        with contextlib.suppress(UserError), contextlib.redirect_stdout(io.StringIO()):
            if its_recipe not in calibrators:
                calibrators[its_recipe] = Calibrator(net, scheme, samples, its_recipe, progress)
            made = calibrators[its_recipe].quantize(scheme)
            then = _simulate(net, made.net, made.grids, samples, parts, evaluation)
            tried.append(change.partition(": {")[0])
            if then.sqnr_db >= now.sqnr_db + LEAST_GAIN_DB and (then.drop < now.drop or then.drop <= 0):
                helpful.append((change, then))

    def words(figures: _Figures) -> str:
        drop = f", {graph['task']['gated']} worse by {figures.drop:.4f}" if evaluation else ""
        return f"{figures.sqnr_db:.1f} dB{drop}"

    count = f"{len(samples)} calibration sample{'s' * (len(samples) > 1)}"
    start = f"Simulated on {count}, this build gives {words(now)}."
    if not helpful:
        yield f"{start} No change to calibrate helped{f' ({len(tried)} were tried)' * bool(tried)}."
        return
    yield f"{start} On calibrate, each of these helps:"
    yield from (f"  {change}  # {words(then)}" for change, then in helpful)


def _scheme_of(net: StaticModel, built: StaticModel, grids: Grids, soc: Soc) -> Scheme:
    """The precision that each layer has in the quantized model."""
    layers, per_channel, weighted = {}, False, []
    for node in (node for node in built.nodes if built.is_activation(node.outputs[0])):
        result = grids.tensors.get(node.outputs[0])
        weights = grids.tensors.get(node.input(1)) if ops.has_weights(built, node) else None
        layers[node.name] = Precision(max(weights.bits if weights else 8, 8), result.bits) if result else FP16
        weighted += [layers[node.name]] if weights else []
        per_channel |= bool(weights and weights.axis is not None)
    [(usual, _)] = Counter(weighted or layers.values()).most_common(1)
    odd = {n.name: layers[n.name] for n in net.nodes if layers.get(n.name, usual) != usual}
    return Scheme(usual, per_channel or not weighted, odd, soc=soc)


def _changes(
    net: StaticModel, in_use: Scheme, recipe: str, ranked: Sequence[Layer]
) -> Iterator[tuple[str, Scheme, str]]:
    """As the user would write it, with its scheme and recipe. The cheapest on the chip come first."""
    if recipe != "accurate":
        yield "recipe: accurate", in_use, "accurate"
    if not in_use.per_channel:
        yield "weight_scheme: per_channel", replace(in_use, per_channel=True), recipe
    nodes, overrides = {node.name: node for node in net.nodes}, {}
    for layer in ranked[:_WIDENED_LAYERS]:
        has = in_use.of(nodes[layer["node"]])
        if _cause(layer) == "weights" and has.weights == 8 and in_use.soc.wide_weights:
            overrides[layer["node"]] = {"precision": "w16a16"}
        elif _cause(layer) == "activations" and has.activations == 8:
            overrides[layer["tensor"]] = {"precision": "w8a16"}
    if overrides:
        entries = (
            f"{json.dumps(name)}: {{precision: {each['precision']}}}" for name, each in overrides.items()
        )
        yield f"overrides: {{{', '.join(entries)}}}", with_overrides(net, in_use, overrides), recipe
    wider = PRECISIONS["w8a16" if in_use.default.activations == 8 else "w16a16"]
    if wider != in_use.default and (wider.weights == 8 or in_use.soc.wide_weights):
        kept = {name: each for name, each in in_use.layers.items() if each == FP16 or each > wider}
        yield f"precision: {_NAMES[wider]}", replace(in_use, default=wider, layers=kept), recipe


def _simulate(
    net: StaticModel,
    built: StaticModel,
    grids: Grids,
    samples: Split,
    parts: Parts,
    evaluation: Evaluation | None,
) -> _Figures:
    exact, rough = CpuSession(net), CpuSession(simulated(built, grids))
    energies, cases = [], []
    for index, feed in enumerate(samples):
        expected, actual = exact(feed), dict(zip(net.outputs, rough(feed).values(), strict=True))
        pairs = [
            pair
            for name in expected
            for pair in zip(
                *(pieces(parts, name, x[name].astype(float)) for x in (expected, actual)), strict=True
            )
        ]
        energies.append([[energy(a) for a, _ in pairs], [energy(a - b) for a, b in pairs]])
        cases += evaluation.cases(index, samples.sources[index], feed, expected, actual) if evaluation else []
    drop = evaluation.drop(cases) if evaluation and cases else 0
    return _Figures(decibels(1, typical_share(np.array(energies))), drop)
