"""Each task on outputs made by hand, so that the right figures are known."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.evaluation.catalog import check_task
from htpforge.evaluation.evaluate import Evaluation
from htpforge.evaluation.frame import Frame
from htpforge.model.metadata import INFERENCE_YML
from htpforge.samples.labels import Label, Labels
from support.models import noise

IMAGE = {"x": np.zeros((1, 3, 64, 64), np.float32)}


def scores(task, pairs, labels=(), *, feed=IMAGE, config="", size=None, categories=(), resize=None):
    """Each metric's (float, binary). `pairs` has both models' outputs for each sample."""
    given = {str(n): Label(value, f"l:{n}", size) for n, value in enumerate(labels)}
    everything = Labels({}, given, dict(categories))
    evaluation = Evaluation(
        {"task": task}, {INFERENCE_YML: config}, everything, "holdout", {"resize": resize}
    )
    named = [[x if isinstance(x, dict) else {"y": np.float32(x)} for x in pair] for pair in pairs]
    cases = [case for n, pair in enumerate(named) for case in evaluation.cases(n, str(n), feed, *pair)]
    metrics = evaluation.metrics(cases)
    assert all(m["interval"][0] <= m["difference"] <= m["interval"][1] for m in metrics.values())
    return {name: pytest.approx((m["float"], m["binary"]), abs=1e-6) for name, m in metrics.items()}


def test_classification():
    falling, rising = [np.arange(8)[::-1]], [np.arange(8)]
    pairs = [(falling, falling), (falling, rising), (rising, rising), (rising, rising)]
    assert scores("classification", pairs, "0067") == {"top1": (0.75, 0.5), "top5": (1, 0.75)}
    assert scores("classification", pairs)["top1"] == (1, 0.75)
    with pytest.raises(UserError, match="l:1: '8' is none of the model's 8 classes"):
        scores("classification", pairs, "0867")


def test_text_recognition():
    def steps(text):
        return np.eye(5)[None, ["-abc ".index(c) for c in text]]

    config = "PostProcess: {name: CTCLabelDecode, character_dict: [a, b, c]}"
    pairs = [(steps("aa-ab-"), steps("aaaab-")), (steps("c cb--"), steps("c-cb--"))]
    found = scores("text_recognition", pairs, ["aab", "c cb"], config=config)
    assert (found["cer"], found["line_accuracy"]) == ((0, 1 / 6), (1, 0.5))
    assert scores("text_recognition", pairs)["line_accuracy"] == (1, 0)
    with pytest.raises(UserError, match="has 2 characters"):
        scores("text_recognition", pairs, ["a", "b"], config=config.replace(", c]", "]"))


def test_text_detection_in_the_images_own_pixels():
    def chances(*tops):
        found = np.zeros((1, 1, 64, 64))
        for top in tops:
            found[0, 0, top : top + 6, 12:52] = 0.7
        return found

    def box(top, text):
        corners = [(8, top - 3), (55, top - 3), (55, top + 8), (8, top + 8)]
        return {"transcription": text, "points": [(4 * x, 2 * y) for x, y in corners]}

    labels = [json.dumps([box(8, "a"), box(28, "b"), box(48, "###")])]
    given = [(chances(8, 28, 48), chances(8))], labels
    options = {"size": (256, 128), "resize": "stretch"}
    found = scores("text_detection", *given, **options)
    assert found == {"hmean": (1, 2 / 3), "precision": (1, 1), "recall": (1, 0.5)}
    strict = "PostProcess: {name: DBPostProcess, box_thresh: 0.8}"
    assert scores("text_detection", *given, config=strict, **options)["recall"] == (0, 0)


def head(kind, count):
    """The first `count` of two objects, one of each class."""
    boxes, chances = np.zeros((20, 4)), np.zeros((20, 2))
    boxes[:count] = np.array([(16, 16, 16, 8), (40, 44, 8, 24)])[:count]
    chances[:count] = 0.9 * np.eye(2)[:count]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    outputs = {
        "yolov5": [np.hstack([boxes, np.ones((20, 1)), chances])],
        "yolov8": [np.hstack([boxes, chances]).T],
        "yolov10": [np.column_stack([corners, chances.max(1), chances.argmax(1)])],
        "ppyoloe": [corners, chances.T],
        "detr": [np.column_stack([20 * chances, np.full(20, 9)]), boxes / 64],
        "rt_detr": [20 * chances - 10, boxes / 64],
    }[kind]
    return {f"out{n}": np.float32([values]) for n, values in enumerate(outputs)}


@pytest.mark.parametrize("kind", ["yolov5", "yolov8", "yolov10", "ppyoloe", "detr", "rt_detr"])
def test_object_detection_finds_the_head(kind):
    boxes = {3: [16, 24, 32, 16], 9: [72, 64, 16, 48]}
    label = [{"bbox": box, "area": 500, "category_id": key, "iscrowd": 0} for key, box in boxes.items()]
    pairs, categories = [(head(kind, 2), head(kind, 1))], {3: "cat", 9: "dog"}
    found = scores("object_detection", pairs, [label], size=(128, 128), categories=categories, resize="fit")
    assert found == {"map": (1, 0.5), "map50": (1, 0.5)}
    assert scores("object_detection", pairs)["map"] == (1, 0.5)


def test_an_embedding_leaves_padding_out():
    feed = {"segments": np.int64([[0, 1, 0, 0]]), "mask": np.int64([[1, 1, 1, 0]])}
    tokens = [noise(1, 4, 8, seed=seed) for seed in range(12)]
    spoiled = [(each, each * [[1], [1], [1], [-50]]) for each in tokens]
    assert scores("embedding", spoiled, feed=feed) == {"cosine": (1, 1), "neighbours": (1, 1)}
    assert scores("embedding", [(x, -x) for x in tokens], feed=feed) == {
        "cosine": (1, -1),
        "neighbours": (1, 1),
    }


@given(*[st.integers(8, 900)] * 4, st.sampled_from(["stretch", "pad", "fit", "letterbox", "crop"]))
def test_points_return_from_the_input_to_the_image(a, b, c, d, resize):
    frame, points = Frame.of((a, b), (c, d), resize), noise(5, 2) * 100
    assert frame.to_image(frame.to_input(points)) == pytest.approx(points, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "clasification"}, "there is no task"),
        ({"max_drop": 0.1}, "no task to apply to"),
        ({"task": "Text Detection", "max_drop": 2}, "is a fraction"),
        ({"task": "embedding", "postprocess": {"thresh": 0.1}}, "has no setting thresh"),
    ],
)
def test_options_that_cannot_be_meant(options, message):
    with pytest.raises(UserError, match=message):
        check_task(options)
