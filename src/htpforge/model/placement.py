"""What runs where, in words."""

from collections.abc import Mapping
from typing import Any

OTHERS = "others"
"""In place of an op's name, for the nodes that are on the CPU only because of other nodes."""


def where_it_runs(entry: Mapping[str, Any]) -> str:
    """For an entry of context.json's `placement`."""
    count, nodes = len(entry["graphs"]), sum(each["count"] for each in entry["cpu"])
    named = ", ".join(dict.fromkeys(each["op"] for each in entry["cpu"] if each["op"] != OTHERS))
    return (
        f"{_percent(entry)} of the fixed-shape arithmetic on HTP in {count} graph{'s' * (count != 1)}, "
        f"{nodes} node{'s' * (nodes != 1)} on the CPU ({named})"
    )


def _percent(entry: Mapping[str, Any]) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(round(entry['htp_share'] * 1e6) // 1000) / 10:.1f}%"


def cpu_lines(entry: Mapping[str, Any]) -> list[str]:
    lines = []
    for each in entry["cpu"]:
        more = each["count"] - len(each["nodes"])
        lines.append(
            f"{each['op']}: {', '.join(each['nodes'])}{f' and {more} more' * (more > 0)} ({each['why']})"
        )
    return lines


def shortfall(entry: Mapping[str, Any], least: float) -> str:
    if entry["htp_share"] >= least:
        return ""
    first = f"only {_percent(entry)} of the arithmetic is on HTP, below min_htp_share: {least:g}."
    return "\n  ".join([f"{first} On the CPU:", *cpu_lines(entry)])
