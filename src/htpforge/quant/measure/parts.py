"""The parts of a tensor whose channels differ in scale, such as a detector's boxes and scores.

One figure for all would be that of the largest channels alone. The scales come from calibration samples. A
probability counts as 1 however small it is there, and a rectifier's result as large as its input. So classes
and features that the samples lack are no part of their own.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from htpforge.model.ops import Kind, facts
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.run import CpuSession
from htpforge.samples.store import Split, evenly_spaced

SAMPLES = 12
BAND = 32  # The channels of one part peak within this factor of each other.
DEAD = 1e-6  # of the largest peak: a channel that holds only rounding errors
LEAST_VALUES = 8  # Fewer do not tell a channel's scale.
FEW_CHANNELS, LEAST_SHARE = 16, 0.1  # Among more, a smaller share of weak channels is no part.
MOST_KINDS_OF_RUN = 4  # in a head of boxes, classes and key points, each of which has a score
MOST_CHANNELS = 4096  # A longer axis is one of time or of places.
_UNIT_OPS = ("Sigmoid", "HardSigmoid", "Softmax")
_RECTIFIERS = ("Relu", "LeakyRelu", "PRelu", "Gelu", "HardSwish", "Elu", "Selu", "Softplus", "Mish")


@dataclass(frozen=True)
class Part:
    axis: int
    channels: tuple[int, ...]

    def of(self, values: np.ndarray) -> np.ndarray:
        return values.take(self.channels, self.axis)

    def __str__(self) -> str:
        runs = np.split(self.channels, np.flatnonzero(np.diff(self.channels) > 1) + 1)
        spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        return f"channels {', '.join(spans[:4])}{', ...' * (len(spans) > 4)} of axis {self.axis}"


Parts = dict[str, list[Part]]
"""By tensor, for those that have several."""


def find_parts(net: StaticModel, samples: Split, names: Iterable[str] | None = None) -> Parts:
    """Of the outputs, unless other tensors are named."""
    floats = [name for name in (net.outputs if names is None else names) if net.is_activation(name)]
    peaks = {name: _natural_scale(net, name) for name in floats}
    measured = {name: _unrectified(net, name) for name, scale in peaks.items() if not scale.all()}
    few = evenly_spaced(len(samples), SAMPLES)
    wanted = list(dict.fromkeys(measured.values()))
    for found in (
        map(CpuSession(net.part(net.nodes, wanted)), map(samples.__getitem__, few)) if measured else ()
    ):
        for name, source in measured.items():
            peaks[name] = np.fmax(peaks[name], np.abs(np.where(np.isinf(found[source]), 0, found[source])))
    return {name: parts for name, peak in peaks.items() if len(parts := _divide(peak, len(few))) > 1}


def pieces(parts: Parts, name: str, values: np.ndarray) -> list[np.ndarray]:
    return [part.of(values) for part in parts[name]] if name in parts else [values]


def joining_nodes(net: StaticModel, samples: Split, uneven: Parts) -> list[Node]:
    """The last layers, from where the parts of the outputs come to share one encoding."""
    tail = _tail(net, list(uneven), lambda node: _only_moves(node) or facts(node.op).kind is Kind.ELEMENTWISE)
    mixed = find_parts(net, samples, dict.fromkeys(name for node in tail for name in node.inputs)) | uneven
    for name, parts in uneven.items():
        print(
            f"Output {name} has parts of different scales, so it needs 16 bits: {'; '.join(map(str, parts))}."
        )
    return _tail(net, list(uneven), lambda node: node.outputs[0] in mixed or facts(node.op).moves)


def _only_moves(node: Node) -> bool:
    return facts(node.op).moves or node.op == "Concat"


def _tail(net: StaticModel, names: list[str], passes: Callable[[Node], bool]) -> list[Node]:
    """The nodes that lead to these tensors through nothing but nodes that pass, in their order."""
    wanted, found = set(names), []
    for node in reversed(net.nodes):
        if wanted.intersection(node.outputs) and passes(node):
            found.append(node)
            wanted.update(filter(net.is_activation, node.inputs))
    return found[::-1]


def _unrectified(net: StaticModel, name: str) -> str:
    node = net.producer.get(name)
    return node.inputs[0] if node and node.op in _RECTIFIERS and node.inputs[0] in net.producer else name


def _natural_scale(net: StaticModel, name: str) -> np.ndarray:
    """For each element that is a probability times a constant, that constant's size; else 0."""

    def passes(node: Node) -> bool:
        varying = [each for each in node.inputs if each and each not in net.constants]
        is_scaling = node.op == "Mul" and len(varying) == 1
        return (is_scaling or _only_moves(node)) and all(map(net.is_activation, varying))

    def start(name: str) -> np.ndarray:
        return np.full(
            net.shape(name), name in net.producer and net.producer[name].op in _UNIT_OPS, np.float32
        )

    if not (nodes := _tail(net, [name], passes)):
        return start(name)
    tail = net.part(nodes, [name])
    return np.abs(CpuSession(tail)({each: start(each) for each in tail.inputs})[name])


def _divide(peaks: np.ndarray, samples: int) -> list[Part]:
    """Along the axis that leaves the most elements outside the first part."""
    choices = []
    for axis, size in enumerate(peaks.shape):
        if 1 < size <= MOST_CHANNELS and samples * peaks.size >= LEAST_VALUES * size:
            choices.append(
                [Part(axis, band) for band in _bands(np.moveaxis(peaks, axis, 0).reshape(size, -1).max(1))]
            )
    return max(
        choices, key=lambda parts: sum(len(p.channels) / peaks.shape[p.axis] for p in parts[1:]), default=[]
    )


def _bands(peaks: np.ndarray) -> list[tuple[int, ...]]:
    bands, left = list[tuple[int, ...]](), peaks > DEAD * peaks.max()
    while left.any():
        band = left & (peaks >= peaks[left].max() / BAND)
        if not bands or len(peaks) <= FEW_CHANNELS or band.mean() >= LEAST_SHARE or _is_one_run(band):
            bands.append(tuple(np.flatnonzero(band).tolist()))
        left &= ~band
        if len(bands) == 1 and left.any() and _are_features(peaks, band, left):
            break
    return bands


def _are_features(peaks: np.ndarray, strong: np.ndarray, weak: np.ndarray) -> bool:
    """Many channels of every size, in no order, as an encoder gives. Parts have an order or a gap."""
    is_scattered = len({(kind, len(list(run))) for kind, run in groupby(strong)}) > MOST_KINDS_OF_RUN
    return len(peaks) > FEW_CHANNELS and is_scattered and peaks[strong].min() < 2 * peaks[weak].max()


def _is_one_run(band: np.ndarray) -> bool:
    """At either end of the axis, as a score is beside many coordinates."""
    count = int(band.sum())
    return bool(band[:count].all() or band[-count:].all())
