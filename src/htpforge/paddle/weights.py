"""Read a .pdiparams file: nameless tensor records, in the order of the parameters' sorted names."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx  # noqa: F401  (teaches numpy the name bfloat16)
from google.protobuf.message import DecodeError

from htpforge.errors import UserError
from htpforge.model.arrays import map_file
from htpforge.paddle.locate import refuse_stand_ins
from htpforge.paddle.messages import TensorMessage, tensor_type
from htpforge.paddle.program import Malformed, TensorType

_SAME_EXPORT = "Use the graph and the weights of one export."


def read_weights(path: Path, parameters: Mapping[str, TensorType], graph: Path) -> dict[str, np.ndarray]:
    """Each parameter's array, checked against the type that the graph declares for it."""
    if not path.is_file():
        if not parameters:
            return {}
        raise UserError(
            f"{path} is missing: {graph.name} needs it for its {len(parameters)} parameters.",
            "Put the weights of the same export beside the graph.",
        )
    # An RNN's dropout state is declared as a parameter, but only some ways of saving store it.
    scratch = {name: np.zeros(0, np.uint8) for name in parameters if name.endswith("_non_persistable")}
    names = sorted(parameters.keys() - scratch)
    arrays: list[np.ndarray] = []
    data = map_file(path).data
    refuse_stand_ins(path, bytes(data[:512]))
    try:
        for array in _records(data):
            arrays.append(array)
    except (Malformed, DecodeError) as error:
        place = f"in {names[len(arrays)]}" if len(arrays) < len(names) else "after the last parameter"
        raise UserError(
            f"{path} is truncated or damaged {place} (tensor {len(arrays) + 1} of {len(names)}): {error}.",
            "Download or export the model again.",
        ) from None

    if len(arrays) == len(parameters):
        names = sorted(parameters)
    misfit = f"The weights in {path} do not fit the graph in {graph.name}"
    count = f"it holds {len(arrays)} tensors, and the graph has {len(names)} parameters"
    for index, (name, array) in enumerate(zip(names, arrays, strict=False)):
        arrays[index] = array = _as_declared(array, parameters[name])
        found = TensorType(array.dtype.name, array.shape)
        if found != parameters[name] and name not in scratch:
            also = f"; {count}" if len(arrays) != len(names) else ""
            raise UserError(
                f"{misfit}: {name} should be {parameters[name]}, but the file has {found}{also}.",
                _SAME_EXPORT,
            )
    if len(arrays) < len(names):
        raise UserError(f"{misfit}, or the file is truncated: {count}.", _SAME_EXPORT)
    if len(arrays) > len(names):
        raise UserError(f"{misfit}: {count}.", _SAME_EXPORT)
    return scratch | dict(zip(names, arrays, strict=True))


def _as_declared(array: np.ndarray, declared: TensorType) -> np.ndarray:
    """Paddle's quantizer stores weights as int8, and scales with other axes of size 1 than it declares."""
    if (
        array.squeeze().shape == tuple(size for size in declared.shape if size != 1)
        and array.squeeze().ndim < 2
    ):
        array = array.reshape(declared.shape)
    return array.astype(np.float32) if (array.dtype, declared.dtype) == (np.int8, "float32") else array


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise Malformed(f"{size} more bytes are needed, but {len(self.rest)} are left")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def version(self) -> None:
        if self.number(4) != 0:
            raise Malformed("no tensor record starts here")


def _records(data: memoryview) -> Iterator[np.ndarray]:
    """Views of `data`, so no size that the file claims is ever allocated."""
    cursor = _Cursor(data)
    while len(cursor.rest):
        cursor.version()
        levels = cursor.number(8)
        if levels > 8:
            raise Malformed(f"the record claims {levels} levels of sequence offsets")
        for _ in range(levels):
            cursor.take(cursor.number(8))
        cursor.version()
        description = TensorMessage.FromString(bytes(cursor.take(cursor.number(4))))
        if not description.HasField("dtype"):
            raise Malformed("the record has no element type")
        found = tensor_type(description)
        if len(found.shape) > 9 or min(found.shape, default=0) < 0:
            raise Malformed(f"{found} is not a tensor's type")
        dtype = np.dtype(found.dtype)
        content = cursor.take(math.prod(found.shape) * dtype.itemsize)
        try:
            yield np.frombuffer(content, dtype).reshape(found.shape)
        except ValueError:
            raise Malformed(f"{found} is not a tensor's type") from None
