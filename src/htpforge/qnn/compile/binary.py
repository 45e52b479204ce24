"""Build a context binary together with its context.json, from either backend."""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from htpforge.api import Artifact, OptionError, Options, Progress
from htpforge.errors import UserError
from htpforge.qnn.compile.compiler import compile_in, plain_target
from htpforge.qnn.compile.context import Info, attach_sources, confirm_target, describe_binary, sources_of
from htpforge.qnn.compile.ort_backend import compile_with_ort
from htpforge.qnn.compile.search import ranked
from htpforge.qnn.compile.target import check_release, targets_of, weights_beside
from htpforge.qnn.formats.files import read_further, read_graph
from htpforge.qnn.formats.net import graph_name_in
from htpforge.qnn.formats.weights import identifiers
from htpforge.qnn.graph import Graph, Source
from htpforge.qnn.sdk.process import Worker, fresh_worker
from htpforge.qnn.socs import Target


def build_fastest(artifacts: Sequence[Artifact], options: Options, progress: Progress) -> tuple[bytes, Info]:
    """Without shared weights. If a stand-in's choice fails on the chip itself, the next is taken."""
    targets = targets_of(options)
    if len(targets) > 1:
        try:
            choices = ranked(read_graphs(artifacts, options["backend"]), targets, options, progress)
        except UserError as error:
            build_binary(artifacts, options, targets[0])  # If this fails too, its error names the node.
            raise error from None
        for target in takewhile(targets[0].__ne__, choices):
            with contextlib.suppress(UserError):
                return build_binary(artifacts, options, target)
    return build_binary(artifacts, options, targets[0])


def read_graphs(artifacts: Sequence[Artifact], backend: str) -> Sequence[Graph | Path]:
    return [_only(artifacts)] if backend == "ort" else [graph for graph, _ in _graphs(artifacts)]


def build_binary(artifacts: Sequence[Artifact], options: Options, target: Target) -> tuple[bytes, Info]:
    """`artifacts` are QNN graphs, or QDQ models for `ort`. The info's graphs are in their order."""
    sources: Mapping[str, Mapping[str, Source | None]]
    is_ort = options["backend"] == "ort"
    with fresh_worker(options.get("sdk")) as worker, ThreadPoolExecutor(1) as aside:
        begun = aside.submit(_begin, worker, options, None if is_ort else _first_name(artifacts), target)
        owned = [] if is_ort else _graphs(artifacts)
        graphs, owners = [graph for graph, _ in owned], [owner for _, owner in owned] or artifacts
        if is_ort:
            begun.result()
            binary, name, ports = compile_with_ort(
                _only(artifacts), worker.folder, target, options["time_limit"]
            )
            sources = {name: ports}
        else:
            binary = compile_in(worker, graphs, target, options["time_limit"], begun.result)
            sources = {graph.name: sources_of(graph) for graph in graphs}
        info = describe_binary(worker, binary, "What the compiler gave")
    confirm_target(info, target)
    entries = {entry["name"]: entry for entry in info["graphs"]}
    for name, artifact in zip(sources, owners, strict=True):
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


def _begin(worker: Worker, options: Options, first_graph: str | None, target: Target) -> None:
    """What a worker can do while the graphs are read."""
    check_release(options, worker.release())
    if first_graph:
        worker.call("begin", first_graph, plain_target(target))


def _net(artifact: Artifact) -> Path:
    return artifact.files.get("net", artifact.path)


def _suffixes(artifacts: Sequence[Artifact]) -> list[str]:
    """They tell the graphs of gathered ones apart: `_320` for the variant 320."""
    found = identifiers(f"_{artifact.variant}" for artifact in artifacts if artifact.variant)
    return [found.get(f"_{artifact.variant}", "") for artifact in artifacts]


def _first_name(artifacts: Sequence[Artifact]) -> str | None:
    name = graph_name_in(_net(artifacts[0])) if artifacts else None
    return name and name + _suffixes(artifacts)[0]


def _graphs(artifacts: Sequence[Artifact]) -> list[tuple[Graph, Artifact]]:
    graphs = []
    for artifact, suffix in zip(artifacts, _suffixes(artifacts), strict=True):
        net = _net(artifact)
        found = [read_graph(net, artifact.files.get("weights") or weights_beside(net))]
        found += read_further(artifact.files["more"]) if "more" in artifact.files else []
        graphs += [(replace(graph, name=graph.name + suffix), artifact) for graph in found]
    return graphs
