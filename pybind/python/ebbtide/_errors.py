"""The exceptions. Each also derives from the built-in one that a program would expect."""

from collections.abc import Callable

from ebbtide._calls import Call


class Error(Exception):
    """The base of Ebbtide's exceptions."""

    __module__ = "ebbtide"


class InvalidArgumentError(Error, ValueError, RuntimeError):
    """A wrong shape, dtype or setting, a deleted array, or a size past a stated limit."""

    __module__ = "ebbtide"


class CompileError(InvalidArgumentError):
    """A kernel's source or a module was rejected. The message has the compiler's log."""

    __module__ = "ebbtide"


class UnsupportedError(Error, NotImplementedError):
    """The backend cannot do what was asked, whatever the arguments."""

    __module__ = "ebbtide"


class UnavailableError(Error, RuntimeError):
    """A backend or a compiler cannot be had on this machine."""

    __module__ = "ebbtide"


class OutOfMemoryError(Error, MemoryError):
    """An allocation found no room, even after all that could be reclaimed had been."""

    __module__ = "ebbtide"


class WaitTimeoutError(Error, TimeoutError):
    """A wait ran out of time. The work goes on."""

    __module__ = "ebbtide"


class DeadlockError(Error, RuntimeError):
    """A callback waits for work that cannot finish until it returns."""

    __module__ = "ebbtide"


class ClosedError(Error, RuntimeError):
    """The client has been closed, or was inherited through a fork."""

    __module__ = "ebbtide"


class ExecutionError(Error, RuntimeError):
    """Queued work failed. If it was a callback, its exception is the `__cause__`."""

    __module__ = "ebbtide"


class DeviceLostError(ExecutionError):
    """The device stopped answering."""

    __module__ = "ebbtide"


class ClusterError(ExecutionError):
    """Another process of the job has failed, has left, or has made a different call."""

    __module__ = "ebbtide"


_CLASSES: dict[str, type[Error]] = {
    "InvalidArgument": InvalidArgumentError,
    "InvalidSetting": InvalidArgumentError,
    "LimitExceeded": InvalidArgumentError,
    "Compile": CompileError,
    "Unsupported": UnsupportedError,
    "Unavailable": UnavailableError,
    "OutOfMemory": OutOfMemoryError,
    "Timeout": WaitTimeoutError,
    "WouldDeadlock": DeadlockError,
    "Closed": ClosedError,
    "Forked": ClosedError,
    "DeviceLost": DeviceLostError,
    "Cluster": ClusterError,
}


def make(kind: str, message: str, failed: Callable[[], Call | None] | None) -> Error:
    """The exception for one of the runtime's errors.

    `kind` is the name of its `ErrorKind`. If a callback caused it, `failed` is a weak reference to
    that call, whose exception becomes the `__cause__`.
    """
    error = _CLASSES.get(kind, ExecutionError)(message)
    if failed and (call := failed()):
        error.__cause__ = call.observe()
    return error
