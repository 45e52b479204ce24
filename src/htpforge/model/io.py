"""Reading an ONNX file and its external data, with an error that says what is wrong with a bad one."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from htpforge.errors import UserError

# The result is a single protobuf file.
LARGEST_MODEL = 2**31 - 2**24
_COPY_AGAIN = "Export or download the model again."
_LFS_POINTER = b"version https://git-lfs"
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
    """The model in a file, or in a folder that holds just one, with its external data read in."""
    path = _find(path)
    model = _parse(path)
    external = [tensor for tensor in _tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    total = 0
    for tensor in external:
        total += _read_external(tensor, path, LARGEST_MODEL - total)
    return model


def external_files(path: Path) -> list[Path]:
    """The other files that `load` reads for this model."""
    tensors = (t for t in _tensors(_parse(path)) if t.data_location == onnx.TensorProto.EXTERNAL)
    return sorted({_data_file(tensor, path) for tensor in tensors})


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
        if path.stat().st_size > LARGEST_MODEL:
            raise _too_large(path)
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if not data:
        raise UserError(f"{path} is empty.", _COPY_AGAIN)
    _refuse_lfs_pointer(path, data)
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


def _refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer, not the file itself.", "Run `git lfs pull`.")


def _too_large(path: Path) -> UserError:
    return UserError(
        f"{path} has more than 2 GB of weights, which one ONNX file cannot hold.",
        "Export the model in several parts, and build each.",
    )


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


def _read_external(tensor: onnx.TensorProto, model: Path, room: int) -> int:
    """Move the tensor's bytes into the model, and say how many they are."""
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
    try:
        with file.open("rb") as stream:
            _refuse_lfs_pointer(file, stream.read(len(_LFS_POINTER)))
            if (size := file.stat().st_size) < offset + length:
                raise UserError(
                    f"{file} is truncated: {tensor.name} ends at byte {offset + length}, the file at {size}.",
                    _COPY_AGAIN,
                )
            if length > room:
                raise _too_large(model)
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length


def _byte_count(tensor: onnx.TensorProto) -> int:
    import onnx_ir as ir

    return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
