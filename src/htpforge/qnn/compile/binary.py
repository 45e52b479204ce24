"""Build a context binary together with its context.json, from either backend."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from htpforge.api import Artifact, OptionError, Options
from htpforge.qnn.compile.compiler import compile_in
from htpforge.qnn.compile.context import Info, attach_sources, confirm_target, describe_binary, sources_of
from htpforge.qnn.compile.ort_backend import compile_with_ort
from htpforge.qnn.compile.target import check_release, weights_beside
from htpforge.qnn.formats.files import read_graph
from htpforge.qnn.formats.weights import identifiers
from htpforge.qnn.graph import Graph, Source
from htpforge.qnn.sdk.process import Worker
from htpforge.qnn.socs import Target


def build_binary(
    artifacts: Sequence[Artifact], options: Options, *, share_weights: bool
) -> tuple[bytes, Info]:
    """`artifacts` are QNN graphs, or QDQ models for `ort`. The info's graphs are in their order."""
    share_weights = share_weights and len(artifacts) > 1
    target = Target.of(options["soc"], options.get("vtcm_mb"), int(options["optimization"]), share_weights)
    suffixes = _suffixes(artifacts)
    sources: Mapping[str, Mapping[str, Source | None]]
    is_ort = options["backend"] == "ort"
    with Worker(options.get("sdk")) as worker, ThreadPoolExecutor(1) as aside:
        release = aside.submit(worker.release)  # The libraries load while the graphs are read.
        graphs = [] if is_ort else [_graph(*pair) for pair in zip(artifacts, suffixes, strict=True)]
        check_release(options, release.result())
        if is_ort:
            binary, name, ports = compile_with_ort(
                _only(artifacts), worker.folder, target, options["time_limit"]
            )
            sources = {name: ports}
        else:
            binary = compile_in(worker, graphs, target, options["time_limit"])
            sources = {graph.name: sources_of(graph) for graph in graphs}
        info = describe_binary(worker, binary, "What the compiler gave")
    confirm_target(info, target)
    entries = {entry["name"]: entry for entry in info["graphs"]}
    for name, artifact in zip(sources, artifacts, strict=True):
        attach_sources(entries[name], sources[name])
        entries[name]["axes"] = dict(artifact.axes)
    return binary, {**info, "backend": options["backend"], "graphs": [entries[name] for name in sources]}


def _only(models: Sequence[Artifact]) -> Path:
    if len(models) > 1:
        raise OptionError(
            "backend",
            f"backend: ort compiles one graph into a binary, but this task gathers {len(models)}.",
            "Drop `gather` to get a binary for each, or use backend: native.",
        )
    return models[0].path


def _graph(artifact: Artifact, suffix: str) -> Graph:
    net = artifact.files.get("net", artifact.path)
    graph = read_graph(net, artifact.files.get("weights") or weights_beside(net))
    return replace(graph, name=graph.name + suffix)


def _suffixes(artifacts: Sequence[Artifact]) -> list[str]:
    """What tells gathered graphs apart: `_320` for the variant 320."""
    names = identifiers(f"_{artifact.variant}" for artifact in artifacts if artifact.variant)
    return [names.get(f"_{artifact.variant}", "") for artifact in artifacts]
