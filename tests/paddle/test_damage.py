"""Neither format has a checksum, so some damage gives another valid model. All else is a clear error."""

import contextlib
import random
import tracemalloc

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.paddle.convert import convert
from support.paddle_damage import damage_values
from support.paddle_models import Pir, legacy_classifier, pir_classifier


@pytest.fixture(scope="module", params=[pir_classifier, legacy_classifier])
def graph(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model"))


@contextlib.contextmanager
def holding(file, data):
    original = file.read_bytes()
    file.write_bytes(data)
    try:
        yield
    finally:
        file.write_bytes(original)


def outcome(graph):
    """The error, or None for a valid model; either way within a few megabytes."""
    tracemalloc.start()
    try:
        onnx.checker.check_model(convert(graph))
    except UserError as error:
        assert str(graph.parent) in error.message
        assert error.fix
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20_000_000
    return None


@pytest.mark.parametrize("ending", [None, ".pdiparams"])
def test_a_file_cut_short_anywhere_is_called_truncated(graph, ending):
    file = graph.with_suffix(ending or graph.suffix)
    data = file.read_bytes()
    for length in range(0, len(data), 1 if ending else 7):
        with holding(file, data[:length]):
            message = outcome(graph)
        assert file.name in message
        assert "truncated" in message


@settings(max_examples=200)
@given(st.booleans(), st.data())
def test_overwritten_bytes_give_an_error_or_a_valid_model(graph, in_weights, data):
    file = graph.with_suffix(".pdiparams") if in_weights else graph
    content = bytearray(file.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content) - 1))
        content[start : start + data.draw(st.integers(0, 8))] = data.draw(st.binary(max_size=8))
    with holding(file, content):
        outcome(graph)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_a_wrong_value_gives_an_error_or_a_valid_model(graph, seed):
    with holding(graph, damage_values(graph, graph.read_bytes(), random.Random(seed))):
        outcome(graph)


def test_a_record_that_claims_terabytes_is_not_allocated(graph):
    description = b"\x08\x05" + b"\x10\x80\x80\x80\x01" * 2
    with holding(
        graph.with_suffix(".pdiparams"), bytes(16) + bytes([len(description), 0, 0, 0]) + description
    ):
        assert "17592186044416 more bytes are needed" in outcome(graph)


def test_a_huge_constant_is_described_and_not_made(tmp_path):
    m = Pir()
    huge = m.op("full", shape=[2**20, 2**20], value=1.0, dtype="float32")
    graph = m.save(tmp_path, m.op("add", m.input("x", [1]), m.op("tile", huge, m.ints([9, 9]))))
    assert outcome(graph) is None


def test_json_nested_without_end_is_refused(tmp_path):
    (tmp_path / "inference.json").write_text('{"a":' * 100_000)
    assert "damaged" in outcome(tmp_path / "inference.json")
