"""From the outputs of a YOLO or DETR head to boxes, scores and classes."""

from dataclasses import dataclass

import numpy as np

from htpforge.model.arrays import Feed
from htpforge.samples.placement import Size

LEAST_SCORE = 0.001
MOST_BOXES = 100  # COCO counts no more for an image.
_MOST_CANDIDATES = 3000
_CORNERED = ("yolov10", "ppyoloe")  # The others give a centre and a size.
_SUPPRESSED = ("yolov5", "yolov8", "ppyoloe")
_OF_TWO_OUTPUTS = ("ppyoloe", "detr", "rt_detr")


@dataclass(frozen=True)
class Head:
    kind: str
    boxes: str  # The output that holds them,
    scores: str  # and the one that holds the scores, which may be the same.
    is_normalized: bool = False  # Boxes are from 0 to 1, not in pixels.
    classes: int = 0  # 0 if the head does not show it.

    def table(self, outputs: Feed) -> tuple[np.ndarray, np.ndarray]:
        """[boxes, 4], and [boxes, classes]. For yolov10, the second has a score and a class."""
        boxes, scores = (outputs[name][0].astype(np.float64) for name in (self.boxes, self.scores))
        if self.boxes == self.scores:
            rows = boxes.T if self.kind != "yolov10" and len(boxes) < boxes.shape[1] else boxes
            return rows[:, :4], rows[:, 5:] * rows[:, 4:5] if self.kind == "yolov5" else rows[:, 4:]
        scores = scores if len(scores) == len(boxes) else scores.T
        if self.kind == "detr":  # The last class is "no object".
            powers = np.exp(scores - scores.max(1, keepdims=True))
            return boxes, (powers / powers.sum(1, keepdims=True))[:, :-1]
        return boxes, (1 + np.tanh(scores / 2)) / 2 if self.kind == "rt_detr" else scores

    def detect(self, outputs: Feed, size: Size, nms_iou: float) -> np.ndarray:
        """Rows of left, top, right, bottom (in the input's pixels), score and class, the best first."""
        boxes, scores = map(np.nan_to_num, self.table(outputs))
        if self.kind not in _CORNERED:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        boxes = boxes * (np.tile(size, 2) if self.is_normalized else 1)
        if self.kind == "yolov10":
            found = np.column_stack([boxes, scores[:, 0], np.rint(scores[:, 1])])
        elif self.kind == "detr":
            found = np.column_stack([boxes, scores.max(1), scores.argmax(1)])
        else:
            rows, classes = np.nonzero(scores > LEAST_SCORE)
            found = np.column_stack([boxes[rows], scores[rows, classes], classes])
        found = found[np.argsort(-found[:, 4], kind="stable")[:_MOST_CANDIDATES]]
        found = found[found[:, 4] > LEAST_SCORE]
        return _suppressed(found, nms_iou) if self.kind in _SUPPRESSED else found[:MOST_BOXES]


def overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, which is 0 between classes."""
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    both = np.maximum(sides, 0).prod(1)
    either = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1) - both
    return both / np.maximum(either, 1e-12) * (others[:, 5] == box[5])


def _suppressed(found: np.ndarray, iou: float) -> np.ndarray:
    kept: list[np.ndarray] = []
    while len(found) and len(kept) < MOST_BOXES:
        kept.append(found[0])
        found = found[1:][overlaps(found[0], found[1:]) <= iou]
    return np.reshape(kept, (-1, 6))


def find_head(outputs: Feed, kind: str | None, classes: int) -> Head | None:
    """By the float model's outputs on one sample. `classes` is how many are expected, or 0."""
    tables = {name: values[0] for name, values in outputs.items() if values.ndim == 3}
    boxes = next((name for name, values in tables.items() if values.shape[1] == 4), None)
    scores = next(
        (n for n, v in tables.items() if boxes and n != boxes and len(tables[boxes]) in v.shape), None
    )
    if boxes and scores and kind in (None, *_OF_TWO_OUTPUTS):
        values = tables[scores]
        if not kind and 0 <= values.min() <= values.max() <= 1:
            kind = "ppyoloe"
        kind = kind or ("detr" if np.mean(values.argmax(1) == values.shape[1] - 1) > 0.5 else "rt_detr")
    elif kind not in _OF_TWO_OUTPUTS and (
        boxes := next((n for n in tables if min(tables[n].shape) > 4), None)
    ):
        scores, values = boxes, tables[boxes]
        if not kind and values.shape[1] == 6 and (values[:, 5] == np.rint(values[:, 5])).all():
            kind = "yolov10"
        has_objectness = min(values.shape) == classes + 5 if classes else len(values) > values.shape[1] > 5
        kind = kind or ("yolov5" if has_objectness else "yolov8")
    else:
        return None
    assert boxes and scores
    corners, table = Head(kind, boxes, scores).table(outputs)
    if kind != "yolov10" and not (table.size and -1e-3 < table.min() <= table.max() < 1.001):
        return None
    return Head(kind, boxes, scores, bool(corners.max() <= 2), table.shape[1] * (kind != "yolov10"))
