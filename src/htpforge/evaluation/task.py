"""What every task does: read an answer from a model's outputs, and score answers against labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from htpforge.api import OptionError
from htpforge.errors import did_you_mean
from htpforge.evaluation.frame import Frame
from htpforge.model.arrays import Feed
from htpforge.samples.labels import Label, Labels

Scorer = Callable[[np.ndarray], Mapping[str, float]]
"""Gives the metrics over the samples with these indices, which may repeat."""


@dataclass(frozen=True)
class Setup:
    """What a task is made from. `feed` and `outputs` are the float model's, on one sample."""

    settings: Mapping[str, Any]
    names: Sequence[str] | None  # The dictionary: characters, or the names of classes.
    labels: Labels
    feed: Feed
    outputs: Feed

    def output(self, fits: Callable[[np.ndarray], bool], wanted: str) -> str:
        """The output that the user has named, or else the first that fits."""
        named = self.settings.get("output")
        if named is not None and named not in self.outputs:
            fix = did_you_mean(named, self.outputs) or f"It has {', '.join(self.outputs)}."
            raise OptionError("postprocess.output", f"the model has no output {named}.", fix)
        for name in [named] if named else self.outputs:
            if fits(self.outputs[name]):
                return name
        raise self.misfit(wanted)

    def misfit(self, wanted: str) -> OptionError:
        found = ", ".join(f"{name} {list(values.shape)}" for name, values in self.outputs.items())
        return OptionError(
            "task",
            f"this task needs {wanted}, but the model gives {found}.",
            "Choose another task or output, or score it with your own function: `task: file.py:name`.",
        )


class Task(ABC):
    lower_is_better: Mapping[str, bool]
    """For each metric. The first is the one that `max_drop` gates."""

    settings: dict[str, Any]
    """Those in effect."""

    resamples: ClassVar[int] = 1000
    draws_boxes: ClassVar[bool] = False

    @abstractmethod
    def answer(self, outputs: Feed, feed: Feed, frame: Frame) -> Any: ...

    @abstractmethod
    def scorer(self, answers: Sequence[Any], labels: Sequence[Any]) -> Scorer: ...

    @abstractmethod
    def show(self, answer: Any, *, is_label: bool = False) -> Any:
        """Text or, if it `draws_boxes`, a caption and the corners for each."""

    def read(self, label: Label) -> Any:
        return label.value

    def as_label(self, answer: Any) -> Any:
        return answer

    def differ(self, one: Any, other: Any) -> bool:
        return bool(self.as_label(one) != self.as_label(other))

    def chances(self, labels: Sequence[Any]) -> float:
        """How many single things there are to get wrong."""
        return len(labels)


def totals(rows: Sequence[Sequence[float]], metrics: Callable[..., Mapping[str, float]]) -> Scorer:
    """For metrics that follow from sums over the samples. `metrics` gets the sum of each column."""
    table = np.array(rows, np.float64)
    return lambda picked: metrics(*table[picked].sum(0))


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
