"""A keeper that is started before there is a plan, so that it does its imports while the plan is made."""

import atexit
import os
import re
from collections.abc import Set
from pathlib import Path

from htpforge.engine.execute.executor import Keeper
from htpforge.pipeline.stage_types import built_in_types

_LIBRARIES = frozenset({"numpy", "onnx"})


def is_worth_it(pipeline: bytes) -> bool:
    """Whether the text seems to use a built-in stage type. A wrong guess costs only time."""
    return bool(re.search(rf"uses\W+({'|'.join(built_in_types())})\b".encode(), pipeline))


class HeadStart:
    """The keeper shares the descriptor `folder`, so a lock that is taken on it later is the keeper's too."""

    def __init__(self, root: Path) -> None:
        self.folder = os.open(root, os.O_RDONLY)
        self._keeper: Keeper | None = Keeper(root, [self.folder])
        atexit.register(self.cancel)  # The plan or the command line may yet be refused.
        self._keeper.send({"libraries": sorted(_LIBRARIES)})

    def take(self, libraries: Set[str]) -> Keeper | None:
        """The keeper, once, and only for a stage that needs what it has imported."""
        if not libraries >= _LIBRARIES:
            return None
        keeper, self._keeper = self._keeper, None
        return keeper

    def cancel(self) -> None:
        """End the keeper unless it was taken. It has run nothing, so it has nothing to clean up."""
        if keeper := self.take(_LIBRARIES):
            keeper.process.kill()
            keeper.dismiss()
            keeper.process.wait()
