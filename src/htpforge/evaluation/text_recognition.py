"""Greedy CTC decoding, the character error rate, and the two figures that PaddleOCR gives."""

from collections.abc import Sequence

import numpy as np

from htpforge.api import OptionError
from htpforge.errors import UserError
from htpforge.evaluation.catalog import library
from htpforge.evaluation.frame import Frame
from htpforge.evaluation.task import Scorer, Setup, Task, share, totals
from htpforge.model.arrays import Feed
from htpforge.samples.labels import Label

_PRIVATE_USE = 0xF0000  # Without a dictionary, each class is one of these characters.


def characters_for(names: Sequence[str], classes: int) -> list[str] | None:
    """Class 0 is CTC's blank, and a model may have a space after the dictionary. None if it does not fit."""
    for kept in ([name for name in names if name], list(names)):
        for table in (["", *kept], ["", *kept, " "]):
            if len(table) == classes:
                return table
    return None


class TextRecognition(Task):
    def __init__(self, setup: Setup) -> None:
        self.lower_is_better = {"cer": True, "line_accuracy": False, "norm_edit_dis": False}
        self._output = setup.output(
            lambda values: values.dtype.kind == "f" and values.squeeze().ndim == 2,
            "an output with a score for each step and character",
        )
        self._ignores_space = setup.settings.get("ignore_space", True)
        self.settings = {"output": self._output, "ignore_space": self._ignores_space}
        classes = setup.outputs[self._output].squeeze().shape[1]
        self._has_dictionary = setup.names is not None
        if setup.names is None and setup.labels.everything():
            raise OptionError(
                "task",
                "text_recognition needs the model's characters to compare its answers with the labels.",
                "Add `dictionary: FILE`, with one character a line.",
            )
        names = setup.names or [chr(_PRIVATE_USE + index) for index in range(1, classes)]
        if (table := characters_for(names, classes)) is None:
            raise OptionError(
                "dictionary",
                f"the dictionary has {sum(map(bool, names))} characters, but the {classes} classes of "
                f"{self._output} need {classes - 2}, or {classes - 1} if the model reads no space.",
                "Give the dictionary that the model was trained with, one character a line.",
            )
        self._characters = table

    def answer(self, outputs: Feed, feed: Feed, frame: Frame) -> str:
        best = outputs[self._output].squeeze().argmax(-1)
        return "".join(self._characters[index] for index in best[np.diff(best, prepend=-1) != 0])

    def read(self, label: Label) -> str:
        if not isinstance(label.value, str) or label.value.startswith('[{"'):
            raise UserError(f"{label.place}: this holds boxes, not a line's text.", "Use a detection task.")
        return label.value

    def _plain(self, text: str) -> str:
        return text.replace(" ", "") if self._ignores_space else text

    def differ(self, one: str, other: str) -> bool:
        return self._plain(one) != self._plain(other)

    def scorer(self, answers: Sequence[str], labels: Sequence[str]) -> Scorer:
        distance, rows = library("polyleven").levenshtein, []
        for read, written in zip(map(self._plain, answers), map(self._plain, labels), strict=True):
            edits = distance(read, written)
            rows.append((1, edits, len(written), edits == 0, share(edits, max(len(read), len(written)))))
        return totals(
            rows,
            lambda lines, edits, characters, same, distances: {
                "cer": edits / max(characters, 1),
                "line_accuracy": same / lines,
                "norm_edit_dis": 1 - distances / lines,
            },
        )

    def chances(self, labels: Sequence[str]) -> float:
        return sum(len(self._plain(label)) for label in labels)

    def show(self, answer: str, *, is_label: bool = False) -> str:
        return answer if self._has_dictionary else " ".join(f"#{ord(c) - _PRIVATE_USE}" for c in answer)
