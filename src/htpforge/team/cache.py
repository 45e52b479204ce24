"""The shared cache: a store's blobs and records at a URL. Nothing read there is used unchecked.

No trouble with it is an error. Each method says whether it succeeded, and `warn` is told why not, once.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TypeVar

from htpforge.engine.store.content import Listing, hash_file
from htpforge.engine.store.store import NotStoredError, Record, Store, parse_records, records_json, remove
from htpforge.team.remote import Remote, RemoteError
from htpforge.team.secrets import public
from htpforge.team.settings import Settings

T = TypeVar("T")
U = TypeVar("U")

_TRANSFERS = 8
_LARGEST_RECORD = 1 << 26
_LONGEST_NAME = 255
_LONGEST_PATH = 2048


def in_parallel(action: Callable[[T], U], items: Iterable[T]) -> list[U]:
    listed = list(items)
    if len(listed) < 2:
        return [action(item) for item in listed]
    pool = ThreadPoolExecutor(_TRANSFERS)
    try:
        return list(pool.map(action, listed))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _blob_name(sha256: str) -> str:
    return f"blobs/{sha256[:2]}/{sha256}"


def _record_name(key: str) -> str:
    return f"records/{key[:2]}/{key}.json"


def _can_be_written(listing: Listing) -> bool:
    """The store has checked that no name leaves its folder. This is whether a file system can hold them."""
    for name in listing:
        try:
            encoded = name.encode(errors="surrogateescape")
        except UnicodeError:
            return False
        if len(encoded) > _LONGEST_PATH or max(map(len, encoded.split(b"/"))) > _LONGEST_NAME:
            return False
        if any(str(folder) in listing for folder in PurePosixPath(name).parents):
            return False
    return True


class SharedCache:
    def __init__(self, settings: Settings, store: Store, warn: Callable[[str], None]) -> None:
        self.settings = settings
        self.store = store
        self.name = f"shared cache {public(settings.url)}"
        self.readable = True
        self.writable = settings.writable
        self._warn = warn
        self._remote: Remote | None = None
        self._lock = threading.Lock()
        self._transfers = threading.Semaphore(_TRANSFERS)
        self._blob_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._present: set[str] = set()  # Blobs that need no upload.
        self._damaged: set[str] = set()  # Blobs that need one, even if a file has their name.

    def _use(self, action: Callable[[Remote], T], *, writing: bool = False) -> T | None:
        """None if the cache is out of use. One failure puts it so: a build waits for it only once."""
        with self._transfers:
            try:
                with self._lock:
                    if not self.readable or (writing and not self.writable):
                        return None
                    try:
                        self._remote = self._remote or Remote(self.settings.url, self.settings.timeout)
                    except RemoteError as error:
                        self._give_up(error, writing=False)
                        return None
                return action(self._remote)
            except RemoteError as error:
                with self._lock:
                    self._give_up(error, writing=writing)
                return None

    def _give_up(self, error: RemoteError, *, writing: bool) -> None:
        if writing and self.writable:
            self._warn(f"The {self.name} cannot be written: {error}. Nothing more is uploaded.")
        elif not writing and self.readable:
            self._warn(f"The {self.name} cannot be read: {error}. Building without it.")
            self.readable = False
        self.writable = False

    def _download_records(self, key: str) -> list[Record] | None:
        file = self.store.scratch()
        try:
            if not self._use(lambda remote: remote.download(_record_name(key), file)):
                return None
            small = file.stat().st_size <= _LARGEST_RECORD
            return parse_records(json.loads(file.read_bytes()), key) if small else []
        except (ValueError, RecursionError):
            return []
        finally:
            remove(file)

    def read_records(self, key: str, names: Collection[str], task: str) -> list[Record]:
        """The cache's sound records of a key that have just these outputs."""
        found = self._download_records(key)
        records = [record for record in found or () if record.outputs.keys() == set(names)]
        if found is not None and not records:
            self._warn(f"The {self.name} has a damaged record of {task}. It is built anew.")
        return [record._replace(outputs={name: record.outputs[name] for name in names}) for record in records]

    def _fetch_blob(self, sha256: str) -> bool:
        with self._blob_locks[sha256]:
            if self.store.blob_path(sha256).exists():
                return True
            if sha256 in self._damaged:
                return False
            file = self.store.scratch()
            try:
                found = self._use(lambda remote: remote.download(_blob_name(sha256), file))
                if found and hash_file(file) == sha256:
                    with open(file, "rb") as blob:
                        self.store.add_stream(blob)
                    self._present.add(sha256)
                    return True
            finally:
                remove(file)
            self.distrust([sha256])
            return False

    def fetch(self, refs: Iterable[str]) -> bool:
        """Bring files and folders into the store. It goes on past a bad blob, so as to find all of them."""
        sound = True
        blobs: set[str] = set()
        for ref in refs:
            try:
                if ref.endswith("/") and not self._fetch_blob(ref[:-1]):
                    raise NotStoredError(ref)
                sound &= _can_be_written(self.store.listing(ref))
                blobs |= self.store.blobs_of(ref)
            except (NotStoredError, RecursionError):
                sound = False
        return all(in_parallel(self._fetch_blob, sorted(blobs))) and sound

    def distrust(self, blobs: Iterable[str]) -> None:
        """The next upload of these replaces whatever the cache has."""
        for sha256 in blobs:
            self._present.discard(sha256)
            self._damaged.add(sha256)

    def files_of(self, refs: Iterable[str]) -> dict[str, Path]:
        """The store's blobs of these files and folders. Raises NotStoredError."""
        return {sha256: self.store.blob_path(sha256) for ref in refs for sha256 in self.store.blobs_of(ref)}

    def _push_blob(self, sha256: str, file: Path) -> bool:
        def send(remote: Remote) -> bool:
            if sha256 not in self._damaged and remote.size(_blob_name(sha256)) == file.stat().st_size:
                return True
            if hash_file(file) != sha256:
                return False
            remote.upload(file, _blob_name(sha256))
            return True

        with self._blob_locks[sha256]:
            try:
                if sha256 in self._present or self._use(send, writing=True):
                    self._present.add(sha256)
                    self._damaged.discard(sha256)
            except OSError:  # The file here has gone.
                return False
            return sha256 in self._present

    def push(self, files: Mapping[str, Path]) -> bool:
        """Upload those of these blobs, each from a file that holds it, which the cache lacks."""
        return all(in_parallel(lambda sha256: self._push_blob(sha256, files[sha256]), files))

    def write_record(self, key: str, record: Record, stage: str, *, distrusted: bool = False) -> bool:
        """Upload a task's blobs from the store, and only after all of them the record."""
        try:
            files = self.files_of(record.outputs.values())
        except NotStoredError:
            return False
        if distrusted:
            self.distrust(files.keys() - self._present)
        if not self.push(files):
            return False

        def send(remote: Remote) -> bool:
            remote.upload(file, _record_name(key))
            return True

        earlier = self._download_records(key) if record.reads else None
        file = self.store.scratch()
        try:
            file.write_text(
                json.dumps(records_json(key, stage, record, earlier or ())) + "\n", encoding="utf-8"
            )
            return bool(self._use(send, writing=True))
        finally:
            remove(file)
