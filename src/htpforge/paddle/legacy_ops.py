"""Each legacy op as its PIR twin: which slots become which operands, and what the attributes are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Attributes = dict[str, Any]


@dataclass(frozen=True)
class Twin:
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
_TRANSPOSED = Twin("conv2d_transpose", "Input Filter @output_size Bias", "Output")
_RESHAPE = Twin("reshape", "X ShapeTensor*|Shape|@shape")
_UNSQUEEZE = Twin("unsqueeze", "X AxesTensor|AxesTensorList*|@axes")

TWINS: dict[str, Twin] = {
    **{name: Twin(name) for name in _UNARY.split()},
    **{name: Twin(name, "X Y") for name in _BINARY.split()},
    **{f"elementwise_{name}": Twin(op, "X Y") for name, op in _ELEMENTWISE.items()},
    **{
        f"reduce_{name}": Twin(
            name, "X @dim", "Out", {"keep_dim": "keepdim", "out_dtype": "dtype"}, _reduced_axes
        )
        for name in ("all", "amax", "amin", "any", "max", "mean", "min", "prod", "sum")
    },
    **{
        f"{name}_interp_v2": Twin(f"{name}_interp", _INTERPOLATION, renamed=_LAYOUT)
        for name in ("bicubic", "bilinear", "linear", "nearest", "trilinear")
    },
    **{
        f"{name}_interp": Twin(f"{name}_interp", _INTERPOLATION, renamed=_LAYOUT)
        for name in ("bilinear", "nearest")
    },
    **{f"{name}_v2": Twin(name) for name in ("isfinite", "isinf", "isnan")},
    **{name: Twin(name, "Input Filter Bias", "Output") for name in ("conv2d", "conv3d", "depthwise_conv2d")},
    "addmm": Twin("addmm", "Input X Y", renamed={"Alpha": "alpha", "Beta": "beta"}),
    "affine_channel": Twin("affine_channel", "X Scale Bias"),
    "affine_grid": Twin("affine_grid", "Theta OutputShape|@output_shape", "Output"),
    "arg_max": Twin("argmax", "X @axis"),
    "arg_min": Twin("argmin", "X @axis"),
    "argsort": Twin("argsort", "X", "Out Indices"),
    "assign_value": Twin("assign_value", "", adjust=_typed_values),
    "batch_norm": Twin("batch_norm", "X Mean Variance Scale Bias", "Y", _LAYOUT),
    "brelu": Twin("hardtanh"),
    "broadcast_tensors": Twin("broadcast_tensors", "X*", "Out*"),
    "cast": Twin("cast", renamed={"out_dtype": "dtype"}),
    "clip": Twin("clip", "X Min|@min Max|@max"),
    "concat": Twin("concat", "X* AxisTensor|@axis"),
    "conv2d_transpose": _TRANSPOSED,
    "cumsum": Twin("cumsum", "X @axis"),
    "dequantize_linear": Twin("dequantize_linear", "X Scale", "Y"),
    "depthwise_conv2d_transpose": _TRANSPOSED,
    "dropout": Twin("dropout", "X Seed @dropout_prob", renamed={"dropout_implementation": "mode"}),
    "einsum": Twin("einsum", "Operands*"),
    "expand": Twin("tile", "X ExpandTimes|expand_times_tensor*|@expand_times"),
    "expand_as_v2": Twin("expand_as", "X Y|target_tensor"),
    "expand_v2": Twin("expand", "X Shape|expand_shapes_tensor*|@shape"),
    "eye": Twin("eye", "@num_rows @num_columns"),
    "fake_quantize_dequantize_moving_average_abs_max": Twin(
        "fake_quantize_dequantize_moving_average_abs_max", "X InScale"
    ),
    "fill_any_like": Twin("full_like", "X @value"),
    "fill_constant": Twin(
        "full_with_tensor", "ValueTensor|@value ShapeTensor|ShapeTensorList*|@shape", adjust=_exact_value
    ),
    "fill_constant_batch_size_like": Twin("full_batch_size_like", "Input", adjust=_exact_value),
    "fill_zeros_like": Twin("full_like", "X @value", adjust=_defaults(value=0)),
    "flatten2": Twin("flatten2"),
    "flatten_contiguous_range": Twin("flatten"),
    "gather": Twin("gather", "X Index Axis|@axis"),
    "gather_nd": Twin("gather_nd", "X Index"),
    "grid_sampler": Twin("grid_sample", "X Grid", "Output"),
    "group_norm": Twin("group_norm", "X Scale Bias", "Y", _LAYOUT),
    "hard_shrink": Twin("hardshrink"),
    "hard_sigmoid": Twin("hardsigmoid"),
    "hard_swish": Twin("hardswish"),
    "index_put": Twin("index_put", "x indices* value", "out"),
    "index_sample": Twin("index_sample", "X Index"),
    "index_select": Twin("index_select", "X Index", renamed={"dim": "axis"}),
    "instance_norm": Twin("instance_norm", "X Scale Bias", "Y"),
    "layer_norm": Twin("layer_norm", "X Scale Bias", "Y"),
    "leaky_relu": Twin("leaky_relu", renamed={"alpha": "negative_slope"}),
    "linspace": Twin("linspace", "Start Stop Num"),
    "logsumexp": Twin("logsumexp"),
    "lookup_table_v2": Twin("embedding", "Ids W"),
    "matmul": Twin("matmul", "X Y", renamed={"transpose_X": "transpose_x", "transpose_Y": "transpose_y"}),
    "matmul_v2": Twin("matmul", "X Y", renamed={"trans_x": "transpose_x", "trans_y": "transpose_y"}),
    "max_pool2d_with_index": Twin("max_pool2d_with_index", renamed={"ksize": "kernel_size"}),
    "mean": Twin("mean"),
    "meshgrid": Twin("meshgrid", "X*", "Out*"),
    "mish": Twin("mish", renamed={"threshold": "lambda"}),
    "mul": Twin("matmul_with_flatten", "X Y"),
    "multinomial": Twin("multinomial", "X @num_samples"),
    "mv": Twin("mv", "X Vec"),
    "one_hot_v2": Twin("one_hot", "X depth_tensor|@depth"),
    "pad": Twin("pad", "X @pad_value"),
    "pad2d": Twin("pad2d", "X Paddings|@paddings"),
    "pad3d": Twin("pad3d", "X Paddings|@paddings", renamed={"value": "pad_value"}),
    "pool2d": Twin("pool2d", "X @ksize"),
    "pool3d": Twin("pool3d", "X @ksize"),
    "pow": Twin("pow", "X FactorTensor", renamed={"factor": "y"}),
    "prelu": Twin("prelu", "X Alpha"),
    "put_along_axis": Twin(
        "put_along_axis",
        "Input Index Value",
        "Result",
        {"Axis": "axis", "Reduce": "reduce", "Include_self": "include_self"},
    ),
    "quantize_linear": Twin("quantize_linear", "X Scale", "Y"),
    "range": Twin("arange", "Start End Step"),
    "repeat_interleave": Twin(
        "repeat_interleave_with_tensor_index", "X RepeatsTensor|@Repeats", renamed={"dim": "axis"}
    ),
    "reshape": _RESHAPE,
    "reshape2": _RESHAPE,
    "rnn": Twin("rnn", "Input PreState* WeightList* SequenceLength", "Out DropoutState State*"),
    "roll": Twin("roll", "X ShiftsTensor|@shifts"),
    "scale": Twin("scale", "X ScaleTensor|@scale BiasTensor"),
    "scatter": Twin("scatter", "X Ids Updates"),
    "scatter_nd_add": Twin("scatter_nd_add", "X Index Updates"),
    "set_value": Twin(
        "set_value_with_tensor",
        "Input ValueTensor StartsTensorList*|@starts EndsTensorList*|@ends StepsTensorList*|@steps",
        adjust=_typed_values,
    ),
    "shape": Twin("shape", "Input"),
    "shuffle_channel": Twin("shuffle_channel"),
    "size": Twin("numel", "Input"),
    "slice": Twin("slice", _RANGE),
    "softshrink": Twin("softshrink", renamed={"lambda": "threshold"}),
    "split": Twin("split", "X SectionsTensorList*|@sections AxisTensor|@axis", "Out*"),
    "squeeze": Twin("squeeze", "X @axes"),
    "squeeze2": Twin("squeeze", "X @axes"),
    "stack": Twin("stack", "X*", "Y"),
    "strided_slice": Twin("strided_slice", f"{_RANGE} StridesTensor|StridesTensorList*|@strides"),
    "sum": Twin("add_n", "X*"),
    "sync_batch_norm": Twin("batch_norm", "X Mean Variance Scale Bias", "Y", _LAYOUT),
    "take_along_axis": Twin("take_along_axis", "Input Index", "Result", {"Axis": "axis"}),
    "tile": Twin("tile", "X RepeatTimes|repeat_times_tensor*|@repeat_times"),
    "top_k": Twin("topk", "X K|@k", "Out Indices"),
    "top_k_v2": Twin("topk", "X K|@k", "Out Indices"),
    "transpose": Twin("transpose", renamed={"axis": "perm"}),
    "transpose2": Twin("transpose", renamed={"axis": "perm"}),
    "tril_triu": Twin("tril"),
    "unbind": Twin("unbind", results="Out*"),
    "unfold": Twin("unfold", results="Y"),
    "unsqueeze": _UNSQUEEZE,
    "unsqueeze2": _UNSQUEEZE,
    "unstack": Twin("unbind", results="Y*"),
    "where": Twin("where", "Condition X Y"),
    "yolo_box": Twin("yolo_box", "X ImgSize", "Boxes Scores"),
}
