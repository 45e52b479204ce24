"""Calls a Python stage, in the process that was forked for it."""

import contextlib
import errno
import faulthandler
import gc
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from htpforge.api import Artifact, Context, OptionError
from htpforge.engine.execute.job import EVIDENCE, Given, Job, is_all_built_in
from htpforge.errors import BuildWarning, UserError
from htpforge.pipeline.model import dotted, option_at, with_option
from htpforge.pipeline.stage_types import describe_crash, load_function, load_stage_type

_PROGRESS_INTERVAL = 0.1


def _artifact(given: Given, root: Path) -> Artifact:
    files = {name: root / path for name, path in given["files"].items()}
    companions = {type_: _artifact(other, root) for type_, other in given["companions"].items()}
    return Artifact(files, given["axes"], given["stage"], companions)


def _call(job: Job, outputs: dict[str, str], root: Path, send: Callable[..., None]) -> None:
    last = 0.0

    def progress(label: str, done: int, total: int) -> None:
        nonlocal last
        if done in (0, total) or time.monotonic() - last > _PROGRESS_INTERVAL:
            last = time.monotonic()
            send(progress=[str(label)[:200], int(done), int(total)])

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, BuildWarning):
            send(warning=" ".join(str(message).split()))
        else:
            show_other(message, category, *place)

    show_other, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
    warnings.simplefilter("always", BuildWarning)
    type_ = load_stage_type(root, job["uses"])
    options = job["options"]
    for pointer in job["paths"]:
        options = with_option(options, pointer, root / option_at(options, pointer))
    for pointer in job["functions"]:
        try:
            options = with_option(options, pointer, load_function(root, option_at(options, pointer)))
        except UserError as error:
            raise OptionError(dotted(pointer), error.message, error.fix) from error
    names = [*type_.inputs, *job["inputs"]]
    artifacts = {name: [_artifact(one, root) for one in job["inputs"].get(name, ())] for name in names}
    paths = {name: Path(path) for name, path in outputs.items()}
    evidence, run = paths.pop(EVIDENCE, None), type_.run
    if job["step"] == "measure" and type_.measure:
        run, options = type_.measure, {name: v for name, v in options.items() if name not in type_.unmeasured}
        artifacts = {name: given for name, given in artifacts.items() if name not in type_.unmeasured}
    run(Context(artifacts, options, paths, job["provenance"], progress, evidence))


def run_stage(job: Job, outputs: dict[str, str], send: Callable[..., None]) -> int:
    """Run it with the current folder as the repo's root, and give the exit code."""
    root = Path(os.getcwd())
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        _call(job, outputs, root, send)
        return 0
    except UserError as error:
        place = f"with.{error.option}" if isinstance(error, OptionError) else ""
        send(error=[place, error.message, error.fix])
    except SystemExit as error:
        if not isinstance(error.code, int | None):
            send(error=["", str(error.code), ""])
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            send(os_error=[error.errno, error.strerror, str(error.filename or "") or None])
        else:
            send(error=["", f"the stage raised {describe_crash(error, root)}.", ""], crashed=True)
            traceback.print_exc()
    finally:
        if not is_all_built_in(job):
            gc.collect()  # The process ends abruptly: a file that a user left open must be flushed first.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
    return 1
