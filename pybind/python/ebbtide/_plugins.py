"""Finding the PJRT plugins of installed wheels.

This looks at files and does not import the plugins' packages, since most of those import jax.
"""

import contextlib
import os

_NAMESPACES = ("xla_plugins", "jax_plugins")
_LIBRARIES = (".so", ".dylib", ".dll")


def _entries(folder: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        return sorted(os.listdir(folder))
    return []


def installed(path: list[object]) -> dict[str, str]:
    """The library of each plugin under the folders of `path`, by the name of its platform.

    The package `xla_plugins.xla_cpu_pjrt`, for example, gives the platform "xla-cpu".
    """
    found: dict[str, str] = {}
    for root in (it for it in path if isinstance(it, str)):
        for namespace in (os.path.join(root, it) for it in _NAMESPACES):
            for package in _entries(namespace):
                folder = os.path.join(namespace, package)
                libraries = [it for it in _entries(folder) if it.endswith(_LIBRARIES)]
                # Some wheels have extension modules beside the plugin.
                named = [it for it in libraries if "pjrt" in it or "plugin" in it]
                if chosen := named or libraries:
                    name = package.removesuffix("_pjrt").replace("_", "-")
                    found.setdefault(name, os.path.join(folder, min(chosen, key=len)))
        if os.path.isfile(tpu := os.path.join(root, "libtpu", "libtpu.so")):
            found.setdefault("tpu", tpu)
    return found
