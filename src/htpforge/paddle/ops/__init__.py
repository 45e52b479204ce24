"""One function for each Paddle op. Importing this package registers them all."""

from htpforge.paddle.ops import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    creation,
    detection,
    indexing,
    layout,
    linear,
    norms,
    pooling,
    quantized,
    recurrent,
    reductions,
    resize,
    selection,
    shaping,
    slicing,
)
