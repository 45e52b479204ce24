"""The build's end of a fork server. It imports little, so that a server can be started first of all."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from htpforge.allocator import NO_THREAD_CACHE
from htpforge.api import Progress
from htpforge.engine.execute.blas import common_kernels
from htpforge.engine.store.locks import BUILDING

# Outputs must not depend on the number of cores, the hash seed, the locale or the time zone.
STAGE_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "LC_ALL": "C.UTF-8",
    "TZ": "UTC",
    **common_kernels(),
}


class ForkServer:
    def __init__(self, root: Path, held: list[int], ahead: list[str] | None = None) -> None:
        """With `ahead`, it starts its imports at once: the libraries, then those of these stage modules."""
        module = "htpforge.engine.execute.forkserver"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-X", "utf8", "-m", module, json.dumps([held, ahead])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=root,
            env=NO_THREAD_CACHE | os.environ | STAGE_ENVIRONMENT | {BUILDING: str(root), "PWD": str(root)},
            pass_fds=held,
            start_new_session=True,  # Out of reach of what kills the build, so that it can clean up.
        )

    def send(self, order: dict[str, Any]) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError, ValueError):
            self.process.stdin.write(json.dumps(order).encode() + b"\n")
            self.process.stdin.flush()

    def run(self, order: dict[str, Any], progress: Progress) -> dict[str, Any]:
        """All events of one stage, merged. There is no `exit` if the fork server itself has died."""
        assert self.process.stdout
        told: dict[str, Any] = {"warnings": {}}
        self.send(order)
        for line in self.process.stdout:
            with contextlib.suppress(ValueError):
                told |= json.loads(line)
            if "progress" in told:
                progress(*told.pop("progress"))
            if "warning" in told:
                told["warnings"][told.pop("warning")] = None
            if "exit" in told:
                return told
        if "started" in told and self.process.wait() != 0:
            with contextlib.suppress(OSError):
                os.killpg(told["started"], signal.SIGKILL)
        return told

    def dismiss(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):
            self.process.stdin.close()
