"""What differs between two releases, by topic."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from htpforge.qnn.latency import basis
from htpforge.release import provenance, wording
from htpforge.release.bundle import Manifest

Facts = Iterator[tuple[str, Any]]
NOT_COMPARED = "Not compared"


def differences(old: Manifest, new: Manifest) -> dict[str, list[str]]:
    """Lines for each topic that has any. Binaries are compared where both releases have them."""
    renamed = _renamed(old, new)
    before, after = _graphs(old, renamed), _graphs(new, {})
    shared = [name for name in before if name in after]

    def compare(facts: Callable[[Manifest], Facts]) -> list[str]:
        return _changes(dict(facts(old)), dict(facts(new)))

    def compare_graphs(facts: Callable[[wording.Entry, wording.Entry], Facts]) -> list[str]:
        changes = {name: _changes(dict(facts(*before[name])), dict(facts(*after[name]))) for name in shared}
        return [f"{name}: {line}" for name, lines in changes.items() for line in lines]

    found = {
        "Release": compare(lambda manifest: ((key, manifest[key]) for key in ("name", "version"))),
        "Binaries": [f"renamed {was} to {now}" for was, now in renamed.items()]
        + [f"removed {name}" for name in before if name not in after]
        + [f"added {name}" for name in after if name not in before]
        + compare_graphs(_target),
        "Interface": compare_graphs(_interface),
        "Size": list(_sizes(old, new, renamed)),
        NOT_COMPARED: [f"{name} has no counterpart" for name in before | after if name not in shared],
        "Accuracy": compare_graphs(_accuracy),
        "Estimated latency": compare_graphs(_latency),
        "Memory": compare_graphs(lambda binary, graph: iter([("memory_mb", binary.get("memory_mb"))])),
        "Files": compare(lambda manifest: ((each["path"], each["sha256"]) for each in manifest["files"])),
        "Tools": _changes(provenance.tools_in(old), provenance.tools_in(new)),
        "Sources": _changes(provenance.sources_in(old), provenance.sources_in(new)),
        "Options": compare(_options),
    }
    if old != new and not any(found.values()):
        found["Provenance"] = ["the same binaries came by way of other intermediate files"]
    return {topic: lines for topic, lines in found.items() if lines}


def _renamed(old: Manifest, new: Manifest) -> dict[str, str]:
    """A binary that only one release has is paired with the one of the other that is most like it."""
    before, after = ({wording.label(binary): binary for binary in each["binaries"]} for each in (old, new))
    gone, come = (
        [name for name in before if name not in after],
        [name for name in after if name not in before],
    )
    found: dict[str, str] = {}
    for keys in (["sha256"], ["soc", "variant"], ["soc", "stage"], ["soc"]):
        for name in list(gone):
            old_ones, new_ones = (
                [other for other in names if all(binaries[other][key] == before[name][key] for key in keys)]
                for names, binaries in ((gone, before), (come, after))
            )
            if len(old_ones) == len(new_ones) == 1:
                found[name] = new_ones[0]
                gone.remove(name)
                come.remove(new_ones[0])
    return found


def _graphs(manifest: Manifest, renamed: Mapping[str, str]) -> dict[str, tuple[wording.Entry, wording.Entry]]:
    return {
        f"{renamed.get(name := wording.label(binary), name)} {'-'.join(graph['axes'].values())}".strip(): (
            binary,
            graph,
        )
        for binary in manifest["binaries"]
        for graph in binary["graphs"]
    }


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def shown(facts: Mapping[str, Any], key: str) -> str:
        value = facts.get(key)
        if isinstance(value, str):
            return value[:12] if len(value) == 64 and value.isalnum() else value
        return "none" if value is None else json.dumps(value)

    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"{key}: {shown(old, key)} -> {shown(new, key)}" for key in keys]


def _target(binary: wording.Entry, graph: wording.Entry) -> Facts:
    for key in (
        "soc",
        "arch",
        "qnn_version",
        "vtcm_mb",
        "optimization",
        "backend",
        "shared_weights",
        "sha256",
    ):
        yield key, binary[key]


def _interface(binary: wording.Entry, graph: wording.Entry) -> Facts:
    yield "graph name", graph["name"]
    for side in ("input", "output"):
        ports = graph[f"{side}s"]
        yield f"{side}s", ", ".join(port["name"] for port in ports)
        for port in ports:
            yield f"{side} {port['name']}", wording.tensor(port)
            yield f"{side} {port['name']} encoding", port["encoding"] and wording.encoding(port)
            yield f"{side} {port['name']} in the wrapper", port["source"]
    for key, value in (graph["preprocess"] or {}).items():
        yield f"preprocess.{key}", value


def _accuracy(binary: wording.Entry, graph: wording.Entry) -> Facts:
    accuracy = graph["accuracy"]
    for output in accuracy["outputs"]:
        for key in ("sqnr_db", "cosine", "top1_agreement"):
            yield f"{output['name']} {key}", output[key]
    for name, metric in accuracy.get("task", {}).get("metrics", {}).items():
        yield name, metric["binary"]
        yield f"float model's {name}", metric["float"]
    if accuracy["metric"]:
        yield accuracy["metric"]["name"], accuracy["metric"]["value"]
    yield "samples", accuracy["samples"]["used"]
    yield "random samples", accuracy["samples"]["random"]


def _latency(binary: wording.Entry, graph: wording.Entry) -> Facts:
    if profile := graph.get("profile"):
        yield "latency_ms", profile["latency_ms"]
        yield "kind", basis(profile)


def _sizes(old: Manifest, new: Manifest, renamed: Mapping[str, str]) -> Iterator[str]:
    before = {renamed.get(name := wording.label(binary), name): binary["size"] for binary in old["binaries"]}
    for binary in new["binaries"]:
        name, now = wording.label(binary), binary["size"]
        if (then := before.get(name, now)) != now:
            yield f"{name}: {then:,} -> {now:,} bytes ({now / max(then, 1) - 1:+.1%})"


def _options(manifest: Manifest) -> Facts:
    """By stage, so that a change is said once and not for each variant."""
    values: dict[str, list[Any]] = {}
    for task in provenance.tasks_in(manifest):
        for option, value in {"uses": task["uses"], **task["options"]}.items():
            if value not in values.setdefault(f"{task['stage']}.{option}", []):
                values[f"{task['stage']}.{option}"].append(value)
    return ((name, found[0] if len(found) == 1 else found) for name, found in values.items())
