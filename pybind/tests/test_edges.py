"""Signals, scarce threads and memory, many failures, and the habits of NumPy and jaxlib."""

import gc
import operator
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from support import eventually, run, same

# A signal arrives while the main thread reads an array. Its handler runs the statement in `{}`.
SIGNAL_IN_READ = """
    import signal
    client = ebbtide.Client(platform)
    stream = client.stream()
    with stalled(stream) as gate:
        x = client.zeros(2, "i4", stream=stream)
        stream.fill(x, 1)
        def handler(*_):
            gate.set()
            {}
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        print(np.asarray(x))
"""


@pytest.mark.parametrize(
    "action",
    ["client.close()", "stream.fill(x, 2).result()", "x.delete(); client.collect_garbage()"],
)
def test_a_signal_handler_may_wait_during_a_read(platform, action):
    assert run(SIGNAL_IN_READ.format(action), platform, deadline=20) == "[1 1]\n"


def test_a_thread_that_was_refused_is_tried_again():
    code = """
        import resource
        client = ebbtide.Client("cpu")
        streams = [client.stream() for _ in range(8)]
        barrier = threading.Barrier(8)
        if os.getuid() == 0:
            os.setuid(61234)
        limits = resource.getrlimit(resource.RLIMIT_NPROC)
        resource.setrlimit(resource.RLIMIT_NPROC, (1, limits[1]))
        futures = [it.call(barrier.wait) for it in streams]
        eventually(lambda: barrier.n_waiting > 0)
        resource.setrlimit(resource.RLIMIT_NPROC, limits)
        eventually(lambda: all(it.is_ready() for it in futures))
    """
    run(code, deadline=20)


def test_no_size_aborts_the_process():
    code = """
        import resource
        client = ebbtide.Client("cpu")
        graph = ebbtide.Graph()
        long = range(2**40)
        graph.result(graph.constant(np.ones(100 << 20, "u1")))
        compiled = client.compile(graph)
        stored = compiled.serialize()
        text = " " * (100 << 20)
        size = int(open("/proc/self/statm").read().split()[0]) * 4096 + (50 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
        for kind, attempt in [
            (ValueError, lambda: client.zeros(long)),
            (ValueError, lambda: client.kernel("", flags=long)),
            (ValueError, lambda: client.load(compiled, long)),
            (ValueError, lambda: graph.call(0, long)),
            (ValueError, lambda: ebbtide.CompileOptions(device_assignment=long)),
            (MemoryError, compiled.serialize),
            (MemoryError, lambda: ebbtide.Executable.deserialize(stored)),
            (MemoryError, lambda: client.kernel(text)),
        ]:
            try:
                attempt()
            except kind:
                print(end="+")
    """
    assert run(code) == "+" * 8


def test_failures_past_the_limit_keep_no_array(cpu):
    def fail(array):
        raise KeyError

    stream = cpu.stream()
    causes = []
    for _ in range(1100):
        stream.call(fail, cpu.zeros(1))
    while True:
        try:
            stream.synchronize()
            break
        except ebbtide.ExecutionError as error:
            causes.append(type(error.__cause__))
    assert causes == [KeyError] * 1024
    eventually(lambda: gc.collect() >= 0 and not cpu.live_arrays())


def test_an_array_with_no_axis_is_a_number(client):
    x = client.put([1.5, 0], "f4")
    whole = client.put(2, "u8")
    assert (float(x[0]), int(x[0]), complex(x[0]), f"{x[0]:.2f}") == (1.5, 1, 1.5, "1.50")
    assert (bool(x[0]), bool(x[1]), x[:1].item(), x.nbytes) == (True, False, 1.5, 8)
    assert "abc"[whole] == "c"
    same(np.array(list(x)), [1.5, 0])
    for convert, value in [(float, x), (bool, x), (operator.index, x[0])]:
        with pytest.raises(TypeError):
            convert(value)
    with pytest.raises(ValueError, match="one element"):
        x.item()


def test_an_array_equals_only_itself_and_warns_beside_a_number(client):
    tokens = client.put([0, 5], "i4")
    token, twin = tokens[1], tokens[1]
    for answer in [lambda: token == 5, lambda: 5.0 in tokens, lambda: [5, token].index(token) == 0]:
        with pytest.warns(RuntimeWarning, match=r"compare its item\(\)"):
            assert not answer()
    with warnings.catch_warnings(action="error"):
        assert token == np.float64(5), "NumPy's scalars compare by value"
    tokens.delete()
    assert [None, twin, token].index(token) == 2
    assert len({tokens, twin, token, token}) == 3


def test_a_shape_that_does_not_divide_the_array_is_named_as_given(cpu):
    with pytest.raises(ValueError, match=r"8 elements to \[3, -1\]"):
        cpu.zeros(8).reshape(3, -1)


@pytest.mark.parametrize("value", [1 + 2**-11 + 2**-30, 1 + 3 * 2**-11 - 2**-30, 65519.999])
def test_a_number_is_rounded_to_float16_once(cpu, value):
    for signed in (value, -value):
        x = cpu.zeros(1, "f2")
        cpu.current_stream().fill(x, signed)
        same(x, [np.float16(signed)])


def test_errors_and_tracebacks_suit_jaxlibs_users(cpu):
    x = cpu.zeros(1)
    frames = traceback.extract_tb(x.traceback.as_python_traceback())
    assert (len(frames), frames[-1].line) == (len(x.traceback.frames), "x = cpu.zeros(1)")
    x.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        np.asarray(x)


def test_a_tilde_in_the_cache_folder_is_the_home_folder():
    assert ebbtide.CompileCache("~/x", "1GiB").folder == Path.home() / "x"


def test_the_preprocessor_chooses_the_entry(cpu):
    code = """#include <stdlib.h>
        #ifdef WIDE
        void f(long b, long e, double *x) {}
        #else
        void f(long b, long e, float *x) {}
        #endif"""
    assert list(cpu.kernel(code).params) == ["float32[]"]
    assert list(cpu.kernel(code, flags=["-DWIDE"]).params) == ["float64[]"]


def test_kernels_compile_while_sigchld_is_ignored():
    code = """
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        client = ebbtide.Client("cpu")
        client.kernel("void f(long b, long e) {}")
        try:
            client.kernel("void f(long b, long e) { missing; }")
        except ebbtide.CompileError as error:
            print("missing" in str(error))
    """
    assert run(code) == "True\n"


def test_loading_a_kernel_leaves_the_floating_point_mode_alone():
    code = """
        source = '''
            #include <fenv.h>
            __attribute__((constructor)) static void change(void) { fesetround(FE_UPWARD); }
            void f(long b, long e) {}'''
        def load():
            ebbtide.Client("cpu").kernel(source, flags=["-ffast-math"])
            tiny = np.float64(1e-310)
            one = np.float64(1)
            print((tiny / 2).view("u8") > 0, one + np.float64(1e-30) == one)
        # The main thread would leave the loading to a worker, so another thread is the one tested.
        threading.Thread(target=load).start()
    """
    assert run(code) == "True True\n"
