"""A checkout without Git LFS has a short text in the place of each large file."""

import contextlib
from pathlib import Path

from htpforge.errors import UserError

_START = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, shown: object = None) -> None:
    """A file that cannot be read is left to its reader."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(_START)) == _START:
            raise UserError(
                f"{shown or path} is a Git LFS pointer, not the file itself.",
                "Run `git lfs install && git lfs pull`.",
            )
