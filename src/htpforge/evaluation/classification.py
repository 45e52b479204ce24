"""Top-1 and top-5 accuracy."""

import re
from collections.abc import Sequence

import numpy as np

from htpforge.api import OptionError
from htpforge.errors import UserError, did_you_mean
from htpforge.evaluation.frame import Frame
from htpforge.evaluation.task import Scorer, Setup, Task, totals
from htpforge.model.arrays import Feed
from htpforge.samples.labels import Label

_NAME_THEM = "Give verify a `dictionary`: the names of the classes, one a line, in the model's order."


def is_scores(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and values.size == max(values.shape, default=0) > 1


class Classification(Task):
    def __init__(self, setup: Setup) -> None:
        self.lower_is_better = {"top1": False, "top5": False}
        self._output = setup.output(is_scores, "an output with a score for each class")
        self.settings = {"output": self._output}
        count, names = setup.outputs[self._output].size, list(filter(str.strip, setup.names or ()))
        if names and len(names) != count:
            raise OptionError(
                "dictionary",
                f"the dictionary names {len(names)} classes, but {self._output} has {count}.",
                "List every class, one a line, in the model's order.",
            )
        self._indices = _indices(setup.labels.everything(), names, count)
        self._names = {index: name for name, index in self._indices.items()} | dict(enumerate(names))

    def answer(self, outputs: Feed, feed: Feed, frame: Frame) -> list[int]:
        return np.argsort(-outputs[self._output].ravel(), kind="stable")[:5].tolist()

    def read(self, label: Label) -> int:
        return self._indices[label.value]

    def as_label(self, answer: list[int]) -> int:
        return answer[0]

    def scorer(self, answers: Sequence[list[int]], labels: Sequence[int]) -> Scorer:
        rows = [(1, best[0] == label, label in best) for best, label in zip(answers, labels, strict=True)]
        return totals(rows, lambda count, first, five: {"top1": first / count, "top5": five / count})

    def show(self, answer: list[int] | int, *, is_label: bool = False) -> str:
        index = answer if isinstance(answer, int) else answer[0]
        return self._names.get(index, str(index))


def _indices(labels: Sequence[Label], names: Sequence[str], count: int) -> dict[str, int]:
    """Labels are the dictionary's names, or numbers, or names that sort into the model's order."""
    for label in labels:
        if not isinstance(label.value, str) or not label.value:
            raise UserError(f"{label.place}: this names no class.", "Give each sample one class.")
    written = sorted({label.value for label in labels})
    lines = [(name.strip().casefold(), index) for index, name in enumerate(names)]
    # ImageNet's lists put an id before each name.
    known = {part: i for line, i in lines for part in line.split(maxsplit=1)} | dict(lines)
    by_name = {value: known[value.casefold()] for value in written if value.casefold() in known}
    numbers = {value: int(float(value)) for value in written if re.fullmatch(r"[0-9]{1,9}(\.0+)?", value)}
    by_number = {value: number for value, number in numbers.items() if number < count}
    for found in (by_name, by_number):
        if len(found) == len(written):
            return found
    if not names and len(written) == count:
        in_order = sorted(written, key=numbers.__getitem__) if len(numbers) == count else written
        print(f"The classes are taken in this order: {', '.join(in_order)}.")
        return {value: index for index, value in enumerate(in_order)}
    stray = next(label for label in labels if label.value not in max(by_name, by_number, key=len))
    raise UserError(
        f"{stray.place}: {stray.value!r} is none of the model's {count} classes, which count from 0.",
        did_you_mean(stray.value, names) or ("Use a name from the dictionary." if names else _NAME_THEM),
    )
