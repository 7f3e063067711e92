"""What JAX can do through the plugin. `test_jax.py` runs this file in a process for each backend.

A process can start JAX only once, and the other tests start it without Ebbtide.
"""

import os
import pickle
import threading
import time

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import checkify, io_callback, serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ebbtide
import ebbtide.jax
from support import TIMEOUT, eventually, ramp, same
from test_profiles import here, lines_of

VECTOR = jax.ShapeDtypeStruct((4,), "f4")
Failure = jax.errors.JaxRuntimeError


@jax.jit
def double(x):
    return x + x


def bytes_in_use():
    return jax.devices()[0].memory_stats()["bytes_in_use"]


def calling(function):
    """A jitted function that returns what `function` makes of a vector."""
    return jax.jit(lambda x: jax.pure_callback(function, VECTOR, x))


def test_ebbtide_is_the_default_platform_on_the_chosen_backend():
    client = ebbtide.jax.client()
    assert client.raw_platform == os.environ["EBBTIDE_PLATFORM"]
    assert jax.default_backend() == jax.config.jax_platforms == "ebbtide"
    assert [it.device_kind for it in jax.devices()] == [it.device_kind for it in client.devices()]
    result = double(ramp(4))
    assert result.devices() == {jax.devices()[0]}
    same(result, 2 * ramp(4))


def test_arrays_of_any_dtype_and_strides_come_back_unchanged():
    narrow = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
    for dtype in [bool, "u1", "i2", "f2", "f4", "c8", *narrow]:
        block = (np.arange(24) % 7).astype(dtype).reshape(2, 3, 4)
        repeated = np.broadcast_to(block[0, 0], (5, 4))
        for view in (block, block.T, block[::-1, 1:, ::2], repeated, block[:0], block[1, 1, 1]):
            back = np.asarray(jax.device_put(view))
            assert (back.dtype, back.shape, back.tobytes()) == (dtype, view.shape, view.tobytes())
    with pytest.raises(Failure, match=r"UNIMPLEMENTED.*int2"):
        jax.device_put(np.zeros(1, ml_dtypes.int2))


def test_a_donated_array_gives_its_memory_to_the_result():
    x = jax.device_put(ramp(4))
    address = x.unsafe_buffer_pointer()
    update = jax.jit(lambda x: jax.lax.dynamic_update_slice(x, ramp(2), [2]), donate_argnums=0)
    compiled = update.lower(x).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == 16
    same(x, ramp(4))
    result = compiled(x)
    assert x.is_deleted()
    assert result.unsafe_buffer_pointer() == address
    same(result, [0, 1, 0, 1])


def test_statistics_follow_the_arrays():
    ebbtide.jax.client().collect_garbage()
    before = bytes_in_use()
    x = jax.device_put(np.zeros(1 << 20, "u1"))
    assert bytes_in_use() == before + (1 << 20)
    x.delete()
    eventually(lambda: bytes_in_use() == before)


def test_arguments_and_results_may_be_in_the_hosts_memory():
    on_device = jax.device_put(0).sharding
    pinned = on_device.with_memory_kind("pinned_host")
    x = jax.device_put(ramp(1024), pinned)
    fetched = jax.jit(lambda x: 2 * jax.device_put(x, on_device), out_shardings=on_device)(x)
    stats = ebbtide.jax.client().devices()[0].memory("pinned_host").stats
    ebbtide.jax.client().collect_garbage()
    before = stats()["bytes_in_use"]
    offloaded = jax.jit(lambda x: x + x, out_shardings=pinned)(fetched)
    assert stats()["bytes_in_use"] == before + 4096
    kinds = [it.sharding.memory_kind for it in (x, fetched, offloaded)]
    assert kinds == ["pinned_host", "device", "pinned_host"]
    same(jax.device_put(offloaded, on_device), 4 * ramp(1024))


def test_arrays_move_between_devices_and_a_computation_stays_on_one():
    devices = jax.devices()
    for device in [*devices[::-1], jax.devices("cpu")[0]]:
        moved = double(jax.device_put(jax.device_put(ramp(4)), device))
        assert moved.devices() == {device}
        same(jax.device_put(moved, devices[0]), 2 * ramp(4))
    if os.environ["EBBTIDE_PLATFORM"] == "cpu":
        assert len(devices) == 2
        split = jax.device_put(ramp(4), NamedSharding(Mesh(devices, "x"), PartitionSpec("x")))
        same(split, ramp(4))
        with pytest.raises(Failure, match=r"UNIMPLEMENTED.*2 partitions"):
            double(split)


def test_a_compiled_function_can_be_stored():
    stored = pickle.dumps(serialize_executable.serialize(double.lower(VECTOR).compile()))
    first = jax.devices()[:1]
    loaded = serialize_executable.deserialize_and_load(*pickle.loads(stored), None, first)
    same(loaded(ramp(4)), 2 * ramp(4))


def test_an_unknown_custom_call_is_named():
    with pytest.raises(Failure, match=r"(?s)UNIMPLEMENTED.*no_such_target"):
        jax.ffi.ffi_call("no_such_target", VECTOR)(ramp(4))


def test_calls_return_while_an_earlier_one_is_blocked():
    gate = threading.Event()
    blocked = calling(lambda x: x if gate.wait(6 * TIMEOUT) else None)
    double(ramp(4))
    source = ramp(4)
    result = double(blocked(source))
    uploaded = jax.device_put(source)
    source[:] = -1
    assert not result.is_ready()
    same(uploaded, ramp(4))
    gate.set()
    same(result, 2 * ramp(4))


def test_a_caller_that_is_far_ahead_lets_callbacks_run():
    x = jax.device_put(ramp(4))
    double(x)
    slow = calling(lambda x: time.sleep(0.5) or x)(x)
    # These are more commands than a stream may have pending.
    results = [jax.device_put(slow, may_alias=False) for _ in range(1100)]
    assert slow.is_ready()
    same(results[-1], ramp(4))


def test_callbacks_run_in_order_in_loops_and_branches():
    seen = []

    def note(step, x):
        seen.append(int(step))
        return x + np.float32(step)

    def body(step, x):
        x = io_callback(note, VECTOR, step, x, ordered=True)
        jax.lax.cond(
            step == 1, lambda: io_callback(seen.append, None, -1, ordered=True), lambda: None
        )
        return x

    run = jax.jit(lambda x, count: jax.lax.fori_loop(0, count, body, x))
    same(run(run(ramp(4), 3), 2), ramp(4) + 4)
    jax.effects_barrier()
    assert seen == [0, 1, -1, 2, 0, 1, -1]


def test_a_function_with_a_callback_may_be_called_twice_by_another():
    reverse = calling(lambda x: x[::-1])
    same(jax.jit(lambda x: reverse(reverse(x) * 2))(ramp(4)), 2 * ramp(4))


def test_debug_print_prints(capsys):
    def chatty(x):
        jax.debug.print("first", ordered=True)
        jax.debug.print("then {}", x[3], ordered=True)

    jax.jit(chatty)(ramp(4))
    jax.effects_barrier()
    assert capsys.readouterr().out == "first\nthen 3.0\n"


def test_a_failed_callback_spoils_only_what_depends_on_it():
    failed = calling(lambda x: 1 / 0)(ramp(4))
    with pytest.raises(Failure, match="ZeroDivisionError"):
        np.asarray(double(failed))
    same(double(ramp(4)), 2 * ramp(4))
    # JAX keeps the end of the last execution that has callbacks, and would raise its error at exit.
    calling(lambda x: x)(ramp(4)).block_until_ready()


def test_ordered_callbacks_go_on_after_one_has_failed():
    def call(function):
        return jax.jit(lambda x: io_callback(function, VECTOR, x, ordered=True))(ramp(4))

    with pytest.raises(Failure, match="ZeroDivisionError"):
        np.asarray(call(lambda x: 1 / 0))
    same(call(lambda x: x + x), 2 * ramp(4))
    jax.effects_barrier()


def test_a_callback_may_run_jax_on_the_same_device():
    device = jax.devices()[0]
    nested = calling(lambda x: np.asarray(double(jax.device_put(np.asarray(x), device))))
    same(double(nested(ramp(4))), 4 * ramp(4))


def test_ebbtides_own_callbacks_may_run_jax():
    results = []
    stream = ebbtide.jax.client().stream()
    stream.call(lambda: results.append(np.asarray(double(ramp(4))))).result(6 * TIMEOUT)
    same(results[0], 2 * ramp(4))


def test_a_debug_check_costs_nothing_until_it_is_checkified():
    def positive(x):
        checkify.debug_check(x[0] > 0, "not positive")
        return x + x

    same(jax.jit(positive)(ramp(4)), 2 * ramp(4))
    error, _ = jax.jit(checkify.checkify(positive))(ramp(4))
    assert "not positive" in error.get()


def test_eigh_has_a_rule():
    values = jnp.linalg.eigvalsh(np.array([[2, 1], [1, 2]], "f4"))
    np.testing.assert_allclose(values, [1, 3], rtol=1e-5)


def test_what_needs_lapack_or_a_hidden_state_runs_on_the_host():
    matrix = np.array([[0, 1], [-2, 3]], "f4")
    np.testing.assert_allclose(np.sort(jnp.linalg.eigvals(matrix)), [1, 2], rtol=1e-5)
    q, r, pivots = jax.scipy.linalg.qr(matrix, pivoting=True)
    np.testing.assert_allclose(q @ r, matrix[:, pivots], atol=1e-5)
    assert pivots.tolist() == [1, 0]
    draw = jax.jit(lambda: jax.lax.rng_uniform(2.0, 3.0, (50,)))
    first, second = np.array([draw(), draw()])
    assert ((first >= 2) & (first < 3)).all() and (first != second).any()


def test_profiles_charge_an_array_to_its_function_and_line():
    client = ebbtide.jax.client()
    # The executable is charged to the line that compiles it.
    double(np.zeros(1 << 18, "f4"))
    with client.record() as recording:
        x, put_line = jax.device_put(np.zeros(1 << 18, "f4")), here()
        y, call_line = double(x), here()
    assert {put_line, call_line} <= lines_of(client.heap_profile(), __file__)
    assert not lines_of(client.heap_profile(), os.path.dirname(jax.__file__))
    assert recording.peak_bytes >= 2 << 20
    assert f"jit_double ({__file__}:{call_line})" in recording.html()
    del y
    eventually(lambda: call_line not in lines_of(client.heap_profile(), __file__))


def test_defragmenting_moves_jaxs_arrays():
    arrays = [jax.device_put(np.full(1 << 16, index, "i4")) for index in range(64)]
    kept = arrays[::8]
    del arrays
    assert ebbtide.jax.client().defragment() > 0
    assert [np.unique(it).tolist() for it in kept] == [[index] for index in range(0, 64, 8)]


def test_asking_for_an_address_lets_a_pending_callback_have_the_gil():
    result = calling(lambda x: time.sleep(0.2) or x)(ramp(4))
    assert result.unsafe_buffer_pointer() != 0
    same(result, ramp(4))
