"""Compile QNN graphs into an HTP context binary, with Qualcomm's own library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from htpforge.errors import UserError
from htpforge.qnn.checks import check_fits, check_graph, describe_node
from htpforge.qnn.graph import Graph, Scalar, Tensor
from htpforge.qnn.process import LibraryError, Worker
from htpforge.qnn.socs import Soc, Target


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


def compile_in(worker: Worker, graphs: Sequence[Graph], target: Target) -> bytes:
    """The same in a worker that has compiled nothing yet, for callers that go on to use it."""
    names = [graph.name for graph in graphs]
    if not names or len(set(names)) < len(names):
        raise UserError(f"A binary needs one or more graphs with different names, not {names}.")
    for graph in graphs:
        check_graph(graph)
        check_fits(graph, target.soc)
    settings = target.soc.id, target.vtcm_mb, target.optimization, target.share_weights
    try:
        return worker.call("compile", [_plain_graph(graph) for graph in graphs], *settings)
    except LibraryError as error:
        raise _explained(error, graphs, target.soc, worker.release()) from None


def _explained(error: LibraryError, graphs: Sequence[Graph], soc: Soc, release: str) -> UserError:
    graph = next((graph for graph in graphs if graph.name == error.subject.get("graph")), None)
    if graph is None:
        return UserError(
            f"QNN {release} cannot compile for {soc.name}: {error.reasons}",
            "A chip needs libraries that are newer than it is: upgrade onnxruntime-qnn, or `sdk`.",
        )
    node = next((node for node in graph.nodes if node.name == error.subject.get("node")), None)
    if node is None:  # A failure in finalize names its node only in the log.
        named = [
            n
            for n in graph.nodes
            if any(f"{a}{n.name}{b}" in error.reasons for a, b in ('""', "''", "  ", " \n"))
        ]
        node = max(named, key=lambda n: len(n.name), default=None)
    if node is None:
        return UserError(
            f"HTP cannot prepare graph {graph.name!r} for {soc.name}: {error.reasons}",
            "Try another precision or smaller shapes; `outputs` can cut the model to find the op at fault.",
        )

    def types(names: list[str]) -> str:
        tensors = [graph.tensors[name] for name in names]
        return ", ".join(f"{tensor.dtype.name.lower()}{list(tensor.shape)}" for tensor in tensors)

    return UserError(
        f"HTP refuses {describe_node(node)} for {soc.name}, with inputs {types(node.inputs)} and outputs "
        f"{types(node.outputs)}: {error.reasons}",
        "Try another precision for that node, cut the model before it with `outputs`, or use backend: ort.",
    )


def _plain_graph(graph: Graph) -> dict[str, Any]:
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
    """Built-in types only: the worker has no numpy."""
    if isinstance(value, Scalar):
        return {"dtype": int(value.dtype), "data": np.array(value.value, value.dtype.numpy).tobytes()}
    encoding = value.encoding
    pairs = zip(encoding.scales, encoding.offsets, strict=True) if encoding else ()
    return {
        "name": value.name,
        "role": int(value.role),
        "dtype": int(value.dtype),
        "shape": [int(extent) for extent in value.shape],
        "encoding": [(float(scale), int(offset)) for scale, offset in pairs],
        "axis": None if encoding is None or encoding.axis is None else int(encoding.axis),
        "data": None if value.data is None else np.asarray(value.data, value.dtype.numpy).tobytes(),
    }
