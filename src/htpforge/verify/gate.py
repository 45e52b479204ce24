"""Whether a graph's figures meet the thresholds."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from htpforge.evaluation.metric import drops
from htpforge.language.wording import perplexity

DISCRETE_AGREEMENT = 0.9
"""What integer and boolean outputs must reach without a task, unless the user says otherwise."""

FEWEST_SAMPLES = 30
"""With fewer, a bootstrap's interval is itself not to be trusted."""


@dataclass(frozen=True)
class Thresholds:
    min_sqnr_db: float | None = 20
    min_top1_agreement: float | None = None
    min_metric: float | None = None
    min_part_sqnr_db: float | None = 20
    max_drop: float | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Thresholds":
        given = {"min_part_sqnr_db": options.get("min_sqnr_db"), **options}
        return cls(*(given.get(each.name) for each in fields(cls)))

    def record(self) -> dict[str, Any]:
        return {
            name: value for name, value in asdict(self).items() if name != "max_drop" or value is not None
        }


def shortfalls(graph: Mapping[str, Any], limits: Thresholds) -> Iterator[str]:
    """How an entry of accuracy.json misses the thresholds."""
    task = graph.get("task")
    if "language" in graph:
        yield from _of_language(graph["language"], limits.max_drop)
    if task and limits.max_drop is not None:
        metric = task["metrics"][task["gated"]]
        if (drop := drops(metric)[0]) > limits.max_drop:
            changed = f" {task['changed']} of {task['samples']} answers changed." * bool(task["changed"])
            yield (
                f"{task['gated']} is {metric['binary']:.4g}, and the float model's {metric['float']:.4g}: "
                f"worse by {drop:.4g}, above max_drop: {limits.max_drop:g}.{changed}"
            )
    for output in graph["outputs"]:
        name, agreement, worst = output["name"], output["top1_agreement"], output["worst_sample"]
        if not output["discrete"] and _is_below(output["sqnr_db"], limits.min_sqnr_db):
            yield (
                f"{name}: SQNR is {output['sqnr_db']:.2f} dB, below min_sqnr_db: {limits.min_sqnr_db:g}. "
                f"The worst sample is {worst['source']}, at {worst['sqnr_db']:.1f} dB."
            )
        for part in output.get("parts", ()):
            if _is_below(part["sqnr_db"], limits.min_part_sqnr_db):
                option = (
                    "min_sqnr_db" if limits.min_part_sqnr_db == limits.min_sqnr_db else "min_part_sqnr_db"
                )
                yield (
                    f"{name}, {part['name']}: SQNR is {part['sqnr_db']:.2f} dB, below {option}: "
                    f"{limits.min_part_sqnr_db:g}. The output's channels differ in scale, and share one "
                    "encoding; as separate `outputs` of the simplify stage, each part has its own."
                )
        needed = limits.min_top1_agreement
        if needed is None and output["discrete"] and not task:
            needed = DISCRETE_AGREEMENT
        found, total = output.get("paired_rows", (0, 0))
        if total and _is_below(
            found / total, least := limits.min_top1_agreement or DISCRETE_AGREEMENT * (not task)
        ):
            yield (
                f"{name}: {found} of {total} rows are the float model's, below min_top1_agreement: {least:g}."
            )
        if agreement is not None and _is_below(agreement, needed):
            yield f"{name}: top-1 agreement is {agreement:.4g}, below min_top1_agreement: {needed:g}."
    if limits.min_top1_agreement and all(output["top1_agreement"] is None for output in graph["outputs"]):
        yield "min_top1_agreement is set, but no output has classes to choose from. Use a `metric` instead."
    metric = graph["metric"]
    if metric and _is_below(metric["value"], limits.min_metric):
        yield f"{metric['name']} is {metric['value']:.4g}, below min_metric: {limits.min_metric:g}."


def _of_language(language: Mapping[str, Any], max_drop: float | None) -> Iterator[str]:
    simulated, confirmed = language["simulated"], language["confirmed"]
    rise = simulated["perplexity"] / simulated["float_perplexity"] - 1
    if max_drop is not None and rise > max_drop:
        yield f"{perplexity(language)}: higher by {rise:.4g} of that, above max_drop: {max_drop:g}."
    expected = confirmed["simulated_kl_divergence"]
    # The last token or two say little, but a wrong cache costs them several nats.
    for key, most in (("kl_divergence", 2 * expected + 0.01), ("last_kl_divergence", 10 * expected + 0.5)):
        if confirmed[key] > most:
            yield (
                "the binaries do not confirm the simulation: their KL divergence from the float model is "
                f"{confirmed[key]:.3g}, and its own is {expected:.3g}."
            )


def _is_below(value: float, limit: float | None) -> bool:
    return limit is not None and value < limit


def doubt(task: Mapping[str, Any], max_drop: float) -> str:
    """Why other samples could well give the other verdict, or ""."""
    _, least, most = drops(task["metrics"][task["gated"]])
    is_open = least <= max_drop < most
    if not is_open and task["samples"] >= FEWEST_SAMPLES:
        return ""
    why = (
        f"the drop may be anything from {least:.2g} to {most:.2g}"
        if is_open
        else f"it takes {FEWEST_SAMPLES}"
    )
    return (
        f"{task['samples']} samples are too few to decide whether {task['gated']} is within max_drop: "
        f"{max_drop:g}; {why}. Hold out more."
    )
