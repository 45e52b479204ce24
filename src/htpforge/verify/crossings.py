"""Whether a split model loses its accuracy on HTP, or in what the CPU makes of HTP's results."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from htpforge.model.io import load
from htpforge.quant.regions import with_samples
from htpforge.runners.base import Runner
from htpforge.runtime import cpu_session
from htpforge.samples.store import Split, read_samples
from htpforge.verify.accuracy import Reference
from htpforge.verify.metrics import Score, score

_AMPLIFIED_DB = 10


def explain(graph: Mapping[str, Any], reference: Reference, regions: Runner) -> Iterator[str]:
    """`graph` is the entry of accuracy.json that failed, and `regions` runs each of its graphs by itself."""
    samples = read_samples(reference.samples).holdout.spread(graph["samples"]["used"])
    scores = _scores(load(reference.model), graph["placement"]["graphs"], samples, regions)
    if not scores:
        return
    least, name = min((each.sqnr_db, name) for name, each in scores.items())
    yield f"Given the float model's inputs, the worst result of HTP's part is {name}, at {least:.1f} dB."
    if least > min(output["sqnr_db"] for output in graph["outputs"]) + _AMPLIFIED_DB:
        yield (
            "So the rest of the model amplifies small errors, as a threshold, a rounded length or a phase "
            "does. If the answers are good all the same, gate on a `task` that allows for that."
        )


def _scores(
    model: onnx.ModelProto, graphs: Sequence[str], samples: Split, runner: Runner
) -> dict[str, Score]:
    """Of each float tensor that leaves a region. A mask's infinities are left out."""
    totals = defaultdict[str, Score](Score)
    for (piece, reaching), graph in zip(with_samples(model, samples), graphs, strict=True):
        session, names = cpu_session(piece), [output.name for output in piece.graph.output]
        for feed, actual in zip(reaching or (), runner.run(graph, reaching or ()), strict=True):
            for name, expected in zip(names, session.run(names, feed), strict=True):
                if expected.dtype.kind == "f":
                    totals[name] += score(expected[finite := np.isfinite(expected)], actual[name][finite])
    return totals
