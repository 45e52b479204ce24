"""What executes a context binary, and the bytes that any such thing takes and gives."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol, Self

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import Feed
from htpforge.qnn.compile.context import Info

Arrays = Mapping[str, np.ndarray]


class Runner(Protocol):
    """A loaded binary. Arrays go in and come out with the float model's names, types and layouts."""

    name: str
    """accuracy.json's `ran_on`."""

    def run(self, graph: str, feeds: Iterable[Arrays]) -> Iterator[Feed]:
        """The outputs for each feed, in order. It takes many, because each call to a device is slow."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...


def encode(port: Info, feed: Arrays) -> bytes:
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


def decode(port: Info, data: bytes) -> np.ndarray:
    source = port["source"]
    array = np.frombuffer(data, port["dtype"]).reshape(port["shape"])
    if encoding := port["encoding"]:
        array = (array.astype(np.int64) + encoding["offset"]).astype(np.float32) * np.float32(
            encoding["scale"]
        )
    array = array.transpose(source["permutation"] or None)
    return array.reshape(source["shape"]).astype(source["dtype"], order="C")
