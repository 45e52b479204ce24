"""Samples that are arrays already: `.npy`, `.npz` and headerless `.raw` files."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from htpforge.errors import UserError
from htpforge.parallel import READING_NUMPY
from htpforge.samples.inputs import ModelInput

MAX_ARRAY_BYTES = 2**31


def load_numpy(path: Path, source: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        if path.suffix.lower() == ".npy":
            with READING_NUMPY, path.open("rb") as file:
                return _read_array(file)
        with READING_NUMPY, zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): _read_array(archive.open(name)) for name in archive.namelist()}
    except Exception as error:  # numpy parses the header as Python, and zipfile has errors of its own.
        raise UserError(
            f"{source}: this is no readable {path.suffix} file: {str(error).rstrip('.')}.",
            "Save plain numeric arrays with numpy.save or numpy.savez.",
        ) from None


def _read_array(file: IO[bytes]) -> np.ndarray:
    """Look at the header first, since numpy would allocate whatever it claims."""
    formats = np.lib.format
    major, _ = formats.read_magic(file)
    shape, _, dtype = (formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if math.prod(shape) * dtype.itemsize > MAX_ARRAY_BYTES:
        raise ValueError(f"its shape {list(shape)} is past the limit of {MAX_ARRAY_BYTES:,} bytes")
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


def load_raw(path: Path, source: str, wanted: ModelInput, *, layout: str, dtype: str) -> np.ndarray:
    """As Qualcomm's tools read them: float32 whatever the input's type, and channel-last."""
    stored = np.dtype("<f4") if dtype == "float32" else wanted.dtype
    size, expected = path.stat().st_size, math.prod(wanted.shape) * stored.itemsize
    if size != expected:
        raise UserError(
            f"{source}: it has {size:,} bytes, but {wanted}, which takes {expected:,} bytes as {stored}.",
            "Check the shape. For files in the input's own type, set `raw_dtype: native`.",
        )
    values = np.fromfile(path, stored)
    if wanted.dtype.kind != "f" and stored.kind == "f":
        if not np.all((np.abs(values) < 2**62) & (values == np.rint(values))):
            raise UserError(
                f"{source}: read as float32 it does not hold whole numbers, but {wanted}.",
                "For files in the input's own type, set `raw_dtype: native`.",
            )
        values = values.astype(np.int64)
    if layout == "channel_last" and wanted.channel_first and len(wanted.shape) > 2:
        batch, channels, *rest = wanted.shape
        return np.moveaxis(values.reshape(batch, *rest, channels), -1, 1)
    return values.reshape(wanted.shape)
