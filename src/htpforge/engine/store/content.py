"""Names files and folders by their content.

A ref is a sha256 in hex, with `*` after it for an executable file and `/` for a folder. A folder's hash is
that of its listing, which gives the ref of each file by its relative path.
"""

import errno
import hashlib
import json
import os
import re
import stat
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from htpforge.pipeline.files import read_json, settle, stamp, write_json

Listing = dict[str, str]
"""Relative path -> ref, with EMPTY_FOLDER for an empty folder. A lone file is under the path ""."""

EMPTY_FOLDER = "/"
EMPTY_FILE = hashlib.sha256().hexdigest()
ABSENT = "absent"
REF = re.compile(r"[0-9a-f]{64}[*/]?")
_VERSION = 1
_LARGE_FILE = 1 << 19


def sha256_of(ref: str) -> str:
    return ref.rstrip("*/")


def file_ref(sha256: str, mode: int) -> str:
    return f"{sha256}*" if mode & stat.S_IXUSR else sha256


def hash_file(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:
        digest = hashlib.sha256()
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.hexdigest()


def hash_files(sizes: Mapping[Path, int]) -> dict[Path, str]:
    """Large ones are hashed side by side. For small ones, threads would cost more than they save."""
    large, hashes = [path for path, size in sizes.items() if size >= _LARGE_FILE], {}
    if len(large) > 1:
        from htpforge.parallel import in_order, thread_count  # A run with nothing to do is spared this.

        hashes = dict(zip(large, in_order(hash_file, large, thread_count(0), slack=len(large)), strict=True))
    return {path: hashes.get(path) or hash_file(path) for path in sizes}


def encode_listing(listing: Listing) -> bytes:
    return json.dumps({"version": _VERSION, "files": listing}, sort_keys=True, separators=(",", ":")).encode()


def decode_listing(data: bytes) -> Listing:
    """Raises ValueError for anything but a listing that stays inside its folder."""
    found = json.loads(data)
    files = found.get("files") if isinstance(found, dict) and found.get("version") == _VERSION else None
    if not isinstance(files, dict):
        raise ValueError("not a folder listing")
    for name, ref in files.items():
        is_file = isinstance(ref, str) and REF.fullmatch(ref) and not ref.endswith("/")
        if not (is_file or ref == EMPTY_FOLDER) or {"", ".", ".."} & set(name.split("/")) or "\0" in name:
            raise ValueError(f"bad entry {name!r} in a folder listing")
    return files


def ref_of(listing: Listing) -> str:
    return listing[""] if "" in listing else hashlib.sha256(encode_listing(listing)).hexdigest() + "/"


def scan(path: str | Path, *, source: bool = False) -> dict[str, os.stat_result | None]:
    """The files at a path, as a Listing has them, with None for an empty folder. Links are followed.

    In a `source`, what no stage could use is passed over: bytecode, pipes, links that lead nowhere.
    """
    top = os.stat(path)
    if stat.S_ISREG(top.st_mode):
        return {"": top}
    if not stat.S_ISDIR(top.st_mode):
        raise OSError(errno.EINVAL, "Not a file or a folder", str(path))
    found: dict[str, os.stat_result | None] = {}
    pending = [("", frozenset([(top.st_dev, top.st_ino)]))]
    for prefix, above in pending:
        with os.scandir(os.path.join(path, prefix)) as entries:
            inside = [entry for entry in entries if not (source and entry.name == "__pycache__")]
        if prefix and not inside:
            found[prefix[:-1]] = None
        for entry in inside:
            if entry.is_file():
                found[prefix + entry.name] = entry.stat()
            elif entry.is_dir():
                identity = (entry.stat().st_dev, entry.stat().st_ino)
                if identity in above:
                    raise OSError(errno.ELOOP, "A link leads back to a folder that holds it", entry.path)
                pending.append((f"{prefix}{entry.name}/", above | {identity}))
            elif not source:
                raise OSError(errno.EINVAL, "Not a file or a folder", entry.path)
    return found


class Snapshot(NamedTuple):
    """A path as it was when it was hashed."""

    path: str
    ref: str
    listing: Listing
    stamps: dict[str, str]

    def still_holds(self, linked: Container[int]) -> bool:
        """False after any write, even one that was undone. `linked` has inodes known to be linked to."""
        try:
            found = {name: stamp(status) for name, status in scan(self.path, source=True).items() if status}
        except OSError:
            return self.ref == ABSENT
        if self.ref == ABSENT or found.keys() != self.stamps.keys():
            return False
        for name in (name for name, now in found.items() if now != self.stamps[name]):
            # A hard link, as installers and `ln` make, moves ctime though nothing was written.
            (*was, links_before, _), (*now, links, _) = self.stamps[name].split(), found[name].split()
            only_linked = was == now and (links != links_before or int(now[-1]) in linked)
            if not only_linked or hash_file(Path(self.path, name)) != sha256_of(self.listing[name]):
                return False
            self.stamps[name] = found[name]
        return True


class Hasher:
    """Hashes a file only if its size, times or inode have changed since it was last hashed."""

    def __init__(self, kept: Path) -> None:
        self._kept = kept
        saved = read_json(kept)
        self._known: dict[str, str] = saved["files"] if saved.get("version") == _VERSION else {}
        self._used: dict[str, str] = {}  # Path -> its sha256, then its stamp.
        self._changed = False

    def snapshot(self, path: str, *, source: bool = False) -> Snapshot:
        try:
            found = scan(path, source=source)
        except (FileNotFoundError, NotADirectoryError):
            return Snapshot(path, ABSENT, {}, {})
        listing, stamps = {}, {}
        for name, status in found.items():
            if status is None:
                listing[name] = EMPTY_FOLDER
                continue
            file = f"{path}/{name}" if name else path
            stamps[name] = now = stamp(status)
            known = self._known.get(file, "")
            if known[64:] != now:
                settle(status)
                known = self._known[file] = hash_file(file) + now
                self._changed = True
            self._used[file] = known
            listing[name] = file_ref(known[:64], status.st_mode)
        return Snapshot(path, ref_of(listing), listing, stamps)

    def note(self, folder: Path, moved_to: Path, files: Iterable[tuple[str, str]]) -> None:
        """Trust the caller for the refs of files that it has just written, and is about to move."""
        for name, ref in files:
            file = f"{moved_to}/{name}"
            self._known[file] = self._used[file] = sha256_of(ref) + stamp(os.stat(f"{folder}/{name}"))
            self._changed = True

    def save(self) -> None:
        if self._changed:
            known = {f: v for f, v in self._known.copy().items() if f in self._used or os.path.exists(f)}
            write_json(self._kept, {"version": _VERSION, "files": known})
