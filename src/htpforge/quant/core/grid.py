"""The integer grid that a tensor is rounded to, and the ways to choose one."""

import math
from dataclasses import dataclass

import numpy as np

Range = tuple[float, float]
MIN_SPAN = 1e-4  # as in Qualcomm's converter; it keeps the scale of an all-zero tensor above 0
WEIGHT_LIMITS = {8: 127, 16: 32639}
"""HTP splits a 16-bit weight into two signed bytes, so 0x7F7F is the largest that it gets right."""


@dataclass(frozen=True)
class Grid:
    """real = scale * (q - zero_point): one pair for the tensor, or one for each index along `axis`."""

    dtype: str
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @classmethod
    def of(cls, dtype: str, scale: object, zero_point: object = 0, axis: int | None = None) -> "Grid":
        """From scalars or arrays. Scales are rounded to float32, as ONNX and QNN store them."""
        scales = np.asarray(scale, np.float32).ravel()
        zero_points = np.broadcast_to(np.asarray(zero_point, np.int64).ravel(), scales.shape)
        return cls(dtype, tuple(scales.tolist()), tuple(zero_points.tolist()), axis)

    @property
    def bits(self) -> int:
        return np.dtype(self.dtype).itemsize * 8

    @property
    def range(self) -> Range:
        """The least and greatest value of a per-tensor grid."""
        limits, scale, zero = np.iinfo(self.dtype), self.scales[0], self.zero_points[0]
        return scale * (limits.min - zero), scale * (limits.max - zero)

    def quantize(self, values: np.ndarray) -> np.ndarray:
        scale, zero = self._broadcast(values.ndim)
        limits = np.iinfo(self.dtype)
        highest = WEIGHT_LIMITS[16] if self.dtype == "int16" else limits.max
        steps = np.asarray(values / scale)  # worked on in place, since an embedding table can be huge
        np.rint(steps, out=steps)
        steps += zero
        return np.clip(steps, limits.min, highest, out=steps).astype(self.dtype)

    def dequantize(self, integers: np.ndarray) -> np.ndarray:
        scale, zero = self._broadcast(integers.ndim)
        values = np.array(integers, np.float32)  # as DequantizeLinear does it
        values -= zero.astype(np.float32)
        values *= scale.astype(np.float32)
        return values

    def round(self, values: np.ndarray) -> np.ndarray:
        return self.dequantize(self.quantize(values))

    def _broadcast(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.reshape(self.scales, shape), np.reshape(self.zero_points, shape)


def snap(low: float, high: float) -> Range:
    """Widen a measured range to 6 significant bits, so that a CPU's last-bit differences rarely show."""

    def outward(value: float) -> float:
        mantissa, exponent = math.frexp(max(value, 0.0))
        return math.ldexp(math.ceil(mantissa * 64 - 1 / 256) / 64, exponent)  # 1.0000001 is still 1

    return -outward(-low), outward(high)


def covering(low: float, high: float, bits: int) -> Grid:
    """The finest unsigned grid that holds 0 and reaches both ends."""
    low = min(low, 0.0)
    high = max(high, 0.0, low + MIN_SPAN)
    steps = 2**bits - 1
    ideal = -low / (high - low) * steps
    zeros = {min(max(zero, low < 0), steps - (high > 0)) for zero in (math.floor(ideal), math.ceil(ideal))}
    scale, zero = min((max(-low / max(z, 1), high / max(steps - z, 1)), z) for z in zeros)
    return Grid.of(f"uint{bits}", scale, zero)


def centred(peak: float) -> Grid:
    """An unsigned 16-bit grid with 0 in the middle, for what HTP treats as 16-bit weights."""
    return Grid.of("uint16", max(peak, MIN_SPAN) / WEIGHT_LIMITS[16], 2**15)


def asymmetric(values: np.ndarray, bits: int) -> Grid:
    """The per-tensor grid that Qualcomm's converter gives a constant."""
    low = float(values.min(initial=0))
    high = max(float(values.max(initial=0)), low + MIN_SPAN)
    scale = (high - low) / (2**bits - 1)
    return Grid.of(f"uint{bits}", scale, -round(low / scale))


def for_operand(values: np.ndarray, bits: int) -> Grid:
    """A grid for a constant operand. A lone value, such as an exponent, is held exactly."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if (low == 0) != (high == 0) and np.all((values == 0) | (values == low + high)):
        half = 2 ** (bits - 1)
        return Grid.of(f"uint{bits}", max(high - low, 1e-30) / half, half if low else 0)
    return asymmetric(values, bits)


def symmetric(values: np.ndarray, bits: int, axis: int | None, least_scale: np.ndarray | float = 0) -> Grid:
    """A signed grid for weights, with a scale for each index along `axis`."""
    others = tuple(index for index in range(values.ndim) if index != axis)
    peaks = np.maximum(np.abs(values).max(axis=others).astype(np.float64), 1e-12)
    least = np.max(least_scale) if axis is None else least_scale
    return Grid.of(f"int{bits}", np.maximum(peaks / WEIGHT_LIMITS[bits], least), 0, axis)
