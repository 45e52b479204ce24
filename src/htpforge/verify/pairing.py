"""Comparing outputs whose size or order depends on the data, as those of NMS do."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx

from htpforge.model.arrays import Feed
from htpforge.model.regions import reads

FARTHEST = 0.1
"""Two rows are the same result if they differ by less than this, in units of their columns' sizes."""


def picked_outputs(model: onnx.ModelProto) -> dict[str, int]:
    """The outputs that list what an NMS or a last TopK chose, each with the axis of its rows."""
    picked: set[str] = set()
    for node in model.graph.node:
        is_layer = node.op_type in ("Conv", "Gemm", "MatMul")
        if node.op_type in ("NonMaxSuppression", "TopK") or (
            picked.intersection(reads(node)) and not is_layer
        ):
            picked.update(node.output)
    axes = {}
    for output in model.graph.output:
        sizes = [dim.dim_value for dim in output.type.tensor_type.shape.dim]
        if output.name in picked and set(sizes) != {1}:
            axes[output.name] = sizes.index(0) if 0 in sizes else int(np.argmax(np.array(sizes or [2]) > 1))
    return axes


def paired(
    expected: Feed, actual: Feed, axes: Mapping[str, int]
) -> tuple[Feed, Feed, dict[str, tuple[int, int]]]:
    """Both with equal shapes; and for picked outputs, how many rows found a partner, of how many.

    Only those rows are left, side by side. Any other output that is too short is filled up with zeros.
    """
    expected, actual, counts = dict(expected), dict(actual), {}
    together = defaultdict(list)
    for name, axis in axes.items():
        if expected[name].ndim > axis:
            together[expected[name].shape[axis], actual[name].shape[axis]].append(name)
    for names in together.values():
        sides = [[np.moveaxis(each[name], axes[name], 0) for name in names] for each in (expected, actual)]
        tables = [
            np.hstack([x.reshape(len(x), np.prod(x.shape[1:], dtype=int)) for x in side]) for side in sides
        ]
        *kept, total = _partners(*(table.astype(np.float64) for table in tables))
        for name in names:
            counts[name] = len(kept[0]), total
            for each, rows in zip((expected, actual), kept, strict=True):
                each[name] = each[name].take(rows, axes[name])
    for name in [name for name in expected if expected[name].shape != actual[name].shape]:
        sizes = np.maximum(expected[name].shape, actual[name].shape)
        for each in (expected, actual):
            each[name] = np.pad(each[name], [(0, int(more)) for more in sizes - each[name].shape])
    return expected, actual, counts


def _partners(one: np.ndarray, other: np.ndarray) -> tuple[list[int], list[int], int]:
    """Each row takes the nearest that is still free. Rows of zeros are padding."""
    rows, free = (np.flatnonzero(table.any(1)) for table in (one, other))
    total, pairs = max(len(rows), len(free)), []
    sizes = np.abs(one).max(0, initial=0) + 1e-30
    for row in rows:
        gaps = (np.abs(other[free] - one[row]) / sizes).max(1, initial=0)
        if len(free) and gaps.min() < FARTHEST:
            pairs.append((row, free[gaps.argmin()]))
            free = np.delete(free, gaps.argmin())
    return [int(row) for row, _ in pairs], [int(partner) for _, partner in pairs], total
