"""Qualcomm's `input_list.txt`: a sample a line, each input as `path` or `name:=path`."""

import io
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from htpforge.errors import UserError


@dataclass(frozen=True)
class Line:
    number: int
    entries: tuple[tuple[str | None, str], ...]  # (input name, path as written)


def is_input_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".txt"


def read_lines(path: Path) -> list[Line]:
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    lines = []
    for number, text in enumerate(io.StringIO(data.decode(encoding, "replace"), newline=None), 1):
        text = text.strip().replace("\\", "/")
        if not text or text[0] in "#%":  # These name the outputs to keep.
            continue
        try:
            words = shlex.split(text) if '"' in text else text.split()
        except ValueError:
            raise UserError(f"{path}:{number}: a quote is not closed.", "Close or remove it.") from None
        pairs = (word.rpartition(":=") for word in words)
        lines.append(Line(number, tuple((name or None, file) for name, _, file in pairs)))
    return lines


def candidates(listing: Path, written: str) -> list[Path]:
    """Where a listed file may be: relative to the list or, as for Qualcomm's tools, to the repo."""
    return [listing.parent / written, Path(written)]


def find_input_list(data: Path) -> Path | None:
    listing = data / "input_list.txt" if data.is_dir() else data
    return listing if is_input_list(listing) else None


def listed_files(data: Path) -> Iterator[Path]:
    """Every path that the list's samples may be read from."""
    if listing := find_input_list(data):
        for line in read_lines(listing):
            for _, written in line.entries:
                yield from candidates(listing, written)
