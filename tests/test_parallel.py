import os
import threading

import pytest

from htpforge.parallel import in_order, thread_count
from support.repo import PATIENCE


def test_results_keep_their_order_when_a_later_item_finishes_first():
    second_done = threading.Event()

    def work(number):
        if number == 0:
            assert second_done.wait(PATIENCE)
        second_done.set()
        return -number

    assert list(in_order(work, range(7), 2)) == [0, -1, -2, -3, -4, -5, -6]


def test_the_error_is_that_of_the_first_item_and_no_thread_is_left():
    second_failed, before = threading.Event(), set(threading.enumerate())

    def work(number):
        if number == 0:
            assert second_failed.wait(PATIENCE)
        second_failed.set()
        raise ValueError(f"item {number}")

    with pytest.raises(ValueError, match="item 0"):
        list(in_order(work, range(100), 2))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("threads", [1, 3])
def test_only_a_few_items_are_taken_ahead_of_the_reader(threads):
    items = iter(range(100))
    assert next(in_order(str, items, threads)) == "0"
    assert next(items) <= threads + 1


def test_with_slack_later_items_go_on_past_a_slow_one_but_no_further():
    last_done, items = threading.Event(), iter(range(100))

    def work(number):
        if number == 5:
            last_done.set()
        return number or last_done.wait(PATIENCE)

    assert next(in_order(work, items, 2, slack=3)) is True
    assert next(items) == 6


@pytest.mark.parametrize(
    ("cores", "megabytes", "threads"), [(1, 1, 1), (2, 0, 2), (64, 1, 4), (64, 100, 2), (64, 5000, 1)]
)
def test_threads_are_limited_by_cores_and_memory(monkeypatch, cores, megabytes, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    assert thread_count(megabytes << 20) == threads
