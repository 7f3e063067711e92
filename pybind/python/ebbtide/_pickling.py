"""Pickling arrays, and finding a client for an array that is unpickled.

Stored pickles name `restore` and hold its arguments, so neither may ever change.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ebbtide import _plugins
from ebbtide._errors import ClosedError, UnavailableError
from ebbtide._native import Array, Client

# The clients of this process, oldest first. Each has a random token that no other process has. A
# pickle holds its client's token, so in the same process it finds that client again.
_clients: weakref.WeakValueDictionary[bytes, Client] = weakref.WeakValueDictionary()


def remember(client: Client) -> None:
    """Records a new client, so that unpickled arrays can go to it."""
    _clients[os.urandom(12)] = client


def forget_clients() -> None:
    """Runs in a forked child, which cannot use its parent's clients."""
    _clients.clear()


def _living() -> dict[bytes, Client]:
    """The clients that still exist, by token."""
    # This works from a snapshot, since other threads may be adding to `_clients`.
    references: list[Any] = _clients.valuerefs()
    return {it.key: client for it in references if (client := it()) is not None}


def _platform(client: Client) -> str:
    # A plugin may have the same name as a native platform, so its name gets a prefix.
    return client.raw_platform if client.runtime_type == "engine" else f"pjrt-{client.raw_platform}"


def reduce(array: Array) -> tuple[Callable[..., Array], tuple[object, ...]]:
    """What `Array.__reduce__` returns."""
    client = array.device.client
    token = next((token for token, known in _living().items() if known is client), b"")
    where = (token, _platform(client), array.device.local_hardware_id, array.memory.kind)
    return restore, (np.asarray(array), *where)


def restore(values: NDArray[Any], token: bytes, platform: str, device: int, memory: str) -> Array:
    """Unpickles an array, on the first of these clients that can be had.

    They are the client that it was pickled from, the newest one of its platform, a new one of its
    platform, and one of the CPU. If that client lacks the array's device, its first is used.
    """

    def put(client: Client) -> Array:
        devices = client.local_devices()
        home = next((it for it in devices if it.local_hardware_id == device), devices[0])
        return client.put(values, device=home, memory=memory)

    living = _living()
    similar = [it for it in reversed(living.values()) if _platform(it) == platform]
    for client in [living[token], *similar] if token in living else similar:
        try:
            return put(client)
        except ClosedError:
            continue
    # The wheels of plugins have names such as "xla-cuda12".
    wheel = platform.replace("pjrt-", "xla-")
    wheels = [it for it in _plugins.installed(list(sys.path)) if it.startswith(wheel)]
    for name in [platform, *wheels]:
        try:
            client = Client(name)
        except (UnavailableError, ClosedError):
            if platform == "cpu":
                raise
            continue
        return put(client)
    return restore(values, token, "cpu", device, memory)
