"""Ops that move elements and leave their values alone, so their output keeps the input's encoding."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from htpforge.model.ops import QDQ, Kind, facts
from htpforge.qnn.graph import DataType, Scalar
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import BOOL, Format, Unsupported
from htpforge.qnn.lowering.layouts import Layout, arrange, channel_last, position, stored_shape
from htpforge.qnn.lowering.ops.elementwise import binary, on_integers
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Activation, Constant, Value, known, with_rank
from htpforge.qnn.lowering.wanted import past_rounding, shape_of

Amounts = dict[int, tuple[int, int]]
"""The padding before and after, by axis."""

MISGATHERED_ROW_BYTES = (8, 16, 32)
"""HTP's quantized Gather is wrong for many rows of these sizes, so they are lengthened by one for it.
Unless the table is constant, the same goes for rows that are longer by a multiple of 256 bytes."""

PAD_SCHEMES = {"constant": 0, "reflect": 2}


@lowers("Identity", "Dropout", to="")
def identity(g: Builder, x: Value, *_: Value | None, seed: int = 0) -> Value:
    return x


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze", to="Reshape")
def reshape(g: Builder, x: Value, _: Value | None = None, *, allowzero: int = 0, axis: int = 1) -> Value:
    """Merged with the reshapes and transposes around it, and often cancelled."""
    return x.reshaped(g.shape)


@lowers("Transpose", to="Transpose")
def transpose(g: Builder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    """Merged with the reshapes and transposes around it, and often cancelled."""
    return g.transpose(x, perm or range(len(x.shape))[::-1])


@lowers("Concat", to="Concat")
def concat(g: Builder, *inputs: Value, axis: int) -> Value:
    parts = [x for x in inputs if 0 not in x.shape]
    return join(g, parts, axis % len(g.shape), g.result_format(*parts))


def join(g: Builder, parts: Sequence[Value], axis: int, format: Format) -> Value:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    border = parts[-1]
    is_even = isinstance(border, Constant) and format.is_quantized and not np.ptp(format.store(border.values))
    if is_even and isinstance(border, Constant) and axis in arrange(parts, [axis])[-1]:
        # HTP would take the unused end of each row for such a border, whatever an op has left there.
        odd = max(format.bounds, key=lambda end: abs(end - border.values.flat[0]))
        widths = np.array([(0, other == axis) for other in range(len(shape))], int)
        wider = Constant(border.name, np.pad(border.values, widths, constant_values=odd))
        return cut(g, join(g, [*parts[:-1], wider], axis, format), {axis: range(shape[axis])})
    if format.is_real:  # Left to rescale its inputs, HTP's Concat misses one that comes from a Transpose.
        parts = [g.convert(x, format) for x in parts]
    layout = arrange(parts, [axis])
    return g.op("Concat", parts, layout, format, tuple(shape), axis=position(layout, axis))


@lowers("Split", to="Split StridedSlice Gather")
def split(
    g: Builder, x: Value, _: Value | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    x, axis = g.activation(x, None), axis % len(x.shape)
    shapes = [shape_of(g.model, name) for name in g.step.outputs]
    if len(shapes) == 1:
        return [x]
    layout = arrange([x], [axis])
    cuts = list(accumulate(shape[axis] for shape in shapes[:-1]))
    # In a batch, HTP's Split of the columns is wrong if a Reshape has just made those.
    parts_columns = len(layout) == 4 and position(layout, axis) == 2 and stored_shape(x.shape, layout)[0] > 1
    if parts_columns or _is_miscut(x, layout, axis, range(cuts[0])):
        return [cut(g, x, {axis: range(*ends)}) for ends in pairwise([0, *cuts, x.shape[axis]])]
    results = [(stored_shape(shape, layout), x.format) for shape in shapes]
    parts = g.nodes("Split", [g.place(x, layout)], results, axis=position(layout, axis), split_index=cuts)
    return [g.read(part, layout, shape) for part, shape in zip(parts, shapes, strict=True)]


@lowers("Slice", to="StridedSlice Gather")
def slice_(
    g: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    first, stop = known(starts, "starts").tolist(), known(ends, "ends").tolist()
    which = range(len(first)) if axes is None else known(axes, "axes").tolist()
    strides = [1] * len(first) if steps is None else known(steps, "steps").tolist()
    cuts = {}
    for axis, start, end, step in zip(which, first, stop, strides, strict=True):
        size = x.shape[axis]
        cuts[axis % len(x.shape)] = range(size)[max(start, -size) : end : step]
    return cut(g, x, cuts)


def cut(g: Builder, x: Value, cuts: dict[int, range]) -> Value:
    """Keep these indices of these axes."""
    cuts = {axis: kept for axis, kept in cuts.items() if kept != range(x.shape[axis])}
    if not cuts:
        return x
    if not all(cuts.values()):
        raise Unsupported("it leaves nothing of its input, and HTP has no empty tensors")
    x = g.activation(x)
    if x.format == BOOL:
        return on_integers(g, x, lambda whole: cut(g, whole, cuts))
    layout = arrange([x], cuts)
    for axis, kept in cuts.items():
        if _is_miscut(x, layout, axis, kept):
            picked = look_up(g, x, Constant(f"{g.step.name}_indices", np.array(kept)), axis)
            return cut(g, picked, cuts | {axis: range(len(kept))})
    ranges = np.array([(0, size, 1) for size in stored_shape(x.shape, layout)], np.int32)
    for axis, kept in cuts.items():
        step = kept.step if len(kept) > 1 else 1
        ranges[position(layout, axis)] = kept[0], kept[-1] + np.sign(step), step
    shape = tuple(len(cuts[axis]) if axis in cuts else size for axis, size in enumerate(x.shape))
    return g.op("StridedSlice", [x], layout, x.format, shape, ranges=ranges)


def _is_miscut(x: Activation, layout: Layout, axis: int, kept: range) -> bool:
    """If it keeps the first quarter of an odd number of short rows, HTP loses the last row."""
    *rows, width = stored_shape(x.shape, layout)
    is_quarter = position(layout, axis) == len(rows) and kept == range(width // 4) and width == 4 * len(kept)
    is_short = x.is_real and 4 < width <= 64 // x.format.dtype.numpy.itemsize
    return is_quarter and is_short and any(size % 2 for size in rows if size > 1)


@lowers("Pad", to="Pad Gather Concat StridedSlice")
def pad(
    g: Builder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    """Modes `constant`, `reflect`, `edge` and `wrap`. Negative amounts crop."""
    rank = len(x.shape)
    which = range(rank) if axes is None else (known(axes, "axes") % rank).tolist()
    amounts = dict(zip(which, known(pads, "pads").reshape(2, -1).T.tolist(), strict=True))
    x = cut(g, x, {axis: range(max(-a, 0), x.shape[axis] + min(b, 0)) for axis, (a, b) in amounts.items()})
    fill = 0 if value is None else known(value, "value").item()
    return padded(g, x, {axis: (max(a, 0), max(b, 0)) for axis, (a, b) in amounts.items()}, mode, fill)


def padded(g: Builder, x: Value, amounts: Amounts, mode: str, fill: float = 0) -> Value:
    """HTP's Pad is used only where it is right: not for edges, integers or the innermost axis."""
    amounts = {axis: pair for axis, pair in amounts.items() if any(pair)}
    if not amounts:
        return x
    x = g.activation(x)
    low, high = x.format.bounds
    if not low - x.format.scale <= fill <= high + x.format.scale:
        x = g.convert(x, g.wanted)
    innermost = arrange([x], amounts)[-1]
    native = {
        a: pair for a, pair in amounts.items() if x.is_real and mode in PAD_SCHEMES and a not in innermost
    }
    y: Value = _native_pad(g, x, native, mode, fill) if native else x
    for axis in sorted(amounts.keys() - native.keys()):
        if mode == "constant":
            y = _bordered(g, y, axis, amounts[axis], fill, x.format)
        else:
            y = take(g, y, np.pad(np.arange(y.shape[axis]), amounts[axis], mode), axis)  # type: ignore[call-overload]
    return y


def _native_pad(g: Builder, x: Activation, amounts: Amounts, mode: str, fill: float) -> Activation:
    layout = arrange([x], amounts)
    table = [(0, 0)] * len(layout)
    for axis, pair in amounts.items():
        table[position(layout, axis)] = pair
    kind = DataType.INT_32 if x.format.is_quantized else DataType.FLOAT_32
    params = (
        {"pad_constant_value": Scalar(kind, x.format.store(np.array(fill)).item())}
        if mode == "constant"
        else {}
    )
    shape = tuple(size + sum(amounts.get(axis, ())) for axis, size in enumerate(x.shape))
    return g.op("Pad", [x], layout, x.format, shape, scheme=PAD_SCHEMES[mode], pad_amount=table, **params)


def _bordered(
    g: Builder, x: Value, axis: int, amounts: tuple[int, int], fill: float, format: Format
) -> Value:
    if isinstance(x, Activation) and amounts[1] and g.draft.makers.get(id(x.tensor)) == "LayerNorm":
        # HTP would take the unused end of each row for the border, and LayerNorm leaves rubbish there.
        order = np.pad(np.arange(x.shape[axis]) + 1, amounts)
        return take(g, _bordered(g, x, axis, (1, 0), fill, format), order, axis)
    dtype = np.float32 if format.is_real else format.dtype.numpy
    shapes = [(*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in amounts]
    before, after = (Constant(f"{g.step.name}_border", np.full(shape, fill, dtype)) for shape in shapes)
    return join(g, [part for part in (before, x, after) if part.shape[axis]], axis, format)


def take(g: Builder, x: Value, indices: np.ndarray, axis: int) -> Value:
    """Pick constant indices along one axis."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step > 0 and (np.diff(indices) == step).all():
        return cut(g, x, {axis: range(indices[0], indices[-1] + 1, step)})
    return look_up(g, g.activation(x), Constant(f"{g.step.name}_indices", indices), axis)


def look_up(g: Builder, x: Activation, indices: Value, axis: int) -> Value:
    """Gather along one axis, which the indices replace in their order. It copies whole rows, as stored."""
    if x.format == BOOL:
        return on_integers(g, x, lambda whole: look_up(g, whole, indices, axis))
    order, count = x.view.memory_order(), prod(indices.shape)
    if x.shape[axis] == 1:
        order = [axis, *(other for other in order if other != axis)]
    before, after = tuple(order[: order.index(axis)]), tuple(order[order.index(axis) + 1 :])
    layout = (before, (axis,), after) if prod(x.shape[other] for other in before) > 1 else ((axis,), after)
    table: Value = Activation.of(g.place(x, layout))
    last, width = len(layout) - 1, table.shape[-1]
    size = width * x.format.bits // 8
    size = size % 256 if x.tensor.data is None else size
    if x.format.is_quantized and count >= 32 and size in MISGATHERED_ROW_BYTES:
        table = _bordered(g, table, last, (0, 1), 0, x.format)
    inputs = [g.dense(table), g.dense(indices.reshaped([count]))]
    stored = (*table.shape[:-2], count, table.shape[-1])
    found = g.node("Gather", inputs, stored, x.format, axis=Scalar(DataType.INT_32, last - 1))
    rows = g.dense(cut(g, Activation.of(found), {last: range(width)}))
    return g.read(rows, layout, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


@lowers("Tile", to="Tile ElementWiseBinary")
def tile(g: Builder, x: Value, _: Value) -> Value:
    return repeated(g, x, g.shape)


@lowers("Expand", to="Tile ElementWiseBinary")
def expand(g: Builder, x: Value, _: Value) -> Value:
    return repeated(g, with_rank(x, len(g.shape)), g.shape)


def repeated(g: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    grown = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    if not grown:
        return x
    x = g.activation(x)
    if x.is_real and all(x.shape[axis] == 1 for axis in grown) and _feeds_arithmetic(g):
        # HTP would drop a Tile there as a mere broadcast, even if nothing else gives the result its shape.
        ones = np.ones([size if axis in grown else 1 for axis, size in enumerate(shape)], np.float32)
        return binary(g, "Mul", x, Constant(f"{g.step.name}_ones", ones), x.format)
    layout = arrange([x], grown)
    multiples = np.array(stored_shape(shape, layout)) // stored_shape(x.shape, layout)
    return g.op("Tile", [x], layout, x.format, shape, multiples=multiples.tolist())


def _feeds_arithmetic(g: Builder) -> bool:
    """Whether an element-wise op reads the node's result with nothing of the same shape from elsewhere."""
    model, result = g.model, past_rounding(g.model, g.step.outputs[0])

    def is_whole(name: str) -> bool:
        while (maker := model.producer.get(name)) and maker.op in QDQ:
            name = maker.inputs[0]
        is_repeated = maker is not None and maker.op in ("Expand", "Tile")
        return model.is_known(name) and model.shape(name) == g.shape and not is_repeated

    readers = [node for node in model.readers[result] if facts(node.op).kind is Kind.ELEMENTWISE]
    return any(len(node.inputs) > 1 and not any(map(is_whole, node.inputs)) for node in readers)


@lowers("DepthToSpace", to="DepthToSpace")
def depth_to_space(g: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    x = g.activation(x)
    return g.op(
        "DepthToSpace", [x], channel_last(4), x.format, block_size=[blocksize] * 2, mode=int(mode == "CRD")
    )


@lowers("SpaceToDepth", to="SpaceToDepth")
def space_to_depth(g: Builder, x: Value, *, blocksize: int) -> Value:
    x = g.activation(x)
    return g.op("SpaceToDepth", [x], channel_last(4), x.format, block_size=[blocksize] * 2, mode=0)
