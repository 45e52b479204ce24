"""Neighbouring ops that HTP's compiler rewrites together, wrongly."""

import math

from htpforge.qnn.checks import LAYERS
from htpforge.qnn.graph import DataType, Node, Tensor
from htpforge.qnn.lowering.around import RECODINGS, Around, Rule, is_relu
from htpforge.qnn.lowering.layouts import TILE_ROWS, may_be_folded
from htpforge.qnn.lowering.ops.activations import SIGMOID
from htpforge.qnn.lowering.speedups.splice import does, integers


def _added_back(around: Around, node: Node, name: str) -> bool:
    """The compiler takes (a - x) + x for something else."""
    maker = around.maker(name, RECODINGS)
    if maker is None or not (does(node, "Add") and does(maker, "Sub")):
        return False
    return around.origin(maker.inputs[1]) in {around.origin(other) for other in node.inputs}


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


def _merged_without_a_kernel(around: Around, node: Node, name: str) -> bool:
    """The compiler merges these with the op before, and then finds no kernel."""
    if node.type == "ReduceMin":
        return around.made_by(name) == "GroupNorm" and around.tensors[name].dtype is DataType.FLOAT_16
    if node.type == "SpaceToDepth":
        return around.made_by(name) == "Softmax"
    return does(node, "Max", "Min") and around.made_by(name, RECODINGS) == "CumulativeSum"


def _leaky_after_a_batch_of_volumes(around: Around, node: Node, name: str) -> bool:
    """At 8 bits, the compiler takes one slope into the convolution, and then finds no way to split that."""
    maker = around.maker(name) if node.type == "Prelu" else None
    if maker is None or maker.type != "Conv3d" or around.tensors[name].dtype.bits != 8:
        return False
    return around.tensors[maker.outputs[0]].shape[0] > 1 and _has_a_number(around, node)


def _shifted_after_a_running_sum(around: Around, node: Node, name: str) -> bool:
    """In fp16, the compiler makes a layer of that, and takes a constant along any axis for its bias."""
    if around.tensors[name].dtype is not DataType.FLOAT_16 or not does(node, "Add", "Sub"):
        return False
    return _has_many_numbers(around, node) and around.made_by(name, ("Transpose",)) == "CumulativeSum"


def _shifted_before_a_product(around: Around, node: Node, name: str) -> bool:
    """At 8 bits, the compiler loses a number that is added to the left factor, also before a scaling, or
    before a factor for each channel of a single row."""
    maker = around.maker(name)
    if maker is None or node.type == "Reshape" or around.tensors[name].dtype.bits != 8:
        return False
    if not (does(maker, "Add", "Sub") and _has_a_number(around, maker)):
        return False
    is_row = around.tensors[name].shape[-3:-2] in [(), (1,)]
    scales_a_row = is_row and does(node, "Mul") and _has_many_numbers(around, node)
    return scales_a_row or _multiplies(around, node, name)


def _has_many_numbers(around: Around, node: Node) -> bool:
    return any((data := around.tensors[name].data) is not None and data.size > 1 for name in node.inputs)


def _has_a_number(around: Around, node: Node) -> bool:
    return any((data := around.tensors[name].data) is not None and data.size == 1 for name in node.inputs)


def _multiplies(around: Around, node: Node, name: str) -> bool:
    """Whether the node takes the tensor as a left factor, or passes it on to one that does."""
    if node.type == "Reshape" or is_relu(node) or (does(node, "Mul", "Div") and _has_a_number(around, node)):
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
    """The compiler makes one op of x * sigmoid(x). At 16 bits and past 8 rows, it can write over others. It
    is also wrong on folded rows."""
    tensor = around.tensors[name]
    if node.type != "ElementWiseNeuron" or tensor.dtype is not DataType.UFIXED_POINT_16:
        return False
    is_swish = integers(node, "operation") == SIGMOID and any(does(x, "Mul") for x in around.readers(name))
    is_tall = len(tensor.shape) == 4 and tensor.shape[1] > TILE_ROWS
    return is_swish and (is_tall or may_be_folded(tensor.shape))


def _reshaped_for_an_outer_product(around: Around, node: Node, name: str) -> bool:
    """The compiler rewrites a product with its factors' Reshapes, wrongly if both factors are broadcast."""
    if not (around.is_reshaped(name) and does(node, "Mul")):
        return False
    size = math.prod(around.tensors[node.outputs[0]].shape)
    return all(math.prod(around.tensors[each].shape) < size for each in node.inputs)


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


def _gathered_from_a_column(around: Around, node: Node, name: str) -> bool:
    """In fp16, a convolution's rows are misread if each has one pixel."""
    if node.type != "Reshape" or around.tensors[name].dtype is not DataType.FLOAT_16:
        return False
    maker = around.maker_before_relus(name) if "Gather" in around.read_by(node) else None
    return bool(maker and maker.type in LAYERS and around.tensors[maker.outputs[0]].shape[2:-1] == (1,))


def _is_short(tensor: Tensor) -> bool:
    """The compiler has rewrites of its own for 8 or 16 rows of 16-bit values."""
    return tensor.dtype is DataType.UFIXED_POINT_16 and tensor.shape[-2:-1] in [(8,), (16,)]


def _chosen_after_a_sum(around: Around, node: Node, name: str) -> bool:
    """It compiles and fails to run. The sum may have been scaled."""
    maker = around.maker(name) if node.type == "ElementWiseSelect" else None
    return maker is not None and does(maker, "Add", "Mul") and _is_short(around.tensors[name])


def _short_batch_reshaped(around: Around, node: Node, name: str) -> bool:
    """A product or a Transpose may not compile. A rescaled sum loses the clamp that its encoding gave it."""
    tensor = around.tensors[name]
    if node.type != "Reshape" or len(tensor.shape) != 4 or tensor.shape[0] == 1 or not _is_short(tensor):
        return False
    before = around.maker(name, ("Convert",))
    is_rescaled_sum = around.made_by(name) == "Convert" and before is not None and does(before, "Add")
    return is_rescaled_sum or around.made_by(name) in ("MatMul", "Transpose")


def _sloped_after_a_relu(around: Around, node: Node, name: str) -> bool:
    """The slope gets a layer's result before its encoding has cut that off, and could turn it positive."""
    if node.type != "Prelu" or around.made_by(name) not in LAYERS:
        return False
    source, slopes = (around.tensors[each].encoding for each in node.inputs)
    return bool(source and slopes and source.zero == 0 < slopes.zero)


def _heads_after_a_layer(around: Around, node: Node, name: str) -> bool:
    """In fp16, the compiler can move the bias past a Reshape that parts the channels, and then fails."""
    tensor, shape, layer = around.tensors[name], around.tensors[node.outputs[0]].shape, around.maker(name)
    if node.type != "Reshape" or tensor.dtype is not DataType.FLOAT_16 or layer is None:
        return False
    is_merged = len(around.tensors[around.origin(layer.inputs[0])].shape) == 4 and shape[0] > 1
    is_touchy = layer.type == "Conv2d" or (layer.type == "FullyConnected" and is_merged)
    return is_touchy and len(shape) >= 4 and 1 < shape[-1] < tensor.shape[-1]


RULES: list[Rule] = [
    _added_back,
    _rows_into_squares,
    _swish_over_tiles,
    _reshaped_for_an_outer_product,
    _shifted_after_a_transposed,
    _rescaled_before_a_layer,
    _thinned_after_a_convolution,
    _strided_over_an_input,
    _columns_taken_for_channels,
    _chosen_after_a_sum,
    _short_batch_reshaped,
    _stood_on_end,
    _gathered_from_a_column,
    _layer_after_a_depthwise_transposed,
    _merged_without_a_kernel,
    _leaky_after_a_batch_of_volumes,
    _shifted_after_a_running_sum,
    _shifted_before_a_product,
    _clamped_before_a_softmax,
    _blocks_joined,
    _sloped_after_a_relu,
    _heads_after_a_layer,
]
