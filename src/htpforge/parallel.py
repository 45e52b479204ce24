"""Work on several samples at once, with the results of working on them in turn."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 4  # Each holds a sample's memory, and more would mostly wait for the interpreter.
_MOST_BYTES = 256 << 20

READING_NUMPY = threading.Lock()
"""numpy parses a file's header with `ast`, which in Python 3.11 can fail if two threads are in it."""


def thread_count(bytes_each: int) -> int:
    """One for each core that this process may use, or fewer if together they would hold much memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, _MOST_THREADS, _MOST_BYTES // max(bytes_each, 1)))


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, slack: int = 0
) -> Iterator[Result]:
    """As `map`: results and errors come in the items' order. It runs only a few items ahead of its reader.

    With `slack`, so many more results may wait, so that one slow item does not leave the other threads idle.
    """
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads + slack:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
