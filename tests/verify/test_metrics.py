import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge.verify.metrics import DB_LIMIT, Score, score


@given(st.integers(0, 2**32 - 1), st.integers(1, 5))
def test_scores_added_over_samples_equal_the_formulas_over_all_of_them(seed, count):
    rng = np.random.default_rng(seed)
    expected = rng.normal(size=(count, 4, 7))
    actual = expected + rng.normal(size=expected.shape) / 3
    total = sum((score(a, b) for a, b in zip(expected, actual, strict=True)), Score())
    norm = np.linalg.norm
    assert total.sqnr_db == pytest.approx(20 * np.log10(norm(expected) / norm(expected - actual)))
    assert total.cosine == pytest.approx(np.vdot(expected, actual) / norm(expected) / norm(actual))
    assert total.top1_agreement == pytest.approx(np.mean(expected.argmax(-1) == actual.argmax(-1)))


@pytest.mark.parametrize(
    ("expected", "actual", "db"),
    [(1, 1, DB_LIMIT), (0, 0, DB_LIMIT), (0, 1, -DB_LIMIT), (1, np.nan, -DB_LIMIT), (1, np.inf, -DB_LIMIT)],
)
def test_perfect_and_broken_results_get_finite_figures(expected, actual, db):
    found = score(np.float32([expected]), np.float32([actual]))
    assert (found.sqnr_db, found.cosine) == (db, float(db > 0))


def test_classes_lie_along_a_feature_maps_channels_and_one_channel_has_none():
    expected = np.zeros((1, 2, 1, 2), np.float32)
    expected[0, 1] = 1
    actual = expected.copy()
    actual[0, 0, 0, 0] = 2
    assert score(expected, actual).top1_agreement == 0.5
    assert score(expected[:, :1], actual[:, :1]).top1_agreement is None
    assert score(np.array([1, 2]), np.array([1, 3])).top1_agreement == 0.5
