"""The callbacks of executables."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import ebbtide
from ebbtide import ExecutionError, Graph, HostCallback, InvalidArgumentError, ValueType
from support import eventually, ramp, run, same, stalled

FOUR = ValueType(4, "f4")
TOKEN = ValueType.token()


def calling():
    """A graph that passes its input through callback 0, and returns the result and the input."""
    graph = Graph()
    x = graph.parameter(4, "f4")
    y = graph.temporary(4, "f4")
    graph.call(0, [x], [y])
    graph.result(y, x)
    return graph


def exchanging():
    """A graph that sends its input and a token, and receives its result and a token."""
    graph = Graph()
    x = graph.parameter(4, "f4")
    y = graph.temporary(4, "f4")
    graph.send(1, x)
    graph.send(2, graph.token())
    graph.recv(3, y)
    graph.recv(65535, graph.token())
    graph.result(y)
    return graph


def exchange(function, serializer=None):
    """`function` as the callback for the channels of `exchanging`."""
    return HostCallback.send_recv(
        function, [FOUR, TOKEN], [ramp(4), TOKEN], [1, 2], [3, 65535], serializer=serializer
    )


def negate(x, token):
    return -x, token


def test_a_callable_gets_read_only_arrays_that_outlive_the_call(client):
    kept = []

    def reverse(x):
        kept.append(x)
        return x[::-1]

    step = client.compile_and_load(calling(), host_callbacks=[reverse])
    for start in range(2):
        same(step(client.put(ramp(4) + start))[0], ramp(4)[::-1] + start)
    same(kept, [ramp(4), ramp(4) + 1])
    with pytest.raises(ValueError, match="WRITEABLE"):
        kept[0].flags.writeable = True


@pytest.mark.parametrize("value", [np.array(True), np.zeros((0, 2), "i2"), np.array([1j, 2])])
def test_scalars_empty_and_complex_arrays_pass_through(cpu, value):
    graph = Graph()
    y = graph.temporary(value.shape, value.dtype)
    graph.call(0, [graph.constant(value)], [y])
    graph.result(y)
    same(cpu.compile_and_load(graph, host_callbacks=[lambda x: (x,)])()[0], value)


def test_send_and_recv_meet_a_callback_by_its_channels(client):
    step = client.compile_and_load(exchanging(), host_callbacks=[exchange(negate)])
    same(step(client.put(ramp(4)))[0], -ramp(4))


def test_an_output_callback_gets_its_replica_and_none_for_what_is_missing(cpu):
    graph = Graph()
    seen = {}
    graph.output(9, [None, graph.parameter((), "i4")])
    handle = HostCallback.output(lambda *args: seen.setdefault(args[:2], args[2]), 9, 3)
    step = cpu.compile_and_load(graph, cpu.devices(), host_callbacks=[handle])
    executions = step.execute_sharded(
        [[cpu.put(5 + it.id, "i4", device=it)] for it in cpu.devices()]
    )
    ebbtide.block_until_ready(it.future for it in executions)
    assert seen == {(0, 0): [None, 5, None], (1, 0): [None, 6, None]}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([ramp(4), None], "returns a tuple, not list"),
        ((ramp(4),), "1 results, not 2"),
        ((ramp(5), None), r"float32\[5\], not float32\[4\]"),
        ((ramp(4, "f8"), None), r"float64\[4\], not float32\[4\]"),
        ((None, None), r"token, not float32\[4\]"),
        (("text", None), "cannot hold"),
    ],
)
def test_wrong_results_fail_the_execution(cpu, returned, message):
    step = cpu.compile_and_load(exchanging(), host_callbacks=[exchange(lambda *_: returned)])
    with pytest.raises(ExecutionError, match=message):
        np.asarray(step(cpu.put(ramp(4)))[0])


def test_an_exception_fails_each_output_of_that_execution_only(client):
    def check(x):
        if x[0]:
            raise KeyError("no such row")
        return x

    step = client.compile_and_load(calling(), host_callbacks=[check])
    bad = step(client.put(ramp(4) + 1))
    good = step(client.put(ramp(4)))
    for output in bad:
        with pytest.raises(ExecutionError, match=r"node 0.*KeyError: 'no such row'") as raised:
            output.block_until_ready()
        assert isinstance(raised.value.__cause__, KeyError)
    same(good[0], ramp(4))


def test_missing_and_malformed_callbacks_are_refused(cpu):
    with pytest.raises(InvalidArgumentError, match="node 0"):
        cpu.compile_and_load(calling())
    with pytest.raises(TypeError, match="not callable"):
        cpu.compile_and_load(calling(), host_callbacks=[3])
    with pytest.raises(InvalidArgumentError, match="1 operand_shapes, but 2 send_channel_ids"):
        HostCallback.send_recv(negate, [FOUR], [], [1, 2], [])
    with pytest.raises(TypeError, match="a shape and a dtype"):
        HostCallback.send_recv(negate, [4], [], [1], [])


def test_a_saved_callback_comes_back_through_the_deserializer(cpu):
    graph = exchanging()
    seen = []
    graph.call(0)
    callbacks = [lambda: None, exchange(negate, pickle.dumps)]
    stored = cpu.serialize_executable(cpu.compile_and_load(graph, host_callbacks=callbacks))
    with pytest.raises(InvalidArgumentError, match="callback 0 was not saved"):
        cpu.deserialize_executable(stored, deserializer=pickle.loads)
    step = cpu.deserialize_executable(
        stored, host_callbacks=[lambda: seen.append(1)], deserializer=pickle.loads
    )
    same(step(cpu.put(ramp(4)))[0], -ramp(4))
    assert (seen, step.serialize()) == ([1], stored)
    with pytest.raises(ExecutionError, match="returns bytes, not str"):
        cpu.compile_and_load(exchanging(), host_callbacks=[exchange(negate, str)]).serialize()


def test_a_cycle_through_a_callback_is_collected_once_no_work_uses_it(client):
    class Model:
        def shift(self, x, token):
            return x + self.offset, token

    model = Model()
    stream = client.stream()
    model.offset = 3
    alive = weakref.ref(model)
    callbacks = [exchange(model.shift, repr), model.shift]
    model.step = client.compile_and_load(exchanging(), host_callbacks=callbacks)
    x = client.put(ramp(4))
    with stalled(stream):
        (y,) = model.step(x, stream=stream)
        del model, callbacks
        gc.collect()
        assert alive() is not None
    same(y, ramp(4) + 3)
    eventually(lambda: gc.collect() >= 0 and alive() is None)
    assert client.live_executables() == []


def test_a_callback_outlives_its_executable_only_until_its_work_ends(cpu):
    def double(x):
        return 2 * x

    alive = weakref.ref(double)
    with cpu.stream() as stream, stalled(stream):
        y, _ = cpu.compile_and_load(calling(), host_callbacks=[double])(cpu.put(ramp(4)))
        del double
        ebbtide.collect_garbage()
    same(y, 2 * ramp(4))
    eventually(lambda: alive() is None)


def test_a_callback_that_waits_for_its_own_execution_fails(cpu):
    outputs = []
    step = cpu.compile_and_load(calling(), host_callbacks=[lambda _: np.asarray(outputs[0])])
    with cpu.stream() as stream, stalled(stream):
        outputs += step(cpu.put(ramp(4)))
    with pytest.raises(ExecutionError) as raised:
        outputs[0].block_until_ready(5)
    assert isinstance(raised.value.__cause__, ebbtide.DeadlockError)


def test_an_exit_with_callbacks_queued_is_clean(platform):
    code = """
        client = ebbtide.Client(platform)
        graph = ebbtide.Graph()
        graph.call(0, [graph.parameter(4, "f4")])
        step = client.compile_and_load(graph, host_callbacks=[lambda _: time.sleep(0.002)])
        x = client.put(ramp(4))
        streams = [client.stream() for _ in range(3)]
        for index in range(150):
            step(x, stream=streams[index % 3])
    """
    for _ in range(3):
        run(code, platform)
