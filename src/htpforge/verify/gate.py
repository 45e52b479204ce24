"""Whether a graph's figures pass, and if not, where the error arises and what to try."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from htpforge.errors import UserError

DISCRETE_AGREEMENT = 0.9
"""What integer and boolean outputs must reach unless the user says otherwise: SQNR means nothing for them."""

_SHOWN_LAYERS = 5
_SIMULATION_GAP_DB = 10


@dataclass(frozen=True)
class Thresholds:
    min_sqnr_db: float = 20
    min_top1_agreement: float | None = None
    min_metric: float | None = None
    min_part_sqnr_db: float = 20


@dataclass(frozen=True)
class InUse:
    """How the graph was quantized, so that no advice names what is done already."""

    activations: Mapping[str, int] = field(default_factory=dict)  # bits of its result, by layer
    weights: Mapping[str, int] = field(default_factory=dict)  # bits, by layer
    recipe: str = ""


def enforce(graph: Mapping[str, Any], limits: Thresholds, in_use: Callable[[], InUse] = InUse) -> None:
    """Raise unless this entry of accuracy.json meets the thresholds."""
    if shortfalls := list(_shortfalls(graph, limits)):
        count = graph["samples"]["used"]
        kind = "random" if graph["samples"]["random"] else "held-out"
        head = f"graph {graph['name']} is not accurate enough, over {count} {kind} samples on the emulator."
        raise UserError("\n  ".join([head, *shortfalls]), "\n".join(_advice(graph, in_use())))


def _shortfalls(graph: Mapping[str, Any], limits: Thresholds) -> Iterator[str]:
    for output in graph["outputs"]:
        name, agreement, worst = output["name"], output["top1_agreement"], output["worst_sample"]
        if not output["discrete"] and output["sqnr_db"] < limits.min_sqnr_db:
            yield (
                f"{name}: SQNR is {output['sqnr_db']:.2f} dB, below min_sqnr_db: {limits.min_sqnr_db:g}. "
                f"The worst sample is {worst['source']}, at {worst['sqnr_db']:.1f} dB."
            )
        for part in output.get("parts", ()):
            if part["sqnr_db"] < limits.min_part_sqnr_db:
                option = (
                    "min_sqnr_db" if limits.min_part_sqnr_db == limits.min_sqnr_db else "min_part_sqnr_db"
                )
                yield (
                    f"{name}, {part['name']}: SQNR is {part['sqnr_db']:.2f} dB, below {option}: "
                    f"{limits.min_part_sqnr_db:g}. The output's channels differ in scale, and share one "
                    "encoding; as separate `outputs` of the simplify stage, each part has its own."
                )
        needed = limits.min_top1_agreement
        if needed is None and output["discrete"]:
            needed = DISCRETE_AGREEMENT
        if needed is not None and agreement is not None and agreement < needed:
            yield f"{name}: top-1 agreement is {agreement:.4g}, below min_top1_agreement: {needed:g}."
    if limits.min_top1_agreement and all(output["top1_agreement"] is None for output in graph["outputs"]):
        yield "min_top1_agreement is set, but no output has classes to choose from. Use a `metric` instead."
    metric = graph["metric"]
    if metric and limits.min_metric is not None and metric["value"] < limits.min_metric:
        yield f"{metric['name']} is {metric['value']:.4g}, below min_metric: {limits.min_metric:g}."


def _advice(graph: Mapping[str, Any], in_use: InUse) -> Iterator[str]:
    layers: Sequence[Mapping[str, Any]] = graph["layers"]
    if not layers:
        yield "Check that the samples are prepared as in training."
        if not in_use.activations:
            yield "In fp16, values past 65504 overflow."
        yield "Or calibrate the float model with `precision: auto`."
        return
    ranked = sorted(layers, key=lambda layer: min(layer["weights_db"], layer["activations_db"]))
    yield "The layers that add the most error, simulated on calibration samples:"
    for layer in ranked[:_SHOWN_LAYERS]:
        part = "weights" if layer["weights_db"] < layer["activations_db"] else "activations"
        yield f"  {layer['node']} ({layer['op_type']}): {layer[f'{part}_db']:.1f} dB from its {part}"
    first = ranked[0]
    choices = ["`recipe: accurate`"] * (in_use.recipe != "accurate")
    if first["weights_db"] < first["activations_db"] and in_use.weights.get(first["node"], 8) < 16:
        name, precision = first["node"], "w16a16"
        choices += ["`precision: auto` with `max_weight_bits: 16`"] * (16 not in in_use.weights.values())
    elif in_use.activations.get(first["node"], 8) < 16:
        name, precision = first["tensor"], "w8a16"
        choices.append("`precision: w8a16`")
    else:
        name, precision = first["node"], "fp16"
    others = f"try {', '.join(choices)}, or " if choices else ""
    yield f"On calibrate, {others}widen single layers:"
    yield f"  overrides: {{{json.dumps(name)}: {{precision: {precision}}}}}"
    if layers[-1]["cumulative_db"] > min(o["sqnr_db"] for o in graph["outputs"]) + _SIMULATION_GAP_DB:
        yield "The calibration samples do much better than the held-out ones: add more varied samples."
