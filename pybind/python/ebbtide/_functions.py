"""CPU kernels from the function pointers of ctypes and Numba."""

import ctypes
import re
from typing import Any

from ebbtide._errors import InvalidArgumentError

# C's names for ctypes' type codes.
_TYPES = {
    "?": "_Bool",
    "b": "signed char",
    "B": "unsigned char",
    "h": "short",
    "H": "unsigned short",
    "i": "int",
    "I": "unsigned",
    "l": "long",
    "L": "unsigned long",
    "q": "long long",
    "Q": "unsigned long long",
    "f": "float",
    "d": "double",
    "P": "void *",
}


def _c_type(argtype: type[Any]) -> str:
    """C's spelling of the ctypes type of one parameter."""
    inner = getattr(argtype, "_type_", None)
    if issubclass(argtype, ctypes._Pointer):
        return _TYPES.get(getattr(inner, "_type_", ""), "void") + " *"
    if inner not in _TYPES:
        raise InvalidArgumentError(f"a kernel takes numbers and pointers, not {argtype.__name__}")
    return _TYPES[inner]


def describe(source: Any, packed: bool) -> tuple[str, int, str]:  # noqa: ANN401
    """The name and address of a ctypes function or Numba `cfunc`, and C code that calls it.

    A `packed` function takes its arguments as an array of addresses. The runtime calls such a
    function directly, so its C code is empty.
    """
    function = source if isinstance(source, ctypes._CFuncPtr) else getattr(source, "ctypes", None)  # type: ignore[attr-defined]
    if not isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        raise TypeError(
            "a kernel is source code, a ctypes function or a Numba cfunc, "
            f"not a {type(source).__name__}"
        )
    if not (address := ctypes.cast(function, ctypes.c_void_p).value):
        raise InvalidArgumentError("the function pointer is null")
    name = re.sub(r"[^A-Za-z0-9_]", "_", getattr(source, "__name__", "function"))
    argtypes = function.argtypes
    if packed:
        if argtypes is not None and len(argtypes) != 3:
            raise InvalidArgumentError("with params, a function takes (begin, end, args)")
        return name, address, ""
    if argtypes is None:
        raise InvalidArgumentError("set the function's argtypes, or give params")
    types = [_c_type(argtype) for argtype in argtypes]
    declared = ", ".join(f"{it} a{index}" for index, it in enumerate(types))
    passed = ", ".join(f"a{index}" for index in range(len(types)))
    call = f"((void (*)({', '.join(types)})){address:#x}ULL)({passed})"
    # The prefix keeps the name clear of C's keywords and library.
    return name, address, f"void call_{name}({declared}) {{ {call}; }}"
