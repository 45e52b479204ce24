"""How integers stand for real numbers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from htpforge.model.arrays import piecewise

Range = tuple[float, float]
BLOCK_SIZES = 16, 32
"""Of 4-bit weights. Larger blocks compile, and crash the emulator at some shapes."""
BLOCK_STEPS = 16
"""In LPBQ a block's scale is 1 to 16 times its output channel's."""
WEIGHT_LIMITS = {4: 7, 8: 127, 16: 32639}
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
        zeros[...] = zero_point if block_size else np.asarray(zero_point).ravel()
        scales.setflags(write=False)
        zeros.setflags(write=False)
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

    @cached_property
    def in_bytes(self) -> "Encoding":
        """For symmetric 4-bit weights: the 8-bit encoding, by output channel, that HTP unpacks them to."""
        if self.bits != 4:
            return self
        if not self.block_size:
            return Encoding.of("int8", self.scale, 0, self.axis)
        others = [axis for axis in range(self.scale.ndim) if axis != self.axis]
        channels = max(others, key=self.scale.shape.__getitem__)
        return Encoding.of("int8", self.scale.max(self.axis) / BLOCK_STEPS, 0, channels)

    @property
    def block_steps(self) -> np.ndarray:
        """Each block's scale in those of its channel, as [channel, block]."""
        assert self.axis is not None
        scales = np.moveaxis(self.scale, self.axis, -1).reshape(self.in_bytes.scale.size, -1)
        return scales / self.in_bytes.scale[:, None]

    @property
    def is_lpbq(self) -> bool:
        is_blocked = self.dtype == "int4" and self.block_size in BLOCK_SIZES and not self.zero_point.any()
        return is_blocked and np.allclose(steps := self.block_steps, np.rint(steps).clip(1), 1e-5, 0)

    def spread(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The scales and zero points, shaped to broadcast against a tensor."""
        if self.block_size and self.axis is not None:
            blocks = np.arange(shape[self.axis]) // self.block_size
            zeros = (
                self.zero_point.take(blocks, self.axis) if self.zero_point.any() else np.zeros((), np.int64)
            )
            return self.scale.take(blocks, self.axis), zeros
        dims = [-1 if axis == self.axis else 1 for axis in range(len(shape))]
        return self.scale.reshape(dims), self.zero_point.reshape(dims)

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """What is out of range saturates. Four bits are held in eight."""
        scale, zero = self.spread(values.shape)
        lowest, highest = self.limits[0], WEIGHT_LIMITS[16] if self.dtype == "int16" else self.limits[1]

        def steps(x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
            found = np.asarray(x / scale)
            np.rint(found, out=found)
            found += zero
            return found.clip(lowest, highest, out=found)

        wide = scale.astype(np.float64), zero.astype(np.float64)
        return piecewise(steps, self.dtype.replace("int4", "int8"), values, *wide)

    def dequantize(self, integers: np.ndarray) -> np.ndarray:
        scale, zero = self.spread(integers.shape)
        values = np.array(integers, np.float32)  # as DequantizeLinear does it
        values -= zero.astype(np.float32)
        values *= scale
        return values

    def round(self, values: np.ndarray) -> np.ndarray:
        return self.dequantize(self.quantize(values))
