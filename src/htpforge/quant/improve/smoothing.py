"""Rescaling a layer's input channels with an op of its own, where equalisation cannot reach.

Large weights on weak channels take the range from the other weights of their row. With 16-bit activations
those channels can rise at no loss, and their weights shrink.
"""

import math
from dataclasses import replace

import numpy as np

from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.grid import snap
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.ranges import Measured
from htpforge.quant.core.scheme import PRECISIONS
from htpforge.quant.improve.biases import is_free
from htpforge.quant.improve.equalize import Prepared

LEAST_GAIN = 2  # in the noise of a layer's weights
ADDED_SHARE = 0.03  # of the model's ops
MAX_FACTOR = 64


def dense_layers(net: StaticModel) -> list[Linear]:
    return [layer for node in net.nodes if (layer := Linear.of(net, node)) and layer.groups == 1]


def smoothed(prepared: Prepared, original: Measured) -> Prepared:
    """The same function, with a Mul before the few layers that gain most. `original` has the ranges."""
    net, scheme, found = prepared.net, prepared.scheme, []
    for layer in dense_layers(net):
        node, source = layer.node, layer.node.inputs[0]
        if scheme.of(node) != PRECISIONS["w8a16"] or not is_free(scheme, layer) or scheme.is_pinned(source):
            continue
        ends = np.array(original.channels.get(source, ())) * np.ravel(prepared.factors.get(source, 1))
        if source in net.producer and ends.any() and ends.shape[1] == layer.input_shape[layer.channel_axis]:
            sizes = layer.weight_peaks(net.constants[node.inputs[1]], ends.shape[1])
            gain, factors = _best_factors(sizes, np.abs(ends).max(0))
            if gain >= LEAST_GAIN:
                found.append((gain, layer, factors, ends * factors))
    found.sort(key=lambda entry: -entry[0])
    for _, layer, factors, ends in found[: math.ceil(ADDED_SHARE * len(net.nodes))]:
        prepared = _with_factors(prepared, layer, factors, ends)
    return prepared


def _best_factors(sizes: np.ndarray, peaks: np.ndarray) -> tuple[float, np.ndarray]:
    """How many times less noise the weights can cause, and the factors for that.

    A row's step follows its largest weight, and its noise is that step times the size of all inputs.
    """
    peaks = np.maximum(peaks / peaks.max(), 1 / MAX_FACTOR).astype(np.float64)

    def noise(factors: np.ndarray) -> float:
        return float(np.square((sizes / factors).max(1)).sum() * np.square(peaks * factors).sum()) + 1e-60

    columns = (sizes / (sizes.max(1, keepdims=True) + 1e-30)).max(0) + 1e-6
    columns = np.sqrt(columns * np.sqrt(np.square(sizes).mean(0)) / (sizes.max() + 1e-30)) + 1e-9
    tries = [np.ones_like(peaks)]
    for share in (0.5, 0.75, 1):
        factors = columns**share / peaks ** (1 - share)
        factors = np.clip(factors / (factors * peaks).max(), 1 / MAX_FACTOR, MAX_FACTOR)
        tries.append(np.exp2(np.floor(4 * np.log2(factors)) / 4))
    best = min(tries, key=noise)
    return noise(tries[0]) / noise(best), best.astype(np.float32)


def _with_factors(prepared: Prepared, layer: Linear, factors: np.ndarray, ends: np.ndarray) -> Prepared:
    net, node, source = prepared.net.copy(), layer.node, layer.node.inputs[0]
    shaped = factors.reshape(-1, *[1] * (len(layer.input_shape) - layer.channel_axis - 1))
    result = net.unused_name(f"{source}_smooth")
    net.types[result] = net.types[source]
    constant = net.add_constant(f"{result}_factors", shaped)
    added = Node(f"{node.name}/smooth", "Mul", [source, constant], [result])
    index = net.nodes.index(node)
    net.nodes[index : index + 1] = added, replace(node, inputs=[result, *node.inputs[1:]])
    weights = net.constants[node.inputs[1]]
    net.constants[node.inputs[1]] = layer.rescaled(weights, factors, np.ones(layer.channels, np.float32))
    scheme, measured = prepared.scheme, prepared.measured
    return Prepared(
        net,
        replace(scheme, layers={**scheme.layers, added.name: scheme.of(node)}),
        replace(measured, ranges=measured.ranges | {result: snap(float(ends.min()), float(ends.max()))}),
        {**prepared.factors, result: shaped * prepared.factors.get(source, 1)},
    )
