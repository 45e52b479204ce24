"""A `.tar.gz` whose bytes depend on its members' names and contents, and on nothing else.

The gzip layer stores without compressing, since zlib and zlib-ng compress the same data differently. Its
comment is a seal: the sha256 of all that follows, which covers the bytes that no member's checksum does.
"""

import hashlib
import io
import struct
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, Literal

_HEADER = b"\x1f\x8b\x08\x10\x00\x00\x00\x00\x00\xff"  # deflate, a comment, no time, no operating system
_SEAL_PREFIX = b"htpforge sha256="
_BLOCK = 0xFFFF


def write_archive(path: Path, members: Mapping[str, Path | bytes]) -> None:
    """Write the members in the order given."""
    with path.open("w+b") as file:
        start = file.write(_sealed_header("0" * 64))
        stream = _StoredDeflate(file)
        with tarfile.open(fileobj=stream, mode="w|", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
            for name, content in members.items():
                with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
                    member = tarfile.TarInfo(name)  # mode 644, owner 0, time 0
                    member.size = source.seek(0, io.SEEK_END)
                    source.seek(0)
                    archive.addfile(member, source)
        stream.finish()
        file.seek(start)
        header = _sealed_header(hashlib.file_digest(file, "sha256").hexdigest())
        file.seek(0)
        file.write(header)


def read_seal(path: Path) -> Literal["intact", "broken", "absent"]:
    """An archive that another tool packed has no seal."""
    with path.open("rb") as file:
        header = file.read(len(_sealed_header("0" * 64)))
        if not header.startswith(_HEADER) and not header[len(_HEADER) :].startswith(_SEAL_PREFIX):
            return "absent"
        expected = _sealed_header(hashlib.file_digest(file, "sha256").hexdigest())
    return "intact" if header == expected else "broken"


def _sealed_header(digest: str) -> bytes:
    return _HEADER + _SEAL_PREFIX + digest.encode() + b"\0"


class _StoredDeflate(io.BytesIO):
    """Passes what is written on to a file as full stored blocks (RFC 1951), however it was cut up."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pending = bytearray()
        self._crc = self._size = 0

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._crc, self._size = zlib.crc32(data, self._crc), self._size + len(data)
        self._pending += data
        while len(self._pending) > _BLOCK:
            self._emit(_BLOCK, last=False)
        return len(data)

    def finish(self) -> None:
        self._emit(len(self._pending), last=True)
        self._file.write(struct.pack("<II", self._crc, self._size % 2**32))

    def _emit(self, size: int, *, last: bool) -> None:
        self._file.write(struct.pack("<BHH", last, size, size ^ 0xFFFF) + self._pending[:size])
        del self._pending[:size]
