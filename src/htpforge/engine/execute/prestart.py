"""A fork server that is started before there is a plan, so that its imports overlap the planning."""

import atexit
import os
import re
from collections.abc import Set
from pathlib import Path

from htpforge.engine.execute.client import ForkServer
from htpforge.engine.execute.preload import FIRST
from htpforge.pipeline.stage_types import built_in_types, module_of


def is_worth_it(pipeline: bytes) -> bool:
    """Whether the text seems to use a built-in stage type. A wrong guess costs only time."""
    return bool(re.search(rf"uses\W+({'|'.join(built_in_types())})\b".encode(), pipeline))


def likely_modules(pipeline: bytes) -> list[str]:
    """Of the stage types in the text. None beside a user's Python, whose modules their imports could hide."""
    names = dict.fromkeys(name.decode() for name in re.findall(rb"\buses\W+([\w.-]+)", pipeline))
    is_plain = b".py" not in pipeline and names.keys() <= set(built_in_types())
    return [module_of(name)[0] for name in names] if is_plain else []


class PrestartedServer:
    """The server shares the descriptor `folder`, so a lock that is taken on it later is the server's too."""

    def __init__(self, root: Path, pipeline: bytes) -> None:
        self.folder = os.open(root, os.O_RDONLY)
        self._server: ForkServer | None = ForkServer(root, [self.folder], likely_modules(pipeline))
        atexit.register(self.cancel)  # The plan or the command line may yet be refused.

    def take(self, libraries: Set[str]) -> ForkServer | None:
        """The fork server, once, and only for a stage that needs what it has imported."""
        if not libraries >= FIRST:
            return None
        server, self._server = self._server, None
        return server

    def cancel(self) -> None:
        """End the fork server unless it was taken. It has run nothing, so it has nothing to clean up."""
        if server := self.take(FIRST):
            server.process.kill()
            server.dismiss()
            server.process.wait()
