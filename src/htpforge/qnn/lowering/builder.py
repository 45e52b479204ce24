"""What an op's lowering is handed: it adds nodes, and brings their inputs into a layout and a format."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from htpforge.graph.views import MAX_TENSOR_RANK, Run, Shape, View, inverse, transposes
from htpforge.model.static import Node, StaticModel
from htpforge.qnn.graph import DataType, Role, Tensor
from htpforge.qnn.lowering.draft import Draft
from htpforge.qnn.lowering.formats import FP16, BeyondHalf, Format, Unsupported, plain_format
from htpforge.qnn.lowering.layouts import MAX_RANK, Layout, axis_order, stored_shape
from htpforge.qnn.lowering.values import Activation, Constant, Value, format_of
from htpforge.qnn.lowering.wanted import shape_of, wanted_format

MAX = 10
"""ElementWiseBinary's operation."""

AS_GOOD_AS_INFINITE = 1e9
"""Constants from here on are masks or open bounds, which mean the same when they saturate."""

_NOT_FOR = {
    DataType.INT_32: ("DepthToSpace", "PoolMax2d", "ReduceMean", "SpaceToDepth"),
    DataType.BOOL_8: ("GatherElements", "ScatterElements"),
}


class Builder:
    step: Node
    """The ONNX node being lowered."""

    def __init__(self, model: StaticModel) -> None:
        self.model = model
        self.draft = Draft([*model.inputs, *model.outputs])
        self._ordered: dict[tuple[int, tuple[Run, ...]], Tensor] = {}
        self._derived: dict[tuple[Any, ...], Tensor] = {}

    @property
    def shape(self) -> Shape:
        """Of the ONNX node's first output."""
        return shape_of(self.model, self.step.outputs[0])

    @property
    def wanted(self) -> Format:
        """The format that the model asks for the node's first output."""
        return wanted_format(self.model, self.step.outputs[0])

    def result_format(self, *inputs: Value) -> Format:
        """The format to compute in: the widest among the real inputs and the output, fp16 above all."""
        wanted = self.wanted
        formats = [x.format for x in inputs if isinstance(x, Activation) and x.is_real]
        if not wanted.is_quantized:
            return wanted
        if FP16 in formats:
            return FP16
        return wanted.with_bits(max(format.bits for format in (wanted, *formats)))

    def node(
        self, type: str, inputs: Sequence[Tensor], shape: Shape, format: Format, **params: Any
    ) -> Tensor:
        return self.nodes(type, inputs, [(shape, format)], **params)[0]

    def nodes(
        self, type: str, inputs: Sequence[Tensor], results: Sequence[tuple[Shape, Format]], **params: Any
    ) -> list[Tensor]:
        """Add one node that has several outputs."""
        if type in _NOT_FOR.get(inputs[0].dtype, ()):
            raise Unsupported(
                f"HTP's {type} takes no {'integers' if inputs[0].dtype.bits > 8 else 'booleans'}"
            )
        outputs = [self.draft.tensor(self.step.outputs[0] or self.step.name, *result) for result in results]
        self.draft.node(self.step.name, type, inputs, outputs, params, str(self.step))
        return outputs

    def op(
        self,
        type: str,
        inputs: Sequence[Value | Tensor],
        layout: Layout,
        format: Format,
        shape: Shape | None = None,
        **params: Any,
    ) -> Activation:
        """Add a node that runs in a layout. Its result has `shape`, by default the ONNX node's."""
        shape = self.shape if shape is None else shape
        tensors = [x if isinstance(x, Tensor) else self.place(x, layout, format) for x in inputs]
        return self.read(
            self.node(type, tensors, stored_shape(shape, layout), format, **params), layout, shape
        )

    def read(self, tensor: Tensor, layout: Layout, shape: Shape) -> Activation:
        """The value of an ONNX shape that a tensor holds in a layout."""
        order = axis_order(layout, len(shape))
        view = View.dense([shape[axis] for axis in order]).transposed(inverse(order))
        assert view is not None
        return Activation(tensor, view)

    def place(self, x: Value, layout: Layout, like: Format | None = None) -> Tensor:
        """A tensor that holds the value in a layout. A real value also takes the element type of `like`."""
        x = self.transpose(x, axis_order(layout, len(x.shape))).reshaped(stored_shape(x.shape, layout))
        return self.dense(x, like)

    def dense(self, x: Value, like: Format | None = None) -> Tensor:
        """A tensor that holds the value in its own shape and order."""
        if isinstance(x, Constant):
            return self.convert(x, constant_format(x, like)).tensor
        return self._reshape(self._in_order(self.activation(x, like)), x.shape or (1,))

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        if isinstance(x, Constant):
            return x.transposed(perm)
        view = x.view.transposed(perm)
        if view is None:
            return self.transpose(Activation(self._in_order(x), View.dense(x.shape)), perm)
        return Activation(x.tensor, view)

    def activation(self, x: Value, like: Format | None = None) -> Activation:
        """The value as a view of a tensor, for an op that runs on whatever is stored."""
        if isinstance(x, Constant):
            return self.convert(x, constant_format(x, like))
        return self.retype(x, like) if like else x

    def retype(self, x: Activation, like: Format) -> Activation:
        """A real value with the element type of `like`, and its own range where it has one."""
        if not (x.is_real and like.is_real):
            return x
        both_fixed = like.is_quantized and x.format.is_quantized
        return self.convert(x, x.format.with_bits(like.bits) if both_fixed else like)

    def convert(self, x: Value, format: Format) -> Activation:
        """A real value in exactly this format."""
        if isinstance(x, Constant):
            _check_range(x, format)
            tensor = self.draft.constant(x.name, format.store(x.values), format.dtype, format.encoding)
            return Activation(tensor, View.dense(x.shape))
        if x.format == format:
            return x
        if (
            x.tensor.role is Role.INPUT
            and x.format.is_quantized
            and format.is_fixed_16
            and x.format.bits == 8
        ):
            # HTP cannot widen an input on its way to a convolution, unless another op has read it first.
            lowest = x.format.store(np.array(x.format.bounds[:1]))
            inputs = [x.tensor, self.draft.constant("lowest", lowest, x.format.dtype, x.format.encoding)]
            x = Activation(
                self.node("ElementWiseBinary", inputs, x.tensor.shape, x.format, operation=MAX), x.view
            )
        type = "Dequantize" if format == FP16 else "Quantize" if x.format == FP16 else "Convert"
        return Activation(self._derive(type, x.tensor, x.tensor.shape, format), x.view)

    def settled(self, x: Activation) -> Activation:
        """The value as a plain reshape of a tensor, if an earlier op has had it transposed so."""
        tensor = self._ordered.get((id(x.tensor), x.view.runs))
        return x if tensor is None else Activation(tensor, View.dense(x.shape))

    def _in_order(self, x: Activation) -> Tensor:
        """A tensor of any shape whose elements lie in the value's order."""
        x = self.settled(x)
        tensor = x.tensor
        for shape, perm in transposes(tensor.shape, x.view, MAX_TENSOR_RANK if x.is_real else MAX_RANK):
            moved = tuple(shape[axis] for axis in perm)
            tensor = self._derive("Transpose", self._reshape(tensor, shape), moved, perm=perm)
        self._ordered[id(x.tensor), x.view.runs] = tensor
        return tensor

    def _reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        return tensor if tensor.shape == shape else self._derive("Reshape", tensor, shape)

    def _derive(
        self, type: str, source: Tensor, shape: Shape, format: Format | None = None, **params: Shape
    ) -> Tensor:
        """Another form of a tensor, made once however many ops want it."""
        if source.data is not None and format is None:
            data = source.data.transpose(params["perm"]) if params else source.data.reshape(shape)
            return self.draft.constant(source.name, data, source.dtype, source.encoding)
        key = (id(source), type, shape, format, *params.values())
        if key not in self._derived:
            name = f"{source.name}_{type.lower()}"
            self._derived[key] = self.draft.tensor(name, shape, format or format_of(source))
            self.draft.node(f"{name}_op", type, [source], [self._derived[key]], params, str(self.step))
        return self._derived[key]


def constant_format(x: Constant, like: Format | None) -> Format:
    """The constant's own grid if an op in `like` can take it, or else one that covers its values."""
    if not x.is_real:
        return plain_format(x.data.dtype)
    if like is None or not like.is_quantized:
        return FP16
    if (own := x.encoding) and own.axis is None and own.bits <= like.bits:
        return Format.fixed(own.bits, own.step, own.zero - own.limits[0]).with_bits(like.bits)
    if not np.isfinite(x.values).all():
        raise Unsupported(f"its constant '{x.name}' is not finite, so it cannot be quantized")
    return Format.covering(like.bits, float(x.values.min()), float(x.values.max()))


def _check_range(x: Constant, format: Format) -> None:
    if format == FP16:
        sizes = np.abs(x.values)
        if ((sizes > np.finfo(np.float16).max) & (sizes < AS_GOOD_AS_INFINITE)).any():
            raise BeyondHalf(f"its constant '{x.name}' has values beyond fp16's 65504")
    elif not format.is_quantized and x.data.dtype.kind in "iu" and (format.store(x.data) != x.data).any():
        raise Unsupported(f"its constant '{x.name}' has values beyond int32")
