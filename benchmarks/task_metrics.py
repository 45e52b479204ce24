"""htpforge's CER, hmean and mAP beside PaddleOCR's and COCO's own evaluation, on the same predictions.

    python benchmarks/task_metrics.py --paddleocr CHECKOUT [--seed 0]

PaddleOCR's decoding and metrics run from a checkout of it, since its wheel lacks the metrics. The OCR
predictions are the float models' on 200 labelled images with noise added, so that there are mistakes.
"""

import argparse
import contextlib
import io
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ocr
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from htpforge.evaluation.evaluate import Evaluation
from htpforge.model.arrays import Feed
from htpforge.model.io import load
from htpforge.runtime import cpu_session
from htpforge.samples.labels import Label, Labels, read_labels
from htpforge.samples.store import read_samples

SAMPLES, NOISE = 200, {"rec": 0.7, "det": 1.0}
SIDE, QUERIES, CLASSES = 320, 100, 5
Figures = dict[str, float]


def ours(options: dict[str, Any], labels: Labels, feed: Feed, results: dict[str, Feed]) -> Figures:
    evaluation = Evaluation(options, {}, labels, "holdout", {"resize": "stretch"})
    cases = [
        case for name, found in results.items() for case in evaluation.cases(0, name, feed, found, found)
    ]
    return {name: each["binary"] for name, each in evaluation.metrics(cases, intervals=False).items()}


def predictions(name: str, repo: Path, seed: int) -> tuple[Labels, Feed, dict[str, Feed]]:
    ocr.write_repo(repo, ocr.MODELS[name], 48, {}, seed, SAMPLES)
    ocr.run(ocr.doit("samples"), repo)
    session = cpu_session(load(repo / "artifacts/simplify/model.onnx"))
    labels = read_labels(repo / "artifacts/samples/labels.json")
    holdout, generator = read_samples(repo / "artifacts/samples/samples").holdout, np.random.default_rng(seed)
    results = {}
    for source, feed in zip(holdout.sources, holdout, strict=True):
        if source in labels.holdout:
            noise = generator.normal(0, generator.uniform(0, NOISE[name]), feed["x"].shape)
            results[source] = {"y": session.run(None, {"x": feed["x"] + noise.astype(np.float32)})[0]}
    return labels, holdout[0], results


def edits(one: str, other: str) -> int:
    row = list(range(len(other) + 1))
    for letter in one:
        above, row = row, [row[0] + 1]
        for index, wanted in enumerate(other):
            row.append(min(row[-1] + 1, above[index + 1] + 1, above[index] + (letter != wanted)))
    return row[-1]


def recognition(code: Path, labels: Labels, results: dict[str, Feed]) -> Figures:
    """PaddleOCR has no CER, so that is counted here, on the text that it decodes."""
    decoder = runpy.run_path(str(code / "postprocess/rec_postprocess.py"))["CTCLabelDecode"]
    decode = decoder(str(ocr.task_of("rec")["dictionary"]), use_space_char=True)
    read = [decode(found["y"])[0] for found in results.values()]
    written = [(labels.holdout[name].value, 1) for name in results]
    found = runpy.run_path(str(code / "metrics/rec_metric.py"))["RecMetric"]()((read, written))
    pairs = [(a.replace(" ", ""), b.replace(" ", "")) for (a, _), (b, _) in zip(read, written, strict=True)]
    cer = sum(edits(a, b) for a, b in pairs) / sum(len(b) for _, b in pairs)
    return {"cer": cer, "line_accuracy": found["acc"], "norm_edit_dis": found["norm_edit_dis"]}


def detection(code: Path, labels: Labels, results: dict[str, Feed]) -> Figures:
    finder = runpy.run_path(str(code / "postprocess/db_postprocess.py"))["DBPostProcess"]
    find = finder(thresh=0.3, box_thresh=0.6, unclip_ratio=1.5)
    judge, scores = runpy.run_path(str(code / "metrics/eval_det_iou.py"))["DetectionIoUEvaluator"](), []
    for name, found in results.items():
        label = labels.holdout[name]
        assert label.size
        boxes = find({"maps": found["y"]}, [(*label.size[::-1], 1, 1)])[0]["points"]
        wanted = [box | {"ignore": False} for box in json.loads(label.value)]
        scores.append(judge.evaluate_image(wanted, [{"points": box} for box in boxes]))
    return judge.combine_results(scores)


def objects(seed: int) -> tuple[Figures, Figures]:
    """A DETR head's outputs are made up around seeded boxes, of which some are crowds."""
    generator, results, given, wanted, found = np.random.default_rng(seed), {}, {}, [], []
    for image in range(64):
        boxes = np.hstack(
            [generator.uniform(0.3, 0.7, (QUERIES, 2)), generator.uniform(0.1, 0.4, (QUERIES, 2))]
        )
        kinds, count = generator.integers(CLASSES, size=QUERIES), generator.integers(6)
        logits = generator.normal(0, 1, (QUERIES, CLASSES + 1)) + 2 * np.eye(CLASSES + 1)[CLASSES]
        logits[np.arange(count), kinds[:count]] += 4
        moved = boxes + generator.normal(0, 0.012, boxes.shape)
        results[str(image)] = {"logits": logits[None], "boxes": moved[None]}
        true, guessed = (
            np.hstack([b[:, :2] - b[:, 2:] / 2, b[:, 2:]]) * (640, 480, 640, 480) for b in (boxes, moved)
        )
        labelled = [
            {
                "bbox": box,
                "area": box[2] * box[3],
                "category_id": kind + 1,
                "iscrowd": int(generator.random() < 0.1),
            }
            for box, kind in zip(true[:count].tolist(), kinds.tolist(), strict=False)
        ]
        given[str(image)] = Label(labelled, "", (640, 480))
        wanted += [each | {"image_id": image, "id": len(wanted) + n} for n, each in enumerate(labelled, 1)]
        chances = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
        found += [
            [image, *box, each.max(), each.argmax() + 1] for box, each in zip(guessed, chances, strict=True)
        ]
    categories = {key: str(key) for key in range(1, CLASSES + 1)}
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"info": {}, "annotations": wanted, "images": [{"id": n} for n in range(len(given))]}
        coco.dataset["categories"] = [{"id": key} for key in categories]
        coco.createIndex()
        judge = COCOeval(coco, coco.loadRes(np.array(found)), "bbox")
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    feed = {"x": np.zeros((1, 3, SIDE, SIDE), np.float32)}
    own = ours({"task": "object_detection"}, Labels({}, given, categories), feed, results)
    return own, {"map": judge.stats[0], "map50": judge.stats[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--paddleocr", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    given, pairs = parser.parse_args(), []
    for name, theirs in (("rec", recognition), ("det", detection)):
        with tempfile.TemporaryDirectory() as repo:
            labels, feed, results = predictions(name, Path(repo), given.seed)
        pairs.append(
            (
                ours(ocr.task_of(name), labels, feed, results),
                theirs(given.paddleocr / "ppocr", labels, results),
            )
        )
    pairs.append(objects(given.seed))
    figures = [(name, own[name], other[name]) for own, other in pairs for name in own]
    ocr.print_table(["Metric", "htpforge", "Theirs"], [[n, f"{a:.6f}", f"{b:.6f}"] for n, a, b in figures])
    sys.exit(any(abs(a - b) > 1e-6 for _, a, b in figures))


if __name__ == "__main__":
    main()
