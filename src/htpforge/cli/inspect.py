"""`htpforge inspect`: describe a context binary, or list the nodes of a model_net.json."""

import argparse
import json
from pathlib import Path

from htpforge import UserError
from htpforge.qnn.compile.context import info_for, read_info
from htpforge.qnn.compile.listing import context_lines, graph_lines
from htpforge.qnn.formats.files import read_graph


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a context binary, its context.json, or a model_net.json")
    parser.add_argument("--json", action="store_true", help="describe a binary in the format of context.json")
    parser.add_argument("--sdk", metavar="FOLDER", help="read the binary with this SDK's libraries")


def run(args: argparse.Namespace) -> None:
    path: Path = args.file
    with path.open("rb") as file:
        start = file.read(4096)
    if path.suffix.lower() != ".json" and not start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        info = info_for(path, args.sdk)
    elif b'"qnn_version"' in start:
        info = read_info(path)
    elif args.json:
        raise UserError(f"--json describes a context binary, and {path} is JSON already.", "Drop --json.")
    else:
        print("\n".join(graph_lines(read_graph(path))))
        return
    print(json.dumps(info, indent=2) if args.json else "\n".join(context_lines(info)))
