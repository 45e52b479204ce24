"""Box decoding."""

from collections.abc import Sequence

import numpy as np

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.ops.arithmetic import at_least
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import cast, positions, reshape, scalar, sizes_of, take, transpose, unsqueeze


@converts("yolo_box")
def yolo_box(
    g: Builder,
    x: Value,
    image_size: Value,
    *,
    anchors: Sequence[int],
    class_num: int = 1,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Value, Value]:
    count = len(anchors) // 2
    batch, _, height, width = sizes_of(g, x)

    def by_box(maps: Value, fields: int) -> Value:
        """[batch, anchor, cell, field]"""
        return transpose(g, reshape(g, maps, [batch, count, fields, height * width]), [0, 1, 3, 2])

    fields = by_box(take(g, x, 1, count) if iou_aware else x, 5 + class_num)
    confidence = g.op("Sigmoid", take(g, fields, 3, 4, 5))
    if iou_aware:
        iou = g.op("Sigmoid", by_box(take(g, x, 1, 0, count), 1))
        confidence = g.op("Pow", confidence, 1 - iou_aware_factor) * g.op("Pow", iou, iou_aware_factor)
    kept = cast(g, at_least(g, confidence, g.constant(conf_thresh, x.dtype)), x.dtype)
    scores = g.op("Sigmoid", take(g, fields, 3, 5)) * (confidence * kept)

    grid = g.op("Gather", g.op("Shape", x), [3, 2])
    cell, columns = (
        unsqueeze(g, positions(g, height * width), [1]),
        scalar(g, take(g, grid, 0, 0, 1), "int64"),
    )
    corner = cast(g, g.op("Concat", cell % columns, cell // columns, axis=1), x.dtype)
    grid = cast(g, grid, x.dtype)
    centre = (g.op("Sigmoid", take(g, fields, 3, 0, 2)) * scale_x_y + (corner - (scale_x_y - 1) / 2)) / grid
    priors = g.constant(np.reshape(anchors, (count, 1, 2)), x.dtype) / (grid * (2 * downsample_ratio))
    half = g.op("Exp", take(g, fields, 3, 2, 4)) * priors
    pixels = unsqueeze(g, cast(g, g.op("Gather", image_size, [1, 0], axis=1), x.dtype), [1, 2])
    low, high = (centre - half) * pixels, (centre + half) * pixels
    if clip_bbox:
        low, high = g.op("Relu", low), g.op("Min", high, pixels - 1)
    boxes = g.op("Concat", low, high, axis=3) * kept
    return reshape(g, boxes, [0, -1, 4]), reshape(g, scores, [0, -1, class_num])
