"""Hands out places to run: the free threads of Dask's workers, and a few on this machine.

Dask is not left to choose, since it cannot know which workers have the right toolchain, and it would queue
a long stage behind another while a worker idles.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

POLL = 0.5  # Seconds between two questions to the scheduler.


class Worker(NamedTuple):
    address: str
    name: str
    threads: int  # Less those that other builds are using.

    def __str__(self) -> str:
        return self.address if self.name == self.address else f"{self.name} ({self.address})"


Choose = Callable[[list[Worker]], list[Worker] | None]
"""Which of the present workers a task would take, or None for this machine. It may raise."""


class SlotPool:
    def __init__(self, look: Callable[[], list[Worker]], local: int) -> None:
        self._look = look
        self._local = local
        self._workers: list[Worker] = []
        self._looked = -POLL
        self._taken: Counter[Worker | None] = Counter()
        self._waiting: dict[int, set[str | None]] = {}  # By rank: the addresses that it would take.
        self._changed = threading.Condition()

    def workers(self) -> list[Worker]:
        with self._changed:
            if time.monotonic() - self._looked >= POLL:
                self._workers = self._look()
                self._looked = time.monotonic()
            return self._workers

    def _free(self, worker: Worker | None) -> int:
        if worker is None:
            return self._local - self._taken[None]
        return worker.threads - sum(n for w, n in self._taken.items() if w and w.address == worker.address)

    def _is_first(self, rank: int, address: str | None) -> bool:
        return not any(other < rank and address in wanted for other, wanted in self._waiting.items())

    def take(self, rank: int, choose: Choose) -> Worker | None:
        """Wait for a place. Of the tasks that want one, that of the lowest rank gets it."""
        with self._changed:
            try:
                while True:
                    chosen = choose(self.workers())
                    places: dict[str | None, Worker | None]
                    places = {None: None} if chosen is None else {w.address: w for w in chosen}
                    self._waiting[rank] = set(places)
                    first_for = [w for at, w in places.items() if self._is_first(rank, at)]
                    if free := [worker for worker in first_for if self._free(worker) > 0]:
                        self._taken[place := max(free, key=self._free)] += 1
                        return place
                    self._changed.wait(POLL if first_for or not places else 4 * POLL)
            finally:
                self._waiting.pop(rank, None)
                self._changed.notify_all()

    def give_back(self, place: Worker | None) -> None:
        with self._changed:
            self._taken -= Counter([place])
            self._changed.notify_all()

    @contextlib.contextmanager
    def slot(self, rank: int, choose: Choose) -> Iterator["Slot"]:
        slot = Slot(self, rank, choose)
        try:
            yield slot
        finally:
            slot.leave()


class Slot:
    """A task's place: a worker, or None for this machine."""

    def __init__(self, slots: SlotPool, rank: int, choose: Choose) -> None:
        self._slots, self._rank, self._choose = slots, rank, choose
        self._held = False
        self.move()

    def move(self, *, home: bool = False) -> None:
        """Wait for another place, or with `home` for one on this machine."""
        self.leave()
        self.worker = self._slots.take(self._rank, (lambda workers: None) if home else self._choose)
        self._held = True

    def leave(self) -> None:
        if self._held:
            self._held = False
            self._slots.give_back(self.worker)
