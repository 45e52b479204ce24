"""pipeline.lock: what each task was last built from, and what it gave. `doit --locked` enforces it."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from htpforge import __version__
from htpforge.engine.keys.drift import CAUSES, Entry, drift, why_outputs_vary
from htpforge.engine.keys.task_key import TaskKey, TaskKeys, digest, recorded_outputs
from htpforge.engine.store.content import hash_file
from htpforge.engine.store.store import Outputs
from htpforge.errors import UserError
from htpforge.pipeline.files import write_json
from htpforge.pipeline.model import Task
from htpforge.portable import portable

LOCK = "pipeline.lock"
LOCK_VERSION = 1
_RENEW = f"If that is meant, run doit without --locked and commit {LOCK}."
_MAPS = ("options", "env", "tools", "sources", "inputs", "outputs")


class NewerLockError(UserError):
    """The lock must be left as it is."""


def read_lock(root: Path) -> dict[str, Entry]:
    """The entries, by task."""
    try:
        lock = json.loads((root / LOCK).read_bytes())
    except FileNotFoundError:
        raise UserError(
            f"There is no {LOCK}.", f"Run doit once without --locked, and commit {LOCK}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise _damaged(f"it is not JSON ({error})") from None
    version = lock.get("version") if isinstance(lock, dict) else None
    if isinstance(version, int) and version > LOCK_VERSION:
        message = f"{LOCK} has format version {version}, and this htpforge reads up to {LOCK_VERSION}."
        raise NewerLockError(message, "Upgrade htpforge.")
    if version != LOCK_VERSION or not isinstance(lock.get("tasks"), dict):
        raise _damaged("it lacks `version` or `tasks`")
    for name, entry in lock["tasks"].items():
        if not isinstance(entry, dict) or not all(isinstance(entry.get(part, {}), dict) for part in _MAPS):
            raise _damaged(f"the entry of {name} is malformed")
    return lock["tasks"]


def _damaged(cause: str) -> UserError:
    return UserError(
        f"{LOCK} is damaged: {cause}.", "Restore it from git, or run plain doit to write it anew."
    )


class Lock:
    """The lock during one run. It is either enforced or brought up to date, never both."""

    def __init__(self, root: Path, keys: TaskKeys, *, enforced: bool) -> None:
        self._root = root
        self._keys = keys
        self._locked = read_lock(root) if enforced else None

    def _entry(self, key: TaskKey) -> Entry:
        task = key.task
        found = self._keys.entry(task.name, observed=self._locked is None)
        code = {fact: value for fact, value in key.facts.items() if fact.startswith("code ")}
        own = {"htpforge": __version__} if code and not task.command else {}
        entry = {
            "uses": found["uses"],
            "options": portable(found["options"]),
            "env": task.env,  # As the pipeline has it: a value from the caller may be a secret.
            "tools": own | found["tools"],
            "code": code and digest(sorted(code.items())),
            **{part: found[part] for part in ("sources", "inputs", "outputs")},
        }
        return {part: value for part, value in entry.items() if value}

    def check_tasks(self, selected: Iterable[Task]) -> None:
        if self._locked is None:
            return
        lines = [f"{task.name} is not in the lock" for task in selected if task.name not in self._locked]
        lines += [
            f"{name} is not in the pipeline" for name in self._locked if name not in self._keys.plan.tasks
        ]
        if lines:
            raise UserError("\n  ".join([f"The pipeline has drifted from {LOCK}:", *lines]), _RENEW)

    def check_causes(self, key: TaskKey) -> None:
        if self._locked is None:
            return
        locked = self._locked[key.task.name]
        parts = [
            part for part in CAUSES if part != "code" or not key.task.command
        ]  # Its scripts are sources.
        if lines := drift(
            locked, self._keys.as_it_stands(locked, self._entry(key), key.env.get("PATH")), parts
        ):
            raise UserError("\n  ".join([f"it has drifted from {LOCK}:", *lines]), _RENEW)

    def check_outputs(self, key: TaskKey, outputs: Outputs) -> None:
        if self._locked is None:
            return
        locked, made = self._locked[key.task.name], recorded_outputs(key.task, outputs)
        if lines := drift(locked, {"outputs": made}, ["outputs"]):
            cause = why_outputs_vary(self._keys.plan.stages[key.task.stage])
            head = f"its outputs have drifted from {LOCK}, though its inputs and tools have not:"
            raise UserError("\n  ".join([head, *lines]), f"{cause}\n{_RENEW}")

    def update(self, selected: Iterable[Task], warn: Callable[[str], None]) -> None:
        """After a run in which all went well. Tasks that were not selected keep their entries."""
        keys, names = self._keys, [task.name for task in selected]
        if self._locked is not None or not all(name in keys.done for name in names):
            return
        # Making every entry would be a good part of a run with nothing to do.
        memory, path = keys.sources.memory, self._root / LOCK
        tasks = [keys.plan.tasks[name] for name in names]
        parts = [[keys.made[t.name].digest, keys.done[t.name], t.sources, t.options, t.env] for t in tasks]
        built = digest([list(keys.plan.tasks), names, parts])
        try:
            if path.is_file() and memory.lookups.get(LOCK) == [built, hash_file(path)]:
                return
            old = self._read_leniently(warn)
            entries = old | {name: self._entry(keys.made[name]) for name in names}
            new = {name: entries[name] for name in keys.plan.tasks if name in entries}
            if new != old:
                write_json(path, {"version": LOCK_VERSION, "tasks": new}, indent=2)
            memory.lookups[LOCK] = [built, hash_file(path)]
        except NewerLockError as error:
            warn(f"{error.message} It was left as it is.")
        except OSError as error:
            warn(f"{LOCK} could not be updated: {error.strerror}.")

    def _read_leniently(self, warn: Callable[[str], None]) -> dict[str, Entry]:
        try:
            return read_lock(self._root)
        except NewerLockError:
            raise
        except UserError as error:
            if (self._root / LOCK).exists():
                warn(f"{error.message} It was written anew.")
            return {}
