"""Library calls: Python callables and C functions that work on the native stream."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import ebbtide
from support import eventually, ramp, same, stalled

PARAMS = ["const float32[]", "float32[]", "int32"]
C_FUNCTION = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)
)


class Token:
    """An object whose life a test watches."""


def native_copy(client):
    """A function `(stream, dst, src, nbytes)` that copies as a library of the platform would."""
    if client.raw_platform == "cpu":
        return lambda _stream, dst, src, nbytes: ctypes.memmove(dst, src, nbytes)
    try:
        copy = ctypes.CDLL("libcuda.so").cuMemcpyAsync
    except OSError:
        copy = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
    copy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    return lambda stream, dst, src, nbytes: copy(dst, src, nbytes, stream)


@pytest.mark.platforms("cpu", "cuda")
def test_a_callable_gets_the_stream_the_arrays_and_the_scalars(client):
    copy = native_copy(client)
    seen = []

    def shift(call, src, dst, count):
        seen.append((call.device, call.size, bool(call.stream), src.nbytes, count))
        copy(call.stream, dst, src, 4 * count)

    kernel = client.library_call(shift, PARAMS)
    assert (kernel.name, kernel.params) == ("shift", tuple(PARAMS))
    x = client.put(ramp(8))
    y = client.zeros(8, "f4")
    kernel.launch(x[2:], y, 3, size=5)
    same(y, [2, 3, 4, 0, 0, 0, 0, 0])
    assert seen == [(0, 5, client.raw_platform == "cuda", 24, 3)]


@pytest.mark.platforms("vulkan")
def test_on_vulkan_an_array_is_a_range_of_a_buffer(client):
    seen = []
    kernel = client.library_call(lambda *given: seen.extend(given), PARAMS)
    x = client.put(ramp(8))
    kernel.launch(x[:2], x[2:], 1, size=1).result()
    call, head, tail, _ = seen
    assert 0 not in (call.stream, head.buffer)
    assert tail == ebbtide.LibraryArray(24, None, head.buffer, head.offset + 8)


@pytest.mark.platforms("cpu", "cuda")
def test_a_c_function_gets_addresses_and_fails_with_its_status(client):
    copy = native_copy(client)

    @C_FUNCTION
    def function(stream, size, args):
        copy(stream, args[1], args[0], 4 * size)
        return ctypes.c_int32.from_address(args[2]).value

    kernel = client.library_call(function, PARAMS, name="copy")
    x = client.put(ramp(4))
    y = client.zeros(4, "f4")
    kernel.launch(x, y, 0, size=3)
    same(y, [0, 1, 2, 0])
    with pytest.raises(ebbtide.ExecutionError, match="`copy` failed: it returned the status 13"):
        kernel.launch(x, y, 13, size=3).result()


def test_an_exception_fails_the_outputs_and_is_their_cause(client):
    def refuse(_call, _src, _dst, _count):
        raise KeyError("no such algorithm")

    x = client.put(ramp(4))
    y = client.zeros(4, "f4")
    client.library_call(refuse, PARAMS).launch(x, y, 0, size=1)
    with pytest.raises(ebbtide.ExecutionError, match="`refuse` failed: KeyError") as raised:
        np.asarray(y)
    assert isinstance(raised.value.__cause__, KeyError)
    same(x, ramp(4))


def test_the_function_outlives_its_launch_and_a_cycle_through_it_is_freed(client):
    token = Token()
    alive = weakref.ref(token)
    calls = []
    token.kernel = client.library_call(lambda _call, token=token: calls.append(1) or token, [])
    stream = client.stream()
    with stalled(stream):
        done = token.kernel.launch(size=1, stream=stream)
        del token
        gc.collect()
        assert alive() is not None
    done.result()
    assert calls == [1]
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_a_wrong_function_is_refused(cpu):
    with pytest.raises(TypeError, match="not callable"):
        cpu.library_call("sgemm", [])
    with pytest.raises(ebbtide.InvalidArgumentError, match="is null"):
        cpu.library_call(C_FUNCTION(), [])
    with pytest.raises(ebbtide.InvalidArgumentError, match=r"int f\(void \*stream"):
        cpu.library_call(ctypes.CFUNCTYPE(None)(lambda: None), [])
    with pytest.raises(ebbtide.InvalidArgumentError, match="is no parameter"):
        cpu.library_call(print, ["matrix"])


@pytest.mark.platforms("cpu", "cuda")
def test_a_library_call_is_a_node_of_a_graph(client):
    copy = native_copy(client)
    kernel = client.library_call(lambda call, x, y, n: copy(call.stream, y, x, 4 * n), PARAMS)
    graph = ebbtide.Graph()
    given = graph.parameter(4, "f4")
    made = graph.temporary(4, "f4")
    graph.fill(made, 9)
    graph.launch(kernel, given, made, 2, size=1)
    graph.result(made)
    executable = client.compile_and_load(graph)
    del kernel, graph
    for first in range(3):
        same(executable(client.put(ramp(4) + first))[0], [first, first + 1, 9, 9])
