"""Broadcasts, cuts and reshapes that HTP's compiler gets wrong as they stand, on the emulator."""

from itertools import product

import numpy as np
import pytest
from blocks import conv, cut, pool, split, swapped
from blocks import features as feature_map
from hunt import RIGHT, Target
from onnx import TensorProto
from pairs import TWINS, Setting, drawn_moves, try_chains
from token_blocks import BLOCKS, features

from support.cases import HALF, WIDE, wrong


@pytest.mark.parametrize("target", [WIDE, HALF], ids=str)
def test_a_small_batch_shares_its_position_embedding(target):
    def build(g, shape, between):
        x = BLOCKS["positions"](g, features(g, shape))
        BLOCKS["layer-norm"](g, BLOCKS[between](g, x) if between else x)

    assert wrong(target, build, [(2, 16, 64), (7, 12, 32)], ["", "residual", "dense"]) == {}


@pytest.mark.parametrize("target", [WIDE, Target("SM8750", "w8a8")], ids=str)
def test_a_few_heads_share_a_gate(target):
    def build(g, batch, width):
        x = g.op("MatMul", g.op("Abs", g.real((batch, 3, 40, 32), -1, 1)), g.real((batch, 3, 32, 32), -1, 1))
        g.op("Mul", x, g.real((batch, 1, 40, width), 0.3, 1))

    assert wrong(target, build, [1, 2], [1, 32]) == {}


def test_columns_that_a_reshape_has_made_are_split_in_a_batch():
    def build(g, block):
        BLOCKS["rotary"](g, BLOCKS[block](g, features(g, (2, 10, 32))))

    assert wrong(WIDE, build, ["softmax-in-time", "running-sum"]) == {}


def test_two_terms_that_start_inside_a_tile_are_added_in_fp16():
    moves = {
        "cut": lambda g, x: cut(g, x, 1, 3),
        "pad": lambda g, x: g.op("Pad", x, [1, 1], None, [1]),
        "join": lambda g, x: g.op("Sigmoid", g.op("Concat", features(g, (1, 2, *x.shape[2:])), x, axis=1)),
        "halves": lambda g, x: split(g, cut(g, x, 1, 3), x.rank - 1)[1],
    }

    def build(g, move, shape):
        g.op("Add", *(moves[move](g, features(g, shape)) for _ in range(2)))

    assert wrong(HALF, build, moves, [(1, 14, 32), (1, 12, 12, 32)]) == {}


def test_a_running_sum_is_shifted_along_another_axis_in_fp16():
    def build(g, shape):
        g.op("Add", g.op("CumSum", g.op("Abs", g.real((3, 32, 8), -1, 1)), np.array(0)), g.weights(*shape))

    assert wrong(HALF, build, [(32, 1), (8,)]) == {}


def test_a_product_takes_padded_rows_and_short_batches():
    def padded(g):
        x = g.op("Pad", features(g, (2, 32, 32)), [1, 2], None, [1])
        g.op("MatMul", x, swapped(g, x))

    def clamped(g):
        x = g.op("Relu", g.op("Add", feature_map(g, (2, 32, 16)), feature_map(g, (2, 32, 16))))
        g.op("MatMul", g.real(x.shape, 0, 1), swapped(g, x))

    def heads_merged(g):
        x = g.op("MatMul", g.real((2, 8, 8, 16), 0, 1), g.real((2, 8, 16, 8), -1, 1))
        g.op("Softmax", g.op("Reshape", x, [-1, 8, 8]))

    assert wrong(WIDE, lambda g, build: build(g), [padded, clamped, heads_merged]) == {}


@pytest.mark.parametrize("target", [WIDE, HALF], ids=str)
def test_the_products_of_many_heads_are_joined(target):
    def build(g, heads):
        x = g.op("MatMul", g.op("Abs", g.real((heads, 16, 32), -1, 1)), g.real((heads, 32, 12), -1, 1))
        g.op("Concat", x, features(g, x.shape), axis=2)

    assert wrong(target, build, [8, 12]) == {}


def test_activations_are_right_on_folded_rows_and_on_sixteen():
    def swish(g):
        BLOCKS["gated"](g, g.op("MatMul", features(g, (3, 32, 16)), g.real((3, 16, 64), -1, 1)))

    def tanh(g):
        g.op("Tanh", g.op("Add", g.real((1, 16, 32), -1, 1), g.weights(32)))

    assert wrong(WIDE, lambda g, build: build(g), [swish, tanh]) == {}


def test_an_outer_product_of_reshaped_factors_is_transposed():
    def build(g, size):
        means = g.op("ReduceMean", feature_map(g, (1, 16, 8, 8)), [2, 3])
        gates = g.op("Reshape", BLOCKS["dense-to-1"](g, features(g, (1, size * size, 8))), [1, 1, size, size])
        g.op("Add", g.op("Mul", means, gates), feature_map(g, (1, 16, size, size)))

    assert wrong(WIDE, build, [8, 16]) == {}


@pytest.mark.parametrize("target", [WIDE, HALF], ids=str)
def test_a_batch_of_masks_is_multiplied_out(target):
    def build(g, type):
        mask = g.op("Cast", g.integers((2, 16), 0, 1), to=type)
        g.op("Mul", g.op("Reshape", mask, [2, 1, 16, 1]), g.op("Reshape", mask, [2, 1, 1, 16]))

    assert wrong(target, build, [TensorProto.FLOAT, TensorProto.INT64]) == {}


def test_a_3d_window_of_nine_with_a_stride_is_right():
    def build(g, channels):
        conv(g, g.op("Abs", g.real((1, channels, 2, 6, 6), -1, 1)), 8, kernel=9, stride=2)

    assert wrong(WIDE, build, [4]) == {}


def test_each_image_of_a_thin_fp16_batch_gets_its_own_factors():
    def build(g, channels, is_constant):
        x, shape = g.op("Pad", feature_map(g, (3, channels, 16)), [0, 1], None, [2]), (3, channels, 1)
        g.op("Mul", x, g.weights(*shape) if is_constant else g.real(shape, 0.1, 1))

    assert wrong(HALF, build, [2, 7], [False, True]) == {}


@pytest.mark.parametrize("target", [WIDE, Target("SM8650", "w8a8")], ids=str)
def test_the_few_rows_of_an_average_pool_are_cut(target):
    def build(g, is_split):
        x = pool(g, feature_map(g, (1, 32, 7, 10)), "AveragePool", 2, 2)
        g.op("Gelu", split(g, x, 2, 1)[1] if is_split else cut(g, x, 2, 1))

    assert wrong(target, build, [True, False]) == {}


def test_a_dense_layer_on_one_column_keeps_all_its_rows():
    def build(g, rows):
        peaks = g.op("Reshape", g.op("GlobalMaxPool", g.real((1, rows, 7, 7), -1, 1)), [-1, 1, 1])
        g.op("MatMul", g.op("GlobalAveragePool", peaks), g.weights(1, 8))

    assert wrong(WIDE, build, [3, 32]) == {}


def test_a_leaky_relu_follows_a_batch_of_volumes_at_8_bits():
    def build(g, kernel):
        g.op("LeakyRelu", conv(g, g.real((2, 4, 4, 8, 8), -1, 1), 8, kernel=kernel), alpha=0.1)

    assert wrong(Target("SM8550", "w8a8"), build, [1, 3]) == {}


@pytest.mark.parametrize("target", [WIDE, HALF], ids=str)
def test_slopes_vary_along_several_axes(target):
    def build(g, shapes):
        g.op("PRelu", g.real(shapes[0], -1, 1), g.weights(*shapes[1], low=0.3))

    assert wrong(target, build, [((1, 8, 16, 64), (16, 64)), ((2, 32, 8, 8), (2, 32, 1, 1))]) == {}


def test_the_lesser_of_two_channels_is_found_in_fp16():
    def build(g, side):
        g.op("ArgMin", g.input(np.float32(g.random.random((2, 1, 2, side, side)).argsort(2))), axis=1)

    assert wrong(HALF, build, [16]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("target", [WIDE, HALF], ids=str)
def test_two_branches_of_cuts_and_pads_are_joined(target):
    chains = list(product(["cut-rows", "pad-before", "split-channels"], TWINS))
    setting = Setting(target.soc, target.precision, (1, 24, 8, 8))
    assert set(try_chains(setting, chains).values()) == {RIGHT}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_chains_of_moves_are_right_at_drawn_shapes(seed):
    assert set(try_chains(*drawn_moves(seed)).values()) == {RIGHT}
