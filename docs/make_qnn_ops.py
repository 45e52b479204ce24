"""Renew the tables at the end of docs/qnn-ops.md, from the code and the last run of ONNX's node tests."""

import inspect
import json
from pathlib import Path

from htpforge.graph.readers.catalog import EXPANSIONS, READERS
from htpforge.qnn.lowering.registry import LOWERINGS

MARKER = "<!-- Generated from here on: python docs/make_qnn_ops.py -->"


def _written_out() -> list[str]:
    rows = ["| Op | How |", "|---|---|"]
    named = {f"{op} (`{domain}`)" if domain else op: each for (domain, op), each in READERS.items()}
    for name, reader in sorted((named | EXPANSIONS).items()):
        note = " ".join((inspect.getdoc(reader) or "").split("\n\n")[0].split()).replace("|", r"\|")
        rows.append(f"| {name} | {note} |")
    return rows


def _node_tests() -> list[str]:
    run = json.loads(Path(__file__).with_name("node-tests.json").read_bytes())
    rows, right, total = (
        ["| Op | Reach 25 dB | Refused by name | Build, and fall short |", "|---|---|---|---|"],
        0,
        0,
    )
    for op, found in run["ops"].items():
        refused = len(found.get("refused", ()))
        others = [name for kind in ("wrong", "late", "crash") for name in found.get(kind, ())]
        right, total = right + found["right"], total + found["right"] + refused + len(others)
        rows.append(f"| {op} | {found['right']} | {refused or ''} | {', '.join(others)} |")
    return [
        f"Of the {total} tests in ONNX {run['onnx']} of float inference ops with fixed shapes, {right}",
        f"({right / total:.1%}) build to a binary that reaches 25 dB on the emulator. "
        "Each is built at w8a16 with",
        "`recipe: fast`, with its weights and axes as constants, and calibrated on its own input.",
        "`python benchmarks/node_tests.py --save docs/node-tests.json` runs them.",
        "",
        "Those that fall short test values that rounding destroys: ties, a variance of zero, and a logarithm",
        "beside its pole. On the 3-D pool, the binary follows ONNX Runtime, which differs from the test.",
        "",
        *rows,
    ]


def with_table(page: str) -> str:
    """The page with current tables after its marker."""
    rows = ["| ONNX op | QNN ops | Notes |", "|---|---|---|"]
    for name, lowering in sorted(LOWERINGS.items()):
        rows.append(f"| {name} | {', '.join(lowering.qnn_ops) or 'none'} | {lowering.note} |")
    rows += ["", "## Ops that `simplify` writes out in those", "", *_written_out()]
    rows += ["", "## ONNX's node tests", "", *_node_tests()]
    return "\n".join([page.partition(MARKER)[0] + MARKER, "", *rows, ""])


if __name__ == "__main__":
    path = Path(__file__).with_name("qnn-ops.md")
    path.write_text(with_table(path.read_text(encoding="utf-8")), encoding="utf-8")
