"""Clients, devices, memory spaces, streams and errors."""

import gc
import subprocess
import sys
import threading
import types
import weakref

import pytest

import ebbtide
from support import COMMAND_WITHOUT_JAX, ramp, run, same, stalled


def test_the_client_layer_has_jaxlibs_names(client, platform):
    assert (client.raw_platform, client.runtime_type) == (platform, "engine")
    assert client.platform == ("cpu" if platform == "cpu" else "gpu")
    assert client.platform_version
    assert len(client.attributes) == 1
    devices = client.devices()
    assert client.device_count() == client.local_device_count() == len(devices)
    for index, device in enumerate(devices):
        assert client.local_devices()[index] is client.all_devices()[index] is device
        assert client.device_from_local_hardware_id(device.local_hardware_id) is device
        assert (device.id, device.process_index, str(device)) == (index, 0, f"{platform}:{index}")
        assert (device.client, device.platform) == (client, client.platform)
        assert device.device_kind in repr(device)
        memories = device.addressable_memories()
        assert [it.kind for it in memories] == ["device", "pinned_host", "unpinned_host"]
        assert device.default_memory() is memories[0]
        for memory in memories:
            assert device.memory(memory.kind) is memory
            assert memory.addressable_by_devices() == [device]
            assert (memory.platform, memory.process_index) == (client.platform, 0)
            assert repr(memory) == f"Memory({memory})" == f"Memory({device}:{memory.kind})"
    devices.clear()
    assert client.devices()
    assert client.process_index() == 0


def test_statistics_and_live_arrays_follow_the_arrays(client):
    device = client.devices()[0]
    x = client.zeros(1024, "u1")
    deleted = client.zeros(2048, "u1")
    view = x[:5]
    deleted.delete()
    assert {*client.live_arrays()} == {*device.live_arrays()} == {x, view}
    client.collect_garbage()
    stats = device.memory_stats()
    assert (stats["bytes_in_use"], stats["peak_bytes_in_use"], stats["num_allocs"]) == (
        1024,
        3072,
        2,
    )
    assert stats["bytes_limit"] >= stats["bytes_reserved"] > stats["largest_free_block_bytes"] > 0
    del x, view
    client.collect_garbage()
    assert client.live_arrays() == []
    assert client.trim() >= stats["bytes_reserved"]


def test_the_cycle_collector_frees_a_client_with_all_that_it_made(platform):
    client = ebbtide.Client(platform)
    device = client.devices()[0]
    made = [client, device, device.default_memory(), client.stream(), client.zeros(1)]
    made.append(made)
    references = [weakref.ref(it) for it in made[:-1]]
    del client, device, made
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_arguments_say_where_an_array_goes(cpu):
    first, second = cpu.devices()
    far = second.stream()
    pinned = second.memory("pinned_host")
    assert cpu.put([1]).memory is first.default_memory()
    assert cpu.put([1], device=second).device is cpu.zeros(1, stream=far).device is second
    assert cpu.empty(1, memory=pinned).memory is pinned
    assert cpu.put([1], stream=far, memory="pinned_host").copy().memory is pinned
    with far:
        assert cpu.current_stream() is second.current_stream() is far
        assert first.current_stream() == first.default_stream() != far
        assert (cpu.put([1]).device, cpu.put([1], device=first).device) == (second, first)
    assert cpu.current_stream() == first.default_stream()
    moved = cpu.put(ramp(3)).copy(device=second)
    assert cpu.live_arrays(second) == [moved]
    same(moved, ramp(3))

    with pytest.raises(ValueError, match="two devices: cpu:0 and cpu:1"):
        cpu.put([1], device=first, stream=far)
    with pytest.raises(ValueError, match="another client"):
        ebbtide.Client("cpu").zeros(1, device=first)
    with pytest.raises(ValueError, match="no memory"):
        cpu.zeros(1, memory="disk")
    with pytest.raises(TypeError):
        cpu.zeros(1, memory=first)


def test_the_current_stream_and_the_execution_stream_id_belong_to_a_thread(client):
    seen = []
    elsewhere = threading.Thread(target=lambda: seen.append(client.zeros(1).block_until_ready(5)))
    with client.stream() as stream, stalled(stream):
        held = client.zeros(1)
        elsewhere.start()
        elsewhere.join()
        assert (len(seen), held.is_ready()) == (1, False)
    with ebbtide.execution_stream_id(7), stalled(client.current_stream()):
        assert ebbtide.get_execution_stream_id() == 7
        held = client.zeros(1)
        with ebbtide.execution_stream_id(8):
            client.zeros(1).block_until_ready(5)
        assert not held.is_ready()
    assert ebbtide.get_execution_stream_id() == 0


def test_settings_take_texts_and_change_at_run_time():
    client = ebbtide.Client("cpu", memory_limit="2MiB", collector="side-stream", gc_threshold="off")
    memory = client.devices()[0].default_memory()
    assert (memory.stats()["bytes_limit"], memory.collector) == (2 << 20, "side-stream")
    with pytest.raises(MemoryError, match=r"3\.00 MiB requested"):
        client.empty(3 << 20, "u1")
    before = client.gc_settings()
    client.set_gc_settings(collector="auto", gc_fast=False, gc_threshold=4096)
    assert (memory.collector, client.gc_settings()["gc_threshold"]) == ("default-stream", 4096)
    client.set_gc_settings(**before)
    assert client.gc_settings() == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory_limit", "lots"),
        ("memory_limit", -1),
        ("memory_limit", 0),
        ("memory_limit", 2**200),
        ("device_count", 0),
        ("device_count", 1.5),
        ("threads", -2),
        ("collector", "magic"),
        ("gc_threshold", []),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ebbtide.InvalidArgumentError, match=name):
        ebbtide.Client("cpu", **{name: value})


def test_errors_are_also_the_natural_built_in_ones(cpu):
    cases = [
        (RuntimeError, ebbtide.UnavailableError, lambda: ebbtide.Client("abacus")),
        (ValueError, ebbtide.InvalidArgumentError, lambda: cpu.zeros((2, -3))),
        (ValueError, ebbtide.InvalidArgumentError, lambda: cpu.zeros((2**40, 2**40))),
        (ValueError, ebbtide.InvalidArgumentError, lambda: cpu.zeros(2**70)),
        (ValueError, ebbtide.InvalidArgumentError, lambda: cpu.synchronize(float("nan"))),
        (ValueError, ebbtide.InvalidArgumentError, lambda: cpu.device_from_local_hardware_id(-1)),
        (ValueError, ebbtide.CompileError, lambda: cpu.kernel("nonsense")),
        (NotImplementedError, ebbtide.UnsupportedError, lambda: cpu.stream().native_handle()),
        (MemoryError, ebbtide.OutOfMemoryError, lambda: cpu.empty(2**55)),
        (RuntimeError, ebbtide.ClosedError, lambda: cpu.close() or cpu.zeros(1)),
    ]
    for built_in, ours, fail in cases:
        with pytest.raises(built_in) as caught:
            fail()
        assert type(caught.value) is ours
        assert isinstance(caught.value, ebbtide.Error)


def test_the_command_lists_each_platform(platform):
    listing = subprocess.check_output([sys.executable, "-c", COMMAND_WITHOUT_JAX], text=True)
    assert f"  {platform}:0  " in listing
    assert "pinned_host" in listing
    assert "do not compile" not in listing
    assert "jax: not installed" in listing


def test_the_command_says_why_a_backend_is_unavailable():
    hidden = {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": "", "VK_DRIVER_FILES": "/no/such"}
    listing = run(COMMAND_WITHOUT_JAX, CC="no-such-cc", **hidden)
    for text in ("cuda: unavailable", "Vulkan driver", "install one or set CC", "default: cpu"):
        assert text in listing


def test_importing_needs_only_numpy():
    run("""
        sys.modules["ml_dtypes"] = None
        x = ebbtide.Client("cpu").zeros(2, "bfloat16")
        assert not {"asyncio", "jax"} & sys.modules.keys()
        try:
            np.asarray(x)
        except ebbtide.UnavailableError as error:
            assert "ml_dtypes" in str(error)
        else:
            raise SystemExit("it was read")
    """)


def test_everything_public_has_a_docstring():
    public = [getattr(ebbtide, name) for name in ebbtide.__all__ if name != "__version__"]
    classes = [it for it in public if isinstance(it, type)]
    members = [value for it in classes for name, value in vars(it).items() if name[0] != "_"]
    # A record's own docstring covers its fields.
    members = [it for it in members if not isinstance(it, types.MemberDescriptorType)]
    assert [it for it in public + members if not it.__doc__] == []
