"""Says why a task is not up to date, from the facts of its last run and those of now."""

import json
from collections.abc import Iterator
from typing import Any

from htpforge.engine.keys.task_key import UNKNOWN, TaskKey, command_text
from htpforge.engine.store.store import NotStoredError, Store
from htpforge.errors import some

_UNSET = object()


def _shown(value: Any) -> str:
    if value is _UNSET:
        return "unset"
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _option(name: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        inner = [k for k in old | new if _differ(old.get(k, _UNSET), new.get(k, _UNSET))]
        for key in inner:
            yield from _option(f"{name}.{key}", old.get(key, _UNSET), new.get(key, _UNSET))
        if not inner:
            yield f"{name} reordered"
    else:
        yield f"{name} {_shown(old)} -> {_shown(new)}"


def _differ(old: Any, new: Any) -> bool:
    """As the key sees it: 1 is not true, and the order of a map counts."""
    return old is _UNSET or new is _UNSET or json.dumps(old) != json.dumps(new)


def _command(old: list[Any], new: list[Any]) -> str:
    before, after = command_text(old).split(), command_text(new).split()
    for end in (0, -1):
        while before and after and before[end] == after[end]:
            del before[end], after[end]
    detail = " -> ".join(_shown(" ".join(words)) for words in (before, after))
    return f"command changed ({detail})" if before or after else "command changed"


def _folder(old: str, new: dict[str, str], store: Store) -> str:
    try:
        before = store.listing(old)
    except NotStoredError:
        return ""
    groups = {
        "added": [name for name in new if name not in before],
        "removed": [name for name in before if name not in new],
        "edited": [name for name in new if before.get(name, new[name]) != new[name]],
    }
    return "; ".join(f"{verb} {some(sorted(names))}" for verb, names in groups.items() if names)


def _source(name: str, old: list[Any], new: list[Any], key: TaskKey, store: Store) -> Iterator[str]:
    if [label for label, _ in old] != [label for label, _ in new]:
        yield f"{name} {some([label for label, _ in old])} -> {some([label for label, _ in new])}"
        return
    found = key.sources.get(name) or key.path_options
    for (_, was), (_, ref) in zip(old, new, strict=True):
        if was != ref:
            source = next(s for s in found if s.snapshot.ref == ref)
            folders = was.endswith("/") and ref.endswith("/")
            detail = _folder(was, source.snapshot.listing, store) if folders else ""
            yield f"{source.label} changed" + (f" ({detail})" if detail else "")


def _change(fact: str, old: Any, new: Any, key: TaskKey, store: Store) -> Iterator[str]:
    kind, _, name = fact.partition(" ")
    if kind == "option":
        yield from _option(name, old, new)
    elif kind == "uses" or (kind == "output" and _UNSET not in (old, new)):
        yield f"{fact} {_shown(old)} -> {_shown(new)}"
    elif kind == "related" and _UNSET not in (old, new) and UNKNOWN not in (old, new):
        names = dict.fromkeys(entry[0] for entry in old + new if entry not in old or entry not in new)
        yield f"{some(list(names))} changed"
    elif _UNSET in (old, new):
        label = f"input {name}" if kind == "source" else fact
        yield f"{label} {'added' if old is _UNSET else 'removed'}"
    elif kind == "command":
        yield _command(old, new)
    elif kind == "source":
        yield from _source(name, old, new, key, store)
    elif kind == "tool" and not new.startswith("sha256:"):
        yield f"{name} {old} -> {new}"
    elif kind == "input":
        producers = list(dict.fromkeys(link["task"] for link in key.task.links[name]))
        yield f"input {name} changed (from {some(producers)})"
    elif kind == "needs":
        yield f"the outputs of {name} changed"
    elif kind == "provenance":
        yield f"the provenance of {some([n for n in old | new if old.get(n) != new.get(n)])} changed"
    else:
        yield f"{fact} changed"


def changes(before: dict[str, Any], key: TaskKey, store: Store, *, foreseen: bool = False) -> list[str]:
    """Each difference in a few words. `foreseen` leaves out what hangs on tasks that have yet to run."""
    found: list[str] = []
    code = []
    for fact in key.facts | before:
        old, new = before.get(fact, _UNSET), key.facts.get(fact, _UNSET)
        if not _differ(old, new):
            continue
        if foreseen and new is not _UNSET and (fact == "provenance" or f'"{UNKNOWN}"]' in json.dumps(new)):
            continue
        if fact.startswith("code "):
            code.append(fact[5:].removeprefix("./"))
        else:
            found += _change(fact, old, new, key, store)
    if code:
        found.append(f"code changed ({some(code)})")
    specific = [reason for reason in found if not reason.startswith("the provenance")]
    return list(dict.fromkeys(specific or found))
