"""Run a language model's bundle through Qualcomm's libGenie, on the emulator."""

import codecs
import contextlib
import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from htpforge.errors import UserError
from htpforge.qnn.sdk import genie, library
from htpforge.qnn.sdk.process import describe_exit, library_environment, reasons_in


def generate(
    folder: Path, config: Mapping[str, Any], prompt: str | Sequence[int], most: int
) -> Iterator[str]:
    """The answer in pieces: text for text, and for tokens one on each line.

    The config's paths start at `folder`.
    """
    libraries, dialog = library.find_libraries(), copy.deepcopy(config["dialog"])
    if not (libraries / "libGenie.so").is_file():
        raise UserError(f"{libraries} has no libGenie.so.", f"Upgrade {library.WHEEL}.")
    dialog["max-num-tokens"], dialog["engine"]["n-threads"] = most, 0
    dialog["engine"]["backend"]["QnnHtp"] |= {
        "use-mmap": False,
        "poll": False,
        "cpu-mask": "0x0",
    }  # A phone's.
    start = "import runpy, sys; runpy.run_path(sys.argv[1])['answer'](sys.argv[2])"
    command = [sys.executable, "-I", "-S", "-c", start, genie.__file__, str(libraries)]
    pipe, decoder = subprocess.PIPE, codecs.getincrementaldecoder("utf-8")("replace")
    environment = library_environment(libraries, compiles=False)
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=log, cwd=folder, env=environment
        ) as process,
    ):
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(json.dumps({"config": {"dialog": dialog}, "prompt": prompt}).encode())
            while data := process.stdout.read(4096):
                yield decoder.decode(data)
            status = process.wait()
        finally:
            process.kill()
        if status == genie.CONTEXT_FULL:
            print("\nThe context is full.", file=sys.stderr)
        elif status:
            log.seek(0)
            reasons = reasons_in(log.read().decode(errors="replace").splitlines()[-30:])
            raise UserError(
                f"Genie failed ({describe_exit(status)}):\n{reasons}",
                f"Use the release of {library.WHEEL} that built the bundle.",
            )
