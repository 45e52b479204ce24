"""Cuts, pads and joins, and the ops that misread them.

HTP keeps tensors in tiles, and these three move no data where they can help it. Their results then start
inside a tile, or have other values beside them, which not every kernel allows for.
"""

import math

import numpy as np

from htpforge.qnn.checks import LAYERS
from htpforge.qnn.graph import DataType, Node, Scalar, Tensor
from htpforge.qnn.lowering.around import CUTS, Around, Rule
from htpforge.qnn.lowering.layouts import TILE_CHANNELS, TILE_ROWS
from htpforge.qnn.lowering.speedups.splice import does, integers

_TILE = np.array([1, TILE_ROWS, 8, TILE_CHANNELS])


def _cut_between_joins(around: Around, node: Node, name: str) -> bool:
    """As in a roll over two axes. The compiler mixes up the parts, fails, or writes over other tensors."""
    maker = around.maker_before_relus(name)
    is_joined = maker is not None and maker.type in ("Concat", "Pad")
    return node.type in CUTS and is_joined and "Concat" in around.read_by(node, CUTS)


def _padded_then_transposed(around: Around, node: Node, name: str) -> bool:
    """The compiler merges the two paddings, whatever value the first one has."""
    return node.type == "TransposeConv2d" and name == node.inputs[0] and around.made_by(name) == "Pad"


def _transposed_then_padded(around: Around, node: Node, name: str) -> bool:
    """The border would hold what the layer's own padding cut off. So would that of a strided layer."""
    maker = around.maker_before_relus(name)
    is_strided = node.type == "Conv2d" and max(integers(node, "stride")) > 1 and _pads(node)
    return (node.type == "Pad" or is_strided) and maker is not None and maker.type == "TransposeConv2d"


def _padded_then_reduced(around: Around, node: Node, name: str) -> bool:
    """After a Resize, the reduction would read other values than the padding."""
    return node.type.startswith("Reduce") and around.made_by(name, CUTS) == "Pad"


def _rows_cut_after_a_mean(around: Around, node: Node, name: str) -> bool:
    """A few rows of a quantized pool would be read from the wrong place."""
    maker = around.maker_before_relus(name) if node.type in CUTS else None
    if maker is None or maker.type != "PoolAvg2d":
        return False
    return around.tensors[name].shape[:-2] != around.tensors[node.outputs[0]].shape[:-2]


def _normalized_with_a_constant(around: Around, node: Node, name: str) -> bool:
    """The compiler finds no kernel for the constant part."""
    maker = around.maker(name)
    is_joined = maker is not None and maker.type == "Concat" and node.type == "InstanceNorm"
    return bool(is_joined and maker and any(around.tensors[part].data is not None for part in maker.inputs))


def _window_over_a_seam(around: Around, node: Node, name: str) -> bool:
    """A join moves no data, and a window over the seam between two sets of rows reads past the first."""
    is_convolution = node.type in LAYERS and node.type != "FullyConnected"
    has_window = is_convolution and (_has_window(around, node) or around.made_by(name) == "StridedSlice")
    is_touchy = (has_window and name == node.inputs[0]) or _scales_channels(around, node)
    return is_touchy and _has_seam(around, name)


def _has_seam(around: Around, name: str) -> bool:
    return any(_joins_rows(around, maker) for maker in around.moves_behind(name).values())


def _joins_rows(around: Around, node: Node) -> bool:
    """Or anything else but channels."""
    return node.type == "Concat" and integers(node, "axis") < len(around.tensors[node.outputs[0]].shape) - 1


def _pads(node: Node) -> bool:
    amounts = node.params.get("pad_amount")
    is_padded = isinstance(amounts, Tensor) and amounts.data is not None and bool(amounts.data.any())
    return is_padded or node.type == "TransposeConv2d"


def _start(around: Around, cut: Node, part: str) -> np.ndarray:
    """Where the part starts: batch, row, column and channel."""
    start = np.zeros(4 + len(around.tensors[part].shape), int)
    if cut.type == "Split":
        start[4 + integers(cut, "axis")] = [0, *integers(cut, "split_index")][cut.outputs.index(part)]
    else:
        start[4:] = np.array(integers(cut, "ranges"))[:, 0]
    return start[-4:]


def _has_window(around: Around, node: Node) -> bool:
    if node.type in LAYERS - {"FullyConnected"}:
        return around.tensors[node.inputs[1]].shape[:2] != (1, 1) or max(integers(node, "stride")) > 1
    return node.type.startswith("Pool")


def _scales_channels(around: Around, node: Node) -> bool:
    """The compiler makes a depthwise layer of that."""
    factors = [x for x in map(around.tensors.__getitem__, node.inputs) if x.data is not None]
    is_row = any(1 < x.shape[-1] == math.prod(x.shape) and x.dtype.bits == 8 for x in factors)
    return node.type == "Batchnorm" or (does(node, "Mul") and is_row)


def _window_on_a_cut(around: Around, node: Node, name: str) -> bool:
    """What the cut left out would be read as the padding, or in the place of the first rows or channels."""
    has_window = name == node.inputs[0] and (_has_window(around, node) or _pads(node))
    if not (has_window or _scales_channels(around, node)):
        return False
    is_strided = node.type == "Conv2d" and max(integers(node, "stride")) > 1
    is_dense = node.type == "Conv2d" and not is_strided
    for part, cut in around.moves_behind(name).items():
        if cut.type not in CUTS:
            continue
        *rows, channel = _start(around, cut, part) % _TILE
        is_spatial = around.tensors[cut.inputs[0]].shape[:-1] != around.tensors[cut.outputs[0]].shape[:-1]
        if any(rows) or (is_spatial and (_pads(node) or is_strided)):
            return True
        if channel and cut.type == "Split" and not is_dense:
            return True
    return False


def _starts_inside_a_tile(around: Around, name: str) -> bool:
    for part, move in around.moves_behind(
        name, also=("Pad", "ElementWiseNeuron", "ElementWiseUnary")
    ).items():
        if move.type in CUTS and any((_start(around, move, part) % _TILE)[:-1]):
            return True
        if move.type == "Pad" and any(before for before, _ in integers(move, "pad_amount")):
            return True
        if _joins_rows(around, move):
            return True
    return False


def _sum_inside_tiles(around: Around, node: Node, name: str) -> bool:
    """In fp16, a sum is wrong if both of its terms start inside a tile."""
    is_half_sum = does(node, "Add") and around.tensors[name].dtype is DataType.FLOAT_16
    return (
        is_half_sum and name == node.inputs[0] and all(_starts_inside_a_tile(around, x) for x in node.inputs)
    )


def _border_beside_a_cut(around: Around, node: Node, name: str) -> bool:
    """The compiler takes a constant for padding, and reads there what a cut left out, or misplaces a Pad."""
    maker = around.maker_before_relus(name)
    if node.type != "Concat" or maker is None or maker.type not in (*CUTS, "Pad"):
        return False
    return any(around.tensors[part].data is not None for part in node.inputs)


def _window_on_a_pad(around: Around, node: Node, name: str) -> bool:
    """The compiler adds the border to the reader's own, which a pool leaves out and a layer may not bear."""
    pad = around.maker_before_relus(name)
    if pad is None or pad.type != "Pad" or name != node.inputs[0]:
        return False
    amounts = np.array(integers(pad, "pad_amount"))
    if node.type in ("Conv2d", "DepthWiseConv2d") and len(amounts) in (3, 4):
        sides = amounts[1:3] if len(amounts) == 4 else np.array([[0, 0], amounts[1]])
        reach = (np.array(around.tensors[node.inputs[1]].shape[:2]) - 1) * integers(node, "dilation")
        is_too_wide = bool((sides + integers(node, "pad_amount") > reach[:, None]).any())
        loses_value = _pads(node) or max(integers(node, "stride")) > 2
        return is_too_wide or (loses_value and not _is_of_zeros(around, pad))
    return node.type == "Pad" or (node.type.startswith("Pool") and (_pads(node) or bool(amounts[:, 0].any())))


def _is_of_zeros(around: Around, pad: Node) -> bool:
    value, encoding = pad.params.get("pad_constant_value"), around.tensors[pad.outputs[0]].encoding
    return not isinstance(value, Scalar) or value.value == (encoding.zero if encoding else 0)


def _pad_joined_for_a_window(around: Around, node: Node, name: str) -> bool:
    """Behind a join, the border is still taken for the window's own, and the binary can crash."""
    return (
        node.type == "Concat" and around.made_by(name) == "Pad" and "DepthWiseConv2d" in around.read_by(node)
    )


def _padded_row(around: Around, node: Node, name: str) -> bool:
    """At 16 bits, the compiler finds no way to move one row that starts with a border."""
    pad, tensor = around.maker(name), around.tensors[name]
    if pad is None or pad.type != "Pad" or tensor.dtype is not DataType.UFIXED_POINT_16:
        return False
    shape = around.tensors[pad.inputs[0]].shape
    is_row = shape[1] == 1 if len(shape) == 4 else node.type in ("MatMul", "FullyConnected")
    is_folded = is_row and len(shape) > 1 and shape[-2] % 8 == 0
    return is_folded and integers(pad, "pad_amount")[-2][0] > 0 and not _has_window(around, node)


def _normalized_after_a_join(around: Around, node: Node, name: str) -> bool:
    """Quantized, the statistics take in the unused end of a tile. A grouped layer ends in a join too."""
    maker = around.maker_before_relus(name) if node.type in ("GroupNorm", "InstanceNorm") else None
    if maker is None or not around.tensors[name].encoding:
        return False
    channels = around.tensors[maker.outputs[0]].shape[-1]
    if maker.type == "Concat":
        widths = [around.tensors[part].shape[-1] for part in maker.inputs]
    elif maker.type in (*CUTS, "Pad", "InstanceNorm"):
        widths = [channels]
    elif maker.type == "DepthWiseConv2d":
        widths = [channels] * (around.tensors[maker.inputs[1]].dtype.bits == 16)
    else:
        groups = integers(maker, "group") if maker.type in LAYERS and "group" in maker.params else 1
        widths = [channels // groups] * (groups > 1)
    return any(width % _TILE[-1] for width in widths)


def _joined_after_a_norm(around: Around, node: Node, name: str) -> bool:
    """LayerNorm leaves rubbish at the unused end of a tile, where the next part's channels go."""
    shape = around.tensors[name].shape
    if node.type != "Concat" or integers(node, "axis") != len(shape) - 1 or name == node.inputs[-1]:
        return False
    return around.made_by(name, ("Convert",)) == "LayerNorm" and bool(shape[-1] % _TILE[-1])


def _joined_after_many_products(around: Around, node: Node, name: str) -> bool:
    """From eight heads on, a MatMul's columns are mixed up in a join, or that does not compile."""
    maker = around.maker_before_relus(name, CUTS) if node.type == "Concat" else None
    if maker is None or maker.type != "MatMul":
        return False
    return math.prod(around.tensors[maker.outputs[0]].shape[:-2]) >= TILE_ROWS


RULES: list[Rule] = [
    _cut_between_joins,
    _padded_then_transposed,
    _transposed_then_padded,
    _padded_then_reduced,
    _rows_cut_after_a_mean,
    _normalized_with_a_constant,
    _window_over_a_seam,
    _window_on_a_cut,
    _sum_inside_tiles,
    _border_beside_a_cut,
    _window_on_a_pad,
    _pad_joined_for_a_window,
    _padded_row,
    _normalized_after_a_join,
    _joined_after_a_norm,
    _joined_after_many_products,
]
