"""The user's own function over the whole set."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from htpforge.api import OptionError
from htpforge.evaluation.frame import Frame
from htpforge.evaluation.task import Scorer, Task
from htpforge.functions import function_name
from htpforge.model.arrays import Feed

_FIX = (
    "It is called as f(outputs, labels), with a map of arrays and a label for each sample. It returns a "
    "number and which way is better, as in {'wer': 0.12, 'lower_is_better': True}."
)
_DIRECTION = "lower_is_better"


class OwnFunction(Task):
    resamples = 200

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.name = function, function_name(function)
        self.lower_is_better, self.settings = {}, {}

    def answer(self, outputs: Feed, feed: Feed, frame: Frame) -> Feed:
        for values in outputs.values():  # It sees them many times.
            values.flags.writeable = False
        return outputs

    def differ(self, one: Feed, other: Feed) -> bool:
        return False  # Only the function knows what an answer is.

    def scorer(self, answers: Sequence[Feed], labels: Sequence[Any]) -> Scorer:
        return lambda picked: self._call([dict(answers[i]) for i in picked], [labels[i] for i in picked])

    def _call(self, outputs: list[Feed], labels: list[Any]) -> dict[str, float]:
        try:
            given = self._function(outputs, labels)
            found = dict(given) if isinstance(given, Mapping) else {self.name: given}
            lower = found.pop(_DIRECTION, getattr(self._function, _DIRECTION, None))
            metrics = {str(name): float(value) for name, value in found.items()}
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise OptionError("task", f"{self.name} failed with {cause}", _FIX) from None
        directions = {name: lower.get(name) if isinstance(lower, Mapping) else lower for name in metrics}
        if not metrics or not all(isinstance(each, bool | np.bool_) for each in directions.values()):
            raise OptionError("task", f"{self.name} does not say whether lower is better.", _FIX)
        if not self.lower_is_better or len(set(map(id, labels))) == len(labels):  # A resample may be odd.
            for name in (name for name, value in metrics.items() if not math.isfinite(value)):
                raise OptionError("task", f"{self.name} returned {metrics[name]} for {name}.", _FIX)
        self.lower_is_better = self.lower_is_better or {name: bool(x) for name, x in directions.items()}
        return metrics

    def chances(self, labels: Sequence[Any]) -> float:
        return math.inf

    def show(self, answer: Any, *, is_label: bool = False) -> str:
        return ""
