"""Convolutions, and the padding rules that pools share with them."""

from collections.abc import Sequence

from htpforge.paddle.builder import Builder, Dim, Value
from htpforge.paddle.registry import Unsupported, converts
from htpforge.paddle.tensors import (
    Ints,
    channel_first,
    fixed,
    ints,
    reshape,
    restore_layout,
    sizes_of,
    take,
    unsqueeze,
)


def per_axis(values: Sequence[int] | None, rank: int, what: str) -> list[int]:
    """Strides, dilations or a kernel: one positive number for each spatial axis."""
    listed = [1] * rank if values is None else list(values)
    if len(listed) != rank or min(listed) < 1:
        raise ValueError(f"its {what} cannot be {listed}")
    return listed


def window_pads(
    algorithm: str,
    paddings: Sequence[int],
    extent: Sequence[Dim],
    kernel: Sequence[int],
    strides: Sequence[int],
) -> list[int] | None:
    """The pads in ONNX's order, all starts and then all ends. None if SAME needs sizes that are dynamic."""
    rank = len(extent)
    if algorithm == "VALID":
        return [0] * 2 * rank
    if algorithm == "SAME":
        totals = []
        for size, window, stride in zip(extent, kernel, strides, strict=True):
            if stride > 1 and window > 1 and not isinstance(size, int):
                return None
            totals.append(max(window - (size % stride or stride if isinstance(size, int) else 1), 0))
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]
    if algorithm != "EXPLICIT":
        raise Unsupported(f"the padding algorithm {algorithm} is not supported")
    if len(paddings) not in (0, rank, 2 * rank) or min(paddings, default=0) < 0:
        raise ValueError(f"its paddings cannot be {list(paddings)}")
    return [*paddings[::2], *paddings[1::2]] if len(paddings) > rank else list(paddings or [0] * rank) * 2


def _check_channels(x: Value, expected: int) -> None:
    if isinstance(x.shape[1], int) and x.shape[1] != expected:
        raise ValueError(f"its filter takes {expected} channels")


@converts("conv2d", "conv3d", "depthwise_conv2d")
def conv(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] | None = None,
    paddings: Sequence[int] = (),
    padding_algorithm: str = "EXPLICIT",
    dilations: Sequence[int] | None = None,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Value:
    x = channel_first(g, x, data_format)
    kernel = per_axis([fixed(dim, "its kernel's size") for dim in weight.shape[2:]], x.rank - 2, "kernel")
    strides = per_axis(strides, len(kernel), "strides")
    dilations = per_axis(None if padding_algorithm == "SAME" else dilations, len(kernel), "dilations")
    pads = window_pads(padding_algorithm, paddings, x.shape[2:], kernel, strides)
    if isinstance(weight.shape[1], int):
        _check_channels(x, weight.shape[1] * groups)
    result = g.op(
        "Conv",
        x,
        weight,
        bias,
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        group=groups,
        pads=pads,
        auto_pad=None if pads else "SAME_UPPER",
    )
    return restore_layout(g, result, data_format)


@converts("conv2d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(
    g: Builder,
    x: Value,
    weight: Value,
    size: Ints | None = None,
    bias: Value | None = None,
    *,
    strides: Sequence[int] | None = None,
    paddings: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    padding_algorithm: str = "EXPLICIT",
    dilations: Sequence[int] | None = None,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Value:
    """`output_size`, and SAME padding with a stride, need fixed shapes."""
    x = channel_first(g, x, data_format)
    kernel = per_axis([fixed(dim, "its kernel's size") for dim in weight.shape[2:]], x.rank - 2, "kernel")
    rank = len(kernel)
    strides = per_axis(strides, rank, "strides")
    dilations = per_axis(None if padding_algorithm == "SAME" else dilations, rank, "dilations")
    _check_channels(x, fixed(weight.shape[0], "its number of channels"))
    wanted = ints(size, "output size")
    extent = x.shape[2:]
    pads = window_pads(padding_algorithm, paddings, extent, kernel, strides)
    if pads is None or wanted:
        extent = tuple(fixed(dim, "its input's height and width") for dim in extent)
    assert pads is not None
    extra = list(output_padding) or [0] * rank
    for i, length in enumerate(wanted):
        natural = (int(extent[i]) - 1) * strides[i] + dilations[i] * (kernel[i] - 1) + 1
        extra[i] = length - (natural - pads[i] - pads[rank + i])
    result = g.op(
        "ConvTranspose",
        x,
        weight,
        bias,
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        group=groups,
        pads=pads,
        output_padding=extra if any(extra) else None,
    )
    return restore_layout(g, result, data_format)


@converts("unfold")
def unfold(
    g: Builder,
    x: Value,
    *,
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    kernel, strides = per_axis(kernel_sizes, 2, "kernel"), per_axis(strides, 2, "strides")
    if kernel[0] * kernel[1] > 1024:
        raise Unsupported(f"a kernel of {kernel} is too large")
    top, left, bottom, right = paddings
    if any(paddings):
        x = g.op("Pad", x, [0, 0, top, left, 0, 0, bottom, right])

    def taps(value: Value, i: int) -> list[Value]:
        offsets = [tap * dilations[i] for tap in range(kernel[i])]
        return [take(g, value, 2 + i, o, o - offsets[-1] or 2**31, strides[i]) for o in offsets]

    patches = [unsqueeze(g, patch, [2]) for row in taps(x, 0) for patch in taps(row, 1)]
    return reshape(g, g.op("Concat", *patches, axis=2), [0, sizes_of(g, x)[1] * len(patches), -1])


@converts("deformable_conv")
def deformable_conv(
    g: Builder,
    x: Value,
    offset: Value,
    weight: Value,
    mask: Value | None = None,
    *,
    strides: Sequence[int] | None = None,
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] | None = None,
    deformable_groups: int = 1,
    groups: int = 1,
) -> Value:
    """With or without a mask. It needs opset 19."""
    steps = {"strides": per_axis(strides, 2, "strides"), "dilations": per_axis(dilations, 2, "dilations")}
    shape = [x.shape[0], weight.shape[0], *offset.shape[2:]]
    options = {"pads": list(paddings) * 2, "group": groups, "offset_group": deformable_groups, **steps}
    return g.op("DeformConv", x, weight, offset, None, mask, shape=shape, **options)
