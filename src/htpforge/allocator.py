"""Has glibc keep freed memory for reuse.

By default it hands large blocks back to the kernel, and the next tensor of that size is faulted in page by
page. The limits below are the highest that glibc would move to by itself. The heap also grows in
large steps, which spares calls to the kernel.
"""

import contextlib
import ctypes
import sys

_LARGEST_REUSED_BLOCK = 32 << 20
_MOST_KEPT = 64 << 20
_GROWTH = 16 << 20
_RESERVE = 48 << 20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MADV_POPULATE_WRITE = 23


NO_THREAD_CACHE = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
"""For a new process. That cache holds on to the scraps round each aligned tensor, so that a freed tensor's
place is too small for the next of its size. A walk through a net would take three times the memory.

Huge pages are not asked for: in a virtual machine, fresh ones cost more than they save.
"""


def keep_freed_memory() -> None:
    """For this process and its forks, but not for the programs that they start."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # Not every C library has it.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
            mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
            mallopt(_M_TOP_PAD, _GROWTH)


def reserve_heap(*, fault_in: bool) -> None:
    """Grow the heap at once. `fault_in` spares later page faults, and moves nothing that malloc hands out."""
    with contextlib.suppress(AttributeError):
        libc, size = ctypes.CDLL(None), ctypes.c_size_t
        libc.sbrk.restype = libc.malloc.restype = size
        start = libc.sbrk(0)
        libc.mallopt(_M_TOP_PAD, _RESERVE)
        libc.free(size(libc.malloc(1 << 20)))  # More than a young heap has left.
        libc.mallopt(_M_TOP_PAD, _GROWTH)
        libc.madvise(size(start), size(_RESERVE * fault_in), _MADV_POPULATE_WRITE)
