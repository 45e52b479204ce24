"""What a release was made from, as an in-toto statement with a SLSA provenance predicate."""

from collections.abc import Mapping, Sequence
from typing import Any

from htpforge import __version__
from htpforge.portable import portable

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
BUILD_TYPE = "urn:htpforge:pipeline:v1"
BUILDER = "urn:htpforge:builder"
Task = Mapping[str, Any]


def statement(name: str, subjects: Mapping[str, str], tasks: Sequence[Task]) -> dict[str, Any]:
    """`subjects` are the bundle's files with their sha256. It names no time, host or user."""
    ordered = sorted(tasks, key=lambda task: task["name"])
    sources = {source for task in ordered for source in task["sources"].items()}
    return {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": path, "digest": {"sha256": digest}} for path, digest in subjects.items()],
        "predicateType": PREDICATE_TYPE,
        "predicate": {
            "buildDefinition": {
                "buildType": BUILD_TYPE,
                "externalParameters": {"name": name, "tasks": [_step(task) for task in ordered]},
                "resolvedDependencies": [_resource(*source) for source in sorted(sources)],
            },
            "runDetails": {
                "builder": {"id": BUILDER, "version": _tools(ordered)},
                "byproducts": [
                    _resource(f"{task['name']}/{output}", digest)
                    for task in ordered
                    for output, digest in sorted(task["outputs"].items())
                ],
            },
        },
    }


def tasks_in(manifest: Mapping[str, Any]) -> list[Task]:
    return manifest["provenance"]["predicate"]["buildDefinition"]["externalParameters"]["tasks"]


def warnings_in(manifest: Mapping[str, Any]) -> list[str]:
    return [f"{task['name']}: {text}" for task in tasks_in(manifest) for text in task.get("warnings", ())]


def tools_in(manifest: Mapping[str, Any]) -> dict[str, str]:
    return manifest["provenance"]["predicate"]["runDetails"]["builder"]["version"]


def outputs_in(manifest: Mapping[str, Any], task: str) -> dict[str, str]:
    made = manifest["provenance"]["predicate"]["runDetails"]["byproducts"]
    named = ((*each["name"].partition("/"), each["digest"]["sha256"]) for each in made)
    return {output: digest for maker, _, output, digest in named if maker == task}


def sources_in(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Two folders outside the repo may share a name; their hashes are then joined."""
    found: dict[str, list[str]] = {}
    for source in manifest["provenance"]["predicate"]["buildDefinition"]["resolvedDependencies"]:
        found.setdefault(source["name"], []).append(source["digest"]["sha256"])
    return {name: ", ".join(digests) for name, digests in found.items()}


def _step(task: Task) -> dict[str, Any]:
    kept = {key: task[key] for key in ("name", "stage", "uses", "tools", "sources", "inputs")}
    kept |= {"warnings": task["warnings"]} if task.get("warnings") else {}
    return kept | {"options": portable(task["options"]), "needs": sorted(task["needs"])}


def _resource(name: str, digest: str) -> dict[str, Any]:
    return {"name": name, **({"uri": name} if "://" in name else {}), "digest": {"sha256": digest}}


def _tools(tasks: Sequence[Task]) -> dict[str, str]:
    """Stages may use different versions of one tool; all are then named."""
    versions = {"htpforge": {__version__}}
    for task in tasks:
        for tool, version in task["tools"].items():
            versions.setdefault(tool, set()).add(str(version))
    return {tool: ", ".join(sorted(found)) for tool, found in sorted(versions.items())}
