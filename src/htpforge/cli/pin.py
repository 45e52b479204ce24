"""`htpforge pin URL`: print the pinned form of an input."""

import argparse
import tempfile
from pathlib import Path

from htpforge.sources import hub
from htpforge.sources.download import download_file
from htpforge.sources.receipt import sha256_of
from htpforge.sources.remote import hub_parts, parse_source


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="https://... or hf://OWNER/REPO[@BRANCH][/PATH]")


def run(args: argparse.Namespace) -> None:
    if args.url.startswith("hf://"):
        repo, _, path = hub_parts(args.url)
        print(f"hf://{repo}@{hub.commit_of(args.url)}/{path}".rstrip("/"))
        return
    url = parse_source({"url": args.url, "sha256": "0" * 64}).url
    with tempfile.TemporaryDirectory(prefix="htpforge-") as folder:
        file = Path(folder, "download")
        download_file(url, file, lambda *_: None)
        print(f"{url}#sha256={sha256_of(file)}")
