"""Running a net, or a part of one, on the CPU."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import Feed, is_worth_mapping
from htpforge.model.static import Node, StaticModel
from htpforge.runtime import cpu_session


class CpuSession:
    """Runs a net on tensors by name. It holds no buffers between runs, so many can be open."""

    def __init__(self, net: StaticModel) -> None:
        self.inputs, self.outputs = net.inputs, net.outputs
        # A large net's weights are fed from where they lie. In the session they would be a copy.
        constants = net.used_constants() if net.large else {}
        self._weights = {name: w for name, w in constants.items() if is_worth_mapping(w.dtype, w.size)}
        model = replace(net, inputs=[*net.inputs, *self._weights]).to_onnx()
        is_depthwise = len(net.nodes) == 1 and _is_depthwise(net, net.nodes[0])
        try:
            self._session = cpu_session(model, as_written=not is_depthwise)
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


def _is_depthwise(net: StaticModel, node: Node) -> bool:
    """Alone, it has nothing to be fused with, and ONNX Runtime's own layout is four times as fast.

    In that layout, any other convolution would add up its channels in an order that depends on the CPU.
    """
    weights, groups = net.constants.get(node.input(1)), node.attributes.get("group", 1)
    return node.op == "Conv" and weights is not None and groups > 1 and weights.shape[:2] == (groups, 1)


def _stretches(net: StaticModel, most_values: int) -> list[list[Node]]:
    """Runs of nodes that make fewer values than that. Any other is alone, as is a depthwise layer."""
    found: list[list[Node]] = []
    room = 0
    for node in net.nodes:
        made = sum(math.prod(net.shape(name)) for name in node.outputs if name)
        made = most_values if _is_depthwise(net, node) else made
        if made >= room:
            found.append([])
            room = most_values
        found[-1].append(node)
        room -= made
    return found


class Walker:
    """Runs a net step by step. It shows every tensor, and holds only those that are still needed.

    A step is one node. With `values_at_once`, small nodes share a step, which is quicker.
    """

    def __init__(self, net: StaticModel, values_at_once: int = 0) -> None:
        self._net, steps = net, _stretches(net, values_at_once)
        self._sessions = [
            CpuSession(net.part(nodes, (name for node in nodes for name in node.outputs if name)))
            for nodes in steps
        ]
        last_use = {
            name: index
            for index, session in enumerate(self._sessions)
            for name in (*session.inputs, *session.outputs)
        }
        self._spent: list[list[str]] = [[] for _ in steps]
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
        """For each step: its index, the tensors alive before it, and those that it makes."""
        live = dict(tensors)
        for index in range(start, len(self._sessions)):
            made = self._sessions[index](live)
            yield index, live, made
            live |= made
            for name in self._spent[index]:
                del live[name]

    def finish(self, tensors: Mapping[str, np.ndarray], start: int = 0) -> Feed:
        """The net's outputs, from the tensors that are alive before step `start`."""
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
