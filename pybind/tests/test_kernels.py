"""Kernels and their arguments."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import ebbtide
from support import SAXPY, eventually, ramp, same, saxpy, stalled

FLOATS = ctypes.POINTER(ctypes.c_float)
INDEX = ctypes.c_size_t


def check_saxpy(client, kernel, **launch):
    x = client.put(ramp(100))
    y = client.put(np.ones(100, "f4"))
    kernel.launch(x, y, np.float32(0.5), **launch or {"size": x.size})
    same(y, 1 + ramp(100) / 2)


def test_a_kernel_describes_itself_and_runs(client):
    kernel = saxpy(client)
    assert repr(kernel) == "Kernel(saxpy(const float32[], float32[], float32))"
    assert (kernel.name, kernel.params) == ("saxpy", ("const float32[]", "float32[]", "float32"))
    check_saxpy(client, kernel)


def test_bad_arguments_are_named_and_change_nothing(client):
    kernel = saxpy(client)
    x = client.put(ramp(4))
    y = client.zeros(4, "f4")
    foreign = ebbtide.Client("cpu").zeros(4, "f4")
    for error, text, args, launch in [
        (ValueError, "takes 3 arguments, not 2", (x, y), {}),
        (TypeError, "argument 0 .* needs an ebbtide.Array", (ramp(4), y, 1), {}),
        (
            ValueError,
            "expected a scalar of float32, got a scalar of float64",
            (x, y, np.float64(1)),
            {},
        ),
        (ValueError, "1j does not fit float32", (x, y, 1j), {}),
        (ValueError, "does not fit float32", (x, y, 1e300), {}),
        (TypeError, "argument 2 .* expected a number", (x, y, "1"), {}),
        (TypeError, "expected a number", (x, y, ramp(1)), {}),
        (TypeError, "expected a number", (x, y, np.timedelta64(1, "s")), {}),
        (ValueError, "overlaps", (y, y, 1), {}),
        (ValueError, "another client", (foreign, y, 1), {}),
        (ValueError, "cannot have -1 items", (x, y, 1), {"size": -1}),
        (ValueError, "takes size, or grid", (x, y, 1), {"size": 4, "grid": 1}),
        (ValueError, "one to three counts", (x, y, 1), {"grid": (1, 1, 1, 1)}),
    ]:
        with pytest.raises(error, match=text):
            kernel.launch(*args, **launch or {"size": 4})
    kernel.launch(x, y, np.array(2, "f4"), size=4)
    same(y, 2 * ramp(4))


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        ("?", True, 2),
        ("i1", -128, 128),
        ("u8", 2**64 - 1, -1),
        ("i4", 3, 3.0),
        ("f2", -2.5, 1e6),
        ("f4", float("inf"), 1e39),
        ("c8", 1 - 2j, 1e39j),
        ("c16", 3, 10**400),
    ],
)
def test_a_python_number_takes_the_dtype_if_it_fits(cpu, dtype, good, bad):
    x = cpu.zeros(2, dtype)
    stream = cpu.stream()
    stream.fill(x[:1], good)
    stream.fill(x[1:], np.dtype(dtype).type(good))
    with pytest.raises(ValueError, match="does not fit"):
        stream.fill(x, bad)
    same(x, [good, good])


def test_options_reach_the_compiler(cpu):
    code = "void a() {} void b(long begin, long end, int *x, int *y) { y[0] = x[0] + EXTRA; }"
    kernel = cpu.kernel(
        code, entry="b", flags=["-DEXTRA=5"], access={0: "read"}, allow_overlap=True
    )
    x = cpu.put([1], "i4")
    kernel.launch(x, x, size=1)
    assert kernel.params == ("const int32[]", "int32[]")
    same(x, [6])
    for error, text, source, options in [
        (ValueError, "no language", "", {"language": "cobol"}),
        (ValueError, "an access is", SAXPY["cpu"], {"access": {0: "peek"}}),
        (ValueError, "is no parameter", SAXPY["cpu"], {"params": ["float"]}),
        (ValueError, "its own parameters", SAXPY["cpu"], {"params": []}),
        (TypeError, "is a str", b"", {}),
        (TypeError, "not a function", lambda: None, {}),
        (ValueError, "null", ctypes.CFUNCTYPE(None)(), {}),
        (ValueError, "argtypes", ctypes.CDLL(None).sync, {}),
        (ValueError, "size_t begin", ctypes.CFUNCTYPE(None, FLOATS)(print), {}),
        (NotImplementedError, "not WGSL", "", {"language": "wgsl"}),
    ]:
        with pytest.raises(error, match=text):
            cpu.kernel(source, **options)


@pytest.mark.platforms("vulkan")
def test_glsl_runs_over_a_grid(client):
    code = """#version 450
        layout(local_size_x = 50) in;
        layout(binding = 0) readonly buffer X { float x[]; };
        layout(binding = 1) buffer Y { float y[]; };
        layout(push_constant) uniform A { float a; };
        void main() { uint i = gl_GlobalInvocationID.x; y[i] += a * x[i]; }"""
    check_saxpy(client, client.kernel(code, language="glsl"), grid=2)
    with pytest.raises(ebbtide.CompileError):
        client.kernel(b"not SPIR-V at all...", language="spirv")


@pytest.mark.platforms("cuda")
def test_cuda_takes_blocks_and_ptx(client):
    check_saxpy(client, saxpy(client), grid=2, block=(50,), shared_bytes=16)
    code = """.version 8.0
        .target sm_75
        .address_size 64
        .visible .entry store(.param .u64 at, .param .u32 value) {
            .reg .b64 %rd<1>;
            .reg .b32 %r<1>;
            ld.param.u64 %rd0, [at];
            ld.param.u32 %r0, [value];
            st.u32 [%rd0], %r0;
            ret;
        }"""
    x = client.zeros(2, "i4")
    kernel = client.kernel(code, language="ptx")
    assert kernel.params == ("8 bytes", "4 bytes")
    with pytest.raises(ValueError, match="names no dtype"):
        kernel.launch(x, 5, size=1)
    kernel.launch(x, np.int32(5), size=1)
    client.kernel(code, language="ptx", params=["int32[]", "int32"]).launch(x[1:], 6, size=1)
    same(x, [5, 6])


def typed_saxpy(begin, end, x, y, a):
    for i in range(begin, end):
        y[i] += a * x[i]


def test_a_ctypes_function_is_kept_until_its_launches_end(cpu):
    function = ctypes.CFUNCTYPE(None, INDEX, INDEX, FLOATS, FLOATS, ctypes.c_float)(typed_saxpy)
    kernel = cpu.kernel(function)
    alive = weakref.ref(function)
    # This makes a cycle, which must not be taken for garbage while a launch is queued.
    function.kernel = kernel
    x = cpu.put(ramp(4))
    y = cpu.zeros(4, "f4")
    with cpu.stream() as stream, stalled(stream):
        kernel.launch(x, y, 2, size=4)
        del function, kernel
        gc.collect()
        assert alive().kernel.params == ("float32[]", "float32[]", "float32")
    same(y, 2 * ramp(4))
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_a_function_may_take_its_arguments_as_addresses(cpu):
    @ctypes.CFUNCTYPE(None, INDEX, INDEX, ctypes.POINTER(FLOATS))
    def packed(begin, end, args):
        typed_saxpy(begin, end, args[0], args[1], args[2][0])

    check_saxpy(cpu, cpu.kernel(packed, params=["const float32[]", "float32[]", "float32"]))


@pytest.mark.peers
def test_a_numba_cfunc_is_a_kernel(cpu):
    import numba

    signature = "void(intp, intp, CPointer(float32), CPointer(float32), float32)"
    check_saxpy(cpu, cpu.kernel(numba.cfunc(signature)(typed_saxpy), access={0: "read"}))
