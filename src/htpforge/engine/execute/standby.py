"""The process of a built-in stage, forked while the stage before it runs, so that it can warm up."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

Order = dict[str, Any]
Fork = Callable[[Callable[[], int]], int]
"""Runs a function in a new process, and gives that one's id."""


class Standby:
    """It calls the `warm_up` of the stage's module, then waits for an order, or for its pipe to end."""

    def __init__(self, stage: str, fork: Fork, run: Callable[[Order], int]) -> None:
        reading, self._orders = os.pipe()
        self.stage = stage

        def stand_by() -> int:
            os.close(self._orders)
            with contextlib.suppress(Exception):  # The stage will meet the same trouble, and explain it.
                sys.modules[stage].warm_up()
            with open(reading, "rb") as orders:
                line = orders.readline()
            return run(json.loads(line)) if line.endswith(b"\n") else 0

        self.pid = fork(stand_by)
        os.close(reading)

    def wake(self, order: Order) -> bool:
        """False if it has died."""
        try:
            with open(self._orders, "wb") as orders:
                orders.write(json.dumps(order).encode() + b"\n")
        except BrokenPipeError:
            return False
        return True

    def dismiss(self) -> None:
        os.close(self._orders)
