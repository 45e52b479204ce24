"""`tune`: the compiler's settings, ranked by its own estimate."""

from collections.abc import Sequence
from pathlib import Path

from htpforge.api import Options, Progress, no_progress
from htpforge.errors import UserError
from htpforge.parallel import in_order, thread_count
from htpforge.qnn.compile.estimate import Estimate, estimate
from htpforge.qnn.graph import Graph
from htpforge.qnn.socs import Target

_BYTES_FOR_A_WEIGHT = 4  # The compiler holds several copies.


def estimates_for(
    graphs: Sequence[Graph | Path],
    targets: Sequence[Target],
    options: Options,
    progress: Progress = no_progress,
) -> dict[Target, list[Estimate]]:
    """By `estimated_as`, for each graph. Targets that fail are left out, unless all do."""

    def attempt(target: Target) -> list[Estimate] | UserError:
        try:
            return [estimate(graph, target, options.get("sdk"), options["time_limit"]) for graph in graphs]
        except UserError as error:
            return error

    distinct, found = list(dict.fromkeys(target.estimated_as for target in targets)), []
    for result in in_order(attempt, distinct, thread_count(_BYTES_FOR_A_WEIGHT * max(map(_size, graphs)))):
        found.append(result)
        progress("estimating", len(found), len(distinct))
    if all(isinstance(result, UserError) for result in found) and isinstance(found[0], UserError):
        raise found[0]
    return {target: each for target, each in zip(distinct, found, strict=True) if isinstance(each, list)}


def ranked(
    graphs: Sequence[Graph | Path],
    targets: Sequence[Target],
    options: Options,
    progress: Progress = no_progress,
) -> list[Target]:
    """The fastest first, by the sum over the graphs. Ties keep their order."""
    found = estimates_for(graphs, targets, options, progress)
    totals = {
        t: sum(e.microseconds for e in found[t.estimated_as]) for t in targets if t.estimated_as in found
    }
    for target, total in totals.items():
        print(
            f"Level {target.optimization}, {target.vtcm_mb} MB: {total} us on {target.estimated_as.soc.name}."
        )
    return sorted(totals, key=totals.__getitem__)


def _size(graph: Graph | Path) -> int:
    if isinstance(graph, Path):
        return graph.stat().st_size
    return sum(tensor.data.nbytes for tensor in graph.tensors.values() if tensor.data is not None)
