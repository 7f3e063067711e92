"""Lists the platforms, devices and memory of this machine, and says whether JAX can use them."""

import argparse
import contextlib
import importlib.util
import itertools
import os
import subprocess
import sys
import textwrap

import ebbtide

# The platforms whose compiler is installed separately. Each has the name of its language, and a
# kernel that compiles only if the compiler is there.
_PROBES = {
    "cpu": ("C", "void probe(__SIZE_TYPE__ begin, __SIZE_TYPE__ end) {}"),
    "cuda": ("CUDA C++", "__global__ void probe() {}"),
}

# A program that compiles and runs a function, and prints where it has run.
_JAX_PROBE = """
import jax
(device,) = jax.jit(lambda x: x + 1)(1).block_until_ready().devices()
print(f"{jax.__version__} runs on {device!r}")
"""
_JAX_SECONDS = 120


def _report(platform: str) -> None:
    """Prints one platform's devices and memory, or why the platform is unavailable."""
    try:
        client = ebbtide.Client(platform)
    except ebbtide.Error as error:
        print(f"{platform}: unavailable\n{textwrap.indent(str(error), '  ')}")
        return
    print(f"{platform}: {client.platform_version}")
    for device in client.devices():
        print(f"  {device}  {device.device_kind}")
        for memory in device.addressable_memories():
            limit = ""
            with contextlib.suppress(ebbtide.UnsupportedError):
                limit = f"{memory.stats()['bytes_limit'] / 2**30:9.2f} GiB"
            print(f"    {memory.kind:<14}{limit}".rstrip())
    if platform in _PROBES:
        language, source = _PROBES[platform]
        try:
            client.kernel(source)
            print(f"  {language} kernels compile")
        except ebbtide.Error as error:
            print(f"  {language} kernels do not compile\n{textwrap.indent(str(error), '    ')}")


def _report_jax() -> None:
    """Prints whether JAX can use Ebbtide. It is tried in another process, as a user would."""
    if importlib.util.find_spec("jax") is None:
        print("jax: not installed; install ebbtide[jax] to run JAX on Ebbtide")
        return
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-c", _JAX_PROBE],
            env=os.environ | {"JAX_PLATFORMS": "ebbtide", "JAX_TRACEBACK_FILTERING": "off"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_JAX_SECONDS,
        )
    except subprocess.TimeoutExpired:
        print(f"jax: cannot use Ebbtide\n  a small function did not end in {_JAX_SECONDS} s")
        return
    if ended.returncode == 0:
        print(f"jax: {ended.stdout.strip()} with JAX_PLATFORMS=ebbtide")
        return
    # The reason is what follows the frames of the last traceback.
    lines = ended.stderr.rpartition('\n  File "')[2].splitlines()[1:]
    reason = "\n".join(itertools.dropwhile(lambda line: line.startswith(" "), lines))
    reason = reason or f"it ended with the status {ended.returncode}"
    print(f"jax: cannot use Ebbtide\n{textwrap.indent(reason, '  ')}")


def main() -> None:
    """Runs the command."""
    argparse.ArgumentParser(prog="python -m ebbtide", description=__doc__).parse_args()
    print(f"ebbtide {ebbtide.__version__}")
    try:
        for platform in ebbtide.platforms():
            if platform != "gpu":
                _report(platform)
        print(f"default: {ebbtide.Client().raw_platform}")
    except ebbtide.Error as error:
        raise SystemExit(f"no client can be made: {error}") from None
    _report_jax()


if __name__ == "__main__":
    main()
