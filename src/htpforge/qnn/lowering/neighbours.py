"""Neighbouring ops that HTP's compiler rewrites together, wrongly."""

import math
from collections import defaultdict
from collections.abc import Callable

from htpforge.qnn.checks import LAYERS
from htpforge.qnn.graph import DataType, Graph, Node, Scalar, Tensor
from htpforge.qnn.lowering.ops.activations import CLIP, RELU, SIGMOID
from htpforge.qnn.lowering.speedups.splice import does, integers

_RECODINGS = ("Convert", "Transpose")
_CUTS = ("Split", "StridedSlice")


class Around:
    """Reshapes are looked through, as the compiler does."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = graph.tensors
        self._makers = {name: node for node in graph.nodes for name in node.outputs}
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._readers[name].append(node)

    def maker(self, name: str, through: tuple[str, ...] = ()) -> Node | None:
        while (node := self._makers.get(name)) and node.type in ("Reshape", *through):
            name = node.inputs[0]
        return node

    def maker_before_relus(self, name: str) -> Node | None:
        while (node := self.maker(name)) and _is_relu(node):
            name = node.inputs[0]
        return node

    def origin(self, name: str) -> str:
        while (node := self._makers.get(name)) and node.type in ("Reshape", *_RECODINGS):
            name = node.inputs[0]
        return name

    def made_by(self, name: str, through: tuple[str, ...] = ()) -> str:
        return node.type if (node := self.maker(name, through)) else ""

    def readers(self, name: str) -> list[Node]:
        return self._readers[name]

    def read_by(self, node: Node, through: tuple[str, ...] = ()) -> set[str]:
        found = set()
        for reader in (reader for name in node.outputs for reader in self._readers[name]):
            found |= self.read_by(reader, through) if reader.type in ("Reshape", *through) else {reader.type}
        return found


def _cut_between_joins(around: Around, node: Node, name: str) -> bool:
    """As in a roll over two axes. The compiler mixes up the parts, fails, or writes over other tensors."""
    maker = around.maker_before_relus(name)
    is_joined = maker is not None and maker.type in ("Concat", "Pad")
    return node.type in _CUTS and is_joined and "Concat" in around.read_by(node, _CUTS)


def _is_relu(node: Node) -> bool:
    """Quantized, the compiler leaves these to the encodings."""
    codes = [Scalar(DataType.UINT_32, code) for code in (RELU, CLIP)]
    return node.type == "Convert" or (node.type == "ElementWiseNeuron" and node.params["operation"] in codes)


def _added_back(around: Around, node: Node, name: str) -> bool:
    """The compiler takes (a - x) + x for something else."""
    maker = around.maker(name, _RECODINGS)
    if maker is None or not (does(node, "Add") and does(maker, "Sub")):
        return False
    return around.origin(maker.inputs[1]) in {around.origin(other) for other in node.inputs}


def _cut_then_padded(around: Around, node: Node, name: str) -> bool:
    """A cut moves no data, so what it left out would be read as the padding."""
    maker = around.maker(name)
    if maker is None or maker.type not in _CUTS or name != node.inputs[0]:
        return False
    is_spatial = around.tensors[maker.inputs[0]].shape[:-1] != around.tensors[maker.outputs[0]].shape[:-1]
    return is_spatial and _pads(node)


def _padded_then_transposed(around: Around, node: Node, name: str) -> bool:
    """The compiler merges the two paddings, whatever value the first one has."""
    return node.type == "TransposeConv2d" and name == node.inputs[0] and around.made_by(name) == "Pad"


def _shifted_after_a_transposed(around: Around, node: Node, name: str) -> bool:
    """The compiler takes a value for each channel for a bias: at the wrong scale, or on v68 not at all."""
    others = [around.tensors[other] for other in node.inputs if other != name]
    is_shift = does(node, "Add") and any(
        (size := math.prod(x.shape)) > 1 and (x.data is not None or size == x.shape[-1]) for x in others
    )
    return is_shift and around.made_by(name) == "TransposeConv2d"


def _layer_after_a_depthwise_transposed(around: Around, node: Node, name: str) -> bool:
    """If the first is padded and gives several channels for each, the second is wrong."""
    maker = around.maker_before_relus(name)
    if maker is None or maker.type != "TransposeConv2d" or name != node.inputs[0]:
        return False
    inputs, multiplier = around.tensors[maker.inputs[1]].shape[2:]
    is_depthwise = integers(maker, "group") == inputs > 1
    return is_depthwise and multiplier > 1 and (node.type in LAYERS or node.type.startswith("Pool"))


def _extreme_after(around: Around, node: Node, name: str) -> bool:
    """The compiler merges these with the op before, and then finds no kernel."""
    if node.type == "ReduceMin":
        return around.made_by(name) == "GroupNorm" and around.tensors[name].dtype is DataType.FLOAT_16
    return does(node, "Max", "Min") and around.made_by(name, _RECODINGS) == "CumulativeSum"


def _shifted_before_a_product(around: Around, node: Node, name: str) -> bool:
    """At 8 bits, the compiler loses a number that is added to the left factor, also before a scaling."""
    maker = around.maker(name)
    if maker is None or node.type == "Reshape" or around.tensors[name].dtype.bits != 8:
        return False
    return does(maker, "Add", "Sub") and _has_a_number(around, maker) and _multiplies(around, node, name)


def _has_a_number(around: Around, node: Node) -> bool:
    return any((data := around.tensors[name].data) is not None and data.size == 1 for name in node.inputs)


def _multiplies(around: Around, node: Node, name: str) -> bool:
    """Whether the node takes the tensor as a left factor, or passes it on to one that does."""
    if node.type == "Reshape" or _is_relu(node) or (does(node, "Mul", "Div") and _has_a_number(around, node)):
        return any(_multiplies(around, reader, node.outputs[0]) for reader in around.readers(node.outputs[0]))
    return node.type in ("MatMul", "FullyConnected") and name == node.inputs[0]


def _clamped_before_a_softmax(around: Around, node: Node, name: str) -> bool:
    """The compiler takes the logits' scale into the Softmax, and drops a Relu or Clip that lies between."""
    scaling = around.maker_before_relus(name) if node.type == "Softmax" else None
    if scaling is None or not (does(scaling, "Mul") and _has_a_number(around, scaling)):
        return False
    factors = [around.tensors[each].encoding for each in scaling.inputs]
    if not ((result := around.tensors[scaling.outputs[0]].encoding) and factors[0] and factors[1]):
        return False
    is_cut = result.zero == 0 or result.range[1] < 0.8 * factors[0].range[1] * factors[1].range[1]
    return is_cut or around.made_by(name, ("Convert",)) == "ElementWiseNeuron"


def _blocks_joined(around: Around, node: Node, name: str) -> bool:
    """In fp16, the compiler makes one op of several DepthToSpace ops, and can mix up their channels."""
    is_join = node.type == "Concat" and len(node.inputs) > 2
    is_half = around.tensors[name].dtype is DataType.FLOAT_16
    return is_join and is_half and all(around.made_by(part) == "DepthToSpace" for part in node.inputs)


def _rows_into_squares(around: Around, node: Node, name: str) -> bool:
    """At rank 5, if the last two sizes are equal, the compiler mixes up a layer's rows and columns."""
    shape, maker = around.tensors[node.outputs[0]].shape, around.maker_before_relus(name)
    is_product = maker is not None and maker.type in ("FullyConnected", "MatMul")
    return node.type == "Reshape" and len(shape) == 5 and shape[3] == shape[4] and is_product


def _swish_over_tiles(around: Around, node: Node, name: str) -> bool:
    """The compiler makes one op of x * sigmoid(x). At 16 bits and past 8 rows, it can write over others."""
    tensor = around.tensors[name]
    is_sigmoid = node.type == "ElementWiseNeuron" and node.params["operation"] == Scalar(
        DataType.UINT_32, SIGMOID
    )
    rows = tensor.shape[1] if len(tensor.shape) == 4 and tensor.dtype is DataType.UFIXED_POINT_16 else 0
    return is_sigmoid and rows > 8 and any(does(x, "Mul") for x in around.readers(name))


def _padded_then_reduced(around: Around, node: Node, name: str) -> bool:
    """After a Resize, the reduction would read other values than the padding."""
    return node.type.startswith("Reduce") and around.made_by(name) == "Pad"


def _pads(node: Node) -> bool:
    amounts = node.params.get("pad_amount")
    is_padded = isinstance(amounts, Tensor) and amounts.data is not None and bool(amounts.data.any())
    return is_padded or node.type == "TransposeConv2d"


def _rescaled_before_a_layer(around: Around, node: Node, name: str) -> bool:
    """The compiler folds the Convert into the layer, and then takes the bias to have the old scale."""
    maker = around.maker(name, ("Transpose",))
    if maker is None or maker.type != "Convert" or node.type not in LAYERS or name != node.inputs[0]:
        return False
    return around.tensors[maker.inputs[0]].dtype is around.tensors[name].dtype


def _thinned_after_a_convolution(around: Around, node: Node, name: str) -> bool:
    """The compiler makes strides of the steps, even strides that its kernel gets wrong."""
    ranges = node.params.get("ranges")
    has_steps = isinstance(ranges, Tensor) and ranges.data is not None and (ranges.data[:, 2] > 1).any()
    return bool(has_steps) and around.made_by(name) == "DepthWiseConv2d"


def _normalized_with_a_constant(around: Around, node: Node, name: str) -> bool:
    """The compiler finds no kernel for the constant part."""
    maker = around.maker(name)
    is_joined = maker is not None and maker.type == "Concat" and node.type == "InstanceNorm"
    return bool(is_joined and maker and any(around.tensors[part].data is not None for part in maker.inputs))


def _window_over_a_seam(around: Around, node: Node, name: str) -> bool:
    """A join moves no data, and a window over the seam between two sets of rows reads past the first."""
    is_convolution = node.type in LAYERS and node.type != "FullyConnected"
    has_window = is_convolution and (
        around.tensors[node.inputs[1]].shape[:2] != (1, 1)
        or max(integers(node, "stride")) > 1
        or around.made_by(name) == "StridedSlice"
    )
    return (has_window or node.type == "Batchnorm") and name == node.inputs[0] and _has_seam(around, name)


def _has_seam(around: Around, name: str) -> bool:
    maker = around.maker(name, _CUTS)
    if maker is None or not (maker.type == "Concat" or _is_relu(maker)):
        return False
    channels = Scalar(DataType.UINT_32, len(around.tensors[maker.outputs[0]].shape) - 1)
    is_spatial = maker.type == "Concat" and maker.params["axis"] != channels
    return is_spatial or any(_has_seam(around, part) for part in maker.inputs)


def _strided_over_an_input(around: Around, node: Node, name: str) -> bool:
    """With over 16 channels it compiles, and at some heights is wrong or fails to run."""
    if node.type != "Conv2d" or name != node.inputs[0] or around.maker(name):
        return False
    return around.tensors[name].shape[-1] > 16 and integers(node, "stride") == [2, 2]


def _columns_taken_for_channels(around: Around, node: Node, name: str) -> bool:
    """Before a GroupNorm, a constant for each column is misread if there are as many as channels."""
    maker = around.maker(name)
    if node.type != "GroupNorm" or maker is None or maker.type != "ElementWiseBinary":
        return False
    operands, channels = [around.tensors[each] for each in maker.inputs], around.tensors[name].shape[-1]
    return any(x.data is not None and x.data.size == channels != x.shape[-1] for x in operands)


def _stood_on_end(around: Around, node: Node, name: str) -> bool:
    """A convolution's one line of one channel is mixed up if a Reshape turns a row into a column, or back."""
    before, after = around.tensors[name].shape, around.tensors[node.outputs[0]].shape
    if node.type != "Reshape" or around.made_by(name) not in LAYERS or len(before) != 4:
        return False
    is_line = before[3] == 1 < max(before) and 1 in before[1:3]
    return is_line and after[-1] == 1 and (1, 1, *after)[-3:] != before[1:]


def _chosen_after_a_sum(around: Around, node: Node, name: str) -> bool:
    """At 16 bits, and with 8 or 16 rows, it compiles and fails to run. The sum may have been scaled."""
    maker, tensor = around.maker(name), around.tensors[name]
    is_short = tensor.shape[-2:-1] in [(8,), (16,)]
    is_wide_sum = maker is not None and does(maker, "Add", "Mul") and tensor.dtype is DataType.UFIXED_POINT_16
    return node.type == "ElementWiseSelect" and is_wide_sum and is_short


RULES: list[Callable[[Around, Node, str], bool]] = [
    _cut_between_joins,
    _added_back,
    _cut_then_padded,
    _padded_then_transposed,
    _padded_then_reduced,
    _rows_into_squares,
    _swish_over_tiles,
    _shifted_after_a_transposed,
    _rescaled_before_a_layer,
    _thinned_after_a_convolution,
    _normalized_with_a_constant,
    _window_over_a_seam,
    _strided_over_an_input,
    _columns_taken_for_channels,
    _chosen_after_a_sum,
    _stood_on_end,
    _layer_after_a_depthwise_transposed,
    _extreme_after,
    _shifted_before_a_product,
    _clamped_before_a_softmax,
    _blocks_joined,
]
"""Each says whether a node must not read one of its inputs directly."""
