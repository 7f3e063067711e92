"""Views of one array: order and failure follow their own bytes."""

import asyncio

import numpy as np
import pytest

import ebbtide
from support import TIMEOUT, ramp, same, saxpy, stalled

PAGE = 64


def failed_page(client):
    """An array of one page, whose computation divides by zero."""
    graph = ebbtide.Graph()
    page = graph.temporary(PAGE, "f4")
    graph.call(0, [], [page])
    graph.result(page)
    return client.compile_and_load(graph, host_callbacks=[lambda: 1 / 0])()[0]


def test_a_stalled_write_to_one_page_delays_no_other(client):
    cache = client.zeros((3, PAGE), "f4").block_until_ready()
    slow = client.stream()
    quick = client.stream()
    with stalled(slow):
        slow.fill(cache[0], 1)
        quick.copy(ramp(PAGE), cache[1])
        saxpy(client).launch(cache[1], cache[2], 2.0, size=PAGE, stream=quick)
        cache[1:].block_until_ready(TIMEOUT)
        same(cache[2], 2 * ramp(PAGE))
        assert (cache[0].is_ready(), cache.is_ready(), cache[1].is_ready()) == (False, False, True)

        async def page():
            return await asyncio.wait_for(cache[2], TIMEOUT)

        same(asyncio.run(page()), 2 * ramp(PAGE))
    same(cache, [np.ones(PAGE), ramp(PAGE), 2 * ramp(PAGE)])


def test_a_failure_marks_one_page_until_it_is_overwritten(client):
    cache = client.zeros((3, PAGE), "f4")
    stream = client.stream()
    stream.copy(failed_page(client), cache[1])
    for spoilt in [cache, cache[1], cache[:2], cache[1][5:6], cache[1:].copy()]:
        with pytest.raises(ebbtide.ExecutionError, match="ZeroDivisionError"):
            np.asarray(spoilt)
    same(cache[0], np.zeros(PAGE))
    same(cache[2].copy(), np.zeros(PAGE))

    stream.fill(cache[1][:-1], 3)
    same(cache[1][:-1], np.full(PAGE - 1, 3))
    with pytest.raises(ebbtide.ExecutionError, match="ZeroDivisionError"):
        cache.block_until_ready()
    stream.copy([3], cache[1][-1:])
    same(cache, np.repeat([[0], [3], [0]], PAGE, axis=1))


@pytest.mark.platforms("cpu")
def test_a_page_is_exported_beside_a_stalled_and_a_failed_one(client):
    cache = client.put(ramp(3 * PAGE).reshape(3, PAGE))
    client.stream().copy(failed_page(client), cache[0])
    slow = client.stream()
    with stalled(slow):
        slow.fill(cache[1], 1)
        same(np.from_dlpack(cache[2]), ramp(PAGE) + 2 * PAGE)
        with pytest.raises(ebbtide.ExecutionError, match="ZeroDivisionError"):
            cache[0].host_view()
    same(cache[1].host_view(), np.ones(PAGE))
