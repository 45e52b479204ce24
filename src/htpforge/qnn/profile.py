"""profile.json: a binary's estimated latency and its memory, and whether they are within the limits."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from htpforge.errors import UserError
from htpforge.qnn.compile.context import Info
from htpforge.qnn.compile.estimate import Estimate
from htpforge.qnn.latency import in_words
from htpforge.qnn.sdk.process import Worker
from htpforge.qnn.socs import Soc, find_soc

FORMAT_VERSION = 1
LIMITS = "max_latency_ms", "max_memory_mb"
_MEMORY = {
    "constant_bytes": "weights",
    "shared_weights_bytes": "shared_weights",
    "op_bytes": "ops",
    "io_bytes": "inputs_and_outputs",
    "tensor_bytes": "tensors",
    "spill_fill_bytes": "spill",
}
Profile = dict[str, Any]


def latency_of(found: Estimate, soc: Soc) -> dict[str, Any]:
    def milliseconds(microseconds: int) -> float:
        return round(microseconds * (soc.time_ratio or 1) / 1000, 4)

    return {
        "latency_ms": milliseconds(found.microseconds),
        "latency_range_ms": [milliseconds(found.low), milliseconds(found.high)],
        "latency_kind": "estimate" if soc.estimates else "scaled_stand_in" if soc.time_ratio else "stand_in",
        "estimated_on": soc.estimated_on.name,
        "ratio": soc.time_ratio,
    }


def describe(binary: Path, info: Info, estimates: Sequence[Estimate], sdk: str | None) -> Profile:
    """`estimates` are in the order of the info's graphs."""
    with Worker(sdk) as worker:
        recorded = {
            graph["name"]: graph["memory"] for graph in worker.call("describe", binary.read_bytes())["graphs"]
        }
    if not all(recorded.values()):
        raise UserError(f"QNN {info['qnn_version']} records no memory in a binary.", "Use a newer release.")
    soc, graphs = find_soc(info["soc"]), list[Profile]()
    for graph, found in zip(info["graphs"], estimates, strict=True):
        memory = {name: recorded[graph["name"]][key] for key, name in _MEMORY.items()}
        graphs.append(
            {"name": graph["name"], "axes": graph["axes"], **latency_of(found, soc)}
            | {key: value for key, value in found._asdict().items() if key.endswith(("_bytes", "_ops"))}
            | {"traffic_kind": "estimate" if soc.estimates else "stand_in"}
            | {"memory_mb": _megabytes(sum(memory.values())), "memory_bytes": memory, "memory_kind": "binary"}
        )
    shared = [graph["memory_bytes"]["shared_weights"] for graph in graphs]
    total = sum(sum(graph["memory_bytes"].values()) for graph in graphs) - sum(shared) + max(shared)
    return {
        "version": FORMAT_VERSION,
        **{key: info[key] for key in ("soc", "qnn_version", "vtcm_mb", "optimization")},
        "context_sha256": info["sha256"],
        "memory_mb": _megabytes(total),
        "memory_kind": "binary",
        "graphs": graphs,
    }


def _by_model(graphs: Sequence[Profile]) -> Iterator[Profile]:
    """The regions of one model run one after the other."""
    for _, run in groupby(graphs, lambda graph: (graph["axes"], graph["name"].startswith("token_ar"))):
        own = list(run)
        total = round(sum(graph["latency_ms"] for graph in own), 4)
        yield own[0] | {"name": " + ".join(graph["name"] for graph in own), "latency_ms": total}


def _megabytes(count: int) -> float:
    return round(count / 1e6, 6)


def excesses(profile: Profile, limits: Mapping[str, Any], *, is_tuned: bool) -> Iterator[tuple[str, str]]:
    """Each limit that is passed, and what to try."""
    for graph in _by_model(profile["graphs"]):
        if graph["latency_ms"] > (limit := limits.get("max_latency_ms", graph["latency_ms"])):
            yield (
                f"graph {graph['name']} takes {in_words(graph)}, above max_latency_ms: {limit:g}.",
                "`htpforge profile` shows where the time goes."
                + " Try `tune: true` on the htp_compile stage." * (not is_tuned),
            )
    if profile["memory_mb"] > (limit := limits.get("max_memory_mb", profile["memory_mb"])):
        sums = {name: sum(g["memory_bytes"][name] for g in profile["graphs"]) for name in _MEMORY.values()}
        most = max(sums, key=sums.__getitem__)
        yield (
            f"the binary needs {profile['memory_mb']:.4g} MB on {profile['soc']}, "
            f"above max_memory_mb: {limit:g}.",
            f"The largest share is for {most.replace('_', ' ')}. Use smaller shapes or a smaller model.",
        )
