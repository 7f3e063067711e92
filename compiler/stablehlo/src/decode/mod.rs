//! Turns a parsed file into the IR. It checks only what the IR could not otherwise hold, and leaves
//! the rest to `verify`.

mod attributes;
mod body;
mod compound;
mod entries;
mod fields;
mod layouts;
mod locations;
mod ops;
mod types;

use std::collections::HashMap;
use std::sync::Arc;

use body::Body;
use entries::{Entries, abridged};
use fields::Fields;
use layouts::{Layout, layout};
use types::AnyType;

use crate::bytecode::{File, RawOperation, Tables};
use crate::error::{ensure, error};
use crate::limits::Budget;
use crate::{Function, FunctionId, Module, Port, Result, Type};

/// Each function's name, with its index if it has a body.
type Symbols = HashMap<Arc<str>, Option<FunctionId>>;

fn layout_of<'a>(tables: &Tables<'a>, operation: &RawOperation) -> Option<Layout<'a>> {
    let name = tables.op_names[operation.name];
    layout(name.dialect, name.name)
}

/// An operation's name in the file, with its dialect.
fn full_name(tables: &Tables<'_>, operation: &RawOperation) -> String {
    let name = tables.op_names[operation.name];
    format!("{}.{}", abridged(name.dialect), abridged(name.name))
}

pub(crate) fn module(file: File<'_>) -> Result<Module> {
    let File { size, version, tables, operations } = file;
    let mut entries = Entries::new(&tables, Budget::for_file(size));
    let mut module = Module { version, ..Module::default() };

    // MLIR puts a module around the outermost operations, unless they are one already.
    let mut members = &operations[..];
    if let [only] = members
        && let Some(layout @ Layout { op: "module", .. }) = layout_of(&tables, only)
    {
        let mut fields = Fields::new(&mut entries, only, layout)?;
        module.name = fields.optional("sym_name").map(|it| fields.text(it)).transpose()?;
        module.attributes = fields.others;
        let [region] = &only.regions[..] else {
            return Err(error!(Invalid, "the module does not have one body"));
        };
        members = &region.operations;
    }

    // A function may call one that comes after it, so all signatures are read first.
    let mut symbols = Symbols::new();
    let mut definitions = Vec::new();
    for member in members {
        let Some(function) = declaration(&mut entries, member)? else { continue };
        let has_body = member.regions.iter().any(|region| !region.operations.is_empty());
        let name = &function.name;
        let is_new =
            symbols.insert(name.clone(), has_body.then_some(FunctionId(definitions.len())));
        ensure!(is_new.is_none(), Invalid, "two functions are called @{name:.80}");
        ensure!(has_body || &**name != "main", Invalid, "the function @main has no body");
        if has_body {
            definitions.push((function, member));
        }
    }
    for (mut function, member) in definitions {
        Body::new(&mut entries, &symbols, &function.name, version)
            .decode(member)
            .map(|(body, types)| {
                function.body = body;
                function.types = types;
            })
            .map_err(|error| error.at(&function.location))?;
        module.functions.push(function);
    }
    Ok(module)
}

/// Reads a member of the module as a function with no body yet, unless it can be left out.
fn declaration(entries: &mut Entries<'_>, member: &RawOperation) -> Result<Option<Function>> {
    let tables = entries.tables;
    let location = entries.location(member.location)?;
    let function = match layout_of(tables, member) {
        Some(Layout { op: "hint", .. }) => return Ok(None),
        Some(layout @ Layout { op: "func", .. }) => {
            Fields::new(entries, member, layout).and_then(signature)
        }
        _ => Err(error!(Unsupported, "it is not supported outside a function")),
    };
    match function {
        Ok(function) => Ok(Some(Function { location, ..function })),
        Err(error) => Err(error.about(full_name(tables, member)).at(&location)),
    }
}

fn signature(mut fields: Fields<'_, '_>) -> Result<Function> {
    let name = fields.text(fields.get("sym_name")?)?;
    let field = fields.get("function_type")?;
    let Some(AnyType::Function(signature)) = fields.held_type(field)? else {
        return Err(fields.mismatch(field, "the type of a function"));
    };
    let parameters = ports(&mut fields, "arg_attrs", &signature.parameters)?;
    let results = ports(&mut fields, "res_attrs", &signature.results)?;
    Ok(Function { name, parameters, results, ..Function::default() })
}

/// Joins types with the list of their attributes, which is empty if none has any.
fn ports(fields: &mut Fields<'_, '_>, list: &str, types: &[Type]) -> Result<Vec<Port>> {
    let dictionaries = fields.elements(list)?;
    ensure!(
        dictionaries.is_empty() || dictionaries.len() == types.len(),
        Invalid,
        "its {list} has {} entries for {} values",
        dictionaries.len(),
        types.len()
    );
    let mut ports = Vec::with_capacity(types.len());
    for (index, ty) in types.iter().enumerate() {
        let attributes = dictionaries.get(index).map(|&it| fields.dictionary(it)).transpose()?;
        ports.push(Port { ty: ty.clone(), attributes: attributes.unwrap_or_default() });
    }
    Ok(ports)
}
