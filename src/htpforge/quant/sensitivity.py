"""How much error at the model's outputs each single rounding causes."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain

import numpy as np

from htpforge.quant.net import Net
from htpforge.quant.run import Progress, Tensors, Walker, energy, no_progress
from htpforge.samples.store import Split

Probe = tuple[int, Callable[[Tensors], Tensors]]
"""A node's index, and what it would make of the live tensors if that one rounding took place. -1: the inputs."""


def noise_of(
    net: Net, probes: Mapping[str, Probe], samples: Split, progress: Progress = no_progress
) -> dict[str, float]:
    """For each probe, the noise that it alone causes, as a share of the signal of the worst output."""
    walk = Walker(net)
    at: dict[int, list[str]] = {}
    for name, (index, _) in probes.items():
        at.setdefault(index, []).append(name)
    signal: np.ndarray | float = 1e-30
    noise: dict[str, np.ndarray | float] = dict.fromkeys(probes, 0.0)
    for number, feed in enumerate(samples):
        expected = {name: values.astype(np.float32) for name, values in walk.finish(feed).items()}
        signal = signal + _energies(expected.values())
        for index, live, _ in chain([(-1, feed, feed)], walk.steps(feed)):
            for name in at.get(index, ()):
                actual = walk.finish(live | probes[name][1](live), index + 1)
                noise[name] = noise[name] + _energies(expected[key] - actual[key] for key in expected)
        progress("finding sensitive layers", number + 1, len(samples))
    return {name: float(np.nan_to_num(np.max(noise[name] / signal), nan=1e30)) for name in probes}


def _energies(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([energy(array) for array in arrays])
