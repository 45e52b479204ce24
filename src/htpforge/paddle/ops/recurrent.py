"""LSTM, GRU and plain RNN layers."""

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import cast, choose, reshape, take, transpose, unsqueeze

# The ONNX op, and which of Paddle's gates stands in each of ONNX's places.
_CELLS = {
    "LSTM": ("LSTM", [0, 3, 1, 2]),
    "GRU": ("GRU", [1, 0, 2]),
    "RNN_TANH": ("RNN", [0]),
    "RNN_RELU": ("RNN", [0]),
}


@converts("rnn")
def rnn(
    g: Builder,
    x: Value,
    states: list[Value],
    weights: list[Value],
    lengths: Value | None = None,
    *,
    mode: str = "RNN_TANH",
    hidden_size: int,
    num_layers: int = 1,
    is_bidirec: bool = False,
) -> tuple[Value, None, list[Value]]:
    """LSTM, GRU and SimpleRNN, with any number of layers and either direction."""
    kind, gates = choose(_CELLS, mode, "mode")
    directions = 1 + is_bidirec
    # The list holds (input, hidden) pairs: first the weights of each layer and direction, then the biases.
    matrices = 2 * directions * num_layers
    if len(weights) not in (matrices, 2 * matrices):
        raise ValueError(f"{num_layers} layers cannot have {len(weights)} weights")

    def stacked(first: int) -> Value:
        """One layer's weight, for all directions, with its gates in ONNX's order."""
        blocks = [
            take(g, weights[first + 2 * direction], 0, gate * hidden_size, (gate + 1) * hidden_size)
            for direction in range(directions)
            for gate in gates
        ]
        joined = unsqueeze(g, g.op("Concat", *blocks, axis=0), [0])
        return reshape(g, joined, [directions, len(gates) * hidden_size, *[-1] * (joined.rank - 2)])

    finals = []
    for layer in range(num_layers):
        first = 2 * directions * layer
        biases = [stacked(matrices + first + i) for i in (0, 1)] if len(weights) > matrices else []
        sequence, *final = g.ops(
            kind,
            1 + len(states),
            x,
            stacked(first),
            stacked(first + 1),
            g.op("Concat", *biases, axis=1) if biases else None,
            cast(g, lengths, "int32") if lengths else None,
            *(take(g, state, 0, layer * directions, (layer + 1) * directions) for state in states),
            hidden_size=hidden_size,
            direction="bidirectional" if is_bidirec else "forward",
            linear_before_reset=1 if kind == "GRU" else None,
            activations=["Relu"] * directions if mode == "RNN_RELU" else None,
        )
        x = reshape(g, transpose(g, sequence, [0, 2, 1, 3]), [0, 0, directions * hidden_size])
        finals.append(final)
    return x, None, [g.op("Concat", *layers, axis=0) for layers in zip(*finals, strict=True)]
