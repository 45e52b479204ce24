"""How a tensor's elements are stored: a QNN type and, for fixed point, an encoding."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from htpforge.model.arrays import name_of, piecewise
from htpforge.model.encoding import WEIGHT_LIMITS, Encoding
from htpforge.qnn.graph import DataType


class Unsupported(Exception):
    """A node that cannot be lowered. The message says why, as the end of a sentence about the node."""


class BeyondHalf(Unsupported):
    """It could be lowered if it were quantized."""


@dataclass(frozen=True)
class Format:
    """Fixed-point activations are always unsigned, as HTP prefers, and have one scale."""

    dtype: DataType
    encoding: Encoding | None = None

    @classmethod
    def fixed(cls, bits: int, scale: float, zero_point: int) -> "Format":
        return cls(DataType[f"UFIXED_POINT_{bits}"], Encoding.of(f"uint{bits}", scale, zero_point))

    @classmethod
    def covering(cls, bits: int, low: float, high: float) -> "Format":
        """The grid over a range and zero. For zero alone it is narrow, which HTP rescales safely."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = (high - low or 1e-4) / (2**bits - 1)
        return cls.fixed(bits, max(scale, float(np.finfo(np.float32).tiny)), -round(low / scale))

    @property
    def is_quantized(self) -> bool:
        return self.dtype.is_quantized

    @property
    def is_fixed_16(self) -> bool:
        return self.dtype is DataType.UFIXED_POINT_16

    @property
    def is_real(self) -> bool:
        return self.is_quantized or self.dtype is DataType.FLOAT_16

    @property
    def bits(self) -> int:
        return self.dtype.bits

    @property
    def scale(self) -> float:
        return self.encoding.step if self.encoding else 0.0

    @property
    def zero(self) -> int:
        return self.encoding.zero if self.encoding else 0

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value that can be stored."""
        return self.encoding.range if self.encoding else (-np.inf, np.inf)

    def spanning(self, low: float, high: float) -> "Format":
        """This element type for an intermediate result with a known range."""
        return Format.covering(self.bits, low, high) if self.is_quantized else self

    def no_finer_than(self, scale: float) -> "Format":
        """A grid that covers this one. Some kernels overflow on a very fine one."""
        if not self.is_quantized or self.scale >= scale:
            return self
        return Format.fixed(self.bits, scale, -round(self.bounds[0] / scale))

    def with_bits(self, bits: int) -> "Format":
        """The same range at another width. Widening keeps every value exactly."""
        if bits == self.bits or not self.is_quantized:
            return self
        if bits > self.bits:
            return Format.fixed(bits, self.scale / 257, self.zero * 257)
        return Format.covering(bits, *self.bounds)

    def symmetric(self) -> "Format":
        """A 16-bit grid with zero in the middle that covers this one."""
        if self.zero == 2**15:
            return self
        low, high = self.bounds
        return Format.fixed(16, max(-low, high) / WEIGHT_LIMITS[16], 2**15)

    def store(self, values: np.ndarray) -> np.ndarray:
        """Values in this format. What is out of range saturates."""
        target = self.dtype.numpy
        if self.encoding:
            return self.encoding.quantize(np.asarray(values))
        if target.kind == "b":
            return np.asarray(values, target)
        limits = np.finfo(target) if target.kind == "f" else np.iinfo(target)
        wide = np.asarray(values, np.float32 if target.kind == "f" else np.int64)
        return piecewise(lambda piece: np.clip(piece, limits.min, limits.max), target, wide)


FP16 = Format(DataType.FLOAT_16)
INT32 = Format(DataType.INT_32)
UINT32 = Format(DataType.UINT_32)
UINT8 = Format(DataType.UINT_8)
BOOL = Format(DataType.BOOL_8)


def plain_format(dtype: np.dtype) -> Format:
    """What an ONNX type without an encoding becomes: floats fp16, and integers int32."""
    if dtype.kind not in "fiub":
        raise Unsupported(f"HTP has no {'string' if dtype.kind == 'O' else dtype.name} tensors")
    return {"f": FP16, "b": BOOL}.get(dtype.kind, INT32)


def quantized_format(scale: np.ndarray, zero_point: np.ndarray) -> Format:
    """The format that QuantizeLinear's inputs describe. A signed grid is the unsigned one, shifted."""
    if scale.size != 1:
        raise Unsupported("HTP takes one scale for an activation, not one for each channel")
    if (kind := name_of(zero_point.dtype)) not in ("uint8", "int8", "uint16", "int16"):
        raise Unsupported(f"HTP takes activations of 8 or 16 bits, not {kind}")
    if not 0 < scale.item() < np.inf:
        raise Unsupported(f"its scale is {scale.item():g}")
    return _unsigned(kind, scale.item(), zero_point.item())


@lru_cache(256)  # A tensor's maker, its QuantizeLinear and its readers all ask.
def _unsigned(kind: str, scale: float, zero_point: int) -> Format:
    limits = np.iinfo(kind)
    return Format.fixed(limits.bits, scale, zero_point - limits.min)
