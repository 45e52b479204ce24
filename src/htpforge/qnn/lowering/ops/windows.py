"""The sliding window that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from htpforge.qnn.lowering.formats import Unsupported

Ints = Sequence[int] | None


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis of the QNN op: a 1-D window has a height of 1."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[int, int]]

    @property
    def is_padded(self) -> bool:
        return any(map(any, self.pads))

    @property
    def params(self) -> dict[str, Any]:
        """As a QNN convolution takes them."""
        return {"stride": self.strides, "dilation": self.dilations, "pad_amount": self.pads}

    @classmethod
    def over(
        cls,
        sizes: Sequence[int],
        kernel: Sequence[int],
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto_pad: str,
    ) -> "Window":
        """From ONNX's attributes, for an input with these spatial sizes."""
        count = len(sizes)
        if not 1 <= count <= 3:
            raise Unsupported(f"HTP takes 1 to 3 spatial axes, not {count}")
        strides, dilations = strides or [1] * count, dilations or [1] * count
        dilations = [dilation if size > 1 else 1 for size, dilation in zip(kernel, dilations, strict=True)]
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * count
        pairs = list(zip(pads[:count], pads[count:], strict=True))
        if auto_pad.startswith("SAME"):
            reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
            totals = [(n - 1) // s * s + r - n for n, s, r in zip(sizes, strides, reach, strict=True)]
            pairs = [halves(max(total, 0), auto_pad) for total in totals]
        one = [1] * (count == 1)
        return cls([*one, *kernel], [*one, *strides], [*one, *dilations], [(0, 0)] * len(one) + pairs)


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def spatial(shape: Sequence[int]) -> list[int]:
    """The spatial sizes of an ONNX shape, as the QNN op has them."""
    return [1] * (len(shape) == 3) + list(shape[2:])
