"""Lists the platforms, devices and memory of this machine, and why any backend is unavailable."""

import argparse
import contextlib
import textwrap

import ebbtide

# The platforms whose compiler is installed separately. Each has the name of its language, and a
# kernel that compiles only if the compiler is there.
_PROBES = {
    "cpu": ("C", "void probe(__SIZE_TYPE__ begin, __SIZE_TYPE__ end) {}"),
    "cuda": ("CUDA C++", "__global__ void probe() {}"),
}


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


if __name__ == "__main__":
    main()
