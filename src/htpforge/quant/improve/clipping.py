"""Ranges for 8-bit activations that give up rare extremes for a finer step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from htpforge.model.encoding import Encoding, Range
from htpforge.quant.core.assign import Grids, assign
from htpforge.quant.core.grid import snap
from htpforge.quant.core.ops import is_pooled, needs_its_peaks, possible_range
from htpforge.quant.core.run import Walker
from htpforge.quant.improve.equalize import Prepared
from htpforge.samples.store import Split

BINS = 1024
VALUES = 2**15  # of each tensor, from each sample
WIDE_HEADROOM = 1.5  # no more, since the error of HTP's 16-bit sums grows with the input's step
POOLED_HEADROOM = 2


@dataclass(frozen=True)
class Histogram:
    span: Range
    counts: np.ndarray

    def best_range(self) -> Range:
        """The range of least squared error."""
        low, high = self.span
        centres = low + (np.arange(BINS) + 0.5) * (high - low) / BINS
        shares = self.counts / max(self.counts.sum(), 1)
        fractions = np.exp2(-np.arange(33) / 8)[:, None]
        below = np.square(np.maximum(low * fractions - centres, 0)) @ shares
        above = np.square(np.maximum(centres - high * fractions, 0)) @ shares
        rounding = np.square((high * fractions.T - low * fractions) / 255) / 12
        errors = rounding + below[:, None] + above
        first, second = np.unravel_index(errors.argmin(), errors.shape)
        return snap(low * fractions[first, 0], high * fractions[second, 0])


def histograms(prepared: Prepared, grids: Grids, samples: Split) -> dict[str, Histogram]:
    net, found = prepared.net, {}
    for name in net.activations:
        grid = None if is_pooled(net, name) else grids.tensors.get(name)
        if grid and grid.bits == 8 and name in prepared.measured.ranges and not needs_its_peaks(net, name):
            low, high = prepared.measured.ranges[name]
            span = max(low, grid.range[0]), min(high, grid.range[1])
            if span[0] < span[1]:
                found[name] = Histogram(span, np.zeros(BINS))
    walk = Walker(net)
    for number, feed in enumerate(samples if found else ()):
        for name, values in walk(feed):
            if histogram := found.get(name):
                stride = _stride(values.size)
                low, high = histogram.span
                bins = (values.ravel()[number % stride :: stride] - low) * (BINS / (high - low))
                histogram.counts[:] += np.bincount(np.clip(bins, 0, BINS - 1).astype(np.intp), minlength=BINS)
    return found


def _stride(size: int) -> int:
    """A step through a tensor that has no factor in common with its dimensions."""
    stride = size // VALUES + 1
    while np.gcd(stride, size) > 1:
        stride += 1
    return stride


def clipped(prepared: Prepared, found: Mapping[str, Histogram]) -> Prepared:
    ranges = prepared.measured.ranges | {name: found[name].best_range() for name in found}
    return replace(prepared, measured=replace(prepared.measured, ranges=ranges))


def with_room_for_shifts(prepared: Prepared) -> Prepared:
    """A tensor plus a number keeps that tensor's whole range, if only convolutions read it.

    The sum then clips nothing, so the lowering may leave it to those convolutions.
    """
    net, ranges = prepared.net, dict(prepared.measured.ranges)
    sums = [
        (node, number)
        for node in net.nodes
        if node.op == "Add" and all(reader.op == "Conv" for reader in net.readers[node.outputs[0]])
        for number in node.inputs
        if net.is_float_constant(number)
        and net.constants[number].size == 1
        and node.outputs[0] not in net.outputs
    ]
    grids = assign(net, prepared.scheme, prepared.measured, weights=False) if sums else Grids()
    for node, number in sums:
        if source := grids.read(node, node.inputs[node.inputs[0] == number]):
            low, high = np.add(source.range, net.constants[number].item())
            ranges[node.outputs[0]] = snap(float(low), float(high))
    return replace(prepared, measured=replace(prepared.measured, ranges=ranges))


def aligned(prepared: Prepared) -> Prepared:
    """Give the sum of a tensor and a constant that tensor's step, so that it is not rounded a second time.

    The constant moves to a whole number of steps. The next layer's bias makes up for that.
    """
    net, scheme = prepared.net, prepared.scheme
    grids, pins = assign(net, scheme, prepared.measured), dict(scheme.grids)
    for node in net.nodes:
        constants = [name for name in node.inputs if net.is_float_constant(name)]
        bits = scheme.of(node).activations
        if node.op != "Add" or len(constants) != 1 or not bits:
            continue
        (constant,), result = constants, node.outputs[0]
        source = grids.read(node, next(name for name in node.inputs if name != constant))
        own, values = grids.tensors[result], net.constants[constant]
        if source is None or scheme.is_pinned(result) or constant in pins:
            continue
        step, dtype, top = source.step, f"uint{bits}", 2**bits - 1
        if not 0.7 < own.step / step < 1.15:
            continue
        below = int(np.ceil(-values.min(initial=0) / step))
        if below + values.max(initial=0) / step <= top:
            zero = source.zero - round(float(values.min()) / step)
            pins[result] = Encoding.of(
                dtype, step, np.clip(min(zero, np.ceil(-own.range[0] / step) + 1), 0, top)
            )
            pins[constant] = Encoding.of(dtype, step, below)
    return replace(prepared, scheme=replace(scheme, grids=pins))


def with_headroom(prepared: Prepared) -> Prepared:
    """New inputs pass old extremes. A 16-bit tensor can spare a bit for that, and a pooled one has to."""
    net, ranges = prepared.net, dict(prepared.measured.ranges)
    for name, (low, high) in ranges.items():
        users = [net.producer[name], *net.readers[name]] if name in net.producer else []
        is_wide = name not in prepared.scheme.narrow and all(
            prepared.scheme.of(node).activations == 16 for node in users
        )
        if users and (is_wide or (is_pooled(net, name) and not needs_its_peaks(net, name))):
            room = POOLED_HEADROOM if is_pooled(net, name) else WIDE_HEADROOM
            least, greatest = possible_range(net, users[0])
            ranges[name] = min(low, max(low * room, least)), max(high, min(high * room, greatest))
    return replace(prepared, measured=replace(prepared.measured, ranges=ranges))
