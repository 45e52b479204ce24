"""One function for each Paddle op. Importing this package registers them all."""

from htpforge.paddle.ops import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    creation,
    layout,
    linear,
    norms,
    pooling,
    reductions,
    resize,
    shaping,
    slicing,
)
