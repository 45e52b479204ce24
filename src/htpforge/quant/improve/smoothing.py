"""Rescaling a layer's channels with a 16-bit op of its own, where equalisation cannot reach.

Large weights on weak channels take the range from the other weights of their row. With 16-bit activations
those channels can rise at no loss, and their weights shrink. And where an 8-bit layer lies between 16-bit
tensors, its input and its result can each get even channels, as in SmoothQuant (Xiao et al., 2023).
"""

import math
from collections.abc import Sequence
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
WEIGHTS_SHARE = 1 / 16  # inputs are a quarter of their peaks as a rule, and fitting takes the rest
_NARROW, _WIDE = PRECISIONS["w8a8"], PRECISIONS["w8a16"]


def dense_layers(net: StaticModel) -> list[Linear]:
    return [layer for node in net.nodes if (layer := Linear.of(net, node)) and layer.groups == 1]


def smoothed(prepared: Prepared, original: Measured) -> Prepared:
    """The same function, with a Mul before the few layers that gain most. `original` has the ranges."""
    net, scheme, found = prepared.net, prepared.scheme, []
    for layer in dense_layers(net):
        node, source = layer.node, layer.node.inputs[0]
        if scheme.of(node) == _WIDE and (ends := _ends(prepared, original, source, [layer])) is not None:
            gain, factors = _best_factors(_sizes(net, [layer]), np.abs(ends).max(0))
            if gain >= LEAST_GAIN:
                found.append((gain, layer, factors, ends * factors))
    found.sort(key=lambda entry: -entry[0])
    for _, layer, factors, ends in found[: math.ceil(ADDED_SHARE * len(net.nodes))]:
        prepared = _with_factors(prepared, [layer], factors, ends)
    return prepared


def evened(prepared: Prepared, original: Measured) -> Prepared:
    """The same function, with a Mul wherever an 8-bit layer meets a 16-bit tensor of uneven channels."""
    net, scheme = prepared.net, prepared.scheme
    layers = [layer for layer in dense_layers(net) if scheme.of(layer.node) == _NARROW]
    for source in dict.fromkeys(layer.node.inputs[0] for layer in layers):
        if source in net.producer and scheme.of(net.producer[source]) == _WIDE:
            gain, factors, readers, ends = _for_input(prepared, original, source)
            if gain >= LEAST_GAIN:
                prepared = _with_factors(prepared, readers, factors, ends * factors)
    for layer in dense_layers(prepared.net):
        result = layer.node.outputs[0]
        if scheme.of(layer.node) != _NARROW or result in net.outputs:
            continue
        spans = _ends(prepared, original, result, [layer])
        if spans is not None and {*map(scheme.of, net.readers[result])} == {_WIDE}:
            factors = _coarse(1 / _peaks(spans))
            if np.ptp(spans) ** 2 >= LEAST_GAIN * np.ptp(spans * factors) ** 2 * np.mean(factors**-2):
                prepared = _with_even_result(prepared, layer, factors, spans * factors)
    return prepared


def _for_input(
    prepared: Prepared, original: Measured, source: str
) -> tuple[float, np.ndarray, list[Linear], np.ndarray]:
    """The gain and the factors for a tensor, the 8-bit layers that read it, and its channels' ends."""
    net = prepared.net
    layers = [Linear.of(net, node) for node in net.readers[source] if prepared.scheme.of(node) == _NARROW]
    dense = [layer for layer in layers if layer and layer.groups == 1]
    if (
        len({layer.channel_axis for layer in dense}) != 1
        or (ends := _ends(prepared, original, source, dense)) is None
    ):
        return 0, np.ones(1), [], np.zeros(1)
    return *_even_factors(_sizes(net, dense), ends), dense, ends


def _ends(prepared: Prepared, original: Measured, name: str, layers: Sequence[Linear]) -> np.ndarray | None:
    """The least and greatest value of each channel that these layers read or write, if it may be rescaled."""
    net, scheme, first = prepared.net, prepared.scheme, layers[0]
    ends = np.array(original.channels.get(name, ()))
    is_ours = name in net.producer and not scheme.is_pinned(name) and all(is_free(scheme, x) for x in layers)
    factors = np.asarray(prepared.factors.get(name, 1))
    after = len(first.input_shape) - first.channel_axis
    is_along = factors.size == 1 or (factors.ndim == after and len(factors) == factors.size)
    fits = ends.any() and is_along and ends.shape[1] == net.shape(name)[first.channel_axis]
    return ends * factors.ravel() if is_ours and fits else None


def _sizes(net: StaticModel, layers: Sequence[Linear]) -> np.ndarray:
    count = layers[0].input_shape[layers[0].channel_axis]
    return np.vstack([layer.weight_peaks(net.constants[layer.node.inputs[1]], count) for layer in layers])


def _peaks(ends: np.ndarray) -> np.ndarray:
    """Each channel's share of the tensor's range, at the end where it is larger."""
    return np.maximum(np.abs(ends).max(0) / np.abs(ends).max(initial=1e-30), 1 / MAX_FACTOR).astype(
        np.float64
    )


def _coarse(factors: np.ndarray) -> np.ndarray:
    return np.exp2(np.floor(4 * np.log2(factors)) / 4).astype(np.float32)


def _even_factors(sizes: np.ndarray, ends: np.ndarray) -> tuple[float, np.ndarray]:
    """As `_best_factors`, for an 8-bit input: its step times the size of all weights is noise too."""
    peaks, powers = _peaks(ends), np.square(sizes).sum(0)
    ends = ends / np.abs(ends).max()

    def noise(factors: np.ndarray) -> float:
        of_weights = (
            WEIGHTS_SHARE * np.square((sizes / factors).max(1)).sum() * np.square(peaks * factors).sum()
        )
        return float(np.ptp(ends * factors) ** 2 * (powers / factors**2).sum() + of_weights) + 1e-60

    tries = [_coarse(peaks**-share) for share in (0, 0.5, 0.75, 1)]
    best = min(tries, key=noise)
    return noise(tries[0]) / noise(best), best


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
        tries.append(_coarse(factors))
    best = min(tries, key=noise)
    return noise(tries[0]) / noise(best), best.astype(np.float32)


def _with_factors(
    prepared: Prepared, layers: Sequence[Linear], factors: np.ndarray, ends: np.ndarray
) -> Prepared:
    net, source = prepared.net.copy(), layers[0].node.inputs[0]
    shaped, result = _shaped(layers[0], factors), net.unused_name(f"{source}_smooth")
    net.types[result] = net.types[source]
    constant = net.add_constant(f"{result}_factors", shaped)
    added = Node(f"{layers[0].node.name}/smooth", "Mul", [source, constant], [result])
    net.nodes.insert(net.nodes.index(layers[0].node), added)
    for layer in layers:
        node, ones = layer.node, np.ones(layer.channels, np.float32)
        net.nodes[net.nodes.index(node)] = replace(node, inputs=[result, *node.inputs[1:]])
        net.constants[node.inputs[1]] = layer.rescaled(net.constants[node.inputs[1]], factors, ones)
    return _with_node(prepared, net, added, result, shaped * prepared.factors.get(source, 1), ends)


def _with_even_result(prepared: Prepared, layer: Linear, factors: np.ndarray, ends: np.ndarray) -> Prepared:
    net, node, result = prepared.net.copy(), layer.node, layer.node.outputs[0]
    shaped, even = _shaped(layer, factors), net.unused_name(f"{result}_smooth")
    net.types[even] = net.types[result]
    added = Node(
        f"{node.name}/restore", "Mul", [even, net.add_constant(f"{even}_factors", 1 / shaped)], [result]
    )
    index, ones = net.nodes.index(node), np.ones(layer.input_shape[layer.channel_axis], np.float32)
    net.nodes[index : index + 1] = replace(node, outputs=[even]), added
    net.constants[node.inputs[1]] = layer.rescaled(net.constants[node.inputs[1]], ones, factors)
    net.constants |= {name: net.constants[name] * factors for name in node.inputs[2:] if name}
    return _with_node(prepared, net, added, even, shaped * prepared.factors.get(result, 1), ends)


def _shaped(layer: Linear, factors: np.ndarray) -> np.ndarray:
    return factors.reshape(-1, *[1] * (len(layer.input_shape) - layer.channel_axis - 1))


def _with_node(
    prepared: Prepared, net: StaticModel, added: Node, result: str, factors: np.ndarray, ends: np.ndarray
) -> Prepared:
    scheme, measured = prepared.scheme, prepared.measured
    return Prepared(
        net,
        replace(scheme, layers={**scheme.layers, added.name: _WIDE}),
        replace(measured, ranges=measured.ranges | {result: snap(float(ends.min()), float(ends.max()))}),
        {**prepared.factors, result: factors},
    )
