"""A slice of benchmarks/pairs.py."""

import random
from functools import partial
from itertools import product

import pytest
from blocks import BLOCKS, norm
from hunt import RIGHT
from pairs import BATCH, SETTINGS, Setting, drawn, try_chains

MISREAD = {
    "rows": [("cut-rows", "conv3-unpadded"), ("split-rows", "mean2/2"), ("cut-rows", "affine")],
    "columns": [("cut-columns", block) for block in ("depthwise3-unpadded", "mean2/2", "max2/2", "conv1/2")],
    "channels": [("split-channels", block) for block in ("depthwise3", "mean3", "affine", "conv1/2")],
    "pads": [("pad-before", block) for block in ("max5", "mean2/2", "conv3", "conv1", "residual", "dense")],
    "seams": [
        ("pad-before", "pad-after"),
        ("pad-after", "nearest"),
        ("cut-end", "conv1/2"),
        ("join-rows", "affine"),
    ],
    "groups": [(block, "group-norm") for block in ("swish", "residual", "max2/2")],
    "norms": [("join-channels", "group-norm"), ("grouped3", "instance-norm"), ("depthwise5/2", "group-norm")],
    "others": [
        ("layer-norm", "join-channels"),
        ("relu", "prelu"),
        ("residual", "conv1/2"),
        ("relu", "conv9/2"),
    ],
}


def wrong(setting, chains):
    verdicts = try_chains(setting, chains)
    assert len(verdicts) > len(chains) / 2
    return {chain: text for chain, text in verdicts.items() if text != RIGHT}


@pytest.mark.parametrize(
    "setting",
    [
        *SETTINGS[:2],
        *(pytest.param(each, marks=pytest.mark.slow) for each in SETTINGS[2:] if not each.on_tokens),
    ],
    ids=str,
)
def test_neighbours_that_htp_gets_wrong_as_they_stand_are_right(setting):
    assert wrong(setting, [chain for chains in MISREAD.values() for chain in chains]) == {}


@pytest.mark.parametrize(
    ("setting", "chain"),
    [
        (Setting("SM8650", "w8a16", (1, 32, 20, 20)), "cut-columns join-channels conv3-unpadded"),
        (Setting("SM8650", "w8a8", (1, 8, 28, 28)), "cut-columns join-channels affine"),
        (Setting("SM8550", "w8a16", (1, 96, 2, 33), True), "split-rows cut-channels conv3"),
        (Setting("SM8350", "w8a8", (1, 96, 24), True), "cut-rows pad-before shift"),
        (Setting("SM8350", "w8a8", (1, 96, 50), True), "cut-channels pad-reflect group-norm"),
    ],
)
def test_a_cut_is_not_misread_through_another_op_that_moves_no_data(setting, chain):
    assert wrong(setting, [tuple(chain.split())]) == {}


@pytest.mark.parametrize("channels", [96, 288, 300])
def test_groups_that_straddle_a_tile_are_normalized_whole(channels):
    assert wrong(Setting("SM8650", "w8a16", (1, channels, 4, 8)), MISREAD["groups"]) == {}


@pytest.mark.parametrize(
    ("precision", "groups", "shape"),
    [("w8a16", 1, (1, 300, 50)), ("w8a8", 1, (1, 400, 2, 4)), ("w8a16", 2, (1, 224, 50))],
)
def test_wide_groups_that_end_inside_a_tile_are_normalized_whole(monkeypatch, precision, groups, shape):
    monkeypatch.setitem(BLOCKS, "norm", partial(norm, type="GroupNormalization", num_groups=groups))
    chains = [("norm",), ("max5", "norm"), ("prelu", "norm", "conv1")]
    assert wrong(Setting("SM8650", precision, shape), chains) == {}


@pytest.mark.parametrize(
    ("precision", "shape"), [("w8a16", (1, 64, 4, 8)), ("w8a16", (1, 64, 4, 12)), ("w8a8", (1, 72, 5, 24))]
)
def test_a_stride_over_a_few_normalized_rows_picks_the_right_pixels(precision, shape):
    chains = [("layer-norm", "conv1/2"), ("group-norm", "conv1/2"), ("group-norm", "relu", "conv1/2")]
    assert wrong(Setting("SM8650", precision, shape), chains) == {}


@pytest.mark.parametrize(
    ("setting", "chain"),
    [
        (Setting("SM8550", "w8a16", (2, 24, 12, 4), True), "conv9/2"),
        (Setting("SM8350", "w8a16", (2, 96, 1, 1)), "conv9/2"),
        (Setting("SM8750", "fp16", (2, 4, 100)), "excite"),
        (Setting("SM8650", "w8a16", (1, 108, 100)), "group-norm"),
        (Setting("SM8550", "fp16", (1, 16, 64), on_tokens=True), "conv3/2 attention"),
        (Setting("SM8550", "fp16", (2, 10, 32), on_tokens=True), "attention cached"),
        (Setting("SM8750", "w8a16", (1, 32, 4, 8)), "group-norm swish"),
        (Setting("SM8750", "fp16", (1, 48, 8, 32)), "pad-wide join-channels depthwise3"),
        (Setting("SM8750", "w8a16", (1, 32, 4, 8)), "swish layer-norm"),
        (Setting("SM8350", "w8a8", (1, 16, 24, 20)), "softmax space-to-depth"),
        (Setting("SM8550", "w8a8", (1, 64, 64)), "max3/2 shift affine"),
        (Setting("SM8550", "w8a8", (1, 32, 1, 32)), "mean3 shift affine"),
        (Setting("SM8750", "w8a8", (1, 4, 3, 7)), "transposed-depthwise pad-before"),
    ],
)
def test_neighbours_that_htp_gets_wrong_at_some_shapes_are_right(setting, chain):
    assert wrong(setting, [tuple(chain.split())]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_chains_of_three_are_right_at_drawn_shapes(seed):
    verdicts = try_chains(*drawn(seed)).values()
    assert {text for text in verdicts if "has no fp16 support, but GRU" not in text} == {RIGHT}


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_pairs_of_blocks_are_right(setting):
    pairs = list(product(setting.kit.BLOCKS, repeat=2))
    assert wrong(setting, random.Random(str(setting)).sample(pairs, 2 * BATCH)) == {}
