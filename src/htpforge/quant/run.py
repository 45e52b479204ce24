"""Running a net, or a part of one, on the CPU."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import onnxruntime

from htpforge.errors import UserError
from htpforge.quant.net import Net

Tensors = dict[str, np.ndarray]
Progress = Callable[[str, int, int], None]
PIECE_ELEMENTS = 2**21


def no_progress(label: str, done: int, total: int) -> None:
    pass


class Runner:
    """Runs a net exactly as written, on one thread. It holds no buffers between runs, so many can be open."""

    def __init__(self, net: Net) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.inputs, self.outputs = net.inputs, net.outputs
        model = net.to_onnx().SerializeToString()
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, tensors: Mapping[str, np.ndarray]) -> Tensors:
        feed = {name: tensors[name] for name in self.inputs}
        try:
            return dict(zip(self.outputs, self._session.run(self.outputs, feed), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            raise UserError(
                f"the model does not run on a calibration sample: {error}",
                "Check that the samples are valid inputs of this model.",
            ) from None


class Walker:
    """Shows every tensor of a net, running it a piece at a time so that few are in memory at once."""

    def __init__(self, net: Net) -> None:
        self._inputs = net.inputs
        self._pieces: list[tuple[Runner, set[str]]] = []
        start = size = 0
        for end, node in enumerate(net.nodes, 1):
            size += sum(math.prod(net.shape(name)) for name in node.output if name)
            if size >= PIECE_ELEMENTS or end == len(net.nodes):
                nodes = net.nodes[start:end]
                piece = net.part(nodes, [name for node in nodes for name in node.output if name])
                self._pieces.append((Runner(piece), {name for n in net.nodes[end:] for name in n.input}))
                start, size = end, 0

    def __call__(self, feed: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        live = {name: feed[name] for name in self._inputs}
        yield from live.items()
        for runner, needed in self._pieces:
            made = runner(live)
            yield from made.items()
            live = {name: value for name, value in (live | made).items() if name in needed}
            del made


def energy(values: np.ndarray) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf


def worst_sqnr(pairs: Iterable[tuple[Tensors, Tensors]]) -> float:
    """The SQNR of the worst float output, over pairs of expected and actual outputs."""
    sums: dict[str, np.ndarray] = {}
    for expected, actual in pairs:
        floats = [name for name, value in expected.items() if value.dtype.kind == "f"]
        for name in floats or expected:
            wanted = expected[name].astype(np.float64)
            sums[name] = sums.get(name, 0) + np.array([energy(wanted), energy(wanted - actual[name])])
    return min(decibels(*pair) for pair in sums.values())
