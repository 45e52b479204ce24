"""How close one output is to its float twin, in sums that add up over samples."""

import math
from dataclasses import astuple, dataclass

import numpy as np

DB_LIMIT = 200.0
"""Equal results score this, and NaN or infinite ones its negative: JSON has no infinity."""


@dataclass(frozen=True)
class Score:
    signal: float = 0.0  # sum of expected^2
    noise: float = 0.0  # sum of (expected - actual)^2
    energy: float = 0.0  # sum of actual^2
    product: float = 0.0  # sum of expected * actual
    agreeing: int = 0
    decisions: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return DB_LIMIT
        if self.signal == 0 or not math.isfinite(self.noise):
            return -DB_LIMIT
        return max(-DB_LIMIT, min(DB_LIMIT, 10 * math.log10(self.signal / self.noise)))

    @property
    def cosine(self) -> float:
        norm = math.sqrt(self.signal * self.energy)
        return self.product / norm if 0 < norm < math.inf else float(self.noise == 0)

    @property
    def top1_agreement(self) -> float | None:
        return self.agreeing / self.decisions if self.decisions else None


def decisions(values: np.ndarray) -> np.ndarray | None:
    """The winning classes: along the channels of a feature map, else along the last axis.

    Integers and booleans are decisions already. A single score has none.
    """
    if values.dtype.kind != "f":
        return values
    axis = 1 if values.ndim > 3 else -1
    return values.argmax(axis) if values.ndim and values.size and values.shape[axis] > 1 else None


def score(expected: np.ndarray, actual: np.ndarray) -> Score:
    wanted, got = decisions(expected), decisions(actual)
    counts = (0, 0) if wanted is None else (int(np.sum(wanted == got)), wanted.size)
    a, b = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        signal, noise, energy, product = (
            float(np.sum(x * y)) for x, y in ((a, a), (a - b,) * 2, (b, b), (a, b))
        )
    return Score(signal, noise, energy, product, *counts)
