"""`htpforge status`: what doit would do, and why."""

import argparse
import json
from collections import Counter

from htpforge.cli._repo import add_selection, open_selection
from htpforge.driver.dry_run import UP_TO_DATE, forecast
from htpforge.engine.keys.freshness import Freshness
from htpforge.engine.store.store import Store

_HEADINGS = {"fail": "would fail", "run": "would run", "restore": "would be restored", "wait": "may run"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--json", action="store_true", help="print each task's action and reason as JSON")
    parser.add_argument("--check", action="store_true", help="exit with 1 unless all is up to date")


def run(args: argparse.Namespace) -> int:
    workspace, plan, tasks = open_selection(args)
    found = list(forecast(Freshness(workspace, plan, Store(workspace.store_folder)), tasks))
    counts = Counter(one.action for one in found)
    if args.json:
        print(json.dumps({"tasks": {name: {"action": a, "reason": r} for name, a, r in found}}, indent=1))
    else:
        for action, heading in _HEADINGS.items():
            if counts[action]:
                print(f"{counts[action]} {heading}:")
                print("\n".join(f"  {one.task}: {one.reason}" for one in found if one.action == action))
        if counts[UP_TO_DATE]:
            print(f"{counts[UP_TO_DATE]} up to date.")
    return int(args.check and counts[UP_TO_DATE] < len(found))
