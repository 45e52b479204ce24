"""Pools that HTP's own do not cover, one axis after the other."""

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, float32
from htpforge.graph.readers.registry import Results, expands, is_wanted
from htpforge.graph.values import attribute, first, is_float, rank, shape

Taps = tuple[int, np.ndarray, np.ndarray, np.ndarray]
"""An axis.

Then, as [output, tap]: where each lies, whether that is in the input, and whether in its padding.
"""


def _taps(node: ir.Node) -> Iterator[Taps]:
    kernel, auto_pad = attribute(node, "kernel_shape"), attribute(node, "auto_pad", "NOTSET")
    count = len(kernel)
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * count)
    for at, (size, outputs) in enumerate(
        zip(shape(first(node))[2:], shape(node.outputs[0])[2:], strict=True)
    ):
        places = np.arange(outputs)[:, None] * strides[at] + np.arange(kernel[at]) * dilations[at]
        before, after = pads[at], pads[at + count]
        if auto_pad.startswith("SAME"):
            after = max(int(places.max()) + 1 - size, 0)
            before = (after + (auto_pad == "SAME_LOWER")) // 2
        places -= before
        yield at + 2, places, (places >= 0) & (places < size), places < size + after


def _is_native(node: ir.Node) -> bool:
    return rank(first(node)) <= 4 and max(attribute(node, "dilations", [1])) == 1


def _summed(g: Editor, x: ir.Value, axis: int, places: np.ndarray, weights: np.ndarray) -> ir.Value:
    matrix = np.zeros((shape(x)[axis], len(places)), np.float32)
    np.add.at(matrix, (places.clip(0, len(matrix) - 1), np.arange(len(places))[:, None]), float32(weights))
    order = [*(other for other in range(rank(x)) if other != axis), axis]
    return g.transpose(g.op("MatMul", g.transpose(x, order), matrix), np.argsort(order))


@expands("MaxPool")
def max_pool(g: Editor, node: ir.Node) -> Results:
    """In 3-D or with dilation, it is the maximum of its taps."""
    if _is_native(node) or is_wanted(node, 1):
        return None
    x = first(node)
    for axis, places, inside, _ in _taps(node):
        valid = np.take_along_axis(places, inside.argmax(1)[:, None], 1)
        taps = [g.op("Gather", x, tap.copy(), axis=axis) for tap in np.where(inside, places, valid).T]
        x = functools.reduce(lambda a, b: g.op("Max", a, b), taps)
    return x


@expands("AveragePool")
def average_pool(g: Editor, node: ir.Node) -> Results:
    """In 3-D or with dilation, it is a matrix product for each axis."""
    if _is_native(node):
        return None
    x = first(node)
    for axis, places, inside, padded in _taps(node):
        counted = padded if attribute(node, "count_include_pad", 0) else inside
        x = _summed(g, x, axis, places, inside / np.maximum(counted.sum(1, keepdims=True), 1))
    return x


@expands("LpPool", "GlobalLpPool")
def lp_pool(g: Editor, node: ir.Node) -> Results:
    if not is_float(first(node)):
        return None
    power = float(attribute(node, "p", 2))
    x = g.op("Pow", g.op("Abs", first(node)), power)
    if node.op_type == "GlobalLpPool":
        x = g.op("ReduceSum", x, list(range(2, rank(x))))
    for axis, places, inside, _ in _taps(node) if node.op_type == "LpPool" else ():
        x = _summed(g, x, axis, places, inside)
    return g.op("Pow", x, 1 / power)
