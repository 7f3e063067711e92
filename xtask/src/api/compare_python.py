"""Prints each way in which a listing of the Python API breaks an earlier one, and then fails.

The arguments are the two files that `list_python.py` wrote, the earlier one first.
"""

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

LINE = re.compile(r"(?:class )?(?P<name>[\w.]+)(?P<signature>\(.*\))?(?: -> .*|: (?P<bases>.*))?")


@dataclass(frozen=True)
class Parameter:
    """How a caller may give an argument."""

    position: int | None
    keyword: str | None
    default: str | None


def parameters(signature: str) -> dict[str, Parameter]:
    """A signature's parameters. One that only has a position is named after that."""
    function = ast.parse(f"def f{signature}: pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    arguments = function.args
    ordered = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(ordered) - len(arguments.defaults)) + arguments.defaults
    found = {}
    for position, (argument, default) in enumerate(zip(ordered, defaults, strict=True)):
        keyword = None if argument in arguments.posonlyargs else argument.arg
        text = ast.unparse(default) if default else None
        found[keyword or f"argument {position}"] = Parameter(position, keyword, text)
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        text = ast.unparse(default) if default else None
        found[argument.arg] = Parameter(None, argument.arg, text)
    for name, rest in (("*args", arguments.vararg), ("**kwargs", arguments.kwarg)):
        if rest:
            found[name] = Parameter(None, None, "empty")
    return found


def signature_breaks(old: str, new: str) -> Iterator[str]:
    if old == new or "(...)" in (old, new):
        return
    before = parameters(old)
    after = parameters(new)
    for name, was in before.items():
        now = after.get(name)
        if now is None:
            yield f"has lost its parameter {name}"
        elif was.position not in (None, now.position):
            yield f"has moved its parameter {name}"
        elif was.default not in (None, now.default):
            yield f"has changed the default of {name}"
    for name, now in after.items():
        if name not in before and now.default is None:
            yield f"has a new parameter {name} with no default"


def read(file: str) -> dict[str, re.Match[str]]:
    items = {}
    for line in Path(file).read_text(encoding="utf-8").splitlines():
        item = LINE.fullmatch(line)
        if item is None:
            raise ValueError(f"{file} has a line that names no item: {line}")
        items[item["name"]] = item
    return items


def breaks(old: re.Match[str], new: re.Match[str] | None) -> Iterator[str]:
    if new is None:
        yield "is gone"
        return
    if bool(old["signature"]) != bool(new["signature"]):
        yield "has changed between a function and an attribute"
    elif old["signature"]:
        yield from signature_breaks(old["signature"], new["signature"])
    for base in set((old["bases"] or "").split(", ")) - set((new["bases"] or "").split(", ")):
        yield f"no longer derives from {base}"


released, current = map(read, sys.argv[1:])
found = [
    f"{name} {how}" for name, old in released.items() for how in breaks(old, current.get(name))
]
sys.exit("\n".join(found) or 0)
