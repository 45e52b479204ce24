"""The nodes that HTP cannot run, and the one error that names them all."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from htpforge.errors import UserError, some

CONTROL_FLOW = "it is control flow, which HTP cannot run"
DATA_DEPENDENT = "the size of its output depends on the data, and HTP needs fixed shapes"
RANDOM = "it draws random numbers, which a context binary cannot do"
LISTS = "it passes on lists or optional values, and HTP takes only tensors"
UNKNOWN = "this op is unknown to htpforge"


class Blocker(NamedTuple):
    op: str
    node: str
    why: str
    is_static: bool = False  # It is a standard op with fixed shapes, which `backend: ort` may take.


def listing(blockers: Iterable[Blocker]) -> list[str]:
    grouped: dict[tuple[str, str], list[str]] = {}
    for op, node, why, _ in blockers:
        grouped.setdefault((op, why), []).append(node)
    return [f"  {op}: {some(nodes)} ({why})" for (op, why), nodes in grouped.items()]


def refusal(
    blockers: Sequence[Blocker], cut: Sequence[str], share: float, switches: Mapping[str, str]
) -> UserError:
    """`cut` leaves `share` of the arithmetic on HTP. `switches` are inputs that decide an If, and that If."""
    fixes = [
        f"Input {name} decides {node}. If it is always the same, pin it: `values: "
        f"{{{name}: ...}}` on simplify."
        for name, node in switches.items()
    ]
    if all(blocker.why != UNKNOWN for blocker in blockers):
        fixes.append("Set `cpu_fallback: true` on simplify, to run these on the CPU and the rest on HTP.")
    else:
        fixes.append("Export the model with standard ops only.")
    if cut:
        fixes.append(
            "Or cut the graph with `outputs`, and do the rest in the app. "
            f"The best cut keeps {share:.0%} of the "
            f"arithmetic:\n  outputs: {json.dumps(list(cut), ensure_ascii=False)}"
        )
    count = f"{len(blockers)} node{'s' * (len(blockers) > 1)}"
    return UserError("\n".join([f"{count} cannot run on HTP:", *listing(blockers)]), "\n".join(fixes))
