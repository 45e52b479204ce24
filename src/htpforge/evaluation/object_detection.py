"""COCO's mean average precision, from pycocotools."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from htpforge.api import OptionError
from htpforge.errors import UserError
from htpforge.evaluation.catalog import library
from htpforge.evaluation.detection_heads import MOST_BOXES, Head, find_head, overlaps
from htpforge.evaluation.frame import Frame
from htpforge.evaluation.task import Scorer, Setup, Task
from htpforge.model.arrays import Feed
from htpforge.samples.labels import Label

SURE = 0.25  # The score from which a box is shown, and serves as a label.
_UNLABELLED = -1
Annotations = list[dict[str, Any]]


class ObjectDetection(Task):
    """An answer has rows of left, top, right, bottom, score and category."""

    resamples = 100
    draws_boxes = True

    def __init__(self, setup: Setup) -> None:
        self.lower_is_better = {"map": False, "map50": False}
        names, categories = list(filter(str.strip, setup.names or ())), setup.labels.categories
        head = find_head(setup.outputs, setup.settings.get("head"), len(names or categories))
        if head is None:
            raise setup.misfit("a YOLO or DETR head, whose scores are from 0 to 1 where it has one output")
        self._head, self._iou = head, setup.settings.get("nms_iou", 0.7)
        self.settings = {"head": head.kind, "nms_iou": self._iou}
        self._ids = _category_ids(head, names, categories) if categories else None
        self._names = dict(categories or enumerate(names))

    def answer(self, outputs: Feed, feed: Feed, frame: Frame) -> np.ndarray:
        found = self._head.detect(outputs, frame.size, self._iou)
        corners = np.clip(frame.to_image(found[:, :4].reshape(-1, 2)), 0, frame.image_size)
        found[:, :4] = corners.reshape(-1, 4)
        if self._ids is not None:
            found[:, 5] = [self._ids.get(int(index), _UNLABELLED) for index in found[:, 5]]
        return found[found[:, 5] != _UNLABELLED]

    def read(self, label: Label) -> Annotations:
        if not isinstance(label.value, list):
            raise UserError(f"{label.place}: object_detection needs boxes.", "Give the labels as COCO JSON.")
        return label.value

    def as_label(self, answer: np.ndarray) -> Annotations:
        return _annotations(answer[answer[:, 4] >= SURE])

    def differ(self, one: np.ndarray, other: np.ndarray) -> bool:
        one, other = one[one[:, 4] >= SURE], other[other[:, 4] >= SURE]
        return len(one) != len(other) or any(overlaps(box, other).max() < 0.75 for box in one)

    def scorer(self, answers: Sequence[np.ndarray], labels: Sequence[Annotations]) -> Scorer:
        """Boxes are matched once. A resample only adds up other images' matches."""
        ids = sorted({each["category_id"] for found in labels for each in found})
        if not ids:
            return lambda picked: {"map": 0, "map50": 0}
        with contextlib.redirect_stdout(io.StringIO()):
            sets = _dataset(labels, ids), _dataset([_annotations(found) for found in answers], ids)
            coco = library("pycocotools.cocoeval").COCOeval(*sets, "bbox")
            coco.params.areaRng, coco.params.maxDets = coco.params.areaRng[:1], [MOST_BOXES]
            coco.evaluate()
        matches = np.array(coco.evalImgs, object).reshape(len(ids), len(labels))

        def score(picked: np.ndarray) -> Mapping[str, float]:
            coco.evalImgs = matches[:, picked].ravel().tolist()
            with contextlib.redirect_stdout(io.StringIO()):
                coco.accumulate()
            precision = coco.eval["precision"]
            known = (values[values > -1] for values in (precision, precision[0]))
            return {name: v.mean() if v.size else 0 for name, v in zip(("map", "map50"), known, strict=True)}

        return score

    def chances(self, labels: Sequence[Annotations]) -> float:
        return sum(map(len, labels))

    def show(self, answer: Any, *, is_label: bool = False) -> list[tuple[str, Any]]:
        unit = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
        return [
            (
                self._names.get(kind := each["category_id"], str(kind)),
                unit * each["bbox"][2:] + each["bbox"][:2],
            )
            for each in (answer if is_label else self.as_label(answer))
        ]


def _category_ids(head: Head, names: Sequence[str], categories: Mapping[int, str]) -> dict[int, int]:
    """For each class of the model: by name, by order, or, as DETR has it, by the id itself."""
    by_name = {name.strip().casefold(): key for key, name in categories.items()}
    named = {
        i: by_name[plain] for i, name in enumerate(names) if (plain := name.strip().casefold()) in by_name
    }
    if len(named) == len(categories):
        return named
    if (head.classes or len(names)) in (0, len(categories)):
        return dict(enumerate(sorted(categories)))
    if head.kind == "detr" and not names and max(categories) < head.classes:
        return {key: key for key in categories}
    missing = next(name for key, name in categories.items() if key not in named.values())
    raise OptionError(
        "dictionary",
        f"the model has {head.classes or len(names)} classes and the labels have {len(categories)} "
        f"categories, so it is not known which class is {missing!r}.",
        "Give a `dictionary`: the model's classes, one a line, named as in the labels.",
    )


def _annotations(found: np.ndarray) -> Annotations:
    return [
        {
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "score": score,
            "category_id": int(category),
            "iscrowd": 0,
        }
        for left, top, right, bottom, score, category in found.tolist()
    ]


def _dataset(images: Sequence[Annotations], ids: Sequence[int]) -> Any:
    boxes = [each | {"image_id": number} for number, found in enumerate(images) for each in found]
    coco = library("pycocotools.coco").COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(len(images))],
        "annotations": [each | {"id": number} for number, each in enumerate(boxes, 1)],
        "categories": [{"id": key} for key in ids],
    }
    coco.createIndex()
    return coco
