"""Op cases in the legacy format, written op by op with their slots and attributes."""

from itertools import product

from support.paddle_cases import BOTH, COMPARISONS, LOGIC, OF_POSITIVES, PAD_MODES

UNARY = """abs asinh assign atan brelu ceil celu cos cosh elu erf exp expm1 floor gelu hard_shrink
    hard_sigmoid hard_swish leaky_relu log_softmax logsigmoid mean mish relu relu6 round selu share_data
    sigmoid sign silu sin sinh softmax softplus softshrink softsign square stanh swish tan tanh tanh_shrink
    thresholded_relu"""
ELEMENTWISE = ("add", "sub", "mul", "div", "max", "min")
BOOL, INT32, INT64, FLOAT32 = 0, 2, 3, 5


def number(op, value, dtype=INT32):
    return op("fill_constant", shape=[1], dtype=dtype, value=float(value))


def in_block(op, kind, inputs, changed, fill, **attributes):
    """A `while` or `conditional_block`, whose body `fill` gives a new value for each changed variable."""
    program = op.static.default_main_program()
    outer, inner = program.current_block(), program._create_block()
    for variable, value in zip(changed, fill(), strict=True):
        inner.append_op(type="assign", inputs={"X": value}, outputs={"Out": variable})
    program._rollback()
    scopes = outer.create_var(type=op.base.core.VarDesc.VarType.STEP_SCOPES)
    outputs = {"Out": changed, "StepScopes" if kind == "while" else "Scope": scopes}
    outer.append_op(type=kind, inputs=inputs, outputs=outputs, attrs={"sub_block": inner, **attributes})


def control_flow(op, a):
    count, limit, rows = number(op, 0), number(op, 3), op("assign", X=a)
    again = op("less_than", X=count, Y=limit, out="bool")

    def turn():
        more = op("scale", X=count, bias=1.0, out="int32")
        grown = op("concat", X=[op("tanh", X=rows), a], axis=0)
        return more, grown, op("less_than", X=more, Y=limit, out="bool")

    in_block(
        op,
        "while",
        {"X": [a, count, limit, rows], "Condition": again},
        [count, rows, again],
        turn,
        is_test=True,
    )
    done = op("logical_not", X=again, out="bool")
    results = [op.static.default_main_program().global_block().create_var(dtype="float32") for _ in range(2)]
    for test, result, kind in zip((again, done), results, ("exp", "abs"), strict=True):
        fill = lambda kind=kind: [op(kind, X=rows)]  # noqa: E731
        in_block(
            op, "conditional_block", {"Cond": test, "Input": rows}, [result], fill, is_scalar_condition=True
        )
    return [
        rows,
        op("select_input", X=results, Mask=op("cast", X=done, in_dtype=BOOL, out_dtype=INT32, out="int32")),
    ]


def size_of(op, x, axis):
    shape = op("shape", Input=x)
    return op("slice", Input=shape, axes=[0], starts=[axis], ends=[axis + 1], infer_flags=[1])


def pool(op, x, kind, kernel, **attributes):
    return op("pool2d", X=x, pooling_type=kind, ksize=kernel, **attributes)


def interpolate(op, method, x, version="_v2", **arguments):
    return op(f"{method}_interp{version}", X=x, interp_method=method, **arguments)


def quantized(op, x, axis, channels, **attributes):
    encoding = {
        "Scale": op.weight(channels, low=2, high=3),
        "ZeroPoint": op.weight(channels, low=0, high=1e-9),
    }
    encoding |= {"quant_axis": axis, **attributes}
    return op("dequantize_linear", X=op("quantize_linear", X=x, **encoding), **encoding)


def lstm(op, x):
    state = op("fill_constant_batch_size_like", Input=x, shape=[2, -1, 3], input_dim_idx=1, output_dim_idx=1)
    weights = [op.weight(12, n) for n in (4, 3, 4, 3)] + [op.weight(12) for _ in range(4)]
    cell = {"mode": "LSTM", "input_size": 4, "hidden_size": 3, "is_bidirec": True, "is_test": True}
    return op("rnn", count=2, Input=x, PreState=[state, state], WeightList=weights, **cell)[0]


CASES = {
    "unary": lambda op, a, positive: [
        *(op(kind, X=a) for kind in UNARY.split()),
        *(op(kind, X=positive) for kind in OF_POSITIVES.split()),
        *(op(f"{kind}_v2", X=a) for kind in ("isfinite", "isinf", "isnan")),
        op("acosh", X=op("exp", X=positive)),
    ],
    "activation_attributes": lambda op, x, last: [
        *(op("leaky_relu", X=x, alpha=0.1), op("hard_sigmoid", X=x, slope=0.3, offset=0.4)),
        *(op("brelu", X=x, t_min=-1.0, t_max=2.0), op("softshrink", X=x, **{"lambda": 1.0})),
        *(op("gelu", X=x, approximate=True), op("mish", X=x, threshold=1.0), op("softmax", X=x, axis=1)),
        *(op("maxout", X=x, groups=2), op("prelu", X=x, Alpha=op.weight(1), mode="all")),
        op("prelu", X=x, Alpha=op.weight(1, 4, 1, 1), mode="channel"),
        op("prelu", X=last, Alpha=op.weight(4), mode="channel", data_format="NHWC"),
        [
            op("dropout", X=x, dropout_prob=0.3, is_test=True, dropout_implementation=mode)
            for mode in ("upscale_in_train", "downgrade_in_infer")
        ],
    ],
    "elementwise": lambda op, fixed, x, y: [
        *(op(f"elementwise_{kind}", X=x, Y=y) for kind in (*ELEMENTWISE, "mod")),
        *(op(f"elementwise_{kind}", X=x, Y=op.weight(4), axis=1) for kind in ELEMENTWISE),
        op("elementwise_add", X=fixed, Y=op.weight(4, 6), axis=1),
        op("elementwise_sub", X=op.weight(2, 4), Y=fixed, axis=0),
        op("elementwise_mul", X=fixed, Y=op.weight(8), axis=-1),
        op("elementwise_pow", X=op("abs", X=x), Y=op.weight(4, low=1, high=2), axis=1),
    ],
    "integers": lambda op, i, j, mask, other_mask: [
        *(op(f"elementwise_{kind}", X=i, Y=j) for kind in (*ELEMENTWISE, "mod", "floordiv")),
        *(op(kind, X=i, Y=j) for kind in COMPARISONS.split()),
        *(op(kind, X=mask, Y=other_mask) for kind in LOGIC.split()),
        *(op("logical_not", X=mask), op("bitwise_not", X=i), op("where", Condition=mask, X=i, Y=j)),
        *(op("cast", X=i, in_dtype=INT64, out_dtype=dtype) for dtype in (BOOL, INT32, FLOAT32)),
    ],
    "scalars": lambda op, a: [
        *(op("scale", X=a, scale=2.0, bias=0.5, bias_after_scale=after) for after in BOTH),
        op("scale", X=a, scale=9.0, ScaleTensor=number(op, 3, FLOAT32)),
        *(op("clip", X=a, min=-1.0, max=0.5), op("clip", X=a, min=-1.0, max=0.5, Max=number(op, 2, FLOAT32))),
        *(op("pow", X=a, factor=3.0), op("pow", X=a, FactorTensor=number(op, 2, FLOAT32))),
        *(op("sum", X=[a, a, a]), op("increment", X=number(op, 2, FLOAT32), step=2.0)),
    ],
    "reductions": lambda op, x, a, mask: [
        [
            op(f"reduce_{kind}", X=x, dim=axes, keep_dim=keep, reduce_all=everything)
            for kind in ("sum", "mean", "max", "min")
            for axes, keep, everything in (([1], False, False), ([0, -1], True, False), ([0], False, True))
        ],
        *(op("reduce_amax", X=x, dim=[1]), op("reduce_amin", X=x, dim=[0, 2], keep_dim=True)),
        *(
            op("reduce_any", X=mask, dim=[1]),
            op("reduce_all", X=mask, dim=[0]),
            op("reduce_prod", X=a, dim=[1]),
        ),
        *(op("logsumexp", X=x, axis=[1]), op("p_norm", X=x, porder=3.0, axis=1), op("norm", X=x, axis=1)),
        *(
            op("arg_max", X=x, axis=1, dtype=INT32),
            op("arg_min", X=x, axis=0, flatten=True),
            op("size", Input=x),
        ),
        op("cumsum", X=a, axis=1, exclusive=True, reverse=True),
    ],
    "sorting": lambda op, x, two: [
        [
            op("argsort", r, X=x, axis=1, descending=True),
            op("top_k", r, X=x, k=2),
            op("top_k_v2", r, X=x, k=3, axis=2, largest=False),
            op("top_k_v2", r, X=x, K=two),
        ]
        for r in (0, 1)
    ],
    "creation": lambda op, x, row, index: [
        op("fill_constant", shape=[2, 3], dtype=FLOAT32, value=1.5),
        op("fill_constant", shape=[1], dtype=INT64, value=float(2**40), str_value=str(2**40 + 1)),
        op("fill_constant", shape=[1], dtype=FLOAT32, value=0.0, str_value="-inf"),
        op("fill_constant", ShapeTensor=op("shape", Input=x), dtype=FLOAT32, value=2.0),
        op("fill_constant", ShapeTensorList=[size_of(op, x, 2), number(op, 3)], dtype=INT32, value=2.0),
        op("fill_constant", shape=[2], dtype=FLOAT32, ValueTensor=number(op, 4, FLOAT32)),
        op(
            "fill_constant_batch_size_like",
            Input=x,
            shape=[3, -1],
            input_dim_idx=2,
            output_dim_idx=1,
            value=1.0,
        ),
        *(op("fill_any_like", X=x, value=3.0), op("fill_any_like", X=x, value=1.0, dtype=INT64)),
        op("assign_value", shape=[2, 2], dtype=FLOAT32, values=[1.5, 2.0, 3.0, 4.0]),
        op("range", out="int32", Start=number(op, 1), End=size_of(op, x, 3), Step=number(op, 2)),
        op(
            "linspace",
            Start=number(op, 0, FLOAT32),
            Stop=number(op, 1, FLOAT32),
            Num=number(op, 5),
            dtype=FLOAT32,
        ),
        *(op("eye", num_rows=3), op("eye", num_rows=2, num_columns=4), op("meshgrid", count=2, X=[row, row])),
        op("multinomial", X=op("one_hot_v2", X=index, depth=4)),
        op("one_hot_v2", X=index, depth_tensor=number(op, 3)),
    ],
    "shapes": lambda op, x, y, row, fixed: [
        op("reshape2", X=x, shape=[0, -1]),
        op("reshape2", X=x, shape=[-1, -1], ShapeTensor=[size_of(op, x, 3), number(op, -1)]),
        op("reshape2", X=op("flatten2", X=x, axis=2), shape=[-1, 4, 7, 10], Shape=op("shape", Input=y)),
        *(
            op("flatten_contiguous_range", X=x, start_axis=1, stop_axis=2),
            op("transpose2", X=x, axis=[0, 2, 3, 1]),
        ),
        op("squeeze2", X=op("unsqueeze2", X=x, axes=[1, -1]), axes=[1]),
        op("unsqueeze2", X=x, AxesTensorList=[number(op, 2)]),
        *(op("expand_v2", X=row, shape=[3, -1]), op("expand", X=x, expand_times=[1, 2, 1, 2])),
        op("expand_v2", X=row, shape=[-1, 5], expand_shapes_tensor=[size_of(op, x, 0), number(op, 5)]),
        op("broadcast_tensors", count=2, X=[x, op.weight(1, 4, 1, 1)]),
        op("expand_as_v2", X=row, target_shape=[2, 5]),
        *(op("concat", X=[x, y], axis=-1), op("concat", X=[x, y], AxisTensor=number(op, 1))),
        *(
            op("stack", X=[x, y], axis=1),
            op("unstack", count=2, X=fixed, num=2),
            op("unbind", count=4, X=x, axis=1),
        ),
        *(op("split", count=2, X=x, num=2, axis=3), op("split", count=2, X=x, sections=[1, -1], axis=1)),
    ],
    "slices": lambda op, x, y, two: [
        op("slice", Input=x, axes=[1, 3], starts=[1, -4], ends=[2, 2**31 - 1], decrease_axis=[1]),
        op("slice", Input=x, axes=[2], StartsTensor=two, ends=[5], infer_flags=[-1]),
        op(
            "slice",
            Input=x,
            axes=[3],
            starts=[1],
            ends=[-1],
            EndsTensorList=[size_of(op, x, 2)],
            infer_flags=[-1],
        ),
        op(
            "strided_slice",
            Input=x,
            axes=[2, 3],
            starts=[5, 0],
            ends=[0, 9],
            strides=[-2, 3],
            infer_flags=[1, 1],
        ),
        op(
            "set_value",
            Input=x,
            axes=[1],
            starts=[1],
            ends=[4],
            steps=[2],
            values=[1.5],
            shape=[1],
            dtype=FLOAT32,
        ),
        op("set_value", Input=x, ValueTensor=y, axes=[1], starts=[3], ends=[-5], steps=[-1], dtype=FLOAT32),
    ],
    "indexing": lambda op, a, b, row, index, columns: [
        *(op("gather", X=a, Index=index, axis=1), op("gather", X=a, Index=index, Axis=number(op, 1))),
        *(
            op("gather_nd", X=a, Index=op("reshape2", X=index, shape=[2])),
            op("index_select", X=a, Index=index, dim=1),
        ),
        *(op("index_sample", X=a, Index=columns), op("take_along_axis", Input=a, Index=columns, Axis=1)),
        op("put_along_axis", Input=a, Index=columns, Value=b, Axis=1, Reduce="add"),
        op("index_put", x=a, indices=[index], value=row, accumulate=True),
        op("scatter", X=a, Ids=index, Updates=op.weight(2, 5), overwrite=False),
        op("scatter_nd_add", X=a, Index=op("unsqueeze2", X=index, axes=[1]), Updates=op.weight(2, 5)),
        op("lookup_table_v2", Ids=columns, W=op.weight(5, 3), padding_idx=0),
        op("repeat_interleave", X=a, Repeats=2, dim=1),
    ],
    "layout": lambda op, a, x, fixed, volume, amounts, size, two: [
        *(op("tile", X=a, repeat_times=[2, 1, 3]), op("tile", X=a, RepeatTimes=size)),
        op("tile", X=a, repeat_times=[-1, 1], repeat_times_tensor=[two, number(op, 1)]),
        op("pad", X=a, paddings=[1, 2, 0, 3], pad_value=-2.5),
        [
            op("pad3d", X=volume, paddings=[2, 1, 0, 3, 1, 2], mode=mode, value=1.5, data_format=layout)
            for mode, layout in product(PAD_MODES, ("NCDHW", "NDHWC"))
        ],
        op("pad3d", X=volume, paddings=[0] * 6, Paddings=amounts, mode="reflect"),
        *(op("roll", X=x, shifts=[23, -15], axis=[2, 3]), op("roll", X=x, shifts=[-3], axis=[])),
        *(op("roll", X=x, ShiftsTensor=size, axis=[1, 3]), op("flip", X=x, axis=[1, -1])),
        *(op("tril_triu", X=x, diagonal=1, lower=lower) for lower in BOTH),
        *(op("pixel_shuffle", X=x, upscale_factor=2), op("pixel_unshuffle", X=fixed, downscale_factor=2)),
        *(op("shuffle_channel", X=x, group=2), op("channel_shuffle", X=x, groups=2)),
        op("unfold", X=x, kernel_sizes=[2, 3], strides=[2, 1], paddings=[1, 0, 2, 1], dilations=[1, 2]),
    ],
    "matmul": lambda op, a, b, fixed, sequence: [
        *(op("matmul", X=a, Y=b, transpose_Y=True, alpha=0.5), op("matmul_v2", X=a, Y=b, trans_x=True)),
        *(
            op("mul", X=fixed, Y=op.weight(48, 3), x_num_col_dims=2),
            op("bmm", X=sequence, Y=op.weight(3, 4, 2)),
        ),
        *(op("dot", X=a, Y=b), op("einsum", Operands=[a, b], equation="ij,kj->ik")),
        op("mv", X=a, Vec=op.weight(5)),
        op("addmm", Input=a, X=b, Y=op.weight(5, 5), Alpha=0.5, Beta=2.0),
    ],
    "convolutions": lambda op, x, last, volume: [
        op("conv2d", Input=x, Filter=op.weight(6, 2, 3, 3), groups=2, strides=[2, 1], paddings=[0, 1, 2, 3]),
        op("conv2d", Input=last, Filter=op.weight(6, 4, 3, 3), padding_algorithm="SAME", data_format="NHWC"),
        op("depthwise_conv2d", Input=x, Filter=op.weight(4, 1, 3, 3), groups=4, dilations=[2, 2]),
        op("conv3d", Input=volume, Filter=op.weight(2, 3, 2, 3, 3)),
        op("conv2d_transpose", Input=x, Filter=op.weight(4, 3, 3, 3), strides=[2, 2], output_padding=[1, 0]),
        op("depthwise_conv2d_transpose", Input=x, Filter=op.weight(4, 1, 2, 2), strides=[2, 2], groups=4),
    ],
    "pools": lambda op, x, fixed, volume: [
        pool(op, x, "max", [3, 3], strides=[2, 2], paddings=[1, 1], ceil_mode=True),
        pool(op, x, "avg", [3, 3], strides=[1, 1], paddings=[1, 1], exclusive=False),
        *(pool(op, x, "avg", [2, 2], global_pooling=True), pool(op, fixed, "avg", [4, 3], adaptive=True)),
        op("max_pool2d_with_index", X=fixed, ksize=[3, 3], adaptive=True),
        op("pool3d", X=volume, pooling_type="max", ksize=[2, 2, 2]),
    ],
    "norms": lambda op, x, last, fixed: [
        [
            op("batch_norm", X=v, **statistics, epsilon=1e-3, is_test=True, data_layout=layout)
            for v, layout in ((x, "NCHW"), (last, "NHWC"))
            for statistics in [
                {k: op.weight(4, low=0.5, high=2) for k in ("Scale", "Bias", "Mean", "Variance")}
            ]
        ],
        op("layer_norm", X=fixed, Scale=op.weight(48), Bias=op.weight(48), begin_norm_axis=2),
        op("layer_norm", X=x, begin_norm_axis=2),
        op("group_norm", X=last, Scale=op.weight(4), Bias=op.weight(4), groups=2, data_layout="NHWC"),
        op("instance_norm", X=x, Scale=op.weight(4), Bias=op.weight(4)),
        op("affine_channel", X=x, Scale=op.weight(4), Bias=op.weight(4), data_layout="NCHW"),
    ],
    "interpolations": lambda op, x, last, size, two, grid, theta, sequence, volume: [
        [
            interpolate(op, method, x, align_corners=corners, **target)
            for method, corners in product(("nearest", "bilinear", "bicubic"), BOTH)
            for target in ({"out_h": 9, "out_w": 13}, {"scale": [1.5, 2.0]}, {"OutSize": size})
        ],
        interpolate(op, "bilinear", x, SizeTensor=[two, number(op, 5)], align_corners=False, align_mode=0),
        interpolate(op, "nearest", x, Scale=number(op, 2, FLOAT32), align_corners=False),
        interpolate(op, "bilinear", last, out_h=9, out_w=13, data_layout="NHWC"),
        *(
            interpolate(op, "linear", sequence, out_w=9),
            interpolate(op, "trilinear", volume, scale=[2.0] * 3),
        ),
        op("grid_sampler", X=x, Grid=grid, align_corners=False, padding_mode="border"),
        op("affine_grid", Theta=theta, output_shape=[2, 1, 3, 4]),
    ],
    "first_interpolations": lambda op, x: [
        interpolate(op, method, x, "", align_corners=corners, **target)
        for method, corners in product(("nearest", "bilinear"), BOTH)
        for target in ({"out_h": 9, "out_w": 13}, {"scale": 1.5}, {"scale": 2.0})
    ],
    "recurrent": lambda op, sequence: lstm(op, sequence),
    "yolo_box": lambda op, head, image_size: [
        op("yolo_box", r, X=head, ImgSize=image_size, anchors=[10, 13, 46, 60], class_num=3) for r in (0, 1)
    ],
    "simulated_quantization": lambda op, x: [
        [
            op(
                "fake_quantize_dequantize_moving_average_abs_max",
                X=x,
                InScale=limit,
                is_test=True,
                round_type=r,
            )
            for limit in [op.weight(1, low=2, high=2.5)]
            for r in (0, 1)
        ],
        *(
            op("fake_channel_wise_quantize_dequantize_abs_max", X=op.weight(6, 4), quant_axis=a)
            for a in (0, 1)
        ),
        op("fake_quantize_dequantize_abs_max", X=op.weight(6, 4, 3, 3)),
        op("moving_average_abs_max_scale", X=x, is_test=True),
    ],
    "control_flow": control_flow,
    "deformable": lambda op, fixed, offsets: [
        op(kind, Input=fixed, Offset=offsets, Filter=op.weight(6, 2, 2, 2), strides=[1, 2], groups=2, **more)
        for mask in [op("slice", Input=offsets, axes=[1], starts=[0], ends=[8])]
        for shared in [{"deformable_groups": 2, "paddings": [0, 0], "dilations": [1, 1], "im2col_step": 1}]
        for kind, more in [("deformable_conv_v1", shared), ("deformable_conv", shared | {"Mask": mask})]
    ],
    "nms": lambda op, boxes, scores: [
        op(kind, result=result, out=out, BBoxes=boxes, Scores=scores, nms_threshold=0.4, **options)
        for kind, result, out in [
            ("multiclass_nms", 0, "float32"),
            *(("multiclass_nms3", n, "int32" if n else "float32") for n in range(3)),
        ]
        for options in (
            {"score_threshold": 0.3, "nms_top_k": 15, "keep_top_k": 9, "background_label": -1},
            {"score_threshold": 0.5, "nms_top_k": -1, "keep_top_k": -1, "normalized": False},
        )
    ],
    "quantized": lambda op, x: [
        *(quantized(op, x, -1, 1), quantized(op, x, -1, 1, only_observer=True)),
        quantized(op, op.weight(6, 4, 3, 3), 0, 6),
    ],
}
