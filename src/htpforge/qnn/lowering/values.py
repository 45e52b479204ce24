"""What stands for an ONNX tensor while lowering: a view of a QNN tensor, or a constant."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from htpforge.graph.views import Shape, View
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
    """With a `scale`, `data` holds quantized steps; `scale` and `zero_point` broadcast against it."""

    name: str
    data: np.ndarray
    scale: np.ndarray | None = None
    zero_point: np.ndarray | int = 0

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def is_real(self) -> bool:
        return self.scale is not None or self.data.dtype.kind == "f"

    @property
    def has_one_scale(self) -> bool:
        return self.scale is not None and self.scale.size == 1

    @property
    def values(self) -> np.ndarray:
        if self.scale is None:
            return self.data
        precision = np.float64 if self.data.itemsize > 2 else np.float32
        return (self.data.astype(precision) - np.asarray(self.zero_point, precision)) * self.scale

    def reshaped(self, shape: Sequence[int]) -> "Constant":
        data = self.data.reshape(shape)
        if self.scale is None:
            return replace(self, data=data)
        scale, zero_point = (self._spread(part, tuple(shape)) for part in (self.scale, self.zero_point))
        return Constant(self.name, data, scale, zero_point)

    def transposed(self, perm: Sequence[int]) -> "Constant":
        if self.scale is None or self.scale.size == 1:
            return replace(self, data=self.data.transpose(perm))
        data, scale, zero_point = (np.transpose(p, perm) for p in (self.data, self.scale, self.zero_point))
        return Constant(self.name, data, scale, zero_point)

    def _spread(self, part: np.ndarray | int, shape: Shape) -> np.ndarray:
        """A scale or zero point for the data in a new shape, along as few axes as it can be."""
        if np.size(part) == 1:
            return np.reshape(part, ())
        grid = np.asarray(part)
        old = int(np.argmax(np.array(grid.shape) > 1))
        before, after = prod(self.shape[:old]), prod(self.shape[old:]) // grid.size
        sizes = [1] * len(shape)
        for axis, size in enumerate(shape):
            if prod(shape[:axis]) >= before and prod(shape[axis + 1 :]) >= after:
                sizes[axis] = size
        if prod(sizes) == grid.size == self.shape[old]:
            return grid.reshape(sizes)
        return np.broadcast_to(grid, self.shape).reshape(shape)


Value = Activation | Constant


def format_of(tensor: Tensor) -> Format:
    if tensor.encoding is None:
        return Format(tensor.dtype)
    return Format(tensor.dtype, tensor.encoding.scales[0], tensor.encoding.offsets[0])


def known(value: Value, what: str) -> np.ndarray:
    """The contents of an input that HTP needs when it compiles."""
    if not isinstance(value, Constant):
        raise Unsupported(f"its {what} must be constant")
    return value.values


def with_rank(value: Value, rank: int) -> Value:
    """With leading axes of size 1, as broadcasting adds them."""
    return value.reshaped((1,) * (rank - len(value.shape)) + value.shape)
