"""Times the package beside other libraries, in one run.

`cargo xtask bench python` runs this and prints the ratios. Each median is saved where criterion
would put it, under the folder that `CRITERION_HOME` names.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ebbtide

Work = Callable[[], object]
ITEMS = 64
HOST = np.ones(ITEMS, "f4")


def save(group: str, name: str, seconds: list[float]) -> None:
    """Prints the median of `seconds`, and saves it in criterion's format."""
    nanos = 1e9 * statistics.median(seconds)
    print(f"{group}/{name}: {nanos:,.0f} ns", flush=True)
    folder = Path(os.environ["CRITERION_HOME"], group, name, "new")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "estimates.json").write_text(json.dumps({"median": {"point_estimate": nanos}}))


def compare(group: str, **contenders: Work) -> None:
    """Times batches of each contender in turn, so that a change of speed affects all alike."""

    def batch(work: Work, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        return (time.perf_counter() - start) / count

    for work in contenders.values():
        batch(work, 3)
    counts = {name: 1 + int(0.03 / batch(work, 30)) for name, work in contenders.items()}
    rounds = [{name: batch(it, counts[name]) for name, it in contenders.items()} for _ in range(40)]
    for name in contenders:
        save(group, name, [times[name] for times in rounds])


def imports() -> None:
    """How long it takes to import the package and get a device, in a fresh process."""

    def once(code: str) -> float:
        timed = (
            f"import numpy, time; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
        )
        return float(subprocess.check_output([sys.executable, "-c", timed]))

    save(
        "python_import",
        "ebbtide",
        [once("import ebbtide; ebbtide.Client('cpu')") for _ in range(9)],
    )
    save("python_import", "jax", [once("import jax; jax.devices()") for _ in range(9)])


def latencies(client: ebbtide.Client) -> None:
    """How soon a lent array is released, and how soon a Ctrl-C is answered."""
    released = []
    interrupted = []
    sent = [0.0]
    for _ in range(20):
        host = HOST.copy()
        died = threading.Event()
        weakref.finalize(host, died.set)
        x = client.put(host, copy=False)
        start = time.perf_counter()
        del host, x
        died.wait()
        released.append(time.perf_counter() - start)

    def interrupt() -> None:
        sent[0] = time.perf_counter()
        os.kill(os.getpid(), signal.SIGINT)

    # A process that a shell starts in the background inherits that SIGINT is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gate = threading.Event()
    stalled = client.stream().call(gate.wait)
    for index in range(20):
        try:
            threading.Timer(0.02 + index / 3000, interrupt).start()
            stalled.result()
        except KeyboardInterrupt:
            interrupted.append(time.perf_counter() - sent[0])
    gate.set()
    for group, seconds, allowed in [("release", released, 0.05), ("interrupt", interrupted, 0.02)]:
        save(f"python_{group}", "ebbtide", seconds)
        save(f"python_{group}", "allowed", [allowed])


def call_sites(client: ebbtide.Client) -> None:
    """Recording a stack of 20 frames, alone and as part of making a view."""
    x = client.put(HOST)

    def depth() -> int:
        return len(x.reshape(ITEMS).traceback.frames)

    def descend() -> None:
        # Recurse until a contender will see 20 frames. In place of the one frame of `depth`, it has
        # three: its own, and those of `compare` and `batch`.
        if depth() + 2 < 20:
            return descend()
        compare(
            "python_call_site",
            ebbtide=lambda: ebbtide._native.record_stack(),
            view=lambda: x.reshape(ITEMS),
            walk_stack=lambda: list(traceback.walk_stack(sys._getframe())),
        )

    descend()


def inventories(client: ebbtide.Client, make_theirs: Work) -> None:
    """Listing and profiling 100,000 live arrays."""
    import jax

    backend = jax.devices()[0].client
    kept = [(client.put(HOST), make_theirs()) for _ in range(100_000)]
    assert min(len(client.live_arrays()), len(backend.live_arrays())) >= len(kept)
    compare("python_live_arrays", ebbtide=client.live_arrays, jax=backend.live_arrays)
    compare("python_heap_profile", ebbtide=client.heap_profile, jax=backend.heap_profile)


def modules() -> None:
    """StableHLO through XLA's CPU plugin."""
    import jax

    def block(x: Any, attend: Any, mix: Any, widen: Any, narrow: Any) -> Any:  # noqa: ANN401
        heads = (jax.nn.standardize(x) @ attend).reshape(128, 3, 8, 32).swapaxes(0, 1)
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(128, 256) @ mix
        return x + jax.nn.gelu(jax.nn.standardize(x) @ widen) @ narrow

    def beside_jax(group: str, function: Callable[..., object], args: list[Any]) -> None:
        jitted = jax.jit(function)
        step = client.compile_and_load(jitted.lower(*args))
        ours = [client.put(it) for it in args]
        theirs = jax.device_put(args)
        assert np.allclose(step(*ours)[0], jitted(*theirs), 1e-3, 1e-4)
        compare(
            group,
            ebbtide=lambda: step(*ours)[0].block_until_ready(),
            jax=lambda: jitted(*theirs).block_until_ready(),
        )

    client = ebbtide.Client("xla-cpu")
    random = np.random.default_rng(0)
    beside_jax("python_execute", lambda x: x + 1, [HOST])
    shapes = [(128, 256), (256, 768), (256, 256), (256, 1024), (1024, 256)]
    beside_jax("python_block", block, [random.normal(0, 0.05, it).astype("f4") for it in shapes])


def on_cpu() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    imports()
    import jax

    client = ebbtide.Client("cpu")
    kernel = client.kernel(
        "void f(long begin, long end, const float *x, float *y) {"
        "  for (long i = begin; i < end; i++) y[i] = x[i] + 1; }"
    )
    x = client.put(HOST)
    theirs = jax.device_put(HOST)
    jitted = jax.jit(lambda x: x + 1)

    def ours() -> ebbtide.Array:
        # JAX makes a fresh output for each call, so this does too.
        y = client.empty(ITEMS, HOST.dtype)
        kernel.launch(x, y, size=ITEMS)
        return y.block_until_ready()

    assert np.array_equal(ours(), jitted(theirs))
    kept = ours()
    compare(
        "python_launch",
        ebbtide=ours,
        in_place=lambda: kernel.launch(x, kept, size=ITEMS).result(),
        jax=lambda: jitted(theirs).block_until_ready(),
    )
    compare(
        "python_put",
        ebbtide=lambda: client.put(HOST).block_until_ready(),
        jax=lambda: jax.device_put(HOST).block_until_ready(),
    )
    latencies(client)
    modules()
    call_sites(client)
    inventories(client, lambda: jitted(theirs))


def on_vulkan() -> None:
    import wgpu

    code = """
        @group(0) @binding(0) var<storage, read_write> x: array<f32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            x[id.x] += 1.0;
        }"""
    client = ebbtide.Client("vulkan")
    dispatches = 200
    kernel = client.kernel(code)
    x = client.put(HOST)
    name = client.devices()[0].device_kind
    adapters = wgpu.gpu.enumerate_adapters_sync()
    chosen = next(
        it for it in adapters if (it.info["device"], it.info["backend_type"]) == (name, "Vulkan")
    )
    device = chosen.request_device_sync()
    stage = {"module": device.create_shader_module(code=code), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    buffer = device.create_buffer_with_data(data=HOST, usage="STORAGE|COPY_SRC")
    entries = [{"binding": 0, "resource": {"buffer": buffer}}]
    bindings = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def ours() -> object:
        for _ in range(dispatches):
            kernel.launch(x, size=ITEMS)
        return np.asarray(x)

    def theirs() -> object:
        for _ in range(dispatches):
            encoder = device.create_command_encoder()
            step = encoder.begin_compute_pass()
            step.set_pipeline(pipeline)
            step.set_bind_group(0, bindings)
            step.dispatch_workgroups(1)
            step.end()
            device.queue.submit([encoder.finish()])
        return np.frombuffer(device.queue.read_buffer(buffer), "f4")

    assert np.array_equal(ours(), theirs())  # type: ignore[arg-type]
    compare("python_vulkan", ebbtide=ours, wgpu=theirs)


def on_cuda() -> None:
    import cupy
    import torch

    client = ebbtide.Client("cuda")
    code = 'extern "C" __global__ void f(float *x) { x[threadIdx.x] += 1; }'
    kernel = client.kernel(code)
    raw = cupy.RawKernel(code, "f")
    x = client.put(HOST)
    # PyTorch takes our array in by DLPack, and CuPy by the CUDA Array Interface. That also checks
    # both protocols against real consumers.
    by_torch = torch.from_dlpack(x)
    by_cupy = cupy.asarray(x)
    assert by_torch.data_ptr() == by_cupy.data.ptr == x.unsafe_buffer_pointer()
    assert np.array_equal(client.from_dlpack(by_torch + 1), client.put(by_cupy + 1))
    by_torch = by_torch.clone()
    by_cupy = by_cupy.copy()
    null = cupy.cuda.Stream.null
    compare(
        "cuda_python_launch",
        ebbtide=lambda: kernel.launch(x, size=ITEMS).result(),
        torch=lambda: (by_torch.add_(1), torch.cuda.current_stream().synchronize()),
        cupy=lambda: (raw((1,), (ITEMS,), (by_cupy,)), null.synchronize()),
    )
    compare(
        "cuda_python_put",
        ebbtide=lambda: client.put(HOST).block_until_ready(),
        torch=lambda: torch.from_numpy(HOST).cuda(),
        cupy=lambda: (cupy.asarray(HOST), null.synchronize()),
    )


if __name__ == "__main__":
    runs = {"cpu": on_cpu, "vulkan": on_vulkan, "cuda": on_cuda}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platforms", nargs="+", choices=runs)
    for platform in parser.parse_args().platforms:
        runs[platform]()
