"""Measures, verifies and prunes a store. To remove anything, hold `Store.in_use(alone=True)`."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from htpforge.engine.store.content import hash_file
from htpforge.engine.store.store import NotStoredError, Store, parse_records, remove
from htpforge.pipeline.files import read_json

_HASH = "[0-9a-f]" * 64


class Entry(NamedTuple):
    """A record, or a download."""

    path: Path
    stage: str
    used: float
    blobs: frozenset[str]
    size: int  # Of a download; a record's size is that of its blobs.
    sound: bool


def blob_sizes(store: Store) -> dict[str, int]:
    return {blob.name: blob.stat().st_size for blob in store.folder.glob(f"blobs/??/{_HASH}")}


def _record(store: Store, path: Path) -> Entry:
    record = read_json(path)
    results = parse_records(record, path.stem)
    try:
        blobs = frozenset(
            blob for one in results for ref in one.outputs.values() for blob in store.blobs_of(ref)
        )
        sound = bool(results) and all(store.blob_path(sha256).exists() for sha256 in blobs)
    except NotStoredError:
        blobs, sound = frozenset(), False
    return Entry(path, str(record.get("stage", "?")), path.stat().st_mtime, blobs, 0, sound)


def _download(folder: Path) -> Entry:
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return Entry(folder, "(downloads)", folder.stat().st_mtime, frozenset(), size, True)


def entries(store: Store) -> list[Entry]:
    """The longest unused first."""
    found = [_record(store, path) for path in store.folder.glob(f"records/??/{_HASH}.json")]
    found += [_download(folder) for folder in store.downloads.glob("[0-9a-f]" * 32)]
    return sorted(found, key=lambda entry: entry.used)


def total_size(found: Iterable[Entry], sizes: Mapping[str, int]) -> int:
    return sum(sizes.values()) + sum(entry.size for entry in found)


def verify(store: Store) -> tuple[int, list[Path]]:
    """How many blobs were read, and what was removed: damaged blobs, and records that cannot be restored."""
    blobs = blob_sizes(store)
    damaged = [store.blob_path(sha256) for sha256 in blobs if hash_file(store.blob_path(sha256)) != sha256]
    for path in damaged:
        remove(path)
    unsound = [entry.path for entry in entries(store) if not entry.sound]
    for path in unsound:
        remove(path)
    return len(blobs), damaged + unsound


def prune(store: Store, age: float | None, limit: int | None, *, dry_run: bool = False) -> tuple[int, int]:
    """Remove the entries unused for `age` seconds, then more down to `limit` bytes, and blobs that no record
    names. Gives the number of entries and of bytes."""
    found, sizes = entries(store), blob_sizes(store)
    holders = Counter(sha256 for entry in found for sha256 in entry.blobs)
    before = total_size(found, sizes)
    left = before - sum(size for sha256, size in sizes.items() if not holders[sha256])
    doomed = []
    for entry in sorted(found, key=lambda entry: entry.sound):
        too_old = age is not None and time.time() - entry.used >= age
        if too_old or not entry.sound or (limit is not None and (left > limit or limit == 0)):
            doomed.append(entry.path)
            holders.subtract(entry.blobs)
            left -= entry.size + sum(sizes.get(sha256, 0) for sha256 in entry.blobs if not holders[sha256])
    if not dry_run:
        for path in doomed + [store.blob_path(sha256) for sha256 in sizes if not holders[sha256]]:
            remove(path)
    return len(doomed), before - left
