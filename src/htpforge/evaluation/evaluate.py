"""A task's metrics for the float model and for another, with an interval of their difference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from htpforge.errors import UserError
from htpforge.evaluation import settings
from htpforge.evaluation.classification import Classification
from htpforge.evaluation.embedding import Embedding
from htpforge.evaluation.frame import Frame, frame_for
from htpforge.evaluation.metric import drops
from htpforge.evaluation.object_detection import ObjectDetection
from htpforge.evaluation.own_function import OwnFunction
from htpforge.evaluation.speech import Speech
from htpforge.evaluation.task import Setup, Task
from htpforge.evaluation.text_detection import TextDetection
from htpforge.evaluation.text_recognition import TextRecognition
from htpforge.model.arrays import Feed
from htpforge.model.metadata import INFERENCE_YML
from htpforge.samples.inference_yml import parse
from htpforge.samples.labels import Labels, read_labels
from htpforge.samples.store import SampleSet

_TYPES: dict[str, Callable[[Setup], Task]] = {
    "classification": Classification,
    "text_recognition": TextRecognition,
    "text_detection": TextDetection,
    "object_detection": ObjectDetection,
    "embedding": Embedding,
    "speech": Speech,
}
_UNSEEN = 3
"""A change that did not show in n chances may still, at 95%, happen this often in n."""


@dataclass(frozen=True)
class Case:
    """One sample, or one row of a batch of different ones: its label, and both models' answers."""

    index: int
    row: int
    frame: Frame
    label: Any
    expected: Any
    actual: Any


class Evaluation:
    """`options` has `task`, and may have `dictionary` and `postprocess`. `split` names the samples."""

    def __init__(
        self,
        options: Mapping[str, Any],
        metadata: Mapping[str, str],
        labels: Labels,
        split: str,
        preprocess: Mapping[str, Any] | None,
    ) -> None:
        self._options, self._metadata, self._preprocess = options, metadata, preprocess or {}
        self._given = getattr(labels, split) if options["task"] not in ("embedding", "speech") else {}
        self._labels = labels if self._given else Labels()
        self.has_labels = bool(self._given)
        self.task: Task

    @classmethod
    def of(
        cls,
        options: Mapping[str, Any],
        model: onnx.ModelProto,
        labels: Path | None,
        samples: SampleSet,
        split: str,
    ) -> "Evaluation":
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        return cls(options, metadata, read_labels(labels), split, samples.preprocess)

    def _make_task(self, feed: Feed, outputs: Feed) -> Task:
        options = self._options
        if callable(options["task"]):
            return OwnFunction(options["task"])
        names, config = (
            settings.read_dictionary(options["dictionary"]) if "dictionary" in options else (None,) * 2
        )
        config = config or parse(self._metadata.get(INFERENCE_YML, ""))
        chosen = settings.settings_of(config, options["task"]) | options.get("postprocess", {})
        names = settings.names_of(config, self._metadata) if names is None else names
        return _TYPES[options["task"]](Setup(chosen, names, self._labels, feed, outputs))

    def prepare(self, feed: Feed, expected: Feed) -> None:
        """The float model's outputs on one sample settle the task. What does not fit it is refused here."""
        if not hasattr(self, "task"):
            self.task = self._make_task(*self._rows(feed, expected)[0])
            self._read = {source: self.task.read(label) for source, label in self._given.items()}

    def _rows(self, feed: Feed, *results: Feed) -> list[tuple[Feed, ...]]:
        """A batch that one sample has filled counts once."""
        arrays = [values for each in (feed, *results) for values in each.values() if values.ndim > 1]
        sizes = {len(values) for values in arrays}
        if len(sizes) != 1 or sizes == {1} or callable(self._options["task"]):
            return [(feed, *results)]
        is_filled = all((values == values[:1]).all() for values in feed.values() if values.ndim > 1)
        return [
            tuple({n: v[row : row + 1] if v.ndim > 1 else v for n, v in x.items()} for x in (feed, *results))
            for row in range(1 if is_filled else sizes.pop())
        ]

    def cases(self, index: int, source: str, feed: Feed, expected: Feed, actual: Feed) -> list[Case]:
        """None for a sample without a label, where others have one."""
        self.prepare(feed, expected)
        task, label, rows = self.task, self._given.get(source), self._rows(feed, expected, actual)
        if self.has_labels and label is None:
            return []
        if label and len(rows) > 1:
            raise UserError(
                f"{label.place}: {source} has one label, but holds a batch of {len(rows)} different samples.",
                "Save one sample a file.",
            )
        resize, found = self._options.get("postprocess", {}).get("resize"), []
        frame = frame_for(feed, label if task.draws_boxes else None, self._preprocess, resize)
        for row, (given, *results) in enumerate(rows):
            exact, rough = (task.answer(outputs, given, frame) for outputs in results)
            found.append(
                Case(index, row, frame, self._read[source] if label else task.as_label(exact), exact, rough)
            )
        return found

    def metrics(self, cases: Sequence[Case], *, intervals: bool = True) -> dict[str, dict[str, Any]]:
        """Each metric's values, and their difference (binary less float) with a paired bootstrap of it."""
        task, labels, count = self.task, [case.label for case in cases], len(cases)
        if not cases:
            raise UserError("None of the samples in use has a label.", "Label more, or raise `limit`.")
        exact = task.scorer([case.expected for case in cases], labels)
        rough = task.scorer([case.actual for case in cases], labels)
        before, after = exact(np.arange(count)), rough(np.arange(count))
        generator = np.random.default_rng(0)
        drawn = (generator.integers(count, size=count) for _ in range(task.resamples * intervals))
        pairs = [(exact(picked), rough(picked)) for picked in drawn]
        least = min(_UNSEEN / max(task.chances(labels), 1), 1)
        found = {}
        for name, lower_is_better in task.lower_is_better.items():
            difference = after[name] - before[name]
            spread = np.array([difference, *(b[name] - a[name] for a, b in pairs)])
            low, high = np.percentile(spread[np.isfinite(spread)], [2.5, 97.5])
            step = max(least, min(_UNSEEN / count, 1)) if name == "line_accuracy" else least
            found[name] = {
                "float": _short(before[name]),
                "binary": _short(after[name]),
                "difference": _short(difference),
                "interval": [_short(min(low, difference - step)), _short(max(high, difference + step))],
                "lower_is_better": lower_is_better,
            }
        return found

    def drop(self, cases: Sequence[Case]) -> float:
        """How much worse the first metric is."""
        return drops(next(iter(self.metrics(cases, intervals=False).values())))[0]

    @property
    def name(self) -> str:
        return self.task.name if isinstance(self.task, OwnFunction) else self._options["task"]


def _short(value: float) -> float:
    return round(float(value), 8) + 0.0
