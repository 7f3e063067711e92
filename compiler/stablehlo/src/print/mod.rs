//! Prints a module for people to read, whether or not it is valid. MLIR cannot parse this text.

mod constants;
mod fields;

use std::fmt::{self, Display, Formatter};

use crate::{Attributes, Function, Module, Operation, Port, Region, Value};

/// Shows items with commas between them.
fn separated(items: impl Iterator<Item: Display> + Clone) -> impl Display {
    fmt::from_fn(move |f| {
        for (index, item) in items.clone().enumerate() {
            write!(f, "{}{item}", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    })
}

/// Shows attributes after a space, if there are any.
fn trailing(attributes: &Attributes) -> impl Display {
    fmt::from_fn(move |f| if attributes.0.is_empty() { Ok(()) } else { write!(f, " {attributes}") })
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl Display for Port {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.ty, trailing(&self.attributes))
    }
}

/// Shows one operation on each line. The alternate form, `{:#}`, adds where each came from.
impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("module")?;
        if let Some(name) = &self.name {
            write!(f, " @{}", name.escape_debug())?;
        }
        writeln!(f, "{}", trailing(&self.attributes))?;
        self.functions
            .iter()
            .try_for_each(|function| Printer { module: self, function }.function(f))
    }
}

struct Printer<'a> {
    module: &'a Module,
    function: &'a Function,
}

impl Printer<'_> {
    fn type_of(&self, value: Value) -> impl Display {
        fmt::from_fn(move |f| match self.function.types.get(value.0) {
            Some(ty) => ty.fmt(f),
            None => f.write_str("?"),
        })
    }

    fn function(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Function { name, parameters, results, body, .. } = self.function;
        let parameters = body.parameters.iter().zip(parameters);
        let parameters =
            parameters.map(|(value, port)| fmt::from_fn(move |f| write!(f, "{value}: {port}")));
        write!(f, "\nfunc @{}({})", name.escape_debug(), separated(parameters))?;
        writeln!(f, " -> ({}) {{", separated(results.iter()))?;
        self.body(f, body, 2)?;
        writeln!(f, "}}")
    }

    fn body(&self, f: &mut Formatter<'_>, region: &Region, indent: usize) -> fmt::Result {
        for operation in &region.operations {
            self.line(f, operation, indent)?;
            for inner in operation.op.regions() {
                let typed =
                    |&value| fmt::from_fn(move |f| write!(f, "{value}: {}", self.type_of(value)));
                writeln!(
                    f,
                    "{:indent$}  ({}) {{",
                    "",
                    separated(inner.parameters.iter().map(typed))
                )?;
                self.body(f, inner, indent + 4)?;
                writeln!(f, "{:indent$}  }}", "")?;
            }
        }
        let space = if region.returned.is_empty() { "" } else { " " };
        writeln!(f, "{:indent$}return{space}{}", "", separated(region.returned.iter()))
    }

    fn line(&self, f: &mut Formatter<'_>, operation: &Operation, indent: usize) -> fmt::Result {
        let Operation { op, results, attributes, location } = operation;
        write!(f, "{:indent$}", "")?;
        if !results.is_empty() {
            write!(f, "{} = ", separated(results.iter()))?;
        }
        f.write_str(op.name())?;
        for callee in op.callees() {
            let name = self.module.functions.get(callee.0).map_or("?", |it| &it.name);
            write!(f, " @{}", name.escape_debug())?;
        }
        let operands = op.operands();
        if !operands.is_empty() {
            write!(f, " {}", separated(operands.iter()))?;
        }
        fields::show(f, op)?;
        write!(f, "{}", trailing(attributes))?;
        if !results.is_empty() {
            write!(f, " : {}", separated(results.iter().map(|&value| self.type_of(value))))?;
        }
        if f.alternate() && location.is_known() {
            write!(f, "  // {location}")?;
        }
        writeln!(f)
    }
}
