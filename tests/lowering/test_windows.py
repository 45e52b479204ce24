"""Convolutions, pools and resizes that HTP gets wrong, or crashes on, at some sizes."""

import hunt
import numpy as np
import pytest
from blocks import conv, features

from support.cases import HALF, NARROW, WIDE, wrong


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    monkeypatch.setattr(hunt, "ERROR_ALLOWED", 0.005)


def spiky(g, shape):
    """On even values, a window that misses some of its pixels would still give about the right result."""
    return g.op("Abs", g.input(g.weights(2, *shape) ** 31))


def layer(g, x, outputs, kernel, group=1, **settings):
    settings.setdefault("pads", [size // 2 for size in kernel] * 2)
    weights = g.weights(outputs, x.shape[1] // group, *kernel)
    return g.op("Conv", x, weights, g.weights(outputs), group=group, **settings)


@pytest.mark.parametrize("target", [NARROW, WIDE], ids=str)
def test_large_patches_are_pooled(target):
    def build(g, op, size):
        x = spiky(g, (1, 8, 24, 32)) if op == "MaxPool" else g.real((1, 8, 24, 32), 0, 1)
        g.op(op, x, kernel_shape=[size, size], strides=[size, size])

    assert wrong(target, build, ["MaxPool", "AveragePool"], [4, 8, 12]) == {}


def test_a_max_pool_reads_its_whole_window_and_no_more():
    def build(g, case):
        shape, kernel, stride = case
        g.op("MaxPool", spiky(g, (1, 32, *shape)), kernel_shape=kernel, strides=[stride] * len(kernel))

    assert wrong(HALF, build, [((24, 32), (7, 7), 2), ((8,), (4,), 7), ((16, 16), (10, 10), 10)]) == {}


@pytest.mark.parametrize("target", [NARROW, WIDE], ids=str)
def test_a_window_of_nine_reads_three_colours(target):
    def build(g, group, stride):
        layer(g, g.real((1, 3, 16, 16), -1, 1), 3, (9, 9), group, strides=[stride] * 2)

    assert wrong(target, build, [1, 3], [1, 2]) == {}


def test_a_few_8_bit_channels_are_enlarged_four_times():
    def build(g, channels):
        g.op("Resize", g.real((1, channels, 8, 16), -1, 1), None, None, [1, channels, 32, 64], mode="linear")

    assert wrong(NARROW, build, [1, 3, 16]) == {}


@pytest.mark.parametrize("target", [WIDE, HALF], ids=str)
def test_a_border_of_ones_is_not_taken_for_a_layers_padding(target):
    def build(g, sides, window):
        axes = list(range(2, 2 + len(sides)))
        x = g.op("Pad", features(g, (1, 8, *sides)), [1] * len(axes) + [0] * len(axes), 1.0, axes)
        kernel, stride, pad = ([size] * len(axes) for size in window)
        layer(g, x, 8, kernel, strides=stride, pads=pad * 2)

    assert wrong(target, build, [(16, 32), (16,)], [(7, 1, 1), (3, 3, 0)]) == {}


def test_single_rows_and_columns_are_right_in_fp16():
    def strided(g):
        layer(g, g.real((1, 8, 1, 40), -1, 1), 8, (1, 3), strides=[2, 1])

    def widened(g):
        rule = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
        g.op("Resize", spiky(g, (1, 32, 8, 1)), None, None, [1, 32, 16, 2], **rule)

    def gathered(g):
        g.op("Gather", layer(g, features(g, (1, 24, 40, 1)), 32, (3, 1)), np.arange(80) // 2, axis=2)

    def padded(g):
        x = g.op("Concat", g.real((1, 16, 40), -1, 1), g.real((1, 16, 40), -1, 1), axis=1)
        conv(g, g.op("Pad", x, [2, 0], None, [2]), 16, kernel=3)

    def sparse(g):
        settings = {"kernel_shape": [3, 3], "strides": [4, 4], "pads": [1] * 4, "ceil_mode": 1}
        g.op("AveragePool", features(g, (2, 64, 4, 4)), **settings)

    def upsampled(g):
        x = g.op("ConvTranspose", g.real((1, 16, 64), -1, 1), g.weights(16, 8, 6), strides=[6], pads=[2, 3])
        layer(g, x, 4, [3], strides=[2], dilations=[3], pads=[6, 0])

    assert (
        wrong(HALF, lambda g, build: build(g), [strided, widened, gathered, padded, sparse, upsampled]) == {}
    )


def test_rare_layers_are_right_at_16_bits():
    def over_all(g):
        layer(g, features(g, (1, 32, 3, 3)), 1, (3, 3), strides=[3, 3])

    def multiplied(g):
        g.op("ConvTranspose", conv(g, g.real((2, 8, 20), -1, 1), 64, kernel=3), g.weights(64, 2, 3), group=64)

    def normalized_twice(g):
        gains = g.weights(48, low=0.5), g.weights(48)
        x = g.op("InstanceNormalization", g.real((1, 48, 2, 4), -1, 1), *gains)
        g.op("GroupNormalization", x, *gains, num_groups=1)

    assert wrong(WIDE, lambda g, build: build(g), [over_all, multiplied, normalized_twice]) == {}
