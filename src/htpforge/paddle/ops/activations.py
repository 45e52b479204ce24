"""Activations."""

import math

from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.registry import converts
from htpforge.paddle.tensors import (
    axis_of,
    choose,
    is_channel_last,
    numbers,
    reduce,
    reshape,
    sizes_of,
)


@converts("relu")
def relu(g: Builder, x: Value) -> Value:
    return g.op("Relu", x)


@converts("relu6")
def relu6(g: Builder, x: Value, *, threshold: float = 6.0) -> Value:
    return g.op("Clip", x, 0, threshold)


@converts("hardtanh")
def hard_tanh(g: Builder, x: Value, *, t_min: float = 0.0, t_max: float = 24.0) -> Value:
    return g.op("Clip", x, t_min, t_max)


@converts("leaky_relu")
def leaky_relu(g: Builder, x: Value, *, negative_slope: float = 0.02) -> Value:
    return g.op("LeakyRelu", x, alpha=float(negative_slope))


@converts("prelu")
def prelu(g: Builder, x: Value, alpha: Value, *, mode: str = "all", data_format: str = "NCHW") -> Value:
    per_channel = [-1] if is_channel_last(data_format) else [-1] + [1] * (x.rank - 2)
    shapes = {"all": [1][: x.rank], "channel": per_channel, "element": sizes_of(g, x)[1:]}
    return g.op("PRelu", x, reshape(g, alpha, choose(shapes, mode, "mode")))


@converts("sigmoid")
def sigmoid(g: Builder, x: Value) -> Value:
    return g.op("Sigmoid", x)


@converts("hardsigmoid")
def hard_sigmoid(g: Builder, x: Value, *, slope: float = 0.2, offset: float = 0.5) -> Value:
    return g.op("HardSigmoid", x, alpha=float(slope), beta=float(offset))


@converts("hardswish")
def hard_swish(
    g: Builder, x: Value, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Value:
    if (threshold, scale, offset) == (6, 6, 3) and g.opset >= 14:
        return g.op("HardSwish", x)
    return x * hard_sigmoid(g, x, slope=1 / threshold, offset=offset / threshold) * (threshold / scale)


@converts("swish", "silu")
def swish(g: Builder, x: Value, *, beta: float = 1.0) -> Value:
    return x * g.op("Sigmoid", x * beta)


@converts("swiglu")
def swiglu(g: Builder, x: Value, y: Value | None = None) -> Value:
    if y is None:
        x, y = g.ops("Split", 2, x, axis=-1, num_outputs=2 if g.opset >= 18 else None)
    return swish(g, x) * y


@converts("gelu")
def gelu(g: Builder, x: Value, *, approximate: bool = False) -> Value:
    if g.opset >= 20:
        return g.op("Gelu", x, approximate="tanh" if approximate else "none")
    if approximate:
        return x * (g.op("Tanh", (x + g.op("Pow", x, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5
    return x * (g.op("Erf", x / math.sqrt(2)) + 1) * 0.5


@converts("elu")
def elu(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return g.op("Elu", x, alpha=float(alpha))


@converts("celu")
def celu(g: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return g.op("Celu", x, alpha=float(alpha))


@converts("selu")
def selu(g: Builder, x: Value, *, scale: float = 1.05070098, alpha: float = 1.67326324) -> Value:
    return g.op("Selu", x, alpha=float(alpha), gamma=float(scale))


@converts("softplus")
def softplus(g: Builder, x: Value, *, beta: float = 1.0, threshold: float = 20.0) -> Value:
    smooth = g.op("Softplus", x * beta) / beta
    if threshold >= 15:  # From there on the two branches are the same float32.
        return smooth
    return g.op("Where", g.op("Greater", x * beta, threshold), x, smooth)


@converts("mish")
def mish(g: Builder, x: Value, *, lambda_: float = 20.0) -> Value:
    return x * g.op("Tanh", softplus(g, x, threshold=lambda_ if lambda_ > 0 else math.inf))


@converts("softsign")
def softsign(g: Builder, x: Value) -> Value:
    return g.op("Softsign", x)


@converts("logsigmoid")
def log_sigmoid(g: Builder, x: Value) -> Value:
    return g.op("Neg", g.op("Softplus", g.op("Neg", x)))


@converts("logit")
def logit(g: Builder, x: Value, *, eps: float = 1e-6) -> Value:
    x = g.op("Clip", x, eps, 1 - eps) if eps else x
    return g.op("Log", x / (1 - x))


@converts("stanh")
def scaled_tanh(g: Builder, x: Value, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Value:
    return g.op("Tanh", x * scale_a) * scale_b


@converts("tanh_shrink")
def tanh_shrink(g: Builder, x: Value) -> Value:
    return x - g.op("Tanh", x)


@converts("hardshrink")
def hard_shrink(g: Builder, x: Value, *, threshold: float = 0.5) -> Value:
    return g.op("Where", g.op("Greater", g.op("Abs", x), threshold), x, 0)


@converts("softshrink")
def soft_shrink(g: Builder, x: Value, *, threshold: float = 0.5) -> Value:
    return x - g.op("Clip", x, -threshold, threshold)


@converts("thresholded_relu")
def thresholded_relu(g: Builder, x: Value, *, threshold: float = 1.0, value: float = 0.0) -> Value:
    return g.op("Where", g.op("Greater", x, threshold), x, value)


@converts("maxout")
def maxout(g: Builder, x: Value, *, groups: int, axis: int = 1) -> Value:
    axis, shape = axis_of(axis, x.rank), sizes_of(g, x)
    grouped = reshape(g, x, [*shape[:axis], shape[axis] // groups, groups, *shape[axis + 1 :]])
    return reduce(g, "ReduceMax", grouped, [axis + 1], keep=False)


@converts("softmax")
def softmax(g: Builder, x: Value, *, axis: int = -1) -> Value:
    return g.op("Softmax", x, axis=axis_of(axis, x.rank))


@converts("log_softmax")
def log_softmax(g: Builder, x: Value, *, axis: int = -1) -> Value:
    return g.op("LogSoftmax", x, axis=axis_of(axis, x.rank))


@converts("dropout")
def dropout(
    g: Builder,
    x: Value,
    seed: Value | None = None,
    p: Value | None = None,
    *,
    dropout_prob: float = 0.5,
    mode: str = "downgrade_in_infer",
) -> Value:
    """Always as in inference."""
    if not choose({"upscale_in_train": False, "downgrade_in_infer": True}, mode, "mode"):
        return x
    return x * (1 - (numbers(p, "probability")[0] if p else dropout_prob))
