"""The ranges of activations, measured in one streaming pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from htpforge.errors import UserError
from htpforge.quant.grid import Range, snap
from htpforge.quant.linear import Linear
from htpforge.quant.net import Net, attribute, describe
from htpforge.quant.run import Progress, Walker, no_progress
from htpforge.samples.store import Split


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
    net: Net, samples: Split, channel_axes: Mapping[str, int] | None = None, progress: Progress = no_progress
) -> Measured:
    found, walk = Measured(), Walker(net)
    layers = {node.name: layer for node in net.nodes if (layer := Linear.of(net, node))}
    for number, feed in enumerate(samples):
        for name, values in walk(feed):
            for node in net.readers[name]:
                if (layer := layers.get(node.name)) and name == node.input[0]:
                    others = tuple(axis for axis in range(values.ndim) if axis != layer.channel_axis)
                    share = values.mean(others).astype(np.float64) / len(samples)
                    found.means[node.name] = found.means.get(node.name, 0) + share
            if net.is_activation(name):
                low, high = _record(found, net, name, values, (channel_axes or {}).get(name))
                if not math.isfinite(high - low):
                    place = (
                        f"the output of {describe(net.writer[name])}" if name in net.writer else "an input"
                    )
                    raise UserError(
                        f"{samples.sources[number]}: tensor '{name}', {place}, holds NaN or infinity.",
                        "No integer can stand for that. Check the sample and its preprocessing.",
                    )
        progress("measuring ranges", number + 1, len(samples))
    found.ranges = {name: snap(*ends) for name, ends in found.ranges.items()}
    found.row_peaks = {name: math.floor(peak + 1 / 256) for name, peak in found.row_peaks.items()}
    return found


def _record(found: Measured, net: Net, name: str, values: np.ndarray, axis: int | None) -> Range:
    lows = highs = values
    if axis is not None:
        others = tuple(index for index in range(values.ndim) if index != axis)
        lows, highs = values.min(others, initial=0), values.max(others, initial=0)
        before = found.channels.get(name, (lows, highs))
        found.channels[name] = np.minimum(before[0], lows), np.maximum(before[1], highs)
    low, high = float(lows.min(initial=0)), float(highs.max(initial=0))
    least, greatest = found.ranges.get(name, (low, high))
    found.ranges[name] = min(least, low), max(greatest, high)
    reader = net.only_reader(name)
    if reader and reader.op_type == "Softmax":
        peak = float(values.max(attribute(reader, "axis", -1)).min())
        found.row_peaks[name] = min(found.row_peaks.get(name, peak), peak)
    return low, high
