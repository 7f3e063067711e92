"""Prints the Python package's public API, one item a line."""

import inspect
from collections.abc import Iterator

import ebbtide
import ebbtide.jax

# What every class has, or what serves only the interpreter.
INCIDENTAL = {*vars(type("Plain", (), {})), "__annotations__", "__slots__", "__orig_bases__"}
INCIDENTAL |= {"__dataclass_fields__", "__dataclass_params__", "__getstate__", "__setstate__"}
INCIDENTAL |= {"__firstlineno__", "__static_attributes__", "__replace__", "__annotate_func__"}


def describe(name: str, value: object) -> str:
    try:
        return f"{name}{inspect.signature(value)}" if callable(value) else name
    except ValueError:
        return f"{name}(...)"


def items() -> Iterator[str]:
    for name in sorted(ebbtide.__all__):
        value = getattr(ebbtide, name)
        if not isinstance(value, type):
            yield describe(name, value)
            continue
        yield f"class {describe(name, value)}: {', '.join(it.__name__ for it in value.__bases__)}"
        for member in sorted(vars(value).keys() - INCIDENTAL):
            if member.endswith("__"):
                yield f"{name}.{member}"
            elif not member.startswith("_"):
                yield describe(f"{name}.{member}", getattr(value, member))
    for name in sorted(ebbtide.jax.__all__):
        yield describe(f"jax.{name}", getattr(ebbtide.jax, name))


print(*items(), sep="\n")
