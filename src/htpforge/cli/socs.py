"""`htpforge socs`: the chips that htp_compile takes, and what each can do."""

import argparse
import json
from dataclasses import asdict

from htpforge.qnn.compile.listing import aligned
from htpforge.qnn.socs import all_socs, find_soc


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="SOC", help="only these, by part number or marketing name"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    socs = [find_soc(name) for name in args.names] or all_socs()
    if args.json:
        rows = [
            {
                **asdict(soc),
                "arch": f"v{soc.arch}",
                "w16a16": soc.wide_weights,
                "share_weights": soc.shares_weights,
            }
            for soc in socs
        ]
        print(json.dumps(rows, indent=2))
        return
    table = [["SoC", "id", "arch", "VTCM", "fp16", "w16a16", "share_weights", "also known as"]]
    for soc in socs:
        abilities = ["yes" if able else "no" for able in (soc.fp16, soc.wide_weights, soc.shares_weights)]
        table.append(
            [soc.name, str(soc.id), f"v{soc.arch}", f"{soc.vtcm_mb} MB", *abilities, ", ".join(soc.aliases)]
        )
    print("\n".join(aligned(table)))
