import pytest

from htpforge.verify.gate import Thresholds, doubt, shortfalls


def graph(metric=None, task=None, **figures):
    worst = {"source": "a.png", "sqnr_db": 3}
    output = {"name": "y", "discrete": False, "sqnr_db": 30, "top1_agreement": 0.8, "worst_sample": worst}
    return {"outputs": [output | figures], "metric": metric, "task": task}


def task(difference, lower_is_better=False, samples=100, spread=0.0):
    metric = {"float": 0.5, "binary": 0.5 + difference, "difference": difference}
    metric |= {"interval": [difference - spread, difference + spread], "lower_is_better": lower_is_better}
    return {"gated": "m", "metrics": {"m": metric}, "changed": 2, "samples": samples}


@pytest.mark.parametrize(
    ("measured", "passing", "failing", "message"),
    [
        (graph(), Thresholds(30), Thresholds(30.01), "y: SQNR is 30.00 dB"),
        (graph(), Thresholds(20, 0.8), Thresholds(20, 0.9), "top-1 agreement is 0.8"),
        (graph(discrete=True, sqnr_db=0), Thresholds(20, 0.8), Thresholds(), "below min_top1_agreement: 0.9"),
        (graph(top1_agreement=None), Thresholds(), Thresholds(20, 0.5), "no output has classes"),
        (graph({"name": "iou", "value": 0.5}), Thresholds(min_metric=0.5), Thresholds(min_metric=0.6), "iou"),
        (graph(task=task(-0.02)), Thresholds(max_drop=0.02), Thresholds(max_drop=0.019), "2 of 100 answers"),
        (graph(task=task(0.02, True)), Thresholds(max_drop=0.02), Thresholds(max_drop=0), "worse by 0.02"),
    ],
)
def test_each_threshold_passes_at_its_value_and_fails_above(measured, passing, failing, message):
    assert not list(shortfalls(measured, passing))
    assert message in "".join(shortfalls(measured, failing))


def test_a_gain_is_no_drop():
    for better in (task(0.3), task(-0.3, True)):
        assert not list(shortfalls(graph(task=better), Thresholds(max_drop=0)))


def test_the_verdict_is_in_doubt_where_the_interval_holds_the_limit():
    assert "too few" in doubt(task(0, spread=0.03), 0.01)
    assert "too few" in doubt(task(0, samples=8), 0.01)
    assert not doubt(task(0, spread=0.005), 0.01)
    assert not doubt(task(-0.2, spread=0.05), 0.01)
