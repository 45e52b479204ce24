"""How the processes of a stage end."""

import contextlib
import ctypes
import os
import signal
import sys

_CLONE_VM, _CLONE_UNTRACED = 0x100, 0x800000
_STACK = ctypes.create_string_buffer(1 << 14)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
            if int(status.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(pid))
    return found


def kill_children() -> None:
    """Descendants that left a stage's process group become our children as their parents die."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in _children():
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)
                os.waitpid(-1, 0)


def reap_children() -> None:
    """Those that have ended."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def leave_memory_behind() -> None:
    """For a process that is about to end. Its parent would wait while the kernel frees its pages.

    They pass to a new process of its group, which sleeps for a second unless that group is killed first.
    """
    if sys.platform == "linux":
        libc, top = ctypes.CDLL(None), ctypes.c_void_p(ctypes.addressof(_STACK) + len(_STACK))
        libc.clone(libc.sleep, top, _CLONE_VM | _CLONE_UNTRACED | signal.SIGCHLD, ctypes.c_void_p(1))
