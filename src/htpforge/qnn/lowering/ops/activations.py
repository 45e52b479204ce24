"""Activation functions."""

from math import prod

import numpy as np

from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import BOOL, Format
from htpforge.qnn.lowering.layouts import arrange
from htpforge.qnn.lowering.ops.elementwise import binary, number, pointwise, select, unary
from htpforge.qnn.lowering.ops.shapes import cut, padded
from htpforge.qnn.lowering.registry import lowers
from htpforge.qnn.lowering.values import Activation, Value, known, with_rank

ELU, GELU, HARD_SIGMOID, HARD_SWISH, RELU, CLIP, SIGMOID = range(7)
TANH = 8


def neuron(g: Builder, operation: int, x: Value, format: Format, **params: float) -> Activation:
    return pointwise(g, "ElementWiseNeuron", x, format, operation=operation, **params)


@lowers("Relu", to="ElementWiseNeuron")
def relu(g: Builder, x: Value) -> Value:
    """No node is needed if the layer before it is quantized to a range that starts at zero."""
    if not x.is_real:
        return binary(g, "Max", x, number(0), g.wanted)
    return x if _is_inside(x, 0, np.inf) else neuron(g, RELU, x, g.result_format(x))


@lowers("Clip", to="ElementWiseNeuron ElementWiseBinary")
def clip(g: Builder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """No node is needed if the layer before it is quantized to a range within the bounds."""
    format = g.result_format(x, *filter(None, (low, high)))
    if x.is_real and not isinstance(low, Activation) and not isinstance(high, Activation):
        largest = float(np.finfo(np.float32 if format.is_quantized else np.float16).max)
        least = -largest if low is None else max(float(known(low, "bound").item()), -largest)
        most = largest if high is None else min(float(known(high, "bound").item()), largest)
        low = None if _is_inside(x, least, np.inf) or least == -largest else number(least)
        high = None if _is_inside(x, -np.inf, most) or most == largest else number(most)
        # Quantized, HTP leaves the clipping to the output's encoding.
        saturates = least <= 0 <= most and _lies_within(format, least, most)
        if (low or high) and (saturates or not format.is_quantized):
            return neuron(g, CLIP, x, format, min_value=min(least, most), max_value=most)
    # After a convolution, HTP drops a quantized clip's bound on the far side of zero.
    for operation, bound in (("Max", low), ("Min", high)):
        x = x if bound is None else binary(g, operation, x, bound, format)
    return x


def _is_inside(x: Value, low: float, high: float) -> bool:
    return isinstance(x, Activation) and x.format.is_quantized and _lies_within(x.format, low, high, 0.5)


def _lies_within(format: Format, low: float, high: float, steps: float = 1) -> bool:
    least, most = format.bounds
    return least >= low - steps * format.scale and most <= high + steps * format.scale


@lowers("Sigmoid", to="ElementWiseNeuron")
def sigmoid(g: Builder, x: Value) -> Value:
    """At 16 bits HTP fixes the output's scale at 1/65536."""
    return neuron(g, SIGMOID, x, _unit_interval(g.result_format(x)))


@lowers("Tanh", to="ElementWiseNeuron")
def tanh(g: Builder, x: Value) -> Value:
    """At 16 bits HTP fixes the output's scale at 1/32768. There its own can be wrong after a matrix product,
    or on 16 rows, so that is 2 sigmoid(2x) - 1."""
    format = g.result_format(x)
    if not format.is_fixed_16:
        return neuron(g, TANH, x, format)
    x, format = g.activation(x, format), Format.fixed(16, 2**-15, 2**15)
    rows = prod(x.tensor.shape[:-1])
    if g.draft.makers.get(id(x.tensor)) not in ("FullyConnected", "MatMul") and rows != 16:
        return neuron(g, TANH, x, format)
    doubled = binary(g, "Add", x, x, Format.fixed(16, 2 * x.format.scale, x.format.zero))
    half = neuron(g, SIGMOID, doubled, _unit_interval(format))
    return binary(g, "Sub", binary(g, "Add", half, half, Format.fixed(16, 2**-15, 0)), number(1.0), format)


def _coarse(g: Builder, x: Value, format: Format, finest: float) -> Activation:
    """The input of a kernel that overflows on a finer scale."""
    x = g.activation(x, format)
    return g.convert(x, x.format.no_finer_than(finest))


def _unit_interval(format: Format) -> Format:
    return Format.fixed(16, 2**-16, 0) if format.is_fixed_16 else format


@lowers("HardSigmoid", to="ElementWiseNeuron ElementWiseBinary")
def hard_sigmoid(g: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """At 16 bits HTP writes steps of 1/65536, whatever the output's scale says. In fp16 its own can apply
    the slope twice, so there it is a product, a sum and a clip."""
    if (format := g.result_format(x)).is_quantized:
        return neuron(g, HARD_SIGMOID, x, _unit_interval(format), alpha=alpha, beta=beta)
    line = binary(g, "Add", binary(g, "Mul", x, number(alpha), format), number(beta), format)
    return neuron(g, CLIP, line, format, min_value=0.0, max_value=1.0)


@lowers("HardSwish", to="ElementWiseNeuron")
def hard_swish(g: Builder, x: Value) -> Value:
    return neuron(g, HARD_SWISH, x, g.result_format(x))


@lowers("Gelu", to="ElementWiseNeuron")
def gelu(g: Builder, x: Value, *, approximate: str = "none") -> Value:
    """Both forms become HTP's one GELU, an approximation that is rougher in fp16 than at 16 bits."""
    return neuron(g, GELU, x, g.result_format(x))


@lowers("Erf", to="ElementWiseNeuron ElementWiseBinary")
def erf(g: Builder, x: Value) -> Value:
    """In 16 bits, as a sigmoid of a cubic, which is within 0.0004 of it."""
    format = g.result_format(x).with_bits(16)
    near = format.spanning(-4, 4)
    x = binary(g, "Min", binary(g, "Max", x, number(-4.0), near), number(4.0), near)
    bend = binary(
        g, "Mul", binary(g, "Mul", x, x, format.spanning(0, 16)), number(22 / 123), format.spanning(0, 3)
    )
    slope = binary(g, "Add", bend, number(2.0), format.spanning(0, 5))
    inner = binary(
        g,
        "Mul",
        binary(g, "Mul", x, number(2 / np.pi**0.5), format.spanning(-5, 5)),
        slope,
        format.spanning(-23, 23),
    )
    share = neuron(g, SIGMOID, inner, _unit_interval(format))
    return binary(g, "Sub", binary(g, "Add", share, share, format.spanning(0, 2)), number(1.0), format)


@lowers("Elu", to="ElementWiseNeuron")
def elu(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    format = g.result_format(x)
    return neuron(g, ELU, _coarse(g, x, format, 2**-16), format.no_finer_than(2**-16), alpha=alpha)


@lowers("Selu", to="ElementWiseNeuron ElementWiseBinary")
def selu(g: Builder, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    format = g.result_format(x)
    inner = format.spanning(*sorted(end / gamma for end in format.bounds)).no_finer_than(2**-16)
    return binary(
        g, "Mul", neuron(g, ELU, _coarse(g, x, format, 2**-16), inner, alpha=alpha), number(gamma), format
    )


@lowers("Softsign", to="ElementWiseUnary ElementWiseBinary")
def softsign(g: Builder, x: Value) -> Value:
    format = g.result_format(x).with_bits(16)
    sizes = format.spanning(0, 1 + max(map(abs, g.activation(x, format).format.bounds)))
    return binary(g, "Div", x, binary(g, "Add", unary(g, "Abs", x, sizes), number(1.0), sizes), format)


@lowers("ThresholdedRelu", to="ElementWiseBinary ElementWiseSelect")
def thresholded_relu(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return select(g, binary(g, "Greater", x, number(alpha), BOOL), x, number(0.0), g.result_format(x))


@lowers("Softplus", to="ElementWiseNeuron ElementWiseUnary ElementWiseBinary")
def softplus(g: Builder, x: Value) -> Value:
    """As relu(x) - log(sigmoid(abs(x))), in 16 bits: HTP's own is rough, and overflows on large inputs."""
    format = g.result_format(x).with_bits(16)
    low, high = g.activation(x, format).format.bounds
    sizes = format.spanning(0, max(-low, high))
    near_one = neuron(g, SIGMOID, unary(g, "Abs", x, sizes), _unit_interval(format))
    bend = unary(g, "Log", near_one, format.spanning(-8, 0))
    return binary(g, "Sub", neuron(g, RELU, x, sizes), bend, format)


@lowers("Mish", to="ElementWiseNeuron ElementWiseBinary")
def mish(g: Builder, x: Value) -> Value:
    """In 16 bits and from a sigmoid, since HTP's softplus is too rough for it.

    tanh(softplus(x)) is r / (2 - r), where r = s * (2 - s) and s = sigmoid(x).
    """
    format = g.result_format(x).with_bits(16)
    unit, double = _unit_interval(format), format.spanning(0, 2)
    s = neuron(g, SIGMOID, x, unit)
    r = binary(g, "Mul", s, binary(g, "Sub", number(2.0), s, double), unit)
    return binary(g, "Mul", x, binary(g, "Div", r, binary(g, "Sub", number(2.0), r, double), unit), format)


@lowers("LeakyRelu", to="Prelu")
def leaky_relu(g: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return prelu(g, x, number(alpha))


@lowers("PRelu", to="Prelu ElementWiseBinary")
def prelu(g: Builder, x: Value, slope: Value) -> Value:
    rank = len(x.shape)
    slope = with_rank(slope, rank)
    varying = [axis for axis in range(rank) if slope.shape[axis] > 1]
    format = g.result_format(x, slope)
    if len(varying) > 1:  # HTP can misplace such slopes.
        x = g.activation(x, format)
        below = binary(g, "Mul", binary(g, "Min", x, number(0.0), x.format), slope, format)
        return binary(g, "Add", binary(g, "Max", x, number(0.0), x.format), below, format)
    layout = arrange([x], last=varying)  # HTP's slopes run along the innermost axis.
    return g.op("Prelu", [x, g.dense(slope.reshaped([prod(slope.shape)]), format)], layout, format)


@lowers("Softmax", "LogSoftmax", to="*")
def softmax(g: Builder, x: Value, *, axis: int = -1) -> Value:
    format = g.result_format(x)
    if g.step.op == "LogSoftmax":  # At 8 bits it can wrap round, and so it does on a finer step.
        format = format.with_bits(16).no_finer_than(2**-15)
    x = _coarse(g, x, format, 2**-16 if format.is_fixed_16 else 2**-12)
    layout = arrange([x], last=[axis % len(x.shape)])
    return g.op(g.step.op, [x], layout, format, axis=len(layout) - 1)


@lowers("Atan", to="ElementWiseUnary")
def arctangent(g: Builder, x: Value) -> Value:
    format, count = g.result_format(x), prod(x.shape)
    if not format.is_fixed_16 or count % 64 == 0:
        return unary(g, "Atan", x, format)
    # HTP's 16-bit kernel can spoil other tensors unless its values fill whole vectors.
    whole = padded(g, x.reshaped((count,)), {0: (0, -count % 64)}, "constant")
    return cut(g, unary(g, "Atan", whole, format), {0: range(count)}).reshaped(x.shape)
