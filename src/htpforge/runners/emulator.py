"""Run a context binary on x86, with the HTP emulator that is part of libQnnHtp.so."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from htpforge.errors import UserError
from htpforge.model.arrays import Feed
from htpforge.parallel import in_order
from htpforge.qnn.compile.compiler import COMPILE_SECONDS, compile_in
from htpforge.qnn.compile.context import (
    UNSHARED,
    Info,
    attach_sources,
    describe_binary,
    find_graph,
    sources_of,
)
from htpforge.qnn.graph import Graph
from htpforge.qnn.sdk import library
from htpforge.qnn.sdk.process import LibraryError, Worker
from htpforge.qnn.socs import Target
from htpforge.runners.base import Arrays, decode, encode

_MOST_WORKERS = 8  # Each holds its own copy of the binary.


class Emulator:
    """The Runner for this machine: one process for each core, started when needed. `info` is context.json.

    It cannot load shared weights, so for such a binary it runs the unshared twin that lies beside it.
    """

    name = "emulator"

    def __init__(self, binary: Path | bytes, info: Info, *, sdk: str | Path | None = None) -> None:
        self._data = loadable(binary, info)
        self._label = "The binary" if isinstance(binary, bytes) else str(binary)
        self._info, self._sdk = info, sdk
        self._workers: list[Worker] = []
        self._idle = [self._start()]

    def run(self, graph: str, feeds: Iterable[Arrays]) -> Iterator[Feed]:
        entry = find_graph(self._info, graph)

        def run_one(feed: Arrays) -> Feed:
            try:
                worker = self._idle.pop()
            except IndexError:
                worker = self._start()
            try:
                return _run(worker, entry, feed)
            finally:
                self._idle.append(worker)

        return in_order(run_one, feeds, min(len(os.sched_getaffinity(0)), _MOST_WORKERS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.close()

    def _start(self) -> Worker:
        self._workers.append(worker := Worker(self._sdk, compiles=False))
        try:
            if not _interface(self._info) <= _interface(_load(worker, self._data, self._label)):
                raise UserError(f"{self._label} does not match its context.json.", "Rebuild both with doit.")
        except BaseException:
            worker.close()
            raise
        return worker


def emulate(
    graph: Graph, feeds: Iterable[Arrays], *, soc: str = "SM8650", limit: float = COMPILE_SECONDS
) -> list[Feed]:
    """Compile a graph and run it on each feed, in one process. Each of those steps has `limit` seconds."""
    with Worker() as worker:
        binary = compile_in(worker, [graph], Target.of(soc), limit)
        entry = _load(worker, binary, f"Graph {graph.name!r}")["graphs"][0]
        attach_sources(entry, sources_of(graph))
        return [_run(worker, entry, feed, limit) for feed in feeds]


def _interface(info: Info) -> set[tuple[object, ...]]:
    ports = ((graph, port) for graph in info["graphs"] for port in [*graph["inputs"], *graph["outputs"]])
    return {(graph["name"], port["name"], port["dtype"], *port["shape"]) for graph, port in ports}


def loadable(binary: Path | bytes, info: Info) -> bytes:
    """The binary, or its twin if it has one."""
    data = binary if isinstance(binary, bytes) else Path(binary).read_bytes()
    has_twin = info.get("unshared_sha256") and not isinstance(binary, bytes)
    return (_twin(Path(binary), data, info) if has_twin else None) or data  # type: ignore[arg-type]


def _twin(binary: Path, data: bytes, info: Info) -> bytes | None:
    twin = binary.with_name(UNSHARED)
    if not twin.is_file() or hashlib.sha256(data).hexdigest() != info["sha256"]:
        return None
    unshared = twin.read_bytes()
    return unshared if hashlib.sha256(unshared).hexdigest() == info["unshared_sha256"] else None


def _load(worker: Worker, binary: bytes, label: str) -> Info:
    info = describe_binary(worker, binary, label)
    built, here = info["qnn_version"], worker.release()
    if library.numbers(built)[:2] > library.numbers(here)[:2]:
        raise UserError(
            f"{label} was compiled by QNN {built}, and loads only on a runtime at least as new; this one is "
            f"{here}.",
            library.how_to_get(built),
        )
    if info["shared_weights_bytes"]:  # Some releases refuse it, and others crash.
        raise UserError(
            f"{label} shares weights between its graphs, which only a device can load.",
            f"Run it where htp_compile left it, beside {UNSHARED}; or build it without share_weights.",
        )
    try:
        worker.call("load", binary)
    except LibraryError as error:
        raise UserError(
            f"{label} does not load on the emulator of QNN {here}: {error.reasons}", library.how_to_get(built)
        ) from None
    return info


def _run(worker: Worker, graph: Info, feed: Arrays, limit: float | None = None) -> Feed:
    inputs = {port["name"]: encode(port, feed) for port in graph["inputs"]}
    outputs = worker.call("execute", graph["name"], inputs, limit=limit)
    return {port["source"]["name"]: decode(port, outputs[port["name"]]) for port in graph["outputs"]}
