"""The limits and features of devices."""

import dataclasses

import pytest

import ebbtide
from support import saxpy


def test_an_array_past_the_stated_size_is_refused(client):
    limits = client.devices()[0].limits
    assert isinstance(limits, ebbtide.Limits)
    assert limits.max_binding_bytes <= limits.max_array_bytes
    assert limits.array_alignment % limits.binding_alignment == 0
    with pytest.raises(ebbtide.Error):
        client.empty(limits.max_array_bytes + 1, "u1")
    with pytest.raises(dataclasses.FrozenInstanceError):
        limits.max_bindings = 1


def test_the_cpu_has_no_workgroups(cpu):
    limits = cpu.devices()[1].limits
    assert limits.max_workgroup_size is limits.max_workgroup_count is limits.subgroup_size is None
    assert (limits.max_bindings, limits.binding_alignment) == (256, 1)
    assert limits.features == frozenset({"f64", "i64", "i64_atomics"})


@pytest.mark.platforms("cuda", "vulkan")
def test_a_grid_past_the_stated_count_is_refused(client, platform):
    limits = client.devices()[0].limits
    assert max(limits.max_workgroup_size) <= limits.max_workgroup_threads
    assert limits.max_shared_bytes >= 16 << 10
    assert (limits.subgroup_size is not None) == ("subgroups" in limits.features)
    _, most, _ = limits.max_workgroup_count
    x = client.zeros(1, "f4")
    y = client.zeros(1, "f4")
    block = {"block": 1} if platform == "cuda" else {}
    with pytest.raises(ebbtide.Error, match=str(most)):
        saxpy(client).launch(x, y, 1.0, grid=(1, most + 1), **block)
