"""Unpacking tar and zip archives, never outside their folder and never past a size limit."""

import contextlib
import lzma
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from htpforge.errors import UserError
from htpforge.sources.lfs import refuse_lfs_pointer

MAX_BYTES = 8 * 2**30
MAX_MEMBERS = 200_000
ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    is_folder: bool
    open: Callable[[], IO[bytes] | None] | None  # None for a link, a device or an encrypted file


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(ENDINGS)


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """The path itself or, for an archive, a temporary folder with its contents."""
    if not is_archive(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="htpforge-") as folder:
        unpack(path, Path(folder))
        yield Path(folder)


def unpack(archive: Path, destination: Path, *, max_bytes: int = MAX_BYTES) -> None:
    """Write an archive's plain files under `destination`."""
    is_zip = archive.name.lower().endswith(".zip")
    total = 0
    refuse_lfs_pointer(archive)
    try:
        for count, member in enumerate(_zip_members(archive) if is_zip else _tar_members(archive), 1):
            total += member.size
            if total > max_bytes or count > MAX_MEMBERS:
                raise UserError(
                    f"{archive}: it unpacks to more than {max_bytes:,} bytes or {MAX_MEMBERS:,} files.",
                    "If you trust it, unpack it yourself and give the folder.",
                )
            _extract(archive, member, destination)
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault; gzip's and bzip2's carry no code.
            raise
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else type(error).__name__
        raise UserError(
            f"{archive}: it is damaged, cut short or no archive ({cause}).", "Download or pack it again."
        ) from None


def _extract(archive: Path, member: _Member, destination: Path) -> None:
    def refuse(cause: str) -> UserError:
        return UserError(f"{archive}: {member.name!r} {cause}.", "Pack plain files, with relative names.")

    relative = PurePosixPath(member.name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or ":" in "".join(relative.parts[:1])[:2]:
        raise refuse("would land outside the archive's folder")
    if member.is_folder:
        return
    content = member.open() if member.open else None
    if content is None:
        raise refuse("is a link, a device or an encrypted file")
    target = destination / relative
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with content, target.open("wb") as file:
            shutil.copyfileobj(content, file)
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise refuse("is both a file and a folder") from None


def _tar_members(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            opener = partial(archive.extractfile, info) if info.isfile() else None
            yield _Member(info.name, info.size, info.isdir(), opener)


def _zip_members(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            plain = not stat.S_ISLNK(info.external_attr >> 16) and not info.flag_bits & 1
            opener = partial(archive.open, info) if plain else None
            yield _Member(info.filename, info.file_size, info.is_dir(), opener)
