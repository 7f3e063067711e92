"""Prints a Rust program that uses the whole public API in the given files of rustdoc's JSON.

The program names every path, calls every function with arguments of its declared types, matches
every struct and enum, requires every trait implementation, and implements every trait twice: with
only its required items, and with all of them. It is compiled and never run. As long as it compiles
against later code, no path, signature or required method of that API has changed in a way that
breaks a user, whichever crate the item has moved to.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from rustdoc import (
    Crate,
    Definition,
    Generics,
    Json,
    Printer,
    UnnameableError,
    qualifiers,
    variant,
)

# A name for a reader of the compiler's errors, and what makes the text of its check.
Check = tuple[str, Callable[[], str]]

# No stable program can name these traits, or gains anything by requiring them.
INCIDENTAL_TRAITS = {"Drop", "Freeze", "StructuralPartialEq", "UnsafeUnpin"}


def is_non_exhaustive(item: Json) -> bool:
    return "non_exhaustive" in item["attrs"]


def call(printer: Printer, outer: Generics, path: str, function: Json) -> str:
    """A function with the signature of the one at `path`, which calls that one."""
    inputs = function["sig"]["inputs"]
    own = printer.generics(function["generics"])
    generics = outer + own
    types = [printer.type(parameter) for _, parameter in inputs]
    output = printer.output(function["sig"]["output"])
    # A free function has no `self` for its result to borrow from, so that lifetime needs a name.
    receiver = inputs[0][1].get("borrowed_ref") if inputs and inputs[0][0] == "self" else None
    if receiver and not receiver["lifetime"]:
        generics = Generics(lifetimes=("'this",)) + generics
        types[0] = types[0].replace("&", "&'this ", 1)
        output = replace(printer, elided="'this").output(function["sig"]["output"])
    names = [f"a{index}" for index in range(len(inputs))]
    parameters = ", ".join(f"{name}: {text}" for name, text in zip(names, types, strict=True))
    head = f"{qualifiers(function['header'])}fn f{generics.parameters}({parameters}){output}"
    return f"{head}{generics.where} {{ {path}{own.turbofish}({', '.join(names)}) }}"


def require(generics: Generics, clause: str) -> str:
    """Code that compiles only if `clause` holds wherever `generics` do."""
    needing = generics + Generics(clauses=(clause,))
    return (
        f"fn need{needing.parameters}(){needing.where} {{}} "
        f"fn f{generics.parameters}(){generics.where} {{ need{generics.turbofish}() }}"
    )


def same_type(generics: Generics, one: str, other: str) -> str:
    return f"fn f{generics.parameters}(it: *mut {one}) -> *mut {other}{generics.where} {{ it }}"


def other_name(printer: Printer, generics: Json, path: str, first_path: str) -> str:
    own = printer.generics(generics)
    return same_type(own, path + own.arguments, first_path + own.arguments)


def implied_bounds(printer: Printer, value: Json) -> Iterator[str]:
    """The bounds that a type needs of its parameters, which an alias or `impl` may leave out."""
    if isinstance(value, dict):
        if inner := value.get("qualified_path"):
            yield f"{printer.type(inner['self_type'])}: {printer.path(inner['trait'])}"
        item = printer.crate.item(value["id"]) if "id" in value else None
        if inner := item and (item["inner"].get("struct") or item["inner"].get("enum")):
            declared = printer.generics(inner["generics"]).declared
            yield from (text for text in declared if ":" in text)
        value = list(value.values())
    for part in value if isinstance(value, list) else []:
        yield from implied_bounds(printer, part)


def with_implied_bounds(printer: Printer, generics: Generics, value: Json) -> Generics:
    bounds = implied_bounds(printer, value)
    clauses = [text for text in bounds if text.split(":")[0] in generics.names]
    return generics + Generics(clauses=tuple(clauses))


def alias(printer: Printer, path: str, inner: Json) -> str:
    own = printer.generics(inner["generics"])
    own = with_implied_bounds(printer, own, inner["type"])
    return same_type(own, path + own.arguments, printer.type(inner["type"]))


def constant(printer: Printer, generics: Generics, path: str, value_type: Json) -> str:
    output = replace(printer, elided="'static").output(value_type)
    return f"fn f{generics.parameters}(){output}{generics.where} {{ const {{ {path} }} }}"


def arm(printer: Printer, path: str, item: Json, shape: Json) -> str:
    """A match arm for a struct or variant, which requires the type of each public field."""
    kind, inner = variant(shape)
    is_open = is_non_exhaustive(item)
    if inner is None:
        return f"{path}{' { .. }' * is_open} => {{}}"
    numbers = inner if kind == "tuple" else inner["fields"]
    fields = printer.crate.items(numbers)
    is_open |= len(fields) < len(numbers) or (kind != "tuple" and inner["has_stripped_fields"])
    parts = [f"{field['name']}: f{index}" for index, field in enumerate(fields)]
    pattern = f"{path} {{ {', '.join(parts + ['..'] * is_open)} }}"
    if kind == "tuple" and not is_open:
        pattern = f"{path}({', '.join(f'f{index}' for index in range(len(fields)))})"
    body = [
        f"let _: *mut {printer.type(field['inner']['struct_field'])} = f{index};"
        for index, field in enumerate(fields)
    ]
    return f"{pattern} => {{ {' '.join(body)} }}"


def take_apart(printer: Printer, path: str, item: Json) -> str:
    kind, inner = variant(item["inner"])
    own = printer.generics(inner["generics"])
    printer = replace(printer, self_type=path + own.arguments)
    if kind == "struct":
        arms = [arm(printer, path, item, inner["kind"])]
    else:
        arms = [
            arm(printer, f"{path}::{each['name']}", each, each["inner"]["variant"]["kind"])
            for each in printer.crate.items(inner["variants"])
        ]
        arms += ["_ => {}"] * (is_non_exhaustive(item) or inner["has_stripped_variants"])
    head = f"fn f{own.parameters}(mut it: {printer.self_type}){own.where}"
    return f"{head} {{ match {'&mut ' * bool(arms)}it {{ {' '.join(arms)} }} }}"


def within(printer: Printer, block: Json) -> tuple[Printer, Generics]:
    """The printer and the generics for the inside of an `impl` block."""
    self_type = replace(printer, elided="'it").type(block["for"])
    printer = replace(printer, self_type=self_type)
    generics = Generics(lifetimes=("'it",) * ("'it" in self_type))
    generics += printer.generics(block["generics"])
    # The block may leave out the bounds that its type implies.
    generics = with_implied_bounds(printer, generics, block["for"])
    outlives = [f"{name}: {each}" for name in generics.names for each in generics.lifetimes]
    generics += Generics(clauses=tuple(outlives))
    return printer, generics


def inherent_item(printer: Printer, block: Json, item: Json) -> str:
    printer, generics = within(printer, block)
    kind, inner = variant(item["inner"])
    path = f"<{printer.self_type}>::{item['name']}"
    if kind == "function":
        return call(printer, generics, path, inner)
    return constant(printer, generics, path, inner["type"])


def implements(printer: Printer, block: Json) -> str:
    printer, generics = within(printer, block)
    printer = replace(printer, elided="'static")
    constraints = []
    for item in printer.crate.items(block["items"]):
        inner = item["inner"].get("assoc_type")
        if inner and not inner["generics"]["params"] and is_nameable(printer, inner["type"]):
            constraints.append(f"{item['name']} = {printer.type(inner['type'])}")
    trait = printer.path(block["trait"], tuple(constraints))
    return require(generics, f"{printer.self_type}: {trait}")


def is_nameable(printer: Printer, value: Json) -> bool:
    try:
        printer.type(value)
    except UnnameableError:
        return False
    return True


def method(printer: Printer, name: str, function: Json) -> str:
    own = printer.generics(function["generics"])
    parameters = ", ".join(
        f"{'self' if label == 'self' else '_'}: {printer.type(parameter)}"
        for label, parameter in function["sig"]["inputs"]
    )
    head = f"{qualifiers(function['header'])}fn {name}{own.parameters}({parameters})"
    return f"{head}{printer.output(function['sig']['output'])}{own.where} {{ loop {{}} }}"


def implement(printer: Printer, path: str, trait: Json, *, provided_too: bool) -> str:
    """An implementation for a type of the user's, which is generic over the associated types."""
    own = printer.generics(trait["generics"])
    generics = own + Generics(declared=("Own",))
    lines = []
    for item in printer.crate.items(trait["items"]):
        name = item["name"]
        kind, inner = variant(item["inner"])
        if kind == "assoc_type":
            generics += Generics(declared=(f"Own{name}: {printer.bounds(inner['bounds'])}",))
            lifetimes = printer.generics(inner["generics"]).parameters
            lines.append(f"type {name}{lifetimes} = Own{name};")
        elif kind == "assoc_const" and (provided_too or inner["value"] is None):
            lines.append(f"const {name}: {printer.type(inner['type'])} = unimplemented!();")
        elif kind == "function" and (provided_too or not inner["has_body"]):
            lines.append(method(printer, name, inner))
    # Assuming the supertraits spares this program from implementing them.
    generics += Generics(clauses=(f"Self: {printer.bounds(trait['bounds'])}",))
    head = f"{'unsafe ' * trait['is_unsafe']}impl{generics.parameters} {path}{own.arguments}"
    user = f"User<({''.join(f'{name},' for name in generics.names)})>"
    body = "".join(f"\n    {line}" for line in lines)
    return f"struct User<T>(T); {head} for {user}{generics.where} {{{body}\n}}"


def use_trait(printer: Printer, path: str, trait: Json) -> str:
    """Requires the supertraits, and `dyn` if the trait allows it."""
    own = printer.generics(trait["generics"])
    bounds = printer.bounds(trait["bounds"])
    text = require(own + Generics(declared=(f"It: {path}{own.arguments}",)), f"It: {bounds}")
    items = printer.crate.items(trait["items"])
    if trait["is_dyn_compatible"] and not any("assoc_type" in item["inner"] for item in items):
        text += f" fn object{own.parameters}(_: &dyn {path}{own.arguments}){own.where} {{}}"
    return text


def impl_checks(printer: Printer, path: str, block: Json) -> Iterator[Check]:
    if block["trait"] is None:
        for item in printer.crate.items(block["items"]):
            yield f"{path}::{item['name']}", partial(inherent_item, printer, block, item)
        return
    trait = block["trait"]["path"]
    if not (block["blanket_impl"] or block["is_negative"] or trait in INCIDENTAL_TRAITS):
        yield f"impl {trait}, beside {path}", partial(implements, printer, block)


def item_checks(printer: Printer, path: str, first_path: str, item: Json) -> Iterator[Check]:
    """The checks of an item under one of its paths. Most are needed only under the first."""
    kind, inner = variant(item["inner"])
    if kind == "function":
        yield path, partial(call, printer, Generics(), path, inner)
    elif kind == "constant":
        yield path, partial(constant, printer, Generics(), path, inner["type"])
    elif kind == "type_alias":
        yield path, partial(alias, printer, path, inner)
    elif kind == "trait":
        yield path, partial(use_trait, printer, path, inner)
        for provided_too in (False, True):
            yield (
                f"impl {path}",
                partial(implement, printer, path, inner, provided_too=provided_too),
            )
    elif kind in ("struct", "enum") and path != first_path:
        yield path, partial(other_name, printer, inner["generics"], path, first_path)
    elif kind in ("struct", "enum"):
        yield path, partial(take_apart, printer, path, item)
    if path == first_path and kind in ("struct", "enum", "trait"):
        for block in printer.crate.items(inner.get("impls") or inner.get("implementations", [])):
            yield from impl_checks(printer, path, block["inner"]["impl"])


def lines(crates: list[Crate]) -> Iterator[str]:
    exports = [
        (crate, path, number)
        for crate in crates
        for path, number in crate.exports(crate.root, crate.root["name"])
    ]
    defined: dict[Definition, tuple[Crate, Json]] = {}
    public_paths: dict[Definition, str] = {}
    for crate, path, number in exports:
        if item := crate.item(number):
            defined.setdefault(crate.definition(number), (crate, item))
            public_paths.setdefault(crate.definition(number), path)

    printed = set()
    for crate, path, number in exports:
        yield f"use {path} as _;"
        definition = crate.definition(number)
        home, item = defined[definition]
        printer = Printer(home, public_paths)
        for name, make in item_checks(printer, path, public_paths[definition], item):
            try:
                line = f"const _: () = {{ {make()} }};"
            except UnnameableError as error:
                line = f"// Not checked: {name}, since a user cannot name {error}."
            if line not in printed:
                printed.add(line)
                yield line


print("// Generated by `cargo xtask api --freeze`. Never edit it: it stands for users' programs.")
print("#![allow(warnings, clippy::all)]")
print(*lines([Crate(Path(file)) for file in sys.argv[1:]]), sep="\n")
