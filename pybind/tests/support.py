"""Helpers that the tests share. The scripts that tests run in subprocesses get them too."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

# How many seconds a test waits for something that should happen at once.
TIMEOUT = 5
ROOT = Path(__file__).parents[2]

SAXPY = {
    "cpu": """
        #include <stddef.h>
        void saxpy(size_t begin, size_t end, const float *x, float *y, float a) {
            for (size_t i = begin; i < end; i++) y[i] += a * x[i];
        }""",
    "cuda": """
        __global__ void saxpy(ebbtide::items items, const float *x, float *y, float a) {
            for (size_t i : items) y[i] += a * x[i];
        }""",
    "vulkan": """
        @group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        @group(0) @binding(2) var<uniform> a: f32;
        @compute @workgroup_size(64) fn saxpy(@builtin(global_invocation_id) id: vec3u) {
            y[id.x] += a * x[id.x];
        }""",
}

# Runs `python -m ebbtide` as if JAX were not installed, since trying JAX takes seconds.
COMMAND_WITHOUT_JAX = """
import runpy, sys
sys.modules["jax"] = None
runpy.run_module("ebbtide", run_name="__main__")
"""


def snippets(page):
    """The Python code of a page of the manual, as one program."""
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return "\n".join(found)


def saxpy(client):
    """The kernel `y += a * x`, in the language of the client's platform."""
    return client.kernel(SAXPY[client.raw_platform])


def ramp(count, dtype="f4"):
    """The NumPy array 0, 1, 2 and so on."""
    return np.arange(count).astype(dtype)


def same(array, expected):
    """Asserts that two arrays have the same shape and values."""
    values = np.asarray(array)
    expected = np.asarray(expected)
    assert (values.shape, values.tolist()) == (expected.shape, expected.tolist())


def eventually(condition):
    """Polls `condition` until it holds, and fails after `TIMEOUT` seconds."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)


@contextlib.contextmanager
def stalled(stream):
    """Holds the stream's later work behind a callback, until the block ends or the gate is set."""
    gate = threading.Event()
    stream.call(gate.wait, 6 * TIMEOUT)
    try:
        yield gate
    finally:
        gate.set()


@contextlib.contextmanager
def busy(stream):
    """Keeps a CUDA stream's device at work until the block ends, or for three seconds."""
    client = stream.device.client
    code = "__global__ void k(const volatile int *flag) { while (!*flag) __nanosleep(200000); }"
    flag = client.put([0], "i4", memory="pinned_host", stream=stream)
    view = flag.host_view()
    client.kernel(code, entry="k").launch(flag, size=1, stream=stream)
    timer = threading.Timer(3, view.fill, [1])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        view.fill(1)
        # The timer's thread holds the view, and so the memory, until it has ended.
        timer.join()


def go_on_in_children(count):
    """Returns in each of `count` forked processes, of which eight run at once.

    This process exits after them, and reports on stderr each one that has failed.
    """

    def reap():
        if code := os.waitstatus_to_exitcode(os.wait()[1]):
            print(f"a child ended with {code}", file=sys.stderr, flush=True)

    for started in range(count):
        if started >= 8:
            reap()
        if os.fork() == 0:
            return
    for _ in range(min(count, 8)):
        reap()
    sys.exit()


def script(code, platform="cpu", processes=1):
    """The command that runs `code`, with `platform` and all of this module's names defined.

    Several `processes` share the slow import of NumPy, but each imports Ebbtide itself.
    """
    fork = f"import support; support.go_on_in_children({processes})\n" if processes > 1 else ""
    prelude = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{fork}"
        f"import gc, weakref, ebbtide; from support import *; platform = {platform!r}\n"
    )
    return [sys.executable, "-X", "faulthandler", "-c", prelude + textwrap.dedent(code)]


def run(code, platform="cpu", deadline=60, processes=1, **variables):
    """Runs `code` in a process of its own, with these environment variables.

    The process must succeed and write nothing to stderr. Returns what it printed.
    """
    ended = subprocess.run(
        script(code, platform, processes),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=deadline,
    )
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout + ended.stderr
    return ended.stdout
