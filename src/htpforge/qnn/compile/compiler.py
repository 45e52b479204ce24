"""Compile QNN graphs into an HTP context binary, with Qualcomm's own library."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import place_of
from htpforge.qnn.checks import check_fits, check_graph, describe_node
from htpforge.qnn.compile.isolate import find_culprit
from htpforge.qnn.compile.narrow import with_narrow_factors
from htpforge.qnn.graph import Graph, Scalar, Tensor
from htpforge.qnn.sdk.process import CRASH, LibraryError, Worker
from htpforge.qnn.socs import Soc, Target

COMPILE_SECONDS = 3600
"""The default of htp_compile's `time_limit`."""


def compile_graphs(
    graphs: Sequence[Graph],
    *,
    soc: str,
    vtcm_mb: int | None = None,
    optimization: int = 3,
    share_weights: bool = False,
    sdk: str | Path | None = None,
) -> bytes:
    """One binary with all the graphs. Each call uses a fresh process, as a second build in one differs."""
    with Worker(sdk) as worker:
        return compile_in(worker, graphs, Target.of(soc, vtcm_mb, optimization, share_weights))


def compile_in(
    worker: Worker,
    graphs: Sequence[Graph],
    target: Target,
    limit: float = COMPILE_SECONDS,
    wait: Callable[[], object] = lambda: None,
) -> bytes:
    """The same in a worker that has compiled nothing yet, for callers that go on to use it.

    `wait` returns when the worker has done what it was given before.
    """
    names = [graph.name for graph in graphs]
    if not names or len(set(names)) < len(names):
        raise UserError(f"A binary needs one or more graphs with different names, not {names}.")
    graphs = [fitted(graph, target.soc) for graph in graphs]
    plain = [plain_graph(graph) for graph in graphs]
    wait()
    try:
        return worker.call("compile", plain, plain_target(target), limit=limit)
    except TimeoutError:
        raise out_of_time(target, limit) from None
    except LibraryError as error:
        failed = next((graph for graph in graphs if graph.name == error.subject.get("graph")), None)
        if failed is None and error.function != CRASH:
            raise UserError(
                f"QNN {worker.release()} cannot compile for {target.soc.name}: {error.reasons}",
                "A chip needs libraries that are newer than it is: upgrade onnxruntime-qnn, or `sdk`.",
            ) from None
        if failed is None and len(graphs) > 1:
            raise
        raise _explained(error, failed or graphs[0], target, worker.folder, limit) from None


def fitted(graph: Graph, soc: Soc) -> Graph:
    """As the chip takes it, or else refused."""
    graph = graph if soc.wide_weights else with_narrow_factors(graph)
    check_graph(graph)
    check_fits(graph, soc)
    return graph


def out_of_time(target: Target, limit: float) -> UserError:
    lower = " or lower `optimization`" * (target.optimization > 1)
    return UserError(
        f"The compiler had not finished for {target.soc.name} after {limit:g} s, and was stopped.",
        f"Raise `time_limit`{lower} on the htp_compile stage, or use smaller shapes.",
    )


def plain_target(target: Target) -> dict[str, int]:
    chosen = {name: getattr(target, name) for name in ("vtcm_mb", "optimization", "share_weights")}
    return {"soc_id": target.soc.id, "threads": target.soc.hvx_threads, **chosen}


def _explained(error: LibraryError, graph: Graph, target: Target, libraries: Path, limit: float) -> UserError:
    failures = [error]  # The last one is that of the smallest part.

    def fails_alike(part: Graph) -> bool:
        try:
            with Worker(libraries) as worker:
                worker.call("compile", [plain_graph(part)], plain_target(target), limit=limit)
        except TimeoutError:
            return False
        except LibraryError as again:
            if again.function == error.function:
                failures.append(again)
                return True
        return False

    def types(names: list[str]) -> str:
        tensors = [graph.tensors[name] for name in names]
        return ", ".join(f"{tensor.dtype.name.lower()}{list(tensor.shape)}" for tensor in tensors)

    node = next((node for node in graph.nodes if node.name == error.subject.get("node")), None)
    if error.function in ("graphFinalize", CRASH):
        node = find_culprit(graph, fails_alike)
    what = f"graph {graph.name!r} for {target.soc.name}"
    fix = "Try another precision or optimization level."
    if node:
        what = f"{describe_node(node)} for {target.soc.name}, with inputs {types(node.inputs)} and outputs "
        what += types(node.outputs)
        fix = "Try another precision for that node in `overrides`, or cut the model there with `outputs`."
    reasons = failures[-1].reasons
    if "fit in TCM" in reasons:
        fix = f"It does not fit in {target.vtcm_mb} MB of VTCM. Use smaller shapes"
        fix += ", or w8a8" * any(tensor.dtype.bits == 16 for tensor in graph.tensors.values())
        fix += ", or a higher vtcm_mb" * (target.vtcm_mb < target.soc.vtcm_mb) + "."
    return UserError(f"HTP refuses {what}: {reasons}", fix)


def plain_graph(graph: Graph) -> dict[str, Any]:
    return {
        "name": graph.name,
        "inputs": [tensor.name for tensor in graph.inputs],
        "tensors": {name: _plain(tensor) for name, tensor in graph.tensors.items()},
        "nodes": [
            {
                "name": node.name,
                "type": node.type,
                "inputs": node.inputs,
                "outputs": node.outputs,
                "params": {name: _plain(value) for name, value in sorted(node.params.items())},
            }
            for node in graph.nodes
        ],
    }


def _plain(value: Tensor | Scalar) -> dict[str, Any]:
    """Built-in types only: the worker has no numpy. It maps for itself the weights that are in a file."""
    if isinstance(value, Scalar):
        return {"dtype": int(value.dtype), "data": np.array(value.value, value.dtype.numpy).tobytes()}
    own = value.encoding
    encoding = own and own.in_bytes
    pairs = np.empty(encoding.scale.size if encoding else 0, [("scale", "f4"), ("offset", "i4")])
    if encoding:
        pairs["scale"], pairs["offset"] = encoding.scale, -encoding.zero_point
    data = None if value.data is None else np.asarray(value.data, value.dtype.numpy)
    return {
        "name": value.name,
        "role": int(value.role),
        "dtype": int(value.dtype),
        "shape": [int(extent) for extent in value.shape],
        "encoding": pairs.tobytes(),
        "bits": own and own.bits,
        "block_steps": np.rint(own.block_steps).astype(np.uint8).tobytes()
        if own and own.block_size
        else None,
        "axis": None if encoding is None or encoding.axis is None else int(encoding.axis),
        "data": None if data is None else place_of(data) or data.tobytes(),
    }
