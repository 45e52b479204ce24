"""How integers stand for real numbers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from htpforge.model.arrays import piecewise

Range = tuple[float, float]
WEIGHT_LIMITS = {8: 127, 16: 32639}
"""HTP splits a 16-bit weight into two signed bytes, so 0x7F7F is the largest that it gets right."""


@dataclass(frozen=True, eq=False)
class Encoding:
    """real = scale * (q - zero_point). It is immutable, and equal by value.

    There is one pair for the whole tensor, or one for each index along `axis`. With a `block_size` the pairs
    have the tensor's shape, but for `axis`, where that many elements share one.
    """

    bits: int
    signed: bool
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None = None
    block_size: int | None = None

    @classmethod
    def of(
        cls,
        dtype: str,
        scale: npt.ArrayLike,
        zero_point: npt.ArrayLike = 0,
        axis: int | None = None,
        block_size: int | None = None,
    ) -> "Encoding":
        """For a type such as `uint16` or `int4`. Scales are rounded to float32, as ONNX and QNN hold them."""
        with np.errstate(over="ignore"):
            scales = np.array(scale, np.float32).reshape(np.shape(scale) if block_size else -1)
        zeros = np.empty(scales.shape, np.int64)
        zeros[...] = zero_point if block_size else np.ravel(zero_point)
        scales.flags.writeable = zeros.flags.writeable = False
        return cls(int(dtype.lstrip("uint")), dtype[0] == "i", scales, zeros, axis, block_size)

    @cached_property
    def _key(self) -> tuple[object, ...]:
        pairs = self.scale.shape, self.scale.tobytes(), self.zero_point.tobytes()
        return self.bits, self.signed, self.axis, self.block_size, *pairs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def dtype(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"

    @property
    def limits(self) -> tuple[int, int]:
        lowest = -(2 ** (self.bits - 1)) if self.signed else 0
        return lowest, lowest + 2**self.bits - 1

    @property
    def step(self) -> float:
        """The scale of a per-tensor encoding."""
        return self.scale.item(0)

    @property
    def zero(self) -> int:
        """The zero point of a per-tensor encoding."""
        return self.zero_point.item(0)

    @property
    def range(self) -> Range:
        """The least and greatest value of a per-tensor encoding."""
        return self.step * (self.limits[0] - self.zero), self.step * (self.limits[1] - self.zero)

    def spread(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The scales and zero points, shaped to broadcast against a tensor."""
        if self.block_size and self.axis is not None:
            blocks = np.arange(shape[self.axis]) // self.block_size
            return self.scale.take(blocks, self.axis), self.zero_point.take(blocks, self.axis)
        dims = [-1 if axis == self.axis else 1 for axis in range(len(shape))]
        return self.scale.reshape(dims), self.zero_point.reshape(dims)

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """What is out of range saturates. Four bits are held in eight."""
        scale, zero = self.spread(values.shape)
        lowest, highest = self.limits[0], WEIGHT_LIMITS[16] if self.dtype == "int16" else self.limits[1]
        return piecewise(
            lambda x, scale, zero: np.clip(np.rint(x / scale) + zero, lowest, highest),
            self.dtype.replace("int4", "int8"),
            *(values, scale.astype(np.float64), zero),
        )

    def dequantize(self, integers: np.ndarray) -> np.ndarray:
        scale, zero = self.spread(integers.shape)
        values = np.array(integers, np.float32)  # as DequantizeLinear does it
        values -= zero.astype(np.float32)
        values *= scale
        return values

    def round(self, values: np.ndarray) -> np.ndarray:
        return self.dequantize(self.quantize(values))
