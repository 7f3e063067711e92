//! The methods of [`Graph`] that declare scalars, and add loops and branches.

use std::ops::RangeInclusive;

use ebbtide_runtime_core::ensure;

use super::{Graph, Symbol, Value};
use crate::{DType, Element, Result};

/// The most cases that a branch may have.
const MAX_CASES: usize = 1 << 16;

impl Graph {
    /// Declares the next scalar that each call gives: an integer within `range`. It can be a
    /// kernel's argument, a launch's size, a view's start or length, or a loop's count.
    pub fn integer(&mut self, range: RangeInclusive<i64>) -> Result<Symbol> {
        self.inner.integer(range).map(Symbol)
    }

    /// Declares the next scalar that each call gives: any value of `T`. It has no bounds, so it can
    /// only be passed to kernels as it is.
    pub fn scalar<T: Element>(&mut self) -> Symbol {
        self.scalar_of(T::DTYPE)
    }

    /// Like [`scalar`](Self::scalar), for a dtype known only at run time.
    pub fn scalar_of(&mut self, dtype: DType) -> Symbol {
        Symbol(self.inner.scalar(dtype))
    }

    /// Adds a loop that runs `count` times. `body` is called once, now, to add the loop's nodes. It
    /// is given the loop's index, which counts from 0.
    ///
    /// A temporary that is declared in the loop, and used only there, loses its contents between
    /// iterations. All other values keep theirs.
    pub fn repeat(
        &mut self,
        count: impl Into<Symbol>,
        body: impl FnOnce(&mut Self, &Symbol) -> Result<()>,
    ) -> Result<()> {
        let index = self.begin_repeat(&count.into());
        let built = body(self, &index);
        self.end();
        built
    }

    /// Adds a loop that runs for as long as `flag` is not zero. `flag` is a single bool or integer,
    /// and is read before each iteration. `body` is called once, now, to add the loop's nodes.
    ///
    /// If the client is closed meanwhile, the execution fails at its next reading of the flag.
    pub fn repeat_while(
        &mut self,
        flag: &Value,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.begin_while(flag);
        let built = body(self);
        self.end();
        built
    }

    /// Adds a branch with 1 to 65,536 `cases`. `case` is called now with each one's number, to add
    /// its nodes.
    ///
    /// An execution runs the case whose number is in `selector`, which is a single bool or integer.
    /// If there is no such case, it runs the last. So with two cases, case 1 stands for true.
    pub fn branch(
        &mut self,
        selector: &Value,
        cases: usize,
        mut case: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        self.begin_branch(selector, cases)?;
        let built = (0..cases).try_for_each(|number| {
            if number > 0 {
                self.next_case();
            }
            case(self, number)
        });
        self.end();
        built
    }
}

/// The halves of the methods above, for the Python binding. It cannot keep the graph borrowed while
/// Python code adds nodes.
#[doc(hidden)]
impl Graph {
    pub fn begin_repeat(&mut self, count: &Symbol) -> Symbol {
        Symbol(self.inner.begin_repeat(&count.0))
    }

    pub fn begin_while(&mut self, flag: &Value) {
        self.inner.begin_while(&flag.0);
    }

    pub fn begin_branch(&mut self, selector: &Value, cases: usize) -> Result<()> {
        ensure!(
            (1..=MAX_CASES).contains(&cases),
            InvalidArgument,
            "a branch has 1 to {MAX_CASES} cases, not {cases}"
        );
        self.inner.begin_branch(&selector.0);
        Ok(())
    }

    pub fn next_case(&mut self) {
        self.inner.next_case();
    }

    pub fn end(&mut self) {
        self.inner.end();
    }
}
