"""Clients of PJRT plugins, with XLA's for the CPU and no jax."""

import gc
import importlib.util
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from ebbtide import Client, CompileOptions, InvalidArgumentError, UnsupportedError
from support import COMMAND_WITHOUT_JAX, eventually, ramp, run, same, stalled

pytestmark = pytest.mark.peers

SQUARE = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.multiply %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
SUM_OF_REPLICAS = """
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %y = "stablehlo.all_reduce"(%x) ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %c : tensor<f32>
  }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}"""
CALLBACK = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.custom_call @xla_ffi_python_cpu_callback(%x)
    {backend_config = "", mhlo.backend_config = {index = 0 : ui64}}
    : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}"""


@pytest.fixture
def xla():
    return Client("xla-cpu", device_count=2)


@pytest.fixture
def library():
    return Path(importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").origin).with_name(
        "xla_cpu_pjrt.so"
    )


def test_a_plugin_is_found_in_its_wheel_by_path_and_in_the_environment(library):
    client = Client.from_plugin(library, options={"cpu_device_count": 3})
    assert (client.platform, client.device_count()) == ("cpu", 3)
    assert client.runtime_type != Client("cpu").runtime_type
    code = f"""
        assert {{"mine", "xla-cpu"}} <= set(ebbtide.platforms())
        client = ebbtide.Client("mine")
        same(client.compile_and_load({SQUARE!r})(client.put(ramp(4)))[0], ramp(4) ** 2)
        assert not {{"jax", "jaxlib"}} & set(sys.modules)
    """
    run(code, PJRT_NAMES_AND_LIBRARY_PATHS=f"mine:{library}")
    assert "\nxla-cpu: " in run(COMMAND_WITHOUT_JAX)


def test_without_its_wheel_the_platform_names_the_extra():
    code = """
        sys.path[:] = [it for it in sys.path if not Path(it, "xla_plugins").exists()]
        try:
            ebbtide.Client("xla-cpu")
        except ebbtide.UnavailableError as error:
            print(error)
    """
    assert "ebbtide[xla]" in run(code, PJRT_NAMES_AND_LIBRARY_PATHS="")


def test_mistakes_are_errors(xla, cpu):
    options = CompileOptions(num_replicas=2, device_assignment=[1, 1])
    for error, message, call in [
        (ebbtide.Error, "plugin", lambda: Client.from_plugin(__file__)),
        (TypeError, 'option "a"', lambda: Client("xla-cpu", options={"a": None})),
        (InvalidArgumentError, "own memory", lambda: Client("xla-cpu", memory_limit=1 << 20)),
        (UnsupportedError, "graphs", lambda: xla.compile(ebbtide.Graph())),
        (UnsupportedError, "", lambda: xla.kernel("void f(long begin, long end) {}")),
        (UnsupportedError, "", xla.devices()[0].memory_stats),
        (UnsupportedError, "", xla.devices()[0].default_memory().slabs),
        (UnsupportedError, "", lambda: xla.set_out_of_memory_hook(print)),
        (ebbtide.CompileError, "does not compile", lambda: xla.compile(SQUARE[:-9])),
        (ebbtide.CompileError, "neither", lambda: xla.compile(b"\xff")),
        (TypeError, "not a int", lambda: xla.compile(3)),
        (InvalidArgumentError, "twice", lambda: xla.compile(SQUARE, compile_options=options)),
        (
            InvalidArgumentError,
            "StableHLO",
            lambda: cpu.compile(ebbtide.Graph(), compile_options=options),
        ),
        (InvalidArgumentError, "num_replicas", lambda: CompileOptions(num_replicas=-1)),
        (InvalidArgumentError, "argument 0", lambda: xla.compile_and_load(SQUARE)(xla.zeros(3))),
    ]:
        with pytest.raises(error, match=message or None):
            call()


def test_replicas_exchange_values_on_their_assigned_devices(xla):
    devices = xla.devices()[::-1]
    options = CompileOptions(num_replicas=2, device_assignment=devices)
    step = xla.compile_and_load(SUM_OF_REPLICAS, compile_options=options)
    assert step.local_devices() == devices
    executions = step.execute_sharded([[xla.put(3 + it.id, "f4", device=it)] for it in devices])
    same([np.asarray(it.outputs[0]) for it in executions], [7, 7])


def test_a_serialized_module_loads_on_another_client_and_device(xla):
    compiled = xla.compile(SQUARE)
    other = Client("xla-cpu", device_count=2)
    options = CompileOptions(device_assignment=[1])
    step = other.deserialize_executable(compiled.serialize(), compile_options=options)
    assert (step.fingerprint, other.live_executables()) == (compiled.fingerprint, [step])
    same(step(other.put(ramp(4), device=other.devices()[1]))[0], ramp(4) ** 2)


def test_arrays_travel_by_dlpack_and_pickle(xla):
    (y,) = xla.compile_and_load(SQUARE)(xla.from_dlpack(ramp(4)))
    shared = np.from_dlpack(y)
    assert shared.ctypes.data == y.unsafe_buffer_pointer()
    assert pickle.loads(pickle.dumps(y)).device is y.device
    y.delete()
    same(shared, ramp(4) ** 2)


def test_a_pickle_starts_its_plugin_in_another_process(xla):
    stored = pickle.dumps(xla.put([1, 2]))
    run(f"""
        import pickle
        x = pickle.loads({stored!r})
        same(x, [1, 2])
        assert x.device.client.runtime_type == "external"
    """)


def test_lent_objects_live_until_their_uses_end(xla):
    step = xla.compile_and_load(SQUARE)
    room = np.zeros(20, "f4")
    start = -room.ctypes.data % 64 // 4
    aligned = room[start : start + 4]
    other = ramp(4)
    aligned[:] = other
    alive = [weakref.ref(it) for it in (room, other)]
    with xla.stream() as stream, stalled(stream):
        outputs = step(xla.put(aligned, copy=False)) + step(xla.put(other, lend=True))
        del room, aligned, other
        xla.collect_garbage()
        assert alive[0]() is not None
    same(outputs, [ramp(4) ** 2] * 2)
    eventually(lambda: [it() is None for it in alive] == [True, True])


def test_a_cycle_through_a_modules_callback_is_collected(xla):
    class Model:
        def negate(self, x):
            return -x

    model = Model()
    model.step = xla.compile_and_load(CALLBACK, host_callbacks=[model.negate])
    (y,) = model.step(xla.put(ramp(4)))
    alive = weakref.ref(model)
    del model
    gc.collect()
    same(y, -ramp(4))
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_an_exit_with_a_modules_callbacks_queued_is_clean():
    code = f"""
        client = ebbtide.Client("xla-cpu")
        slow = lambda x: time.sleep(0.002) or x
        step = client.compile_and_load({CALLBACK!r}, host_callbacks=[slow])
        x = client.put(ramp(4))
        for _ in range(50):
            (x,) = step(x)
    """
    for _ in range(3):
        run(code)


def test_profiles_have_a_plugins_arrays(xla):
    def make_the_square():
        return xla.compile_and_load(SQUARE)(xla.put(ramp(4)))

    with xla.record() as recording:
        (y,) = make_the_square()
    assert y.traceback.frames[0].function_name.endswith("make_the_square")
    assert b"make_the_square" in xla.heap_profile()
    assert recording.peak_bytes == 32
