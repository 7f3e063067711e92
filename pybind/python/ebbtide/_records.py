"""The plain records that calls return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ebbtide._native import Array, Future


class Execution(NamedTuple):
    """What an execution makes on one device. If its future fails, so do all its outputs."""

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


@dataclass(frozen=True, slots=True)
class Usage:
    """The bytes of one memory space, from some seconds into a recording until the next sample."""

    seconds: float
    arrays: int
    live: int
    pending: int
    cached: int


def traceback(frames: list[tuple[str, str, int]]) -> Traceback:
    """The record of what the native module has looked up."""
    return Traceback(tuple(Frame(*it) for it in frames))
