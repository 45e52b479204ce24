"""DB post-processing (Liao et al., 2020) and ICDAR 2015's matching of boxes, as PaddleOCR evaluates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from htpforge.evaluation.catalog import library
from htpforge.evaluation.frame import Frame
from htpforge.evaluation.task import Scorer, Setup, Task, share, totals
from htpforge.model.arrays import Feed
from htpforge.samples.label_files import read_boxes
from htpforge.samples.labels import Label

DEFAULTS: dict[str, Any] = {
    "thresh": 0.3,
    "box_thresh": 0.6,
    "unclip_ratio": 1.5,
    "max_candidates": 1000,
    "use_dilation": False,
    "score_mode": "fast",
}
_LEAST_SIDES = 3, 5  # In pixels of the map, before a box is grown and after.
_UNREADABLE = ("###", "*")
_OVERLAP = 0.5


class Box(NamedTuple):
    corners: Any
    counts: bool = True  # An unreadable word need not be found, and finding it is no mistake.


class TextDetection(Task):
    draws_boxes = True

    def __init__(self, setup: Setup) -> None:
        self.lower_is_better = {"hmean": False, "precision": False, "recall": False}
        self._output = setup.output(
            lambda values: values.dtype.kind == "f" and values.ndim > 2 and values.squeeze().ndim == 2,
            "an output that is one map of probabilities",
        )
        if not -1e-3 < setup.outputs[self._output].min() <= setup.outputs[self._output].max() < 1.001:
            raise setup.misfit("a map of probabilities, from 0 to 1")
        self.settings = {"output": self._output} | {k: setup.settings.get(k, v) for k, v in DEFAULTS.items()}

    def answer(self, outputs: Feed, feed: Feed, frame: Frame) -> list[Box]:
        cv2, settings = library("cv2"), self.settings
        chances = outputs[self._output].squeeze().astype(np.float32)
        text = (chances > settings["thresh"]).astype(np.uint8)
        if settings["use_dilation"]:
            text = cv2.dilate(text, np.ones((2, 2), np.uint8))
        outlines = cv2.findContours(text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        boxes = []
        for outline in outlines[: settings["max_candidates"]]:
            if (core := _rectangle(outline, _LEAST_SIDES[0])) is None:
                continue
            scored = core if settings["score_mode"] == "fast" else outline.reshape(-1, 2)
            if _mean_inside(chances, scored) < settings["box_thresh"]:
                continue
            grown = _grown(core, settings["unclip_ratio"])
            if len(grown) == 1 and (box := _rectangle(np.array(grown[0]), _LEAST_SIDES[1])) is not None:
                corners = frame.to_image(box * np.divide(frame.size, chances.shape[::-1]))
                boxes.append(Box(np.clip(np.round(corners), 0, frame.image_size)))
        return boxes

    def read(self, label: Label) -> list[Box]:
        if isinstance(label.value, list):
            unit = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
            return [
                Box(unit * each["bbox"][2:] + each["bbox"][:2], not each["iscrowd"]) for each in label.value
            ]
        found = read_boxes(label.value or "[]", label.place)
        return [Box(np.array(corners), text not in _UNREADABLE) for corners, text in found]

    def differ(self, one: list[Box], other: list[Box]) -> bool:
        return len(set(count_matches(one, other))) > 1

    def scorer(self, answers: Sequence[list[Box]], labels: Sequence[list[Box]]) -> Scorer:
        return totals(
            [count_matches(*pair) for pair in zip(answers, labels, strict=True)],
            lambda matched, found, wanted: {
                "hmean": share(2 * matched, found + wanted),
                "precision": share(matched, found),
                "recall": share(matched, wanted),
            },
        )

    def chances(self, labels: Sequence[list[Box]]) -> float:
        return sum(box.counts for boxes in labels for box in boxes)

    def show(self, answer: list[Box], *, is_label: bool = False) -> list[tuple[str, Any]]:
        return [("", box.corners) for box in answer if box.counts]


def _rectangle(points: np.ndarray, least_side: int) -> np.ndarray | None:
    """The corners of the smallest one around the points, unless it is thinner than that."""
    cv2 = library("cv2")
    found = cv2.minAreaRect(points)
    return cv2.boxPoints(found) if min(found[1]) >= least_side else None


def _mean_inside(chances: np.ndarray, corners: np.ndarray) -> float:
    cv2, last = library("cv2"), np.array(chances.shape[::-1]) - 1
    start, end = (
        np.clip(x, 0, last).astype(int) for x in (np.floor(corners.min(0)), np.ceil(corners.max(0)))
    )
    window = chances[start[1] : end[1] + 1, start[0] : end[0] + 1]
    inside = cv2.fillPoly(np.zeros(window.shape, np.uint8), [(corners - start).astype(np.int32)], 1)
    return cv2.mean(window, inside)[0]


def _grown(corners: np.ndarray, ratio: float) -> list[Any]:
    """DB finds a shrunk core of each line. This undoes the shrinking."""
    clipper, shape = library("pyclipper"), library("shapely").Polygon(corners)
    offset = clipper.PyclipperOffset()
    offset.AddPath(corners, clipper.JT_ROUND, clipper.ET_CLOSEDPOLYGON)
    return offset.Execute(shape.area * ratio / shape.length)


def count_matches(found: Sequence[Box], wanted: Sequence[Box]) -> tuple[int, int, int]:
    """How many boxes match, how many were found and how many were wanted. Each label takes the first that
    overlaps it enough."""

    def shapes(boxes: Sequence[Box], counts: bool) -> list[Any]:
        made = (
            library("shapely").Polygon(b.corners) for b in boxes if b.counts == counts and len(b.corners) > 2
        )
        return [shape for shape in made if shape.is_valid]

    def common(one: Any, other: Any) -> float:
        return one.intersection(other).area if one.intersects(other) else 0

    labels, unreadable = shapes(wanted, True), shapes(wanted, False)
    free = [
        s for s in shapes(found, True) if all(common(s, other) <= _OVERLAP * s.area for other in unreadable)
    ]
    count = len(free)
    for label in labels:
        for index, shape in enumerate(free):
            if (both := common(shape, label)) and both / shape.union(label).area > _OVERLAP:
                del free[index]
                break
    return count - len(free), count, len(labels)
