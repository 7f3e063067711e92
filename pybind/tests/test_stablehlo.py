"""Modules from JAX give JAX's results."""

import os

import numpy as np
import pytest

import ebbtide
from ebbtide import CompileOptions
from support import ramp, run, same
from test_edges import SIGNAL_IN_READ

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def jax():
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    return jax


@pytest.fixture(scope="module")
def xla():
    return ebbtide.Client("xla-cpu", device_count=2)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(0, 0.3, shape).astype("f4") for shape in shapes]


def training_step(jax):
    def loss(weights, x, y):
        return ((jax.nn.relu(x @ weights[0]) @ weights[1] - y) ** 2).mean()

    def step(weights, x, y):
        value, slopes = jax.value_and_grad(loss)(weights, x, y)
        return value, [it - 0.1 * slope for it, slope in zip(weights, slopes, strict=True)]

    return step, [normal((8, 16), (16, 4)), *normal((32, 8), (32, 4))]


def transformer_block(jax):
    def block(x, attend, mix, widen, narrow):
        heads = (jax.nn.standardize(x) @ attend).reshape(16, 3, 4, 8).swapaxes(0, 1)
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(16, 32) @ mix
        return x + jax.nn.gelu(jax.nn.standardize(x) @ widen) @ narrow

    return block, normal((16, 32), (32, 96), (32, 32), (32, 64), (64, 32))


def transformer_gradient(jax):
    block, args = transformer_block(jax)
    return jax.grad(lambda *args: (block(*args) ** 2).mean(), range(5)), args


def convolution(jax):
    return lambda x, w: jax.lax.conv(x, w, (2, 1), "SAME"), normal((2, 3, 9, 9), (4, 3, 3, 3))


def random_numbers(jax):
    def draw(seed):
        first, second = jax.random.split(jax.random.key(seed))
        return jax.random.normal(first, (5, 3)), jax.random.randint(second, (7,), 0, 1000)

    return draw, [np.uint32(42)]


def sort(jax):
    return lambda x: (jax.numpy.sort(x), jax.numpy.argsort(x, axis=0)), normal((6, 20))


def while_loop(jax):
    def collatz(start):
        def step(state):
            return jax.numpy.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

        return jax.lax.while_loop(lambda state: state[0] != 1, step, (start, 0))

    return collatz, [np.int32(27)]


def top_k(jax):
    """A function whose exported module is in a newer StableHLO than the plugin reads."""
    return lambda x: jax.lax.top_k(x, 3), normal((2, 10))


@pytest.mark.parametrize(
    "make",
    [
        *(training_step, transformer_block, transformer_gradient, convolution),
        *(random_numbers, sort, while_loop, top_k),
    ],
)
def test_exported_and_lowered_functions_match_jax(jax, xla, make):
    function, args = make(jax)
    jitted = jax.jit(function)
    arrays = [xla.put(it) for it in jax.tree.leaves(args)]
    expected = jax.tree.leaves(jitted(*args))
    for program in (jax.export.export(jitted)(*args), jitted.lower(*args)):
        for ours, theirs in zip(xla.compile_and_load(program)(*arrays), expected, strict=True):
            np.testing.assert_allclose(ours, np.asarray(theirs), 1e-4, 1e-5, strict=True)


def test_a_program_sharded_over_two_devices_matches_jax():
    # JAX's own device count is fixed once it has been used.
    code = """
        import jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
        centred = jax.jit(lambda x: x - x.mean(0), in_shardings=rows, out_shardings=rows)
        x = ramp(12).reshape(4, 3) ** 2
        client = ebbtide.Client("xla-cpu", device_count=2)
        for program in (jax.export.export(centred)(x), centred.lower(x)):
            step = client.compile_and_load(program)
            halves = zip(np.split(x, 2), step.local_devices(), strict=True)
            executions = step.execute_sharded([[client.put(it, device=on)] for it, on in halves])
            same(np.concatenate([it.outputs[0] for it in executions]), centred(x))
    """
    run(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


def test_pure_callback_and_debug_print_call_what_is_given_at_load(jax, xla):
    def function(x):
        jax.debug.print("{}", x.sum())
        return 2 * jax.pure_callback(np.cumsum, x, x)

    printed = []
    jitted = jax.jit(function)
    x = ramp(4)
    step = xla.compile_and_load(jitted.lower(x), host_callbacks=[printed.append, np.cumsum])
    (y,), future = step.execute([xla.put(x)])
    same(y, jitted(x))
    future.block_until_ready()
    assert printed == [6]
    with pytest.raises(ebbtide.InvalidArgumentError, match="has 2 host callbacks"):
        xla.compile_and_load(jitted.lower(x), host_callbacks=[print])
    failing = xla.compile_and_load(
        jitted.lower(x), host_callbacks=[printed.append, lambda _: 1 / 0]
    )
    with pytest.raises(ebbtide.ExecutionError, match="division by zero") as raised:
        np.asarray(failing(xla.put(x))[0])
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_a_donated_argument_reads_as_deleted(jax, xla):
    step = xla.compile_and_load(jax.jit(lambda x: x + 1, donate_argnums=0).lower(ramp(4)))
    x = xla.put(ramp(4))
    same(step(x)[0], ramp(4) + 1)
    assert (step.donated, x.is_deleted()) == ((0,), True)


def test_without_jaxlib_a_newer_module_is_refused_with_both_versions(jax, tmp_path):
    function, args = top_k(jax)
    (path := tmp_path / "top_k").write_bytes(
        jax.export.export(jax.jit(function))(*args).mlir_module_serialized
    )
    code = f"""
        sys.modules["jaxlib"] = None
        try:
            ebbtide.Client("xla-cpu").compile(Path({str(path)!r}).read_bytes())
        except ebbtide.CompileError as error:
            print(error)
    """
    assert "is StableHLO 1.15.0, but the plugin reads up to 1.13.3" in run(code)


def test_mistakes_with_jaxs_objects_are_explained(jax, xla):
    with pytest.raises(TypeError, match=r"function.lower\(\*args\)"):
        xla.compile(jax.jit(abs))
    with pytest.raises(ebbtide.InvalidArgumentError, match="need 3 devices"):
        xla.compile(jax.jit(abs).lower(1.0), compile_options=CompileOptions(num_replicas=3))


def test_a_lowered_function_brings_its_callbacks(jax, capsys):
    client = ebbtide.Client("xla-cpu")
    x = np.ones(2, "f4")

    def calling(function):
        return lambda v: jax.pure_callback(function, v, v)

    def branches(v):
        jax.debug.print("first {}", v[0], ordered=True)
        return jax.lax.cond(v[0] > 0, calling(np.sin), calling(np.exp), v)

    compiled = client.compile(jax.jit(branches).lower(x))
    _, result = client.load(compiled)(client.zeros(0, bool), client.put(x))
    same(result, np.sin(x))
    assert capsys.readouterr().out == "first 1.0\n"
    with pytest.raises(ValueError, match="has 3 host callbacks, but is given 4"):
        client.load(compiled, host_callbacks=[np.sin] * 4)
    with pytest.raises(ValueError, match="token"):
        client.load(compiled)(client.put(x))
    with pytest.raises(TypeError, match=r"jax\.tree\.leaves"):
        client.load(compiled)({"x": x})
    with pytest.raises(TypeError, match=r"jax\.tree\.leaves"):
        client.load(compiled).execute({"x": x})


def test_a_plugins_array_is_unpickled_on_the_cpu_after_a_fork():
    code = """
        import pickle, warnings
        warnings.simplefilter("ignore")
        stored = pickle.dumps(ebbtide.Client("xla-cpu").put([1, 2]))
        if os.fork() == 0:
            x = pickle.loads(stored)
            os.write(1, f"{x.device.client.runtime_type} {np.asarray(x)}".encode())
            os._exit(0)
        os.wait()
    """
    assert run(code) == "engine [1 2]"


def test_a_signal_handler_may_close_a_plugins_client_during_a_read():
    assert run(SIGNAL_IN_READ.format("client.close()"), "xla-cpu") == "[1 1]\n"


def test_a_module_that_would_crash_the_plugin_is_not_rewritten_for_it():
    code = """
        text = "func.func @main() { call @main() : () -> () return }"
        try:
            ebbtide.Client("xla-cpu").compile(text)
        except ebbtide.CompileError as error:
            print("recursion" in str(error))
    """
    assert run(code) == "True\n"
