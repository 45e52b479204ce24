"""Run a context binary on x86, with the HTP emulator that is part of libQnnHtp.so."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from htpforge.errors import UserError
from htpforge.qnn import library
from htpforge.qnn.compiler import compile_in
from htpforge.qnn.context import Info, attach_sources, describe_binary, find_graph, sources_of
from htpforge.qnn.graph import Graph
from htpforge.qnn.process import LibraryError, Worker
from htpforge.qnn.socs import find_soc

Arrays = Mapping[str, np.ndarray]


class Emulator:
    """A loaded binary, in a process of its own. `info` is its context.json.

    Arrays go in and come out with the float model's names, types and layouts.
    """

    def __init__(self, binary: Path | bytes, info: Info, *, sdk: str | Path | None = None) -> None:
        data = binary if isinstance(binary, bytes) else Path(binary).read_bytes()
        self.info = info
        self._worker = Worker(sdk)
        try:
            _load(self._worker, data, "The binary" if isinstance(binary, bytes) else str(binary))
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
        binary = compile_in(worker, [graph], find_soc(soc))
        entry = _load(worker, binary, f"Graph {graph.name!r}")["graphs"][0]
        attach_sources(entry, sources_of(graph))
        return [_run(worker, entry, feed) for feed in feeds]


def _load(worker: Worker, binary: bytes, label: str) -> Info:
    info = describe_binary(worker, binary, label)
    built, here = info["qnn_version"], worker.release()
    if library.numbers(built)[:2] > library.numbers(here)[:2]:
        raise UserError(
            f"{label} was compiled by QNN {built}, and loads only on a runtime at least as new; this one is "
            f"{here}.",
            library.how_to_get(built),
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
        if encoding := port["encoding"]:  # As ONNX's QuantizeLinear, so that the wrapper gives the same.
            steps = np.rint(np.nan_to_num(array.astype(np.float32)) / np.float32(encoding["scale"]))
            array = np.clip(
                steps.astype(np.float64) - encoding["offset"], np.iinfo(dtype).min, np.iinfo(dtype).max
            )
        elif (
            dtype.kind in "iu"
            and not np.iinfo(dtype).min <= array.min() <= array.max() <= np.iinfo(dtype).max
        ):
            raise UserError(
                f"Input {name!r} holds values from {array.min()} to {array.max()}, beyond {dtype}."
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
