"""JAX on Ebbtide: opting in, settings, and whole programs. JAX starts in a new process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ebbtide
from support import ROOT, ramp, run, same, script, snippets

pytestmark = pytest.mark.peers

SQUARE = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.multiply %x, %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}"""


def start(command, cwd=None, **variables):
    """Runs a command that must succeed. JAX has only its own CPU, unless the variables say more."""
    inherited = os.environ | {"JAX_PLATFORMS": "cpu"}
    ended = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=300
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "Traceback" not in ended.stderr, ended.stderr
    return ended.stdout


def test_jax_runs_on_each_backend(platform):
    cases = Path(__file__).with_name("jax_cases.py")
    printed = start(
        [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", cases],
        JAX_PLATFORMS="ebbtide",
        EBBTIDE_PLATFORM=platform,
        JAX_PJRT_CLIENT_CREATE_OPTIONS="device_count:2" if platform == "cpu" else "",
    )
    count = cases.read_text(encoding="utf-8").count("\ndef test_")
    assert f"\n{count} passed" in printed


@pytest.mark.checkout
def test_digits_reaches_95_percent(platform):
    command = [sys.executable, ROOT / "examples/digits/digits_jax.py"]
    printed = start(command, JAX_PLATFORMS="ebbtide", EBBTIDE_PLATFORM=platform)
    assert f"EbbtideDevice(id=0, {platform})" in printed
    assert int(re.search(r"\((\d+) of 360\)", printed)[1]) >= 0.95 * 360


@pytest.mark.checkout
def test_the_snippets_run(tmp_path):
    start([sys.executable, "-c", snippets("docs/jax.md")], cwd=tmp_path)


def test_nothing_changes_until_the_platform_is_named():
    code = """
import sys, jax, pytest
jax.devices()
# With no platform named, JAX would start every one that is registered.
jax.config.update("jax_platforms", None)
sys.modules["jax_plugins.ebbtide_plugin"].initialize()
assert "ebbtide" not in jax._src.xla_bridge.known_platforms() | sys.modules.keys()
import ebbtide.jax
assert not [it for it in ebbtide.platforms() if "ebbtide" in it]
with pytest.raises(ebbtide.UnavailableError, match="JAX_PLATFORMS=ebbtide"):
    ebbtide.jax.client()
with pytest.raises(ebbtide.InvalidArgumentError, match="before JAX first uses a device"):
    ebbtide.jax.enable()
assert not jax.config.jax_platforms
"""
    start([sys.executable, "-c", code], EBBTIDE_PLATFORM="cpu")


def test_a_wrong_switch_for_tuning_is_named_even_with_nothing_to_tune():
    code = """
        import jax, pytest
        with pytest.raises(Exception, match='INVALID_ARGUMENT.*EBBTIDE_AUTOTUNE.*"sometimes"'):
            jax.jit(lambda x: x + 1)(1)
    """
    settings = {"EBBTIDE_PLATFORM": "cpu", "EBBTIDE_AUTOTUNE": "sometimes"}
    start(script(code), JAX_PLATFORMS="ebbtide", **settings)


def test_enable_wins_over_the_environment_and_out_of_memory_names_the_holders():
    code = """
        import jax, pytest, ebbtide.jax
        ebbtide.jax.enable("cpu", memory_limit="16MiB", spill=False)
        assert jax.devices()[0].memory_stats()["bytes_limit"] == 16 << 20
        ebbtide.jax.enable("cpu")
        with pytest.raises(ebbtide.InvalidArgumentError, match="started"):
            ebbtide.jax.enable(memory_limit="32MiB")

        @jax.jit
        def grow(x):
            return x + x

        held = [jax.device_put(np.ones(3 << 20, "u1"))]
        with pytest.raises(Exception, match=r"(?s)RESOURCE_EXHAUSTED.*16.00 MiB.*jit_grow"):
            for _ in range(6):
                held.append(grow(held[-1]))
        # Arrays that only a cycle holds are collected in time.
        gc.disable()
        held.append(held)
        del held
        assert np.asarray(grow(np.ones(3 << 20, "u1")))[-1] == 2
    """
    start(script(code), EBBTIDE_PLATFORM="no-such", EBBTIDE_MEMORY_LIMIT="1KiB", EBBTIDE_SPILL="1")


def test_arrays_spill_and_a_missing_private_name_costs_only_its_feature():
    code = """
        import jax, pytest
        from jax._src import debugging
        del debugging.debug_print_lowering_rule
        with pytest.warns(RuntimeWarning, match="no jax.debug.print") as caught:
            jax.devices()
        assert len(caught) == 1

        arrays = [jax.device_put(np.full(3 << 20, index, "u1")) for index in range(8)]
        assert [np.asarray(it)[-1] for it in arrays] == list(range(8))
        import ebbtide.jax
        assert ebbtide.jax.client().devices()[0].memory_stats()["bytes_moved_out"] > 0
        assert b"<module>" not in ebbtide.jax.client().heap_profile()

        # This callback is still pending when the interpreter begins to exit.
        late = lambda: time.sleep(0.8)
        last = lambda: print("the last word")
        jax.jit(lambda: [jax.debug.callback(it, ordered=True) for it in (late, last)])()
    """
    printed = start(
        script(code),
        JAX_PLATFORMS="ebbtide",
        EBBTIDE_PLATFORM="cpu",
        EBBTIDE_MEMORY_LIMIT="16MiB",
        EBBTIDE_SPILL="on",
        EBBTIDE_JAX_STACKS="off",
    )
    assert printed == "the last word\n"


def test_work_on_arrays_that_do_not_fit_together_goes_by_batches_of_rows(platform):
    code = """
        import jax, jax.numpy as jnp
        x = np.random.default_rng(0).integers(0, 9, (1283, 129)).astype("f4")
        assert 2 * x.nbytes > 1 << 20
        for function in [
            lambda x: 2 * x + np.arange(129, dtype="f4"),
            lambda x: x.reshape(-1) + 1,
            lambda x: x - x.max(1, keepdims=True),
            lambda x: (x - x[0, 1]).sum(1),
            lambda x: x,
        ]:
            np.testing.assert_array_equal(jax.jit(function)(x), function(x))

        # No kernel may join stages that fit only one at a time.
        def step(row, _):
            return row + 1, (row, row * 2, row * 3)
        stacks = jax.jit(lambda row: jax.lax.scan(step, row, length=100)[1])(np.zeros(1000, "f4"))
        assert [np.asarray(it)[-1, -1] for it in stacks] == [99, 198, 297]
    """
    settings = {"EBBTIDE_MEMORY_LIMIT": "1MiB", "EBBTIDE_SPILL": "on"}
    start(script(code), JAX_PLATFORMS="ebbtide", EBBTIDE_PLATFORM=platform, **settings)


def test_a_training_step_moves_little_more_than_what_does_not_fit():
    code = """
        import jax, jax.numpy as jnp, ebbtide.jax, functools
        def learn(weights, x):
            loss_of = lambda all: functools.reduce(lambda x, it: jnp.tanh(x @ it), all, x).sum()
            return [it - slope for it, slope in zip(weights, jax.grad(loss_of)(weights))]
        def train(platform):
            weights, x = jax.device_put(arguments, jax.devices(platform)[0])
            step = jax.jit(learn, donate_argnums=0)
            for _ in range(3):
                before = moved()
                weights = jax.block_until_ready(step(weights, x))
            return weights, moved() - before
        def moved():
            stats = ebbtide.jax.client().devices()[0].memory_stats()
            return stats["bytes_moved_in"] + stats["bytes_moved_out"]

        arguments = [np.eye(256, dtype="f4") for _ in range(48)], np.full((1, 256), 1e-3, "f4")
        weights, last_step = train("ebbtide")
        np.testing.assert_allclose(weights, train("cpu")[0], atol=1e-4)
        # Of the 12 MiB, 4 must come in for each pass and go out once.
        assert 12 << 20 <= last_step <= 17 << 20, last_step
    """
    settings = {"EBBTIDE_MEMORY_LIMIT": "8MiB", "EBBTIDE_SPILL": "on"}
    start(script(code), JAX_PLATFORMS="ebbtide", EBBTIDE_PLATFORM="cpu", **settings)


def test_ctrl_c_ends_a_program_that_waits_for_an_endless_loop(platform):
    code = """
        import jax, jax.numpy as jnp, os, pytest, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        endless = jax.lax.while_loop(lambda x: x[0] < 2, jnp.sin, jnp.ones(8))
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            endless.block_until_ready()
    """
    start(script(code), JAX_PLATFORMS="ebbtide", EBBTIDE_PLATFORM=platform)


def test_the_command_says_whether_jax_can_use_ebbtide():
    command = [sys.executable, "-m", "ebbtide"]
    assert "runs on EbbtideDevice(id=0, cpu)" in start(command, EBBTIDE_PLATFORM="cpu")
    refusal = start(command, EBBTIDE_MEMORY_LIMIT="much").partition("\njax: ")[2]
    assert refusal.startswith("cannot use Ebbtide")
    assert 'EBBTIDE_MEMORY_LIMIT: "much"' in refusal


def test_a_native_platform_compiles_text_through_jaxlib(client):
    same(client.compile_and_load(SQUARE)(client.put(ramp(4)))[0], ramp(4) ** 2)
    with pytest.raises(ebbtide.CompileError, match="not valid StableHLO"):
        client.compile(SQUARE[:-9])
    with pytest.raises(ebbtide.CompileError, match="nests 100000 brackets"):
        client.compile("module {" * 100_000)


def test_without_jaxlib_text_is_refused_with_advice():
    code = f"""
        sys.modules["jaxlib"] = None
        try:
            ebbtide.Topology("vulkan", "vulkan1.2").compile({SQUARE!r})
        except ebbtide.UnavailableError as error:
            print(error)
    """
    assert "install ebbtide[jax]" in run(code)


@pytest.mark.checkout
def test_the_manuals_program_runs_out_of_memory_until_it_is_mended(tmp_path):
    page = (ROOT / "docs/jax.md").read_text(encoding="utf-8")
    program = page.partition("```py\n")[2].partition("```")[0]
    settings = {"EBBTIDE_PLATFORM": "cpu", "EBBTIDE_MEMORY_LIMIT": "64MiB"}

    def run_program(text):
        (tmp_path / "train.py").write_text(text)
        start([sys.executable, "train.py"], tmp_path, JAX_PLATFORMS="ebbtide", **settings)

    message = r"buffers at jit_step \(.*train.py:14\)(?s:.*)`jit_step` needs"
    with pytest.raises(AssertionError, match=message):
        run_program(program)
    assert "train.py:14" in (tmp_path / "memory.html").read_text(encoding="utf-8")
    run_program(program.replace("hidden.block_until_ready()", "hidden.mean()"))
