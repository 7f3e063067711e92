"""Structs that are passed to a kernel by value."""

import ctypes
import struct

import numpy as np
import pytest

import ebbtide
from support import ramp, same

DECLARATION = "typedef struct { unsigned char shift; double slope; float start; } Line;"
LINE = {
    "cpu": """
        void line(long begin, long end, Line line, float *x) {
            for (long i = begin; i < end; i++) x[i] = line.slope * x[i] + line.start + line.shift;
        }""",
    "cuda": """
        __global__ void line(ebbtide::items items, Line line, float *x) {
            for (size_t i : items) x[i] = line.slope * x[i] + line.start + line.shift;
        }""",
}
RECORD = np.dtype([("shift", "u1"), ("slope", "f8"), ("start", "f4")], align=True)


class Line(ctypes.Structure):
    _fields_ = (("shift", ctypes.c_uint8), ("slope", ctypes.c_double), ("start", ctypes.c_float))


def line_kernel(client):
    return client.kernel(DECLARATION + LINE[client.raw_platform])


@pytest.mark.platforms("cpu", "cuda")
def test_every_form_of_a_struct_reaches_the_kernel(client):
    kernel = line_kernel(client)
    assert kernel.params == ("24 bytes", "float32[]")
    packed = struct.pack("Bdf4x", 1, 2, 0.5)
    record = np.array((1, 2, 0.5), RECORD)
    for line in [
        packed,
        bytearray(packed),
        memoryview(packed),
        record,
        record[()],
        Line(1, 2, 0.5),
    ]:
        x = client.put(ramp(3))
        kernel.launch(line, x, size=3)
        same(x, [1.5, 3.5, 5.5])


def test_what_is_not_the_kernels_struct_is_refused(cpu):
    kernel = line_kernel(cpu)
    x = cpu.put(ramp(3))
    for line, error, text in [
        (bytes(13), ValueError, "24 bytes, got a struct of 13"),
        (bytes(1 << 20), ValueError, "the limit is 65536"),
        (np.zeros((), RECORD.newbyteorder()), ValueError, "byte order"),
        (np.zeros((), "O,O,O"), ValueError, "holds numbers"),
        ((1, 2, 0.5), TypeError, "is a struct of 24 bytes"),
        (1.5, TypeError, "is a struct of 24 bytes"),
    ]:
        with pytest.raises(error, match=text):
            kernel.launch(line, x, size=3)


@pytest.mark.platforms("cpu", "cuda")
def test_a_graph_keeps_its_structs_when_it_is_stored(client):
    code = DECLARATION + LINE[client.raw_platform]
    source = ebbtide.Source(code, language="c" if client.raw_platform == "cpu" else "cuda")
    graph = ebbtide.Graph()
    x = graph.temporary(3, "f4")
    graph.copy(graph.parameter(3, "f4"), x)
    graph.launch(line_kernel(client), Line(1, 2, 0.5), x, size=3)
    graph.launch(source, np.array((0, 2, 0), RECORD), x, size=3)
    graph.result(x)
    step = client.deserialize_executable(client.compile(graph).serialize())
    for _ in range(3):
        same(step(client.put(ramp(3)))[0], [3, 7, 11])
    graph.launch(source, bytes(16), x, size=3)
    with pytest.raises(ValueError, match="24 bytes, got a struct of 16"):
        client.compile(graph)


def test_a_graphs_scalars_and_views_may_follow_a_struct(cpu):
    code = """
        void mark(long begin, long end, Line line, float *x, float k) { *x = line.slope * k; }"""
    graph = ebbtide.Graph()
    x = graph.temporary(3, "f4")
    graph.fill(x, 0)
    at = graph.integer(0, 2)
    mark = cpu.kernel(DECLARATION + code)
    graph.launch(mark, Line(0, 2, 0), x[at], graph.scalar("f4"), size=1)
    graph.result(x)
    step = cpu.compile_and_load(graph)
    same(step(scalars=[2, 1.5])[0], [0, 0, 3])
    same(step(scalars=[1, 4])[0], [0, 8, 0])
