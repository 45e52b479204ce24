"""The `samples/` folder: `index.json`, and one `.npz` for each sample, holding every input of the model."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import Feed
from htpforge.parallel import READING_NUMPY

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Split:
    """Samples that are read one at a time, as often as they are asked for."""

    input_names: Sequence[str]
    files: Sequence[Path]
    sources: Sequence[str]  # where each came from, relative to the user's folder

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Feed:
        with READING_NUMPY, np.load(self.files[index], allow_pickle=False) as arrays:
            return {name: arrays[f"input_{i}"] for i, name in enumerate(self.input_names)}

    def __iter__(self) -> Iterator[Feed]:
        return (self[index] for index in range(len(self)))

    def spread(self, limit: int | None) -> "Split":
        """At most `limit` of the samples, evenly spaced."""
        return self.pick(evenly_spaced(len(self), limit))

    def pick(self, kept: Sequence[int]) -> "Split":
        return Split(self.input_names, [self.files[i] for i in kept], [self.sources[i] for i in kept])


@dataclass(frozen=True)
class SampleSet:
    calibration: Split
    holdout: Split
    preprocess: Mapping[str, Any] | None  # exactly what was done to the user's files
    random: bool


def evenly_spaced(count: int, limit: int | None) -> list[int]:
    """At most `limit` indices below `count`, from all over the range."""
    kept = count if limit is None else min(count, limit)
    return [i * count // kept for i in range(kept)]


def read_samples(folder: Path) -> SampleSet:
    try:
        index = json.loads((folder / "index.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        raise UserError(
            f"{folder}: this is not the output of a samples stage.",
            "Give the folder to a stage with `uses: samples`, and list that stage in `needs`.",
        ) from None
    if index["version"] > FORMAT_VERSION:
        raise UserError(f"{folder}: these samples were written by a newer htpforge.", "Upgrade htpforge.")

    def split(name: str) -> Split:
        entries = index[name]
        return Split(index["inputs"], [folder / e["file"] for e in entries], [e["source"] for e in entries])

    return SampleSet(split("calibration"), split("holdout"), index["preprocess"], index["random"])


def write_samples(
    folder: Path,
    input_names: Sequence[str],
    calibration: Iterable[tuple[str, Feed]],
    holdout: Iterable[tuple[str, Feed]],
    *,
    preprocess: Mapping[str, Any] | None = None,
    random: bool = False,
) -> SampleSet:
    """Write (source, feed) pairs as they come, so that memory does not grow with their number."""
    index: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "inputs": list(input_names),
        "preprocess": preprocess,
        "random": random,
    }
    for name, samples in (("calibration", calibration), ("holdout", holdout)):
        (folder / name).mkdir(parents=True)
        index[name] = []
        for number, (source, feed) in enumerate(samples):
            file = f"{name}/{number:05}.npz"
            _write_npz(folder / file, [feed[input_name] for input_name in input_names])
            index[name].append({"file": file, "source": source})
    (folder / "index.json").write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
    return read_samples(folder)


def _write_npz(path: Path, arrays: Sequence[np.ndarray]) -> None:
    """Members are numbered, since an input's name may be no file name, and carry a fixed date."""
    with zipfile.ZipFile(path, "w") as archive:
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"input_{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)
