"""How close generated speech stays to the float model's, by its mel spectrum.

A sound that lasts one frame longer shifts all after it, unheard. So frames are paired by dynamic time
warping.
"""

import math
from collections.abc import Sequence

import numpy as np

from htpforge.evaluation.frame import Frame
from htpforge.evaluation.task import Scorer, Setup, Task, share, totals
from htpforge.model.arrays import Feed

WINDOW, HOP, BANDS = 1024, 256, 80


class Speech(Task):
    def __init__(self, setup: Setup) -> None:
        self.lower_is_better = {"mel_error": True, "length_error": True}
        output = setup.output(
            lambda values: values.dtype.kind == "f" and values.size == max(values.shape, default=0) >= HOP,
            "a float output that is one waveform",
        )
        self.settings = {"output": output, "sample_rate": setup.settings.get("sample_rate", 22050)}

    def answer(self, outputs: Feed, feed: Feed, frame: Frame) -> np.ndarray:
        return mel(outputs[self.settings["output"]], self.settings["sample_rate"])

    def differ(self, one: np.ndarray, other: np.ndarray) -> bool:
        return len(one) != len(other)

    def scorer(self, answers: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> Scorer:
        rows = [
            (
                warped_error(wanted, got),
                float(np.square(wanted).sum()),
                abs(len(got) - len(wanted)),
                len(wanted),
            )
            for got, wanted in zip(answers, labels, strict=True)
        ]
        return totals(
            rows,
            lambda noise, signal, off, frames: {
                "mel_error": share(noise, signal),
                "length_error": off / frames,
            },
        )

    def chances(self, labels: Sequence[np.ndarray]) -> float:
        return math.inf  # Every sample shows its error, however small.

    def show(self, answer: np.ndarray, *, is_label: bool = False) -> str:
        return f"{len(answer) * HOP / self.settings['sample_rate']:.3f} s"


def mel(audio: np.ndarray, rate: int) -> np.ndarray:
    """Magnitudes, as [frame, band]."""
    padded = np.pad(np.nan_to_num(audio.ravel().astype(np.float64), posinf=1, neginf=-1), WINDOW // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP] * np.hanning(WINDOW)
    edges = 700 * (np.geomspace(1, 1 + rate / 1400, BANDS + 2) - 1)
    bands = [np.interp(np.fft.rfftfreq(WINDOW, 1 / rate), edges[n : n + 3], [0, 1, 0]) for n in range(BANDS)]
    return np.abs(np.fft.rfft(frames)) @ np.transpose(bands)


def warped_error(wanted: np.ndarray, got: np.ndarray) -> float:
    """The least squared error over pairings that keep the order, and use every frame of both."""
    best = np.array([0, *[math.inf] * len(got)])
    for frame in wanted:
        costs = np.square(got - frame).sum(1)
        entered, along = np.minimum(best[:-1], best[1:]) + costs, np.cumsum(costs)
        best = np.append(math.inf, along + np.minimum.accumulate(entered - along))
    return max(round(float(best[-1]), 6), 0.0)
