"""A job: all that it takes to run one task, as plain JSON, with every input named by its content."""

from typing import Any, TypedDict

from htpforge.api import MEASUREMENT
from htpforge.engine.keys.task_key import TaskKey, TaskKeys
from htpforge.engine.store.artifacts import WORK
from htpforge.pipeline.model import Code, Link, Piece, Pointer, with_option
from htpforge.pipeline.stage_types import built_in_types

JOB_VERSION = 1
EVIDENCE = ".evidence"
"""Among the scratch paths of a gate's second step, the folder for what it leaves when it fails."""


class Given(TypedDict):
    """An Artifact, with paths that start at the root unless they are absolute."""

    files: dict[str, str]
    axes: dict[str, str]
    stage: str
    companions: dict[str, "Given"]


class Job(TypedDict):
    version: int
    task: str
    key: str
    uses: str  # "" for a command.
    command: list[Piece]
    options: dict[str, Any]
    paths: list[Pointer]
    functions: list[Pointer]
    inputs: dict[str, list[Given]]
    outputs: dict[str, str]
    work: str  # The folder that holds all of `staged`.
    staged: dict[str, str]  # Path -> ref: outputs of other tasks, to be put there from the store.
    sources: dict[str, str]  # Path -> ref, or `absent`: what is read in place, code and tools included.
    needed: list[str]  # The folders in artifacts/ whose files are in the key.
    known_as: dict[str, str]  # Path -> what to call it in a message.
    code: list[Code]
    tools: dict[str, str]
    env: dict[str, str | None]  # None unsets a variable.
    provenance: dict[str, Any]
    timeout: float | None
    step: str  # Of a gate: "measure" or "judge". Otherwise "".


def make_job(key: TaskKey, keys: TaskKeys) -> Job:
    """Outputs of other tasks are put in a folder named after the key. So a command that writes out an
    input's path gives the same bytes wherever and whenever it runs."""
    task, plan, workspace = key.task, keys.plan, keys.sources.workspace
    work = f"{WORK}/{key.digest[:16]}"
    staged: dict[str, str] = {}
    known_as: dict[str, str] = {}

    def given(link: Link, folder: str) -> Given:
        producer = plan.tasks[link["task"]]
        files = {name: f"{folder}/{producer.outputs[name]}" for name in link["outputs"]}
        for name in link["outputs"] + link["beside"]:
            staged[f"{folder}/{producer.outputs[name]}"] = keys.ref(producer.name, name)
        known_as[f"{folder}/"] = f"{producer.folder}/"
        companions = {
            type_: given(other, f"{folder}+{index}")
            for index, (type_, other) in enumerate(link["companions"].items())
        }
        return {"files": files, "axes": link["axes"], "stage": link["stage"], "companions": companions}

    inputs = {
        name: [given(link, f"{work}/{name}" + f".{i}" * (len(links) > 1)) for i, link in enumerate(links)]
        for name, links in task.links.items()
    }
    for name, found in key.sources.items():
        inputs[name] = [{"files": {name: s.path}, "axes": {}, "stage": "", "companions": {}} for s in found]
        known_as |= {source.path: source.label for source in found if "://" in source.label}
    if key.measurement:
        staged[path := f"{work}/.{MEASUREMENT}"] = key.measurement
        inputs[MEASUREMENT] = [{"files": {MEASUREMENT: path}, "axes": {}, "stage": "", "companions": {}}]
    options = task.options
    for pointer, source in zip(task.paths, key.path_options, strict=True):
        options = with_option(options, pointer, source.path)
    return {
        "version": JOB_VERSION,
        "task": task.name,
        "key": key.digest,
        "uses": plan.stages[task.stage]["uses"],
        "command": task.command,
        "options": options,
        "paths": task.paths,
        "functions": task.functions,
        "inputs": inputs,
        "outputs": task.outputs,
        "work": work,
        "staged": staged,
        "sources": {workspace.shown(path): snapshot.ref for path, snapshot in key.read.items()},
        "needed": [plan.tasks[need].folder for need in task.needs if f"needs {need}" in key.facts],
        "known_as": known_as,
        "code": [plan.code[name] for name in task.code],
        "tools": key.tools,
        "env": key.env,
        "provenance": key.provenance,
        "timeout": task.timeout,
        "step": "measure" if key.measures else "judge" if key.measurement else "",
    }


def is_all_built_in(job: Job) -> bool:
    """Whether it runs no user's code. Then it declares its reads, edits no input, and closes its files."""
    return job["uses"] in built_in_types() and not job["functions"]
