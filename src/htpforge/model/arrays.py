"""Arrays that are too large to copy: mapping them from files, and working on them in pieces."""

import contextlib
import mmap
import tempfile
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, cast

import numpy as np
import numpy.typing as npt

from htpforge.errors import UserError

Feed = dict[str, np.ndarray]
"""Tensors by name."""

_LARGE_TENSOR = 2**18
_PIECE = 2**20
_WRITTEN_AT_ONCE = 2**18
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


@cache
def name_of(dtype: np.dtype) -> str:
    """For code that asks of every tensor: numpy works `dtype.name` out anew each time, and slowly."""
    return dtype.name


def is_worth_mapping(dtype: np.dtype, size: int) -> bool:
    is_plain = (dtype.isbuiltin == 1 and dtype.kind in "fiub") or dtype.name == "bfloat16"
    return is_plain and size * dtype.itemsize >= _LARGE_TENSOR


def map_file(path: Path) -> np.ndarray:
    """A file's bytes, read-only."""
    try:
        return _map(path) if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def mapped(array: np.ndarray) -> np.ndarray:
    """The same values, read-only and in a file: the one that they are in already, or a temporary one."""
    if _map_behind(array) is not None and array.flags.c_contiguous and array.flags.aligned:
        return array
    with tempfile.TemporaryFile() as file:
        file.write(raw(array))
        file.flush()
        return _map(file).view(array.dtype).reshape(array.shape)


def unload_maps() -> None:
    """Takes what has been read of mapped files out of this process's memory. The arrays stay valid."""
    for each in list(_maps):
        each.madvise(mmap.MADV_DONTNEED)


def _map(file: Path | IO[bytes]) -> np.ndarray:
    _allow_many_files()
    whole = np.memmap(file, np.uint8, "r")
    _maps.add(cast(mmap.mmap, whole.base))
    return np.asarray(whole)


def raw(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write_file(path: Path, data: bytes) -> None:
    """In pieces: Linux gives a large write huge pages, and in a virtual machine those are slow to come by."""
    with path.open("wb") as file, memoryview(data) as view:
        file.writelines(view[at : at + _WRITTEN_AT_ONCE] for at in range(0, len(view), _WRITTEN_AT_ONCE))


def place_of(array: np.ndarray) -> tuple[str, int, int] | None:
    """The file, offset and size of an array that another process can map too."""
    whole = _map_behind(array)
    if whole is None or not whole.filename or not array.flags.c_contiguous:
        return None
    return str(whole.filename), array.ctypes.data - whole.ctypes.data, array.nbytes


def piecewise(function: Callable[..., np.ndarray], dtype: npt.DTypeLike, *arrays: np.ndarray) -> np.ndarray:
    """An element-wise function of arrays that broadcast to the first, with no large intermediate result."""
    if arrays[0].size <= _PIECE:
        return np.asarray(function(*arrays)).astype(dtype)
    result = np.empty_like(arrays[0], dtype)
    modes: list = [["writeonly"], *[["readonly"]] * len(arrays)]
    with np.nditer([result, *arrays], ["external_loop", "buffered"], modes, buffersize=_PIECE) as pieces:
        for piece, *operands in pieces:
            piece[...] = function(*operands)
    return result


def _map_behind(array: np.ndarray) -> np.memmap | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def _allow_many_files() -> None:
    """Each map keeps a descriptor open."""
    with contextlib.suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
