"""Where a quantized model's error arises, by simulation on the CPU."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from htpforge.model.arrays import Feed
from htpforge.model.encoding import Encoding
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.assign import Grids, needed_range
from htpforge.quant.core.ranges import Measured
from htpforge.quant.core.read import read_model
from htpforge.quant.core.run import CpuSession, Walker, decibels, energy
from htpforge.quant.formats.equalized import read_factors
from htpforge.quant.formats.qdq import from_qdq, is_quantized
from htpforge.quant.measure.output_error import telling
from htpforge.quant.measure.simulate import simulated
from htpforge.samples.store import Split

SAMPLES = 4


@dataclass(frozen=True)
class LayerError:
    """SQNRs at a layer's output, in dB. Infinity means no error of that kind.

    cumulative_db:  with everything before it quantized too.
    weights_db:     from its own quantized constants alone.
    activations_db: from rounding its output alone.
    """

    node: str
    op_type: str
    tensor: str
    cumulative_db: float
    weights_db: float
    activations_db: float


@dataclass(frozen=True)
class _Layer:
    """A node of the static model, as the QDQ model has it."""

    node: Node
    result: str  # the QDQ model's tensor before it is rounded
    grid: Encoding | None
    with_weights: CpuSession | None  # the node alone, with its quantized constants
    reads: Mapping[str, str]  # for each input, the tensor that the QDQ model's node takes in its place


def layer_errors(
    static: onnx.ModelProto, qdq: onnx.ModelProto, samples: Split, arch: int | None = None
) -> list[LayerError]:
    """An entry for each layer with a float output, in order; none unless `qdq` quantizes `static`."""
    exact, quantized, factors = read_model(static), read_model(qdq), read_factors(qdq)
    if is_quantized(exact) or not is_quantized(quantized):
        return []
    rough, grids = from_qdq(quantized)
    rough.outputs, grids.arch = [], arch or grids.arch
    twins = {node.name: node for node in rough.nodes}
    layers = {
        index: _layer(exact, rough, grids, node, twins[node.name])
        for index, node in enumerate(exact.nodes)
        if node.name in twins and exact.is_activation(node.outputs[0])
    }
    walk_exact, walk_rough = Walker(exact), Walker(simulated(rough, grids))
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(4))
    results = {layer.result for layer in layers.values()}
    for feed in samples.spread(SAMPLES):
        rough_results, made_early = (
            (each for each in walk_rough(feed) if each[0] in results),
            dict[str, np.ndarray](),
        )
        for index, live, made in walk_exact.steps(feed):
            if not (layer := layers.get(index)):
                continue
            name = layer.node.outputs[0]
            expected, factor = made[name], factors.get(name, 1)
            while layer.result not in made_early:  # A split model has its regions in another order.
                made_early.update([next(rough_results)])
            cumulative = made_early.pop(layer.result)
            cumulative = (layer.grid.round(cumulative) if layer.grid else cumulative) / factor
            from_weights = from_rounding = expected
            if run := layer.with_weights:
                scaled: Feed = {
                    key: live[key] * factors[read]
                    if (read := layer.reads.get(key, key)) in factors
                    else live[key]
                    for key in run.inputs
                }
                from_weights = run(scaled)[name] / factor
            if layer.grid:
                from_rounding = layer.grid.round(expected * factor) / factor
            # What the readers cannot tell apart is saturated on purpose, and is no error.
            ends = needed_range(exact, Measured(), name, layer.grid.bits if layer.grid else 16)
            wanted, *others = (np.clip(v, *ends) for v in (expected, cumulative, from_weights, from_rounding))
            wanted, *others = telling(exact.only_reader(name), wanted, *others)
            sums[index] += [energy(wanted), *(energy(wanted - values) for values in others)]
    errors = []
    for index, (signal, *noises) in sums.items():
        node = layers[index].node
        errors.append(
            LayerError(
                node.name,
                node.op,
                node.outputs[0],
                *(decibels(signal, n if signal else 0) for n in noises),
            )
        )
    return errors


def _layer(exact: StaticModel, rough: StaticModel, grids: Grids, node: Node, twin: Node) -> _Layer:
    result, grid = twin.outputs[0], grids.tensors.get(twin.outputs[0])
    constants, inputs = {}, list(node.inputs)
    for index, name in enumerate(twin.inputs):
        if name in rough.constants and name in grids.tensors:
            constants[name] = grids.tensors[name].round(rough.constants[name])
            inputs[index : index + 1] = [name]
    reads = dict(zip(node.inputs, twin.inputs, strict=False))
    if not constants:
        return _Layer(node, result, grid, None, reads)
    alone = exact.copy()
    alone.constants |= constants
    return _Layer(
        node, result, grid, CpuSession(alone.part([replace(node, inputs=inputs)], node.outputs[:1])), reads
    )
