"""Views as another dtype, unique handles, and reading into an array that the program has."""

import numpy as np
import pytest

import ebbtide
from support import eventually, ramp, same, saxpy, stalled


def test_a_view_is_the_same_bytes_as_numpys(client):
    host = ramp(8).reshape(2, 4)
    x = client.put(host.view("u1"))
    for dtype in ["f4", "u2", "c8", "i8"]:
        same(x.view(dtype), host.view(dtype))
    floats = x.view("f4")
    saxpy(client).launch(floats[0], floats[1], 2, size=4)
    same(x[1].view("f4"), host[1] + 2 * host[0])
    same(x.view(bool), np.asarray(x) != 0)
    with pytest.raises(ebbtide.InvalidArgumentError, match="starts at byte 1"):
        x[0][1:5].view("f4")
    with pytest.raises(TypeError, match="cannot hold"):
        x.view("U1")


def test_an_array_is_unique_until_its_buffer_is_shared(cpu):
    x = cpu.put(ramp(4))
    for share in [lambda: x[:1], lambda: x.view("u1"), x.host_view, x.__dlpack__]:
        assert x.is_unique()
        other = share()
        assert not x.is_unique()
        del other
    stream = cpu.stream()
    with stalled(stream):
        stream.fill(x, 1)
        assert x.is_unique()
    assert not cpu.put(ramp(4), copy=False).is_unique()


def test_an_array_is_not_unique_while_a_graph_or_its_executable_holds_it(cpu):
    x = cpu.put(ramp(4))
    graph = ebbtide.Graph()
    graph.result(graph.hold(x))
    assert not x.is_unique()
    step = cpu.compile_and_load(graph)
    del graph
    assert not x.is_unique()
    same(step()[0], ramp(4))
    del step
    eventually(x.is_unique)


def test_read_into_fills_an_array_of_any_layout(client):
    host = ramp(6).reshape(2, 3)
    x = client.put(host)
    wide = np.zeros((2, 6), "f4")
    unaligned = np.zeros(25, "u1")[1:].view("f4").reshape(2, 3)
    for out in [np.zeros((2, 3), "f4"), np.zeros((3, 2), "f4").T, wide[:, ::2], unaligned]:
        assert x.read_into(out) is out
        same(out, host)
    assert not wide[:, 1::2].any()
    same(x[0][2].read_into(np.zeros((), "f4")), 2)
    same(x[:0].read_into(np.zeros((0, 3), "f4")), host[:0])
    flags = client.put([0, 7], "u1").view(bool).read_into(np.zeros(2, bool))
    same(flags.view("u1"), [0, 1])


def test_read_into_may_overlap_the_array_itself(cpu):
    x = cpu.put(ramp(4))
    x[:3].read_into(x.host_view()[1:])
    same(x, [0, 0, 1, 2])


def test_read_into_refuses_what_does_not_match(cpu):
    x = cpu.put(ramp(4))
    for out, error, text in [
        ([0.0] * 4, TypeError, "not a list"),
        (np.zeros(4), ValueError, r"float32\[4\] into float64\[4\]"),
        (np.zeros((2, 2), "f4"), ValueError, r"into float32\[2, 2\]"),
        (np.frombuffer(bytes(16), "f4"), ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=text):
            x.read_into(out)
    x.delete()
    with pytest.raises(ValueError, match="deleted"):
        x.read_into(np.zeros(4, "f4"))
