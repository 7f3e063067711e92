"""DLPack and the CUDA Array Interface."""

import ctypes
import gc
import subprocess
import threading
import time
import weakref

import numpy as np
import pytest

import ebbtide
from support import TIMEOUT, busy, eventually, ramp, run, same, stalled
from test_arrays import DTYPES, layouts


class Legacy:
    """Makes the array `inner` look like a producer from before DLPack 1.0."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class Versioned(ctypes.Structure):
    """The leading fields of DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


def inside(capsule):
    """The tensor that a capsule holds, for a test to read or to spoil."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return Versioned.from_address(address)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_arrays_of_any_layout_go_in_and_come_out(client, dtype):
    for value in layouts(dtype)[:8]:
        value = np.asarray(value)
        x = client.from_dlpack(value)
        assert (x.memory.kind, x.dtype) == ("device", value.dtype)
        same(np.from_dlpack(x, device="cpu"), value)


def test_memory_is_shared_both_ways_and_kept_by_its_user(cpu):
    host = ramp(6).reshape(2, 3).copy()
    alive = weakref.ref(host)
    x = cpu.from_dlpack(host, copy=False)
    shared = np.from_dlpack(x)
    legacy = np.from_dlpack(Legacy(x))
    copied = np.from_dlpack(x, copy=True)
    separate = cpu.from_dlpack(host, copy=True)
    assert shared.ctypes.data == legacy.ctypes.data == host.ctypes.data
    cpu.stream().fill(x[1], 0).result()
    x.delete()
    del host, x, legacy
    cpu.collect_garbage()
    same(shared, [[0, 1, 2], [0, 0, 0]])
    same(copied, ramp(6).reshape(2, 3))
    same(separate, copied)
    assert alive() is not None
    del shared
    eventually(lambda: alive() is None)


def test_read_only_is_passed_on_or_refused(cpu):
    host = ramp(4)
    assert not cpu.from_dlpack(Legacy(host)).is_writable()
    host.flags.writeable = False
    x = cpu.from_dlpack(host)
    assert not x.is_writable()
    assert not np.from_dlpack(x).flags.writeable
    flags = [
        inside(it).flags
        for it in [x.__dlpack__(max_version=(1, 0), copy=it) for it in (None, True)]
    ]
    assert flags == [1, 2]
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__(copy=False)
    copy = cpu.from_dlpack(Legacy(x))
    same(copy, x)
    assert copy.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()


def test_what_cannot_be_shared_is_refused(cpu):
    x = cpu.put(ramp(4))
    capsule = x.__dlpack__()
    copied = x.__dlpack__(max_version=(1, 0), copy=True)
    same(cpu.from_dlpack(capsule), ramp(4))
    for error, text, fail in [
        (TypeError, "used already", lambda: cpu.from_dlpack(capsule)),
        (TypeError, "no __dlpack__", lambda: cpu.from_dlpack([1])),
        (BufferError, "not dense", lambda: cpu.from_dlpack(ramp(4)[::2], copy=False)),
        (BufferError, "is a copy", lambda: cpu.from_dlpack(copied, copy=False)),
        (BufferError, "cannot go to", lambda: x.__dlpack__(dl_device=(2, 0))),
        (ValueError, "must be None", lambda: x.__dlpack__(stream=1)),
        (AttributeError, "has no", lambda: x.__cuda_array_interface__),
        (BufferError, "this client is of cpu", lambda: cpu.from_cuda_array_interface(x)),
    ]:
        with pytest.raises(error, match=text):
            fail()


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda it: setattr(it, "major", 2), "version 2"),
        (lambda it: setattr(it, "ndim", -1), "-1 dimensions"),
        (lambda it: setattr(it, "ndim", 65), "65 dimensions"),
        (lambda it: setattr(it, "lanes", 4), "4 lanes"),
        (lambda it: setattr(it, "bits", 8), "8 bits"),
        (lambda it: setattr(it, "data", 0), "null"),
        (lambda it: it.shape.__setitem__(0, -1), "negative"),
        (lambda it: it.shape.__setitem__(0, 2**62), "overflows"),
        (lambda it: it.device.__setitem__(0, 10), "device type 10"),
    ],
)
def test_a_bad_tensor_is_refused_and_still_deleted(cpu, spoil, text):
    host = ramp(4)
    alive = weakref.ref(host)
    capsule = host.__dlpack__(max_version=(1, 0))
    spoil(inside(capsule))
    with pytest.raises(BufferError, match=text):
        cpu.from_dlpack(capsule)
    del host
    eventually(lambda: gc.collect() >= 0 and alive() is None)


@pytest.mark.peers
def test_jax_arrays_go_in_and_come_out(platform):
    code = """
        import jax.numpy as jnp
        client = ebbtide.Client(platform)
        for dtype in ["float32", "bfloat16", "bool", "int8", "complex64"]:
            theirs = jnp.arange(6).reshape(2, 3).astype(dtype)
            ours = client.from_dlpack(theirs)
            assert ours.dtype == theirs.dtype
            same(ours, theirs)
            same(jnp.from_dlpack(ours.copy(memory="unpinned_host")), theirs)
        print(ours.unsafe_buffer_pointer() == theirs.unsafe_buffer_pointer())
    """
    assert run(code, platform, JAX_PLATFORMS="cpu") == f"{platform == 'cpu'}\n"


def test_an_export_to_the_host_waits_for_a_stalled_write(client):
    with client.stream() as stream, stalled(stream) as gate:
        x = client.empty(4, "i4")
        stream.fill(x, 7)
        threading.Timer(0.05, gate.set).start()
        same(np.from_dlpack(x, device="cpu"), [7] * 4)


@pytest.fixture
def cuda(client):
    """Calls the driver as other code would, in the client's context."""
    driver = ctypes.CDLL("libcuda.so" if _has("libcuda.so") else "libcuda.so.1")

    def call(name, *args):
        converted = (ctypes.c_size_t(it) if isinstance(it, int) else it for it in args)
        assert getattr(driver, name)(*converted) == 0, name

    call("cuCtxPushCurrent_v2", client.devices()[0].native_handle("CUcontext"))
    stream = ctypes.c_size_t()
    call("cuStreamCreate", ctypes.byref(stream), 1)
    call.stream = stream.value
    yield call
    call("cuStreamDestroy_v2", stream)
    call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_size_t()))


def _has(library):
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False


@pytest.mark.platforms("cuda")
@pytest.mark.parametrize("stream", [None, 1, 2, "own", -1])
def test_each_cuda_stream_value_gets_the_standards_order(client, cuda, stream):
    stream = cuda.stream if stream == "own" else stream
    reader = cuda.stream if stream == -1 else stream or 1
    x = client.put([1], "i4").block_until_ready()
    seen = client.put([0], "i4", memory="pinned_host")
    address = seen.unsafe_buffer_pointer()
    with client.stream() as writer, busy(writer):
        written = writer.fill(x, 2)
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
        assert not written.is_ready()
        assert tuple(inside(capsule).device) == x.__dlpack_device__() == (2, 0)
        cuda("cuMemcpyAsync", address, inside(capsule).data, 4, reader)
        if stream == -1:
            cuda("cuStreamSynchronize", reader)
        else:
            time.sleep(0.05)
    cuda("cuStreamSynchronize", reader)
    same(seen, [1 if stream == -1 else 2])
    for invalid in (0, -2):
        with pytest.raises(ValueError, match="no CUDA stream"):
            x.__dlpack__(stream=invalid)


class Described:
    """Offers `array` by the CUDA Array Interface alone, with some of its keys changed."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.mark.platforms("cuda")
@pytest.mark.parametrize("way", ["dlpack", "legacy", "interface", "put"])
def test_gpu_memory_is_taken_in_behind_its_producers_write(client, way):
    producer = ebbtide.Client("cuda")
    theirs = producer.zeros(4, "i4", device=producer.devices()[-1]).block_until_ready()
    take = {
        "dlpack": client.from_dlpack,
        "legacy": lambda it: client.from_dlpack(Legacy(it)),
        "interface": client.from_cuda_array_interface,
        "put": lambda it: client.put(Described(it), copy=False),
    }[way]
    with theirs.device.stream() as writer, busy(writer):
        writer.fill(theirs, 5)
        ours = take(theirs)
        copy = ours.copy(stream=ours.device.stream())
        with pytest.raises(TimeoutError):
            copy.block_until_ready(0.03)
    same(copy, [5] * 4)
    assert ours.device.id == theirs.device.id
    assert ours.unsafe_buffer_pointer() == theirs.unsafe_buffer_pointer()
    same(ebbtide.Client("cpu").from_dlpack(theirs), [5] * 4)


@pytest.mark.platforms("cuda")
def test_the_cuda_array_interface_is_whole_and_a_bad_one_is_refused(client):
    x = client.put(ramp(6).reshape(2, 3))
    data = (x.unsafe_buffer_pointer(), False)
    expected = {"shape": (2, 3), "typestr": "<f4", "data": data, "strides": None, "version": 3}
    assert x.__cuda_array_interface__ == expected | {"stream": 1}
    assert client.from_cuda_array_interface(x[:0]).__cuda_array_interface__["data"] == (0, False)
    for options in [{"stream": None}, {"stream": 2}, {"strides": (12, 4)}]:
        same(client.put(Described(x.block_until_ready(), **options)), x)
    same(client.from_cuda_array_interface(x.copy(memory="pinned_host")), x)
    for error, text, changes in [
        (BufferError, "mask", {"mask": x}),
        (BufferError, "not dense", {"strides": (4, 8)}),
        (BufferError, "do not match", {"strides": (4,)}),
        (BufferError, "no valid stream", {"stream": 0}),
        (BufferError, "byte order", {"typestr": ">f4"}),
        (ValueError, "no memory that cuda knows", {"data": (id(x), False)}),
        (ValueError, "not device memory", {"shape": (1 << 38,)}),
    ]:
        with pytest.raises(error, match=text):
            client.from_cuda_array_interface(Described(x, **changes))
    with pytest.raises(BufferError, match="cannot see"):
        x.host_view()
    with pytest.raises(BufferError, match="needs a copy"):
        x.__dlpack__(dl_device=(1, 0), copy=False)


# A consumer in C, which calls deleters on threads of its own and after the interpreter has ended.
CONSUMER = """
    #include <pthread.h>
    #include <stdio.h>
    #include <stdlib.h>

    typedef struct Managed { char head[16]; void (*deleter)(struct Managed *); } Managed;
    static void *delete(void *it) { ((Managed *)it)->deleter(it); return 0; }
    void on_thread(void *it) { pthread_t t; pthread_create(&t, 0, delete, it); pthread_join(t, 0); }
    static void *kept[2];
    static void late(void) { delete(kept[0]); on_thread(kept[1]); puts("deleted late"); }
    void at_exit(void *a, void *b) { kept[0] = a, kept[1] = b; atexit(late); }
"""


def test_a_deleter_works_on_a_native_thread_and_after_the_interpreter(platform, tmp_path):
    library = tmp_path / "consumer.so"
    command = ["cc", "-shared", "-fPIC", "-pthread", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=CONSUMER, text=True, check=True)
    code = f"""
        import ctypes
        # A `PyDLL` keeps the GIL during a call, so a deleter that attached would hang.
        consumer = ctypes.PyDLL({str(library)!r})
        api = ctypes.pythonapi
        api.PyCapsule_GetPointer.restype = ctypes.c_void_p
        client = ebbtide.Client(platform)
        cpu = ebbtide.Client("cpu")
        stats = client.devices()[0].memory_stats
        used = b"used_dltensor_versioned"

        def consume(array):
            capsule = ctypes.py_object(array.__dlpack__(max_version=(1, 0)))
            api.PyCapsule_SetName(capsule, used)
            return ctypes.c_void_p(api.PyCapsule_GetPointer(capsule, used))

        host = ramp(4)
        alive = weakref.ref(host)
        tensors = [consume(client.put(host)), consume(cpu.put(host, copy=False))]
        del host
        assert alive() is not None and stats()["bytes_in_use"]
        for tensor in tensors:
            consumer.on_thread(tensor)
        eventually(lambda: alive() is None and not stats()["bytes_in_use"])
        consumer.at_exit(consume(client.put([1])), consume(cpu.put(ramp(4), copy=False)))
    """
    assert run(code, platform, deadline=4 * TIMEOUT) == "deleted late\n"


@pytest.mark.platforms("cuda")
def test_a_put_of_gpu_memory_has_read_it_and_an_interface_outlives_a_delete(client):
    x = client.put(ramp(4))
    shared = client.from_cuda_array_interface(x, copy=False)
    with client.stream() as stream, stalled(stream):
        copy = client.put(Described(x))
        client.stream().fill(x, 9).result()
    same(copy, ramp(4))
    x.delete()
    client.collect_garbage()
    others = [client.put([7.0] * 4, "f4").block_until_ready() for _ in range(8)]
    same(shared, [9] * 4)
    assert shared.unsafe_buffer_pointer() not in [it.unsafe_buffer_pointer() for it in others]


@pytest.mark.platforms("cuda")
@pytest.mark.parametrize("has_dlpack", [False, True])
def test_a_put_follows_a_producer_whose_interface_names_no_stream(client, has_dlpack):
    producer = ebbtide.Client("cuda")
    theirs = producer.zeros(4, "i4").block_until_ready()
    value = Legacy(theirs) if has_dlpack else Described(theirs)
    value.__cuda_array_interface__ = theirs.__cuda_array_interface__ | {
        "version": 2,
        "stream": None,
    }
    stream = producer.stream() if has_dlpack else theirs.device.adopt_stream(1)
    with busy(stream):
        stream.fill(theirs, 7)
        shared = client.put(value, copy=False)
        copy = shared.copy()
        with pytest.raises(TimeoutError):
            copy.block_until_ready(0.1)
    same(copy, [7] * 4)
    assert shared.is_writable()


@pytest.mark.platforms("cuda")
@pytest.mark.parametrize("has_dlpack", [False, True])
def test_a_put_reads_the_cuda_array_interface_once(client, has_dlpack):
    theirs = client.put(ramp(4))
    reads = []

    class Producer:
        @property
        def __cuda_array_interface__(self):
            reads.append(1)
            return theirs.__cuda_array_interface__

    class RefusingProducer(Producer):
        """Its DLPack is tried first, and then `put` falls back on the interface."""

        def __dlpack_device__(self):
            return theirs.__dlpack_device__()

        def __dlpack__(self, **_):
            raise BufferError

    producer = RefusingProducer() if has_dlpack else Producer()
    same(client.put(producer), ramp(4))
    assert reads == [1]
    # The producer keeps `theirs` pinned until the runtime lets go of it.
    released = weakref.ref(producer)
    del producer
    eventually(lambda: released() is None)
