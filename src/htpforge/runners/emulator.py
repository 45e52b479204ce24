"""Run a context binary on x86, with the HTP emulator that is part of libQnnHtp.so."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from htpforge.errors import UserError
from htpforge.qnn.compile.compiler import compile_in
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

Arrays = Mapping[str, np.ndarray]


class Emulator:
    """A loaded binary, in a process of its own. `info` is its context.json.

    Arrays go in and come out with the float model's names, types and layouts. The emulator cannot load
    shared weights, so for such a binary it runs the unshared twin that htp_compile leaves beside it.
    """

    def __init__(self, binary: Path | bytes, info: Info, *, sdk: str | Path | None = None) -> None:
        data = binary if isinstance(binary, bytes) else Path(binary).read_bytes()
        if info.get("unshared_sha256") and not isinstance(binary, bytes):
            data = _twin(Path(binary), data, info) or data
        self.info = info
        self._worker = Worker(sdk)
        label = "The binary" if isinstance(binary, bytes) else str(binary)
        try:
            if not _interface(info) <= _interface(_load(self._worker, data, label)):
                raise UserError(f"{label} does not match its context.json.", "Rebuild both with doit.")
        except BaseException:
            self.close()
            raise

    def run(self, feed: Arrays, graph: str | None = None) -> dict[str, np.ndarray]:
        return _run(self._worker, find_graph(self.info, graph), feed)

    def close(self) -> None:
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def emulate(graph: Graph, feeds: Iterable[Arrays], *, soc: str = "SM8650") -> list[dict[str, np.ndarray]]:
    """Compile a graph and run it on each feed, in one process."""
    with Worker() as worker:
        binary = compile_in(worker, [graph], Target.of(soc))
        entry = _load(worker, binary, f"Graph {graph.name!r}")["graphs"][0]
        attach_sources(entry, sources_of(graph))
        return [_run(worker, entry, feed) for feed in feeds]


def _interface(info: Info) -> set[tuple[object, ...]]:
    ports = ((graph, port) for graph in info["graphs"] for port in [*graph["inputs"], *graph["outputs"]])
    return {(graph["name"], port["name"], port["dtype"], *port["shape"]) for graph, port in ports}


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


def _run(worker: Worker, graph: Info, feed: Arrays) -> dict[str, np.ndarray]:
    inputs = {port["name"]: _encode(port, feed) for port in graph["inputs"]}
    outputs = worker.call("execute", graph["name"], inputs)
    return {port["source"]["name"]: _decode(port, outputs[port["name"]]) for port in graph["outputs"]}


def _encode(port: Info, feed: Arrays) -> bytes:
    source, dtype = port["source"], np.dtype(port["dtype"])
    name = source["name"]
    if name not in feed:
        raise UserError(
            f"The binary needs input {name!r}, and was given {', '.join(map(repr, feed)) or 'none'}."
        )
    array = np.asarray(feed[name])
    if list(array.shape) != list(source["shape"]):
        raise UserError(f"Input {name!r} must have shape {list(source['shape'])}, not {list(array.shape)}.")
    permutation = source["permutation"] or range(len(port["shape"]))
    array = array.reshape([port["shape"][axis] for axis in permutation]).transpose(np.argsort(permutation))
    with np.errstate(over="ignore"):
        if dtype.kind in "iu":
            limits = np.iinfo(port["dtype"])
            if encoding := port["encoding"]:  # As ONNX's QuantizeLinear, so that the wrapper gives the same.
                steps = np.rint(np.nan_to_num(array.astype(np.float32)) / np.float32(encoding["scale"]))
                array = np.clip(steps.astype(np.float64) - encoding["offset"], limits.min, limits.max)
            elif not limits.min <= array.min() <= array.max() <= limits.max:
                raise UserError(
                    f"Input {name!r} has values from {array.min()} to {array.max()}, beyond {dtype}."
                )
        return array.astype(dtype).tobytes()


def _decode(port: Info, data: bytes) -> np.ndarray:
    source = port["source"]
    array = np.frombuffer(data, port["dtype"]).reshape(port["shape"])
    if encoding := port["encoding"]:
        array = (array.astype(np.int64) + encoding["offset"]).astype(np.float32) * np.float32(
            encoding["scale"]
        )
    array = array.transpose(source["permutation"] or None)
    return array.reshape(source["shape"]).astype(source["dtype"], order="C")
