"""Renew the op table at the end of docs/qnn-ops.md from the lowerings themselves."""

from pathlib import Path

from htpforge.qnn.lowering.registry import LOWERINGS

MARKER = "<!-- Generated from here on: python docs/make_qnn_ops.py -->"


def with_table(page: str) -> str:
    """The page with a current table after its marker."""
    rows = ["| ONNX op | QNN ops | Notes |", "|---|---|---|"]
    for name, lowering in sorted(LOWERINGS.items()):
        rows.append(f"| {name} | {', '.join(lowering.qnn_ops) or 'none'} | {lowering.note} |")
    return "\n".join([page.partition(MARKER)[0] + MARKER, "", *rows, ""])


if __name__ == "__main__":
    path = Path(__file__).with_name("qnn-ops.md")
    path.write_text(with_table(path.read_text(encoding="utf-8")), encoding="utf-8")
