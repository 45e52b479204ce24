"""What the passes, quantization and lowering have to know about each ONNX op."""

from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto

QDQ = QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


class Kind(Enum):
    ELEMENTWISE = auto()  # each result depends on one element of each input, with broadcasting
    RESHAPE = auto()  # the same elements in the same order
    MOVE = auto()  # elements of the first input, in other places
    POOL = auto()
    LINEAR = auto()
    NORM = auto()
    RECURRENT = auto()  # runs in fp16 between quantized inputs and outputs
    OTHER = auto()


class Role(Enum):
    """What a float input is to its node. Only a constant can be a weight, a gain or a bias."""

    OPERAND = auto()  # in the node's activation type
    WEIGHT = auto()
    GAIN = auto()  # a norm's scale, which HTP takes only unsigned and per tensor
    BIAS = auto()
    SETTING = auto()  # becomes a parameter of the QNN op, and so is never quantized


@dataclass(frozen=True)
class OpFacts:
    """roles:        of the inputs, in order. The rest are operands.
    channels_first:  its first input and output have their channels on axis 1.
    rearranges:      after it, an axis no longer means what it did.
    keeps_encoding:  its float outputs lie within the range of its first input.
    passes_rounding: rounding its input or its output gives the same result.
    passes_scaling:  a positive factor on a channel of its input comes out as the same factor.
    on_integers:     the inputs that hold quantized integers where a quantizer lets it run on those.
    """

    kind: Kind = Kind.OTHER
    roles: tuple[Role, ...] = ()
    channels_first: bool = False
    rearranges: bool = False
    keeps_encoding: bool = False
    passes_rounding: bool = False
    passes_scaling: bool = False
    on_integers: Container[int] = ()

    @property
    def moves(self) -> bool:
        return self.kind in (Kind.RESHAPE, Kind.MOVE)


_ELEMENTWISE, _RESHAPE, _MOVE, _POOL, _LINEAR, _NORM, _RECURRENT, _OTHER = Kind
_X, _WEIGHT, _GAIN, _BIAS, _SETTING = Role
_FIRST, _ALL = (0,), range(2**31)

_ROWS = {
    "Abs Atan Cast Ceil Cos Erf Exp Floor IsNaN Log Neg Not Reciprocal Round Sign Sin Sqrt": OpFacts(
        _ELEMENTWISE
    ),
    "Elu Gelu HardSigmoid HardSwish Mish Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu": OpFacts(
        _ELEMENTWISE
    ),
    "Add Div Mean Mod Mul Pow Sub Sum": OpFacts(_ELEMENTWISE),
    "And Equal Greater GreaterOrEqual Less LessOrEqual Or Xor": OpFacts(_ELEMENTWISE),
    "Max Min": OpFacts(_ELEMENTWISE, on_integers=_ALL),
    "Where": OpFacts(_ELEMENTWISE, on_integers=(1, 2)),
    "Clip": OpFacts(_ELEMENTWISE, (_X, _SETTING, _SETTING), passes_rounding=True, on_integers=_ALL),
    "Relu": OpFacts(_ELEMENTWISE, passes_rounding=True, passes_scaling=True),
    "LeakyRelu PRelu": OpFacts(_ELEMENTWISE, passes_scaling=True),
    # Identity stops rounding: it is how a model says that the node before a QuantizeLinear runs in fp16.
    "Identity": OpFacts(_RESHAPE, keeps_encoding=True),
    "Flatten Squeeze Unsqueeze": OpFacts(
        _RESHAPE, keeps_encoding=True, passes_rounding=True, on_integers=_FIRST
    ),
    "Reshape": OpFacts(
        _RESHAPE, rearranges=True, keeps_encoding=True, passes_rounding=True, on_integers=_FIRST
    ),
    "Transpose": OpFacts(
        _MOVE, rearranges=True, keeps_encoding=True, passes_rounding=True, on_integers=_FIRST
    ),
    "Expand Gather Slice Split Tile": OpFacts(_MOVE, keeps_encoding=True, on_integers=_FIRST),
    "DepthToSpace SpaceToDepth": OpFacts(_MOVE, channels_first=True, keeps_encoding=True, on_integers=_FIRST),
    "GatherElements": OpFacts(_MOVE, keeps_encoding=True),
    "GatherND": OpFacts(_MOVE, rearranges=True, keeps_encoding=True),
    "MaxPool": OpFacts(
        _POOL, channels_first=True, keeps_encoding=True, passes_rounding=True, on_integers=_FIRST
    ),
    "GlobalMaxPool": OpFacts(_POOL, channels_first=True, keeps_encoding=True),
    "AveragePool GlobalAveragePool": OpFacts(_POOL, channels_first=True),
    "Conv ConvTranspose": OpFacts(_LINEAR, (_X, _WEIGHT, _BIAS), channels_first=True),
    "Gemm": OpFacts(_LINEAR, (_X, _WEIGHT, _BIAS)),
    "MatMul": OpFacts(_LINEAR, (_X, _WEIGHT), rearranges=True),
    "RMSNormalization": OpFacts(_NORM, rearranges=True),
    "RotaryEmbedding": OpFacts(rearranges=True),
    "LayerNormalization": OpFacts(_NORM, (_X, _GAIN, _BIAS)),
    "GroupNormalization InstanceNormalization": OpFacts(_NORM, (_X, _GAIN, _BIAS), channels_first=True),
    "BatchNormalization": OpFacts(_NORM, (_X, _GAIN, _BIAS, _SETTING, _SETTING), channels_first=True),
    "GRU LSTM": OpFacts(_RECURRENT, rearranges=True),
    "RNN": OpFacts(_RECURRENT),
    "Concat": OpFacts(on_integers=_ALL),
    "Dropout": OpFacts(_OTHER, (_X, _SETTING)),
    "Pad": OpFacts(_OTHER, (_X, _X, _SETTING), keeps_encoding=True, on_integers=(0, 2)),
    "Resize": OpFacts(
        _OTHER, (_X, _SETTING, _SETTING), channels_first=True, keeps_encoding=True, on_integers=_FIRST
    ),
    "GridSample LRN": OpFacts(channels_first=True),
    "Einsum": OpFacts(_OTHER, (_X, _WEIGHT), rearranges=True),
    "ScatterND": OpFacts(rearranges=True),
    "ReduceMax ReduceMin TopK": OpFacts(keeps_encoding=True),
    "ArgMax ArgMin CumSum ReduceL1 ReduceL2 ReduceMean ReduceSum ReduceSumSquare": OpFacts(),
    "DequantizeLinear LogSoftmax LpNormalization OneHot QuantizeLinear Softmax": OpFacts(),
    "ScatterElements Trilu": OpFacts(),
}
OPS = {op: row for ops, row in _ROWS.items() for op in ops.split()}
_UNKNOWN = OpFacts()


def facts(op: str) -> OpFacts:
    """An op without a row has plain operands, and nothing passes through it."""
    return OPS.get(op, _UNKNOWN)
