"""A net that computes on the CPU what HTP does, which is not quite what the QDQ model says.

The difference is a small part of a step. But it has the same sign all over a channel, and layers with large
weights amplify that: a model fitted to the QDQ arithmetic can be 15 dB worse on HTP than in simulation.
The rules here were found by comparing the emulator's results with exact ones.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from htpforge.model.encoding import Encoding
from htpforge.model.static import Node, StaticModel
from htpforge.qnn.socs import FIRST_MODERN_ARCH
from htpforge.quant.core.assign import Grids
from htpforge.quant.core.linear import Linear
from htpforge.quant.formats.export import Writer

FUSED = ("HardSwish", "LeakyRelu")
"""From v73 on, these take an 8-bit layer's result before it is rounded."""


def simulated(net: StaticModel, grids: Grids, rounded_inputs: Collection[str] = ()) -> StaticModel:
    """Its constants are rounded floats, so it also runs faster than the QDQ form."""
    return _Simulator(net, _without_fused(net, grids)).write(rounded_inputs)


def _without_fused(net: StaticModel, grids: Grids) -> Grids:
    def is_narrow(name: str) -> bool:
        return name in grids.tensors and grids.tensors[name].bits == 8

    fused = {
        name
        for node in net.nodes
        if node.op in FUSED and grids.arch >= FIRST_MODERN_ARCH
        if (name := node.inputs[0]) in net.producer
        and net.only_reader(name)
        and Linear.of(net, net.producer[name])
        if is_narrow(name) and is_narrow(node.outputs[0])
    }
    return replace(grids, tensors={name: grid for name, grid in grids.tensors.items() if name not in fused})


@dataclass(frozen=True)
class _Sum:
    """For each channel, result = (floor((products + before) / unit) + after) * step, with whole products."""

    before: np.ndarray
    unit: np.ndarray
    after: np.ndarray
    step: np.ndarray


def _narrow_sum(bias: np.ndarray, product: np.ndarray, result: Encoding, is_modern: bool) -> _Sum:
    """The sum is cut to between 1/16 and 1/8 of the result's step, and multiplied by a short float."""
    scale, zero = result.step, result.zero
    ratio = product / scale
    fine = np.exp2(-3.0 - np.frexp(ratio)[1])
    unit = np.maximum(fine, 1)
    if is_modern:
        return _Sum(bias, unit, fine / unit / 2, _shortened(ratio, 12) * unit * scale)
    factor = _shortened(ratio, 11) * unit
    return _Sum(bias + np.rint(zero / ratio), unit, -zero / factor, factor * scale)


def _wide_sum(
    bias: np.ndarray,
    product: np.ndarray,
    result: Encoding,
    is_modern: bool,
    of_zero: np.ndarray,
    weight_bits: int,
) -> _Sum:
    """The sum loses as many low bits as a weight has. The lowering centres the bias on that.

    `of_zero` is the share of the input's zero point in the sum.
    """
    scale, zero = result.step, result.zero
    unit = np.full_like(product, 2**weight_bits)
    before, ratio = of_zero % unit, product * unit / scale
    after = np.rint((bias - before) / unit + 0.5)
    if is_modern:
        return _Sum(before, unit, after, ratio * scale)
    factor = _shortened(ratio, 11)
    return _Sum(before, unit, after + np.floor(zero / ratio) - zero / factor, factor * scale)


def _shortened(values: np.ndarray, bits: int) -> np.ndarray:
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(mantissa, bits)), exponent - bits)


class _Simulator(Writer):
    def _constant(self, name: str, grid: Encoding) -> str:
        self.out.constants[name] = grid.round(self.net.constants[name])
        return name

    def _compute(self, node: Node, inputs: list[str], outputs: list[str]) -> None:
        result = self.grids.tensors.get(node.outputs[0])
        layer = Linear.of(self.net, node)
        source = self.grids.read(node, node.inputs[0]) if layer else None
        if result and layer and source and node.inputs[1] in self.grids.tensors:
            self._layer(layer, source, result, inputs[0], outputs[0])
        elif result and result.bits == 16 and node.op == "HardSwish":  # it rounds down
            exact = self._new(f"{outputs[0]}_exact", outputs[0])
            self.out.nodes.append(replace(node, inputs=inputs, outputs=[exact]))
            self._with_constant("Sub", exact, np.array(0.499 * result.step), outputs[0])
        else:
            super()._compute(node, inputs, outputs)

    def _layer(self, layer: Linear, source: Encoding, result: Encoding, data: str, output: str) -> None:
        node, constants = layer.node, self.out.constants
        weights, grid = node.inputs[1], self.grids.tensors[node.inputs[1]].in_bytes
        scales = np.broadcast_to(grid.scale, layer.channels)
        product = (np.float32(source.step) * scales).astype(np.float64)
        bias = np.rint(constants.get(node.input(2), 0) / product)
        matrices = layer.matrices(constants[weights])
        is_modern = self.grids.arch >= FIRST_MODERN_ARCH
        if source.bits == 8:
            rule = _narrow_sum(bias, product, result, is_modern)
        else:
            sums = np.rint(matrices.sum(2, np.float64).ravel() / scales)
            rule = _wide_sum(bias, product, result, is_modern, source.zero * sums, grid.bits)
        constants[weights] = layer.weights(matrices / (product * rule.unit).reshape(layer.groups, -1, 1))
        start = (rule.before + 0.5) / rule.unit  # the half keeps float errors from crossing a unit
        shape = (-1, *[1] * (len(layer.output_shape) - layer.channel_axis - 1))
        total = self._new(f"{output}_sum", output)
        if node.op == "MatMul":
            self.out.nodes.append(replace(node, inputs=[data, weights], outputs=[total]))
            total = self._with_constant("Add", total, start)
        else:
            offset = self.out.add_constant(f"{total}_start", start.astype(np.float32))
            self.out.nodes.append(replace(node, inputs=[data, weights, offset], outputs=[total]))
        total = self._add("Floor", [total], self._new(f"{output}_units", output))
        total = self._with_constant("Add", total, rule.after.reshape(shape) + 1e-3)  # ties round up
        self._with_constant("Mul", total, rule.step.reshape(shape), output)

    def _with_constant(self, op_type: str, source: str, values: np.ndarray, output: str = "") -> str:
        constant = self.out.add_constant(f"{source}_{op_type}", values.astype(np.float32))
        return self._add(op_type, [source, constant], output or self._new(source, source))
