"""Giving each sample its label, and `labels.json`, which holds the result."""

import json
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from htpforge.errors import BuildWarning, UserError, some
from htpforge.samples import images
from htpforge.samples.label_files import Entry, read_label_file
from htpforge.samples.reader import SAMPLE_ENDINGS, Sample

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Label:
    value: Any  # Text, or a list of COCO annotations.
    place: str  # Where the user wrote it.
    size: Sequence[int] | None  # The image's width and height.


@dataclass(frozen=True)
class Labels:
    """By the samples' sources. `categories` are those of a COCO file."""

    calibration: Mapping[str, Label] = field(default_factory=dict)
    holdout: Mapping[str, Label] = field(default_factory=dict)
    categories: Mapping[int, str] = field(default_factory=dict)

    def everything(self) -> list[Label]:
        return [*self.calibration.values(), *self.holdout.values()]


def write_labels(path: Path, labels: Labels) -> None:
    path.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(labels)}) + "\n", encoding="utf-8")


def read_labels(path: Path | None) -> Labels:
    if path is None:
        return Labels()
    try:
        found = json.loads(path.read_bytes())
        if found["version"] > FORMAT_VERSION:
            raise UserError(f"{path}: these labels were written by a newer htpforge.", "Upgrade htpforge.")
        calibration, holdout = (
            {source: Label(**each) for source, each in found[split].items()}
            for split in ("calibration", "holdout")
        )
        return Labels(calibration, holdout, {int(key): name for key, name in found["categories"].items()})
    except (OSError, KeyError, TypeError, ValueError):
        fix = "Make it the `labels` input of the samples stage."
        raise UserError(f"{path}: this is not the labels.json of a samples stage.", fix) from None


def _parts(path: str) -> tuple[str, ...]:
    """From the file's name upwards, spelled the same whichever system wrote it."""
    plain = unicodedata.normalize("NFC", path.strip().replace("\\", "/"))
    return tuple(part for part in reversed(plain.split("/")) if part not in ("", "."))


def _stem(parts: tuple[str, ...]) -> str:
    name = PurePosixPath(parts[0].casefold() if parts else "")
    return name.stem if name.suffix in SAMPLE_ENDINGS else name.name


def _likeness(written: tuple[str, ...], sample: tuple[str, ...], root: str) -> tuple[int, ...] | None:
    """How well a path names a sample with the same stem. One of the two must end in the other."""
    pairs = zip(written[1:], (*sample[1:], root), strict=False)
    shared = next((i for i, (a, b) in enumerate([*pairs, ("", "/")]) if a.casefold() != b.casefold()))
    if shared + 1 < min(len(written), len(sample)):
        return None
    same_name, same_depth = written[0].casefold() == sample[0].casefold(), len(written) == len(sample)
    return shared, same_name, same_depth, written[: len(sample)] == sample[: len(written)]


class Labeller:
    """`sets` are the name and all samples of `data`, and of `holdout` if there is one."""

    def __init__(self, files: Sequence[Path], sets: Sequence[tuple[str, Sequence[Sample]]]) -> None:
        self._by_stem: dict[str, list[tuple[int, Sample, tuple[str, ...]]]] = defaultdict(list)
        for number, (_, samples) in enumerate(sets):
            for sample in samples:
                parts = _parts(str(sample.file) if sample.listed else sample.name)
                self._by_stem[_stem(parts)].append((number, sample, parts))
        self._roots = [name for name, _ in sets]
        self._entries: dict[Sample, tuple[tuple[int, ...], list[Entry]]] = {}
        self.categories: dict[int, str] = {}
        entries: list[Entry] = []
        for number, path in enumerate(files):
            read = read_label_file(path, lambda written: _stem(_parts(written)) in self._by_stem)
            if not sum(
                self._offer(entry, number if len(files) == len(sets) else -1) for entry in read.entries
            ):
                first = f" The first is for {read.entries[0].path}." if read.entries else ""
                raise UserError(
                    f"{path}: none of its labels is for a sample.{first}",
                    f"Name the samples as they lie in {sets[0][0]}, such as {sets[0][1][0].name}.",
                )
            if any(self.categories.get(key, name) != name for key, name in read.categories.items()):
                raise UserError(f"{path}: its category ids differ from the other file's.", "Use one set.")
            self.categories |= read.categories
            entries += read.entries
        self._report(entries, [sample for _, samples in sets for sample in samples])

    def _offer(self, entry: Entry, own_set: int) -> bool:
        """Give it to the sample that it names best. Of two files, the second is rather for `holdout`."""
        written = _parts(entry.path)
        ranked = [
            ((*likeness, number == own_set), sample)
            for number, sample, parts in self._by_stem.get(_stem(written), ())
            if (likeness := _likeness(written, parts, self._roots[number]))
        ]
        if not ranked:
            return False
        best = max(rank for rank, _ in ranked)
        named = [sample for rank, sample in ranked if rank == best]
        if len(named) > 1:
            raise UserError(
                f"{entry.place}: {entry.path} fits several samples: {some([each.name for each in named])}.",
                "Write its folder too.",
            )
        rank, rivals = self._entries.get(named[0], ((), []))
        if best >= rank:
            self._entries[named[0]] = best, [*rivals, entry] if best == rank else [entry]
        return True

    def _report(self, entries: Sequence[Entry], samples: Sequence[Sample]) -> None:
        for sample, (_, (first, *others)) in self._entries.items():
            if other := next((each for each in others if each.label != first.label), None):
                raise UserError(
                    f"{other.place}: {sample.name} has another label already, at {first.place}.", "Keep one."
                )
        used = {id(entry) for _, found in self._entries.values() for entry in found}
        for what, names in (
            ("Labels without a sample", [f"{e.path} ({e.place})" for e in entries if id(e) not in used]),
            (
                "Samples without a label, which a task's metrics leave out",
                [sample.name for sample in samples if sample not in self._entries],
            ),
        ):
            if names:
                print(f"{what}:", *names, sep="\n  ")
                warnings.warn(f"{what}: {some(names, 5)}.", BuildWarning, stacklevel=2)

    def of(self, samples: Sequence[Sample]) -> dict[str, Label]:
        found = {}
        for sample in filter(self._entries.__contains__, samples):
            entry = self._entries[sample][1][0]
            size = images.size_of(sample.file) if sample.file and not sample.listed else None
            found[sample.name] = Label(entry.label, entry.place, entry.size or size)
        return found
