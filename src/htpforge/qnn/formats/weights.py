"""model.bin: a flat, uncompressed tar with one `<identifier>.raw` for each constant."""

import io
import math
import re
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import map_file
from htpforge.qnn.graph import Graph, Role

_LONGEST = 88  # A ustar name has 100 bytes, and must also hold a counter and ".raw".


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """A C identifier for each name. They differ even where case is ignored, as they also name files."""
    found: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        stem = re.sub(r"^(?=\d)|^$|\W", "_", name, flags=re.ASCII)[:_LONGEST]
        identifier, count = stem, 1
        while identifier.lower() in taken:
            count += 1
            identifier = f"{stem}_{count}"
        taken.add(identifier.lower())
        found[name] = identifier
    return found


def write_weights(graph: Graph, path: Path) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, identifier in identifiers(graph.tensors).items():
            tensor = graph.tensors[name]
            if tensor.role is Role.CONSTANT:
                data = np.asarray(tensor.data, tensor.dtype.numpy.newbyteorder("<")).tobytes()
                member = tarfile.TarInfo(f"{identifier}.raw")  # Its defaults: mode 644, owner 0, time 0.
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def read_weights(graph: Graph, path: Path, files: Mapping[str, str]) -> None:
    """Fill the graph's constants. `files` names each one's member of the archive."""
    fix = "Use the model.bin that was written together with the model_net.json."
    try:
        with tarfile.open(path, "r:") as archive:
            whole, found = map_file(path), [m for m in archive if m.isfile() and not m.issparse()]
            members = {m.name: whole[m.offset_data : m.offset_data + m.size] for m in found}
    except tarfile.TarError as error:
        raise UserError(f"{path} is not a whole tar of weights: {error}.", fix) from None
    for name, file_name in files.items():
        tensor, data = graph.tensors[name], members.get(file_name)
        size = math.prod(tensor.shape) * tensor.dtype.numpy.itemsize
        if data is None or len(data) != size:
            fault = "is missing" if data is None else f"has {len(data)} bytes, not {size}"
            raise UserError(f"{path}: {file_name}, for constant {name!r}, {fault}.", fix)
        tensor.data = data.view(tensor.dtype.numpy.newbyteorder("<")).reshape(tensor.shape)
