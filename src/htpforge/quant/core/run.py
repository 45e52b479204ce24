"""Running a net, or a part of one, on the CPU."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnxruntime

from htpforge.errors import UserError
from htpforge.quant.core.net import Net

Tensors = dict[str, np.ndarray]
Progress = Callable[[str, int, int], None]


def no_progress(label: str, done: int, total: int) -> None:
    pass


class CpuSession:
    """Runs a net exactly as written, on one thread. It holds no buffers between runs, so many can be open."""

    def __init__(self, net: Net) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.inputs, self.outputs = net.inputs, net.outputs
        model = net.to_onnx().SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            raise UserError(
                f"ONNX Runtime cannot run the model, so it cannot be calibrated: {error}",
                "Cut the model before that op, with `outputs` in `simplify`.",
            ) from None

    def __call__(self, tensors: Mapping[str, np.ndarray]) -> Tensors:
        feed = {name: tensors[name] for name in self.inputs}
        try:
            return dict(zip(self.outputs, self._session.run(self.outputs, feed), strict=True))
        except Exception as error:
            raise UserError(
                f"the model does not run on a calibration sample: {error}",
                "Check that the samples are valid inputs of this model.",
            ) from None


class Walker:
    """Runs a net one node at a time. It shows every tensor, and holds only those that are still needed."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self._sessions = [CpuSession(net.part([node], filter(None, node.output))) for node in net.nodes]
        last_use = {
            name: index for index, node in enumerate(net.nodes) for name in (*node.input, *node.output)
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

    def steps(
        self, tensors: Mapping[str, np.ndarray], start: int = 0
    ) -> Iterator[tuple[int, Tensors, Tensors]]:
        """For each node: its index, the tensors alive before it, and those that it makes."""
        live = dict(tensors)
        for index in range(start, len(self._sessions)):
            made = self._sessions[index](live)
            yield index, live, made
            live |= made
            for name in self._spent[index]:
                del live[name]

    def finish(self, tensors: Mapping[str, np.ndarray], start: int = 0) -> Tensors:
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
