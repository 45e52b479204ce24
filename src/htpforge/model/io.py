"""The one way in and out for ONNX files, with an error that says what is wrong with a bad one."""

import copy
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from htpforge.errors import UserError
from htpforge.model import weights
from htpforge.model.arrays import is_worth_mapping, map_file, mapped, raw, unload_maps, write_file
from htpforge.sources.lfs import refuse_lfs_pointer

LARGEST_FILE = 2**31 - 2**24  # of protobuf
LARGEST_INLINE = LARGEST_FILE
LARGEST_MODEL = 16 * 2**30
_PAGE = 4096
_GRAPH_TAG = b"\x3a"  # field 7 of a ModelProto, with a length
_COPY_AGAIN = "Export or download the model again."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x80\x02": "a Python pickle",
    b"\x80\x04": "a Python pickle",
    b"\x1f\x8b": "a gzip archive",
    b"\x89HDF": "an HDF5 file",
    b"<": "a web page",
    b"{": "a JSON file",
}
_PADDLE_ENDINGS = (".pdmodel", ".pdiparams")


def load(path: Path) -> onnx.ModelProto:
    """The model in a file, or in a folder that holds just one. Large weights are mapped: see `weights`."""
    path = _find(path)
    model, files = load_graph(path), dict[Path, np.ndarray]()
    outside = sum(_external_bytes(tensor, path, files).size for tensor in _external(model))
    is_large = weights.is_large(path.stat().st_size + outside)
    moved = _take_large_weights(model.graph, path, files) if is_large else {}
    stored = [(tensor, _external_bytes(tensor, path, files)) for tensor in _external(model)]
    if sum(data.size for _, data in stored) > LARGEST_FILE:
        raise UserError(
            f"{path} has more than 2 GB of weights that are tiny, narrower than 8 bits or inside subgraphs.",
            "Export the float model, without control flow.",
        )
    for tensor, data in stored:
        tensor.raw_data = data.tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    model.graph.initializer.extend(weights.to_tensor(array, name, True) for name, array in moved.items())
    # A protobuf frees nothing of what was taken out of it.
    return onnx.ModelProto.FromString(model.SerializeToString()) if moved else model


def load_graph(path: Path) -> onnx.ModelProto:
    """For a look at the nodes and types: external data is not read."""
    model = _parse(path)
    check_size(path, sum(_working_size(tensor) for tensor in _external(model)))
    return model


def external_files(path: Path) -> list[Path]:
    """The other files that `load` reads for this model."""
    return sorted({_data_file(tensor, path) for tensor in _external(load_graph(path))})


def check_size(path: Path, size: int) -> None:
    if size > LARGEST_MODEL:
        raise UserError(
            f"{path} has {size / 2**30:.1f} GB of weights, counting half floats as float32. "
            f"The limit is {LARGEST_MODEL >> 30} GB.",
            "Export the model in several parts, and build each.",
        )


def save(model: onnx.ModelProto, path: Path, data: Path) -> None:
    """`data`, beside it, is written only for a model whose weights one file cannot hold."""
    arrays = {t.name: weights.to_array(t) for t in model.graph.initializer if weights.is_mapped(t)}
    if not arrays:
        write_file(path, model.SerializeToString(deterministic=True))
    elif model.ByteSize() + sum(array.nbytes for array in arrays.values()) > LARGEST_INLINE:
        write_file(path, _with_data_file(model, arrays, data).SerializeToString(deterministic=True))
    else:
        with path.open("wb") as file:
            _write_inline(model, arrays, file)


def save_together(models: dict[Path, onnx.ModelProto], data: Path) -> None:
    """Models with the same initializers, whose large weights are written once."""
    first = next(iter(models.values()))
    arrays = {t.name: weights.to_array(t) for t in first.graph.initializer if weights.is_mapped(t)}
    placed = _with_data_file(first, arrays, data).graph.initializer
    for path, model in models.items():
        (model := copy.deepcopy(model)).graph.ClearField("initializer")
        model.graph.initializer.extend(placed)
        path.write_bytes(model.SerializeToString(deterministic=True))


def _with_data_file(model: onnx.ModelProto, arrays: dict[str, np.ndarray], data: Path) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    with data.open("wb") as file:
        for tensor in model.graph.initializer:
            if (array := arrays.get(tensor.name)) is not None:
                file.write(bytes(-file.tell() % _PAGE))
                place = {"location": data.name, "offset": file.tell(), "length": array.nbytes}
                tensor.CopyFrom(weights.external(array, tensor.name, **place))
                if file.write(raw(array)) > 2**23:
                    unload_maps()
    return model


def _write_inline(model: onnx.ModelProto, arrays: dict[str, np.ndarray], file: BinaryIO) -> None:
    """One weight at a time. The graph's length, a varint of five bytes here, is filled in afterwards."""
    head, graph = copy.deepcopy(model), copy.deepcopy(model.graph)
    head.ClearField("graph")
    graph.ClearField("initializer")
    start = file.write(head.SerializeToString(deterministic=True) + _GRAPH_TAG + bytes(5))
    length = file.write(graph.SerializeToString(deterministic=True))
    for tensor in model.graph.initializer:
        whole = (
            weights.to_tensor(arrays[tensor.name], tensor.name, False) if tensor.name in arrays else tensor
        )
        length += file.write(onnx.GraphProto(initializer=[whole]).SerializeToString())
    file.seek(start - 5)
    file.write(bytes((length >> 7 * index) & 127 | 128 * (index < 4) for index in range(5)))


def _take_large_weights(
    graph: onnx.GraphProto, path: Path, files: dict[Path, np.ndarray]
) -> dict[str, np.ndarray]:
    """Remove the large initializers and Constant nodes, and give their arrays."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    constants = (node for node in graph.node if node.op_type == "Constant" and node.output)
    tensors |= {node.output[0]: a.t for node in constants for a in node.attribute if a.name == "value"}
    taken = {}
    for name, tensor in tensors.items():
        try:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if not is_worth_mapping(dtype, math.prod(tensor.dims)):
                continue
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                array = _external_bytes(tensor, path, files).view(dtype).reshape(tuple(tensor.dims))
            else:
                array = onnx.numpy_helper.to_array(tensor)
        except (KeyError, ValueError):
            raise UserError(
                f"{path} is damaged: {name} does not fit its type and shape.", _COPY_AGAIN
            ) from None
        taken[name] = mapped(array)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in taken:
            del graph.initializer[index]
    for index in reversed(range(len(graph.node))):
        if taken.keys() & graph.node[index].output:
            del graph.node[index]
    return taken


def _find(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} does not exist.", "Point `inputs.model` at an .onnx file.")
    if not path.is_dir():
        return path
    models = sorted(file for file in path.iterdir() if file.suffix.lower() == ".onnx" and file.name[0] != ".")
    if len(models) == 1:
        return models[0]
    if models:
        names = ", ".join(file.name for file in models)
        raise UserError(f"{path} holds several ONNX models: {names}.", "Point `inputs.model` at one of them.")
    raise UserError(f"{path} holds no .onnx file.", _paddle_hint(path) or "Point `inputs.model` at one.")


def _paddle_hint(path: Path) -> str:
    files = list(path.iterdir()) if path.is_dir() else [path, path.with_suffix(".pdiparams")]
    if any(file.suffix in _PADDLE_ENDINGS and file.exists() for file in files):
        return "This looks like a Paddle model: give it to a paddle_to_onnx stage, and name that in `needs`."
    return ""


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise UserError(
                f"{path} has more than 2 GB, which one ONNX file cannot hold.",
                "Export the model with its weights as external data.",
            )
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if not data:
        raise UserError(f"{path} is empty.", _COPY_AGAIN)
    refuse_lfs_pointer(path)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        model.Clear()
    if model.graph.output and model.opset_import:
        return model
    for start, kind in _OTHER_FORMATS.items():
        if data[:64].lstrip().startswith(start):
            fix = _paddle_hint(path) or "Export the model to ONNX, or download the .onnx file itself."
            raise UserError(f"{path} is not an ONNX model: it is {kind}.", fix)
    raise UserError(
        f"{path} is truncated, damaged or not an ONNX model ({len(data)} bytes).",
        _paddle_hint(path) or _COPY_AGAIN,
    )


def _external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in _tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while nodes:
        for attribute in nodes.pop().attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from attribute.g.initializer
                nodes += attribute.g.node


def _data_file(tensor: onnx.TensorProto, model: Path) -> Path:
    location = str({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))
    relative = PurePosixPath(location.replace("\\", "/"))
    file = model.parent / relative
    # A model that is itself a link, as in Hugging Face's cache, may keep its data beside the link's target.
    folders = (model.parent.resolve(), model.resolve().parent)
    plain = bool(relative.parts) and not relative.is_absolute() and ".." not in relative.parts
    if not plain or "\0" in location or not any(map(Path(os.path.realpath(file)).is_relative_to, folders)):
        raise UserError(
            f"{model} keeps {tensor.name} in {location!r}, which is not a file inside the model's folder.",
            "Put the data file itself beside the model, and save the model with a plain relative location.",
        )
    return file


def _external_bytes(tensor: onnx.TensorProto, model: Path, files: dict[Path, np.ndarray]) -> np.ndarray:
    """`files` holds those that are mapped already."""
    file = _data_file(tensor, model)
    if not file.is_file():
        raise UserError(
            f"{model} keeps its weights in {file}, which does not exist.",
            "Copy that file along with the model, under the same name.",
        )
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries["length"]) if "length" in entries else _byte_count(tensor)
        if min(offset, length) < 0:
            raise ValueError(offset, length)
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{model} is damaged: {tensor.name} has no valid place in {file}.", _COPY_AGAIN
        ) from None
    if file not in files:
        files[file] = map_file(file)
        refuse_lfs_pointer(file)
    if (size := files[file].size) < offset + length:
        raise UserError(
            f"{file} is truncated: {tensor.name} ends at byte {offset + length}, the file at {size}.",
            _COPY_AGAIN,
        )
    return files[file][offset : offset + length]


def _byte_count(tensor: onnx.TensorProto) -> int:
    """Types such as int4 and float4_e2m1fn are packed, so their names say more than their numpy sizes."""
    bits = re.search(r"\d+", onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name)
    return -(-math.prod(tensor.dims) * int(bits[0] if bits else 8) // 8)


def _working_size(tensor: onnx.TensorProto) -> int:
    """Half floats are computed on as float32."""
    kind = onnx.TensorProto
    widths: dict[int, int] = {
        kind.FLOAT: 4,
        kind.FLOAT16: 4,
        kind.BFLOAT16: 4,
        kind.INT32: 4,
        kind.DOUBLE: 8,
        kind.INT64: 8,
    }
    return math.prod(tensor.dims) * widths.get(tensor.data_type, 1)
