"""accuracy.json in a few lines, for the log and the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from htpforge.language import wording

Entry = Mapping[str, Any]


def headline(accuracy: Entry) -> str:
    """The first graph's task and the lowest SQNR, and what they rest on."""
    graph = accuracy["graphs"][0]
    if "language" in graph:
        return wording.perplexity(graph["language"])
    figures = [] if accuracy["sqnr_db"] is None else [f"{accuracy['sqnr_db']:.1f} dB"]
    if task := graph["task"]:
        metric = task["metrics"][task["gated"]]
        figures.insert(0, f"{task['gated']} {metric['binary']:.4g} (float {metric['float']:.4g})")
    return f"{', '.join(figures) or 'passed'} on {_count(graph['samples'])}" + ", on the device" * (
        accuracy["ran_on"] == "device"
    )


def _count(samples: Entry) -> str:
    count = f"{samples['used']} of {samples['held_out']}" if samples["limited"] else samples["used"]
    return f"{count} {'RANDOM' if samples['random'] else 'held-out'} samples"


def lines(graph: Entry, ran_on: str) -> Iterator[str]:
    if "language" in graph:
        yield from wording.lines(graph["language"], ran_on)
        return
    yield f"{graph['name']}: {_count(graph['samples'])} on the {ran_on}"
    for output in graph["outputs"]:
        top1 = "" if output["top1_agreement"] is None else f", top-1 {output['top1_agreement']:.1%}"
        yield f"  {output['name']}: {output['sqnr_db']:.1f} dB, cosine {output['cosine']:.5f}{top1}"
        if "paired_rows" in output:
            yield "    over the {} of {} rows that both have".format(*output["paired_rows"])
        yield from (f"    {part['name']}: {part['sqnr_db']:.1f} dB" for part in output.get("parts", ()))
    if graph["metric"]:
        yield f"  {graph['metric']['name']}: {graph['metric']['value']:.4g}"
    if task := graph["task"]:
        against = "their labels" if task["labels"] == "given" else "the float model's answers"
        yield f"  {task['name']}, {task['samples']} samples against {against}:"
        for name, metric in task["metrics"].items():
            low, high = metric["interval"]
            yield (
                f"    {name}: {metric['binary']:.4g}, float {metric['float']:.4g}, "
                f"difference {low:+.4f} to {high:+.4f}"
            )
