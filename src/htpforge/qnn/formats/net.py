"""model_net.json, in the format of Qualcomm's converter: a graph without its weights.

Added keys: `htpforge` (the format's version and the graph's name), a tensor's `source` and `file`, the
`narrow` encoding of 4-bit weights, and a node's `origin`. Files from the converter itself, which lack them,
are read too.
"""

import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from htpforge.errors import UserError
from htpforge.model.encoding import Encoding
from htpforge.qnn.formats.weights import identifiers
from htpforge.qnn.graph import DataType, Graph, Node, Role, Scalar, Source, Tensor
from htpforge.qnn.sdk.capi import LPBQ, OP_PACKAGE, PER_AXIS, PER_AXIS_WITH_WIDTH, PER_TENSOR, UNDEFINED

VERSION = 1
Json = dict[str, Any]
_STRING = "1544"  # QNN's code for the type of a string scalar
# Where the converter's name for an op is not the API's. Pools say which they are in `pool_type`.
_CONVERTER_TYPES = {
    "ElementWiseBinary": "Eltwise_Binary",
    "PoolAvg2d": "Pool",
    "PoolMax2d": "Pool",
}
_GRAPH_NAME = re.compile(rb'\n  "htpforge": {"version": \d+, "graph_name": "([\w.-]+)"}')
_HEAD_BYTES = 1 << 13
_TYPE_PARAMS = ("pool_type", "neuron_type", "eltwise_type")
_AXIS_FORMATS = {
    (0, 2, 1): ("NFC", "NCF"),
    (0, 3, 1, 2): ("NHWC", "NCHW"),
    (0, 4, 1, 2, 3): ("NDHWC", "NCDHW"),
}


def net_json(graph: Graph) -> bytes:
    """One tensor or node a line, so that two files can be diffed."""
    ids = itertools.count(1)
    files = identifiers(graph.tensors)
    tensors = {name: _tensor_json(tensor, ids) for name, tensor in graph.tensors.items()}
    for name, tensor in graph.tensors.items():
        if tensor.role is Role.CONSTANT:
            tensors[name] |= {"params_count": str(math.prod(tensor.shape)), "file": f"{files[name]}.raw"}
    nodes = {node.name: _node_json(node, ids) for node in graph.nodes}
    head = {
        "model.cpp": "model.cpp",
        "model.bin": "model.bin",
        "converter_command": "htpforge",
        "copyright_str": "",
        "op_types": sorted({node["type"] for node in nodes.values()}),
        "htpforge": {"version": VERSION, "graph_name": graph.name},
    }

    def lines(entries: Json) -> bytes:
        return b",\n".join(b" " * 6 + b": ".join(map(_in_ascii, pair)) for pair in entries.items())

    frame = b'{\n%s,\n  "graph": {\n    "tensors": {\n%s\n    },\n    "nodes": {\n%s\n    }\n  }\n}\n'
    top = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in head.items()).encode()
    return frame % (top, lines(dict(sorted(tensors.items()))), lines(nodes))


def _in_ascii(value: Any) -> bytes:
    """orjson is far quicker with a scale for each channel, but it cannot escape a name."""
    text = orjson.dumps(value)
    return text if text.isascii() else json.dumps(value).encode()


def graph_name_in(path: Path) -> str | None:
    """From the head of a file that `net_json` wrote, long before `read_net` could tell."""
    with open(path, "rb") as file:
        found = _GRAPH_NAME.search(file.read(_HEAD_BYTES))
    return found[1].decode() if found else None


def read_net(path: Path) -> tuple[Graph, dict[str, str]]:
    """The graph with empty constants, and each constant's file in model.bin."""
    fix = "Give a model_net.json from qnn_codegen or from Qualcomm's converter."
    try:
        net = orjson.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}.", fix) from None
    place = "the file"
    try:
        entries, nodes = net["graph"]["tensors"], net["graph"]["nodes"]
        ours = net.get("htpforge", {})
        if ours.get("version", VERSION) > VERSION:
            raise UserError(f"{path} has format version {ours['version']}.", "Upgrade htpforge.")
        graph = Graph(ours.get("graph_name") or Path(net.get("model.cpp") or "model").stem)
        for name, entry in sorted(entries.items(), key=lambda item: item[1].get("id", 0)):
            place = f"tensor {name!r}"
            graph.tensors[name] = _read_tensor(name, entry)
        for name, entry in nodes.items():
            place = f"node {name!r}"
            graph.nodes.append(_read_node(name, entry))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        problem = f"has no key {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise UserError(f"{path} is not a model_net.json: {place} {problem}.", fix) from None
    constants = [name for name, tensor in graph.tensors.items() if tensor.role is Role.CONSTANT]
    return graph, {name: entries[name].get("file", f"{name}.raw") for name in constants}


def _tensor_json(tensor: Tensor, ids: Iterator[int]) -> Json:
    entry: Json = {
        "id": next(ids),
        "type": int(tensor.role),
        "dataFormat": 0,
        "data_type": int(tensor.dtype),
        "unquantized_data_type": int(DataType.FLOAT_32 if tensor.dtype.is_quantized else tensor.dtype),
        "axis_format": "NOT_YET_DEFINED",
        "src_axis_format": "NOT_YET_DEFINED",
        "quant_params": _quantization_json(tensor),
        "dims": [int(extent) for extent in tensor.shape],
        "is_dynamic_dims": [],
        "is_quantizable": tensor.dtype.is_quantized or tensor.dtype.numpy.kind == "f",
        "is_updateable": False,
    }
    if source := tensor.source:
        permutation = tuple(int(axis) for axis in source.permutation)
        entry["axis_format"], entry["src_axis_format"] = _AXIS_FORMATS.get(permutation, ("NONTRIVIAL",) * 2)
        entry["permute_order_to_src"] = permutation
        shape = [int(extent) for extent in source.shape]
        entry["source"] = {
            "name": source.name,
            "dtype": source.dtype,
            "shape": shape,
            "permutation": permutation,
        }
    return entry


def _quantization_json(tensor: Tensor) -> Json:
    encoding, dtype = tensor.encoding, tensor.dtype
    signed = dtype.numpy.kind == "i"
    bits = dtype.bits
    lowest, steps = -(2 ** (bits - 1)) if signed else 0, 2**bits - 1

    width, is_signed = bits if encoding else 0, bool(encoding) and signed

    def grid(scale: float, offset: int) -> Json:
        return {
            "bitwidth": width,
            "minimum": scale * (lowest + offset) + 0.0,
            "maximum": scale * (lowest + offset + steps),
            "scale": scale,
            "offset": offset,
            "is_symmetric": is_signed and offset == 0,
            "is_fixed_point": True,
        }

    if encoding is None:
        none = {"definition": UNDEFINED, "encoding": UNDEFINED, "is_overridden": False}
        return {**none, "scale_offset": grid(0.0, 0)}
    if encoding.bits == 4:
        narrow: Json = {"axis": encoding.in_bytes.axis, "scales": encoding.in_bytes.scale.tolist()}
        if encoding.block_size:
            steps = np.rint(encoding.block_steps).astype(np.uint8).tobytes().hex()
            narrow |= {"block_axis": encoding.axis, "block_size": encoding.block_size, "block_steps": steps}
        kind = LPBQ if encoding.block_size else PER_AXIS_WITH_WIDTH
        return {"definition": 1, "encoding": kind, "is_overridden": False, "narrow": narrow}
    grids = list(map(grid, encoding.scale.tolist(), (-encoding.zero_point).tolist()))
    if encoding.axis is None:
        return {"definition": 1, "encoding": PER_TENSOR, "is_overridden": False, "scale_offset": grids[0]}
    per_axis = {"axis": int(encoding.axis), "num_scale_offsets": len(grids), "scale_offsets": grids}
    return {"definition": 1, "encoding": PER_AXIS, "is_overridden": False, "axis_scale_offset": per_axis}


def _node_json(node: Node, ids: Iterator[int]) -> Json:
    tensors: Json = {}
    scalars: Json = {}
    for name, value in sorted(node.params.items()):
        if isinstance(value, Tensor):
            data = _numbers(value.data, value.dtype)
            tensors[name] = {value.name: {**_tensor_json(value, ids), "data": data}}
        else:
            scalars[name] = {str(int(value.dtype)): _numbers(value.value, value.dtype)}
    kind = _CONVERTER_TYPES.get(node.type, node.type)
    words = {"packageName": OP_PACKAGE.decode(), **({"pool_type": node.type} if kind == "Pool" else {})}
    return {
        "package": OP_PACKAGE.decode(),
        "type": kind,
        "tensor_params": tensors,
        "scalar_params": {**scalars, **{name: {_STRING: word} for name, word in words.items()}},
        "param_map": {**dict.fromkeys(sorted(node.params), 1), **dict.fromkeys(words, 2)},
        "input_names": node.inputs,
        "output_names": node.outputs,
        "origin": node.origin,
    }


def _numbers(values: Any, dtype: DataType) -> Any:
    """JSON has no infinity, so such values are strings; and the converter writes a boolean as a number."""
    array = np.asarray(values, dtype.numpy)
    if dtype is DataType.BOOL_8:
        return array.astype(np.uint8).tolist()
    return array.tolist() if np.isfinite(array).all() else array.astype(str).tolist()


def _read_tensor(name: str, entry: Json) -> Tensor:
    shape = tuple(int(extent) for extent in entry["dims"])
    tensor = Tensor(name, Role(entry["type"]), DataType(entry["data_type"]), shape, _read_encoding(entry))
    if "data" in entry:
        tensor.data = np.array(entry["data"], tensor.dtype.numpy).reshape(shape)
    if source := entry.get("source"):
        tensor.source = Source(
            source["name"], source["dtype"], tuple(source["shape"]), tuple(source["permutation"])
        )
    elif tensor.role in (Role.INPUT, Role.OUTPUT) and entry.get("src_axis_format") != "NOT_YET_DEFINED":
        formats = (entry.get("axis_format"), entry.get("src_axis_format"))
        moved = next((order for order, names in _AXIS_FORMATS.items() if names == formats), range(len(shape)))
        permutation = tuple(entry.get("permute_order_to_src") or moved)
        is_real = tensor.dtype.is_quantized or tensor.dtype.numpy.kind == "f"
        dtype = "float32" if is_real else tensor.dtype.numpy.name
        tensor.source = Source(name, dtype, tuple(shape[axis] for axis in permutation), permutation)
    return tensor


def _read_encoding(entry: Json) -> Encoding | None:
    params = entry.get("quant_params", {})
    if params.get("definition") != 1 or params["encoding"] == UNDEFINED:
        return None
    if narrow := params.get("narrow"):
        scales, axis = np.array(narrow["scales"], np.float32), narrow["axis"]
        if "block_size" not in narrow:
            return Encoding.of("int4", scales, 0, axis)
        steps = np.frombuffer(bytes.fromhex(narrow["block_steps"]), np.uint8).reshape(len(scales), -1)
        spread = (steps * scales[:, None]).reshape(*steps.shape, *[1] * (len(entry["dims"]) - 2))
        spread = np.moveaxis(spread, (0, 1), (axis, narrow["block_axis"]))
        return Encoding.of("int4", spread, 0, narrow["block_axis"], narrow["block_size"])
    if params["encoding"] == PER_TENSOR:
        grids, axis = [params["scale_offset"]], None
    elif params["encoding"] == PER_AXIS:
        grids, axis = params["axis_scale_offset"]["scale_offsets"], params["axis_scale_offset"]["axis"]
    else:
        raise ValueError(f"only per-tensor and per-axis encodings are read, not kind {params['encoding']}")
    dtype = DataType(entry["data_type"])
    kind = f"{'uint' if dtype.numpy.kind == 'u' else 'int'}{dtype.bits}"
    return Encoding.of(kind, [float(g["scale"]) for g in grids], [-int(g["offset"]) for g in grids], axis)


def _read_node(name: str, entry: Json) -> Node:
    kind = "ElementWiseBinary" if entry["type"] == "Eltwise_Binary" else str(entry["type"])
    node = Node(
        name, kind, list(entry["input_names"]), list(entry["output_names"]), {}, entry.get("origin", "")
    )
    for param, tensors in entry.get("tensor_params", {}).items():
        [(tensor_name, tensor)] = tensors.items()
        node.params[param] = _read_tensor(tensor_name, tensor)
    for param, typed in entry.get("scalar_params", {}).items():
        [(code, value)] = typed.items()
        if param in _TYPE_PARAMS and isinstance(value, str):
            node.type = value
        elif int(code) not in (int(_STRING), UNDEFINED):  # Strings are the converter's notes to itself.
            dtype = DataType(int(code))
            node.params[param] = Scalar(dtype, float(value) if dtype.numpy.kind == "f" else int(value))
    return node
