"""Times JAX programs on Ebbtide and on a peer, and prints each ratio beside its target.

The peer is JAX's own backend on the CPU and on CUDA, and IREE on Vulkan. Every result is compared
with that of JAX's CPU backend before it is timed.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax_workloads import (
    LARGE_BLOCK,
    SMALL_BLOCK,
    WORKLOADS,
    Workload,
    block,
    block_gradient,
    layers,
    normal,
)

import ebbtide
import ebbtide.jax

# A call, which returns its results once they are ready.
Call = Callable[[], Any]

ROUNDS = 5
SECONDS_OF_A_TURN = 0.1
IREE_SECONDS = 300
# The targets for the geometric mean of the workloads' ratios, and for the greatest.
TARGETS = {"cpu": (1.25, 2.0), "vulkan": (0.7, 1.25), "cuda": (None, None)}


def report(work: str, figures: str, ratio: float, target: float | None) -> None:
    verdict = "none" if target is None else f"{target}{'' if ratio <= target else ', missed'}"
    print(f"figures of {work}: {figures}{ratio:.2f} (target {verdict})", flush=True)


def compare(work: str, ours: float, theirs: float, target: float | None) -> float:
    report(work, f"{ours * 1e3:.4g} ms against {theirs * 1e3:.4g} ms: ", ours / theirs, target)
    return ours / theirs


def seconds_of(call: Call) -> float:
    """The median time of as many calls as fit in a turn."""
    times: list[float] = []
    while sum(times) < SECONDS_OF_A_TURN:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[float, float]:
    """The two times of the round with the median ratio. Slow work gets fewer rounds."""
    rounds = [(ours(), theirs())]
    count = ROUNDS if sum(rounds[0]) < 2 else 3 if sum(rounds[0]) < 6 else 1
    rounds += [(ours(), theirs()) for _ in range(count - 1)]
    return sorted(rounds, key=lambda pair: pair[0] / pair[1])[count // 2]


def on_jax(function: Callable[..., Any], arguments: Sequence[Any], platform: str) -> Call:
    jitted = jax.jit(function)
    placed = jax.device_put(arguments, jax.devices(platform)[0])
    return lambda: jax.block_until_ready(jitted(*placed))


def on_iree(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Call, object]:
    """The call, and its results on the host."""
    import iree.compiler
    import iree.runtime as hal

    text = jax.jit(function).lower(*arguments).as_text()
    flags = ["--iree-hal-target-device=vulkan"]
    binary = iree.compiler.compile_str(text, input_type="stablehlo", extra_args=flags)
    context = hal.SystemContext(config=hal.Config("vulkan"))
    module = hal.VmModule.copy_buffer(context.instance, binary)
    context.add_vm_module(module)
    device = context.config.device
    placed = [hal.asdevicearray(device, it) for it in jax.tree.leaves(arguments)]
    main = context.modules[module.name]["main"]

    def read(array: hal.DeviceArray) -> object:
        """IREE's own `to_host` fails on a device that imports only whole pages."""
        source = array._buffer_view.get_buffer()
        memory = hal.MemoryType.HOST_LOCAL | hal.MemoryType.DEVICE_VISIBLE
        usage = hal.BufferUsage.TRANSFER_TARGET | hal.BufferUsage.MAPPING_SCOPED
        copy = device.allocator.allocate_buffer(int(memory), int(usage), source.byte_length())
        semaphore = device.create_semaphore(0)
        start, end = (hal.HalFence.create_at(semaphore, it) for it in range(2))
        device.queue_copy(source, copy, wait_semaphores=start, signal_semaphores=end)
        end.wait()
        return copy.map().asarray(array.shape, array.dtype).copy()

    return lambda: main(*placed), jax.tree.map(read, main(*placed))


def check(name: str, results: object, expected: object) -> None:
    for ours, theirs in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        # XLA multiplies in TF32 on a GPU, so this is loose.
        limit = 2e-2 * np.abs(theirs).max()
        np.testing.assert_allclose(np.asarray(ours), theirs, atol=limit, rtol=0, err_msg=name)


def median_turn(call: Call) -> float:
    return statistics.median(seconds_of(call) for _ in range(ROUNDS))


def time_iree(name: str) -> tuple[float, object]:
    """The time and the results of a workload."""
    jax.config.update("jax_platforms", "cpu")
    workload = next(it for it in WORKLOADS if it.name == name)
    call, results = on_iree(workload.function, workload.make_arguments())
    return median_turn(call), results


def time_workload(workload: Workload, platform: str) -> float:
    function, arguments = workload.function, workload.make_arguments()
    expected = on_jax(function, arguments, "cpu")()
    ours = on_jax(function, arguments, "ebbtide")
    check(workload.name, ours(), expected)
    if platform == "vulkan":
        # IREE's threads spin while it is idle, so it gets a process that ends before our turn.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, results = pool.apply_async(time_iree, [workload.name]).get(IREE_SECONDS)
        times = median_turn(ours), seconds
    else:
        theirs = on_jax(function, arguments, platform)
        results = theirs()
        times = in_turns(lambda: seconds_of(ours), lambda: seconds_of(theirs))
    check(workload.name, results, expected)
    return compare(workload.name, *times, TARGETS[platform][1])


def time_workloads(platform: str, only: str) -> None:
    chosen = [it for it in WORKLOADS if re.search(only, it.name)]
    ratios = [time_workload(it, platform) for it in chosen]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        report(f"the geometric mean of {len(ratios)}", "", mean, TARGETS[platform][0])


def time_tiny_call() -> None:
    def call_on(platform: str) -> Call:
        jitted = jax.jit(lambda x: x + 1)
        x = jax.device_put(normal(4), jax.devices(platform)[0])
        return lambda: jitted(x).block_until_ready()

    ours, theirs = call_on("ebbtide"), call_on("cpu")
    compare("a tiny call", *in_turns(lambda: seconds_of(ours), lambda: seconds_of(theirs)), 1.25)


def lowered(function: Callable[..., Any], arguments: Sequence[Any], platform: str) -> Any:  # noqa: ANN401
    jax.clear_caches()
    return jax.jit(function).lower(*jax.device_put(arguments, jax.devices(platform)[0]))


def seconds_from_cold(call: Call, cache: str | None) -> float:
    """With no `cache`, Ebbtide starts from an empty one."""
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as empty:
        ebbtide.jax.client().compile_cache = ebbtide.CompileCache(cache or empty, "1GiB")
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


def seconds_to_compile(
    function: Callable[..., Any], arguments: Sequence[Any], platform: str, cache: str | None = None
) -> float:
    return seconds_from_cold(lowered(function, arguments, platform).compile, cache)


def time_op_by_op() -> None:
    """Without `jit`, each of the block's operations is a module of its own."""

    def seconds(platform: str, cache: str | None = None) -> float:
        arguments = jax.device_put(SMALL_BLOCK(), jax.devices(platform)[0])
        return seconds_from_cold(lambda: block(*arguments).block_until_ready(), cache)

    with tempfile.TemporaryDirectory() as cache:
        seconds("ebbtide", cache)
        for name, folder in [("the block op by op", None), ("the same from the cache", cache)]:
            compare(
                name, *in_turns(partial(seconds, "ebbtide", folder), partial(seconds, "cpu")), None
            )


def time_compiling() -> None:
    arguments = LARGE_BLOCK()

    def seconds(platform: str, cache: str | None = None) -> Callable[[], float]:
        return lambda: seconds_to_compile(block_gradient, arguments, platform, cache)

    compare("compiling the gradient", *in_turns(seconds("ebbtide"), seconds("cpu")), 3)
    with tempfile.TemporaryDirectory() as cache:
        seconds("ebbtide", cache)()
        times = in_turns(seconds("ebbtide", cache), seconds("cpu"))
        compare("compiling the gradient from the cache", *times, 0.25)

    time_op_by_op()
    weights, x = SMALL_BLOCK()
    deep, shallow = (
        lambda count=count: seconds_to_compile(layers, ([weights] * count, x), "ebbtide")
        for count in [48, 4]
    )
    compare("compiling 48 layers, against 4", *in_turns(deep, shallow), 15)


def compare_peak_memory() -> None:
    def peak(platform: str) -> int:
        needs = lowered(block_gradient, LARGE_BLOCK(), platform).compile().memory_analysis()
        arrays = needs.argument_size_in_bytes + needs.output_size_in_bytes
        return int(arrays - needs.alias_size_in_bytes + needs.temp_size_in_bytes)

    ours, theirs = peak("ebbtide"), peak("cpu")
    figures = f"{ours / 2**20:.1f} MiB against {theirs / 2**20:.1f} MiB: "
    report("the gradient's planned peak", figures, ours / theirs, 1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=TARGETS)
    parser.add_argument("--only", default="", help="a pattern that the work's name must contain")
    options = parser.parse_args()
    # XLA would take most of a GPU's memory for itself.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_platforms", "cpu,cuda" if options.platform == "cuda" else "cpu")
    ebbtide.jax.enable(options.platform)

    time_workloads(options.platform, options.only)
    others = {"tiny": time_tiny_call, "compiling": time_compiling, "peak": compare_peak_memory}
    for name, measure in others.items():
        if options.platform == "cpu" and re.search(options.only, name):
            measure()


if __name__ == "__main__":
    main()
