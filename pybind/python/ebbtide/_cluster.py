"""The MPI calls behind a client's job, through mpi4py, and how a process of such a job ends.

A process that simply stopped would leave the others waiting for it for ever. So its clients leave
the job before MPI ends, and an uncaught exception aborts the whole job.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from types import ModuleType, TracebackType
from typing import Any, Protocol, cast

from ebbtide import _native
from ebbtide._errors import UnavailableError

_OPS = {"sum": "SUM", "product": "PROD", "min": "MIN", "max": "MAX"}
_FLOATS = {"float32": "FLOAT", "float64": "DOUBLE"}


class Membership(Protocol):
    def leave(self) -> _native.Future: ...
    def has_left(self) -> bool: ...


# The memberships of the clients that have to leave their jobs before MPI ends.
_members: set[Membership] = set()
# The MPI modules for which `_install_exit_handlers` has run.
_watched: set[ModuleType] = set()


def _abort(mpi: ModuleType) -> None:
    """Ends every process of the job, after flushing this one's output."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(1)


def _install_exit_handlers(mpi: ModuleType) -> None:
    """Makes the clients leave before MPI ends, and an uncaught exception abort the job."""
    if mpi in _watched:
        return
    _watched.add(mpi)
    previous = sys.excepthook
    process = os.getpid()

    def uncaught(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        try:
            previous(kind, error, at)
        finally:
            if os.getpid() == process and not (sys.flags.inspect or hasattr(sys, "ps1")):
                _abort(mpi)

    def leave(*_: object) -> None:
        try:
            # Every client starts to leave before any is waited for, since another process may be in
            # a collective of any one of them.
            for left in [member.leave() for member in _members.copy()]:
                left.result()
        except BaseException:
            # MPI must not end while one of our threads is inside it.
            _abort(mpi)
            raise

    sys.excepthook = uncaught
    atexit.register(leave)
    # The program may call `MPI.Finalize` itself. That first deletes the attributes of `COMM_SELF`,
    # while all of MPI still works, and so runs `leave` in time.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=leave), None)


class Link:
    """The exchanges that `cluster.rs` asks for, on a duplicate of the program's communicator.

    The duplicate keeps our messages apart from the program's. Any error of MPI on it ends the job.
    """

    def __init__(self, given: object) -> None:
        mpi: Any = sys.modules.get("mpi4py.MPI")
        if not isinstance(given, getattr(mpi, "Intracomm", ())) or not given:
            raise TypeError(f"a cluster is an intracommunicator of mpi4py, not {given!r}")
        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise UnavailableError("MPI is not running; initialise it before making a client")
        if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
            raise UnavailableError(
                "collectives run on the client's threads, so initialise MPI with THREAD_MULTIPLE"
            )
        _install_exit_handlers(mpi)
        communicator = cast(Any, given)
        self._mpi = mpi
        self._communicator = communicator.Dup()
        self._communicator.Set_errhandler(mpi.ERRORS_ARE_FATAL)
        self.place = (communicator.Get_rank(), communicator.Get_size())

    def joining(self, membership: Membership) -> None:
        """Remembers a new client's membership, and forgets those of clients that have left."""
        _members.difference_update([it for it in _members.copy() if it.has_left()])
        _members.add(membership)

    def all_gather(self, own: memoryview, everyones: memoryview) -> None:
        self._communicator.Allgather(own, everyones)

    def broadcast(self, data: memoryview, root: int) -> None:
        self._communicator.Bcast(data, root)

    def all_reduce(self, data: memoryview, dtype: str, op: str) -> None:
        mpi = self._mpi
        datatype = getattr(mpi, _FLOATS.get(dtype, f"{dtype.upper()}_T"))
        self._communicator.Allreduce(mpi.IN_PLACE, [data, datatype], getattr(mpi, _OPS[op]))

    def abort(self) -> None:
        _abort(self._mpi)

    def close(self) -> None:
        if not self._mpi.Is_finalized():
            self._communicator.Free()
