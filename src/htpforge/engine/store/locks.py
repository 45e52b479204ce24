"""Locks between processes. The kernel drops them when their holder dies, however it dies."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

BUILDING = "HTPFORGE_BUILDING"
"""Tells a stage's processes which repo is locked, so that a doit among them does not wait for ever."""


def _take(descriptor: int, kind: int, on_wait: Callable[[], None] | None) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        if on_wait is None:
            raise
        on_wait()
        fcntl.flock(descriptor, kind)


@contextlib.contextmanager
def lock_on(
    path: Path, on_wait: Callable[[], None], *, shared: bool = False, descriptor: int | None = None
) -> Iterator[int]:
    """Lock a folder, or a file that stays. A child that inherits the descriptor holds the lock too.

    If the path is open already, give its `descriptor`. It is closed at the end.
    """
    if descriptor is None:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _take(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, on_wait)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def named_lock(path: Path, on_wait: Callable[[], None] | None) -> Iterator[None]:
    """A lock whose file is there only while it is held. Without `on_wait`, BlockingIOError if it is."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _take(descriptor, fcntl.LOCK_EX, on_wait)
            if os.fstat(descriptor).st_nlink:  # Else the last holder has removed it: lock the next file.
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        finally:
            os.close(descriptor)
