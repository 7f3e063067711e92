//! The rules for loops, branches, calls and tuples.

use super::rules::{Rules, expect_distinct_axes, expect_one_per_axis, scalar};
use crate::error::{ensure, error};
use crate::{CustomCall, Element, FunctionId, Region, Result, Type, Value};

/// The part of a type that a path through tuples leads to.
fn follow<'t>(mut ty: &'t Type, path: &[usize]) -> Option<&'t Type> {
    for &index in path {
        let Type::Tuple(elements) = ty else { return None };
        ty = elements.get(index)?;
    }
    Some(ty)
}

/// Checks that there are no layouts, or else an order of the axes of each type.
fn expect_layouts(layouts: &[Vec<usize>], types: &[&Type]) -> Result<()> {
    let count = layouts.len();
    let fits = count == 0 || count == types.len();
    ensure!(fits, Invalid, "it has {count} layouts for {} values", types.len());
    for (layout, ty) in layouts.iter().zip(types) {
        match ty.as_tensor() {
            Some(tensor) => {
                expect_one_per_axis(layout.len(), tensor, "axes in a layout")?;
                expect_distinct_axes(&[layout], tensor, "layouts")?;
            }
            None => ensure!(layout.is_empty(), Invalid, "it has a layout for a {ty}"),
        }
    }
    Ok(())
}

impl Rules<'_> {
    pub(super) fn while_loop(
        &self,
        inits: &[Value],
        condition: &Region,
        body: &Region,
    ) -> Result<()> {
        self.expect(&condition.parameters, self.types_of(inits), "condition parameter")?;
        self.expect(&condition.returned, [&scalar(Element::Bool)], "condition result")?;
        self.expect(&body.parameters, self.types_of(inits), "body parameter")?;
        self.expect(&body.returned, self.types_of(inits), "body result")?;
        self.expect_results(self.types_of(inits))
    }

    /// Checks branches that a scalar of the type `element` chooses among.
    pub(super) fn branches<'r>(
        &self,
        selector: Value,
        element: Element,
        branches: impl IntoIterator<Item = &'r Region>,
    ) -> Result<()> {
        self.expect(&[selector], [&scalar(element)], "operand")?;
        for branch in branches {
            self.expect(&branch.parameters, [], "branch parameter")?;
            self.expect(&branch.returned, self.types_of(&self.operation.results), "branch result")?;
        }
        Ok(())
    }

    pub(super) fn call(&self, callee: FunctionId, arguments: &[Value]) -> Result<()> {
        let callee = self.module.function(callee);
        self.expect(arguments, callee.parameters.iter().map(|port| &port.ty), "argument")?;
        self.expect_results(callee.results.iter().map(|port| &port.ty))
    }

    pub(super) fn custom_call(&self, call: &CustomCall) -> Result<()> {
        let operands: Vec<_> = self.types_of(&call.operands).collect();
        let results: Vec<_> = self.types_of(&self.operation.results).collect();
        expect_layouts(&call.operand_layouts, &operands)?;
        match results[..] {
            [Type::Tuple(elements)] => {
                expect_layouts(&call.result_layouts, &elements.iter().collect::<Vec<_>>())?;
            }
            _ => expect_layouts(&call.result_layouts, &results)?,
        }
        let output = match results[..] {
            [only] => only.clone(),
            _ => Type::Tuple(results.into_iter().cloned().collect()),
        };
        for alias in &call.aliases {
            let operand =
                operands.get(alias.operand).and_then(|ty| follow(ty, &alias.operand_path));
            // Comparing a huge tuple once for each alias would take quadratic time.
            let is_tuple = matches!(operand, Some(Type::Tuple(_)));
            ensure!(!is_tuple, Unsupported, "it aliases a whole tuple");
            ensure!(
                operand.is_some() && operand == follow(&output, &alias.result_path),
                Invalid,
                "its alias of operand {} does not join two values of one type",
                alias.operand
            );
        }
        Ok(())
    }

    pub(super) fn tuple_element(&self, tuple: Value, index: usize) -> Result<()> {
        let ty = self.function.type_of(tuple);
        let missing = || error!(Invalid, "a {ty} has no element {index}");
        self.expect_results([follow(ty, &[index]).ok_or_else(missing)?])
    }
}
