"""Channel equalisation: raising the weak channels of a tensor, so that one grid suits them all."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import NodeProto, helper

from htpforge.quant.assign import needed_range
from htpforge.quant.channels import FIXED, Channels, find_strands, is_scalable_norm
from htpforge.quant.grid import snap, symmetric
from htpforge.quant.linear import Linear
from htpforge.quant.net import Net, operand
from htpforge.quant.ranges import Measured
from htpforge.quant.rounding import P
from htpforge.quant.scheme import Scheme

MAX_GAIN = P("MG", 16)


@dataclass(frozen=True)
class Prepared:
    """A float net that is ready to be given grids. `factors` has its rescaled tensors, shaped to broadcast."""

    net: Net
    scheme: Scheme
    measured: Measured
    factors: Mapping[str, np.ndarray] = field(default_factory=dict)


def equalize(plain: Prepared, strength: float, opened: Collection[str] = ()) -> Prepared:
    """The same function, with channels' peaks moved together: not at all at strength 0, fully at 1."""
    net = plain.net
    found = find_strands(net, plain.scheme, opened)
    ends = {name: _channel_ends(plain, name) for name in found}
    gains = _gains(net, found, ends, strength)
    factors, ranges = {}, dict(plain.measured.ranges)
    for name, channels in found.items():
        factor, (low, high) = gains[channels.strands], ends[name]
        factors[name] = factor.reshape(-1, *[1] * (len(net.shape(name)) - channels.axis - 1))
        ranges[name] = snap(float((low * factor).min()), float((high * factor).max()))
    result = Prepared(net.copy(nodes=[]), plain.scheme, replace(plain.measured, ranges=ranges), factors)
    for node in net.nodes:
        if node.op_type == "HardSwish" and node.input[0] in factors:
            result = _add_opened(result, node)
        else:
            result.net.nodes.append(node)
            result.net.constants |= _rescaled_constants(net, node, factors)
    return result


def _channel_ends(plain: Prepared, name: str) -> tuple[np.ndarray, np.ndarray]:
    least, greatest = needed_range(plain.net, plain.measured, name, 8)
    low, high = plain.measured.channels[name]
    if least == -3:
        low = np.full_like(low, least)  # a channel that stopped short would leave HardSwish half open
    return np.maximum(low, least), np.minimum(high, greatest)


def _gains(
    net: Net,
    found: Mapping[str, Channels],
    ends: Mapping[str, tuple[np.ndarray, np.ndarray]],
    strength: float,
) -> np.ndarray:
    """For each strand, how far it can rise before it is the strongest channel of one of its tensors."""
    count = 1 + max((int(channels.strands.max()) for channels in found.values()), default=0)
    shares = np.full(count, 1 / MAX_GAIN)
    total, weight = np.zeros(count), np.zeros(count) + 1e-9
    for name, (low, high) in ends.items():
        reader = net.only_reader(name)
        peaks = np.maximum(-low, high)
        if peaks.any() and not (reader and reader.op_type == "Concat"):
            np.maximum.at(shares, found[name].strands, peaks / peaks.max())
            size = np.prod(net.shape(name))
            np.add.at(
                total, found[name].strands, size * np.log(np.maximum(peaks / peaks.max(), 1 / MAX_GAIN))
            )
            np.add.at(weight, found[name].strands, size)
    if P("MEAN", 0):
        shares = np.exp(total / weight)
    shares[FIXED] = 1
    return np.exp2(np.floor(-8 * strength * np.log2(shares)) / 8).astype(np.float32)


def _rescaled_constants(
    net: Net, node: NodeProto, factors: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    before, after = factors.get(operand(node, 0)), factors.get(node.output[0])
    if (before is not None or after is not None) and (layer := Linear.of(net, node)):
        inputs = np.ones(layer.input_shape[layer.channel_axis]) if before is None else before.ravel()
        outputs = np.ones(layer.channels, np.float32) if after is None else after.ravel()
        changed = {node.input[1]: layer.rescaled(net.constants[node.input[1]], inputs, outputs)}
        return changed | {name: net.constants[name] * outputs for name in node.input[2:] if name}
    if after is not None and (node.op_type in ("Add", "Sub") or is_scalable_norm(net, node)):
        return {name: net.constants[name] * after for name in node.input if name in net.constants}
    return {}


def _add_opened(prepared: Prepared, node: NodeProto) -> Prepared:
    """HardSwish as x * clip(x / 6 + 1/2, 0, 1), where a depthwise convolution takes the factors out of the gate.

    That is one more QNN op, since the grid does the clipping.
    """
    net, scheme, source, result = prepared.net, prepared.scheme, node.input[0], node.output[0]
    slopes = (1 / (6 * prepared.factors[source])).reshape(-1, 1, 1, 1)
    weights = net.add_constant(f"{result}_gate_weight", slopes)
    bias = net.add_constant(f"{result}_gate_bias", np.full(len(slopes), 0.5, np.float32))
    bounds = [net.add_constant(f"{result}_gate_bound", np.array(bound, np.float32)) for bound in (0, 1)]
    ramp, gate = net.unused_name(f"{result}_ramp"), net.unused_name(f"{result}_gate")
    net.types[ramp] = net.types[gate] = net.types[source]
    added = [
        helper.make_node(
            "Conv",
            [source, weights, bias],
            [ramp],
            f"{node.name}/ramp",
            group=len(slopes),
            kernel_shape=[1, 1],
        ),
        helper.make_node("Clip", [ramp, *bounds], [gate], f"{node.name}/gate"),
        helper.make_node("Mul", [source, gate], [result], node.name),
    ]
    net.nodes += added
    layers = {**scheme.layers, **{new.name: scheme.of(node) for new in added}}
    grids = {**scheme.grids, weights: symmetric(slopes, 8, 0)}
    ranges = {**scheme.ranges, ramp: (0.0, 1.0)}
    return replace(prepared, scheme=replace(scheme, layers=layers, grids=grids, ranges=ranges))
