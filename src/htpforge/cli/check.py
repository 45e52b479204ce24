"""`htpforge check BUNDLE`: verify a release bundle."""

import argparse
from pathlib import Path

from htpforge.errors import UserError
from htpforge.qnn.latency import in_words
from htpforge.release import wording
from htpforge.release.archive import read_seal
from htpforge.release.reading import check_bundle
from htpforge.sources.receipt import sha256_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="the .tar.gz, or the folder that it was unpacked into")
    parser.add_argument("--sha256", metavar="HEX", help="the archive's hash, from a source that you trust")


def run(args: argparse.Namespace) -> None:
    path: Path = args.bundle
    manifest = check_bundle(path)
    digest = None if path.is_dir() else sha256_of(path)
    if args.sha256 and args.sha256.lower() != digest:
        found = f"its sha256 is {digest}" if digest else "a folder has no sha256"
        raise UserError(
            f"{path}: {found}, but --sha256 says {args.sha256}.", "Give the archive that was released."
        )
    for binary in manifest["binaries"]:
        sizes = wording.size(binary["size"]) + (
            f", needs {wording.memory(binary)}" if "memory_mb" in binary else ""
        )
        print(f"{binary['path']}: {binary['soc']}, QNN {binary['qnn_version']}, {sizes}")
        for graph in binary["graphs"]:
            shapes = ", ".join(wording.shape(port["source"]) for port in graph["inputs"])
            print(f"  {graph['name']} ({shapes}): {wording.accuracy(graph)}")
            if "profile" in graph:
                print(f"    {in_words(graph['profile'])}")
    for extra in manifest["files"]:
        print(f"{extra['path']}: {wording.size(extra['size'])}")
    print(f"OK: every file of {wording.title(manifest)} matches its manifest.")
    if digest:
        print(f"sha256 {digest}")
        if read_seal(path) == "absent":
            print("Another tool has packed these files again, so this is not the released archive's hash.")
