//! Scalars that are known only during an execution, and launch sizes that are made of them.

use std::{fmt, ops};

use ebbtide_runtime_core::executable::Operator;

/// A scalar of one [`Graph`](crate::Graph) that is known only during an execution: one that the
/// call gives, a loop's index, or integer arithmetic on those and on constants.
///
/// Integers have `+`, `-`, `*`, `/` and `%`, with the symbol on the left. Division rounds down, and
/// its divisor must be positive. Each result has bounds, which follow from those of its operands.
/// Arithmetic never fails: a symbol that could overflow 64 bits, or that has over 255 operands and
/// operators, is reported where it is used.
// This is a wrapper and not a re-export for the same reason as `Value`.
#[derive(Clone)]
pub struct Symbol(pub(super) ebbtide_program::Symbol);

impl Symbol {
    fn apply(&self, operator: Operator, right: impl Into<Self>) -> Self {
        Self(self.0.apply(operator, &right.into().0))
    }

    /// The lesser of this integer and `other`.
    pub fn min(&self, other: impl Into<Self>) -> Self {
        self.apply(Operator::Min, other)
    }

    /// The greater of this integer and `other`.
    pub fn max(&self, other: impl Into<Self>) -> Self {
        self.apply(Operator::Max, other)
    }

    /// The quotient, rounded up. It is the number of groups of `divisor` that hold this many items.
    pub fn div_ceil(&self, divisor: impl Into<Self>) -> Self {
        (self - 1) / divisor + 1
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $operator:ident),*) => {$(
        impl<R: Into<Symbol>> ops::$trait<R> for &Symbol {
            type Output = Symbol;

            fn $method(self, right: R) -> Symbol {
                self.apply(Operator::$operator, right)
            }
        }

        impl<R: Into<Symbol>> ops::$trait<R> for Symbol {
            type Output = Symbol;

            fn $method(self, right: R) -> Symbol {
                self.apply(Operator::$operator, right)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide, Rem rem Remainder);

macro_rules! constants {
    ($($type:ty)*) => {$(
        impl From<$type> for Symbol {
            fn from(number: $type) -> Self {
                Self(ebbtide_program::Symbol::constant(number as i128))
            }
        }
    )*};
}

constants!(i32 i64 u32 u64 usize);

impl From<&Self> for Symbol {
    fn from(symbol: &Self) -> Self {
        symbol.clone()
    }
}

impl fmt::Debug for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A [`Grid`](crate::Grid) whose counts are symbols, for
/// [`Graph::launch_sized`](crate::Graph::launch_sized). A symbol converts to a number of items.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum GraphGrid {
    /// This many items.
    Items(Symbol),
    /// This many workgroups along each axis.
    Groups([Symbol; 3]),
    /// A launch as CUDA describes it.
    Blocks {
        /// The blocks along each axis.
        grid: [Symbol; 3],
        /// The threads of a block along each axis.
        block: [u32; 3],
        /// The dynamic shared memory of a block.
        shared_bytes: u32,
    },
}

impl From<Symbol> for GraphGrid {
    fn from(items: Symbol) -> Self {
        Self::Items(items)
    }
}

impl From<&Symbol> for GraphGrid {
    fn from(items: &Symbol) -> Self {
        Self::Items(items.clone())
    }
}
