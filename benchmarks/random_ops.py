"""How each lowered op is added to a random graph. A maker takes the graph and a real tensor in it."""

import contextlib
import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto
from random_graph import SAMPLES, RandomGraph, Tensor, Unfit

MAKERS: list[Callable[[RandomGraph, Tensor], object]] = []
LAYERS: list[Callable[[RandomGraph, Tensor], object]] = []
"""Those that networks are mostly made of."""


def maker(share: int = 1, ranks: tuple[int, ...] = (1, 2, 3, 4, 5), layers: int = 0) -> Callable:
    def add(function: Callable[[RandomGraph, Tensor], object]) -> Callable:
        def checked(g: RandomGraph, x: Tensor) -> object:
            if x.rank not in ranks:
                raise Unfit
            return function(g, x)

        MAKERS.extend([checked] * share)
        LAYERS.extend([checked] * layers)
        return function

    return add


def grow(seed: int, precision: str) -> RandomGraph:
    """Two to seven makers, each most often on the newest tensor."""
    g = RandomGraph(seed, precision)
    first, wanted = g.real(g.shape()), g.integer(2, 7)
    while wanted:
        reals = [first, *(x for x in g.tensors if x.is_real)]
        counts = len(g.nodes), len(g.tensors)
        with contextlib.suppress(Unfit):
            g.pick(*(LAYERS if g.is_layered else MAKERS))(g, reals[-1] if g.chance(0.75) else g.pick(*reals))
            wanted -= 1
            continue
        del g.nodes[counts[0] :], g.tensors[counts[1] :]
    return g


def axis_of(g: RandomGraph, x: Tensor) -> int:
    return g.integer(0, x.rank - 1)


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def partner(g: RandomGraph, x: Tensor, low: float | None = None, high: float = 2) -> object:
    """Something that broadcasts to x: an earlier tensor, a new input or a constant."""
    known = [t for t in [*g.inputs[:1], *g.tensors] if t.is_real and t.shape == x.shape]
    if known and low is None and g.chance(0.4):
        return g.pick(*known)
    shape = g.pick(
        x.shape, (), tuple(g.pick(1, size) for size in x.shape), (1, *x.shape[1:2], 1, 1, 1)[: x.rank]
    )
    if shape and g.chance(0.4):
        return g.real(shape, low, high)
    return g.weights(*shape, low=-2 if low is None else low, high=high)


@maker(9, layers=4)
def activation(g, x):
    plain = "Abs Atan Cos Dropout Exp Gelu HardSwish Identity Mish Neg Relu Relu Selu Sigmoid Sigmoid Sin"
    type = g.pick(*f"{plain} Softplus Softsign Tanh Elu LeakyRelu HardSigmoid".split())
    slope = {"alpha": g.pick(0.1, 0.2, 1 / 6, 0.9)} if type in ("Elu", "LeakyRelu", "HardSigmoid") else {}
    g.op("Erf" if type == "Tanh" and x.shape[-1] % 2 else type, x, **slope)


@maker(2)
def of_positives(g, x):
    x = x if x.exact.min() > 0.2 else g.op("Add", g.op("Abs", x), 0.5)
    type = g.pick("Log", "Sqrt", "Reciprocal", "Pow")
    g.op(type, x, *[g.pick(2.0, 0.5, 3.0, 1.5, -1.0)] * (type == "Pow"))


@maker(2, layers=1)
def bounded(g, x):
    low, high = sorted(map(float, g.random.uniform(x.exact.min(), x.exact.max(), 2)))
    if g.chance(0.3) and x.rank > 1:
        g.op("PRelu", x, g.weights(*g.pick((1,), (x.shape[1], *[1] * (x.rank - 2)), x.shape[-1:])))
    else:
        g.op("Clip", x, *g.pick((low, high), (low,), (None, high), (0.0, 6.0)))


@maker(10, layers=5)
def arithmetic(g, x):
    type = g.pick("Add", "Add", "Sub", "Sub", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Sum", "Mean")
    if type == "Div":
        g.op(type, x, partner(g, x, 0.5, 3))
    else:
        operands = [x, *(partner(g, x) for _ in range(1 + (type in ("Sum", "Mean"))))]
        g.op(type, *operands[:: g.pick(1, -1)])


@maker(3)
def decision(g, x):
    shape = tuple(g.pick(1, size, size) for size in x.shape)

    def flags() -> Tensor:
        if g.chance(0.3):
            return g.op(g.pick("Equal", "Less"), g.integers(shape, 0, 3), g.integers(shape, 0, 3))
        type = g.pick("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
        return g.op(type, g.stepped(shape), g.pick(0.75, g.stepped(shape, 0.75)))

    joint = g.pick("", "", "Not", "And", "Or", "Xor", "IsNaN")
    chosen = flags()
    if joint == "IsNaN":
        chosen = g.op("Or", chosen, g.op(joint, x))
    elif joint:
        chosen = g.op(joint, chosen, *[flags() for _ in range(joint != "Not")])
    if g.chance(0.3):
        g.op("Mul", x, g.op("Cast", chosen, to=TensorProto.FLOAT))
    else:
        g.op("Where", chosen, *[x, partner(g, x)][:: g.pick(1, -1)])


@maker(2)
def staircase(g, x):
    type = g.pick("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "Mod", "OneHot")
    if type == "Mod":
        y = g.op("Cast", g.op(type, g.integers(x.shape, -9, 9), np.int64(4)), to=TensorProto.FLOAT)
    elif type == "OneHot":
        y = g.op(
            type, g.integers(x.shape[:-1], 0, x.shape[-1] - 1), np.int64(x.shape[-1]), np.float32([0, 1])
        )
    else:
        y = g.op(type, g.stepped(x.shape))
    g.op(g.pick("Add", "Mul"), x, y)


def window(g: RandomGraph, x: Tensor, largest: int = 5) -> dict:
    count = x.rank - 2
    kernel = [g.pick(1, 1, 2, 3, 3, 3, largest) for _ in range(count)]
    kernel = kernel[:1] * count if g.chance(0.7) else kernel
    pads = g.pick([0] * count * 2, [k // 2 for k in kernel] * 2, [g.integer(0, k - 1) for k in kernel * 2])
    strides = g.pick([1] * count, [1] * count, [2] * count, [g.integer(1, 3) for _ in kernel])
    return {"kernel_shape": kernel, "pads": pads, "strides": strides}


@maker(8, (3, 4, 5), layers=12)
def convolution(g, x):
    channels, settings = x.shape[1], window(g, x, g.pick(5, 7))
    group = g.pick(1, 1, 1, channels, math.gcd(channels, 2), math.gcd(channels, 4))
    each = g.pick(1, 1, 2) if group == channels > 1 else max(g.size() // group, 1)
    kernel, is_transposed = settings["kernel_shape"], x.rank < 5 and g.chance(0.2)
    shape = (channels, each) if is_transposed else (each * group, channels // group)
    w = g.weights(*shape, *kernel) * np.float32(2 / math.sqrt(channels // group * math.prod(kernel)))
    bias = g.weights(each * group) if g.chance(0.7) else None
    dilations = [g.pick(1, 1, 1, 2)] * len(kernel)
    g.op(
        "ConvTranspose" if is_transposed else "Conv", x, w, bias, group=group, dilations=dilations, **settings
    )


@maker(4, (3, 4), layers=3)
def pool(g, x):
    type = g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    if type.startswith("Global"):
        g.op(type, x)
        return
    settings = window(g, x) | ({"count_include_pad": g.pick(0, 1)} if type == "AveragePool" else {})
    if any(k > n for k, n in zip(settings["kernel_shape"], x.shape[2:], strict=True)):
        raise Unfit
    g.op(type, x, **settings)


@maker(5, (2, 3, 4, 5), layers=2)
def product(g, x):
    inner, outer = x.shape[-1], g.size()
    w = g.weights(inner, outer) * np.float32(2 / math.sqrt(inner))
    kind = g.pick("weights", "weights", "input", "itself", "Gemm", "Einsum")
    if kind == "Gemm":
        g.op("Gemm", g.op("Flatten", x, axis=x.rank - 1), w.T.copy(), g.weights(outer), transB=1)
    elif kind == "Einsum":
        g.op("Einsum", x, w, equation="...ij,jk->...ki")
    elif kind == "itself":
        g.op("MatMul", x, g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    else:
        g.op("MatMul", x, w if kind == "weights" else g.real((*x.shape[:-2], inner, outer), -1, 1))


@maker(5, (2, 3, 4), layers=3)
def norm(g, x):
    channels = x.shape[1]
    gain, shift = g.weights(channels, low=0.5, high=1.5), g.weights(channels)
    type = g.pick(
        "Layer", "Layer", "Instance", "Group", "Batch", "Lp", "LRN", "Softmax", "Softmax", "LogSoftmax"
    )
    if type == "Layer":
        g.op("LayerNormalization", x, g.weights(x.shape[-1], low=0.5, high=1.5), g.weights(x.shape[-1]))
    elif type == "Batch":
        g.op("BatchNormalization", x, gain, shift, g.weights(channels), g.weights(channels, low=0.5, high=2))
    elif type in ("Instance", "Group"):
        groups = {"num_groups": math.gcd(channels, g.pick(1, 2, 4))} if type == "Group" else {}
        g.op(f"{type}Normalization", x, gain, shift, **groups)
    elif type == "LRN":
        g.op(type, x, size=g.pick(3, 5), alpha=0.01)
    else:
        g.op("LpNormalization" if type == "Lp" else type, x, axis=g.pick(-1, axis_of(g, x)))


@maker(4, layers=1)
def reduction(g, x):
    type = g.pick("Mean", "Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare", "CumSum")
    if type == "CumSum":
        g.op(type, x, np.int64(axis_of(g, x)), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))
    else:
        axes = sorted({axis_of(g, x), axis_of(g, x)})
        g.op(f"Reduce{type}", x, axes, keepdims=g.pick(0, 1, 1) if len(axes) < x.rank else 1)


@maker()
def search(g, x):
    axis = axis_of(g, x)
    ranks = g.random.random((SAMPLES, *x.shape)).argsort(axis + 1)
    distinct, type = g.input(np.float32(ranks - 2)), g.pick("ArgMax", "ArgMin", "TopK")
    if type == "TopK":
        _, places = g.op(
            type, distinct, [g.integer(1, x.shape[axis])], axis=axis, largest=g.pick(0, 1), outputs=2
        )
    else:
        places = g.op(type, distinct, axis=axis)
    g.op("GatherElements", x, places, axis=axis)


@maker(7, layers=2)
def rearrangement(g, x):
    type, axis = g.pick("Transpose", "Transpose", "Reshape", "Reshape", "Flatten", "Squeeze"), axis_of(g, x)
    if type == "Transpose":
        g.op(type, x, perm=g.random.permutation(x.rank).tolist())
    elif type == "Reshape":
        factor = math.gcd(x.shape[axis], g.pick(2, 3, 4, 8))
        parted, joined = (
            [*x.shape[:axis], factor, -1, *x.shape[axis + 1 :]],
            [*x.shape[:axis], -1, *x.shape[axis + 2 :]],
        )
        g.op(type, x, g.pick(parted, joined, list(x.shape[::-1])))
    elif type == "Flatten":
        g.op(type, x, axis=axis)
    else:
        g.op("Squeeze" if x.shape[axis] == 1 and x.rank > 1 else "Unsqueeze", x, [axis])


def piece(g: RandomGraph, x: Tensor, axis: int, steps: tuple[int, ...] = (1,)) -> Tensor:
    start, step = g.pick(0, g.integer(0, x.shape[axis] - 1)), g.pick(*steps)
    end = g.pick(x.shape[axis], g.integer(start + 1, x.shape[axis]))
    return g.op("Slice", x, *(([start], [end]) if step > 0 else ([end - 1], [-999])), [axis], [step])


@maker(4, layers=1)
def part(g, x):
    axis = axis_of(g, x)
    if g.chance():
        piece(g, x, axis, (1, 1, 2, 3, -1))
    else:
        first = g.integer(1, x.shape[axis] - 1)
        g.op("Split", x, [first, x.shape[axis] - first], axis=axis, outputs=2)


@maker(4)
def rejoined(g, x):
    """Rolls and overlapping windows, along one axis after another."""
    for axis in g.random.permutation(x.rank)[: g.pick(1, 2, 2, 3)].tolist():
        if g.chance() and x.shape[axis] > 1:
            first = g.integer(1, x.shape[axis] - 1)
            parts = g.op("Split", x, [first, x.shape[axis] - first], axis=axis, outputs=2)[::-1]
        else:
            parts = [piece(g, x, axis) for _ in range(g.pick(2, 2, 3))]
        x = g.op("Concat", *parts, axis=axis)


@maker(4, layers=2)
def joined(g, x):
    axis = axis_of(g, x)
    known = [t for t in g.tensors if t.is_real and resized(t.shape, axis, 0) == resized(x.shape, axis, 0)]
    shape = resized(x.shape, axis, g.size())
    other = g.pick(x, g.real(shape), g.weights(*shape), *known)
    g.op("Concat", *[x, other][:: g.pick(1, -1)], axis=axis)


@maker(3, layers=1)
def grown(g, x):
    type = g.pick("Pad", "Pad", "Pad", "Tile", "Expand")
    if type == "Pad":
        mode = g.pick("constant", "constant", "reflect", "edge", "wrap")
        pads = [min(g.pick(0, 0, 1, 2), size - 1) for size in x.shape * 2]
        g.op(type, x, pads, g.pick(None, None, 0.5) if mode == "constant" else None, mode=mode)
    else:
        g.op(type, x, [g.pick(1, 1, 2, 3) if type == "Tile" or size == 1 else 1 for size in x.shape])


@maker(3)
def indexed(g, x):
    axis, type = (
        axis_of(g, x),
        g.pick("Gather", "Gather", "GatherND", "ScatterND", "ScatterElements", "Trilu"),
    )
    size = x.shape[axis]

    def places(shape: tuple[int, ...], size: int) -> object:
        return g.pick(g.integers(shape, -size, size - 1), g.random.integers(-size, size, shape))

    if type == "Gather":
        g.op(type, x, places((g.size(),), size), axis=axis)
    elif type == "GatherND":
        g.op(type, x, places((g.size(), 1), x.shape[0]))
    elif type == "ScatterND":
        rows = g.random.permutation(x.shape[0])[: g.integer(1, x.shape[0]), None]
        g.op(type, x, rows, g.real((len(rows), *x.shape[1:])))
    elif type == "ScatterElements":
        g.op(type, x, places(resized(x.shape, axis, 1), size), g.real(resized(x.shape, axis, 1)), axis=axis)
    else:
        g.op(type, x, np.int64(g.integer(-1, 1)), upper=g.pick(0, 1))


@maker(4, (4,), layers=3)
def resampled(g, x):
    type = g.pick("Resize", "Resize", "Resize", "DepthToSpace", "SpaceToDepth", "GridSample")
    if type == "Resize":
        sizes = [*x.shape[:2], *(g.pick(2 * n, 2 * n, max(n // 2, 1), n + 3) for n in x.shape[2:])]
        rule = g.pick("half_pixel", "asymmetric", "align_corners")
        mode = g.pick("nearest", "nearest", "linear", "linear", "cubic")
        g.op(type, x, None, None, sizes, mode=mode, coordinate_transformation_mode=rule, nearest_mode="floor")
    elif type == "GridSample":
        grid = g.real((x.shape[0], g.size(), g.size(), 2), -1, 1)
        g.op(type, x, grid, align_corners=g.pick(0, 1), padding_mode=g.pick("zeros", "border"))
    else:
        g.op(type, x, blocksize=2, **({"mode": g.pick("DCR", "CRD")} if type == "DepthToSpace" else {}))


@maker(1, (2, 3))
def recurrent(g, x):
    x = x if x.rank == 3 else g.op("Unsqueeze", x, [1])
    if x.shape[0] > 6:
        raise Unfit
    (type, gates), hidden = g.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1)), g.pick(3, 8, 16)
    direction = g.pick("forward", "reverse", "bidirectional")
    rows = (1 + (direction == "bidirectional"), gates * hidden)
    w, r = (g.weights(*rows, size) / np.float32(math.sqrt(size)) for size in (x.shape[2], hidden))
    g.op(type, x, w, r, g.weights(rows[0], 2 * rows[1]), hidden_size=hidden, direction=direction)
