"""Host callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Literal

import numpy as np


class Call:
    """One call of a callback. The runtime holds it until it has run."""

    __slots__ = ("__weakref__", "_exception", "_unobserved", "_work", "result")

    def __init__(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object] | None,
        unobserved: set[Call],
    ) -> None:
        self._work = [(function, args, kwargs or {})]
        self._unobserved = unobserved
        self._exception: BaseException | None = None
        self.result: object = None

    def __call__(self) -> str | None:
        """Runs it, and describes its exception if it had one."""
        function, args, kwargs = self._work.pop()
        try:
            self.result = function(*args, **kwargs)
        except BaseException as exception:
            self._exception = exception
            # For `synchronize`, in case the future has been dropped.
            self._unobserved.add(self)
            with contextlib.suppress(Exception):
                return _encodable(f"{type(exception).__name__}: {exception}")
            return type(exception).__name__
        return None

    def observe(self) -> BaseException | None:
        """Its exception, which the client need keep no longer."""
        self._unobserved.discard(self)
        return self._exception


class FailureKeeper:
    """The runtime holds this for as long as `synchronize` may report the failure of a call."""

    __slots__ = ("_call",)

    def __init__(self, call: Callable[[], Call | None]) -> None:
        self._call = call

    def __del__(self) -> None:
        if call := self._call():
            call.observe()


class Binding:
    """One callback of a loaded executable."""

    __slots__ = ("_function", "_serializer", "_style", "_unobserved", "last_failure")

    def __init__(
        self,
        style: Literal["plain", "send_recv", "output"],
        function: Callable[..., object],
        serializer: Callable[[Callable[..., object]], object] | None,
        unobserved: set[Call],
    ) -> None:
        self._style = style
        self._function = function
        self._serializer = serializer
        self._unobserved = unobserved
        # Kept so that each output of that execution can name its cause, and not only the first.
        self.last_failure: Call | None = None

    def prepare(self, replica: int, partition: int, operands: list[object]) -> Call:
        """A call whose result is a list of arrays, with None for a token."""
        return Call(self._run, (replica, partition, operands), None, self._unobserved)

    def _run(self, replica: int, partition: int, operands: list[object]) -> list[object]:
        if self._style == "output":
            self._function(replica, partition, operands)
            return []
        returned = self._function(*operands)
        if self._style == "send_recv" and not isinstance(returned, tuple):
            raise TypeError(f"a send/recv callback returns a tuple, not {type(returned).__name__}")
        if not isinstance(returned, tuple | list):
            returned = () if returned is None else (returned,)
        # Converting may run the program's code too, whose exception should be the cause.
        return [None if it is None else np.asanyarray(it) for it in returned]

    def serialize(self) -> bytes:
        """What the serializer makes of the function."""
        saved = self._serializer and self._serializer(self._function)
        if not isinstance(saved, bytes):
            raise TypeError(f"a serializer returns bytes, not {type(saved).__name__}")
        return saved


def serialized_as(saved: bytes) -> Callable[[object], bytes]:
    """The serializer of a callback that was made from these bytes."""
    return lambda _: saved


def _encodable(text: str) -> str:
    """`text` with any lone surrogate spelled out, so that it can be encoded."""
    return text.encode(errors="backslashreplace").decode()
