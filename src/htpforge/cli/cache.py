"""`htpforge cache`: show, verify or prune the store."""

import argparse
import re
import sys
import time
from pathlib import Path

from htpforge.engine.store import maintenance
from htpforge.engine.store.store import Store
from htpforge.engine.store.workspace import Workspace

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _age(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?([smhdw])", text)):
        raise argparse.ArgumentTypeError(f"{text} is not an age such as 12h, 30d or 8w")
    return float(found[1]) * _SECONDS[found[2]]


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I)?)?B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 500MB or 10GiB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def _bytes(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} B"


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("show", help="say where the store is and what it holds (the default)")
    actions.add_parser("verify", help="check every file against its hash, and remove what is damaged")
    prune = actions.add_parser("prune", help="remove results, the longest unused first")
    prune.add_argument(
        "--older-than", type=_age, metavar="AGE", help="those unused for this long, such as 30d"
    )
    prune.add_argument(
        "--max-size", type=_size, metavar="SIZE", help="until the rest fits in this, such as 10GB"
    )
    prune.add_argument("--dry-run", action="store_true", help="only say what would go")


def _show(store: Store, where: str) -> None:
    entries, sizes = maintenance.entries(store), maintenance.blob_sizes(store)
    total = _bytes(maintenance.total_size(entries, sizes))
    print(f"{where}: {total} in {len(entries)} results and {len(sizes)} files")
    by_stage: dict[str, list[maintenance.Entry]] = {}
    for entry in entries:
        by_stage.setdefault(entry.stage, []).append(entry)
    width = max(map(len, by_stage), default=0)
    for stage, found in sorted(by_stage.items()):
        own = {sha256: sizes.get(sha256, 0) for entry in found for sha256 in entry.blobs}
        size = _bytes(maintenance.total_size(found, own))
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(entry.used for entry in found)))
        print(f"  {stage:<{width}}  {len(found):>5}  {size:>9}  last used {used}")


def run(args: argparse.Namespace) -> int:
    workspace = Workspace(Path.cwd())
    store, where = Store(workspace.store_folder), workspace.shown(workspace.store_folder)
    if not (store.folder / "lock").exists():  # Nothing is ever removed from a folder that is not a store.
        print(f"{where}: there is no store yet.")
        return 0
    if args.action in (None, "show"):
        _show(store, where)
        return 0
    with store.in_use(lambda: print("Waiting for builds to finish.", file=sys.stderr), alone=True):
        if args.action == "verify":
            checked, damaged = maintenance.verify(store)
            for path in damaged:
                print(f"damaged, and removed: {workspace.shown(path)}")
            print(f"{checked} files checked, {len(damaged)} damaged.")
            return int(bool(damaged))
        count, freed = maintenance.prune(store, args.older_than, args.max_size, dry_run=args.dry_run)
    print(f"{'Would remove' if args.dry_run else 'Removed'} {count} results, {_bytes(freed)}.")
    return 0
