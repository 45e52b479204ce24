import pytest

from htpforge import UserError
from htpforge.verify.gate import InUse, Thresholds, enforce


def graph(layers=(), metric=None, **figures):
    worst = {"source": "a.png", "sqnr_db": 3}
    output = {"name": "y", "discrete": False, "sqnr_db": 30, "top1_agreement": 0.8, "worst_sample": worst}
    samples = {"used": 8, "random": False}
    return {
        "name": "g",
        "samples": samples,
        "outputs": [output | figures],
        "layers": layers,
        "metric": metric,
    }


def layer(node, weights_db, activations_db):
    names = {"node": node, "op_type": "Conv", "tensor": f"{node}_out"}
    return names | {"cumulative_db": 10, "weights_db": weights_db, "activations_db": activations_db}


@pytest.mark.parametrize(
    ("measured", "passing", "failing", "message"),
    [
        (graph(), Thresholds(30), Thresholds(30.01), "y: SQNR is 30.00 dB.*a.png"),
        (graph(), Thresholds(20, 0.8), Thresholds(20, 0.9), "top-1 agreement is 0.8"),
        (graph(discrete=True, sqnr_db=0), Thresholds(20, 0.8), Thresholds(), "below min_top1_agreement: 0.9"),
        (graph(top1_agreement=None), Thresholds(), Thresholds(20, 0.5), "no output has classes"),
        (
            graph(metric={"name": "iou", "value": 0.5}),
            Thresholds(min_metric=0.5),
            Thresholds(min_metric=0.6),
            "iou",
        ),
    ],
)
def test_each_threshold_passes_at_its_value_and_fails_above(measured, passing, failing, message):
    enforce(measured, passing)
    with pytest.raises(UserError, match=message):
        enforce(measured, failing)


def test_a_failure_names_the_worst_layer_first_and_the_change_that_suits_it():
    with pytest.raises(
        UserError, match='(?s)b .Conv.: 9.0 dB from its weights.*a .Conv.*"b": .precision: w16a16'
    ):
        enforce(graph([layer("a", 40, 20), layer("b", 9, 50)], sqnr_db=8), Thresholds())
    with pytest.raises(UserError, match='"a_out": .precision: w8a16'):
        enforce(graph([layer("a", 40, 9)], sqnr_db=8), Thresholds())


def test_no_advice_names_what_is_in_use():
    with pytest.raises(UserError) as caught:
        enforce(graph([layer("a", 40, 9)], sqnr_db=8), Thresholds(), lambda: InUse({"a": 16}, {}, "accurate"))
    assert '"a": {precision: fp16}' in caught.value.fix
    assert "w8a16" not in caught.value.fix and "accurate" not in caught.value.fix
