"""A graph's `task` in accuracy.json: the metrics, and the samples whose answer changed."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from htpforge.errors import BuildWarning
from htpforge.evaluation.evaluate import Case, Evaluation
from htpforge.samples.store import Split
from htpforge.verify import previews

SHOWN_CHANGES = 24, 6  # As text, and as boxes, which take three pictures each.
_HOPELESS = {"top1": 0.5, "cer": 0.5, "hmean": 0.1, "map": 0.02}


def describe_task(evaluation: Evaluation, cases: Sequence[Case], samples: Split, bgr: bool) -> dict[str, Any]:
    task, metrics = evaluation.task, evaluation.metrics(cases)
    changed = [case for case in cases if task.differ(case.expected, case.actual)]
    gated, first = next(iter(metrics.items()))
    if not task.chances([case.label for case in cases]):
        who = "The labels hold" if evaluation.has_labels else "The float model finds"
        _warn(f"{who} nothing in the held-out samples, so {gated} says nothing about the binary.")
    elif evaluation.has_labels and gated in _HOPELESS and evaluation.name != gated:
        bound = _HOPELESS[gated]
        if first["float"] >= bound if first["lower_is_better"] else first["float"] <= bound:
            _warn(
                f"The float model itself has a {gated} of {first['float']:.3g}, so a drop says little. "
                "Check the labels, the dictionary and the preprocessing."
            )
    return {
        "name": evaluation.name,
        "settings": task.settings,
        "labels": "given" if evaluation.has_labels else "float",
        "samples": len(cases),
        "gated": gated,
        "metrics": metrics,
        "changed": len(changed),
        "changed_samples": [
            _describe(evaluation, case, samples, bgr) for case in changed[: SHOWN_CHANGES[task.draws_boxes]]
        ],
    }


def _warn(text: str) -> None:
    warnings.warn(text, BuildWarning, stacklevel=3)


def _describe(evaluation: Evaluation, case: Case, samples: Split, bgr: bool) -> dict[str, Any]:
    task, inputs = evaluation.task, [np.atleast_1d(v)[case.row :] for v in samples[case.index].values()]

    def picture(boxes: Sequence[tuple[str, Any]] = ()) -> str | None:
        placed = [(caption, case.frame.to_input(corners)) for caption, corners in boxes]
        made = (previews.picture(values, bgr=bgr, boxes=placed) for values in inputs if len(values))
        return next(filter(None, made), None)

    shown = {"float": task.show(case.expected), "binary": task.show(case.actual)}
    shown["label"] = task.show(case.label, is_label=True) if evaluation.has_labels else None
    image, kind = picture(), "text"
    if task.draws_boxes:
        kind = "image" if image else kind
        shown = {k: None if v is None else picture(v) or f"{len(v)} boxes" for k, v in shown.items()}
    source = samples.sources[case.index] + f", row {case.row}" * bool(case.row)
    return {"source": source, "image": None if task.draws_boxes else image, "kind": kind, **shown}
