"""The compiler's own estimate of a graph's latency. It repeats exactly, and nothing runs for it."""

import csv
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from htpforge.errors import UserError
from htpforge.qnn.compile.compiler import COMPILE_SECONDS, fitted, out_of_time, plain_graph, plain_target
from htpforge.qnn.compile.ort_backend import compile_with_ort
from htpforge.qnn.graph import Graph
from htpforge.qnn.sdk import library
from htpforge.qnn.sdk.process import LibraryError, Worker
from htpforge.qnn.socs import Target


class Estimate(NamedTuple):
    microseconds: int
    low: int
    high: int
    ddr_read_bytes: int
    ddr_write_bytes: int
    fill_bytes: int
    spill_bytes: int
    uncosted_ops: int


# For each of those, the type of its event in the compiler's profile, and that event's name.
_EVENTS = {
    2019: "Simulated (Accelerator exec time us)",
    2020: "Simulated (Accelerator exec time us (lower estimate))",
    2021: "Simulated (Accelerator exec time us (upper estimate))",
    2011: "Input Fill",
    2016: "Output Spill",
    2012: "Intermediate Fill",
    2013: "Intermediate Spill",
    2017: "Missing Ops (Number of Ops with no Costs associated)",
}
_CYCLES = {
    2006: "Simulated (Accelerator exec cycles)",
    2007: "Simulated (Accelerator exec cycles (lower estimate))",
    2008: "Simulated (Accelerator exec cycles (upper estimate))",
}
_MEGAHERTZ = {68: 1287, 73: 1498, 81: 1710}  # Older releases give cycles only. 2.51 divides them by these.


def estimate(
    graph: Graph | Path, target: Target, sdk: str | Path | None = None, limit: float = COMPILE_SECONDS
) -> Estimate:
    """For the target, or else its stand-in. A path is that of a QDQ model, which ONNX Runtime lowers."""
    target = target.estimated_as
    found = (
        _of_model(graph, target, sdk, limit)
        if isinstance(graph, Path)
        else _of_graph(graph, target, sdk, limit)
    )
    cycles = {time: found[event] for time, event in zip(_EVENTS, _CYCLES, strict=False) if event in found}
    found = {time: round(count / _MEGAHERTZ[target.soc.arch]) for time, count in cycles.items()} | dict(found)
    if not found.keys() >= _EVENTS.keys():
        raise UserError(
            f"These QNN libraries give no estimate for {target.soc.name}.",
            "Upgrade onnxruntime-qnn, or `sdk`.",
        )
    return Estimate(*(found[event] for event in _EVENTS))


def _of_graph(graph: Graph, target: Target, sdk: str | Path | None, limit: float) -> Mapping[int, int]:
    plain = plain_graph(fitted(graph, target.soc))
    try:
        with Worker(sdk) as worker:
            return worker.call("estimate", plain, plain_target(target), limit=limit)
    except TimeoutError:
        raise out_of_time(target, limit) from None
    except LibraryError as error:
        raise UserError(
            f"Graph {graph.name!r} does not compile for {target.soc.name} with {target.vtcm_mb} MB of VTCM, "
            f"so it has no estimate: {error.reasons}",
            "Build it without `tune` and the profile stage.",
        ) from None


def _of_model(model: Path, target: Target, sdk: str | Path | None, limit: float) -> Mapping[int, int]:
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "profile.csv")
        compile_with_ort(model, library.find_libraries(sdk), target, limit, table)
        rows = csv.DictReader(table.read_text(encoding="utf-8").splitlines() if table.exists() else ())
        named = {row["Event Identifier"]: row["Time"] for row in rows}
    return {event: int(named[name]) for event, name in (_EVENTS | _CYCLES).items() if name in named}
