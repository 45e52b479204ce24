"""From a static ONNX model, quantized or not, to one typed QNN graph."""

from htpforge.qnn.lowering import ops  # noqa: F401  (registers the lowerings)
from htpforge.qnn.lowering.walk import lower, unlowerable

__all__ = ["lower", "unlowerable"]
