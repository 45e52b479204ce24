"""Fitting each linear layer, in order, to the inputs that the quantized layers before it really give."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np

from htpforge.api import Progress, no_progress
from htpforge.model.encoding import WEIGHT_LIMITS, Encoding
from htpforge.model.static import StaticModel
from htpforge.quant.core.assign import Grids, assign_constants
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.scheme import Scheme
from htpforge.quant.improve.biases import as_htp_adds_it, is_free
from htpforge.quant.improve.rounding import Fit, Moments
from htpforge.quant.improve.stream import Stream
from htpforge.quant.measure.simulate import simulated
from htpforge.samples.store import Split

COLUMNS = 4096  # for each layer, from all samples together
MAX_INPUTS = 5000  # a layer's fit takes the square of its inputs in memory, and the cube in time
MAX_NARROW_INPUTS = 15000  # 4-bit weights need all of it
SLICE_INPUTS = 1024  # at most, in a layer that has more than those
FEW_INPUTS = 64
STRETCHES = 1 + np.arange(12) / 128


def correct(
    net: StaticModel, scheme: Scheme, grids: Grids, samples: Split, progress: Progress = no_progress
) -> tuple[StaticModel, Grids, dict[str, np.ndarray]]:
    """New weights and biases, their grids, and the part of each that makes up for errors upstream."""
    fitted, grids = net.copy(), grids.copy()
    inherited: dict[str, np.ndarray] = {}
    layers = [
        (end, layer)
        for end, node in enumerate(net.nodes)
        if (layer := Linear.of(net, node)) and is_free(scheme, layer)
    ]
    last_read = {name: index for index, node in enumerate(net.nodes) for name in node.inputs}

    def part(source: StaticModel, start: int, end: int, *also: str) -> StaticModel:
        nodes = source.nodes[start:end]
        made = [name for node in nodes for name in node.outputs if name]
        return source.part(nodes, [name for name in made if name in also or last_read.get(name, 0) >= end])

    with closing(Stream(samples)) as exact, closing(Stream(samples)) as rough:
        exact_at = rough_at = 0
        for done, (end, layer) in enumerate(layers, 1):
            exact.advance(part(net, exact_at, end + 1, layer.node.outputs[0]))
            rough.advance(simulated(part(fitted, rough_at, end), grids, rounded_inputs=net.producer))
            exact_at, rough_at = end + 1, end
            moments = _observe(net, grids, layer, exact, rough, len(samples), _slices(scheme, layer))
            inherited |= _fit(fitted, scheme, grids, layer, moments)
            needed = {name for name, index in last_read.items() if index >= end}
            exact.keep_only(needed)
            rough.keep_only(needed)
            progress("fitting weights", done, len(layers))
    return fitted, grids, inherited


def _slices(scheme: Scheme, layer: Linear) -> int:
    """Into how many parts the inputs are cut. A weight then makes up only for others of its own part."""
    inputs = math.prod(layer.weight_shape) // layer.channels
    room = (MAX_NARROW_INPUTS if layer.node.name in scheme.four_bits else MAX_INPUTS) ** 2
    if layer.groups * inputs**2 <= room:
        return 1
    return math.ceil(inputs / np.clip(room // (layer.groups * inputs), 1, SLICE_INPUTS))


def _observe(
    net: StaticModel, grids: Grids, layer: Linear, exact: Stream, rough: Stream, count: int, slices: int
) -> Moments:
    node, moments = layer.node, Moments(slices)
    matrices = layer.matrices(net.constants[node.inputs[1]])
    bias = net.constants[node.inputs[2]].reshape(layer.groups, -1, 1) if node.input(2) else 0
    grid = grids.read(node, node.inputs[0])
    is_rounded = node.inputs[0] in net.producer and (node.name, node.inputs[0]) not in grids.reads
    wanted = COLUMNS // 2 if layer.groups > 1 else max(COLUMNS, 6 * matrices.shape[2] // slices)
    random = np.random.RandomState(0)  # the one generator whose stream NumPy promises to keep
    batch: list[tuple[np.ndarray, np.ndarray]] = []
    pairs = zip(rough.read(node.inputs[0]), exact.read(node.outputs[0]), strict=True)
    for number, (source, output) in enumerate(pairs, 1):
        edges = np.linspace(0, layer.positions, min(layer.positions, wanted // count + 1) + 1).astype(int)
        positions = random.randint(edges[:-1], edges[1:])
        columns = layer.columns(source, positions)
        if grid and not is_rounded:
            columns = grid.round(columns)
        batch.append((columns, layer.results(output, positions)))
        if (
            len(batch) * len(positions) >= 256 or number == count
        ):  # thin products waste their time on adding up
            columns, results = (np.concatenate(arrays, axis=2) for arrays in zip(*batch, strict=True))
            moments.add(columns, results - bias - matrices @ columns)
            batch.clear()
    return moments


def _fit(
    net: StaticModel, scheme: Scheme, grids: Grids, layer: Linear, moments: Moments
) -> dict[str, np.ndarray]:
    weights, bias = layer.node.inputs[1], layer.node.input(2)
    fit = Fit(moments, has_bias=bool(bias))
    original = layer.matrices(net.constants[weights])
    correction = fit.correction()
    ideal, inherited = original + correction, {weights: layer.weights(correction)}
    net.constants[weights] = layer.weights(ideal)
    assign_constants(net, scheme, grids, layer.node)
    rounded, grid = _round(fit, ideal, grids.tensors[weights])
    net.constants[weights] = layer.weights(rounded)
    if bias:
        inherited[bias] = fit.bias_correction(correction).astype(np.float32)
        net.constants[bias] = (net.constants[bias] + fit.bias_correction(rounded - original)).astype(
            np.float32
        )
    assign_constants(net, replace(scheme, grids={weights: grid}), grids, layer.node)
    if bias and scheme.per_channel:
        net.constants[bias] = as_htp_adds_it(net, grids, layer)
    return inherited


def _round(fit: Fit, ideal: np.ndarray, grid: Encoding) -> tuple[np.ndarray, Encoding]:
    """A row of few weights, as in a depthwise convolution, tries several scales: some suit it far better."""
    groups, rows, inputs = ideal.shape
    if grid.bits == 4:
        unit = grid.in_bytes.scale.astype(np.float64)[:, None]
        return fit.round(ideal / unit, *grid.limits, np.rint(grid.block_steps) if grid.block_size else None)[
            0
        ] * unit, grid
    limit = WEIGHT_LIMITS[grid.bits]
    scales = np.broadcast_to(grid.scale, groups * rows).reshape(groups, 1, rows)
    if grid.axis is not None and grid.bits == 8:
        scales = scales * (STRETCHES if inputs <= FEW_INPUTS else STRETCHES[:1])[:, None]
    scales = scales.astype(np.float32).astype(np.float64)
    low, high = -limit, limit
    if not grid.signed:
        low, high = -grid.zero, 2**grid.bits - 1 - grid.zero
    whole, loss = fit.round((ideal[:, None] / scales[..., None]).reshape(groups, -1, inputs), low, high)
    best = (loss.reshape(scales.shape) * scales**2).argmin(1)[:, None]
    scales = np.take_along_axis(scales, best, 1)[:, 0]
    whole = np.take_along_axis(whole.reshape(groups, -1, rows, inputs), best[..., None], 1)[:, 0]
    if grid.axis is not None:
        grid = Encoding.of(grid.dtype, scales, 0, grid.axis)
    return whole * scales[..., None], grid
