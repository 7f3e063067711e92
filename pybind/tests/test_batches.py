"""Compiling many kernels at once."""

import numpy as np
import pytest

import ebbtide
from support import same

LANGUAGES = {"cpu": "c", "cuda": "cuda", "vulkan": "wgsl"}
SETTERS = {
    "cpu": "void put(long begin, long end, int *out) { *out = VALUE; }",
    "cuda": "__global__ void put(int *out) { *out = VALUE; }",
    "vulkan": """@group(0) @binding(0) var<storage, read_write> out: i32;
        @compute @workgroup_size(1) fn put() { out = VALUE; }""",
}


def setter(platform, value):
    return SETTERS[platform].replace("VALUE", str(value))


def test_a_batch_gives_each_source_its_kernel(client, platform):
    values = [3, 1, 3, 2]
    sources = [setter(platform, value) for value in values]
    sources[1] = ebbtide.Source(sources[1], LANGUAGES[platform], entry="put")
    for kernel, value in zip(client.kernels(sources), values, strict=True):
        out = client.zeros(1, "i4")
        kernel.launch(out, size=1)
        same(out, np.array([value], "i4"))
    assert client.kernels([]) == []


def test_an_error_names_its_source(client, platform):
    good = setter(platform, 1)
    with pytest.raises(ebbtide.CompileError, match=r"(?s)source 1: .*oops"):
        client.kernels([good, setter(platform, "oops"), setter(platform, 2)])
    with pytest.raises(TypeError, match=r"source 1 must be an ebbtide\.Source or a str"):
        client.kernels([good, 7])
    with pytest.raises(TypeError, match="expected a sequence"):
        client.kernels(good)
