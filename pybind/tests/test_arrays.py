"""Values in and out, views, and pickles."""

import array
import base64
import copy
import pickle

import numpy as np
import pytest

import ebbtide
from support import ramp, run, same, saxpy, stalled

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def layouts(dtype):
    """Values of `dtype` in every kind of layout: strided, empty, swapped, unaligned and more."""
    base = (np.arange(120) % 101).astype(dtype).reshape(4, 5, 6)
    unaligned = np.frombuffer(b"\0" + base.tobytes(), dtype, offset=1)
    record = np.zeros(7, [("pad", "u1"), ("value", dtype)])
    record["value"] = base.ravel()[:7]
    return [
        *(base, base.T, np.asfortranarray(base), base[::-1, ::2, 1:], base[2:2], base[1, 2, 3]),
        base[1, 2, 3, ...],
        np.broadcast_to(base[0, 0], (3, 6)),
        base.astype(base.dtype.newbyteorder()),
        base.astype(base.dtype.newbyteorder())[:, ::-2],
        base.view(type("Derived", (np.ndarray,), {})),
        np.ones((1,) * 32, dtype),
        unaligned,
        record["value"],
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_layout_gives_the_right_values(client, dtype):
    for value in layouts(dtype):
        for options in ({}, {"lend": True}, {"memory": "unpinned_host"}):
            x = client.put(value, **options)
            assert (x.shape, x.dtype, x.size) == (value.shape, np.dtype(dtype), value.size)
            assert x.on_device_size_in_bytes() == value.nbytes
            same(x, value)


def test_put_takes_whatever_numpy_does(client):
    class Convertible:
        def __array__(self, dtype=None, copy=None):
            return ramp(3)

    others = [ebbtide.Client("cpu").put([4]), client.put([5]), np.ma.array([6])]
    for value in [1, 2.5, True, 1j, [[1, 2]], (), range(3), memoryview(b"ab"), *others]:
        assert client.put(value).dtype == np.asarray(value).dtype
        same(client.put(value), value)
    same(client.put(array.array("h", [1, -2])), [1, -2])
    same(client.put(Convertible()), ramp(3))
    assert client.put([1, 2], "f2").dtype == client.put(ramp(2), np.float16).dtype == "f2"


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (np.array(["a"]), TypeError, "<U1"),
        (np.array([None]), TypeError, "object"),
        (np.zeros(1, "M8[s]"), TypeError, "datetime64"),
        (np.zeros(1, "m8[s]"), TypeError, "timedelta64"),
        (np.zeros(1, "f4,i4"), TypeError, "f0"),
        (np.zeros(1, np.longdouble), TypeError, "float128"),
        (np.zeros(1, "V2"), TypeError, "V2"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "masked"),
        ([[1], [2, 3]], ValueError, "inhomogeneous"),
        (2**70, TypeError, "object"),
    ],
)
def test_what_no_array_can_hold_is_named(cpu, value, error, text):
    with pytest.raises(error, match=text):
        cpu.put(value)


@pytest.mark.peers
def test_bfloat16_comes_from_ml_dtypes(client):
    from ml_dtypes import bfloat16

    x = client.put(ramp(6, bfloat16)[::2])
    client.stream().fill(x[:1], 1.5)
    client.stream().fill(x[1:2], bfloat16(-3))
    assert x.dtype == client.zeros(1, "bfloat16").dtype == np.asarray(x).dtype == bfloat16
    same(np.asarray(x, "f4"), [1.5, -3, 4])


def test_a_copy_is_taken_during_the_call_and_a_read_never_changes(client):
    host = ramp(1000)
    with client.stream() as stream:
        with stalled(stream):
            x = client.put(host)
            y = client.empty(1000, "f4")
            stream.copy(host, y)
            host[:] = 0
        before = np.asarray(x)
        stream.fill(x, 1)
    same(before, ramp(1000))
    same(y, ramp(1000))
    before[:] = 2
    same(x, np.ones(1000))
    with pytest.raises(TypeError):
        memoryview(x)
    with pytest.raises(ValueError, match="host_view"):
        np.array(x, copy=False)


def test_copy_false_aliases_at_any_offset(cpu):
    host = ramp(20)
    for start in range(17):
        x = cpu.put(host[start:], copy=False)
        assert x.unsafe_buffer_pointer() == host[start:].ctypes.data
    cpu.stream().fill(x, -1).result()
    same(host[16:], [-1] * 4)
    buffer = bytearray(4)
    x = cpu.put(buffer, copy=False)
    cpu.stream().fill(x, 7).result()
    assert buffer == b"\7" * 4
    with pytest.raises(BufferError):
        buffer.clear()
    read_only = cpu.put(np.frombuffer(b"ab", "u1"), copy=False)
    assert not read_only.is_writable()
    with pytest.raises(ValueError, match="read-only"):
        cpu.stream().fill(read_only, 0)


@pytest.mark.parametrize(
    ("value", "dtype", "text"),
    [
        (ramp(8)[::2], None, "not C-contiguous"),
        (ramp(8, ">f4"), None, "byte order"),
        (np.frombuffer(bytes(9), "f4", offset=1), None, "not aligned"),
        (ramp(8), "f8", "has to convert"),
        (bytearray(8), "f8", "has to convert"),
        ([1, 2], None, "has to convert"),
        (np.float32(1), None, "has to convert"),
    ],
)
def test_copy_false_raises_rather_than_copy(cpu, value, dtype, text):
    with pytest.raises(ValueError, match=text):
        cpu.put(value, dtype, copy=False)


@pytest.mark.platforms("cuda", "vulkan")
def test_copy_false_raises_where_the_device_cannot_alias(client):
    with pytest.raises(ebbtide.UnsupportedError, match="copy it instead"):
        client.put(ramp(4), copy=False)


def test_views_share_their_buffer(client):
    x = client.put(ramp(12))
    stream = client.stream()
    rows = x.reshape(-1, 3)
    stream.fill(rows[-1], 0)
    stream.copy(rows[0], rows[1:3][0])
    stream.copy([7, 8], x[6:8])
    same(x.reshape((2, 6)), [[0, 1, 2, 0, 1, 2], [7, 8, 8, 0, 0, 0]])
    assert [row.shape for row in rows] == [(3,)] * len(rows)
    assert (rows[9:].shape, rows[3:1].shape, rows[0][0].ndim) == ((0, 3), (0, 3), 0)
    for error, fail in [
        (IndexError, lambda: rows[4]),
        (ValueError, lambda: rows[::2]),
        (TypeError, lambda: rows[0, 1]),
        (TypeError, lambda: rows[0][0][0]),
        (TypeError, lambda: bool(rows)),
        (ValueError, lambda: x.reshape(5, -1)),
        (ValueError, lambda: x.reshape(-1, -1)),
        (ValueError, lambda: x.reshape(0, -1)),
        (ValueError, lambda: stream.copy([1j], x[:1])),
        (ValueError, lambda: stream.copy([300], client.empty(1, "u1"))),
        (ValueError, lambda: stream.copy([1, 2], x)),
    ]:
        with pytest.raises(error):
            fail()


def test_a_host_view_shares_memory_and_outlives_a_delete(client):
    x = client.put(ramp(4), memory="pinned_host")
    view = x.host_view()
    client.stream().fill(x, 3).result()
    x.delete()
    client.collect_garbage()
    client.zeros(4, "f4", memory="pinned_host").block_until_ready()
    same(view, [3] * 4)


def test_a_deleted_array_says_so_as_jaxlib_does(client):
    x = client.zeros(2)
    x.delete()
    x.delete()
    assert x.is_deleted()
    assert repr(x).endswith("deleted)")
    for wait in (x.block_until_ready, lambda: ebbtide.block_until_ready([x])):
        with pytest.raises(
            ValueError, match=r"BlockHostUntilReady\(\) called on deleted or donated"
        ):
            wait()
    for use in (np.asarray, pickle.dumps, client.put, np.from_dlpack):
        with pytest.raises(ValueError, match="deleted"):
            use(x)


def test_an_early_read_is_used_only_if_nothing_wrote_since(client):
    x = client.put(ramp(4))
    y = client.zeros(4, "f4")
    kernel = saxpy(client)
    with client.stream() as stream, stalled(stream):
        kernel.launch(x, y, 1, size=4)
        y.copy_to_host_async()
        assert repr(y) == f"Array(float32[4], {y.memory}, pending)"
    first = np.asarray(y)
    y.copy_to_host_async()
    kernel.launch(x[:2], y[:2], 1, size=2)
    same(y, [0, 2, 2, 3])
    same(first, ramp(4))


def test_a_bool_is_read_as_0_or_1_whatever_its_byte(client):
    x = client.put(np.array([0, 1, 2, 255], "u1").view("?"))
    same(np.asarray(x).view("u1"), [0, 1, 1, 1])
    x.copy_to_host_async()
    same(np.asarray(x).view("u1"), [0, 1, 1, 1])


def test_a_pickle_returns_to_its_place(client, platform):
    newer = ebbtide.Client(platform)
    x = client.put(ramp(6).reshape(2, 3), device=client.devices()[-1], memory="pinned_host")
    for again in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), copy.copy(x)):
        assert (again.memory, again.dtype) == (x.memory, x.dtype)
        same(again, x)
    assert newer.live_arrays() == []
    code = f"import pickle; x = pickle.loads({pickle.dumps(x)!r}); print(x.memory, np.sum(x))"
    assert run(code) == f"{x.memory} 15.0\n"


def test_a_stored_pickle_of_a_missing_gpu_opens_on_the_cpu():
    stored = base64.b64decode(STORED)
    code = f"import pickle; x = pickle.loads({stored!r}); print(x, np.asarray(x).tolist())"
    printed = run(code, LD_LIBRARY_PATH="", CUDA_VISIBLE_DEVICES="")
    assert printed == "Array(int16[1, 2], cpu:0:pinned_host, ready) [[7, -8]]\n"


# A pickle that an earlier version wrote, of an array in the pinned memory of cuda:1.
STORED = """
gASV2gAAAAAAAACMEWViYnRpZGUuX3BpY2tsaW5nlIwHcmVzdG9yZZSTlCiMFm51bXB5Ll9jb3Jl
Lm11bHRpYXJyYXmUjAxfcmVjb25zdHJ1Y3SUk5SMBW51bXB5lIwHbmRhcnJheZSTlEsAhZRDAWKU
h5RSlChLAUsBSwKGlGgGjAVkdHlwZZSTlIwCaTKUiYiHlFKUKEsDjAE8lE5OTkr/////Sv////9L
AHSUYolDBAcA+P+UdJRiQwwRX021AQpHzYXr8BmUjARjdWRhlEsBjAtwaW5uZWRfaG9zdJR0lFKU
Lg==
"""
