"""Recurrent layers. They run in fp16, since a model records no ranges for their gates and states."""

from collections.abc import Callable, Sequence

import numpy as np

from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import FP16, Unsupported
from htpforge.qnn.lowering.ops.activations import SIGMOID, TANH, neuron
from htpforge.qnn.lowering.ops.elementwise import binary
from htpforge.qnn.lowering.ops.matmul import dense_layer
from htpforge.qnn.lowering.ops.shapes import cut, join
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Constant, Value, known

State = list[Value]
"""The hidden state and, for an LSTM, the cell state: each [batch, hidden]."""

Cell = Callable[[Value, State, np.ndarray, np.ndarray], State]
"""From (the input's share of the gates, the state, recurrent weights, recurrent bias) to the next state."""

UNROLLED = "FullyConnected ElementWiseNeuron ElementWiseBinary StridedSlice Concat"


@lowers("LSTM", to=UNROLLED)
def lstm(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    """Unrolled, in fp16. Any direction, with the usual activations, full sequences and no peepholes."""
    _check_activations(activations, ["sigmoid", "tanh", "tanh"])
    if input_forget or (peepholes is not None and known(peepholes, "peepholes").any()):
        raise Unsupported("peepholes and input_forget are not supported")

    def step(given: Value, state: State, r: np.ndarray, b: np.ndarray) -> State:
        gates = binary(g, "Add", given, _affine(g, state[0], r, b), FP16)
        opened = neuron(g, SIGMOID, gates, FP16)
        admit, show, keep = (_gate(g, opened, index, 4) for index in range(3))
        news = binary(g, "Mul", admit, neuron(g, TANH, _gate(g, gates, 3, 4), FP16), FP16)
        memory = binary(g, "Add", binary(g, "Mul", keep, state[1], FP16), news, FP16)
        return [binary(g, "Mul", show, neuron(g, TANH, memory, FP16), FP16), memory]

    return _unroll(g, step, x, w, r, b, lengths, [hidden, cell], direction, layout)


@lowers("GRU", to=UNROLLED)
def gru(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    """Unrolled, in fp16. Any direction, with the usual activations and full sequences."""
    _check_activations(activations, ["sigmoid", "tanh"])

    def step(given: Value, state: State, r: np.ndarray, b: np.ndarray) -> State:
        (last,), both = state, 2 * r.shape[1]
        gates = binary(g, "Add", cut(g, given, {1: range(both)}), _affine(g, last, r[:both], b[:both]), FP16)
        opened = neuron(g, SIGMOID, gates, FP16)
        keep, reset = _gate(g, opened, 0, 2), _gate(g, opened, 1, 2)
        if linear_before_reset:
            recalled: Value = binary(g, "Mul", reset, _affine(g, last, r[both:], b[both:]), FP16)
        else:
            recalled = _affine(g, binary(g, "Mul", reset, last, FP16), r[both:], b[both:])
        news = neuron(g, TANH, binary(g, "Add", _gate(g, given, 2, 3), recalled, FP16), FP16)
        return [
            binary(g, "Add", news, binary(g, "Mul", keep, binary(g, "Sub", last, news, FP16), FP16), FP16)
        ]

    return _unroll(g, step, x, w, r, b, lengths, [hidden], direction, layout)


@lowers("RNN", to=UNROLLED)
def rnn(
    g: Builder,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    """Unrolled, in fp16. Any direction, with tanh and full sequences."""
    _check_activations(activations, ["tanh"])

    def step(given: Value, state: State, r: np.ndarray, b: np.ndarray) -> State:
        return [neuron(g, TANH, binary(g, "Add", given, _affine(g, state[0], r, b), FP16), FP16)]

    return _unroll(g, step, x, w, r, b, lengths, [hidden], direction, layout)


def _unroll(
    g: Builder,
    cell: Cell,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    initial: list[Value | None],
    direction: str,
    layout: int,
) -> list[Value]:
    """The ONNX node's outputs: every hidden state, then the last of each kind of state."""
    if layout:
        raise Unsupported("its sequence axis must come first (layout = 0)")
    (steps, batch, _), (sides, gates, size) = x.shape, r.shape
    if lengths is not None and (known(lengths, "sequence_lens") != steps).any():
        raise Unsupported("its sequences must all have the full length")
    biases = np.zeros((sides, 2 * gates), np.float32) if b is None else known(b, "bias")
    zeros = Constant("zeros", np.zeros((sides, batch, size), np.float32))
    sequences, finals = [], []
    for side in range(sides):
        given = _affine(g, x, known(w, "weights")[side], biases[side, :gates])
        state = [_entry(g, part or zeros, side) for part in initial]
        hidden = {}
        for time in range(steps)[:: -1 if side or direction == "reverse" else 1]:
            state = cell(_entry(g, given, time), state, known(r, "weights")[side], biases[side, gates:])
            hidden[time] = state[0]
        sequences.append(_stack(g, [hidden[time] for time in range(steps)]).reshaped([steps, 1, batch, size]))
        finals.append(state)
    return [join(g, sequences, 1, FP16), *(_stack(g, parts) for parts in zip(*finals, strict=True))]


def _affine(g: Builder, x: Value, w: np.ndarray, b: np.ndarray) -> Value:
    return dense_layer(
        g, x, Constant(f"{g.step.name}_weights", w.T), Constant(f"{g.step.name}_bias", b), FP16
    )


def _gate(g: Builder, gates: Value, index: int, count: int) -> Value:
    size = gates.shape[1] // count
    return cut(g, gates, {1: range(index * size, (index + 1) * size)})


def _entry(g: Builder, x: Value, index: int) -> Value:
    if isinstance(x, Constant):
        return Constant(x.name, x.values[index])
    return cut(g, x, {0: range(index, index + 1)}).reshaped(x.shape[1:])


def _stack(g: Builder, parts: Sequence[Value]) -> Value:
    return join(g, parts, 0, FP16).reshaped([len(parts), *parts[0].shape])


def _check_activations(given: Sequence[str], usual: list[str]) -> None:
    if [name.lower() for name in given] not in ([], usual, usual * 2):
        raise Unsupported(f"its activations must be {', '.join(usual)}")
