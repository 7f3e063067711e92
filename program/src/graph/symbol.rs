//! Scalars that are known only during an execution, and arithmetic on them.

use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::executable::{Bounds, Formula, Operator, Term};
use ebbtide_runtime_core::{ensure, error};

use super::ranges::{check_length, check_not_negative, not_an_integer};
use crate::Result;

/// A scalar of one [`Graph`](crate::Graph) that is known only during an execution: one that the
/// call gives, a loop's index, or integer arithmetic on those and on constants.
///
/// Arithmetic never fails. A symbol that could overflow, say, is reported where it is used.
#[derive(Clone)]
pub struct Symbol(Result<Expression>);

#[derive(Clone)]
struct Expression {
    /// The identity of the graph whose variables the formula has, if it has any.
    graph: Option<Arc<()>>,
    formula: Formula,
    /// `None` for a scalar that is not an integer with bounds.
    bounds: Option<Bounds>,
}

impl Expression {
    fn is_of(&self, graph: &Arc<()>) -> bool {
        self.graph.as_ref().is_none_or(|own| Arc::ptr_eq(own, graph))
    }

    fn bounds(&self) -> Result<Bounds> {
        self.bounds.ok_or_else(not_an_integer)
    }
}

impl Symbol {
    /// The symbol that is always `number`. It is faulty if that does not fit an `i64`.
    pub fn constant(number: i128) -> Self {
        let fitted = i64::try_from(number)
            .map_err(|_| error!(LimitExceeded, "{number} does not fit a symbol's 64 bits"));
        Self(fitted.map(|number| Expression {
            graph: None,
            formula: Formula::constant(number),
            bounds: Some(Bounds { least: number, most: number }),
        }))
    }

    pub(super) fn variable(graph: &Arc<()>, number: usize, bounds: Option<Bounds>) -> Self {
        let formula = Formula(vec![Term::Variable(number)]);
        Self(Ok(Expression { graph: Some(graph.clone()), formula, bounds }))
    }

    /// The result of `operator` on this symbol and `right`.
    pub fn apply(&self, operator: Operator, right: &Self) -> Self {
        let join = || {
            let left = self.expression()?;
            let right = right.expression()?;
            let graph = left.graph.clone().or_else(|| right.graph.clone());
            let one_graph = graph.as_ref().is_none_or(|graph| right.is_of(graph));
            ensure!(one_graph, InvalidArgument, "a symbol has scalars of two graphs");
            let bounds = operator.bounds(left.bounds()?, right.bounds()?)?;
            let formula = match graph {
                // The bounds of a remainder are not exact, so it is worked out.
                None if operator == Operator::Remainder => {
                    let number = left.bounds()?.least.rem_euclid(right.bounds()?.least);
                    return Self::constant(number.into()).0;
                }
                None => Formula::constant(bounds.least),
                Some(_) => left.formula.join(operator, &right.formula),
            };
            check_length(&formula)?;
            Ok(Expression { graph, formula, bounds: Some(bounds) })
        };
        Self(join())
    }

    fn expression(&self) -> Result<&Expression> {
        self.0.as_ref().map_err(Clone::clone)
    }

    /// The symbol's formula, for use in `graph`.
    pub(super) fn formula_in(&self, graph: &Arc<()>) -> Result<&Formula> {
        let expression = self.expression()?;
        ensure!(expression.is_of(graph), InvalidArgument, "it has a symbol of another graph");
        Ok(&expression.formula)
    }

    /// The symbol's formula and bounds, for use in `graph` as a count or a position.
    pub(super) fn size_in(&self, graph: &Arc<()>) -> Result<(&Formula, Bounds)> {
        Ok((self.formula_in(graph)?, check_not_negative(self.expression()?.bounds()?)?))
    }
}

impl fmt::Debug for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Ok(Expression { bounds: Some(bounds), .. }) => write!(f, "Symbol({bounds})"),
            Ok(_) => f.write_str("Symbol(without bounds)"),
            Err(error) => write!(f, "Symbol(faulty: {error})"),
        }
    }
}
