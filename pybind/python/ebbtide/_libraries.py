"""The Python side of `Client.library_call`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebbtide._calls import Call
from ebbtide._errors import InvalidArgumentError


@dataclass(frozen=True, slots=True)
class LibraryCall:
    """One launch of a kernel from `Client.library_call`.

    `device` is the id of its device, and `size` is what the launch was given. `stream` is where the
    function queues its work, and is valid only until it returns: a `CUstream` on CUDA, and a
    `VkCommandBuffer` on Vulkan. On the CPU it is 0, and the function does the work itself.
    """

    device: int
    stream: int
    size: int


@dataclass(frozen=True, slots=True)
class LibraryArray:
    """An array, as the function of a `Client.library_call` gets it.

    On the CPU and CUDA it is the `nbytes` at `address`, and ctypes takes it as a pointer. On Vulkan
    it has no address, and is the `nbytes` at `offset` in the `VkBuffer` `buffer`.
    """

    nbytes: int
    address: int | None
    buffer: int | None = None
    offset: int = 0

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        if self.address is None:
            raise TypeError("an array on Vulkan has no address; use its buffer and offset")
        return ctypes.c_void_p(self.address)


def number(data: bytes, dtype: np.dtype[Any]) -> object:
    """The Python number whose bytes, as a value of `dtype`, are `data`."""
    return np.frombuffer(data, dtype).item()


def _address_of(function: object) -> int | None:
    """The address of a ctypes function or a Numba `cfunc`, and None for any other callable."""
    pointer_type = ctypes._CFuncPtr  # type: ignore[attr-defined]
    pointer: Any = getattr(function, "ctypes", function)
    if not isinstance(pointer, pointer_type):
        return None
    takes_three = pointer.argtypes is None or len(pointer.argtypes) == 3
    if not takes_three or pointer.restype is not ctypes.c_int:
        raise InvalidArgumentError(
            "a C function for a library call is int f(void *stream, size_t size, void **args); "
            "call any other from a Python function"
        )
    if not (address := ctypes.cast(pointer, ctypes.c_void_p).value):
        raise InvalidArgumentError("the function pointer is null")
    return address


class Library:
    """The function of a library call. `unobserved` is the client's set of failed calls."""

    __slots__ = ("_function", "_unobserved", "address", "last_failure", "name")

    def __init__(
        self, function: Callable[..., object], name: str | None, unobserved: set[Call]
    ) -> None:
        self._function = function
        self._unobserved = unobserved
        self.address = _address_of(function)
        self.name = str(getattr(function, "__name__", "function")) if name is None else name
        # The latest call that failed. It is kept so that every array which that launch wrote can
        # name the exception as its cause, and not only the first that is read.
        self.last_failure: Call | None = None

    def prepare(self, device: int, stream: int, size: int, args: list[object]) -> Call:
        """The `Call` for one launch."""
        given = (LibraryCall(device, stream, size), *args)
        return Call(self._function, given, None, self._unobserved)
