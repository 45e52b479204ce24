import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from htpforge import UserError
from htpforge.qnn.sdk.process import Worker
from htpforge.runners.emulator import Emulator
from support.models import run_once
from support.toolchain import compile_files, mixed_graph

GRAPH, FEED, EXPECTED = mixed_graph()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return folder / "context.bin", compile_files(folder, GRAPH)


@pytest.fixture(scope="module")
def emulator(built):
    with Emulator(*built) as running:
        yield running


def test_arrays_have_the_float_models_names_types_and_layouts(emulator):
    result = run_once(emulator, FEED)
    assert list(result) == list(EXPECTED)
    for name, expected in EXPECTED.items():
        np.testing.assert_allclose(result[name], expected, atol=2e-4, strict=True)


def test_inputs_beyond_the_encoding_saturate(emulator):
    result = run_once(emulator, {**FEED, "b": np.array([np.inf, 0, -1e30], np.float32)})
    np.testing.assert_allclose(result["picked"], [-2, 2], atol=2e-4)


@pytest.mark.parametrize(
    ("feed", "complaint"),
    [
        ({"a": FEED["a"]}, "needs input 'b'"),
        ({**FEED, "b": np.zeros(2, np.float32)}, r"'b' must have shape \[3\], not \[2\]"),
        ({**FEED, "ids": np.array([0, 2**40])}, "beyond int32"),
    ],
)
def test_a_wrong_feed_is_refused_and_the_emulator_lives_on(emulator, feed, complaint):
    with pytest.raises(UserError, match=complaint):
        run_once(emulator, feed)
    assert run_once(emulator, FEED).keys() == EXPECTED.keys()


def test_an_unknown_graph_is_refused_with_the_known_ones(emulator):
    with pytest.raises(UserError, match="no graph 'other'.\nName one of: mixed"):
        run_once(emulator, FEED, graph="other")


def test_a_short_buffer_never_reaches_the_library(built):
    with Worker() as worker:
        worker.call("load", built[0].read_bytes())
        with pytest.raises(UserError, match="takes 54 bytes, not 27"):
            worker.call("execute", "mixed", {"a": bytes(27), "b": bytes(6), "ids": bytes(8)})


def test_a_context_json_of_another_binary_is_refused(built):
    binary, info = built
    other = {**info, "graphs": [{**info["graphs"][0], "name": "other"}]}
    with pytest.raises(UserError, match="does not match its context.json"):
        Emulator(binary, other)


def test_threads_may_share_an_emulator(emulator):
    feeds = [{**FEED, "b": np.full(3, value, np.float32)} for value in np.linspace(-1, 1, 8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: run_once(emulator, feed), feeds))
    np.testing.assert_allclose([result["picked"][0] for result in results], np.linspace(-1, 1, 8), atol=2e-4)


def test_a_native_crash_becomes_a_clear_error(built):
    with Worker() as worker:
        worker.call("load", built[0].read_bytes())
        os.kill(worker.pid, signal.SIGSEGV)
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(UserError, match="crashed .signal 11.* while running a graph"):
            worker.call("execute", "mixed", {})


def test_closing_leaves_no_process_behind():
    with Worker() as worker:
        pid = worker.pid
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize("kept", [0, 100, -4096])
def test_a_truncated_binary_is_refused(built, kept):
    binary, info = built
    with pytest.raises(UserError, match="not a whole QNN context binary"):
        Emulator(binary.read_bytes()[:kept], info)
