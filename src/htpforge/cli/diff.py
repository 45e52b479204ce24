"""`htpforge diff OLD NEW`: compare two release bundles."""

import argparse
from pathlib import Path

from htpforge.release.differences import NOT_COMPARED, differences
from htpforge.release.reading import read_manifest


def configure(parser: argparse.ArgumentParser) -> None:
    for name in ("old", "new"):
        parser.add_argument(name, type=Path, help="a bundle, packed or unpacked, or its manifest.json")
    parser.add_argument(
        "--exit-code", action="store_true", help="exit with 1 if they differ, as git diff can"
    )


def run(args: argparse.Namespace) -> int:
    found = differences(read_manifest(args.old), read_manifest(args.new))
    for topic, lines in found.items():
        print(topic, *lines, sep="\n  ")
    if not found:
        print("No differences.")
    elif same := [
        topic.lower() for topic in ("Interface", "Size", "Accuracy", "Tools") if topic not in found
    ]:
        print(f"Unchanged{' in what was compared' * (NOT_COMPARED in found)}: {', '.join(same)}.")
    return int(args.exit_code and bool(found))
