"""From ranges and precisions to a grid for every tensor."""

import math
from dataclasses import dataclass, field

import numpy as np

from htpforge.errors import UserError
from htpforge.model.encoding import Encoding, Range
from htpforge.model.ops import Role, facts
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core import ops
from htpforge.quant.core.four_bits import four_bit_grid
from htpforge.quant.core.grid import asymmetric, centred, covering, for_operand, symmetric
from htpforge.quant.core.ranges import Measured
from htpforge.quant.core.scheme import DEFAULT_SOC, FP16, Scheme

LEAST_UNIT = {8: 2.0**-16, 16: 2.0**-22}  # by the bits of the weights, in steps of the output
BIAS_LIMIT = 2**30  # half of int32, which leaves the accumulator room for the products


@dataclass
class Grids:
    """tensors: of each constant, and of each activation as it is written. One that has none is fp16.
    reads:      by (node, tensor), where a node takes an activation on another grid.
    arch:       the version of HTP whose arithmetic works on them.
    """

    tensors: dict[str, Encoding] = field(default_factory=dict)
    reads: dict[tuple[str, str], Encoding] = field(default_factory=dict)
    arch: int = DEFAULT_SOC.arch

    def read(self, node: Node, name: str) -> Encoding | None:
        return self.reads.get((node.name, name)) or self.tensors.get(name)

    def copy(self) -> "Grids":
        return Grids(dict(self.tensors), dict(self.reads), self.arch)


def assign(net: StaticModel, scheme: Scheme, measured: Measured, *, weights: bool = True) -> Grids:
    """Without `weights`, only those constants get a grid that pass it on to an activation."""
    grids = Grids(arch=scheme.soc.arch)
    for name in filter(net.is_activation, net.inputs):
        widths = [scheme.of(node).activations for node in net.readers[name]] or [scheme.default.activations]
        if all(widths):
            bits = 8 if name in scheme.narrow else max(widths)
            grids.tensors[name] = _fresh_grid(net, scheme, measured, name, bits)
    for node in net.nodes:
        if not (bits := scheme.of(node).activations):
            continue
        for index, name in enumerate(node.inputs):
            if net.is_activation(name) and ops.role(net, node, index) is Role.OPERAND:
                written = grids.tensors.get(name)
                if written is None:
                    grids.reads[node.name, name] = _fresh_grid(net, scheme, measured, name, bits)
                elif written.bits > bits or (written.bits < bits and (node.op, index) != ("MatMul", 1)):
                    grids.reads[node.name, name] = at_width(written, bits)
        if _inherits(net, node):
            assign_constants(net, scheme, grids, node)
            _assign_outputs(net, scheme, measured, grids, node, grids.read(node, node.inputs[0]))
        else:
            _assign_outputs(net, scheme, measured, grids, node, ops.fixed_grid(node, bits))
            if weights:
                assign_constants(net, scheme, grids, node)
    return grids


def _assign_outputs(
    net: StaticModel, scheme: Scheme, measured: Measured, grids: Grids, node: Node, implied: Encoding | None
) -> None:
    for name in filter(net.is_activation, node.outputs):
        if name in scheme.narrow:
            grids.tensors[name] = _fresh_grid(net, scheme, measured, name, 8)
        elif implied and not scheme.is_pinned(name):
            grids.tensors[name] = implied
        else:
            grids.tensors[name] = _fresh_grid(net, scheme, measured, name, scheme.of(node).activations)


def at_width(grid: Encoding, bits: int) -> Encoding:
    """The same range in other bits. Widening is exact, since 65535 = 257 * 255."""
    if grid.bits == bits:
        return grid
    if bits == 16 and grid.dtype == "uint8":
        return Encoding.of("uint16", grid.step / 257, grid.zero * 257)
    return covering(*grid.range, bits)


def _inherits(net: StaticModel, node: Node) -> bool:
    """Whether the node's output takes the grid of its first input."""
    if not node.inputs or not (net.is_activation(node.inputs[0]) or net.is_float_constant(node.inputs[0])):
        return False
    if node.op == "Pad" and (value := node.input(2)):
        return value in net.constants and not net.constants[value].any()
    is_fused_clip = (
        ops.clip_bounds(net, node) and node.inputs[0] in net.types and net.only_reader(node.inputs[0])
    )
    return ops.keeps_grid(node) or bool(is_fused_clip and _holds_zero(net, node))


def _holds_zero(net: StaticModel, clip: Node) -> bool:
    low, high = ops.telling_range(net, clip, 16)
    return low <= 0 <= high


def _grid_owner(net: StaticModel, scheme: Scheme, name: str, bits: int) -> tuple[str, bool]:
    """The tensor whose grid this one should take, so that it is rounded once and needs no Convert.

    That is a Concat, or a tensor that the user has pinned, if only ops that keep a grid lie on the way there.
    With it comes whether one of those blends its values.
    """
    owner, blends = (name, False), False
    while not scheme.is_pinned(name) and (reader := net.only_reader(name)):
        is_concat = reader.op == "Concat"
        passes_on = _inherits(net, reader) and reader.inputs[0] == name and len(reader.outputs) == 1
        if not (is_concat or passes_on) or scheme.of(reader).activations != bits:
            break
        name, blends = reader.outputs[0], blends or ops.blends(reader)
        if is_concat or scheme.is_pinned(name):
            owner = name, blends
    return owner


def _fresh_grid(net: StaticModel, scheme: Scheme, measured: Measured, name: str, bits: int) -> Encoding:
    owner, is_blended = _grid_owner(net, scheme, name, bits)
    grid = _own_grid(net, scheme, measured, owner, bits)
    if is_blended and name in measured.ranges:  # A value that is clipped first would spoil its neighbours.
        (low, high), (least, greatest) = measured.ranges[name], grid.range
        if low < least - grid.step or high > greatest + grid.step:
            return _own_grid(net, scheme, measured, name, bits)
    return grid


def _own_grid(net: StaticModel, scheme: Scheme, measured: Measured, name: str, bits: int) -> Encoding:
    if name in scheme.grids:
        return at_width(scheme.grids[name], bits)
    if name in scheme.ranges:
        return covering(*scheme.ranges[name], bits)
    if name not in measured.ranges:
        raise UserError(
            f"tensor '{name}' has no encoding, and there are no calibration samples to measure it on.",
            "List a stage with `uses: samples` in `needs`, or give the tensor a `range` in `overrides`.",
        )
    least, greatest = needed_range(net, measured, name, bits)
    low, high = (min(max(end, least), greatest) for end in measured.ranges[name])
    if bits == 16 and _is_right_factor(net, name):
        return centred(max(-low, high))
    grid = covering(low, high, bits)
    if name in net.producer and ops.gives_whole_numbers(net, net.producer[name]):
        step = 2.0 ** math.ceil(math.log2(grid.step))  # holds them exactly, for an Equal or a Cast
        return Encoding.of(grid.dtype, step, math.ceil(-min(low, 0) / step))
    return grid


def _is_right_factor(net: StaticModel, name: str) -> bool:
    """Whether the tensor ends up as a MatMul's second input, which at 16 bits HTP takes only symmetric."""
    return any(
        (node.op == "MatMul" and node.inputs[1] == name)
        or (facts(node.op).moves and any(_is_right_factor(net, result) for result in node.outputs))
        for node in net.readers[name]
    )


def needed_range(net: StaticModel, measured: Measured, name: str, bits: int) -> Range:
    """The part of a tensor's range that its readers tell apart. Saturating the rest costs nothing."""
    is_running_sum = name in net.producer and net.producer[name].op == "CumSum"  # It reads its own results.
    ends = [ops.EVERYTHING] if name in net.outputs or is_running_sum or not net.readers[name] else []
    for node in net.readers[name]:
        if node.inputs[0] != name:
            ends.append(ops.EVERYTHING)
        elif facts(node.op).moves and len(node.outputs) == 1:
            ends.append(needed_range(net, measured, node.outputs[0], bits))
        elif name in measured.row_peaks:
            # Logits this far below every row's maximum add up to less than one step of the output.
            count = net.shape(name)[node.attributes.get("axis", -1)]
            ends.append((measured.row_peaks[name] - math.ceil(math.log(count * 2**bits)) - 2, math.inf))
        else:
            ends.append(ops.telling_range(net, node, bits))
    return min(low for low, _ in ends), max(high for _, high in ends)


def assign_constants(net: StaticModel, scheme: Scheme, grids: Grids, node: Node) -> None:
    """Give grids to a node's constants. Those of its activations must be known."""
    precision = scheme.of(node)
    for index, name in enumerate(node.inputs):
        if precision == FP16 or not net.is_float_constant(name):
            continue
        values, role = net.constants[name], ops.role(net, node, index)
        if role is Role.SETTING:
            continue
        if not np.isfinite(values).all():
            raise UserError(
                f"constant '{name}' of {node} holds NaN or infinity.",
                "No integer can stand for that. Mend the model, or set that layer to fp16 in `overrides`.",
            )
        if role is Role.BIAS:
            grid = bias_grid(net, scheme, grids, node, name)
        elif name in scheme.grids:
            grid = (
                at_width(scheme.grids[name], precision.activations)
                if role is Role.OPERAND
                else scheme.grids[name]
            )
        elif role is Role.OPERAND:
            grid = for_operand(values, precision.activations)
        elif node.name in scheme.four_bits and precision.weights == 8:
            channels = ops.weight_axis(net, node) or 0
            least = _least_weight_scale(net, grids, node, 8, channels)
            grid = four_bit_grid(values, channels, scheme.block_size, least)
        elif role is Role.GAIN and (precision.weights == 16 or _has_wide_gain(scheme, node)):
            grid = centred(float(np.abs(values).max()))
        elif role is Role.GAIN or (not scheme.per_channel and precision.weights == 8):
            grid = asymmetric(values, precision.weights)
        else:
            axis = ops.weight_axis(net, node) if scheme.per_channel else None
            least = _least_weight_scale(net, grids, node, precision.weights, axis)
            grid = symmetric(values, precision.weights, axis, least)
        grids.tensors[name] = grid


def _has_wide_gain(scheme: Scheme, node: Node) -> bool:
    return scheme.wide_gains and node.op == "LayerNormalization" and scheme.of(node).activations == 16


def _least_weight_scale(
    net: StaticModel, grids: Grids, node: Node, bits: int, axis: int | None
) -> np.ndarray | float:
    """A layer adds up in units of input scale * weight scale, and those must not be too fine.

    The bias has to fit 32 bits in them. And HTP gives wild results for a channel whose unit is a minute share
    of the output's step, as that of a pruned channel would be.
    """
    source, result = grids.read(node, node.inputs[0]), grids.tensors.get(node.outputs[0])
    if source is None or result is None:
        return 0.0
    floor = LEAST_UNIT[bits] * result.step / source.step
    bias = net.constants.get(node.input(2), np.zeros(1))
    least = np.maximum(np.abs(bias, dtype=np.float64) / (source.step * BIAS_LIMIT), floor)
    per_channel = axis is not None and bias.shape == (net.shape(node.inputs[1])[axis],)
    return least if per_channel else float(least.max())


def bias_grid(net: StaticModel, scheme: Scheme, grids: Grids, node: Node, name: str) -> Encoding:
    values = net.constants[name]
    source, weights = grids.read(node, node.inputs[0]), grids.read(node, node.inputs[1])
    if scheme.per_channel and source and weights:
        weights = weights.in_bytes
        scales = np.float32(source.step) * weights.scale
        is_aligned = weights.axis is None or values.shape[-1:] == scales.shape
        if is_aligned and np.all(np.abs(values) < scales.astype(np.float64) * (2**31 - 1)):
            return Encoding.of("int32", scales, 0, None if weights.axis is None else values.ndim - 1)
    return Encoding.of(
        "int32", (float(np.abs(values).max(initial=0)) or 1e-4) / 2**31
    )  # as Qualcomm's converter
