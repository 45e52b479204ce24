"""context.json: what a binary says of itself, joined with what its inputs and outputs stand for."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from htpforge.errors import UserError
from htpforge.qnn.graph import DataType, Graph, Source
from htpforge.qnn.sdk.library import release_of
from htpforge.qnn.sdk.process import LibraryError, Worker
from htpforge.qnn.socs import Target, soc_with_id

VERSION = 1
UNSHARED = "context.unshared.bin"
Info = dict[str, Any]
_CHANNEL_LAST = {(0, 2, 1): "NFC", (0, 3, 1, 2): "NHWC", (0, 4, 1, 2, 3): "NDHWC"}

# The keys that readers rely on.
_PORT: Info = {
    **dict.fromkeys(["name", "dtype", "shape", "layout", "encoding"]),
    "source": dict.fromkeys(["name", "dtype", "shape", "permutation"]),
}
_SHAPE: Info = {
    **dict.fromkeys(["version", "sha256", "soc", "soc_id", "arch", "qnn_version", "qnn_build"]),
    **dict.fromkeys(["vtcm_mb", "optimization", "shared_weights_bytes"]),
    "graphs": [{"name": None, "axes": {}, "inputs": [_PORT], "outputs": [_PORT]}],
}


def describe_binary(worker: Worker, binary: bytes, label: str = "The file") -> Info:
    """From the binary alone. It records no layouts, so each tensor stands for itself, as float32."""
    try:
        found = worker.call("describe", binary)
    except LibraryError as error:
        raise UserError(
            f"{label} is not a whole QNN context binary, or needs a newer QNN than {worker.release()}: "
            f"{error.reasons}",
            "Give the .bin that htp_compile or qnn-context-binary-generator wrote; model.bin is weights.",
        ) from None
    soc = soc_with_id(found["soc_id"])
    first = found["graphs"][0] if found["graphs"] else {}
    vtcm = first.get("vtcm")
    return {
        "version": VERSION,
        "sha256": hashlib.sha256(binary).hexdigest(),
        "soc": soc.name if soc else None,
        "soc_id": found["soc_id"],
        "arch": f"v{found['arch']}" if found["arch"] else None,
        "qnn_version": release_of(found["build"]),
        "qnn_build": found["build"],
        "vtcm_mb": vtcm >> 20 if vtcm and vtcm >> 20 else vtcm,
        "optimization": first.get("optimization"),
        "hvx_threads": first.get("hvx_threads") or None,
        "shared_weights_bytes": max((graph["shared_weights_bytes"] for graph in found["graphs"]), default=0),
        "backend": None,
        "graphs": [
            {
                "name": graph["name"],
                "axes": {},
                "inputs": [_port(tensor) for tensor in graph["inputs"]],
                "outputs": [_port(tensor) for tensor in graph["outputs"]],
            }
            for graph in found["graphs"]
        ],
    }


def confirm_target(info: Info, target: Target) -> None:
    """The library falls back to defaults in silence, so the binary itself must say what was asked for."""
    soc, vtcm_mb, optimization = target.soc, target.vtcm_mb, target.optimization
    asked = {"soc_id": soc.id, "arch": f"v{soc.arch}", "vtcm_mb": vtcm_mb, "optimization": optimization}
    for key, value in asked.items():
        if info[key] != value:
            raise UserError(
                f"QNN {info['qnn_version']} was asked for {soc.name} with {key} {value}, but its binary "
                f"says {info[key]}.",
                "These libraries may be older than the chip: upgrade onnxruntime-qnn, or `sdk`.",
            )
    info["soc"] = soc.name  # Two chips may share an id.


def sources_of(graph: Graph) -> dict[str, Source | None]:
    return {tensor.name: tensor.source for tensor in [*graph.inputs, *graph.outputs]}


def attach_sources(entry: Info, sources: Mapping[str, Source | None]) -> None:
    """Tell one of the info's graphs what its tensors stand for, and put them in that order."""
    order = list(sources)
    for side in ("inputs", "outputs"):
        for port in entry[side]:
            if source := sources.get(port["name"]):
                permutation = tuple(int(axis) for axis in source.permutation)
                unmoved = permutation == tuple(range(len(permutation)))
                port["layout"] = "source" if unmoved else _CHANNEL_LAST.get(permutation, "permuted")
                port["source"] = {
                    "name": source.name,
                    "dtype": source.dtype,
                    "shape": [int(extent) for extent in source.shape],
                    "permutation": list(permutation),
                }
        entry[side].sort(key=lambda port: order.index(port["name"]) if port["name"] in order else len(order))


def write_info(info: Info, path: Path) -> None:
    path.write_text(json.dumps(info, indent=2) + "\n", encoding="utf-8")


def read_info(path: Path) -> Info:
    try:
        info = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}.", "Rebuild it with doit.") from None
    if not _has(info, _SHAPE) or info["version"] != VERSION:
        raise UserError(
            f"{path} is not a context.json of version {VERSION}.", "Rebuild it, or upgrade htpforge."
        )
    return info


def info_for(path: Path, sdk: str | Path | None = None) -> Info:
    """For any binary on disk: the context.json beside it if that is this binary's, else its own word."""
    binary = path.read_bytes()
    digest = hashlib.sha256(binary).hexdigest()
    for beside in (path.with_suffix(".json"), path.with_name("context.json")):
        try:
            if beside != path and (info := read_info(beside)).get("sha256") == digest:
                return info
        except (OSError, UserError):
            continue
    with Worker(sdk) as worker:
        return describe_binary(worker, binary, str(path))


def models_in(info: Mapping[str, Any]) -> list[Info]:
    """What the float models are held to: each graph, or the whole model that it is a region of."""
    wholes = {name: whole for whole in info.get("placement", ()) for name in whole["graphs"]}
    models = [wholes.get(graph["name"], graph) for graph in info["graphs"]]
    return list({model["name"]: model for model in models}.values())


def find_graph(info: Info, name: str | None, *, whole: bool = False) -> Info:
    """By its name or its variant's. With one graph, the name may be left out."""
    graphs = models_in(info) if whole else info["graphs"]
    if name is None and len(graphs) == 1:
        return graphs[0]
    matches = [graph for graph in graphs if graph["name"] == name]
    matches += [graph for graph in graphs if "-".join(graph["axes"].values()) == name]
    if not matches:
        problem = "several graphs" if name is None else f"no graph {name!r}"
        raise UserError(f"The binary has {problem}.", f"Name one of: {', '.join(g['name'] for g in graphs)}.")
    return matches[0]


def _has(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_has(item, shape[0]) for item in value)
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(key in value and _has(value[key], shape[key]) for key in shape)
    return True


def _port(tensor: Info) -> Info:
    name, shape = tensor["name"], tensor["shape"]
    try:
        dtype = DataType(tensor["dtype"])
    except ValueError:
        raise UserError(
            f"Tensor {name!r} has QNN data type {tensor['dtype']:#06x}, which is not known."
        ) from None
    encoding = tensor["encoding"] if dtype.is_quantized else None
    outside = "float32" if encoding or dtype is DataType.FLOAT_16 else dtype.numpy.name
    return {
        "name": name,
        "dtype": dtype.numpy.name,
        "shape": shape,
        "layout": None,
        "encoding": encoding,
        "source": {"name": name, "dtype": outside, "shape": shape, "permutation": list(range(len(shape)))},
    }
