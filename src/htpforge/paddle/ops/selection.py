"""Ops whose output has as many rows as the data decides.

They run on the CPU, with simplify's `cpu_fallback`.
"""

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.control import branch
from htpforge.paddle.registry import NeedsShapes, Unsupported, converts
from htpforge.paddle.tensors import (
    cast,
    fixed,
    positions,
    reduce,
    sizes_of,
    squeeze,
    take,
    transpose,
    unsqueeze,
)

Found = tuple[Value, Value, Value]
"""Rows of class, score and box; each one's index among the boxes; and their number."""


@converts("nonzero")
def nonzero(g: Builder, x: Value) -> Value:
    return transpose(g, g.op("NonZero", x, shape=[x.rank, None]), [1, 0])


@converts("masked_select")
def masked_select(g: Builder, x: Value, mask: Value) -> Value:
    return _where(
        g,
        g.op("Reshape", x, [-1]),
        g.op("Reshape", g.op("Expand", mask, g.op("Shape", x), shape=x.shape), [-1]),
    )


@converts("select_input")
def select_input(g: Builder, choices: list[Value], mask: Value) -> Value:
    """Of two."""
    if len(choices) != 2:
        raise Unsupported("it must choose between two tensors")
    return branch(g, mask, lambda _: [choices[1]], lambda _: [choices[0]])[0]


def _where(g: Builder, x: Value, kept: Value) -> Value:
    return g.op("Compress", x, kept, axis=0, shape=[None, *x.shape[1:]])


def _suppress(g: Builder, boxes: Value, scores: Value, overlap: float, least: float) -> Value:
    """Rows of image, class and box, by class and then by score."""
    limits = g.constant([2**31 - 1], "int64"), *(g.constant([each], "float32") for each in (overlap, least))
    return g.op("NonMaxSuppression", boxes, scores, *limits, shape=[None, 3])


@converts("nms")
def nms(g: Builder, boxes: Value, *, threshold: float = 1.0) -> Value:
    order = cast(g, positions(g, sizes_of(g, boxes)[0]), "float32")
    found = _suppress(g, unsqueeze(g, boxes, [0]), unsqueeze(g, 0 - order, [0, 1]), threshold, -np.inf)
    return g.op("Gather", found, 2, axis=1)


def _prepared(
    g: Builder, boxes: Value, scores: Value, background: int, normalized: bool
) -> tuple[Value, Value]:
    """Boxes in pixels count both of their ends. The background's scores are below any threshold."""
    if scores.rank != 3 or boxes.shape[2] != 4:
        raise Unsupported("it needs boxes of four numbers, with scores as [image, class, box]")
    if fixed(boxes.shape[0], "the number of images") != 1:
        raise NeedsShapes("it takes one image at a time")
    if background >= 0:
        is_object = np.arange(fixed(scores.shape[1], "the number of classes"))[:, None] != background
        scores = g.op("Where", g.constant(is_object), scores, -1e30)
    return boxes if normalized else boxes + g.constant([0, 0, 1, 1], boxes.dtype), scores


def _best(g: Builder, scores: Value, most: int) -> list[Value]:
    """Along the last axis, the best first. A `most` below 0 is no limit."""
    count = take(g, g.op("Shape", scores), 0, scores.rank - 1)
    return g.ops(
        "TopK", 2, scores, count if most < 0 else g.op("Min", count, [most]), shape=[*scores.shape[:-1], None]
    )


def _found(g: Builder, boxes: Value, classes: Value, scores: Value, places: Value) -> Found:
    columns = [unsqueeze(g, cast(g, x, boxes.dtype), [1]) for x in (classes, scores)]
    rows = g.op("Concat", *columns, g.op("Gather", squeeze(g, boxes, [0]), places), axis=1)
    return rows, unsqueeze(g, cast(g, places, "int32"), [1]), cast(g, g.op("Shape", places), "int32")


@converts("multiclass_nms3")
def multiclass_nms(
    g: Builder,
    boxes: Value,
    scores: Value,
    counts: Value | None = None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> Found:
    """For one image, with nms_eta = 1. Unless `normalized`, boxes under a pixel apart overlap by the rest."""
    if nms_eta < 1 or counts:
        raise Unsupported("an adaptive threshold and `rois_num` are not supported")
    measured, scores = _prepared(g, boxes, scores, background_label, normalized)
    if nms_top_k >= 0:
        values, places = _best(g, scores, nms_top_k)
        scores = g.op("ScatterElements", scores * 0.0 - 1e30, places, values, axis=2)
    kept = _suppress(g, measured, scores, nms_threshold, score_threshold)
    if keep_top_k >= 0:  # The best of all classes, in the order that they had.
        best = _best(g, g.op("GatherND", scores, kept, shape=[kept.shape[0]]), keep_top_k)[1]
        kept = g.op("Gather", kept, g.ops("TopK", 2, best, g.op("Shape", best), largest=0, shape=[None])[0])
    classes, places = (g.op("Gather", kept, column, axis=1) for column in (1, 2))
    return _found(g, boxes, classes, g.op("GatherND", scores, kept, shape=[kept.shape[0]]), places)


@converts("matrix_nms")
def matrix_nms(
    g: Builder,
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> Found:
    """For one image."""
    measured, scores = _prepared(g, boxes, scores, background_label, normalized)
    values, places = _best(g, squeeze(g, scores, [0]), nms_top_k)
    chosen = g.op("Gather", squeeze(g, measured, [0]), places)
    low, high = take(g, chosen, 2, 0, 2), take(g, chosen, 2, 2, 4)

    def pairs(kind: str, x: Value) -> Value:
        """As [class, box, earlier box]."""
        return g.op(kind, unsqueeze(g, x, [2]), unsqueeze(g, x, [1]))

    def area(sides: Value) -> Value:
        return reduce(g, "ReduceProd", g.op("Relu", sides), [-1], keep=False)

    sides, order = pairs("Min", high) - pairs("Max", low), positions(g, sizes_of(g, places)[1])
    shared = area(sides if normalized else g.op("Where", g.op("Less", sides, 1.0), 0.0, sides))
    is_earlier = g.op("Greater", unsqueeze(g, order, [1]), order)
    overlap = g.op(
        "Where", is_earlier, shared / g.op("Max", pairs("Add", area(high - low)) - shared, 1e-30), 0.0
    )
    worst = unsqueeze(g, reduce(g, "ReduceMax", overlap, [2], keep=False), [1])
    gaussian = g.op("Exp", (worst * worst - overlap * overlap) * gaussian_sigma)
    decay = g.op(
        "Where", is_earlier, gaussian if use_gaussian else (1 - overlap) / g.op("Max", 1 - worst, 1e-30), 1.0
    )
    decayed = values * reduce(g, "ReduceMin", decay, [2], keep=False)
    passed = g.op("And", g.op("Greater", values, score_threshold), g.op("Greater", decayed, post_threshold))
    at = nonzero(g, passed)
    best, rows = _best(g, g.op("GatherND", decayed, at, shape=[at.shape[0]]), keep_top_k)
    at = g.op("Gather", at, rows)
    return _found(
        g, boxes, g.op("Gather", at, 0, axis=1), best, g.op("GatherND", places, at, shape=[at.shape[0]])
    )
