"""What quantization has to know about each op. One that is not named here has plain operands."""

import math
from enum import Enum, auto

from onnx import NodeProto, helper

from htpforge.quant.core.grid import Grid, Range
from htpforge.quant.core.net import Net, attribute, operand

EVERYTHING: Range = (-math.inf, math.inf)
LINEAR = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
NORMS = frozenset({"LayerNormalization", "InstanceNormalization", "GroupNormalization", "BatchNormalization"})
RECURRENT = frozenset({"LSTM", "GRU", "RNN"})  # these run in fp16 between quantized inputs and outputs
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
MOVES = RESHAPES | {
    *("Transpose", "Slice", "Split", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
    *("Gather", "GatherElements", "GatherND"),
}
SELECTS = frozenset({"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK"})
SETTINGS = {"Resize": (1, 2), "Clip": (1, 2), "Pad": (2,), "BatchNormalization": (3, 4), "Dropout": (1,)}
"""Float inputs that become parameters of the QNN op, and so are never quantized."""


class Role(Enum):
    """What a float input is to its node."""

    OPERAND = auto()  # in the node's activation type
    WEIGHT = auto()
    GAIN = auto()  # a norm's scale, which HTP takes only unsigned and per tensor
    BIAS = auto()
    FLOAT = auto()  # stays as it is


def role(net: Net, node: NodeProto, index: int) -> Role:
    if index in SETTINGS.get(node.op_type, ()):
        return Role.FLOAT
    if node.input[index] not in net.constants:
        return Role.OPERAND
    if node.op_type in RECURRENT:
        return Role.FLOAT
    if node.op_type in LINEAR and index == 1:
        return Role.WEIGHT
    if node.op_type in NORMS and index == 1:
        return Role.GAIN
    if node.op_type in LINEAR | NORMS and index == 2:
        return Role.BIAS
    return Role.OPERAND


def has_weights(net: Net, node: NodeProto) -> bool:
    """Whether this is a linear layer: an activation times constant weights."""
    return (
        node.op_type in LINEAR and net.is_activation(node.input[0]) and net.is_float_constant(node.input[1])
    )


def weight_axis(net: Net, node: NodeProto) -> int | None:
    """The weights' axis of output channels, if HTP takes a scale for each."""
    if node.op_type == "Conv":
        return 0
    if node.op_type == "ConvTranspose" and attribute(node, "group", 1) == 1:
        return 1
    if node.op_type == "Gemm":
        return 0 if attribute(node, "transB", 0) else 1
    if node.op_type == "MatMul" and len(net.shape(node.input[1])) == 2:
        return 1
    return None


def keeps_grid(node: NodeProto) -> bool:
    """Whether the float outputs lie on the grid of the first input, or within its range."""
    if node.op_type == "Resize":
        return attribute(node, "mode", "nearest") != "cubic"
    return node.op_type in MOVES | SELECTS or node.op_type == "Pad"


def fixed_grid(node: NodeProto, bits: int) -> Grid | None:
    """The output encoding that HTP's kernel is written for."""
    if node.op_type in ("Softmax", "Sigmoid") or (node.op_type == "HardSigmoid" and bits == 16):
        return Grid.of(f"uint{bits}", 2.0**-bits)
    if node.op_type == "Tanh":
        return Grid.of(f"uint{bits}", 2.0 ** (1 - bits), 2 ** (bits - 1))
    return None


def clip_bounds(net: Net, node: NodeProto) -> Range | None:
    """The bounds of a Relu, or of a Clip that has constant ones."""
    if node.op_type == "Relu":
        return 0.0, math.inf
    names = operand(node, 1), operand(node, 2)
    if node.op_type != "Clip" or any(name and name not in net.constants for name in names):
        return None
    low, high = (net.constants[n].item() if n else end for n, end in zip(names, EVERYTHING, strict=True))
    return low, high


def telling_range(net: Net, node: NodeProto, bits: int) -> Range:
    """The inputs that the node tells apart. Past either end, its output no longer changes."""
    tail = (bits + 2) * math.log(2)  # exp(-tail) is a quarter of an output step
    match node.op_type:
        case "HardSwish":
            return -3.0, math.inf
        case "HardSigmoid" if (slope := attribute(node, "alpha", 0.2)) > 0:
            middle = attribute(node, "beta", 0.5)
            return -middle / slope, (1 - middle) / slope
        case "Sigmoid":
            return -tail, tail
        case "Tanh":
            return -tail / 2, tail / 2
        case "Gelu":
            return -math.sqrt(2 * tail), math.inf
    return clip_bounds(net, node) or EVERYTHING


def possible_range(net: Net, node: NodeProto) -> Range:
    """What the node can give, on any input."""
    return (0.0, 1.0) if node.op_type == "HardSigmoid" else clip_bounds(net, node) or EVERYTHING


def gives_whole_numbers(net: Net, node: NodeProto) -> bool:
    if node.op_type == "Cast":
        source = net.info(node.input[0]).type.tensor_type.elem_type
        return helper.tensor_dtype_to_np_dtype(source).kind in "biu"
    return node.op_type in ("Floor", "Ceil", "Round", "Sign")


def needs_its_peaks(net: Net, name: str) -> bool:
    """Whether a tensor's extremes are what counts, however rare they are."""
    return name in net.outputs or any(
        node.op_type in ("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "TopK", "Cast")
        or (node.op_type in MOVES and any(needs_its_peaks(net, result) for result in node.output))
        for node in net.readers[name]
    )


def is_pooled(net: Net, name: str) -> bool:
    """Whether a sample gives one value for each channel of a feature map: too few to know their range."""
    return len(net.shape(name)) > 2 and math.prod(net.shape(name)[2:]) == 1
