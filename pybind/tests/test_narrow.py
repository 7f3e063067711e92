"""The 8-bit floats and 4-bit integers agree with ml_dtypes, DLPack, JAX and XLA."""

import os
import pickle

import numpy as np
import pytest

import ebbtide
from support import same
from test_dlpack import inside

pytestmark = pytest.mark.peers

# The 8-bit floats that DLPack and XLA have, in the order of DLPack's codes.
SHARED_FLOATS = [
    *(f"float8_{it}" for it in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz")),
    *(f"float8_{it}" for it in ("e5m2", "e5m2fnuz", "e8m0fnu")),
]
FLOATS = [*SHARED_FLOATS, "float8_e5m3fnu"]
INTEGERS = ["int4", "uint4"]


@pytest.fixture(scope="module")
def jax():
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    return jax


@pytest.fixture(scope="module")
def xla():
    return ebbtide.Client("xla-cpu")


def narrow(values, name):
    import ml_dtypes

    return np.asarray(values).astype(getattr(ml_dtypes, name))


def every_value(name):
    return np.arange(16 if name in INTEGERS else 256, dtype="u1").view(narrow([], name).dtype)


def identical(array, expected):
    """Asserts that two arrays have the same dtype, shape and bytes."""
    values = np.asarray(array)
    assert values.dtype == expected.dtype
    same(values.view("u1"), expected.view("u1"))


def test_every_value_survives_a_put_a_pickle_and_a_fill(client):
    for name in FLOATS + INTEGERS:
        host = every_value(name)
        x = client.put(host)
        assert x.dtype == client.zeros(1, name).dtype == host.dtype
        identical(pickle.loads(pickle.dumps(x)), host)
        identical(x.read_into(np.zeros_like(host)), host)
        identical(client.put(host[::-2]), host[::-2])
        stream = client.stream()
        stream.fill(x[:3], 2)
        stream.fill(x[3:4], narrow([4], name)[0])
        stream.copy([1, 2], x[4:6])
        stream.copy(narrow([4], "int4"), x[6:7])
        identical(x[:7], narrow([2, 2, 2, 4, 1, 2, 4], name))


@pytest.mark.parametrize("name", FLOATS)
def test_python_floats_round_as_in_ml_dtypes_or_are_refused(cpu, name):
    with np.errstate(all="ignore"):
        exact = every_value(name).astype("f8")
        exact = np.unique(exact[np.isfinite(exact)])
        beyond = exact[-1] + (exact[-1] - exact[-2]) * np.array([0.25, 0.5, 1, 2])
        ties = np.concatenate([(exact[1:] + exact[:-1]) / 2, beyond]).astype("f4")
        near = [np.nextafter(ties, np.float32(it)) for it in (-np.inf, np.inf)]
        values = np.concatenate([exact, ties, *near, [0, -0.0, -1, np.inf, -np.inf, np.nan]])
        # Among the subnormal float32s, ml_dtypes does not round to the nearest power of two.
        values = values[~((values > 2.0**-127) & (values < 2.0**-126))]
        expected = narrow(values.astype("f4"), name)
    x = cpu.empty(1, name)
    stream = cpu.stream()
    for at, value in enumerate(values.tolist()):
        rounded = float(expected[at])
        if (np.isfinite(rounded), np.isnan(rounded)) == (np.isfinite(value), np.isnan(value)):
            stream.fill(x, value)
            identical(x, expected[at : at + 1])
        else:
            with pytest.raises(ValueError, match=f"does not fit {name}"):
                stream.fill(x, value)


def test_a_4_bit_integer_refuses_what_does_not_fit(cpu):
    stream = cpu.stream()
    for name, value in [("int4", 8), ("int4", -9), ("uint4", 16), ("uint4", -1), ("int4", 1.5)]:
        with pytest.raises(ValueError, match="does not fit"):
            stream.fill(cpu.empty(1, name), value)
        with pytest.raises(ValueError, match=r"not fit|cannot copy"):
            stream.copy([value], cpu.empty(1, name))
    with pytest.raises(ValueError, match="not fit uint4"):
        stream.copy(narrow([-1], "int4"), cpu.empty(1, "uint4"))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m3fnu", "int4"])
def test_a_stored_executable_keeps_its_narrow_values(cpu, name):
    graph = ebbtide.Graph()
    x = graph.parameter(2, name)
    table = graph.temporary((3, 2), name)
    graph.fill(table[0], 4)
    graph.copy(graph.constant(narrow([1, 2], name)), table[1])
    graph.copy(x, table[2])
    graph.result(table)
    loaded = cpu.deserialize_executable(cpu.compile(graph).serialize())
    identical(loaded(cpu.put([3, 6], name))[0], narrow([[4, 4], [1, 2], [3, 6]], name))


@pytest.mark.parametrize("name", SHARED_FLOATS)
def test_8_bit_floats_go_to_and_from_jax_by_dlpack(cpu, jax, name):
    host = every_value(name)
    identical(cpu.from_dlpack(jax.numpy.asarray(host)), host)
    identical(jax.numpy.from_dlpack(cpu.put(host)), host)


def test_dlpack_gets_4_bit_integers_as_padded_or_not_at_all(cpu):
    host = every_value("int4")
    x = cpu.put(host)
    capsule = x.__dlpack__(max_version=(1, 3))
    tensor = inside(capsule)
    assert (tensor.major, tensor.minor, tensor.flags, tensor.code, tensor.bits) == (1, 1, 4, 0, 4)
    assert cpu.from_dlpack(x, copy=False).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    identical(cpu.from_dlpack(capsule), host)
    identical(x.host_view(), host)
    for version in [None, (1, 0)]:
        with pytest.raises(BufferError, match=r"from version 1\.1 on"):
            x.__dlpack__(max_version=version)
    with pytest.raises(BufferError, match="DLPack has no float8_e5m3fnu"):
        cpu.zeros(1, "float8_e5m3fnu").__dlpack__()


def test_packed_4_bit_integers_from_dlpack_are_unpacked(cpu):
    def packed(count):
        capsule = np.array([0x2F, 0xC3, 0x05], "u1").__dlpack__(max_version=(1, 0))
        tensor = inside(capsule)
        tensor.code = 0
        tensor.bits = 4
        tensor.shape[0] = count
        return capsule

    for count in [0, 4, 5]:
        identical(cpu.from_dlpack(packed(count)), narrow([-1, 2, 3, -4, 5], "int4")[:count])
    with pytest.raises(BufferError, match="two elements of int4 in each byte"):
        cpu.from_dlpack(packed(5), copy=False)


@pytest.mark.platforms("cuda")
def test_the_cuda_array_interface_takes_a_narrow_dtype_from_its_array(client):
    for name in ["float8_e4m3fnuz", "float8_e5m2", "uint4", "bfloat16"]:
        host = narrow([1, 2, 4], name)
        identical(client.from_cuda_array_interface(client.put(host)), host)


@pytest.mark.parametrize("name", SHARED_FLOATS + INTEGERS)
def test_xla_computes_and_calls_back_as_it_does_for_jax(jax, xla, name):
    def flip(values):
        return values[::-1]

    def function(x):
        return x.astype("f4"), jax.pure_callback(flip, x, x)

    host = narrow(np.resize([1, 2, 4, -2 if name == "int4" else 8], (3, 5)), name)
    step = xla.compile_and_load(jax.jit(function).lower(host), host_callbacks=[flip])
    wide, flipped = step(xla.put(host))
    same(wide, host.astype("f4"))
    identical(flipped, host[::-1])
    identical(flipped[1], host[1])
