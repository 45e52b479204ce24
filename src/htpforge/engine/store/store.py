"""The content-addressed store: blobs by their sha256, and records that give a key's outputs.

Everything appears by a rename, blobs before the record that names them, and every read is checked: against
the blob's stamp if this run has hashed it, or else against its hash. So the store needs no repair after a
crash, and whatever is lost or damaged is only a miss.
"""

import contextlib
import hashlib
import io
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from htpforge.engine.store.content import (
    EMPTY_FOLDER,
    REF,
    Listing,
    decode_listing,
    encode_listing,
    file_ref,
    hash_file,
    hash_files,
    ref_of,
    scan,
    sha256_of,
)
from htpforge.engine.store.locks import lock_on, named_lock
from htpforge.pipeline.files import read_json, signature, stamp, write_json

RECORD_VERSION = 1

Outputs = dict[str, str]
"""Output name -> ref."""


Reads = dict[str, str]
"""What a task was seen to read; see keys/reads.py."""

_RECORDS_OF_A_KEY = 16
_CHUNK = 1 << 18


class NotStoredError(Exception):
    """A blob is missing, or was damaged and has been removed."""


class Record(NamedTuple):
    """What a task gave. A key has one for each state of the files that the task was seen to read."""

    outputs: Outputs
    warnings: list[str]
    reads: Reads


def records_json(key: str, stage: str, latest: Record, earlier: Iterable[Record] = ()) -> dict[str, Any]:
    others = [record._asdict() for record in earlier if record.reads != latest.reads]
    saved = {"version": RECORD_VERSION, "key": key, "stage": stage, **latest._asdict()}
    return saved | ({"earlier": others[: _RECORDS_OF_A_KEY - 1]} if others else {})


def warnings_in(saved: Mapping[str, Any]) -> list[str]:
    """They may come from a shared cache, so nothing in them may steer a terminal."""
    found = saved.get("warnings")
    texts = [str(text) for text in found] if isinstance(found, list) else []
    return ["".join(char if char.isprintable() else " " for char in text) for text in texts]


def _record(saved: Any) -> Record | None:
    refs, reads = (saved.get("outputs"), saved.get("reads", {})) if isinstance(saved, dict) else (None, None)
    if not (isinstance(refs, dict) and isinstance(reads, dict)):
        return None
    sound = all(isinstance(text, str) for text in [*refs.values(), *reads.values()])
    return (
        Record(refs, warnings_in(saved), reads) if sound and all(map(REF.fullmatch, refs.values())) else None
    )


def parse_records(saved: Any, key: str) -> list[Record]:
    """The sound records of this key, the latest first."""
    if not isinstance(saved, dict) or saved.get("version") != RECORD_VERSION or saved.get("key") != key:
        return []
    earlier = saved["earlier"] if isinstance(saved.get("earlier"), list) else []
    return list(filter(None, map(_record, [saved, *earlier])))


def remove(path: str | Path) -> None:
    """Remove a file or a folder if it is there, even one that a stage left read-only."""
    if not os.path.isdir(path) or os.path.islink(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        os.chmod(path, 0o700)
        for entry in os.scandir(path):
            remove(entry.path)
        os.rmdir(path)


def _copy(source: BinaryIO, target: BinaryIO) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(_CHUNK):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()


def _lay_out(listing: Listing, target: Path) -> Iterator[tuple[Path, str]]:
    """Make its folders, and give each file's path and ref."""
    (target.parent if "" in listing else target).mkdir(parents=True, exist_ok=True)
    for name, ref in listing.items():
        path = target / name
        if ref == EMPTY_FOLDER or "/" in name:
            (path if ref == EMPTY_FOLDER else path.parent).mkdir(parents=True, exist_ok=True)
        if ref != EMPTY_FOLDER:
            yield path, ref


def _step_back(path: str | Path) -> None:
    """With its time a step back, even an edit within this clock tick changes a new file's stamp."""
    written = os.stat(path)
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns - 1))


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.downloads = folder / "downloads"
        self.linked: set[int] = set()  # The inodes that an output was a hard link to.
        self._scratch = folder / "tmp" / os.urandom(8).hex()
        self._serial = itertools.count()
        self._sound: dict[str, str] = {}  # The sha256 of each blob that this run made or lent -> its stamp.

    def blob_path(self, sha256: str) -> Path:
        return self.folder.joinpath("blobs", sha256[:2], sha256)

    def record_path(self, key: str) -> Path:
        return self.folder.joinpath("records", key[:2], f"{key}.json")

    @contextlib.contextmanager
    def in_use(self, on_wait: Callable[[], None], *, alone: bool = False) -> Iterator[None]:
        """Surrounds all writing. Builds share the store; pruning wants it alone."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with lock_on(self.folder / "lock", on_wait, shared=not alone), self.claim(self._scratch.name, None):
            self._sweep()
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    remove(self._scratch)

    def _sweep(self) -> None:
        """Remove the scratch folders of builds that were killed."""
        for left in self._scratch.parent.glob("[0-9a-f]" * 16):
            with contextlib.suppress(OSError), self.claim(left.name, None):
                remove(left)

    def claim(self, key: str, on_wait: Callable[[], None] | None) -> contextlib.AbstractContextManager[None]:
        """Held while a key is looked up and built, so that no other build does the same work."""
        return named_lock(self.folder / "locks" / key, on_wait)

    def scratch(self) -> Path:
        """A new path, on the store's own file system."""
        os.makedirs(self._scratch, exist_ok=True)
        return self._scratch / str(next(self._serial))

    def read_records(self, key: str) -> list[Record]:
        return parse_records(read_json(self.record_path(key)), key)

    def write_record(self, key: str, record: Record, stage: str) -> None:
        write_json(self.record_path(key), records_json(key, stage, record, self.read_records(key)))

    def drop_record(self, key: str) -> None:
        self.record_path(key).unlink(missing_ok=True)

    def touch(self, key: str) -> None:
        """Note that a record was of use: pruning takes the longest unused first."""
        with contextlib.suppress(OSError):
            os.utime(f"{self.folder}/records/{key[:2]}/{key}.json")  # A Path would cost more than the call.

    def open_blob(self, sha256: str) -> BinaryIO:
        """The reader checks the hash."""
        try:
            return open(self.blob_path(sha256), "rb", buffering=0)
        except FileNotFoundError:
            raise NotStoredError(sha256) from None

    def _check(self, sha256: str, found: str) -> None:
        if found != sha256:
            self.blob_path(sha256).unlink(missing_ok=True)
            raise NotStoredError(sha256)

    def listing(self, ref: str) -> Listing:
        if not ref.endswith("/"):
            return {"": ref}
        with self.open_blob(sha256_of(ref)) as blob:
            data = blob.read()
        self._check(sha256_of(ref), hashlib.sha256(data).hexdigest())
        try:
            return decode_listing(data)
        except ValueError:
            raise NotStoredError(sha256_of(ref)) from None

    def blobs_of(self, ref: str) -> set[str]:
        """The hashes of all blobs that make up a file or a folder."""
        return {sha256_of(r) for r in (ref, *self.listing(ref).values()) if r != EMPTY_FOLDER}

    def has(self, ref: str) -> bool:
        try:
            return all(self.blob_path(sha256).exists() for sha256 in self.blobs_of(ref))
        except NotStoredError:
            return False

    def copy_out(self, ref: str, target: Path) -> Listing:
        """Write a file or a folder at a new path. It shares nothing with the store, so it may be edited."""
        listing = self.listing(ref)
        for path, inner in _lay_out(listing, target):
            self._copy_file(inner, path)
        return listing

    @contextlib.contextmanager
    def lent(self, refs: Mapping[Path, str]) -> Iterator[None]:
        """As `copy_out`, for a block that only reads: where it can be, a file is a hard link to its blob.

        Raises NotStoredError at either end if one is damaged.
        """
        links = {}
        for target, ref in refs.items():
            for path, inner in _lay_out(self.listing(ref), target):
                if not inner.endswith("*") and self._link(inner, path):
                    self._confirm(inner, path)
                    links[path] = inner
                else:
                    self._copy_file(inner, path)
        yield
        for path, sha256 in links.items():
            self._confirm(sha256, path)
            with self._relinking(sha256):
                path.unlink()

    def _link(self, sha256: str, path: Path) -> bool:
        """False on another file system, and for a blob that is lost or another user's."""
        with contextlib.suppress(OSError), self._relinking(sha256):
            os.link(self.blob_path(sha256), path)
            return True
        return False

    @contextlib.contextmanager
    def _relinking(self, sha256: str) -> Iterator[None]:
        """A hard link moves the end of a blob's stamp, though nothing was written."""
        before = signature(self.blob_path(sha256)) or ""
        yield
        after = signature(self.blob_path(sha256)) or ""
        if self._sound.get(sha256) == before and before.split()[:3] == after.split()[:3]:
            self._sound[sha256] = after

    def _confirm(self, sha256: str, link: Path) -> None:
        if (now := stamp(os.stat(link))) != self._sound.get(sha256):
            self._check(sha256, hash_file(link))
            self._sound[sha256] = now

    def _copy_file(self, ref: str, path: Path) -> None:
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if ref.endswith("*") else 0o666
        with self.open_blob(sha256_of(ref)) as blob, open(os.open(path, flags, mode), "wb") as file:
            self._copy_blob(sha256_of(ref), blob, file)
        _step_back(path)

    def _copy_blob(self, sha256: str, blob: BinaryIO, file: BinaryIO) -> None:
        if (sound := self._sound.get(sha256)) == stamp(os.fstat(blob.fileno())):
            shutil.copyfileobj(blob, file, _CHUNK)
            if sound == stamp(os.fstat(blob.fileno())):
                return
            blob.seek(0)
            file.truncate(file.seek(0))
        self._check(sha256, _copy(blob, file))

    def _adopt(self, file: str | Path, sha256: str) -> None:
        """Make a blob of a file that nothing else holds."""
        blob = self.blob_path(sha256)
        if blob.exists() and hash_file(blob) == sha256:
            os.unlink(file)
            return
        blob.parent.mkdir(parents=True, exist_ok=True)
        os.chmod(file, 0o444)
        _step_back(file)
        os.replace(file, blob)
        self._sound[sha256] = stamp(os.stat(blob))

    def add_stream(self, source: BinaryIO) -> str:
        """Store bytes, and give their sha256."""
        partial = self.scratch()
        try:
            with open(partial, "wb") as file:
                sha256 = _copy(source, file)
            self._adopt(partial, sha256)
        finally:
            partial.unlink(missing_ok=True)
        return sha256

    def add_listing(self, listing: Listing) -> str:
        if "" not in listing:
            self.add_stream(io.BytesIO(encode_listing(listing)))
        return ref_of(listing)

    def add(self, path: Path, *, source: bool = False) -> str:
        """Store a copy of a file or a folder, and give its ref."""
        listing: Listing = {}
        for name, status in scan(path, source=source).items():
            if status is None:
                listing[name] = EMPTY_FOLDER
                continue
            with open(path / name, "rb", buffering=0) as file:
                listing[name] = file_ref(self.add_stream(file), status.st_mode)
        return self.add_listing(listing)

    def take(self, folder: Path, files: Mapping[str, str]) -> Outputs:
        """Store the named files and folders of a scratch folder, moving them where that is safe."""
        found = [os.lstat(f"{top}/{name}") for top, dirs, names in os.walk(folder) for name in dirs + names]
        shared = {status.st_ino for status in found if stat.S_ISREG(status.st_mode) and status.st_nlink > 1}
        self.linked |= shared
        if shared or any(stat.S_ISLNK(status.st_mode) for status in found) or folder.is_symlink():
            return {name: self.add(folder / file) for name, file in files.items()}
        outputs, scans = {}, {folder / file: scan(folder / file) for file in files.values()}
        hashes = hash_files({top / n: s.st_size for top in scans for n, s in scans[top].items() if s})
        for name, file in files.items():
            listing: Listing = {}
            for inner, status in scans[folder / file].items():
                listing[inner] = EMPTY_FOLDER
                if status is not None:
                    path = folder / file / inner
                    listing[inner] = file_ref(hashes[path], status.st_mode)
                    self._adopt(path, hashes[path])
            outputs[name] = self.add_listing(listing)
        return outputs
