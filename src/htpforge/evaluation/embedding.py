"""How close pooled embeddings stay to the float model's, and whether they keep their neighbours."""

import math
from collections.abc import Sequence

import numpy as np

from htpforge.api import OptionError
from htpforge.evaluation.frame import Frame
from htpforge.evaluation.task import Scorer, Setup, Task, totals
from htpforge.model.arrays import Feed

NEIGHBOURS = 5
_SAME = 0.99


class Embedding(Task):
    def __init__(self, setup: Setup) -> None:
        self.lower_is_better = {"cosine": False, "neighbours": False}
        self._output = setup.output(
            lambda values: values.dtype.kind == "f" and values.size > 1 and values.ndim < 5,
            "a float output of vectors",
        )
        self.settings = {"output": self._output}
        if (values := setup.outputs[self._output]).ndim == 3:
            self.settings |= {"pooling": setup.settings.get("pooling", "mean"), "mask": _mask(setup, values)}

    def answer(self, outputs: Feed, feed: Feed, frame: Frame) -> np.ndarray:
        values = np.nan_to_num(outputs[self._output].astype(np.float64), posinf=0, neginf=0)
        if values.ndim == 3:
            mask = self.settings["mask"]
            tokens = values[0, feed[mask].ravel() != 0] if mask and feed[mask].any() else values[0]
            values = {"mean": tokens.mean(0), "cls": tokens[0], "last": tokens[-1]}[self.settings["pooling"]]
        vector = (values.mean((2, 3)) if values.ndim == 4 else values).ravel()
        return vector / (np.linalg.norm(vector) or 1)

    def differ(self, one: np.ndarray, other: np.ndarray) -> bool:
        return _cosine(one, other) < _SAME

    def scorer(self, answers: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> Scorer:
        count = min(NEIGHBOURS, max((len(labels) - 1) // 2, 1))
        got, wanted = np.array(answers), np.array(labels)

        def nearest(vectors: np.ndarray, index: int) -> set[int]:
            closeness = vectors @ vectors[index]
            closeness[index] = -math.inf
            return set(np.argsort(-closeness, kind="stable")[:count].tolist())

        rows = [
            (1, _cosine(got[i], wanted[i]), len(nearest(got, i) & nearest(wanted, i)) / count)
            for i in range(len(labels))
        ]
        return totals(rows, lambda n, cosines, kept: {"cosine": cosines / n, "neighbours": kept / n})

    def chances(self, labels: Sequence[np.ndarray]) -> float:
        return math.inf  # Every sample shows its error, however small.

    def show(self, answer: np.ndarray, *, is_label: bool = False) -> str:
        return " ".join(f"{value:.3f}" for value in answer[:8]) + " ..." * (len(answer) > 8)


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return 1.0 if np.array_equal(one, other) else float(one @ other)


def _mask(setup: Setup, values: np.ndarray) -> str | None:
    """The input that tells tokens from padding. Segment ids are 0 or 1 too, but 0 at the first token."""
    fitting = {name: given.ravel() for name, given in setup.feed.items() if given.size == values.shape[1]}
    if (named := setup.settings.get("mask")) and named not in fitting:
        raise OptionError(
            "postprocess.mask",
            f"the model has no input {named} with a value for each of the {values.shape[1]} tokens.",
            f"Its inputs are {', '.join(setup.feed)}.",
        )
    flags = [name for name, given in fitting.items() if np.isin(given, (0, 1)).all() and given.any()]
    return named or min(flags, key=lambda name: -int(fitting[name][0]), default=None)
