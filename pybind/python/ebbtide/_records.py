"""The plain records that calls return."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, TracebackType
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from ebbtide._native import Array, Future


class Execution(NamedTuple):
    """The outputs and the future of an execution on one device.

    If the future fails, so do all the outputs.
    """

    outputs: tuple[Array, ...]
    future: Future


@dataclass(frozen=True, slots=True)
class Frame:
    """One call in a `Traceback`."""

    file_name: str
    function_name: str
    line_num: int

    def __str__(self) -> str:
        return f"{self.function_name} ({self.file_name}:{self.line_num})"


@dataclass(frozen=True, slots=True)
class Traceback:
    """Where an array or executable was made: up to 128 frames, innermost first."""

    frames: tuple[Frame, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.frames))

    def as_python_traceback(self) -> TracebackType | None:
        """The same calls for an exception's `with_traceback`, in frames that have no variables."""
        traceback = None
        for it in self.frames:
            code = _frame_template.__code__.replace(
                co_filename=it.file_name,
                co_name=it.function_name.rpartition(".")[2],
                co_qualname=it.function_name,
                co_firstlineno=it.line_num,
            )
            traceback = TracebackType(traceback, FunctionType(code, {})().gi_frame, -1, it.line_num)
        return traceback


def _frame_template() -> Iterator[None]:
    """A generator whose frame stands for a recorded call.

    A generator has a frame before it has run, and that frame leads to no other.
    """
    yield


@dataclass(frozen=True, slots=True)
class Usage:
    """One sample of a memory space, which holds from `seconds` into a recording until the next.

    The other fields are in bytes. `arrays` is the most that buffers held at once since the sample
    before. `live` is what was allocated, `pending` what had been dropped but could not be used
    again yet, and `cached` what was free and kept for reuse. Those three are 0 if the backend has
    no statistics.
    """

    seconds: float
    arrays: int
    live: int
    pending: int
    cached: int


@dataclass(frozen=True, slots=True)
class BlockMap:
    """One block of a `SlabMap`: its offset in the slab and its size, in bytes, and its state.

    A "live" block is allocated, or is garbage that a collector still has. A "pending" one has been
    freed, but unfinished work may still use it. A "free" one can go to any allocation.
    """

    offset: int
    size: int
    state: Literal["live", "pending", "free"]


@dataclass(frozen=True, slots=True)
class SlabMap:
    """One slab of `Memory.slabs`, with its size in bytes and its blocks, in order and with no gaps.

    `id` tells it from the space's other slabs, though a later slab may get the same number. Of a
    growable slab, only the pages that have memory are shown, as if they were adjacent.
    """

    id: int
    size: int
    blocks: tuple[BlockMap, ...]


@dataclass(frozen=True, slots=True)
class Limits:
    """What a device allows. A kernel, launch or array that passes one of these limits is refused.

    A field is None if the device has no such thing, or its backend cannot tell. A workgroup is what
    CUDA calls a block, and a subgroup what it calls a warp. A binding is an array or view that a
    kernel is given. `features` has those of "f16", "f64", "i64", "i64_atomics", "subgroups" and
    "subgroup_arithmetic" that kernels can use.
    """

    max_workgroup_size: tuple[int, int, int] | None
    max_workgroup_threads: int | None
    max_workgroup_count: tuple[int, int, int] | None
    max_shared_bytes: int | None
    subgroup_size: int | None
    max_bindings: int | None
    max_binding_bytes: int | None
    binding_alignment: int | None
    max_array_bytes: int
    array_alignment: int | None
    features: frozenset[str]


def traceback(frames: list[tuple[str, str, int]]) -> Traceback:
    """Makes a `Traceback` from the file, function and line of each frame."""
    return Traceback(tuple(Frame(*it) for it in frames))
