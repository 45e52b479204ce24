"""Outputs that a repo keeps under frozen/, so that every CPU goes on from the same bytes.

A frozen task does not run: its outputs are copied. Beside them, frozen.json says what they were made from,
in terms that hold on any machine and with any tool version. If that changes, the build stops.
"""

from typing import TYPE_CHECKING, Any

from htpforge.engine.keys.drift import Entry, drift
from htpforge.engine.store.content import EMPTY_FILE, sha256_of
from htpforge.engine.store.store import warnings_in
from htpforge.errors import UserError
from htpforge.pipeline.files import read_json
from htpforge.pipeline.model import ARTIFACTS, Task
from htpforge.portable import portable

if TYPE_CHECKING:
    from htpforge.engine.keys.task_key import TaskKey, TaskKeys

FROZEN = "frozen"
RECORD = "frozen.json"
FROZEN_VERSION = 1
_PARTS = ("uses", "needs", "options", "sources", "outputs")


def folder_of(task: Task) -> str:
    return FROZEN + task.folder.removeprefix(ARTIFACTS)


def origin(key: "TaskKey", keys: "TaskKeys", *, observed: bool = True) -> dict[str, Entry]:
    """What a task's outputs are made from: the task and all upstream of it."""
    found = {}
    for other in keys.plan.upstream([key.task.name]):
        entry = keys.entry(other.name, key if other is key.task else None, observed=observed)
        entry |= {"options": portable(entry["options"]), "needs": sorted(entry["needs"])}
        if keys.plan.stages[other.stage]["predictable"]:
            del entry["outputs"]
        found[other.name] = {part: entry[part] for part in _PARTS if entry.get(part)}
    return found


def thaw(key: "TaskKey", keys: "TaskKeys") -> None:
    """If the task is frozen, make its key that of the frozen files."""
    task, root = key.task, keys.sources.workspace.root
    folder = folder_of(task)
    if not (root / folder).is_dir():
        return
    fix = f"Undo that. Or delete {folder}, run doit to build it again, and then `htpforge freeze`."
    record = read_json(root / folder / RECORD)
    version, made_from, outputs = record.get("version"), record.get("made_from"), record.get("outputs")
    if isinstance(version, int) and version > FROZEN_VERSION:
        message = (
            f"{folder}/{RECORD} has format version {version}; this htpforge reads up to {FROZEN_VERSION}."
        )
        raise UserError(message, "Upgrade htpforge.")
    if not (
        isinstance(outputs, dict) and isinstance(made_from, dict) and all(map(_is_entry, made_from.values()))
    ):
        raise UserError(f"{folder}/{RECORD} is missing or damaged.", fix)
    if lines := _changes(made_from, origin(key, keys, observed=False), keys):
        raise UserError("\n  ".join([f"the result in {folder} is out of date:", *lines]), fix)

    key.facts = {fact: value for fact, value in key.facts.items() if fact.startswith(("uses", "output "))}
    key.tools, key.warnings = {}, warnings_in(record)
    key.frozen = dict.fromkeys(task.outputs, "")  # An output that the record predates counts as empty.
    for name, file in task.outputs.items():
        if outputs and outputs.get(name, EMPTY_FILE) == EMPTY_FILE and not (root / folder / file).exists():
            continue
        snapshot = keys.sources.snapshot(path := f"{folder}/{file}")
        if sha256_of(snapshot.ref) != outputs.get(name):
            raise UserError(f"{path} is missing or was edited (with Git LFS, run `git lfs pull`).", fix)
        key.facts[f"frozen {file}"] = key.related[path] = key.note(snapshot)
        key.frozen[name] = snapshot.path


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(p, {}), dict) for p in ("options", "outputs"))


def _changes(old: dict[str, Entry], new: dict[str, Entry], keys: "TaskKeys") -> list[str]:
    lines = []
    for name, entry in new.items():
        if name not in old:
            lines.append(f"{name} was not upstream of it")
        elif entry != old[name]:
            # `htpforge status` looks ahead, to before the outputs of other stages are known.
            parts = [part for part in _PARTS if part != "outputs" or name in keys.done]
            # An option or an output that is newer than the record is no change while it is default or empty.
            defaults = keys.plan.stages[keys.plan.tasks[name].stage]["defaults"]
            empty = {output: ref for output, ref in entry.get("outputs", {}).items() if ref == EMPTY_FILE}
            gained = {"options": defaults, "outputs": empty}
            before = old[name] | {part: added | old[name].get(part, {}) for part, added in gained.items()}
            lines += [f"{name}: {line}" for line in drift(before, keys.as_it_stands(before, entry), parts)]
    return lines
