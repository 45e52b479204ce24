"""A fork server that is started before there is a plan, so that its imports overlap the planning."""

import atexit
import os
import re
from collections.abc import Set
from pathlib import Path

from htpforge.engine.execute.executor import ForkServer
from htpforge.pipeline.stage_types import built_in_types

_LIBRARIES = frozenset({"numpy", "onnx"})


def is_worth_it(pipeline: bytes) -> bool:
    """Whether the text seems to use a built-in stage type. A wrong guess costs only time."""
    return bool(re.search(rf"uses\W+({'|'.join(built_in_types())})\b".encode(), pipeline))


class PrestartedServer:
    """The server shares the descriptor `folder`, so a lock that is taken on it later is the server's too."""

    def __init__(self, root: Path) -> None:
        self.folder = os.open(root, os.O_RDONLY)
        self._server: ForkServer | None = ForkServer(root, [self.folder])
        atexit.register(self.cancel)  # The plan or the command line may yet be refused.
        self._server.send({"libraries": sorted(_LIBRARIES)})

    def take(self, libraries: Set[str]) -> ForkServer | None:
        """The fork server, once, and only for a stage that needs what it has imported."""
        if not libraries >= _LIBRARIES:
            return None
        server, self._server = self._server, None
        return server

    def cancel(self) -> None:
        """End the fork server unless it was taken. It has run nothing, so it has nothing to clean up."""
        if server := self.take(_LIBRARIES):
            server.process.kill()
            server.dismiss()
            server.process.wait()
