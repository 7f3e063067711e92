"""JAX on Ebbtide's own backends.

Set `JAX_PLATFORMS=ebbtide`, or call `enable` before JAX first uses a device. Importing this module
changes nothing by itself.
"""

import atexit
import os
import threading

import jax

from ebbtide import _native
from ebbtide._errors import InvalidArgumentError, UnavailableError
from ebbtide._native import Client
from ebbtide.jax import _private

__all__ = ["client", "enable"]

_lock = threading.Lock()
_is_registered = False
# The create options of the next client that JAX starts.
_options: dict[str, str] = {}
# The client that JAX has started last.
_client: Client | None = None


def _remember(started: Client) -> None:
    """The plugin calls this with each client that JAX starts."""
    global _client
    _client = started


def _register() -> None:
    global _is_registered
    api = _native.pjrt_api(os.path.dirname(jax.__file__) + os.sep)
    _private.register_plugin(api, _options.copy)
    _is_registered = True
    # JAX waits for pending callbacks at exit too. But handlers run newest first, so Ebbtide's
    # might already have stopped its threads from calling Python.
    atexit.register(jax.effects_barrier)
    _private.add_features()


def enable(
    platform: str | None = None,
    *,
    memory_limit: int | str | None = None,
    spill: bool | None = None,
    device_count: int | None = None,
    threads: int | None = None,
) -> None:
    """Makes Ebbtide JAX's default platform, unless `JAX_PLATFORMS` has given it another place.

    Call it before JAX first uses a device. The arguments are those of `ebbtide.Client`. For the
    first three, the defaults come from `EBBTIDE_PLATFORM`, `EBBTIDE_MEMORY_LIMIT` and
    `EBBTIDE_SPILL`.
    """
    settings = {
        "platform": platform,
        "memory_limit": memory_limit,
        "spill": spill,
        "device_count": device_count,
        "threads": threads,
    }
    given = {name: str(value) for name, value in settings.items() if value is not None}
    with _lock:
        if _private.has_started() and (_client is None or given.items() - _options.items()):
            raise InvalidArgumentError(
                "JAX has started its platforms already; call ebbtide.jax.enable before JAX first "
                "uses a device"
            )
        _options.update(given)
        if not _is_registered:
            _register()
        named = _private.named_platforms()
        if _private.PLATFORM not in named:
            jax.config.update("jax_platforms", ",".join([_private.PLATFORM, *named]))


def client() -> Client:
    """The client that holds JAX's arrays, for profiles, statistics and `defragment`.

    If JAX has not started its platforms yet, this starts them.
    """
    jax.devices()
    if _client is None:
        raise UnavailableError(
            "JAX is not using Ebbtide; set JAX_PLATFORMS=ebbtide, or call ebbtide.jax.enable first"
        )
    return _client
