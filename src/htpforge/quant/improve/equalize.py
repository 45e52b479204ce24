"""Channel equalisation: raising the weak channels of a tensor, so that one grid suits them all."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.assign import needed_range
from htpforge.quant.core.grid import snap, symmetric
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.ops import is_pooled
from htpforge.quant.core.ranges import Measured
from htpforge.quant.core.scheme import Scheme
from htpforge.quant.improve.channels import FIXED, Channels, find_strands, is_scalable_norm

NARROW_GAIN = 16  # how far a channel of an 8-bit tensor may rise, for that tensor's sake
MAX_GAIN = 2**16


@dataclass(frozen=True)
class Prepared:
    """A float net, ready to be given grids. `factors` has its rescaled tensors', shaped to broadcast."""

    net: StaticModel
    scheme: Scheme
    measured: Measured
    factors: Mapping[str, np.ndarray] = field(default_factory=dict)


def equalize(plain: Prepared, opened: Collection[str] = ()) -> Prepared:
    """The same function, with weak channels raised. `opened` names HardSwish nodes to take apart for that."""
    net = plain.net
    found = find_strands(net, plain.scheme, opened)
    ends = {name: _channel_ends(plain, name) for name in found}
    gains = _gains(plain, found, ends)
    factors, ranges = {}, dict(plain.measured.ranges)
    for name, channels in found.items():
        factor, (low, high) = gains[channels.strands], ends[name]
        if np.all(factor == 1):
            continue
        factors[name] = factor.reshape(-1, *[1] * (len(net.shape(name)) - channels.axis - 1))
        ranges[name] = snap(float((low * factor).min()), float((high * factor).max()))
    result = Prepared(
        net.copy(nodes=[]),
        plain.scheme,
        replace(plain.measured, ranges=ranges, channels={}, means={}),
        factors,
    )
    for node in net.nodes:
        if node.op == "HardSwish" and node.inputs[0] in factors:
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
    plain: Prepared, found: Mapping[str, Channels], ends: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Each strand rises as far as it is wanted, but never above the strongest channel of any of its tensors.

    It is wanted by an 8-bit tensor, for a finer step; and by a layer that has large weights for it, which
    would otherwise take the range from the rest.
    """
    net = plain.net
    count = 1 + max((int(channels.strands.max()) for channels in found.values()), default=0)
    shares, wanted = np.full(count, 1 / MAX_GAIN), np.ones(count)
    for name, (low, high) in ends.items():
        strands, peaks = found[name].strands, np.maximum(-low, high).astype(np.float64)
        if not peaks.any():
            continue
        if not ((reader := net.only_reader(name)) and reader.op == "Concat"):
            np.maximum.at(shares, strands, peaks / peaks.max())
        widths = [plain.scheme.of(node).activations for node in (net.producer[name], *net.readers[name])]
        if 8 in widths and not is_pooled(net, name):
            np.maximum.at(wanted, strands, NARROW_GAIN)
        for node in net.readers[name]:
            if (layer := Linear.of(net, node)) and layer.groups == 1:
                sizes = layer.weight_peaks(net.constants[node.inputs[1]], len(peaks))
                columns = np.sqrt(np.square(sizes / (sizes.max(1, keepdims=True) + 1e-30)).mean(0))
                np.maximum.at(wanted, strands, columns / (np.average(columns, weights=peaks**2) + 1e-30))
    shares[FIXED] = 1
    return np.exp2(np.floor(8 * np.log2(np.minimum(1 / shares, wanted))) / 8).astype(np.float32)


def _rescaled_constants(
    net: StaticModel, node: Node, factors: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    before, after = factors.get(node.input(0)), factors.get(node.outputs[0])
    if (before is not None or after is not None) and (layer := Linear.of(net, node)):
        inputs = np.ones(layer.input_shape[layer.channel_axis]) if before is None else before.ravel()
        outputs = np.ones(layer.channels, np.float32) if after is None else after.ravel()
        changed = {node.inputs[1]: layer.rescaled(net.constants[node.inputs[1]], inputs, outputs)}
        return changed | {name: net.constants[name] * outputs for name in node.inputs[2:] if name}
    if after is not None and (node.op in ("Add", "Sub") or is_scalable_norm(net, node)):
        return {name: net.constants[name] * after for name in node.inputs if name in net.constants}
    return {}


def _add_opened(prepared: Prepared, node: Node) -> Prepared:
    """HardSwish as x * clip(x / 6 + 1/2, 0, 1), with the factors divided out of the gate by a convolution.

    That is one more QNN op, since the grid does the clipping.
    """
    net, scheme, source, result = prepared.net, prepared.scheme, node.inputs[0], node.outputs[0]
    slopes = (1 / (6 * prepared.factors[source])).reshape(-1, 1, 1, 1)
    weights = net.add_constant(f"{result}_gate_weight", slopes)
    bias = net.add_constant(f"{result}_gate_bias", np.full(len(slopes), 0.5, np.float32))
    bounds = [net.add_constant(f"{result}_gate_bound", np.array(bound, np.float32)) for bound in (0, 1)]
    ramp, gate = net.unused_name(f"{result}_ramp"), net.unused_name(f"{result}_gate")
    net.types[ramp] = net.types[gate] = net.types[source]
    window = {"group": len(slopes), "kernel_shape": [1, 1]}
    added = [
        Node(f"{node.name}/ramp", "Conv", [source, weights, bias], [ramp], window),
        Node(f"{node.name}/gate", "Clip", [ramp, *bounds], [gate]),
        Node(node.name, "Mul", [source, gate], [result]),
    ]
    net.nodes += added
    layers = {**scheme.layers, **{new.name: scheme.of(node) for new in added}}
    grids = {**scheme.grids, weights: symmetric(slopes, 8, 0)}
    ranges = {**scheme.ranges, ramp: (0.0, 1.0)}
    return replace(prepared, scheme=replace(scheme, layers=layers, grids=grids, ranges=ranges))
