"""One short function for each ONNX op. Importing a module registers its ops."""

from htpforge.qnn.lowering.ops import (  # noqa: F401
    activations,
    conv,
    elementwise,
    indexing,
    matmul,
    norms,
    pools,
    quantize,
    recurrent,
    reductions,
    resize,
    shapes,
)
