"""Running a net, or a part of one, on the CPU."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import Feed, is_worth_mapping
from htpforge.model.static import StaticModel
from htpforge.runtime import cpu_session


class CpuSession:
    """Runs a net on tensors by name. It holds no buffers between runs, so many can be open."""

    def __init__(self, net: StaticModel) -> None:
        self.inputs, self.outputs = net.inputs, net.outputs
        # A large net's weights are fed from where they lie. In the session they would be a copy.
        constants = net.used_constants() if net.large else {}
        self._weights = {name: w for name, w in constants.items() if is_worth_mapping(w.dtype, w.size)}
        model = replace(net, inputs=[*net.inputs, *self._weights]).to_onnx()
        try:
            self._session = cpu_session(model, as_written=not _is_one_depthwise_layer(net))
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            raise UserError(
                f"ONNX Runtime cannot run the model, so it cannot be calibrated: {error}",
                "Cut the model before that op, with `outputs` in `simplify`.",
            ) from None

    def __call__(self, tensors: Mapping[str, np.ndarray]) -> Feed:
        feed = {name: tensors[name] for name in self.inputs} | self._weights
        try:
            return dict(zip(self.outputs, self._session.run(self.outputs, feed), strict=True))
        except Exception as error:
            raise UserError(
                f"the model does not run on a calibration sample: {error}",
                "Check that the samples are valid inputs of this model.",
            ) from None


def _is_one_depthwise_layer(net: StaticModel) -> bool:
    """There is nothing to fuse it with, and ONNX Runtime's own layout is four times as fast.

    In that layout, any other convolution would add up its channels in an order that depends on the CPU.
    """
    if len(net.nodes) != 1 or (node := net.nodes[0]).op != "Conv":
        return False
    weights, groups = net.constants.get(node.inputs[1]), node.attributes.get("group", 1)
    return weights is not None and groups > 1 and weights.shape[:2] == (groups, 1)


class Walker:
    """Runs a net one node at a time. It shows every tensor, and holds only those that are still needed."""

    def __init__(self, net: StaticModel) -> None:
        self._net = net
        self._sessions = [CpuSession(net.part([node], filter(None, node.outputs))) for node in net.nodes]
        last_use = {
            name: index for index, node in enumerate(net.nodes) for name in (*node.inputs, *node.outputs)
        }
        self._spent: list[list[str]] = [[] for _ in net.nodes]
        for name, index in last_use.items():
            if name in net.types and name not in net.outputs:
                self._spent[index].append(name)

    @property
    def peak_bytes(self) -> int:
        """About the most that a walk holds at once, taking each value for a float32."""
        net = self._net
        held = peak = sum(math.prod(net.shape(name)) for name in net.inputs)
        for session, spent in zip(self._sessions, self._spent, strict=True):
            held += sum(math.prod(net.shape(name)) for name in session.outputs)
            peak = max(peak, held)
            held -= sum(math.prod(net.shape(name)) for name in spent)
        return 4 * peak

    def __call__(self, feed: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        yield from ((name, feed[name]) for name in self._net.inputs)
        for _, _, made in self.steps(feed):
            yield from made.items()

    def steps(self, tensors: Mapping[str, np.ndarray], start: int = 0) -> Iterator[tuple[int, Feed, Feed]]:
        """For each node: its index, the tensors alive before it, and those that it makes."""
        live = dict(tensors)
        for index in range(start, len(self._sessions)):
            made = self._sessions[index](live)
            yield index, live, made
            live |= made
            for name in self._spent[index]:
                del live[name]

    def finish(self, tensors: Mapping[str, np.ndarray], start: int = 0) -> Feed:
        """The net's outputs, from the tensors that are alive before node `start`."""
        outputs = dict(tensors)
        for _, _, made in self.steps(tensors, start):
            outputs |= {name: values for name, values in made.items() if name in self._net.outputs}
        return {name: outputs[name] for name in self._net.outputs if name not in self._net.constants}


def energy(values: np.ndarray) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf
