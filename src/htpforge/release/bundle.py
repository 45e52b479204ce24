"""Putting verified binaries together: the bundle's files, and the manifest that describes them."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from htpforge.errors import UserError
from htpforge.release import genie, provenance
from htpforge.release.app.guides import chips_of, for_the_app
from htpforge.release.archive import write_archive
from htpforge.sources.receipt import sha256_of

MANIFEST_VERSION = 1
MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"
Manifest = dict[str, Any]
_TARGET_KEYS = ("soc", "soc_id", "arch", "qnn_version", "vtcm_mb", "optimization", "backend")


@dataclass(frozen=True)
class Verified:
    """One variant of a verify stage. `files` are the compile stage's outputs, by their names."""

    stage: str
    axes: Mapping[str, str]
    files: Mapping[str, Path]
    accuracy_file: Path
    profiles: Sequence[Mapping[str, Any]] = ()  # Of any of the release's binaries.
    app_folder: Path | None = None  # See verify/for_app.py.
    tokenizer: Path | None = None  # The folder, if the binary is a part of a language model.

    @property
    def part(self) -> int:
        """Of a language model; else 0."""
        return self.accuracy["parts_sha256"].index(self.info["sha256"]) + 1 if self.tokenizer else 0

    @cached_property
    def app(self) -> dict[str, Any]:
        """Its index, with each file's path in the bundle."""
        if not self.app_folder:
            return {"golden": {}, "wholes": {}, "postprocess": {}}

        def placed(entry: dict[str, Any]) -> dict[str, Any]:
            names = (key for key in ("file", "dictionary") if isinstance(entry.get(key), str))
            return entry | {key: _app_member(entry[key]) for key in names}

        return json.loads((self.app_folder / "app.json").read_bytes(), object_hook=placed)

    @property
    def profile(self) -> Mapping[str, Any] | None:
        return next((each for each in self.profiles if each["context_sha256"] == self.info["sha256"]), None)

    @property
    def variant(self) -> str:
        return ("-".join(self.axes.values()) + f"/part_{self.part}" * bool(self.part)).lstrip("/")

    @property
    def folder(self) -> str:
        return f"{self.stage}/{self.variant}".rstrip("/")

    @cached_property
    def info(self) -> dict[str, Any]:
        return json.loads(self.files["info"].read_bytes())

    @cached_property
    def accuracy(self) -> dict[str, Any]:
        return json.loads(self.accuracy_file.read_bytes())

    def member(self, output: str) -> str:
        return f"{self.folder}/{self.files[output].name}"

    def members(self) -> Iterator[tuple[str, Path | bytes]]:
        """The user's samples, which accuracy.json has pictures of, stay out of the bundle."""
        for output, file in self.files.items():
            # Only the emulator needs the twin, and Genie needs no wrapper.
            if output != "unshared" and not (self.part and output == "wrapper"):
                yield self.member(output), file
        graphs = [graph | {"worst_samples": [], "layers": []} for graph in self.accuracy["graphs"]]
        for graph in (graph for graph in graphs if graph.get("task")):
            graph["task"] = graph["task"] | {"changed_samples": []}
        yield f"{self.folder}/accuracy.json", json_bytes(self.accuracy | {"graphs": graphs})
        if self.profile:
            yield f"{self.folder}/profile.json", json_bytes(self.profile)


def write_bundle(
    path: Path,
    binaries: Sequence[Verified],
    *,
    name: str,
    version: str | None = None,
    extras: Sequence[tuple[str, Path]] = (),
    tasks: Sequence[provenance.Task] = (),
) -> Manifest:
    """Write the archive, and return the manifest that is in it. Each extra comes with its variant, or ""."""
    for binary in binaries:
        _require_passed(binary)
    extra_files = [member for extra in extras for member in _extra_members(*extra)]
    entries = [_entry(binary) | {"path": binary.member("context")} for binary in binaries]
    folders = (binary.app_folder for binary in binaries if binary.app_folder)
    shared = {
        _app_member(file.name): file
        for folder in folders
        for file in folder.iterdir()
        if file.suffix != ".json"
    }
    guides = for_the_app(name, version, entries, [member for member, _ in extra_files])
    own = (member for binary in binaries for member in binary.members())
    models, for_genie = genie.describe(
        [(b.tokenizer, e) for b, e in zip(binaries, entries, strict=True) if b.tokenizer]
    )
    members = _distinct([*own, *for_genie.items(), *extra_files, *shared.items(), *guides.items()])
    digests = {member: _sha256(content) for member, content in members.items()}

    def describe(member: str, file: Path) -> dict[str, Any]:
        return {"path": member, "size": file.stat().st_size, "sha256": digests[member]}

    manifest = {
        "manifest_version": MANIFEST_VERSION,
        "name": name,
        "version": version,
        "binaries": [
            e | describe(e["path"], b.files["context"]) for e, b in zip(entries, binaries, strict=True)
        ],
        **({"language_models": models} if models else {}),
        "files": [describe(member, file) for member, file in sorted(extra_files)],
        "provenance": provenance.statement(name, digests, tasks),
    }
    text = json_bytes(manifest)
    listed = {MANIFEST: _sha256(text), **digests}
    checksums = "".join(f"{digest}  {member}\n" for member, digest in listed.items()).encode()
    write_archive(path, {MANIFEST: text, CHECKSUMS: checksums, **members})
    return manifest


def _app_member(name: str) -> str:
    return f"{'dictionaries' if name.endswith('.txt') else 'golden'}/{name}"


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def _sha256(content: Path | bytes) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else sha256_of(content)


def _require_passed(binary: Verified) -> None:
    if "info" not in binary.files or "context" not in binary.files:
        raise UserError(
            f"{binary.folder}: its binary has no context.json.", "Release binaries that htp_compile made."
        )
    passed = binary.accuracy.get("parts_sha256") or [binary.accuracy.get("context_sha256")]
    measured = sha256_of(binary.files["context"]) in passed
    if not measured or binary.accuracy.get("passed") is not True:
        raise UserError(
            f"{binary.folder}: its accuracy.json does not say that this very binary passed.",
            "List stages with `uses: verify` in `needs`.",
        )


def by_graph(accuracy: Mapping[str, Any]) -> dict[str, Any]:
    """accuracy.json's entries by the binary's graphs. A region or a part has that of its whole model."""
    return {
        name: entry
        for entry in accuracy["graphs"]
        for name in entry.get("placement", {}).get("graphs") or entry.get("covers", [entry["name"]])
    }


def _entry(binary: Verified) -> dict[str, Any]:
    measured, pairs = by_graph(binary.accuracy), binary.app["wholes"]
    wholes = [each | {"golden": pairs.get(each["name"])} for each in binary.info.get("placement", ())]
    return {
        **({"placement": wholes} if wholes else {}),
        "stage": binary.stage,
        "variant": binary.variant,
        "axes": dict(binary.axes),
        **{key: binary.info[key] for key in _TARGET_KEYS},
        "chips": chips_of(binary.info),
        "shared_weights": bool(binary.info.get("shared_weights_bytes")),
        **({"memory_mb": binary.profile["memory_mb"]} if binary.profile else {}),
        "graphs": [_graph(binary, graph, measured[graph["name"]]) for graph in binary.info["graphs"]],
    }


def _graph(binary: Verified, graph: Mapping[str, Any], measured: Mapping[str, Any]) -> dict[str, Any]:
    own = f"wrapper.{'-'.join(graph['axes'].values())}"
    wrapper = next((output for output in (own, "wrapper") if output in binary.files), None)
    scores = ("name", "discrete", "sqnr_db", "cosine", "top1_agreement")
    task = {key: value for key, value in (measured.get("task") or {}).items() if key != "changed_samples"}
    profiled = {each["name"]: each for each in binary.profile["graphs"]} if binary.profile else {}
    return {
        **{key: graph[key] for key in ("name", "axes", "inputs", "outputs")},
        **({"profile": profiled[graph["name"]]} if profiled else {}),
        **{
            key: binary.app[key][graph["name"]]
            for key in ("golden", "postprocess")
            if graph["name"] in binary.app[key]
        },
        "wrapper": binary.member(wrapper) if wrapper and not binary.part else None,
        "preprocess": measured["preprocess"],
        "accuracy": {
            "ran_on": binary.accuracy["ran_on"],
            "thresholds": binary.accuracy["thresholds"],
            "samples": measured["samples"],
            "outputs": [
                {key: output[key] for key in (*scores, "parts", "paired_rows") if key in output}
                for output in measured["outputs"]
            ],
            "metric": measured["metric"],
            **({"task": task} if task else {}),
            **({"language": measured["language"]} if "language" in measured else {}),
        },
    }


def _extra_members(variant: str, extra: Path) -> Iterator[tuple[str, Path]]:
    """A file, or all in a folder that is not hidden, named alike whichever system saved it."""
    if not extra.exists():
        raise UserError(f"files: there is no {extra}.", "Check the path.")
    found = {Path(extra.name): extra}
    if extra.is_dir():
        inside = (file.relative_to(extra) for file in extra.rglob("*") if file.is_file())
        visible = [file for file in inside if not any(part.startswith(".") for part in file.parts)]
        found = {extra.name / file: extra / file for file in visible}
    for relative, file in found.items():
        name = os.fsencode((variant / relative).as_posix()).decode("utf-8", "backslashreplace")
        yield unicodedata.normalize("NFC", f"files/{name}"), file


def _distinct(members: Sequence[tuple[str, Path | bytes]]) -> dict[str, Path | bytes]:
    """In the order of their names, which must survive being unpacked anywhere and listed in SHA256SUMS."""
    seen = set()
    for member, _ in members:
        if "\\" in member or not member.isprintable() or ".." in PurePosixPath(member).parts:
            raise UserError(f"{member!r} cannot be a file's name in a bundle.", "Rename it.")
        if member.casefold() in seen:
            raise UserError(
                f"Two files would both be {member} in the bundle.",
                "Rename one, or list the folders that hold them in `files`.",
            )
        seen.add(member.casefold())
    return dict(sorted(members))
