"""How much error at the model's outputs each single rounding causes."""

from collections.abc import Callable, Mapping
from itertools import chain

import numpy as np

from htpforge.api import Progress, no_progress
from htpforge.model.arrays import Feed
from htpforge.model.static import StaticModel
from htpforge.quant.core.run import Walker
from htpforge.quant.measure.output_error import OutputError, typical_share
from htpforge.quant.measure.parts import Parts
from htpforge.samples.store import Split

Probe = tuple[int, Callable[[Feed], Feed]]
"""A node's index (-1 for the inputs), and what it makes of the live tensors with that one rounding."""


def noise_of(
    net: StaticModel,
    probes: Mapping[str, Probe],
    samples: Split,
    progress: Progress = no_progress,
    parts: Parts | None = None,
) -> dict[str, float]:
    """For each probe, the noise that it alone causes, as a share of the signal of the worst output."""
    error = OutputError(net, parts)
    walk = Walker(error.view(net))
    at: dict[int, list[str]] = {}
    for name, (index, _) in probes.items():
        at.setdefault(index, []).append(name)
    energies: dict[str, list[np.ndarray]] = {name: [] for name in probes}
    for number, feed in enumerate(samples):
        expected = walk.finish(feed)
        for index, live, _ in chain([(-1, feed, feed)], walk.steps(feed)):
            for name in at.get(index, ()):
                actual = walk.finish(live | probes[name][1](live), index + 1)
                energies[name].append(error.energies(expected, actual))
        progress("finding sensitive layers", number + 1, len(samples))
    return {name: typical_share(np.array(energies[name])) for name in probes}
