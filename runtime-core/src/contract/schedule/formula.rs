//! Integer arithmetic over the scalars of an execution, and the bounds of its results.
//!
//! Note [Bounded formulas]: each integer of a graph has declared bounds, and each call's values are
//! checked against them. From those, [`Formula::bounds`] finds bounds for every intermediate
//! result. A graph is checked once against these. So whatever the values of a call are, no
//! arithmetic overflows or divides by zero, and no view leaves its value.

use std::fmt;

use smallvec::SmallVec;

use crate::contract::{DType, Result, Scalar};
use crate::wire::{Reader, Wire, Writer};
use crate::{ensure, error};

/// The least and the greatest value of an integer. It is part of a
/// [`Schedule`](crate::executable::Schedule), and may change with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// The least value.
    pub least: i64,
    /// The greatest value.
    pub most: i64,
}

impl fmt::Display for Bounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {} to {}", self.least, self.most)
    }
}

/// An operation on two integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operator {
    /// The sum.
    Add,
    /// The difference.
    Subtract,
    /// The product.
    Multiply,
    /// The quotient, rounded down. The divisor must be positive.
    Divide,
    /// The remainder of [`Divide`](Self::Divide), which is never negative.
    Remainder,
    /// The lesser of the two.
    Min,
    /// The greater of the two.
    Max,
}

impl Operator {
    /// Every operator. A stored graph has an operator's position here, so new ones go at the end.
    pub const ALL: &[Self] = &[
        Self::Add,
        Self::Subtract,
        Self::Multiply,
        Self::Divide,
        Self::Remainder,
        Self::Min,
        Self::Max,
    ];

    fn apply(self, left: i64, right: i64) -> Option<i64> {
        match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div_euclid(right),
            Self::Remainder => left.checked_rem_euclid(right),
            Self::Min => Some(left.min(right)),
            Self::Max => Some(left.max(right)),
        }
    }

    /// Bounds for the result. It fails if some operands within these bounds have no result.
    // Hidden because only `ebbtide-program` needs it, to check a graph.
    #[doc(hidden)]
    pub fn bounds(self, left: Bounds, right: Bounds) -> Result<Bounds> {
        ensure!(
            right.least > 0 || !matches!(self, Self::Divide | Self::Remainder),
            InvalidArgument,
            "a divisor must be positive, and this one runs {right}"
        );
        if self == Self::Remainder {
            return Ok(Bounds { least: 0, most: right.most - 1 });
        }
        // With one operand fixed, the other operators are monotonic in the other operand. So their
        // extremes lie at the corners.
        let mut bounds = Bounds { least: i64::MAX, most: i64::MIN };
        for a in [left.least, left.most] {
            for b in [right.least, right.most] {
                let corner = self.apply(a, b).ok_or_else(|| {
                    error!(LimitExceeded, "arithmetic on {a} and {b} may overflow 64 bits")
                })?;
                bounds.least = bounds.least.min(corner);
                bounds.most = bounds.most.max(corner);
            }
        }
        Ok(bounds)
    }
}

/// One term of a [`Formula`], with which it may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// Pushes this number.
    Constant(i64),
    /// Pushes the variable with this number. In a schedule, that is the index of a binding.
    Variable(usize),
    /// Replaces the last two numbers by their result.
    Apply(Operator),
}

/// An integer expression, as terms in postfix order. It is part of a
/// [`Schedule`](crate::executable::Schedule), and may change with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formula(pub Vec<Term>);

impl Formula {
    /// The formula that joins this one and `right` with `operator`.
    pub fn join(&self, operator: Operator, right: &Self) -> Self {
        Self([&self.0[..], &right.0, &[Term::Apply(operator)]].concat())
    }

    /// The formula that is `number`.
    pub fn constant(number: i64) -> Self {
        Self(vec![Term::Constant(number)])
    }

    /// The variable's number, if the formula is nothing but a variable.
    pub fn as_variable(&self) -> Option<usize> {
        match self.0[..] {
            [Term::Variable(variable)] => Some(variable),
            _ => None,
        }
    }

    /// Bounds for the formula's value, given those of each variable. It fails if the terms are no
    /// expression, or if some values of the variables would have no result.
    pub fn bounds(&self, variable: impl Fn(usize) -> Result<Bounds>) -> Result<Bounds> {
        let malformed = || error!(InvalidArgument, "a formula's terms are no expression");
        let mut stack = Vec::new();
        for term in &self.0 {
            let bounds = match *term {
                Term::Constant(number) => Bounds { least: number, most: number },
                Term::Variable(number) => variable(number)?,
                Term::Apply(operator) => {
                    let right = stack.pop().ok_or_else(malformed)?;
                    operator.bounds(stack.pop().ok_or_else(malformed)?, right)?
                }
            };
            stack.push(bounds);
        }
        stack.pop().filter(|_| stack.is_empty()).ok_or_else(malformed)
    }

    /// The formula's value. It must have [`bounds`](Self::bounds) for these values of the
    /// variables. See Note [Bounded formulas].
    pub fn evaluate(&self, variable: impl Fn(usize) -> Scalar) -> i64 {
        const CHECKED: &str = "the formula's bounds have been checked";
        let mut stack = SmallVec::<[i64; 16]>::new();
        for term in &self.0 {
            let value = match *term {
                Term::Constant(number) => Some(number),
                Term::Variable(number) => integer_of(variable(number)).map(|it| it as i64),
                Term::Apply(operator) => {
                    let right = stack.pop().expect(CHECKED);
                    operator.apply(stack.pop().expect(CHECKED), right)
                }
            };
            stack.push(value.expect(CHECKED));
        }
        stack[0]
    }
}

impl Wire for Term {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Constant(number) => out.tag(0).put(&number.cast_unsigned()),
            Self::Variable(variable) => out.tag(1).put(variable),
            Self::Apply(operator) => out.tag(2).tag(*operator as u64),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let operators = Operator::ALL;
        Ok(match input.tag("kind of term", 3)? {
            0 => Self::Constant(input.get::<u64>()?.cast_signed()),
            1 => Self::Variable(input.get()?),
            _ => Self::Apply(operators[input.tag("operator", operators.len() as u64)? as usize]),
        })
    }
}

impl Wire for Formula {
    fn write(&self, out: &mut Writer) {
        out.put(&self.0);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        input.get().map(Self)
    }
}

/// Defines the conversions between scalars and integers, for each integer dtype.
macro_rules! integers {
    ($($dtype:ident $type:ty),*) => {
        /// The value of `scalar`, if its dtype is a standard integer type.
        pub fn integer_of(scalar: Scalar) -> Option<i128> {
            match scalar.dtype() {
                $(DType::$dtype => {
                    Some(<$type>::from_ne_bytes(scalar.bytes().try_into().ok()?).into())
                })*
                _ => None,
            }
        }

        /// `number` as a scalar of `dtype`, if that is a standard integer type that can hold it.
        pub fn scalar_of(number: i64, dtype: DType) -> Option<Scalar> {
            match dtype {
                $(DType::$dtype => <$type>::try_from(i128::from(number)).ok().map(Scalar::new),)*
                _ => None,
            }
        }
    };
}

integers!(I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_result_lies_within_the_bounds_of_its_operator() {
        let ranges = (-4..=4).flat_map(|least| (least..=4).map(move |most| Bounds { least, most }));
        for &operator in Operator::ALL {
            for left in ranges.clone() {
                for right in ranges.clone() {
                    let Ok(bounds) = operator.bounds(left, right) else {
                        assert!(right.least <= 0);
                        continue;
                    };
                    for a in left.least..=left.most {
                        let results = (right.least..=right.most).map(|b| operator.apply(a, b));
                        let within = |it: i64| (bounds.least..=bounds.most).contains(&it);
                        assert!({ results }.all(|it| it.is_some_and(within)));
                    }
                }
            }
        }
    }
}
