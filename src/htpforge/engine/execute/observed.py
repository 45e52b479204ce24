"""What a job's tracer is told to look at, and the reads that its report comes to."""

import os
from pathlib import Path
from typing import Any

import htpforge
import htpforge.schemas
import htpforge.stages
from htpforge.engine.execute.accesses import Scope
from htpforge.engine.execute.job import Job, is_all_built_in
from htpforge.engine.keys.reads import CHANGING, UNOBSERVED, ReadChecker
from htpforge.engine.store.artifacts import WORK
from htpforge.engine.store.store import Reads
from htpforge.errors import some
from htpforge.pipeline.files import signature
from htpforge.pipeline.model import ARTIFACTS, folder_of

NOT_OBSERVED = (
    "the files that stages read cannot all be observed here, so an edit to a script or an undeclared file "
    "may go unnoticed. List those under `tools`."
)
_OURS = [folder for package in (htpforge, htpforge.schemas, htpforge.stages) for folder in package.__path__]


def scope_of(job: Job, root: Path, store: Path, shell: str) -> Scope:
    ignored = [os.path.realpath(store), WORK, folder_of(job["task"]), f"{ARTIFACTS}/last-run.json"]
    return {
        "root": str(root),
        "declared": list(job["sources"]),
        "ignored": [*ignored, "pipeline.lock", *_OURS, *job["needed"]],
        "search": job["env"].get("PATH"),
        "command": shell,
    }


def _is_untouched(path: str, stamp: str) -> bool:
    """A hard link moves ctime, though nothing was written."""
    (*was, links_before, _), now = stamp.split() or ["", ""], signature(path) or ""
    return now == stamp or (now.split()[:3] == was and now.split()[3] != links_before)


def reads_of(seen: dict[str, Any], job: Job, checker: ReadChecker) -> tuple[Reads, list[str]]:
    """With the warnings about them."""
    if not seen:
        return ({}, []) if is_all_built_in(job) else ({UNOBSERVED: ""}, [NOT_OBSERVED])
    checker.forget()
    reads = seen["reads"]
    for name, before in seen["amended"].items():
        reads.setdefault(f"file {name}", "|".join(dict.fromkeys([before, checker.state(f"file {name}")])))
    for name, stamp in seen["stamps"].items():
        ref = checker.state(f"file {name}")
        reads[f"file {name}"] = ref if _is_untouched(os.path.join(checker.root, name), stamp) else CHANGING
    for name in seen["programs"]:
        reads[f"program {name}"] = checker.state(f"program {name}", job["env"].get("PATH"))
    warnings = [NOT_OBSERVED] * seen["missed"]
    unsteady = [read for read, state in reads.items() if state == CHANGING]
    unsteady += checker.differing({r: state for r, state in reads.items() if r.startswith("file ")}, None)
    if names := list(dict.fromkeys(read.partition(" ")[2] for read in unsteady)):
        warnings.append(f"{some(names)} changed while it ran, so it will run again.")
    return dict(sorted(reads.items())), warnings
