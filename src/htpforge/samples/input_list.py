"""Qualcomm's `input_list.txt`: a sample a line, each input as `path` or `name:=path`."""

import contextlib
import io
import os
import re
import shlex
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from htpforge.errors import UserError
from htpforge.sources.lfs import refuse_lfs_pointer


@dataclass(frozen=True)
class Line:
    number: int
    entries: tuple[tuple[str | None, str], ...]  # (input name, path as written)
    joined: tuple[tuple[str | None, str], ...]  # The same, if spaces belong to the paths.


def is_input_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".txt"


def read_lines(path: Path) -> list[Line]:
    refuse_lfs_pointer(path)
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
        joined = words if '"' in text else re.split(r"\s+(?=\S+:=)", text)
        lines.append(Line(number, _entries(words), _entries(joined)))
    return lines


def _entries(words: list[str]) -> tuple[tuple[str | None, str], ...]:
    return tuple((name or None, file) for name, _, file in (word.rpartition(":=") for word in words))


def candidates(listing: Path, written: str, data: Path) -> list[Path]:
    """Where a listed file may be: relative to the list, to the folder given or, as for Qualcomm's tools,
    to the repo. Linux and macOS save an accented name differently."""
    spellings = [written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))]
    folders = [listing.parent, *([data] if data.is_dir() else []), Path()]
    return list(dict.fromkeys(folder / spelling for folder in folders for spelling in spellings))


def find_input_list(data: Path) -> Path | None:
    """In a folder, or in the one folder that is all that it holds, as an archive's top folder is."""
    if data.is_dir():
        inside = [path for path in data.iterdir() if path.name[0] != "." and path.name != "__MACOSX"]
        is_wrapper = len(inside) == 1 and inside[0].is_dir() and not inside[0].is_symlink()
        return find_input_list(inside[0] if is_wrapper else data / "input_list.txt")
    return data if is_input_list(data) else None


def listed_files(data: Path) -> Iterator[Path]:
    """Every path that the list's samples may be read from.

    Text that does not parse, or whose first line names no file, is a language model's, or else fails the
    stage.
    """
    if listing := find_input_list(data):
        with contextlib.suppress(UserError):
            for number, line in enumerate(read_lines(listing)):
                names = dict.fromkeys(written for _, written in line.entries + line.joined)
                paths = [
                    path for name in names for path in candidates(listing, name, data) if _can_be_a_file(path)
                ]
                yield from paths
                if not number and not any(map(os.path.isfile, paths)):
                    return


def _can_be_a_file(path: Path) -> bool:
    """A piece of a path with spaces may be anything."""
    is_short = all(len(os.fsencode(part)) < 256 for part in path.parts)
    return is_short and "\0" not in str(path) and not os.path.isdir(path)
