"""The Python side of host callbacks, both those of `Stream.call` and those of executables.

Results and exceptions are kept in these objects and not in Rust's, so that the cycle collector can
see what they refer to. `unobserved`, below, is always the client's set of the calls that have
failed and whose exception nobody has seen yet.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Literal

import numpy as np


class Call:
    """One call of a callback, and then its result or exception.

    The runtime holds it until it has run, and its `Future` for as long as that lives.
    """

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
        """Runs the function, once. Returns None, or a description of its exception."""
        function, args, kwargs = self._work.pop()
        try:
            self.result = function(*args, **kwargs)
        except BaseException as exception:
            self._exception = exception
            # The future may have been dropped, so the client keeps this call for `synchronize`.
            self._unobserved.add(self)
            with contextlib.suppress(Exception):
                return _encodable(f"{type(exception).__name__}: {exception}")
            return type(exception).__name__
        return None

    def observe(self) -> BaseException | None:
        """Returns the call's exception, which the client then need not keep any longer."""
        self._unobserved.discard(self)
        return self._exception


class FailureKeeper:
    """Takes a failed call out of the client's set when the runtime lets go of this object.

    The runtime holds it for as long as `synchronize` may report the failure. It refers to the call
    only weakly.
    """

    __slots__ = ("_call",)

    def __init__(self, call: Callable[[], Call | None]) -> None:
        self._call = call

    def __del__(self) -> None:
        if call := self._call():
            call.observe()


class Binding:
    """One callback of a loaded executable: its function, how that is called, and its serializer."""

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
        # The latest call that failed. It is kept so that every output of that execution can name
        # the exception as its cause, and not only the first output that is read.
        self.last_failure: Call | None = None

    def prepare(self, replica: int, partition: int, operands: list[object]) -> Call:
        """The `Call` for one execution. Its result is a list of arrays, with None for a token."""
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
        # Converting may run the program's code too. It is done inside the call, so that an
        # exception from it also becomes the cause of the execution's failure.
        return [None if it is None else np.asanyarray(it) for it in returned]

    def serialize(self) -> bytes:
        """The bytes that the serializer makes of the function."""
        saved = self._serializer and self._serializer(self._function)
        if not isinstance(saved, bytes):
            raise TypeError(f"a serializer returns bytes, not {type(saved).__name__}")
        return saved


def serialized_as(saved: bytes) -> Callable[[object], bytes]:
    """The serializer for a callback that was deserialized from `saved`. It gives the same bytes."""
    return lambda _: saved


def _encodable(text: str) -> str:
    """`text` with any lone surrogate spelled out, so that it can be encoded."""
    return text.encode(errors="backslashreplace").decode()
