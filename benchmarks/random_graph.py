"""A random ONNX graph that is run while it grows, so that it stays finite and well conditioned.

Beside its true values, each tensor has those that rounding every tensor and weight would leave. A node that
makes too much of that noise is not kept. What is left of it says how close a right binary must come.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from htpforge.runtime import cpu_session

SAMPLES = 2
MOST_NOISE = 0.06
MOST_ELEMENTS = 40_000
SIZES = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 16, 17, 24, 32, 33, 40, 64)
FIRST_UNEVEN = 100_000
"""From this seed on, values are more like a trained model's: some channels are dead, and some are loud."""
FIRST_LAYERED = 200_000
"""From this one on, so are the shapes and the ops."""
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
_ON_UNIT_GRID = ("Softmax", "Sigmoid", "Tanh", "HardSigmoid")


class Unfit(Exception):
    """The op does not suit the tensor that it was drawn for."""


@dataclass(eq=False)
class Tensor:
    name: str
    exact: np.ndarray  # for each sample
    noisy: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.exact.shape[1:]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_real(self) -> bool:
        return self.exact.dtype.kind == "f"


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def model_of(
    nodes: list, inputs: dict[str, np.ndarray], outputs: list[str], constants: dict
) -> onnx.ModelProto:
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    stored = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "random", given, [onnx.ValueInfoProto(name=n) for n in outputs], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


class RandomGraph:
    def __init__(self, seed: int, precision: str) -> None:
        self.random, self.precision, self.prefix = np.random.default_rng(seed), precision, f"g{seed}_"
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.inputs: list[Tensor] = []
        self.tensors: list[Tensor] = []
        self._count, self._is_uneven, self.is_layered = 0, seed >= FIRST_UNEVEN, seed >= FIRST_LAYERED

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def integer(self, low: int, high: int) -> int:
        if high < low:
            raise Unfit
        return int(self.random.integers(low, high + 1))

    def chance(self, share: float = 0.5) -> bool:
        return bool(self.random.random() < share)

    def size(self) -> int:
        return self.pick(*SIZES)

    def shape(self) -> tuple[int, ...]:
        if self.is_layered:
            side, length = self.pick(2, 4, 7, 8, 8, 14, 16, 16, 20), self.pick(16, 25, 40, 64, 128, 200)
            sizes = self.pick((side, side), (side, side), (side, 2 * side), (length,), (length,), (1, length))
            return self.pick(1, 1, 1, 1, 2), self.pick(1, 3, 8, 16, 24, 32, 48, 64), *sizes
        while True:
            shape = [self.size() for _ in range(self.pick(2, 3, 3, 4, 4, 4, 4, 4, 5))]
            shape[0] = 1 if len(shape) > 2 and self.chance(0.8) else shape[0]
            if 16 <= math.prod(shape) <= 6000:
                return tuple(shape)

    def weights(self, *shape: int, low: float = -1, high: float = 1) -> np.ndarray:
        values = self.random.uniform(low, high, shape)
        if self._is_uneven and shape and low <= 0 and self.chance(0.8):
            axis = self.pick(0, len(shape) - 1, self.integer(0, len(shape) - 1))
            factors = self.random.lognormal(0, self.pick(0.5, 1.5), shape[axis])
            factors[self.random.random(shape[axis]) < self.pick(0, 0.15)] = self.pick(0, 1e-6, 1e-3)
            values *= factors.reshape(-1, *[1] * (len(shape) - axis - 1))
        return np.asarray(values, np.float32)

    def _name(self) -> str:
        self._count += 1
        return f"{self.prefix}{self._count}"

    def input(self, values: np.ndarray) -> Tensor:
        self.inputs.append(Tensor(self._name(), values, self._rounded(values)))
        return self.inputs[-1]

    def real(self, shape: tuple[int, ...], low: float | None = None, high: float = 2) -> Tensor:
        if low is None:
            low, high = self.pick(
                (-2, 2), (-2, 2), (-1, 1), (0, 1), (-6, 3), (0.5, 3), (-0.1, 0.2), (-20, 20)
            )
        return self.input(self.weights(SAMPLES, *shape, low=low, high=high))

    def stepped(self, shape: tuple[int, ...], offset: float = 0.25) -> Tensor:
        """Whole numbers plus an offset, so that rounding decides no comparison."""
        return self.input(np.float32(self.random.integers(-4, 5, (SAMPLES, *shape)) + offset))

    def integers(self, shape: tuple[int, ...], low: int, high: int) -> Tensor:
        return self.input(self.random.integers(low, high + 1, (SAMPLES, *shape)))

    def _rounded(self, values: np.ndarray, least_span: float = 0, bits: int = 0) -> np.ndarray:
        if values.dtype.kind != "f" or not np.isfinite(values).all():
            return values
        noise = self.random.uniform(-0.5, 0.5, values.shape)
        if self.precision == "fp16":
            return np.float32(values * (1 + noise / 512) + noise * np.abs(values).max(initial=0) / 2**12)
        span = max(values.max(initial=0) - values.min(initial=0), least_span)
        return np.float32(values + noise * span / 2 ** (bits or (8 if self.precision == "w8a8" else 14)))

    def op(self, type: str, *operands, outputs: int = 1, **attributes):
        """Operands are Tensors, arrays, lists of integers, floats, or None for one that is left out."""
        names, exact, noisy, constants = [], {}, {}, {}
        for index, x in enumerate(operands):
            names.append("" if x is None else x.name if isinstance(x, Tensor) else self._name())
            if isinstance(x, Tensor):
                exact[x.name], noisy[x.name] = x.exact, x.noisy
            elif x is not None:
                value = constants[names[-1]] = np.asarray(x, np.float32 if isinstance(x, float) else None)
                is_weight = (type in _WEIGHTED or type.endswith("Normalization")) and index == 1
                rounded = (
                    value if value.size < 5 and not is_weight else self._rounded(value, bits=8 * is_weight)
                )
                exact[names[-1]], noisy[names[-1]] = [value] * SAMPLES, [rounded] * SAMPLES
        made = [self._name() for _ in range(outputs)]
        node = helper.make_node(type, names, made, f"{made[0]}_{type}", **attributes)
        try:
            session = cpu_session(model_of([node], {n: np.asarray(x[0]) for n, x in exact.items()}, made, {}))
            runs = [
                [session.run(None, {n: np.asarray(x[i]) for n, x in feed.items()}) for i in range(SAMPLES)]
                for feed in (exact, noisy)
            ]
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise Unfit from error
        results = []
        for index, name in enumerate(made):
            true, rough = (np.stack([run[index] for run in samples]) for samples in runs)
            results.append(Tensor(name, true, self._rounded(rough, type in _ON_UNIT_GRID)))
            _check(results[-1])
        self.nodes.append(node)
        self.constants |= constants
        self.tensors += results
        return results[0] if outputs == 1 else results

    def ends(self) -> list[Tensor]:
        read = {name for node in self.nodes for name in node.input}
        return [tensor for tensor in self.tensors if tensor.name not in read]


def _check(x: Tensor) -> None:
    if not 0 < x.exact[0].size <= MOST_ELEMENTS or x.rank > 5:
        raise Unfit
    if x.is_real:
        with np.errstate(all="ignore"):
            size, noise = rms(x.exact), rms(x.noisy - x.exact)
        if not (size > 0.01 and np.abs(x.exact).max() < 200 and noise < MOST_NOISE * size):
            raise Unfit
    elif not np.array_equal(x.exact, x.noisy):
        raise Unfit
