"""Op cases, written with Paddle's API and exported as PIR. Each gives the variants of one op or family."""

import math
from itertools import product

BOTH = (False, True)
PAD_MODES = ("constant", "reflect", "replicate", "circular")
UNARY = """abs asinh atan ceil cos cosh erf exp expm1 floor sign sin sinh square tan tanh
    isfinite isinf isnan"""
OF_POSITIVES = "acos asin atanh log log10 log1p log2 logit reciprocal rsqrt sqrt"
ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish
    relu relu6 selu sigmoid silu softplus softshrink softsign swish tanhshrink thresholded_relu"""
COMPARISONS = "equal not_equal less_than less_equal greater_than greater_equal"
LOGIC = "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
AXES = (None, 1, -1, [0, 2], [3, -3])
SIZES = ([14, 20], [9, 13], [3, 4], [1, 1], [46, 7])


def each(module, names, *arguments):
    return [getattr(module, name)(*arguments) for name in names.split()]


def assigned(p, x, index, value):
    return p.static.setitem(p.assign(x), index, value)


def batch_norm(p, x, **keywords):
    statistics = p.weight(4), p.weight(4, low=0.5, high=2)
    return p.F.batch_norm(x, *statistics, p.weight(4), p.weight(4), **keywords)


CASES = {
    # Element by element
    "unary": lambda p, a, positive: [
        *each(p, UNARY, a),
        *each(p, OF_POSITIVES, positive),
        p.acosh(positive + 1),
        p.logit(positive, 0.3),
        p.stanh(a, 0.5, 2.0),
    ],
    "round": lambda p, halves, a: [p.round(halves), p.round(a, 1), p.round(a * 20, -1)],
    "activations": lambda p, x: each(p.F, ACTIVATIONS, x * 3),
    "activation_attributes": lambda p, x: [
        p.F.leaky_relu(x, 0.1),
        p.F.hardsigmoid(x, 0.2, 0.4),
        p.F.gelu(x, approximate=True),
        p.F.elu(x, 0.3),
        p.F.celu(x, 0.3),
        p.F.selu(x, 1.2, 2.0),
        p.F.softplus(x, 2.0, 1.0),
        p.F.hardtanh(x, -0.5, 2.0),
        p.F.hardshrink(x, 1.0),
        p.F.softshrink(x, 1.0),
        p.F.thresholded_relu(x, 0.5, -2.0),
        p.F.maxout(x, 2),
        p.incubate.nn.functional.swiglu(x, x + 1),
    ],
    "prelu": lambda p, x, last, a: [
        p.F.prelu(x, p.weight(1)),
        p.F.prelu(x, p.weight(4)),
        p.F.prelu(last, p.weight(4), data_format="NHWC"),
        p.F.prelu(a, p.weight(5)),
    ],
    "softmax": lambda p, x: [f(x, axis) for f in (p.F.softmax, p.F.log_softmax) for axis in (-1, 0, 1, -2)],
    "dropout": lambda p, a: [
        p.F.dropout(a, 0.3, training=False, mode=mode) for mode in ("upscale_in_train", "downscale_in_infer")
    ],
    "arithmetic": lambda p, a, b, row, scalar: [
        each(p, "add subtract multiply divide maximum minimum remainder floor_divide", a, other)
        for other in (b, row, scalar)
    ],
    "integer_arithmetic": lambda p, i, j: [
        each(p, "add subtract multiply divide maximum minimum remainder floor_divide", i, j),
        *(i * 2 + 1, i / 2, i // 3, i % 3, i**2, i * 0.3, -i, p.abs(i), p.scale(i, 2.5, 1.5)),
    ],
    "power": lambda p, positive, a: [positive**0.5, a**2, a**3, positive**a, 2**a, positive**-1.5],
    "comparisons": lambda p, a, b, i, j: [each(p, COMPARISONS, a, b), each(p, COMPARISONS, i, j), a > 0],
    "logic": lambda p, mask, other_mask, i, j: [
        *(each(p, LOGIC, mask, other_mask), each(p, LOGIC, i, j)),
        *(each(p, "logical_not bitwise_not", mask), each(p, "logical_not bitwise_not", i)),
    ],
    "scale": lambda p, a, scalar: [
        *(p.scale(a, 2.0, 0.5, after) for after in BOTH),
        *(p.scale(a, scalar, 1.0), 1 - a, p.increment(scalar * 2, 3.0), p.add_n([a, a, a * a])),
    ],
    "clip": lambda p, a, i, scalar: [
        *(p.clip(a, -1, 0.5), p.clip(a, min=0), p.clip(a, max=1), p.clip(a, -scalar, scalar)),
        *(p.clip(i, -2, 3), p.clip(i, min=0), p.clip(i.astype("int32"), max=1)),
    ],
    "cast": lambda p, a, mask: [
        *(a.astype(dtype) for dtype in ("int32", "int64", "bool", "float64", "float16")),
        *(mask.astype("float32"), p.abs(a).astype("uint8"), p.assign(a), p._C_ops.share_data_(a + 1)),
    ],
    "where": lambda p, mask, a, row: [
        *(p.where(mask, a, row), p.where(mask, a, -a), p.masked_fill(a, mask, -9.0)),
        p.where(mask, a, p.full_like(a, -math.inf)),
    ],
    "rarely_written": lambda p, a, b, sequence: [
        *(p._C_ops.mean_all(a), p.assign(a * 2, b + 1)),
        p.baddbmm(sequence[:, :, :2], sequence, p.weight(3, 4, 2), 0.5, 2.0),
    ],
    # Reductions
    "reductions": lambda p, x: [
        f(x, axis, keepdim=keep)
        for f, axis, keep in product((p.sum, p.mean, p.max, p.min, p.amax, p.amin, p.logsumexp), AXES, BOTH)
    ],
    "other_reductions": lambda p, a, i, mask: [
        *(p.prod(a, 1), p.prod(a, keepdim=True), p.sum(mask), p.sum(i.astype("int32"), 0), p.max(i, 1)),
        *(p.sum(a, 1, dtype="float64"), p.var(a, 1), p.std(a, unbiased=False), p.numel(a)),
        [f(mask, axis, keep) for f, axis, keep in product((p.any, p.all), (None, 0, [-1]), BOTH)],
    ],
    "p_norm": lambda p, x: [
        *(p.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, math.inf, -math.inf)),
        *(p.linalg.vector_norm(x), p.linalg.vector_norm(x, 2, -1, True), p.F.normalize(x)),
    ],
    "argmax": lambda p, x: [
        *(f(x, axis, keep) for f, axis, keep in product((p.argmax, p.argmin), (None, 1, -1), BOTH)),
        p.argmax(x, 2, dtype="int32"),
    ],
    "cumsum": lambda p, a, i: [
        *(p.cumsum(a), p.cumsum(a, -1), p.cumsum(i, 0), p.cumsum(i, 1, dtype="float32")),
        [p._C_ops.cumsum(a, 1, False, exclusive, reverse) for exclusive, reverse in product(BOTH, BOTH)],
    ],
    "sorting": lambda p, x, two: [
        *(p.topk(x, 3), p.topk(x, 2, axis=1, largest=False), p.topk(x, two, axis=2)),
        *(p.argsort(x), p.argsort(x, 1, descending=True), p.sort(x, 2)),
    ],
    # Making tensors
    "full": lambda p, x, scalar: [
        *(p.full([2, 3], 1.5), p.full([], 7, "int64"), p.full([2], True, "bool"), p.full([1], -math.inf)),
        *(p.full(p.shape(x)[2:], 2.0), p.full([p.shape(x)[0], 3], scalar), p.full([300, 300], 1.0)),
        *(p.full_like(x, 3), p.zeros_like(x, "int32"), p.ones_like(x, "bool")),
        *(p.to_tensor([[1.5, 2], [3, 4]]), p.to_tensor([2**40 + 1, -3]), p.to_tensor([True, False])),
    ],
    "ranges": lambda p, x: [
        *(p.arange(5), p.arange(7, 1, -2, "int32"), p.arange(0, 1, 0.3, "float32"), p.arange(p.shape(x)[2])),
        *(p.arange(p.shape(x)[3], dtype="float32"), p.range(1, 7, 2), p.range(0, 1, 0.3)),
        *(p.linspace(-1, 1, 7), p.linspace(0, 9, 4, "int32"), p.linspace(2, 3, 1)),
        *(p.eye(3), p.eye(2, 4, "int64"), p.eye(p.shape(x)[2])),
    ],
    "meshgrid": lambda p, row, halves: [p.meshgrid(row, halves), p.meshgrid(halves, row, row)],
    "one_hot": lambda p, index, columns: [p.F.one_hot(index, 4), p.F.one_hot(columns, 5)],
    "multinomial": lambda p, index: [
        p.multinomial(p.F.one_hot(index, 4), count, replacement=count > 1) for count in (1, 3)
    ],
    # Shapes
    "reshape": lambda p, x: [
        *(x.reshape([0, -1]), x.reshape([0, 2, 2, -1]), x.reshape([p.shape(x)[0], p.shape(x)[3], -1])),
        *(x.reshape(p.shape(x)[::-1]), x.reshape([p.shape(x)[2] * 2, 2, p.shape(x)[3], p.shape(x)[0]])),
        *(x.flatten(), x.flatten(2), x.flatten(1, -2), x.flatten(0, 1), x.transpose([3, 0, -2, 1])),
        *(p.shape(x), p._C_ops.shape(x)),
    ],
    "squeeze": lambda p, fixed, scalar: [
        *(fixed.unsqueeze(axes) for axes in (0, -1, [1, 3], [3, 1], [-1, -1], [0, -2])),
        *(fixed[:1, :, :1].squeeze(axes) for axes in (None, 0, [-2], [0, 1])),
        *(scalar.unsqueeze(0), scalar.flatten(), scalar.reshape([1, 1]).squeeze()),
    ],
    "expand": lambda p, row, a, scalar: [
        *(row.expand([3, 5]), a.expand([2, -1, -1]), row.expand_as(a), scalar.expand([2, 2])),
        *(row.expand(p.shape(a)), a[:, :1].expand([p.shape(a)[0], 4]), p.broadcast_to(a, [2, 3, 5])),
    ],
    "concat": lambda p, x, y, scalar: [
        *(p.concat([x, y, x], axis) for axis in (0, 1, -1)),
        *(p.stack([x, y], axis) for axis in (0, 2, -1)),
        *(p.concat([x]), p.stack([scalar, scalar])),
    ],
    "split": lambda p, x: [
        *(p.split(x, 2, 1), p.split(x, [1, -1, 2], 1), p.split(x, 5, -1), p.split(x, [3, -1], 2)),
        *(p.chunk(x, 2, 0), p.unbind(x, 1), p.unstack(x, -3)),
    ],
    "slice": lambda p, x, two: [
        *(x[0], x[-1], x[:, 1:3], x[..., -3:], x[:, :, 2:100, :-1], x[1, 2, 3, 4], x[:, None, -2]),
        *(x[:, :, two[0] :], x[:, two[0]], x[:, -two[0] + 1], x[..., : p.shape(x)[3] // 2], x[:, 3:1]),
    ],
    "strided_slice": lambda p, x, two: [
        *(x[:, ::2], x[..., ::-1], x[:, :, 5:1:-2], x[0, :, 1::3], x[:, -1, ::-2, 8:-20:-3]),
        *(p.strided_slice(x, [3], [0], [9], two), x[:, :, 100:0:-1], x[:, :, -2::-1]),
        [p.strided_slice(x, [1], [start], [end], [-1]) for start, end in ((3, -1), (-1, -5), (2, -4))],
    ],
    "set_value": lambda p, x, y, two: [
        *(assigned(p, x, index, 1.5) for index in (0, (..., -1), (slice(None), slice(1, 3)))),
        assigned(p, x, (slice(None), 1), y[:, 2]),
        assigned(p, x, (..., slice(1, None, 2)), y[..., ::2]),
        assigned(p, x, (..., slice(None, None, -1)), y),
        assigned(p, x, (-1, slice(None), slice(2, 4)), y[0, 0, 0]),
        assigned(p, x, (slice(None), None, 2), y[:, :1]),
        assigned(p, x, (slice(None), slice(None), slice(two[0], None)), 0.0),
    ],
    # Indexing
    "gather": lambda p, a, index, columns: [
        *(p.gather(a, index), p.gather(a, index, 1), p.gather(a, index[0]), p.gather(a, index[:, None])),
        *(p.index_select(a, index, -1), p.index_sample(a, columns), a[index], a[index, index], a[:, index]),
        *(p.gather_nd(a, index.reshape([2])), p.gather_nd(a, index[:, None].astype("int32"))),
    ],
    "take_along_axis": lambda p, fixed: [
        p.take_along_axis(fixed, p.argsort(fixed, axis)[:1], axis, broadcast=broadcast)
        for axis, broadcast in product((1, -1), BOTH)
    ],
    "put_along_axis": lambda p, a, b, columns: [
        p.put_along_axis(a, columns, b, 1, reduce, include_self, broadcast=False)
        for reduce, include_self in product(("assign", "add", "mul", "amax", "amin", "mean"), BOTH)
    ],
    "index_put": lambda p, a, row, index, mask, scalar: [
        *(p.index_put(a, (index,), row, accumulate) for accumulate in BOTH),
        *(p.index_put(a, (mask,), scalar, accumulate) for accumulate in BOTH),
        *(p.index_put(a, (index, index - 1), row[:2]), p.index_put(a, (index[:, None], index), scalar)),
    ],
    "scatter": lambda p, a, b, index: [
        *(p.scatter(a, index, b[:2]), p.scatter(a, index * 0, b[:2], overwrite=False)),
        p.scatter_nd_add(a, index[:, None] * 0, b[:2]),
    ],
    "embedding": lambda p, columns, a: [
        *(p.F.embedding(columns, p.weight(5, 3), padding) for padding in (None, 0, -1)),
        p.F.embedding(columns, a.T, 1),
    ],
    "repeat_interleave": lambda p, a: [
        *(p.repeat_interleave(a, 2, axis) for axis in (None, 0, -1)),
        p.repeat_interleave(a, p.to_tensor([1, 0, 3, 2, 1]), 1),
    ],
    # Layout
    "tile": lambda p, a, scalar, two, size: [
        *(p.tile(a, repeats) for repeats in ([2], [2, 3], [2, 1, 3], [1, 1, 1, 1], [], [two[0], 1], size)),
        *(p.tile(scalar, repeats) for repeats in ([], [3], [2, 3])),
    ],
    "pad": lambda p, a, x: [
        *(p.F.pad(a, [1, 2, 0, 3], value=value) for value in (0.0, -2.5)),
        p.F.pad(x, [0, 1, 2, 0, 0, 0, 1, 1], value=1.0, pad_from_left_axis=False),
    ],
    "pad3d": lambda p, volume, amounts: [
        p.F.pad(volume, pads, mode, 1.5, layout)
        for pads, mode, layout in product(([2, 1, 0, 3, 1, 2], amounts), PAD_MODES, ("NCDHW", "NDHWC"))
    ],
    "pad_images_and_sequences": lambda p, x, sequence: [
        *(
            p.F.pad(x, [1, 2, 3, 0], mode, -1.0, layout)
            for mode, layout in product(PAD_MODES, ("NCHW", "NHWC"))
        ),
        *(
            p.F.pad(sequence, [1, 2], mode, 0.0, layout)
            for mode, layout in product(PAD_MODES, ("NCL", "NLC"))
        ),
        *(p.F.pad(x, [12, 25, 0, 8], "circular"), p.F.pad(x, [-1, 2, 1, -2])),
    ],
    "roll": lambda p, x, size, two: [
        *(p.roll(x, 1, 1), p.roll(x, -2, -1), p.roll(x, [23, -15], [2, 3]), p.roll(x, 4, 1)),
        *(p.roll(x, 3), p.roll(x, -1000), p.roll(x, [1, 2], [2, 2]), p.roll(x, size, [1, 3]), p.roll(x, two)),
    ],
    "flip": lambda p, x: [p.flip(x, axes) for axes in (0, -1, [1, 2])],
    "triangles": lambda p, x, i: [f(v, k) for f, v, k in product((p.tril, p.triu), (x, i), (0, 2, -1))],
    "shuffles": lambda p, x, last, fixed: [
        *(p.F.pixel_shuffle(x, 2), p.F.pixel_shuffle(last, 2, "NHWC")),
        *(p.F.pixel_unshuffle(fixed, 2), p.F.pixel_unshuffle(fixed, 2, "NHWC")),
        *(p.F.channel_shuffle(x, 2), p.F.channel_shuffle(fixed, 4, "NHWC")),
    ],
    "unfold": lambda p, x: [p.F.unfold(x, 3), p.F.unfold(x, [2, 3], [2, 1], [1, 0, 2, 1], [1, 2])],
    # Layers
    "matmul": lambda p, a, b, row, x, sequence: [
        *(
            p.matmul(a, b, True),
            p.matmul(a, b, False, True),
            p.matmul(a, row),
            p.matmul(row, row, True, True),
        ),
        *(p.matmul(x, p.weight(10, 3)), p.bmm(sequence, sequence.transpose([0, 2, 1])), p.dot(a, b)),
        *(p.F.linear(sequence, p.weight(4, 3), p.weight(3)), p.F.linear(a, p.weight(5, 2)), p.mv(a, row)),
        *(
            p._C_ops.linear_v2(a, p.weight(2, 5), p.weight(2), True),
            p.addmm(row, a, p.weight(5, 5), 0.5, 2.0),
        ),
    ],
    "einsum": lambda p, x, a, b: [
        *(p.einsum("ij,kj->ik", a, b), p.einsum("bchw, bdhw -> bcd", x, x), p.einsum("...ij->...ji", x)),
        p.einsum("ij,kj", b, a),
    ],
    "conv": lambda p, x, last, sequence, volume: [
        *(p.F.conv2d(x, p.weight(6, 4, 3, 2), padding=pads) for pads in (0, [1, 2], [0, 1, 2, 3], "VALID")),
        *(p.F.conv2d(x, p.weight(6, 4, 3, 4), stride=stride, padding="SAME") for stride in (1, 2, [3, 2])),
        p.F.conv2d(x, p.weight(6, 2, 3, 3), p.weight(6), stride=[2, 1], dilation=[1, 2], groups=2),
        p.F.conv2d(x, p.weight(8, 1, 3, 3), padding=1, groups=4),
        p._C_ops.depthwise_conv2d(x, p.weight(4, 1, 3, 3), [2, 2], [1, 1], "EXPLICIT", 4, [1, 1], "NCHW"),
        p.F.conv2d(x, p.weight(6, 4, 3, 3), padding="SAME", dilation=2),
        p.F.conv2d(last, p.weight(6, 4, 3, 3), p.weight(6), padding=[1, 0], data_format="NHWC"),
        p.F.conv1d(sequence, p.weight(2, 4, 3), padding=1, data_format="NLC"),
        p.F.conv3d(volume, p.weight(2, 3, 2, 3, 3), stride=[1, 2, 1], padding=[0, 1, 1]),
    ],
    "conv_transpose": lambda p, x, last: [
        p.F.conv2d_transpose(x, p.weight(4, 3, 2, 2), p.weight(3), stride=2),
        p.F.conv2d_transpose(x, p.weight(4, 3, 3, 3), stride=2, padding=1, output_padding=[1, 0]),
        p.F.conv2d_transpose(x, p.weight(4, 3, 3, 3), padding=[0, 1, 2, 1], dilation=2, groups=2),
        p.F.conv2d_transpose(x, p.weight(4, 1, 4, 4), stride=2, padding=1, groups=4),
        p.F.conv2d_transpose(x, p.weight(4, 3, 3, 2), padding="SAME"),
        p.F.conv2d_transpose(last, p.weight(4, 3, 3, 3), stride=2, padding="VALID", data_format="NHWC"),
    ],
    "conv_transpose_sized": lambda p, x: [
        p.F.conv2d_transpose(x, p.weight(4, 3, 3, 3), stride=2, padding=1, output_size=[14, 19]),
        p.F.conv2d_transpose(x, p.weight(4, 3, 3, 3), stride=2, padding="SAME"),
    ],
    "pool": lambda p, x, last, volume, sequence: [
        *(
            f(x, 3, 2, pads)
            for f, pads in product((p.F.max_pool2d, p.F.avg_pool2d), (0, 1, "SAME", [0, 1, 2, 1]))
        ),
        *(f(x, k, 2, k - 2, ceil_mode=True) for f, k in product((p.F.max_pool2d, p.F.avg_pool2d), (2, 3))),
        *(p.F.avg_pool2d(x, 3, 1, 1, exclusive=False), p.F.avg_pool2d(last, [3, 2], data_format="NHWC")),
        *(p.F.max_pool2d(x, 2, 1, "SAME", ceil_mode=True), p.F.max_pool2d(x, 2, return_mask=True)[0]),
        *(p.F.max_pool3d(volume, 2), p.F.avg_pool3d(volume, 3, 1, 1), p.F.max_pool1d(sequence, 2)),
        *(p.F.adaptive_avg_pool2d(x, 1), p.F.adaptive_max_pool2d(x, 1)),
    ],
    "pool_sized": lambda p, x: [
        *(p.F.avg_pool2d(x, 3, 2, pads, ceil, False) for pads, ceil in product((1, [0, 1, 2, 1]), BOTH)),
        *(p.F.avg_pool2d(x, 4, 2, "SAME", exclusive=False), p.F.avg_pool2d(x, [8, 2], [8, 2])),
        p.F.max_pool2d(x, 3, [2, 3], 1, ceil_mode=True),
        [
            f(x, size)
            for f in (p.F.adaptive_avg_pool2d, p.F.adaptive_max_pool2d)
            for size in ([7, 5], [3, 4], [1, 3], [9, 20], [2, 6])
        ],
    ],
    "norms": lambda p, x, last, a, fixed: [
        *(batch_norm(p, x, epsilon=0.1), batch_norm(p, last, data_format="NHWC"), batch_norm(p, a[:, :4])),
        batch_norm(p, x, use_global_stats=False),
        p.F.layer_norm(last, [4], p.weight(4), p.weight(4), 1e-3),
        *(p.F.layer_norm(fixed, [6, 8], p.weight(48), p.weight(48)), p.F.layer_norm(fixed, [4, 6, 8])),
        *(p.F.group_norm(x, 2, 0.1, p.weight(4), p.weight(4)), p.F.group_norm(x, 4)),
        p.F.group_norm(last, 2, 1e-5, p.weight(4), p.weight(4), "NHWC"),
        *(p.F.instance_norm(x, weight=p.weight(4), bias=p.weight(4), eps=0.1), p.F.instance_norm(x)),
    ],
    "nearest": lambda p, x: [
        *(p.F.interpolate(x, size) for size in SIZES),
        *(p.F.interpolate(x, scale_factor=scale) for scale in (2, 1.5, 0.6, [3, 0.5])),
    ],
    "uneven_nearest": lambda p, fixed: [
        *(p.F.interpolate(fixed, [size, size]) for size in range(2, 90, 3)),
        *(p.F.interpolate(fixed, scale_factor=scale) for scale in (1.1, 7 / 6, 5 / 3, 7, 8.2)),
    ],
    "bilinear": lambda p, x: [
        p.F.interpolate(x, mode="bilinear", align_corners=corners, align_mode=align, **target)
        for target in [{"size": s} for s in SIZES] + [{"scale_factor": s} for s in (2, 1.5, [0.6, 2.3], 0.2)]
        for corners, align in ((False, 0), (False, 1), (True, 0))
    ],
    "other_interpolations": lambda p, x, last, volume, sequence, size, two: [
        *(p.F.interpolate(x, s, mode="bicubic", align_corners=c) for s, c in product(SIZES[:3], BOTH)),
        *(p.F.interpolate(x, scale_factor=1.5, mode="bicubic"), p.F.interpolate(x, size, mode="bilinear")),
        *(p.F.interpolate(x, [two[0], 5]), p.F.interpolate(x, p.shape(last)[1:3] * 2, mode="bilinear")),
        *(p.F.interpolate(last, [9, 13], mode=mode, data_format="NHWC") for mode in ("nearest", "bilinear")),
        p.F.interpolate(x, scale_factor=p.full([1], 2.0)),
        p.F.interpolate(volume, [5, 3, 8], mode="trilinear", data_format="NCDHW"),
        p.F.interpolate(sequence, [9], mode="linear", data_format="NCW"),
    ],
    "grid_sample": lambda p, x, grid, theta: [
        *(
            p.F.grid_sample(x, grid, *variant)
            for variant in product(("bilinear", "nearest"), ("zeros", "border", "reflection"), BOTH)
        ),
        *(p.F.affine_grid(theta, [2, 1, 3, 4], corners) for corners in BOTH),
    ],
    "yolo_box": lambda p, head, image_size: [
        p.vision.ops.yolo_box(head, image_size, [10, 13, 46, 60], 3, 0.3, 32, scale_x_y=1.1),
        p.vision.ops.yolo_box(head, image_size, [10, 13, 46, 60], 2, 0.3, 16, False, iou_aware=True),
    ],
}
# These are refused until `shapes` fixes their inputs.
NEED_SHAPES = {"conv_transpose_sized", "pool_sized"}
