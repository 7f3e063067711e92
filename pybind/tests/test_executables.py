"""Graphs, their executables, and the stored forms of those."""

import ctypes
import gc
import threading
import weakref

import numpy as np
import pytest

import ebbtide
from ebbtide import CompileCache, Graph, InvalidArgumentError, Source, Topology, ValueType
from support import SAXPY, eventually, ramp, run, same, saxpy, stalled

LANGUAGES = {"cpu": "c", "cuda": "cuda", "vulkan": "wgsl"}


def affine(kernel, scale=2):
    """The graph of `scale * x + 1`."""
    graph = Graph("affine")
    x = graph.parameter(4, "f4")
    y = graph.temporary(4, "f4")
    graph.fill(y, 1)
    graph.launch(kernel, x, y, scale, size=4)
    graph.result(y)
    return graph


def test_a_call_returns_a_tuple_of_fresh_outputs(client):
    step = client.compile_and_load(affine(saxpy(client)))
    (once,) = step(client.put(ramp(4)))
    twice = step(once, stream=client.stream())
    assert type(twice) is tuple
    same(twice[0], [3, 7, 11, 15])
    same(once, [1, 3, 5, 7])


def test_replay_stats_count_the_cuda_graphs(client):
    step = client.compile_and_load(affine(saxpy(client)))
    x = client.put(ramp(4))
    for _ in range(3):
        same(step(x)[0], [1, 3, 5, 7])
    graphs = int(client.raw_platform == "cuda")
    assert step.replay_stats() == {
        "graph_launches": 3 * graphs,
        "graph_builds": graphs,
        "fallbacks": 0,
        "last_error": None,
    }


def test_constants_views_and_copies_compose(client):
    graph = Graph()
    x = graph.parameter((2, 2), "i4")
    table = graph.temporary((3, 2), "i4")
    graph.copy(x, table[1:])
    graph.copy(graph.constant([7, 8], "i4"), table[0])
    graph.result(table.reshape(-1), table[-1], x)
    assert (table[0].shape, table.dtype, table.size, len(table)) == ((2,), "i4", 6, 3)
    flat, row, copy = client.compile_and_load(graph)(client.put([[1, 2], [3, 4]], "i4"))
    same(flat, [7, 8, 1, 2, 3, 4])
    same(row, [3, 4])
    same(copy, [[1, 2], [3, 4]])


def test_a_donated_input_is_deleted_and_becomes_the_output(client):
    graph = Graph()
    x = graph.parameter(4, "f4")
    y = graph.parameter(4, "f4", donate=True)
    graph.launch(saxpy(client), x, y, 1, size=4)
    graph.result(y)
    step = client.compile_and_load(graph)
    a = client.put(ramp(4))
    b = client.put(ramp(4))
    assert (step.donated, step.memory_needs()["alias_bytes"]) == ((1,), 16)
    with pytest.raises(InvalidArgumentError, match="share a buffer"):
        step(a, a)
    (total,) = step(a, b)
    same(total, 2 * ramp(4))
    with pytest.raises(InvalidArgumentError, match="called on deleted or donated buffer"):
        b.block_until_ready()
    assert set(client.live_arrays()) == {a, total}


def test_an_exported_array_cannot_be_donated(cpu):
    graph = Graph()
    x = cpu.put(ramp(4))
    graph.result(graph.parameter(4, "f4", donate=True))
    shared = np.from_dlpack(x)
    with pytest.raises(InvalidArgumentError, match="export"):
        cpu.compile_and_load(graph)(x)
    same(x, shared)


def test_an_execution_with_no_output_has_a_future_and_a_token_orders_the_next(cpu):
    seen = []
    first = Graph()
    second = Graph()
    first.result(first.token())
    second.call(0, [second.token(parameter=True)])
    first = cpu.compile_and_load(first, host_callbacks=[seen.append])
    second = cpu.compile_and_load(second, host_callbacks=[seen.append])
    assert first.output_shapes == second.parameter_shapes == (ValueType.token(),)
    with stalled(stream := cpu.stream()):
        outputs, future = second.execute(first(stream=stream))
        with pytest.raises(TimeoutError):
            future.block_until_ready(0.02)
    future.block_until_ready()
    assert (outputs, seen) == ((), [None])


def test_replicas_run_on_their_own_devices(cpu):
    devices = cpu.devices()[::-1]
    step = cpu.compile_and_load(affine(saxpy(cpu)), devices)
    args = [[cpu.put(ramp(4) + it.id, device=it)] for it in devices]
    assert step.local_devices() == devices
    for streams in (None, [it.stream() for it in devices]):
        for device, ((y,), _) in zip(
            devices, step.execute_sharded(args, streams=streams), strict=True
        ):
            assert y.device is device
            same(y, 2 * (ramp(4) + device.id) + 1)
    assert step(*args[1])[0].device is devices[1]
    with pytest.raises(InvalidArgumentError, match="on 2 devices, but got 1 lists"):
        step.execute_sharded(args[:1])
    with pytest.raises(InvalidArgumentError, match="argument 0"):
        step.execute_sharded(args[::-1])


def test_threads_share_one_executable(client):
    step = client.compile_and_load(affine(saxpy(client), 1))
    results = {}

    def work(number):
        with client.stream():
            x = client.put(ramp(4) + number)
            for _ in range(25):
                (x,) = step(x)
            results[number] = np.asarray(x) - ramp(4)

    threads = [threading.Thread(target=work, args=[it]) for it in range(4)]
    [it.start() for it in threads]
    [it.join() for it in threads]
    same([results[it] for it in range(4)], [[25 + it] * 4 for it in range(4)])


def test_mistakes_name_their_node_or_argument(cpu):
    graph = Graph("wrong")
    kernel = saxpy(cpu)
    x = graph.temporary(4, "f4")
    y = graph.temporary(4, "f4")
    graph.copy(x, y)
    step = cpu.compile_and_load(affine(kernel))
    for error, message, call in [
        (ValueError, "`wrong`: node 0.*has been written", lambda: cpu.compile(graph)),
        (TypeError, "needs an ebbtide.Value", lambda: graph.launch(kernel, 1, y, 1, size=4)),
        (TypeError, "Kernel or an ebbtide.Source", lambda: graph.launch("code", size=4)),
        (ValueError, "0.5 does not fit int8", lambda: graph.fill(graph.temporary(1, "i1"), 0.5)),
        (ValueError, "65536 is not from 0 to 65535", lambda: graph.send(65536, x)),
        (ValueError, "position in host_callbacks", lambda: graph.call(print)),
        (ValueError, "takes 1 arguments, not 0", step),
        (ValueError, r"argument 0.*float32\[4\]", lambda: step(cpu.zeros(4))),
        (TypeError, "use Client.put", lambda: step(ramp(4))),
        (TypeError, "not one array", lambda: step.execute(cpu.zeros((1, 4), "f4"))),
        (ValueError, "another client", lambda: ebbtide.Client("cpu").compile(affine(kernel))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_an_executable_describes_itself(cpu):
    compiled = cpu.compile(affine(saxpy(cpu)))
    assert (compiled.name, compiled.raw_platform) == ("affine", "cpu")
    assert compiled.parameter_shapes == compiled.output_shapes == (ValueType(4, "f4"),)
    assert (compiled.output_shapes[0].shape, compiled.output_shapes[0].dtype) == ((4,), "f4")
    assert compiled.memory_needs()["peak_bytes"] == 32
    assert compiled.code_size > 0
    assert "output 0" in compiled.plan_text()
    assert compiled.fingerprint == cpu.load(compiled).fingerprint
    assert compiled.fingerprint != cpu.compile(affine(saxpy(cpu), 3)).fingerprint


def test_live_executables_are_the_programs_own_objects(cpu):
    first = cpu.compile_and_load(Graph())
    second = cpu.compile_and_load(Graph())
    assert set(cpu.live_executables()) == {first, second}
    del first
    assert cpu.live_executables() == [second]
    assert second.client is cpu


def test_a_source_needs_numpy_scalars(client, platform):
    source = Source(SAXPY[platform], LANGUAGES[platform])
    with pytest.raises(InvalidArgumentError, match=r"argument 2.*numpy.float32\(2\)"):
        affine(source)
    step = client.compile_and_load(affine(source, np.float32(2)))
    same(step(client.put(ramp(4)))[0], [1, 3, 5, 7])


def test_a_topologys_executable_runs_in_another_process(client, platform, tmp_path):
    graph = affine(Source(SAXPY[platform], LANGUAGES[platform]), np.float32(2))
    compiled = Topology(platform, client.compile(graph).target).compile(graph)
    (path := tmp_path / "affine").write_bytes(client.serialize_executable(compiled))
    code = f"""
        client = ebbtide.Client(platform)
        step = client.deserialize_executable(Path({str(path)!r}).read_bytes())
        same(step(client.put(ramp(4)))[0], [1, 3, 5, 7])
        print(step.fingerprint)
    """
    assert run(code, platform).strip() == compiled.fingerprint


def test_damaged_or_foreign_bytes_are_refused(cpu):
    whole = cpu.compile_and_load(affine(saxpy(cpu))).serialize()
    graph = affine(Source(SAXPY["vulkan"], "wgsl"), np.float32(2))
    foreign = Topology("vulkan", "vulkan1.2").compile(graph).serialize()
    assert ebbtide.Executable.deserialize(foreign).target == "vulkan1.2"
    for message, data in [
        ("cut short", whole[:-1]),
        ("altered", whole[:-1] + bytes([whole[-1] ^ 1])),
        ("not a serialized", b"text"),
        ("for the target vulkan", foreign),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            cpu.deserialize_executable(data)


def test_an_executable_keeps_a_function_kernel_and_cannot_store_it(cpu):
    @ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t, ctypes.POINTER(ctypes.c_float))
    def five(begin, end, values):
        values[begin] = 5

    graph = Graph()
    alive = weakref.ref(five)
    graph.launch(cpu.kernel(five), y := graph.temporary(1, "f4"), size=1)
    graph.result(y)
    compiled = cpu.compile(graph)
    del five, graph
    gc.collect()
    same(cpu.load(compiled)()[0], [5])
    with pytest.raises(ebbtide.UnsupportedError, match="only in this process"):
        compiled.serialize()
    del compiled
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_the_compile_cache_can_be_moved_and_switched_off(cpu, tmp_path):
    assert cpu.compile_cache == CompileCache.from_env()
    cpu.compile_cache = CompileCache(tmp_path, "1MiB")
    saxpy(cpu)
    assert (cpu.compile_cache.folder, len(list(tmp_path.iterdir()))) == (tmp_path, 1)
    cpu.compile_cache = CompileCache.off()
    cpu.kernel(SAXPY["cpu"] + "// another")
    assert (cpu.compile_cache.folder, len(list(tmp_path.iterdir()))) == (None, 1)
    topology = Topology("vulkan", "vulkan1.2", compile_cache=CompileCache(tmp_path, 1 << 20))
    topology.compile(affine(Source(SAXPY["vulkan"], "wgsl"), np.float32(2)))
    assert len(list(tmp_path.iterdir())) == 2
