"""The manifest's entries in a few words, for the report, `check` and `diff`."""

from collections.abc import Mapping
from typing import Any

from htpforge.language.wording import perplexity
from htpforge.qnn.latency import basis

Entry = Mapping[str, Any]


def size(count: int) -> str:
    if count < 1000:
        return f"{count} bytes"
    return f"{count / 1e6:.2f} MB" if count >= 10**6 else f"{count / 1e3:.1f} kB"


def memory(binary: Entry) -> str:
    return size(round(binary["memory_mb"] * 1e6))


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def title(manifest: Entry) -> str:
    return " ".join(filter(None, (manifest["name"], manifest["version"])))


def label(binary: Entry) -> str:
    return f"{binary['stage']}/{binary['variant']}".rstrip("/")


def shape(port: Entry) -> str:
    return "x".join(map(str, port["shape"])) or "scalar"


def tensor(port: Entry) -> str:
    layout = "" if port["layout"] in (None, "source") else f" {port['layout']}"
    return f"{port['dtype']} {shape(port)}{layout}"


def encoding(port: Entry) -> str:
    found = port["encoding"]
    return f"scale {found['scale']:.9g}, offset {found['offset']}" if found else "none"


def lowest_sqnr(graph: Entry) -> float | None:
    return min(
        (each["sqnr_db"] for each in graph["accuracy"]["outputs"] if not each["discrete"]), default=None
    )


def lowest_agreement(graph: Entry) -> float | None:
    found = (each["top1_agreement"] for each in graph["accuracy"]["outputs"])
    return min((agreement for agreement in found if agreement is not None), default=None)


def task_figure(graph: Entry) -> str:
    """The gated metric of its task, or ""."""
    if "language" in graph["accuracy"]:
        return perplexity(graph["accuracy"]["language"])
    if not (task := graph["accuracy"].get("task")):
        return ""
    metric = task["metrics"][task["gated"]]
    return f"{task['gated']} {metric['binary']:.4g} (float {metric['float']:.4g})"


def speed(model: Entry) -> str:
    """Of one of the manifest's `language_models`."""
    if not (found := model["speed"]):
        return "no profile stage estimated its speed"
    rates = (
        f"{found['tokens_per_second']:.0f} tokens a second, "
        f"and {found['prompt_tokens_per_second']:.0f} of a prompt"
    )
    return f"about {rates} ({basis(found)})"


def accuracy(graph: Entry) -> str:
    if "language" in graph["accuracy"]:
        return task_figure(graph)
    sqnr, agreement, samples = lowest_sqnr(graph), lowest_agreement(graph), graph["accuracy"]["samples"]
    figures = list(filter(None, [task_figure(graph)]))
    figures += [] if sqnr is None else [f"{sqnr:.1f} dB"]
    figures += [] if agreement is None else [f"top-1 {agreement:.1%}"]
    kind = "RANDOM sample" if samples["random"] else "sample"
    return f"{', '.join(figures)} on {counted(samples['used'], kind)}"
