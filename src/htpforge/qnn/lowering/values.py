"""What stands for an ONNX tensor while lowering: a view of a QNN tensor, or a constant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from htpforge.graph.views import Shape, View
from htpforge.model.encoding import Encoding
from htpforge.qnn.graph import Tensor
from htpforge.qnn.lowering.formats import Format, Unsupported


@dataclass(frozen=True, eq=False)
class Activation:
    """`view` reads `tensor` in the ONNX tensor's shape and order."""

    tensor: Tensor
    view: View

    @classmethod
    def of(cls, tensor: Tensor) -> "Activation":
        return cls(tensor, View.dense(tensor.shape))

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def format(self) -> Format:
        return format_of(self.tensor)

    @property
    def is_real(self) -> bool:
        return self.format.is_real

    def reshaped(self, shape: Sequence[int]) -> "Activation":
        return Activation(self.tensor, self.view.reshaped(shape))


@dataclass(frozen=True, eq=False)
class Constant:
    """With an `encoding`, `data` holds quantized steps."""

    name: str
    data: np.ndarray
    encoding: Encoding | None = None

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def is_real(self) -> bool:
        return self.encoding is not None or self.data.dtype.kind == "f"

    @property
    def values(self) -> np.ndarray:
        if self.encoding is None:
            return self.data
        if self.encoding.bits <= 16:
            return self.encoding.dequantize(self.data)
        scale, zero_point = self.encoding.spread(self.shape)
        return (self.data.astype(np.float64) - zero_point) * scale

    def reshaped(self, shape: Sequence[int]) -> "Constant":
        data, encoding = self.data.reshape(shape), self.encoding
        if encoding is None or encoding.axis is None or data.shape == self.shape:
            return replace(self, data=data)
        place = prod(self.shape[: encoding.axis]), self.shape[encoding.axis]
        for axis, size in enumerate(shape):
            if (prod(shape[:axis]), size) == place:
                blocks = (*shape[:axis], -1, *shape[axis + 1 :]) if encoding.block_size else (-1,)
                pairs = {
                    "scale": encoding.scale.reshape(blocks),
                    "zero_point": encoding.zero_point.reshape(blocks),
                }
                return Constant(self.name, data, replace(encoding, axis=axis, **pairs))  # type: ignore[arg-type]
        return self._by_element(encoding, lambda part: part.reshape(shape))

    def transposed(self, perm: Sequence[int]) -> "Constant":
        data, encoding = self.data.transpose(perm), self.encoding
        if encoding is None or encoding.axis is None:
            return replace(self, data=data)
        if encoding.block_size:
            encoding = replace(
                encoding, scale=encoding.scale.transpose(perm), zero_point=encoding.zero_point.transpose(perm)
            )
        return Constant(self.name, data, replace(encoding, axis=list(perm).index(encoding.axis or 0)))

    def _by_element(self, encoding: Encoding, move: Callable[[np.ndarray], np.ndarray]) -> "Constant":
        """Moved so that its scales lie along no one axis."""
        scale, zero_point = (move(np.broadcast_to(part, self.shape)) for part in encoding.spread(self.shape))
        return Constant(self.name, move(self.data), Encoding.of(encoding.dtype, scale, zero_point, 0, 1))


Value = Activation | Constant


def format_of(tensor: Tensor) -> Format:
    return Format(tensor.dtype, tensor.encoding)


def known(value: Value, what: str) -> np.ndarray:
    """The contents of an input that HTP needs when it compiles."""
    if not isinstance(value, Constant):
        raise Unsupported(f"its {what} must be constant")
    return value.values


def with_rank(value: Value, rank: int) -> Value:
    """With leading axes of size 1, as broadcasting adds them."""
    return value.reshaped((1,) * (rank - len(value.shape)) + value.shape)
