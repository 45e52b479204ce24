"""The ranges of activations, measured in one streaming pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from htpforge.api import Progress, no_progress
from htpforge.errors import UserError
from htpforge.model.encoding import Range
from htpforge.model.static import StaticModel
from htpforge.parallel import in_order, thread_count
from htpforge.quant.core.grid import snap
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.run import Walker
from htpforge.samples.store import Split

VALUES_AT_ONCE = 2**19  # so that they are still in the CPU's cache when they are measured


@dataclass
class Measured:
    """ranges:  of each activation.
    channels:   the least and greatest value of each channel, for the tensors that were asked for.
    row_peaks:  for the input of a Softmax, the least of its rows' maxima.
    means:      by node name, the mean of each input channel of a linear layer.
    """

    ranges: dict[str, Range] = field(default_factory=dict)
    channels: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    row_peaks: dict[str, float] = field(default_factory=dict)
    means: dict[str, np.ndarray] = field(default_factory=dict)


def measure(
    net: StaticModel,
    samples: Split,
    channel_axes: Mapping[str, int] | None = None,
    progress: Progress = no_progress,
) -> Measured:
    """Samples are measured side by side, and added up in their order, so threads do not change a sum."""
    found, meter = Measured(), _Meter(net, samples, channel_axes or {})
    threads = thread_count(meter.walk.peak_bytes)
    for done, one in enumerate(in_order(meter.measure, range(len(samples)), threads), 1):
        _add(found, one)
        progress("measuring ranges", done, len(samples))
    found.ranges = {name: snap(*ends) for name, ends in found.ranges.items()}
    found.row_peaks = {name: math.floor(peak + 1 / 256) for name, peak in found.row_peaks.items()}
    return found


def _add(found: Measured, one: Measured) -> None:
    for name, (low, high) in one.ranges.items():
        least, greatest = found.ranges.get(name, (low, high))
        found.ranges[name] = min(least, low), max(greatest, high)
    for name, (lows, highs) in one.channels.items():
        before = found.channels.get(name, (lows, highs))
        found.channels[name] = np.minimum(before[0], lows), np.maximum(before[1], highs)
    for name, peak in one.row_peaks.items():
        found.row_peaks[name] = min(found.row_peaks.get(name, peak), peak)
    for name, share in one.means.items():
        found.means[name] = found.means.get(name, 0) + share


class _Meter:
    """Measures one sample at a time, from any thread."""

    def __init__(self, net: StaticModel, samples: Split, channel_axes: Mapping[str, int]) -> None:
        self.net, self.samples, self.channel_axes = net, samples, channel_axes
        self.walk = Walker(net, VALUES_AT_ONCE)
        self.layers: dict[str, dict[str, int]] = {}  # a tensor -> its linear readers, with their channel axes
        self.softmax_axes: dict[str, int] = {}
        for node in net.nodes:
            if layer := Linear.of(net, node):
                self.layers.setdefault(node.inputs[0], {})[node.name] = layer.channel_axis
            elif node.op == "Softmax" and net.only_reader(node.inputs[0]):
                self.softmax_axes[node.inputs[0]] = node.attributes.get("axis", -1)

    def measure(self, number: int) -> Measured:
        """Its `means` are this sample's share of the means over all samples."""
        net, found = self.net, Measured()
        for name, values in self.walk(self.samples[number]):
            if net.is_activation(name):
                low, high = found.ranges[name] = self._range(found, name, values)
                if not math.isfinite(high - low):
                    raise self._not_finite(name, number)
            for layer, axis in self.layers.get(name, {}).items():
                sums = np.einsum(values, range(values.ndim), [axis]).astype(np.float64)  # Faster than `sum`.
                found.means[layer] = sums * (len(sums) / values.size / len(self.samples))
        return found

    def _range(self, found: Measured, name: str, values: np.ndarray) -> Range:
        lows = highs = values
        if name in self.channel_axes:
            others = _other_axes(values, self.channel_axes[name])
            lows, highs = found.channels[name] = values.min(others, initial=0), values.max(others, initial=0)
        if name in self.softmax_axes:
            found.row_peaks[name] = float(values.max(self.softmax_axes[name]).min())
        return float(lows.min(initial=0)), float(highs.max(initial=0))

    def _not_finite(self, name: str, number: int) -> UserError:
        writer = self.net.producer.get(name)
        place = f"the output of {writer}" if writer else "an input"
        return UserError(
            f"{self.samples.sources[number]}: tensor '{name}', {place}, holds NaN or infinity.",
            "No integer can stand for that. Check the sample and its preprocessing.",
        )


def _other_axes(values: np.ndarray, axis: int) -> tuple[int, ...]:
    return tuple(index for index in range(values.ndim) if index != axis)
