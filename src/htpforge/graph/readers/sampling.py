"""Ops that read an image at computed points, as GridSample does."""

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, float32
from htpforge.graph.readers.registry import Blocked, Results, expands, given
from htpforge.graph.values import attribute, first, operands, optional, rank, shape


def _sampled(g: Editor, image: ir.Value, points: ir.Value, padding: str) -> ir.Value:
    """The last axis of `points` has x and y, in pixels."""
    sizes = float32(shape(image)[:1:-1])
    return g.op(
        "GridSample", image, g.op("Add", g.op("Mul", points, 2 / sizes), 1 / sizes - 1), padding_mode=padding
    )


@expands("RoiAlign")
def roi_align(g: Editor, node: ir.Node) -> Results:
    """In mode `avg`, with a `sampling_ratio` above 0."""
    x, boxes, images = operands(node)
    ratio, (count, channels, height, width) = attribute(node, "sampling_ratio", 0), shape(node.outputs[0])
    if attribute(node, "mode", "avg") != "avg" or ratio < 1:
        raise Blocked("only mode avg with a fixed sampling_ratio is supported")
    is_aligned = attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
    boxes = g.reshape(g.op("Mul", boxes, attribute(node, "spatial_scale", 1.0)), [count, 1, 1, 4])
    corner = g.cut(boxes, 3, 0, 2)
    extent = g.op("Sub", g.cut(boxes, 3, 2, 4), corner)
    shares = np.stack(np.meshgrid(*((np.arange(n * ratio) + 0.5) / (n * ratio) for n in (width, height))), -1)
    spread = g.op("Mul", extent if is_aligned else g.op("Max", extent, 1.0), float32(shares))
    points = g.op("Add", spread, g.op("Sub", corner, 0.5 * is_aligned))
    sizes = float32(shape(x)[:1:-1])  # A point more than a pixel outside counts as zero.
    inside = g.cast(g.op("LessOrEqual", g.op("Abs", g.op("Sub", points, (sizes - 1) / 2)), (sizes + 1) / 2))
    weights = g.reshape(g.op("ReduceMin", inside, [3]), [count, 1, height * ratio, width * ratio])
    if shape(x)[0] == 1:
        tall = _sampled(g, x, g.reshape(points, [1, -1, width * ratio, 2]), "border")
        found = g.transpose(g.reshape(tall, [channels, count, height * ratio, width * ratio]), [1, 0, 2, 3])
    else:
        found = _sampled(g, g.op("Gather", x, images), points, "border")
    return g.op("AveragePool", g.op("Mul", found, weights), kernel_shape=[ratio] * 2, strides=[ratio] * 2)


@expands("DeformConv")
def deformable_conv(g: Editor, node: ir.Node) -> Results:
    """In 2-D."""
    x, weights, offsets = first(node), given(node, 1), given(node, 2)
    if rank(x) != 4:
        raise Blocked("HTP samples 2-D images only")
    (batch, _, height, width), kernel = shape(node.outputs[0]), shape(weights)[2:]
    strides, dilations = (attribute(node, name, [1, 1]) for name in ("strides", "dilations"))
    taps, starts = (np.indices(dims).reshape(2, -1).T for dims in (kernel, (height, width)))
    regular = (taps * dilations)[:, None] + starts * strides - attribute(node, "pads", [0] * 4)[:2]
    count = batch * attribute(node, "offset_group", 1)
    shifts = g.transpose(g.reshape(offsets, [count, len(taps), 2, -1]), [0, 1, 3, 2])  # y, then x
    points = g.op("Add", g.op("Gather", shifts, [1, 0], axis=3), float32(regular[..., ::-1]))
    found = _sampled(g, g.reshape(x, [count, -1, *shape(x)[2:]]), points, "zeros")
    if mask := optional(node, 4):
        found = g.op("Mul", found, g.reshape(mask, [count, 1, len(taps), -1]))
    columns, flat = (
        g.reshape(found, [batch, -1, height, width]),
        g.reshape(weights, [shape(weights)[0], -1, 1, 1]),
    )
    return g.op("Conv", columns, flat, optional(node, 3), group=attribute(node, "group", 1))
