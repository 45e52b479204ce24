"""Running a model and its simplified form on the same made-up inputs, to see that they agree."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from htpforge.errors import UserError
from htpforge.graph.feeds import make_feed
from htpforge.model.arrays import Feed
from htpforge.model.weights import is_mapped, to_array, to_tensor
from htpforge.runtime import cpu_session

# Rounding alone gives about 1e-6, and a wrong rewrite 1e-2 or more.
_TOLERANCE = 1e-3
_NUDGE = 1e-5
_SENSITIVITY_MARGIN = 10
_CHECKPOINTS = 8
_TRIALS = 3
_MANY_WEIGHTS = 4_000_000
_WEIGHTED = {"Add", "BatchNormalization", "Conv", "ConvTranspose", "Gather", "Gemm", "MatMul", "Mul"}


class SourceDoesNotRun(Exception):
    """ONNX Runtime cannot load the source, or cannot run it on any input that was tried."""


@dataclass(frozen=True)
class Difference:
    tensor: str
    error: float  # relative to the tensor's size; for integers, the share that differs

    def __str__(self) -> str:
        amount = f"by {self.error:.2%}" if np.isfinite(self.error) else "in its size, or is not finite"
        return f"tensor {self.tensor} differs {amount}"


def compare(
    source: onnx.ModelProto, result: onnx.ModelProto, flags: Collection[str] = ()
) -> Difference | None:
    """The first tensor on which the two disagree, or None.

    Tensors inside the graph are compared too, as a saturated output would hide much. A model may amplify
    rounding errors, so it is allowed what it makes of a nudge to its own weights and inputs. It may also flip
    a decision on one input, so only a difference on every input counts. `flags` are inputs of 0 and 1.
    """
    names = _checkpoints(source, result)
    usual, differences = make_feed(result, flags, 0, tame=False), []
    usual_source: Callable[[], Feed] = partial(_run_source, source, names, usual)
    usual_result: Callable[[], Feed] = partial(_run_result, result, names, usual)
    if is_small(result):  # Each run holds a copy of the weights, so only a small model has two at once.
        with ThreadPoolExecutor(2) as pool:
            usual_source, usual_result = pool.submit(usual_source).result, pool.submit(usual_result).result
    tame, expected = _first_run(usual_source, source, result, names, flags)
    for trial in range(_TRIALS):
        feed = make_feed(result, flags, trial, tame) if trial or tame else usual
        expected = expected if trial == 0 else _run_source(source, names, feed)
        actual = _run_result(result, names, feed) if trial or tame else usual_result()
        errors = _errors(expected, actual)
        if max(errors.values()) <= _TOLERANCE:
            return None
        noise = _errors(expected, _run_nudged(source, names, feed))
        wrong = [name for name in names if errors[name] > _TOLERANCE + _SENSITIVITY_MARGIN * noise[name]]
        if not wrong:
            return None
        differences.append(Difference(wrong[0], errors[wrong[0]]))
    return differences[0]


def is_small(model: onnx.ModelProto) -> bool:
    return sum(math.prod(tensor.dims) for tensor in model.graph.initializer) <= _MANY_WEIGHTS


def _first_run(
    usual: Callable[[], Feed],
    source: onnx.ModelProto,
    result: onnx.ModelProto,
    names: list[str],
    flags: Collection[str],
) -> tuple[bool, Feed]:
    """Whether the source needs tame inputs, and what it gives in the first trial."""
    with contextlib.suppress(SourceDoesNotRun):
        found = usual()
        if all(np.isfinite(found[value.name]).any() for value in result.graph.output):
            return False, found
    return True, _run_source(source, names, make_feed(result, flags, 0, tame=True))


def _checkpoints(source: onnx.ModelProto, result: onnx.ModelProto) -> list[str]:
    """A few float tensors that both have, spread over the graph, and then the outputs."""
    outputs = [value.name for value in result.graph.output]
    floats = {
        v.name for v in result.graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    known = floats & {name for node in source.graph.node for name in node.output}
    shared = [name for node in result.graph.node for name in node.output if name in known]
    step = max(1, -(-len(shared) // _CHECKPOINTS))
    return [*shared[::-step][::-1], *outputs]


def _run(model: onnx.ModelProto, names: list[str], feed: Feed) -> dict[str, np.ndarray]:
    outputs = model.graph.output
    count, present = len(outputs), {value.name for value in outputs}
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    try:
        session = cpu_session(model)
    finally:
        del outputs[count:]
    return dict(zip(names, session.run(names, feed | unused_inputs(model, feed)), strict=True))


def unused_inputs(source: onnx.ModelProto, used: Collection[str]) -> Feed:
    """A source may have inputs that it reads only the shape of."""
    return {value.name: _zeros(value) for value in source.graph.input if value.name not in used}


def _zeros(value: onnx.ValueInfoProto) -> np.ndarray:
    kind = value.type.tensor_type
    return np.zeros(
        [dim.dim_value for dim in kind.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    )


def _run_source(source: onnx.ModelProto, names: list[str], feed: Feed) -> dict[str, np.ndarray]:
    try:
        return _run(source, names, feed)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise SourceDoesNotRun(_reason(error)) from None


def _run_result(result: onnx.ModelProto, names: list[str], feed: Feed) -> dict[str, np.ndarray]:
    try:
        return _run(result, names, feed)
    except Exception as error:
        raise UserError(
            f"ONNX Runtime cannot run the simplified model: {_reason(error)}",
            "Cut the graph before that node with `outputs`, or export the model with float32 tensors.",
        ) from None


def _run_nudged(source: onnx.ModelProto, names: list[str], feed: Feed) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)

    def nudged(x: np.ndarray) -> np.ndarray:
        factor = 1 + _NUDGE * rng.standard_normal(x.shape, np.float32)
        return np.asarray(np.where((x == np.round(x)), x, x * factor), x.dtype) if x.dtype.kind == "f" else x

    copy = onnx.ModelProto()
    copy.CopyFrom(source)
    nodes = copy.graph.node
    weights = {name for node in nodes if node.op_type in _WEIGHTED for name in node.input}
    scales = {node.input[1] for node in nodes if node.op_type == "DequantizeLinear"}
    tensors = {tensor.name: tensor for tensor in copy.graph.initializer}
    tensors |= {
        n.output[0]: a.t for n in nodes if n.op_type == "Constant" for a in n.attribute if a.name == "value"
    }
    for name, tensor in tensors.items():
        # Small constants may be part of a computation of shapes.
        if name in scales or (name in weights and np.prod(tensor.dims) > 4):
            tensor.CopyFrom(to_tensor(nudged(to_array(tensor)), tensor.name, is_mapped(tensor)))
    return _run_source(copy, names, {name: nudged(x) for name, x in feed.items()})


def _errors(expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: _error(x.ravel(), actual[name].ravel()) for name, x in expected.items()}


def _error(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.size != actual.size:
        return np.inf
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    finite = np.isfinite(expected)
    if not finite.all():
        expected, actual = expected[finite], actual[finite]
    values = expected.astype(np.float64)
    size = np.sqrt(values @ values + 1e-6 * max(values.size, 1))
    values -= actual
    error = np.sqrt(values @ values) / size
    return float(error) if np.isfinite(error) else np.inf


def _reason(error: Exception) -> str:
    return str(error).strip().split("\n")[0].rpartition(" : ")[2][:300]
