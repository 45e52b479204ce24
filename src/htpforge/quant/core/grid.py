"""The ways to choose a grid: the encoding that a tensor is rounded to."""

import math

import numpy as np

from htpforge.model.encoding import WEIGHT_LIMITS, Encoding, Range

MIN_SPAN = 1e-4  # as in Qualcomm's converter; it keeps the scale of an all-zero tensor above 0


def snap(low: float, high: float) -> Range:
    """Widen a measured range to 6 significant bits, so that a CPU's last-bit differences rarely show."""

    def outward(value: float) -> float:
        mantissa, exponent = math.frexp(max(value, 0.0))
        return math.ldexp(math.ceil(mantissa * 64 - 1 / 256) / 64, exponent)  # 1.0000001 is still 1

    return -outward(-low), outward(high)


def covering(low: float, high: float, bits: int) -> Encoding:
    """The finest unsigned grid that holds 0 and reaches both ends."""
    low = min(low, 0.0)
    high = max(high, 0.0, low + MIN_SPAN)
    steps = 2**bits - 1
    ideal = -low / (high - low) * steps
    zeros = {min(max(zero, low < 0), steps - (high > 0)) for zero in (math.floor(ideal), math.ceil(ideal))}
    scale, zero = min((max(-low / max(z, 1), high / max(steps - z, 1)), z) for z in zeros)
    return Encoding.of(f"uint{bits}", scale, zero)


def centred(peak: float) -> Encoding:
    """An unsigned 16-bit grid with 0 in the middle, for what HTP treats as 16-bit weights."""
    return Encoding.of("uint16", max(peak, MIN_SPAN) / WEIGHT_LIMITS[16], 2**15)


def asymmetric(values: np.ndarray, bits: int) -> Encoding:
    """The per-tensor grid that Qualcomm's converter gives a constant."""
    low = float(values.min(initial=0))
    high = max(float(values.max(initial=0)), low + MIN_SPAN)
    scale = (high - low) / (2**bits - 1)
    return Encoding.of(f"uint{bits}", scale, -round(low / scale))


def for_operand(values: np.ndarray, bits: int) -> Encoding:
    """A grid for a constant operand. A lone value, such as an exponent, is held exactly."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if (low == 0) != (high == 0) and np.all((values == 0) | (values == low + high)):
        half = 2 ** (bits - 1)
        return Encoding.of(f"uint{bits}", max(high - low, 1e-30) / half, half if low else 0)
    return asymmetric(values, bits)


def symmetric(
    values: np.ndarray, bits: int, axis: int | None, least_scale: np.ndarray | float = 0
) -> Encoding:
    """A signed grid for weights, with a scale for each index along `axis`."""
    others = tuple(index for index in range(values.ndim) if index != axis)
    peaks = np.maximum(np.maximum(values.max(others), -values.min(others)).astype(np.float64), 1e-12)
    least = np.max(least_scale) if axis is None else least_scale
    return Encoding.of(f"int{bits}", np.maximum(peaks / WEIGHT_LIMITS[bits], least), 0, axis)
