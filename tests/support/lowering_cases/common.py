"""Inputs that many cases use."""

import numpy as np

from support.lowering import op, real

IMAGE = (1, 6, 7, 9)


def image():
    return real(*IMAGE)


def scales(*factors):
    return np.array(factors, np.float32)


def channel_last(x):
    """The same values in a tensor that is surely stored channel-last."""
    return op("MaxPool", x, kernel_shape=[1] * (len(x.shape) - 2))
