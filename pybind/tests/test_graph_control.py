"""Graphs whose work differs between executions: held arrays, scalars, loops and branches."""

import gc
import weakref

import numpy as np
import pytest

import ebbtide
from ebbtide import Graph, InvalidArgumentError, ValueType
from support import TIMEOUT, eventually, ramp, same, saxpy


def test_a_value_can_be_viewed_as_another_dtype(client):
    graph = Graph()
    raw = graph.parameter((2, 4), "u1")
    graph.result(raw.view("f4"))
    (out,) = client.compile_and_load(graph)(client.put(ramp(2).view("u1").reshape(2, 4)))
    same(out, [[0], [1]])
    with pytest.raises(InvalidArgumentError, match="not a multiple of 8"):
        raw.view("f8")


def test_one_graph_updates_any_window_of_a_held_array(client):
    total = client.zeros(8, "f4")
    graph = Graph("window")
    start = graph.integer(0, 4)
    count = graph.integer(0, 4)
    scale = graph.scalar("f4")
    x = graph.hold(client.put(ramp(4) + 1)).slice_at(0, count)
    y = graph.hold(total, writable=True).slice_at(4 - start, count)
    graph.launch(saxpy(client), x, y, scale, size=count)
    step = client.compile_and_load(graph)
    assert step.scalar_parameters == (range(5), range(5), np.dtype("f4"))
    assert step.held_arrays == ((ValueType(4, "f4"), False), (ValueType(8, "f4"), True))
    step(scalars=(4, 2, 0.5))
    step.execute([], scalars=(np.uint8(0), 4, np.float32(2)))
    step.execute_sharded([[]], scalars=[1, 0, 9])
    same(total, [0.5, 1, 0, 0, 2, 4, 6, 8])
    for scalars, text in [
        ((5, 1, 1), "scalar 0 of `window`: it is 5, and must be from 0 to 4"),
        ((1.5, 1, 1), "1.5 does not fit int64"),
        ((1, 1, np.float64(1)), "expected a float32, got a float64"),
        ((1, 1, 1, 1), "takes 3 scalars, not 4"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            step(scalars=scalars)


@pytest.mark.platforms("cuda", "vulkan")
def test_a_grid_may_have_symbols(client):
    total = client.zeros(128, "f4")
    graph = Graph()
    count = graph.integer(0, 128)
    x = graph.hold(client.put(np.ones(128, "f4")))
    y = graph.hold(total, writable=True)
    if client.raw_platform == "cuda":
        code = (
            "__global__ void k(const float *x, float *y) { y[blockIdx.x * 64 + threadIdx.x] = *x; }"
        )
        graph.launch(client.kernel(code, entry="k"), x, y, grid=(count.div_ceil(64), 1), block=64)
    else:
        graph.launch(saxpy(client), x, y, 1, grid=count.div_ceil(64))
    client.compile_and_load(graph)(scalars=[3])
    same(total, [1] * 64 + [0] * 64)


def test_a_stored_graph_is_given_its_arrays_again(client):
    graph = Graph()
    graph.result(graph.hold(client.put([1, 2], "i4")))
    stored = client.compile(graph).serialize()
    with pytest.raises(InvalidArgumentError, match="give them at load time"):
        client.deserialize_executable(stored)
    same(client.deserialize_executable(stored, arrays=[client.put([3, 4], "i4")])()[0], [3, 4])


def test_a_held_alias_keeps_its_owner_until_the_executable_goes(cpu):
    owner = np.arange(4096, dtype="u1")
    watcher = weakref.ref(owner)
    graph = Graph()
    graph.result(graph.hold(cpu.put(owner[1:5], copy=False)).view("u4"))
    step = cpu.compile_and_load(graph)
    del owner, graph
    gc.collect()
    assert watcher() is not None
    with pytest.raises(InvalidArgumentError, match="does not start at a multiple of 4"):
        step()
    del step
    eventually(lambda: gc.collect() >= 0 and watcher() is None)


def test_loops_and_branches_nest(client):
    graph = Graph()
    rows = graph.integer(0, 3)
    choices = graph.parameter(3, "i4")
    table = graph.temporary((3, 2), "i4")
    choice = graph.temporary((), "i4")
    again = graph.temporary((), "?")
    graph.fill(table, 0)

    def fill_row(row):
        graph.copy(choices[row], choice)
        graph.branch(choice, [lambda: graph.fill(table[row], 5), lambda: graph.fill(table[row], 6)])

    graph.repeat(rows, fill_row)
    graph.fill(again, True)
    graph.repeat_while(again, lambda: graph.call(0, [table], [again]))
    graph.result(table)
    answers = [np.True_, np.False_]
    step = client.compile_and_load(graph, host_callbacks=[lambda _: np.array(answers.pop(0))])
    same(step(client.put([-1, 0, 0], "i4"), scalars=[2])[0], [[6, 6], [5, 5], [0, 0]])
    assert not answers


def test_a_graph_runs_on_weights_of_twice_the_limit(platform):
    client = ebbtide.Client(platform, memory_limit=1 << 20, spill=True)
    size = 1 << 14
    graph = Graph()
    total = graph.temporary(size, "f4")
    kernel = saxpy(client)
    graph.fill(total, 0)
    for layer in range(32):
        graph.launch(kernel, graph.hold(client.put(ramp(size) + layer)), total, 1, size=size)
    graph.result(total)
    same(client.compile_and_load(graph)()[0], 32 * ramp(size) + sum(range(32)))
    assert client.devices()[0].default_memory().stats()["peak_bytes_reserved"] <= 1 << 20
    client.close(timeout=TIMEOUT)


def test_a_symbol_has_no_value_and_a_failed_body_still_ends_its_loop(cpu):
    graph = Graph()
    with pytest.raises(TypeError, match="has no value until"):
        graph.repeat(2, bool)
    with pytest.raises(TypeError):
        graph.integer(0, 1) + 0.5
    assert repr((2 * graph.integer(1, 9) // 4 % 7).max(1).min(5)) == "Symbol(from 1 to 5)"
    assert "node 1 (end)" in cpu.compile(graph).plan_text()


def test_an_endless_loop_is_abandoned_at_close(cpu):
    graph = Graph()
    graph.repeat_while(graph.constant(True), lambda: None)
    future = cpu.compile_and_load(graph).execute([]).future
    cpu.close(timeout=TIMEOUT)
    with pytest.raises(ebbtide.ClosedError, match="abandoned"):
        future.result()


def test_what_is_unknown_while_a_graph_is_built_cannot_steer_python():
    graph = Graph()
    count = graph.integer(0, 3)
    for test in (lambda: bool(count), lambda: count == 0, lambda: count != 0):
        with pytest.raises(TypeError, match="no value until"):
            test()
    with pytest.raises(TypeError, match="repeat_while"):
        graph.repeat(graph.temporary(1, "i4"), lambda _: None)


def test_a_view_in_a_foreign_byte_order_is_refused(client):
    for raw in (client.zeros(4, "u1"), Graph().parameter(4, "u1")):
        assert raw.view("=u4").shape == (1,)
        with pytest.raises(TypeError, match="byte order"):
            raw.view(np.dtype("u4").newbyteorder())
