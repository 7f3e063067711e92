"""An accelerator runtime: drop anything, on any thread, at any time.

Start with `Client`. `python -m ebbtide` lists what this machine has.
"""

import atexit
import contextlib
import contextvars  # noqa: F401
import os
from collections.abc import Iterator

# The native module calls into these modules, and into `contextvars`. They are imported here, since
# an import on first use could come while the interpreter is exiting, and then fail.
from ebbtide import _awaiting, _calls, _host, _modules, _native, _pickling, _plugins  # noqa: F401
from ebbtide._errors import (
    ClosedError,
    ClusterError,
    CompileError,
    DeadlockError,
    DeviceLostError,
    Error,
    ExecutionError,
    InvalidArgumentError,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
    WaitTimeoutError,
)
from ebbtide._libraries import LibraryArray, LibraryCall
from ebbtide._native import (
    Array,
    Client,
    CompileCache,
    CompileOptions,
    Device,
    Executable,
    Future,
    Graph,
    HostCallback,
    Kernel,
    LoadedExecutable,
    Memory,
    Recording,
    Source,
    Stream,
    Symbol,
    Timestamp,
    Topology,
    Value,
    ValueType,
    __version__,
    block_until_ready,
    collect_garbage,
    get_execution_stream_id,
    platforms,
    set_execution_stream_id,
)
from ebbtide._records import BlockMap, Execution, Frame, Limits, SlabMap, Traceback, Usage

__all__ = [
    "Array",
    "BlockMap",
    "Client",
    "ClosedError",
    "ClusterError",
    "CompileCache",
    "CompileError",
    "CompileOptions",
    "DeadlockError",
    "Device",
    "DeviceLostError",
    "Error",
    "Executable",
    "Execution",
    "ExecutionError",
    "Frame",
    "Future",
    "Graph",
    "HostCallback",
    "InvalidArgumentError",
    "Kernel",
    "LibraryArray",
    "LibraryCall",
    "Limits",
    "LoadedExecutable",
    "Memory",
    "OutOfMemoryError",
    "Recording",
    "SlabMap",
    "Source",
    "Stream",
    "Symbol",
    "Timestamp",
    "Topology",
    "Traceback",
    "UnavailableError",
    "UnsupportedError",
    "Usage",
    "Value",
    "ValueType",
    "WaitTimeoutError",
    "__version__",
    "block_until_ready",
    "collect_garbage",
    "execution_stream_id",
    "get_execution_stream_id",
    "platforms",
    "set_execution_stream_id",
]


@contextlib.contextmanager
def execution_stream_id(id: int) -> Iterator[None]:
    """Sets this thread's or task's execution stream id for a `with` block."""
    previous = get_execution_stream_id()
    set_execution_stream_id(id)
    try:
        yield
    finally:
        set_execution_stream_id(previous)


atexit.register(_native.before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.after_fork)
    os.register_at_fork(after_in_child=_pickling.forget_clients)
