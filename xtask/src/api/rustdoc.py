"""Reads rustdoc's JSON, and prints its types as a program outside the workspace must write them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Json = Any
# Where an item is defined, through private modules too: its crate, its modules and its name.
Definition = tuple[str, ...]


class UnnameableError(Exception):
    """A type or trait has no public path, as that of a sealed trait has none."""


def variant(value: Json) -> tuple[str, Json]:
    """The name and the contents of one of rustdoc's enums."""
    if isinstance(value, str):
        return value, None
    [(name, contents)] = value.items()
    return name, contents


class Crate:
    """One crate's JSON."""

    def __init__(self, file: Path) -> None:
        self.json = json.loads(file.read_text(encoding="utf-8"))
        self.root = self.item(self.json["root"])

    def item(self, number: int) -> Json:
        """The item with this id, or None if it is hidden or belongs to another crate."""
        return self.json["index"].get(str(number))

    def items(self, numbers: list[int | None]) -> list[Json]:
        found = (self.item(number) for number in numbers if number is not None)
        return [item for item in found if item]

    def definition(self, number: int) -> Definition:
        entry = self.json["paths"].get(str(number))
        return tuple(entry["path"]) if entry else ("?", self.root["name"], str(number))

    def exports(self, module: Json, prefix: str) -> Iterator[tuple[str, int]]:
        """Every public path under a module, with the id of the item that it names."""
        for item in self.items(module["inner"]["module"]["items"]):
            name = item["name"]
            number = item["id"]
            if use := item["inner"].get("use"):
                if use["is_glob"]:
                    raise ValueError(f"{prefix} re-exports {use['source']}::*; name the items")
                name = use["name"]
                number = use["id"]
            yield f"{prefix}::{name}", number
            target = self.item(number)
            if target and "module" in target["inner"]:
                yield from self.exports(target, f"{prefix}::{name}")


@dataclass(frozen=True)
class Printer:
    """Prints the types, bounds and generics of one crate."""

    crate: Crate
    public_paths: dict[Definition, str]
    # What `Self` stands for.
    self_type: str = "Self"
    # The name to give a lifetime that the source leaves out.
    elided: str = "'_"

    def path(self, path: Json, constraints: tuple[str, ...] = ()) -> str:
        definition = self.crate.definition(path["id"])
        if definition[0] in ("core", "alloc", "std"):
            name = f"std::{definition[1]}::{definition[-1]}"
        elif definition in self.public_paths:
            name = self.public_paths[definition]
        else:
            raise UnnameableError(path["path"])
        return name + self.arguments(path["args"], constraints)

    def arguments(self, arguments: Json, constraints: tuple[str, ...] = ()) -> str:
        kind, inner = variant(arguments or {"angle_bracketed": {"args": [], "constraints": []}})
        if kind == "parenthesized":
            return self.call(inner["inputs"], inner["output"])
        texts = [self.argument(argument) for argument in inner["args"]]
        for constraint in inner["constraints"]:
            value = self.type(constraint["binding"]["equality"]["type"])
            texts.append(f"{constraint['name']} = {value}")
        return angled([*texts, *constraints])

    def argument(self, argument: Json) -> str:
        kind, inner = variant(argument)
        if kind == "lifetime":
            return self.lifetime(inner)
        return self.type(inner) if kind == "type" else str(inner["expr"])

    def call(self, inputs: list[Json], output: Json) -> str:
        """The part of `Fn(..) -> ..` or `fn(..) -> ..` that has its own elided lifetimes."""
        inner = replace(self, elided="'_")
        return f"({', '.join(map(inner.type, inputs))}){inner.output(output)}"

    def output(self, output: Json) -> str:
        return f" -> {self.type(output)}" if output else ""

    def lifetime(self, name: str | None) -> str:
        return self.elided if name is None or name == "'_" else name

    def type(self, value: Json) -> str:
        kind, inner = variant(value)
        match kind:
            case "resolved_path":
                return self.path(inner)
            case "generic":
                return self.self_type if inner == "Self" else str(inner)
            case "primitive":
                return "!" if inner == "never" else str(inner)
            case "tuple":
                return "(" + "".join(f"{self.type(part)}," for part in inner) + ")"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "raw_pointer":
                return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
            case "borrowed_ref":
                lifetime = f"{self.lifetime(inner['lifetime'])} ".removeprefix("'_ ")
                return f"&{lifetime}{'mut ' * inner['is_mutable']}{self.type(inner['type'])}"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                parts = [self.path(part["trait"]) for part in inner["traits"]]
                parts += [self.lifetime(inner["lifetime"])] if inner["lifetime"] else []
                return f"(dyn {' + '.join(parts)})"
            case "function_pointer":
                inputs = [parameter for _, parameter in inner["sig"]["inputs"]]
                call = self.call(inputs, inner["sig"]["output"])
                return f"{qualifiers(inner['header'])}fn{call}"
            case "qualified_path":
                return self.associated_type(inner)
        raise ValueError(f"rustdoc has a kind of type that this does not print: {kind}")

    def associated_type(self, inner: Json) -> str:
        owner = self.type(inner["self_type"])
        name = inner["name"] + self.arguments(inner["args"])
        # Rustdoc leaves out the trait's arguments where the source does.
        if owner.isidentifier():
            return f"{owner}::{name}"
        return f"<{owner} as {self.path(inner['trait'])}>::{name}"

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(map(self.bound, bounds))

    def bound(self, bound: Json) -> str:
        kind, inner = variant(bound)
        if kind == "outlives":
            return self.lifetime(inner)
        if kind == "use":
            return f"use<{', '.join(variant(captured)[1] for captured in inner)}>"
        lifetimes = angled([parameter["name"] for parameter in inner["generic_params"]])
        prefix = f"for{lifetimes} " if lifetimes else "?" * (inner["modifier"] == "maybe")
        return prefix + self.path(inner["trait"])

    def generics(self, generics: Json) -> "Generics":
        result = Generics()
        for parameter in generics["params"]:
            name = parameter["name"]
            kind, inner = variant(parameter["kind"])
            if kind == "lifetime":
                outlives = [f"{name}: {other}" for other in inner["outlives"]]
                result += Generics(lifetimes=(name,), clauses=tuple(outlives))
            elif kind == "const":
                result += Generics(declared=(f"const {name}: {self.type(inner['type'])}",))
            elif not inner["is_synthetic"]:
                bounds = self.bounds(inner["bounds"])
                result += Generics(declared=(f"{name}: {bounds}" if bounds else name,))
        for predicate in generics["where_predicates"]:
            inner = predicate["bound_predicate"]
            clause = f"{self.type(inner['type'])}: {self.bounds(inner['bounds'])}"
            result += Generics(clauses=(clause,))
        return result


@dataclass(frozen=True)
class Generics:
    """Generic parameters and their `where` clauses, as source text."""

    lifetimes: tuple[str, ...] = ()
    # Types and constants, with their bounds.
    declared: tuple[str, ...] = ()
    clauses: tuple[str, ...] = ()

    def __add__(self, other: "Generics") -> "Generics":
        return Generics(
            self.lifetimes + other.lifetimes,
            self.declared + other.declared,
            self.clauses + other.clauses,
        )

    @property
    def names(self) -> list[str]:
        return [text.removeprefix("const ").split(":")[0] for text in self.declared]

    @property
    def parameters(self) -> str:
        return angled([*self.lifetimes, *self.declared])

    @property
    def arguments(self) -> str:
        return angled([*self.lifetimes, *self.names])

    @property
    def turbofish(self) -> str:
        return f"::{angled(self.names)}" if self.names else ""

    @property
    def where(self) -> str:
        return f" where {', '.join(self.clauses)}" if self.clauses else ""


def angled(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


def qualifiers(header: Json) -> str:
    """What stands before `fn`."""
    text = "const " * header["is_const"] + "unsafe " * header["is_unsafe"]
    abi, _ = variant(header["abi"])
    return str(text if abi == "Rust" else f'{text}extern "{abi}" ')
