"""Who holds memory: tracebacks, heap profiles and recordings."""

import gc
import inspect
import json
import weakref

import numpy as np
import pytest

import ebbtide
from support import ramp, same


def here():
    """The number of the caller's line."""
    return inspect.currentframe().f_back.f_lineno


def line_above():
    """The number of the line above the caller's."""
    return inspect.currentframe().f_back.f_lineno - 1


def fields(message):
    """The numbers and values of a protocol buffer's fields."""
    stream = iter(message)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + (varint(next(stream)) << 7)

    for byte in stream:
        tag = varint(byte)
        value = varint(next(stream))
        yield tag >> 3, bytes(next(stream) for _ in range(value)) if tag & 7 == 2 else value


def lines_of(profile, file=__file__):
    """The lines that a pprof profile has locations for, in files whose name starts with `file`.

    The stacks also have pytest's own frames, whose line numbers may happen to equal a test's.
    """

    def values_of(wanted):
        return [value for number, value in fields(profile) if number == wanted]

    # The numbers are those of the fields in pprof's `profile.proto`.
    strings = values_of(6)
    functions = [dict(fields(it)) for it in values_of(5)]
    in_file = {it[1] for it in functions if strings[it.get(4, 0)].startswith(file.encode())}
    lines = [dict(fields(dict(fields(location))[4])) for location in values_of(4)]
    return {it.get(2) for it in lines if it[1] in in_file}


def test_each_way_to_make_an_array_records_its_line(client):
    graph = ebbtide.Graph()
    x = client.put(ramp(4))
    graph.result(graph.constant([1.0]))
    step = client.compile_and_load(graph)
    for array, line in [
        (client.put(ramp(4)), here()),
        (client.put([1], lend=True), here()),
        (client.zeros(1), here()),
        (client.empty(1), here()),
        (client.from_dlpack(ramp(4)), here()),
        (x.copy(), here()),
        (x[1], here()),
        (x.reshape(2, 2), here()),
        (step()[0], here()),
    ]:
        name = "test_each_way_to_make_an_array_records_its_line"
        assert array.traceback.frames[0] == ebbtide.Frame(__file__, name, line)


def test_a_traceback_is_innermost_first_and_bounded(cpu):
    def descend(depth):
        return descend(depth - 1) if depth else cpu.zeros(1)

    traceback = descend(1).traceback
    line = line_above()
    assert [it.line_num for it in traceback.frames[:3]] == [line - 2, line - 2, line]
    assert str(traceback).splitlines()[2].endswith(f"bounded ({__file__}:{line})")
    assert len(descend(300).traceback.frames) == 128


def test_a_stack_keeps_its_code_until_a_collect_and_never_its_variables(cpu):
    scope = {}
    exec("def make(client, variable): return client.zeros(1)", scope)
    variable = ramp(1)
    alive = weakref.ref(variable)
    code = weakref.ref(scope["make"].__code__)
    array = scope.pop("make")(cpu, variable)
    del variable
    assert (alive(), array.traceback.frames[0].function_name) == (None, "make")
    del array
    cpu.collect_garbage()
    # With no GIL, only the cycle collector frees code objects.
    gc.collect()
    assert code() is None


def test_dropped_stacks_do_not_pile_up_without_a_collect(cpu):
    codes = weakref.WeakSet()
    for index in range(1000):
        codes.add(code := compile(f"client.empty({index})", "<once>", "eval"))
        eval(code, {"client": cpu})
    gc.collect()
    assert len(codes) < 200


def test_a_heap_profile_has_the_lines_of_what_is_alive(client):
    kept = client.zeros(100)
    first = line_above()
    dropped = client.zeros(100)
    second = line_above()
    assert {first, second} <= lines_of(client.heap_profile())
    del dropped
    profile = client.heap_profile()
    assert len([number for number, _ in fields(profile) if number == 2]) == 1
    assert first in lines_of(profile)
    assert f"{kept.device}".encode() in profile
    assert __file__.encode() in profile


def test_a_recording_has_the_peak_a_page_and_a_timeline(client, tmp_path):
    with client.record() as recording:
        kept = client.put(ramp(256))
        eval(compile("\n" * 9000 + "client.zeros(512, 'f4')", "<script>\udc80", "eval"))
        client.synchronize()
        with pytest.raises(ebbtide.InvalidArgumentError, match="has not finished"):
            recording.html()
    assert recording.peak_bytes == 3072
    assert recording.duration > 0
    assert 9001 in lines_of(recording.peak_profile(tmp_path / "peak.pb"), "<script>")
    assert max(it.arrays for it in recording.usage(kept.memory)) == 3072
    page = recording.html(tmp_path / "memory.html")
    assert "&#60;script&#62;" in page
    assert "<script" not in page
    assert (tmp_path / "memory.html").read_text(encoding="utf-8") == page
    assert any(it["ph"] == "X" for it in json.loads(recording.timeline())["traceEvents"])
    with pytest.raises(FileNotFoundError):
        recording.timeline(tmp_path / "no such folder" / "timeline.json")


def test_a_client_has_one_recording_at_a_time(cpu):
    with cpu.record(), pytest.raises(ebbtide.InvalidArgumentError, match="recorded already"):
        cpu.record()
    recording = cpu.record()
    recording.finish()
    assert recording.peak_bytes == 0


def test_running_out_of_memory_names_the_lines_that_hold_it(platform):
    client = ebbtide.Client(platform, memory_limit="8MiB")
    hoard = client.zeros(5 << 20, "u1")
    line = line_above()
    with pytest.raises(MemoryError, match=rf"5.00 MiB in 1 buffer at test_running.*py:{line}\)"):
        client.zeros(5 << 20, "u1")
    same(hoard[:2], np.zeros(2))


def test_an_executable_records_where_it_was_compiled_and_loaded(cpu):
    compiled = cpu.compile(ebbtide.Graph())
    first = line_above()
    loaded = cpu.load(compiled)
    second = line_above()
    assert [it.traceback.frames[0].line_num for it in (compiled, loaded)] == [first, second]
    assert b"executable" in cpu.heap_profile()
    assert second in lines_of(cpu.heap_profile())


def test_defragmenting_gives_memory_back_and_changes_no_value(client):
    arrays = [client.put(ramp(1 << 16) + it) for it in range(64)][::2]
    client.collect_garbage()
    before = arrays[0].device.memory_stats()["bytes_reserved"]
    moved = client.defragment()
    stats = arrays[0].device.memory_stats()
    assert moved == stats["bytes_defragmented"] > 0
    assert stats["bytes_reserved"] < before
    for index, array in enumerate(arrays):
        assert np.array_equal(array, ramp(1 << 16) + 2 * index)


def test_with_spilling_arrays_may_exceed_the_limit(platform):
    client = ebbtide.Client(platform, memory_limit="8MiB", spill=True)
    arrays = [client.put(ramp(1 << 18) + it) for it in range(16)]
    assert client.devices()[0].memory_stats()["bytes_spilled"] >= 8 << 20
    for index, array in enumerate(arrays):
        assert np.array_equal(array.copy(), ramp(1 << 18) + index)
    stats = client.devices()[0].memory_stats()
    assert stats["bytes_moved_out"] >= stats["bytes_moved_in"] > 0
    assert stats["peak_bytes_reserved"] <= 8 << 20


def test_constants_and_exports_are_blamed_at_their_lines(platform):
    client = ebbtide.Client(platform, memory_limit="8MiB")
    graph = ebbtide.Graph()
    graph.result(graph.constant(np.ones(5 << 18, "f4"))[:1])
    loaded = client.compile_and_load(graph)
    load_line = line_above()
    with pytest.raises(ebbtide.OutOfMemoryError) as raised:
        client.zeros(1 << 20, "f4")
    assert f"5.00 MiB of constants at {loaded.traceback.frames[0].function_name}" in str(
        raised.value
    )
    assert f":{load_line})" in str(raised.value)

    array = client.zeros(64, memory="pinned_host")
    export_line = line_above()
    capsule = array.__dlpack__(dl_device=(1, 0))
    array.delete()
    assert export_line in lines_of(client.heap_profile())
    del capsule
    assert export_line not in lines_of(client.heap_profile())


def test_one_line_is_one_row_of_the_page(cpu):
    with cpu.record() as recording:
        _arrays = [cpu.zeros(256), cpu.empty(256), cpu.zeros(256)]
        line = line_above()
    # There is a table for the peak, and one for the end.
    assert recording.html().count(f"test_profiles.py:{line})</summary>") == 2


@pytest.mark.parametrize("growable_slabs", [True, False])
def test_sizes_in_rotation_soon_need_no_driver_call(platform, growable_slabs):
    client = ebbtide.Client(platform, growable_slabs=growable_slabs)

    def driver_calls():
        for mebibytes in (5, 6, 7):
            client.zeros(mebibytes << 20, "u1").block_until_ready()
            client.collect_garbage()
        stats = client.devices()[0].memory_stats()
        return stats["num_driver_allocs"] + stats["num_driver_frees"]

    assert 0 < driver_calls() == driver_calls()
