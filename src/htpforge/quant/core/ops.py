"""What quantization asks about a node, where its row in `model.ops` is not the whole answer."""

import math

from htpforge.model.encoding import Encoding, Range
from htpforge.model.ops import Kind, Role, facts
from htpforge.model.static import Node, StaticModel

EVERYTHING: Range = (-math.inf, math.inf)


def role(net: StaticModel, node: Node, index: int) -> Role:
    row = facts(node.op)
    listed = row.roles[index] if index < len(row.roles) else Role.OPERAND
    if node.inputs[index] not in net.constants:
        return listed if listed is Role.SETTING else Role.OPERAND
    return Role.SETTING if row.kind is Kind.RECURRENT else listed


def has_weights(net: StaticModel, node: Node) -> bool:
    """Whether this is a linear layer: an activation times constant weights."""
    return (
        facts(node.op).kind is Kind.LINEAR
        and net.is_activation(node.inputs[0])
        and net.is_float_constant(node.inputs[1])
    )


def weight_axis(net: StaticModel, node: Node) -> int | None:
    """The weights' axis of output channels, if HTP takes a scale for each."""
    if node.op == "Conv":
        return 0
    if node.op == "ConvTranspose" and node.attributes.get("group", 1) == 1:
        return 1
    if node.op == "Gemm":
        return 0 if node.attributes.get("transB", 0) else 1
    if node.op == "MatMul" and len(shape := net.shape(node.inputs[1])) >= 2 and math.prod(shape[:-2]) == 1:
        return len(shape) - 1
    return None


def keeps_grid(node: Node) -> bool:
    """Whether the float outputs lie on the grid of the first input, or within its range."""
    return facts(node.op).keeps_encoding and node.attributes.get("mode") != "cubic"


def blends(node: Node) -> bool:
    """Whether a node that keeps its input's grid gives values that lie between those of its input."""
    return node.op == "Resize" and node.attributes.get("mode", "nearest") != "nearest"


def fixed_grid(node: Node, bits: int) -> Encoding | None:
    """The output encoding that HTP's kernel is written for."""
    if node.op in ("Softmax", "Sigmoid") or (node.op == "HardSigmoid" and bits == 16):
        return Encoding.of(f"uint{bits}", 2.0**-bits)
    if node.op == "Tanh":
        return Encoding.of(f"uint{bits}", 2.0 ** (1 - bits), 2 ** (bits - 1))
    return None


def clip_bounds(net: StaticModel, node: Node) -> Range | None:
    """The bounds of a Relu, or of a Clip that has constant ones."""
    if node.op == "Relu":
        return 0.0, math.inf
    names = node.input(1), node.input(2)
    if node.op != "Clip" or any(name and name not in net.constants for name in names):
        return None
    low, high = (net.constants[n].item() if n else end for n, end in zip(names, EVERYTHING, strict=True))
    return low, high


def telling_range(net: StaticModel, node: Node, bits: int) -> Range:
    """The inputs that the node tells apart. Past either end, its output no longer changes."""
    tail = (bits + 2) * math.log(2)  # exp(-tail) is a quarter of an output step
    match node.op:
        case "HardSwish":
            return -3.0, math.inf
        case "HardSigmoid" if (slope := node.attributes.get("alpha", 0.2)) > 0:
            middle = node.attributes.get("beta", 0.5)
            return -middle / slope, (1 - middle) / slope
        case "Sigmoid":
            return -tail, tail
        case "Tanh":
            return -tail / 2, tail / 2
        case "Gelu":
            return -math.sqrt(2 * tail), math.inf
    return clip_bounds(net, node) or EVERYTHING


def possible_range(net: StaticModel, node: Node) -> Range:
    """What the node can give, on any input."""
    return (0.0, 1.0) if node.op == "HardSigmoid" else clip_bounds(net, node) or EVERYTHING


def gives_whole_numbers(net: StaticModel, node: Node) -> bool:
    if node.op == "Cast":
        return net.dtype(node.inputs[0]).kind in "biu"
    return node.op in ("Floor", "Ceil", "Round", "Sign")


def needs_its_peaks(net: StaticModel, name: str) -> bool:
    """Whether a tensor's extremes are what counts, however rare they are."""
    return name in net.outputs or any(
        node.op in ("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "TopK", "Cast")
        or (facts(node.op).moves and any(needs_its_peaks(net, result) for result in node.outputs))
        for node in net.readers[name]
    )


def is_pooled(net: StaticModel, name: str) -> bool:
    """Whether a sample gives one value for each channel of a feature map: too few to know their range."""
    return len(net.shape(name)) > 2 and math.prod(net.shape(name)[2:]) == 1
