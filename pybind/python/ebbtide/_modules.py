"""Getting StableHLO modules and their callbacks out of the objects that JAX makes.

Nothing here imports jax, and only converting a module needs jaxlib.
"""

import dataclasses
import importlib
import itertools
import re
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

from ebbtide._errors import CompileError, UnavailableError

# A module's code, and then its numbers of replicas and of partitions. A number is None unless it is
# known from somewhere other than the code.
Module = tuple[bytes, int | None, int | None]

# The limit on the nesting of brackets in text that jaxlib converts, since its parser recurses.
_MOST_NESTING = 200


def read(program: Any) -> Module:  # noqa: ANN401
    """The module of text, bytecode, a `jax.export` result or a lowered function."""
    if isinstance(program, str):
        return program.encode(errors="replace"), None, None
    if isinstance(program, bytes | bytearray | memoryview):
        return bytes(program), None, None
    if hasattr(program, "mlir_module_serialized"):
        return bytes(program.mlir_module_serialized), None, int(program.nr_devices)
    if hasattr(program, "compiler_ir"):
        return read(program.as_text("stablehlo"))
    hint = "; give it function.lower(*args)" if hasattr(program, "lower") else ""
    raise TypeError(
        "a program is an ebbtide.Graph, StableHLO text or bytecode, a jax.export result or a "
        f"lowered function, not a {type(program).__name__}{hint}"
    )


def _jaxlib_bytecode(code: bytes, version: tuple[int, ...]) -> bytes:
    mlir = importlib.import_module("jaxlib._jax").mlir
    # The last argument allows the operations of Shardy, JAX's dialect for shardings.
    return bytes(mlir.serialize_portable_artifact(code, ".".join(map(str, version)), True))


def _nesting(text: bytes) -> int:
    """The greatest depth of brackets, outside strings and comments."""
    bare = re.sub(rb'"(?:[^"\\]++|\\.)*+"|//.*|->', b"", text)
    steps = (1 if it in b"([{<" else -1 for it in re.findall(rb"[][(){}<>]", bare))
    return max(itertools.accumulate(steps), default=0)


def read_as_bytecode(program: Any, version: tuple[int, ...]) -> Module:  # noqa: ANN401
    """Like `read`, for a native platform. jaxlib converts text, to `version` if it can."""
    if hasattr(program, "compiler_ir"):
        # With its locations, the compiler's errors can name the user's source line.
        program = program.as_text("stablehlo", debug_info=True)
    code, replicas, partitions = read(program)
    if code.startswith(b"ML\xefR"):
        return code, replicas, partitions
    if (depth := _nesting(code)) > _MOST_NESTING:
        raise CompileError(f"the module nests {depth} brackets; the limit is {_MOST_NESTING}")
    try:
        newest = importlib.import_module("jaxlib.mlir.dialects.stablehlo").get_current_version()
        version = min(version, tuple(map(int, newest.split("."))))
        return _jaxlib_bytecode(code, version), replicas, partitions
    except (ImportError, AttributeError, TypeError) as error:
        raise UnavailableError(
            f"a native platform reads StableHLO as bytecode, and jaxlib cannot convert this text "
            f"({error}); install ebbtide[jax], or give the bytecode of a jax.export result"
        ) from None
    except (RuntimeError, UnicodeError) as error:
        raise CompileError(f"the module's text is not valid StableHLO: {error}") from None


def callbacks(program: object) -> tuple[Callable[..., object], ...] | None:
    """The callbacks of a lowered function, in the order that its module numbers them."""
    lowering = getattr(program, "_lowering", None)
    found = getattr(lowering, "compile_args", {}).get("host_callbacks")
    if found is None or not all(map(callable, found)):
        return None
    return tuple(map(_without_tokens, found))


def _without_tokens(callback: Callable[..., Any]) -> Callable[..., object]:
    """Adapts one of JAX's callbacks, which returns the token that it was given, as None.

    Our callbacks return nothing for a token, so the adapter drops it.
    """
    return lambda *operands: [it for it in callback(*operands) if it is not None]


def advice_on_argument(value: object) -> str:
    """The advice that ends the error for an executable's argument that is not an `Array`."""
    is_flat = isinstance(value, list | tuple) and all(isinstance(it, Number) for it in value)
    is_record = dataclasses.is_dataclass(value)
    if is_record or (isinstance(value, list | tuple | Mapping) and not is_flat):
        return "pass each array by itself, as with *jax.tree.leaves(arguments)"
    return "use Client.put"


def rewrite(code: bytes, version: tuple[int, int, int]) -> Module | None:
    """The module `code`, rewritten by jaxlib in an older `version` of StableHLO.

    Returns None if the module is not newer than that, or if jaxlib is missing or cannot do it.
    """
    written_for = re.match(rb"ML\xefR.StableHLO_v(\d+)\.(\d+)\.(\d+)", code, re.DOTALL)
    if written_for and tuple(map(int, written_for.groups())) <= version:
        return None
    try:
        older = _jaxlib_bytecode(code, version)
    except (ImportError, AttributeError, TypeError, RuntimeError):
        return None

    def declared(what: bytes) -> int | None:
        found = re.search(rb"mhlo\.num_%b\s*=\s*(\d{1,9})" % what, code)
        return int(found[1]) if found else None

    return older, declared(b"replicas"), declared(b"partitions")
