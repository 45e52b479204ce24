"""Reading a bundle, packed or unpacked, and checking it. Nothing is extracted."""

import gzip
import hashlib
import io
import json
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import jsonschema

from htpforge.errors import UserError
from htpforge.release.archive import read_seal
from htpforge.release.bundle import CHECKSUMS, MANIFEST, MANIFEST_VERSION, Manifest
from htpforge.schemas import load

MAX_INDEX_BYTES = 64 * 2**20
MAX_MEMBERS = 200_000
_AGAIN = "Get the bundle again from whoever built it."


@dataclass
class Contents:
    path: Path
    files: dict[str, tuple[str, int]] = field(default_factory=dict)  # sha256 and size
    indexes: dict[str, bytes] = field(default_factory=dict)  # the manifest and the checksums
    problems: list[str] = field(default_factory=list)

    def add(self, name: str, stream: IO[bytes] | None, size: int) -> None:
        if name in self.files:
            self.problems.append(f"{name} is there twice.")
        if stream is None:
            self.problems.append(f"{name} is a link or a device, not a plain file.")
            return
        if name in (MANIFEST, CHECKSUMS):
            if size > MAX_INDEX_BYTES:
                raise UserError(
                    f"{self.path}: {name} is past the limit of {MAX_INDEX_BYTES >> 20} MB.", _AGAIN
                )
            self.indexes[name] = stream.read()
            stream = io.BytesIO(self.indexes[name])
        digest = hashlib.sha256()
        while chunk := stream.read(2**20):
            digest.update(chunk)
        self.files[name] = (digest.hexdigest(), size)


def check_bundle(path: Path) -> Manifest:
    """The manifest of an archive or folder in which every file is what the manifest says."""
    contents = _read_folder(path) if path.is_dir() else _read_archive(path)
    for name in (MANIFEST, CHECKSUMS):
        if name not in contents.indexes:
            raise UserError(
                f"{path}: it has no {name}, so it is no whole bundle.",
                "Give the .tar.gz that the release stage wrote, or the folder that it was unpacked into.",
            )
    listed = _parse_checksums(contents)
    unlisted = {name: digest for name, (digest, _) in contents.files.items() if name != CHECKSUMS}
    try:
        manifest = parse_manifest(contents.indexes[MANIFEST], f"{path}: {MANIFEST}")
    except UserError:
        if listed.get(MANIFEST) == unlisted[MANIFEST]:
            raise
        raise UserError(f"{path}: {MANIFEST} is not the file that {CHECKSUMS} lists.", _AGAIN) from None
    problems = contents.problems + list(_mismatches(unlisted, listed, CHECKSUMS))
    problems = problems or list(_against_manifest(contents, manifest))
    if not problems and path.is_file() and read_seal(path) == "broken":
        problems.append("Its files are whole, but the archive around them was changed.")
    if problems:
        raise UserError("\n  ".join([f"{path}: this bundle is damaged or was changed.", *problems]), _AGAIN)
    return manifest


def read_member(path: Path, name: str) -> bytes:
    """One file of a bundle that has been checked. A name that it does not list is never opened."""
    if path.is_dir():
        if name in (line.partition("  ")[2] for line in (path / CHECKSUMS).read_text("utf-8").splitlines()):
            return (path / name).read_bytes()
    else:
        with tarfile.open(path, "r:gz", encoding="utf-8") as archive:
            for member in archive:
                if member.name.removeprefix("./") == name and (content := archive.extractfile(member)):
                    return content.read()
    raise UserError(f"{path}: {name} is missing, though the manifest names it.", _AGAIN)


def read_manifest(path: Path) -> Manifest:
    """From a bundle, which is checked, or from a manifest.json by itself."""
    if path.suffix == ".json" and path.is_file():
        return parse_manifest(path.read_bytes(), str(path))
    return check_bundle(path)


def parse_manifest(text: bytes, where: str) -> Manifest:
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not JSON: {error}.", _AGAIN) from None
    version = manifest.get("manifest_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > MANIFEST_VERSION:
        raise UserError(
            f"{where} has format version {version}, and this htpforge reads up to {MANIFEST_VERSION}.",
            "Upgrade htpforge.",
        )
    errors = jsonschema.Draft202012Validator(load("manifest")).iter_errors(manifest)
    if wrong := jsonschema.exceptions.best_match(errors):
        raise UserError(
            f"{where} is no release manifest: at {wrong.json_path}, {wrong.message[:200]}.", _AGAIN
        )
    return manifest


def _read_archive(path: Path) -> Contents:
    contents = Contents(path)
    try:
        with gzip.open(path) as stream:
            with tarfile.open(fileobj=stream, mode="r|", encoding="utf-8") as archive:
                for count, member in enumerate(archive):
                    if count > MAX_MEMBERS:
                        raise UserError(
                            f"{path}: it has over {MAX_MEMBERS:,} files, so it is no bundle.", _AGAIN
                        )
                    if not member.isdir():
                        content = archive.extractfile(member) if member.isfile() else None
                        contents.add(member.name.removeprefix("./"), content, member.size)
            while stream.read(2**20):  # gzip's own checksum is at the very end.
                pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise UserError(f"{path}: it is damaged, cut short or no .tar.gz ({error}).", _AGAIN) from None
    return contents


def _read_folder(folder: Path) -> Contents:
    contents = Contents(folder)
    if not (folder / MANIFEST).is_file():
        return contents
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file():
            with path.open("rb") as file:
                contents.add(name, file, path.stat().st_size)
        elif not path.is_dir():
            contents.add(name, None, 0)
    return contents


def _parse_checksums(contents: Contents) -> dict[str, str]:
    listed = {}
    lines = contents.indexes[CHECKSUMS].decode("utf-8", "replace").removesuffix("\n").split("\n")
    for number, line in enumerate(lines, 1):
        if found := re.fullmatch(r"([0-9a-f]{64})  (.+)", line):
            listed[found[2]] = found[1]
        else:
            contents.problems.append(f"{CHECKSUMS}:{number} is not a sha256 and a name.")
    return listed


def _mismatches(found: Mapping[str, str], listed: Mapping[str, str], index: str) -> Iterator[str]:
    for name in sorted(found.keys() | listed.keys()):
        if name not in found:
            yield f"{name} is missing, though {index} lists it."
        elif name not in listed:
            yield f"{name} is not listed in {index}."
        elif found[name] != listed[name]:
            yield f"{name} has sha256 {found[name][:12]}, but {index} says {listed[name][:12]}."


def _against_manifest(contents: Contents, manifest: Manifest) -> Iterator[str]:
    payload = {name: digest for name, (digest, _) in contents.files.items() if name not in contents.indexes}
    subjects = {each["name"]: each["digest"]["sha256"] for each in manifest["provenance"]["subject"]}
    yield from _mismatches(payload, subjects, "the manifest's provenance")
    for entry in manifest["binaries"] + manifest["files"]:
        if contents.files.get(entry["path"]) != (entry["sha256"], entry["size"]):
            yield f"{entry['path']} is not the file that the manifest describes."
        for graph in entry.get("graphs", ()):
            if graph["wrapper"] and graph["wrapper"] not in payload:
                yield f"{graph['wrapper']} is missing, though the manifest names it."
