"""A slice of benchmarks/hunt.py."""

import hunt
import pytest
from random_ops import grow

from htpforge.errors import BuildWarning
from htpforge.model.ops import QDQ
from htpforge.qnn.lowering.registry import LOWERINGS


@pytest.mark.parametrize(
    "first",
    [
        *range(0, 100, 30),
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in (*range(100, 400, 10), *range(100_000, 100_100, 10), *range(200_000, 200_100, 10))
        ),
    ],
)
def test_random_graphs_are_right_or_refused_by_name(first):
    verdicts = hunt.try_batch(range(first, first + hunt.BATCH))
    assert not {s: found for s, found in verdicts.items() if not found.startswith((hunt.RIGHT, hunt.REFUSED))}
    assert sum(found.startswith(hunt.RIGHT) for found in verdicts.values()) > hunt.BATCH / 2


@pytest.mark.parametrize(
    "seed",
    [
        *(5409, 6548, 6787, 6960, 6984, 7755, 8198, 8531, 9126, 9537, 9589, 9858),
        *(10061, 10335, 10377, 10940, 12081, 12284, 12949, 13150, 14354, 14940),
        *(11197, 15271, 15404, 15493, 17407, 18154, 19450),
        *(13032, 15074, 17214, 19122, 100322, 100491, 100997, 200252, 200990, 201342, 20495, 211381),
    ],
)
def test_graphs_that_htp_gets_wrong_as_they_stand_are_right(seed):
    assert hunt.verdict([grow(seed, hunt.target_of(seed)[1])], seed).startswith(hunt.RIGHT)


def test_a_lone_channel_keeps_its_bias_when_its_weights_are_narrowed():
    with pytest.warns(BuildWarning, match="gets 8-bit weights"):
        assert hunt.verdict([grow(200520, "w16a16")], 200520).startswith(hunt.RIGHT)


@pytest.mark.slow
def test_the_generator_makes_every_lowered_op():
    made = {node.op_type for seed in range(1500) for node in grow(seed, "w8a16").nodes}
    # Calibration adds QDQ. The other two reach the lowering only from hf_to_onnx, never from simplify.
    assert LOWERINGS.keys() - made == {*QDQ, "RMSNormalization", "RotaryEmbedding"}
