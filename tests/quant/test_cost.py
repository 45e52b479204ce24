from types import SimpleNamespace

from htpforge.quant.core.read import read_model
from htpforge.quant.measure.cost import added_time
from htpforge.quant.search.auto import _beyond, _Search
from support.models import noise
from support.quant import model


def test_of_two_tensors_with_the_same_noise_auto_widens_the_quicker():
    text = """(float[1,8,32,32] x) => (float[1,8,1,1] y) {
        large = Conv(x, w)  p = GlobalAveragePool(large)  small = Conv(p, w)  y = Sigmoid(small)
    }"""
    net = read_model(model(text, w=noise(8, 8, 1, 1)))
    times = {name: added_time(net, name) for name in ("small", "large")}
    assert _beyond(dict.fromkeys(times, 1), 1, times) == {"small"}


def test_auto_stops_at_the_first_mix_that_is_slower_than_16_bits():
    search = _Search(SimpleNamespace(net=None), None, SimpleNamespace(microseconds=lambda time: time))
    assert list(search.while_faster(iter([(200, 3), (400, 2), (100, 1)]), 300)) == [(200, 3)]
    assert len(list(search.while_faster(iter([(2, 3), (4, 2)]), 3))) == 2
