"""Shaders on Vulkan: their constants, unchecked GLSL, and long launches."""

import shutil

import numpy as np
import pytest

import ebbtide
from support import same

pytestmark = pytest.mark.platforms("vulkan")

SCALED = """
    @group(0) @binding(0) var<storage, read_write> y: array<f32>;
    override width: u32;
    @id(7) override scale = 1.0;
    override negate = false;
    @compute @workgroup_size(width) fn scaled(@builtin(global_invocation_id) id: vec3u) {
        y[id.x] = select(scale, -scale, negate) * f32(width);
    }"""


def test_constants_are_set_by_name_or_by_id(client):
    for constants, expected in [
        ({"width": 2}, [2, 2, 0]),
        ({"width": 1, 7: 2.5}, [2.5, 0, 0]),
        ({"width": np.uint8(3), "scale": 2, "negate": True}, [-6, -6, -6]),
        ({"width": 1, np.int64(7): np.float16(0.5), "negate": np.True_}, [-0.5, 0, 0]),
    ]:
        y = client.zeros(3, "f4")
        client.kernel(SCALED, constants=constants).launch(y, size=1)
        same(y, np.array(expected, "f4"))


def test_a_bad_constant_is_explained(client):
    for error, text, constants in [
        (ebbtide.CompileError, "`width` needs a default", None),
        (ValueError, "no constant `hight`", {"width": 1, "hight": 1}),
        (ValueError, "cannot be -1", {"width": -1}),
        (ValueError, "cannot be 1.5", {"width": 1.5}),
        (ValueError, "is uint32", {"width": 2**100}),
        (ValueError, "set twice", {"width": 1, 7: 1, "7": 2}),
        (TypeError, "real number", {"width": "1"}),
        (TypeError, "real number", {"width": np.complex64(1j)}),
        (TypeError, "a name or an id", {-1: 1}),
        (TypeError, "Mapping", [1]),
    ]:
        with pytest.raises(error, match=text):
            client.kernel(SCALED, constants=constants)


def test_a_stored_graph_keeps_its_constants_and_covers_a_large_image(client):
    graph = ebbtide.Graph()
    y = graph.temporary((2048, 2048), "f4")
    graph.launch(ebbtide.Source(SCALED, "wgsl", constants={"width": 32, 7: 3}), y, size=2048**2)
    graph.result(y)
    stored = client.compile(graph).serialize()
    (result,) = client.deserialize_executable(stored)()
    same(result, np.full((2048, 2048), 96, "f4"))


def test_glsl_that_naga_refuses_goes_through_the_compiler_of_the_machine(client):
    code = """#version 450
        layout(local_size_x_id = 0) in;
        layout(binding = 0) buffer Y { uint y[]; };
        void main() { atomicAdd(y[0], STEP); }"""
    with pytest.raises(ebbtide.CompileError, match='language="unchecked_glsl"'):
        client.kernel(code, "glsl")
    options = {"constants": {0: 8}, "flags": ["-DSTEP=3u"]}
    if not (shutil.which("glslc") or shutil.which("glslangValidator")):
        with pytest.raises(ebbtide.Error, match="needs glslc or glslangValidator"):
            client.kernel(code, "unchecked_glsl", **options)
        return
    y = client.zeros(1, "u4")
    client.kernel(code, "unchecked_glsl", **options).launch(y, size=1)
    same(y, np.array([24], "u4"))
