//! The methods of [`Graph`] that declare scalars, and add loops and branches.

use std::ops::RangeInclusive;

use ebbtide_runtime_core::ensure;
use ebbtide_runtime_core::executable::{Bounds, Formula};

use super::body::{Node, Variable};
use super::ranges::index_bounds;
use super::{Graph, Symbol, Value};
use crate::{DType, Result};

impl Graph {
    /// Declares the next scalar that each call gives: an integer within `range`.
    pub fn integer(&mut self, range: RangeInclusive<i64>) -> Result<Symbol> {
        let bounds = Bounds { least: *range.start(), most: *range.end() };
        ensure!(bounds.least <= bounds.most, InvalidArgument, "no integer runs {bounds}");
        Ok(self.declare_variable(Variable::Integer(bounds), Some(bounds)))
    }

    /// Declares the next scalar that each call gives: any value of `dtype`. It has no bounds, so it
    /// can only be passed to kernels as it is.
    pub fn scalar(&mut self, dtype: DType) -> Symbol {
        self.declare_variable(Variable::Typed(dtype), None)
    }

    /// Starts a loop, whose nodes up to the matching [`end`](Self::end) run `count` times. Returns
    /// its index, which counts from 0 and can be used only in those nodes.
    pub fn begin_repeat(&mut self, count: &Symbol) -> Symbol {
        // A count that has no bounds is reported when the graph is checked.
        let most = count.size_in(&self.identity).map_or(0, |(_, bounds)| bounds.most);
        let count = self.formula_of(count);
        let index = self.body.variables.len();
        let outer_values = self.body.storages.len();
        self.body.nodes.push(Node::Repeat { count, index, outer_values });
        self.declare_variable(Variable::Index, Some(index_bounds(most)))
    }

    /// Starts a loop, whose nodes up to the matching [`end`](Self::end) run for as long as `flag`
    /// is not zero. `flag` is a single bool or integer, and is read before each iteration.
    pub fn begin_while(&mut self, flag: &Value) {
        let flag = self.operand(flag);
        self.body.nodes.push(Node::While { flag, outer_values: self.body.storages.len() });
    }

    /// Starts a branch, and its case 0. An execution runs the case whose number is in `selector`,
    /// which is a single bool or integer. If there is no such case, it runs the last.
    pub fn begin_branch(&mut self, selector: &Value) {
        let selector = self.operand(selector);
        self.body.nodes.push(Node::Branch { selector });
    }

    /// Ends a case of the innermost branch, and starts the next.
    pub fn next_case(&mut self) {
        self.body.nodes.push(Node::NextCase);
    }

    /// Ends the innermost loop or branch.
    pub fn end(&mut self) {
        self.body.nodes.push(Node::End);
    }

    fn declare_variable(&mut self, variable: Variable, bounds: Option<Bounds>) -> Symbol {
        self.body.variables.push(variable);
        Symbol::variable(&self.identity, self.body.variables.len() - 1, bounds)
    }

    /// The formula to record for a symbol of the node that is about to be added. If the symbol is
    /// faulty, this notes the mistake.
    pub(super) fn formula_of(&mut self, symbol: &Symbol) -> Formula {
        symbol.formula_in(&self.identity).cloned().unwrap_or_else(|error| {
            let node = self.body.nodes.len();
            self.mistake.get_or_insert_with(|| error.within(format_args!("node {node}")));
            Formula::constant(0)
        })
    }
}
