"""Awaiting arrays and futures under asyncio.

asyncio is slow to import, so each function imports it for itself. By the time that a program awaits
anything, it has imported asyncio anyway.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from types import FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import Task

    from ebbtide._native import Array, Future, Poller

Callback = Callable[["Future"], object]

# For each future and callback that `add_on_loop` has accepted, the task that will make the call.
_watchers: dict[tuple[Future, Callback], Task[None]] = {}


def awaiter(poller: Poller, awaited: Array | Future | None) -> Generator[Any, None, object]:
    """The generator that `__await__` returns.

    It polls the future, and between polls sleeps until a runtime thread calls `wake`. Its result is
    that of a `Future`, or an `Array` itself.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    woken = asyncio.Event()

    def wake() -> None:
        # The loop may have been closed meanwhile.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(woken.set)

    try:
        while not poller.poll(wake):
            yield from woken.wait().__await__()
            woken.clear()
    finally:
        poller.close()
    return awaited.result() if awaited is not None and hasattr(awaited, "result") else awaited


class _Room:
    """Makes a poller of `Stream.until_room` or `Stream.until_memory` awaitable."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller

    def __await__(self) -> Generator[Any, None, object]:
        return awaiter(self._poller, None)


async def until_room(poller: Poller) -> None:
    """The coroutine that those two methods return.

    Its last poll finds the room in the same step of the event loop in which its caller goes on, so
    no other task of the loop can take the room in between.
    """
    await _Room(poller)


def _is_of_asyncio(callback: Callback) -> bool:
    """Whether `callback` is one that `asyncio.wait` or one of its relatives adds to a future."""
    module = str(getattr(callback, "__module__", ""))
    return isinstance(callback, FunctionType) and module == "asyncio.tasks"


def add_on_loop(future: Future, callback: Callback) -> bool:
    """Arranges for a callback of asyncio's own to be called on the running loop.

    Such a callback is not thread-safe, so a runtime thread must not call it. Returns False, having
    done nothing, for any other callback, or if no loop is running.
    """
    if not _is_of_asyncio(callback):
        return False
    import asyncio

    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return False

    # Poll once now, so that a wait that could never end raises `DeadlockError` to the caller.
    with contextlib.closing(future.__await__()) as steps:
        try:
            next(steps, None)
        except Exception:
            if not future.done():
                raise

    async def watch() -> None:
        # A failure is ignored here. The callback's owner finds it in the future.
        with contextlib.suppress(Exception):
            await future
        loop.call_soon(callback, future)

    key = (future, callback)
    _watchers[key] = loop.create_task(watch())
    _watchers[key].add_done_callback(lambda _: _watchers.pop(key, None))
    return True


def remove_from_loop(future: Future, callback: Callback) -> int:
    """Undoes `add_on_loop`, and says how many callbacks it has withdrawn."""
    task = _watchers.pop((future, callback), None) if _is_of_asyncio(callback) else None
    return int(task is not None and task.cancel())
