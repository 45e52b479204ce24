"""Each legacy op in PIR's terms: which slots become which operands, and what the attributes are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Attributes = dict[str, Any]


@dataclass(frozen=True)
class LegacyOp:
    """How to read a legacy op.

    operands: in PIR's order. `A|B*|@c` is the tensor in slot A, else the list in slot B, else attribute c.
    results:  the output slots, in PIR's order.
    renamed:  from legacy attribute names to PIR's.
    adjust:   changes the attributes first, where renaming is not enough.
    """

    op: str
    operands: str = "X"
    results: str = "Out"
    renamed: Mapping[str, str] = field(default_factory=dict)
    adjust: Callable[[Attributes], None] | None = None


def _exact_value(attributes: Attributes) -> None:
    """`value` is a float32; `str_value` has all the digits."""
    if text := attributes.get("str_value"):
        is_integer = str(text).lstrip("-").isdigit() and abs(int(text)) < 2**63
        attributes["value"] = int(text) if is_integer else float(text)


def _typed_values(attributes: Attributes) -> None:
    """Before Paddle 2.6 there was one list of values for each element type."""
    for kind in ("bool", "int32", "int64", "fp16", "fp32", "fp64"):
        if values := attributes.get(f"{kind}_values"):
            attributes["values"] = values


def _reduced_axes(attributes: Attributes) -> None:
    if attributes.pop("reduce_all", False):
        attributes["dim"] = attributes["axis"] = []


def _defaults(**defaults: Any) -> Callable[[Attributes], None]:
    return lambda attributes: attributes.update({**defaults, **attributes})


_UNARY = """
    abs acos acosh asin asinh assign atan atanh bitwise_not ceil celu cos cosh elu erf exp expm1 flip floor
    gelu log log10 log1p log2 log_softmax logical_not logit logsigmoid maxout p_norm pixel_shuffle
    pixel_unshuffle channel_shuffle reciprocal relu relu6 round rsqrt selu share_data sigmoid sign silu sin
    sinh softmax softplus softsign sqrt square stanh swish tan tanh tanh_shrink thresholded_relu increment
    norm moving_average_abs_max_scale fake_quantize_dequantize_abs_max
    fake_channel_wise_quantize_dequantize_abs_max
"""
_BINARY = """
    bitwise_and bitwise_or bitwise_xor bmm dot elementwise_pow equal greater_equal greater_than less_equal
    less_than logical_and logical_or logical_xor not_equal
"""
_ELEMENTWISE = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "mod": "remainder",
    "floordiv": "floor_divide",
}
_LAYOUT = {"data_layout": "data_format"}
_INTERPOLATION = "X OutSize SizeTensor* Scale"
_RANGE = "Input StartsTensor|StartsTensorList*|@starts EndsTensor|EndsTensorList*|@ends"
_TRANSPOSED = LegacyOp("conv2d_transpose", "Input Filter @output_size Bias", "Output")
_RESHAPE = LegacyOp("reshape", "X ShapeTensor*|Shape|@shape")
_UNSQUEEZE = LegacyOp("unsqueeze", "X AxesTensor|AxesTensorList*|@axes")

LEGACY_OPS: dict[str, LegacyOp] = {
    **{name: LegacyOp(name) for name in _UNARY.split()},
    **{name: LegacyOp(name, "X Y") for name in _BINARY.split()},
    **{f"elementwise_{name}": LegacyOp(op, "X Y") for name, op in _ELEMENTWISE.items()},
    **{
        f"reduce_{name}": LegacyOp(
            name, "X @dim", "Out", {"keep_dim": "keepdim", "out_dtype": "dtype"}, _reduced_axes
        )
        for name in ("all", "amax", "amin", "any", "max", "mean", "min", "prod", "sum")
    },
    **{
        f"{name}_interp_v2": LegacyOp(f"{name}_interp", _INTERPOLATION, renamed=_LAYOUT)
        for name in ("bicubic", "bilinear", "linear", "nearest", "trilinear")
    },
    **{
        f"{name}_interp": LegacyOp(f"{name}_interp", _INTERPOLATION, renamed=_LAYOUT)
        for name in ("bilinear", "nearest")
    },
    **{f"{name}_v2": LegacyOp(name) for name in ("isfinite", "isinf", "isnan")},
    **{
        name: LegacyOp(name, "Input Filter Bias", "Output")
        for name in ("conv2d", "conv3d", "depthwise_conv2d")
    },
    "addmm": LegacyOp("addmm", "Input X Y", renamed={"Alpha": "alpha", "Beta": "beta"}),
    "affine_channel": LegacyOp("affine_channel", "X Scale Bias"),
    "affine_grid": LegacyOp("affine_grid", "Theta OutputShape|@output_shape", "Output"),
    "arg_max": LegacyOp("argmax", "X @axis"),
    "arg_min": LegacyOp("argmin", "X @axis"),
    "argsort": LegacyOp("argsort", "X", "Out Indices"),
    "assign_value": LegacyOp("assign_value", "", adjust=_typed_values),
    "batch_norm": LegacyOp("batch_norm", "X Mean Variance Scale Bias", "Y", _LAYOUT),
    "brelu": LegacyOp("hardtanh"),
    "broadcast_tensors": LegacyOp("broadcast_tensors", "X*", "Out*"),
    "cast": LegacyOp("cast", renamed={"out_dtype": "dtype"}),
    "clip": LegacyOp("clip", "X Min|@min Max|@max"),
    "concat": LegacyOp("concat", "X* AxisTensor|@axis"),
    "conv2d_transpose": _TRANSPOSED,
    "cumsum": LegacyOp("cumsum", "X @axis"),
    "dequantize_linear": LegacyOp("dequantize_linear", "X Scale", "Y"),
    "depthwise_conv2d_transpose": _TRANSPOSED,
    "dropout": LegacyOp("dropout", "X Seed @dropout_prob", renamed={"dropout_implementation": "mode"}),
    "einsum": LegacyOp("einsum", "Operands*"),
    "expand": LegacyOp("tile", "X ExpandTimes|expand_times_tensor*|@expand_times"),
    "expand_as_v2": LegacyOp("expand_as", "X Y|target_tensor"),
    "expand_v2": LegacyOp("expand", "X Shape|expand_shapes_tensor*|@shape"),
    "eye": LegacyOp("eye", "@num_rows @num_columns"),
    "fake_quantize_dequantize_moving_average_abs_max": LegacyOp(
        "fake_quantize_dequantize_moving_average_abs_max", "X InScale"
    ),
    "fill_any_like": LegacyOp("full_like", "X @value"),
    "fill_constant": LegacyOp(
        "full_with_tensor", "ValueTensor|@value ShapeTensor|ShapeTensorList*|@shape", adjust=_exact_value
    ),
    "fill_constant_batch_size_like": LegacyOp("full_batch_size_like", "Input", adjust=_exact_value),
    "fill_zeros_like": LegacyOp("full_like", "X @value", adjust=_defaults(value=0)),
    "flatten2": LegacyOp("flatten2"),
    "flatten_contiguous_range": LegacyOp("flatten"),
    "gather": LegacyOp("gather", "X Index Axis|@axis"),
    "gather_nd": LegacyOp("gather_nd", "X Index"),
    "grid_sampler": LegacyOp("grid_sample", "X Grid", "Output"),
    "group_norm": LegacyOp("group_norm", "X Scale Bias", "Y", _LAYOUT),
    "hard_shrink": LegacyOp("hardshrink"),
    "hard_sigmoid": LegacyOp("hardsigmoid"),
    "hard_swish": LegacyOp("hardswish"),
    "index_put": LegacyOp("index_put", "x indices* value", "out"),
    "index_sample": LegacyOp("index_sample", "X Index"),
    "index_select": LegacyOp("index_select", "X Index", renamed={"dim": "axis"}),
    "instance_norm": LegacyOp("instance_norm", "X Scale Bias", "Y"),
    "layer_norm": LegacyOp("layer_norm", "X Scale Bias", "Y"),
    "leaky_relu": LegacyOp("leaky_relu", renamed={"alpha": "negative_slope"}),
    "linspace": LegacyOp("linspace", "Start Stop Num"),
    "logsumexp": LegacyOp("logsumexp"),
    "lookup_table_v2": LegacyOp("embedding", "Ids W"),
    "matmul": LegacyOp("matmul", "X Y", renamed={"transpose_X": "transpose_x", "transpose_Y": "transpose_y"}),
    "matmul_v2": LegacyOp("matmul", "X Y", renamed={"trans_x": "transpose_x", "trans_y": "transpose_y"}),
    "max_pool2d_with_index": LegacyOp("max_pool2d_with_index", renamed={"ksize": "kernel_size"}),
    "mean": LegacyOp("mean"),
    "meshgrid": LegacyOp("meshgrid", "X*", "Out*"),
    "mish": LegacyOp("mish", renamed={"threshold": "lambda"}),
    "mul": LegacyOp("matmul_with_flatten", "X Y"),
    "multinomial": LegacyOp("multinomial", "X @num_samples"),
    "mv": LegacyOp("mv", "X Vec"),
    "one_hot_v2": LegacyOp("one_hot", "X depth_tensor|@depth"),
    "pad": LegacyOp("pad", "X @pad_value"),
    "pad2d": LegacyOp("pad2d", "X Paddings|@paddings"),
    "pad3d": LegacyOp("pad3d", "X Paddings|@paddings", renamed={"value": "pad_value"}),
    "pool2d": LegacyOp("pool2d", "X @ksize"),
    "pool3d": LegacyOp("pool3d", "X @ksize"),
    "pow": LegacyOp("pow", "X FactorTensor", renamed={"factor": "y"}),
    "prelu": LegacyOp("prelu", "X Alpha"),
    "put_along_axis": LegacyOp(
        "put_along_axis",
        "Input Index Value",
        "Result",
        {"Axis": "axis", "Reduce": "reduce", "Include_self": "include_self"},
    ),
    "quantize_linear": LegacyOp("quantize_linear", "X Scale", "Y"),
    "range": LegacyOp("arange", "Start End Step"),
    "repeat_interleave": LegacyOp(
        "repeat_interleave_with_tensor_index", "X RepeatsTensor|@Repeats", renamed={"dim": "axis"}
    ),
    "reshape": _RESHAPE,
    "reshape2": _RESHAPE,
    "rnn": LegacyOp("rnn", "Input PreState* WeightList* SequenceLength", "Out DropoutState State*"),
    "roll": LegacyOp("roll", "X ShiftsTensor|@shifts"),
    "scale": LegacyOp("scale", "X ScaleTensor|@scale BiasTensor"),
    "scatter": LegacyOp("scatter", "X Ids Updates"),
    "scatter_nd_add": LegacyOp("scatter_nd_add", "X Index Updates"),
    "set_value": LegacyOp(
        "set_value_with_tensor",
        "Input ValueTensor StartsTensorList*|@starts EndsTensorList*|@ends StepsTensorList*|@steps",
        adjust=_typed_values,
    ),
    "shape": LegacyOp("shape", "Input"),
    "shuffle_channel": LegacyOp("shuffle_channel"),
    "size": LegacyOp("numel", "Input"),
    "slice": LegacyOp("slice", _RANGE),
    "softshrink": LegacyOp("softshrink", renamed={"lambda": "threshold"}),
    "split": LegacyOp("split", "X SectionsTensorList*|@sections AxisTensor|@axis", "Out*"),
    "squeeze": LegacyOp("squeeze", "X @axes"),
    "squeeze2": LegacyOp("squeeze", "X @axes"),
    "stack": LegacyOp("stack", "X*", "Y"),
    "strided_slice": LegacyOp("strided_slice", f"{_RANGE} StridesTensor|StridesTensorList*|@strides"),
    "sum": LegacyOp("add_n", "X*"),
    "sync_batch_norm": LegacyOp("batch_norm", "X Mean Variance Scale Bias", "Y", _LAYOUT),
    "take_along_axis": LegacyOp("take_along_axis", "Input Index", "Result", {"Axis": "axis"}),
    "tile": LegacyOp("tile", "X RepeatTimes|repeat_times_tensor*|@repeat_times"),
    "top_k": LegacyOp("topk", "X K|@k", "Out Indices"),
    "top_k_v2": LegacyOp("topk", "X K|@k", "Out Indices"),
    "transpose": LegacyOp("transpose", renamed={"axis": "perm"}),
    "transpose2": LegacyOp("transpose", renamed={"axis": "perm"}),
    "tril_triu": LegacyOp("tril"),
    "unbind": LegacyOp("unbind", results="Out*"),
    "unfold": LegacyOp("unfold", results="Y"),
    "unsqueeze": _UNSQUEEZE,
    "unsqueeze2": _UNSQUEEZE,
    "unstack": LegacyOp("unbind", results="Y*"),
    "where": LegacyOp("where", "Condition X Y"),
    "deformable_conv": LegacyOp("deformable_conv", "Input Offset Filter Mask", "Output"),
    "deformable_conv_v1": LegacyOp("deformable_conv", "Input Offset Filter", "Output"),
    "masked_select": LegacyOp("masked_select", "X Mask", "Y"),
    "matrix_nms": LegacyOp("matrix_nms", "BBoxes Scores", "Out Index RoisNum"),
    "multiclass_nms": LegacyOp("multiclass_nms3", "BBoxes Scores"),
    "multiclass_nms3": LegacyOp("multiclass_nms3", "BBoxes Scores RoisNum", "Out Index NmsRoisNum"),
    "nms": LegacyOp("nms", "Boxes", "KeepBoxesIdxs", {"iou_threshold": "threshold"}),
    "select_input": LegacyOp("select_input", "X* Mask"),
    "where_index": LegacyOp("nonzero", "Condition"),
    "yolo_box": LegacyOp("yolo_box", "X ImgSize", "Boxes Scores"),
}
