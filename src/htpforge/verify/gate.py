"""Whether a graph's figures pass, and if not, where the error arises and what to try."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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


def enforce(graph: Mapping[str, Any], limits: Thresholds) -> None:
    """Raise unless this entry of accuracy.json meets the thresholds."""
    if shortfalls := list(_shortfalls(graph, limits)):
        count = graph["samples"]["used"]
        kind = "random" if graph["samples"]["random"] else "held-out"
        head = f"graph {graph['name']} is not accurate enough, over {count} {kind} samples on the emulator."
        raise UserError("\n  ".join([head, *shortfalls]), "\n".join(_advice(graph)))


def _shortfalls(graph: Mapping[str, Any], limits: Thresholds) -> Iterator[str]:
    for output in graph["outputs"]:
        name, agreement, worst = output["name"], output["top1_agreement"], output["worst_sample"]
        if not output["discrete"] and output["sqnr_db"] < limits.min_sqnr_db:
            yield (
                f"{name}: SQNR is {output['sqnr_db']:.2f} dB, below min_sqnr_db: {limits.min_sqnr_db:g}. "
                f"The worst sample is {worst['source']}, at {worst['sqnr_db']:.1f} dB."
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


def _advice(graph: Mapping[str, Any]) -> Iterator[str]:
    layers: Sequence[Mapping[str, Any]] = graph["layers"]
    if not layers:
        yield "Check that the samples are prepared as in training. In fp16, values past 65504 overflow."
        yield "Or calibrate the float model with `precision: w8a16` or `precision: auto`."
        return
    ranked = sorted(layers, key=lambda layer: min(layer["weights_db"], layer["activations_db"]))
    yield "The layers that add the most error, simulated on calibration samples:"
    for layer in ranked[:_SHOWN_LAYERS]:
        part = "weights" if layer["weights_db"] < layer["activations_db"] else "activations"
        yield f"  {layer['node']} ({layer['op_type']}): {layer[f'{part}_db']:.1f} dB from its {part}"
    first = ranked[0]
    if first["weights_db"] < first["activations_db"]:
        name, precision, auto = first["node"], "w16a16", "`precision: auto` with `max_weight_bits: 16`"
    else:
        name, precision, auto = first["tensor"], "w8a16", "`precision: w8a16`"
    yield f"On calibrate, try `recipe: accurate`, {auto}, or widen single layers:"
    yield f"  overrides: {{{json.dumps(name)}: {{precision: {precision}}}}}"
    if layers[-1]["cumulative_db"] > min(o["sqnr_db"] for o in graph["outputs"]) + _SIMULATION_GAP_DB:
        yield "The calibration samples do much better than the held-out ones: add more varied samples."
