import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge.evaluation.speech import mel, warped_error


@given(st.integers(1, 7), st.integers(1, 7), st.integers(0, 99))
def test_warping_finds_what_the_plain_recurrence_does(one, other, seed):
    a, b = np.split(np.random.default_rng(seed).normal(size=(one + other, 3)), [one])

    @functools.cache
    def best(i, j):
        if min(i, j) < 0:
            return 0 if i == j else np.inf
        return np.square(a[i] - b[j]).sum() + min(best(i - 1, j), best(i, j - 1), best(i - 1, j - 1))

    assert warped_error(a, b) == pytest.approx(best(one - 1, other - 1), abs=1e-5)


def test_a_longer_sound_costs_next_to_nothing_and_another_sound_much():
    def tones(*parts):
        return mel(
            np.concatenate([np.sin(np.arange(256 * n) * 2 * np.pi * k / 256) for k, n in parts]), 22050
        )

    wanted = tones((5, 20), (9, 20))
    signal = np.square(wanted).sum()
    assert warped_error(wanted, tones((5, 23), (9, 20))) < 1e-4 * signal
    assert warped_error(wanted, tones((5, 20), (14, 20))) > 0.5 * signal
