"""A steady measure of error, for choosing between candidates on few samples.

The error of a probability is nearly nothing on most samples and huge on a close call, so which candidate wins
on it is mostly luck. Where a model ends in a Softmax or a Sigmoid, the logits are compared instead.
"""

import numpy as np

from htpforge.model.arrays import Feed
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.run import energy
from htpforge.quant.measure.parts import Parts, pieces

RIVALS = 3  # the leading classes of a Softmax, whose logits count
SURE = 6.0  # a Sigmoid's logit beyond which nothing changes


class OutputError:
    def __init__(self, net: StaticModel, parts: Parts | None = None) -> None:
        self._parts = parts or {}
        self._ends: dict[str, Node | None] = {}
        floats = [name for name in net.outputs if net.is_activation(name)]
        for name in floats or [name for name in net.outputs if name in net.types]:
            last = net.producer.get(name)
            if last and last.op in ("Softmax", "Sigmoid") and last.inputs[0] in net.producer:
                self._ends[last.inputs[0]] = last
            else:
                self._ends[name] = None

    def view(self, net: StaticModel) -> StaticModel:
        """The net, with the tensors that are compared as its outputs."""
        return net.part(net.nodes, self._ends)

    def energies(self, expected: Feed, actual: Feed) -> np.ndarray:
        """The signal and the noise of each output, or each part of one, as [2, outputs]."""
        pairs = (telling(last, expected[name], actual[name]) for name, last in self._ends.items())
        parted = (
            zip(*(pieces(self._parts, name, values) for values in pair), strict=True)
            for name, pair in zip(self._ends, pairs, strict=True)
        )
        return np.array([(energy(wanted), energy(wanted - got)) for each in parted for wanted, got in each]).T


def telling(reader: Node | None, expected: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """What matters of some versions of a tensor, given the node that reads it."""
    arrays = [values.astype(np.float32, copy=False) for values in (expected, *others)]
    if reader and reader.op == "Sigmoid":
        return [np.clip(values, -SURE, SURE) for values in arrays]
    if reader and reader.op == "Softmax":
        arrays = [np.moveaxis(values, reader.attributes.get("axis", -1), -1) for values in arrays]
        count = min(RIVALS, arrays[0].shape[-1])
        leaders = np.argpartition(arrays[0], -count)[..., -count:]
        arrays = [np.take_along_axis(values, leaders, -1) for values in arrays]
        return [np.maximum(values - values.max(-1, keepdims=True), -2 * SURE) for values in arrays]
    return arrays


def typical_share(energies: np.ndarray) -> float:
    """The noise as a share of the signal, for the output where that is greatest, from [sample, 2, output].

    The samples' errors are averaged as amplitudes. As energies, one touchy sample would outweigh the rest.
    """
    signal, noise = energies[:, 0].mean(0), np.square(np.sqrt(energies[:, 1]).mean(0))
    return float(np.nan_to_num(noise / (signal + 1e-30), nan=1e30, posinf=1e30).max(initial=1e-30))


def leads_by_one_sample(leader: np.ndarray, other: np.ndarray) -> bool:
    """Whether the other would be ahead but for one sample. Of two samples, neither is the odd one."""
    return len(leader) > 2 and any(
        typical_share(np.delete(other, index, 0)) < typical_share(np.delete(leader, index, 0))
        for index in range(len(leader))
    )
