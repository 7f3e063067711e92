//! What is known of an integer's value before the kernel runs.
//!
//! Note [Known ranges]: every load and store has a guard, unless its index's range lies within the
//! memory. So a range must hold every value that can occur, whatever the kernel's arguments are.
//! An operation that might wrap, or that has no rule here, gets its type's whole range.

use ebbtide_runtime_core::DType;

use crate::format::Kind;
use crate::ir::{Binary, Type, Unary};

/// The least and the greatest value, with the bits read as a signed number. A bool is 0 or 1. Both
/// ends fit in 64 bits, so their sums and products cannot overflow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Range {
    pub(crate) low: i128,
    pub(crate) high: i128,
}

impl Range {
    pub(crate) fn new(low: i128, high: i128) -> Self {
        Self { low, high }
    }

    pub(crate) fn whole(ty: Type) -> Self {
        let half = 1 << (ty.bits() - 1);
        if ty == Type::Bool { Self::new(0, 1) } else { Self::new(-half, half - 1) }
    }

    /// The values that a load from a memory of `element`s can give.
    pub(crate) fn of_element(element: DType) -> Self {
        match Kind::of(element) {
            Kind::Integer(integer) if integer.bits < 32 => Self::new(integer.min(), integer.max()),
            _ => Self::whole(Type::of(element)),
        }
    }

    pub(crate) fn is_within(self, low: i128, high: i128) -> bool {
        low <= self.low && self.high <= high
    }

    pub(crate) fn is_natural(self) -> bool {
        self.low >= 0
    }

    pub(crate) fn only_value(self) -> Option<i128> {
        (self.low == self.high).then_some(self.low)
    }

    pub(crate) fn join(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    /// This range if a value of `ty` can hold all of it, and otherwise the whole of `ty`.
    pub(crate) fn wrapped(self, ty: Type) -> Self {
        let whole = Self::whole(ty);
        if self.is_within(whole.low, whole.high) { self } else { whole }
    }

    /// The range of an operation on integers or bools, before it wraps, if there is a rule for it.
    pub(crate) fn of_unary(op: Unary, a: Self) -> Option<Self> {
        match op {
            Unary::Not => Some(Self::new(1 - a.high, 1 - a.low)),
            Unary::CountOnes | Unary::LeadingZeros => Some(Self::new(0, 32)),
            Unary::SignExtend => Some(a),
            Unary::Resize if a.is_natural() => Some(a),
            _ => None,
        }
    }

    /// Likewise, for two operands.
    pub(crate) fn of_binary(op: Binary, a: Self, b: Self) -> Option<Self> {
        let natural = a.is_natural() && b.is_natural();
        let shift = b.only_value().filter(|it| (0..64).contains(it));
        let decided = |always: bool, never: bool| Self::new(always.into(), (!never).into());
        let are_apart = a.high < b.low || b.high < a.low;
        Some(match op {
            Binary::Add => Self::new(a.low + b.low, a.high + b.high),
            Binary::Sub => Self::new(a.low - b.high, a.high - b.low),
            Binary::Mul => {
                let corners = [a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high];
                Self::new(corners.into_iter().min()?, corners.into_iter().max()?)
            }
            Binary::Div if natural => Self::new(a.low / b.high.max(1), a.high / b.low.max(1)),
            Binary::Rem if natural => Self::new(0, a.high.min(b.high.max(1) - 1)),
            Binary::Rem if b.low > 0 => Self::new(0, b.high - 1),
            Binary::And if natural => Self::new(0, a.high.min(b.high)),
            Binary::And if a.is_natural() => Self::new(0, a.high),
            Binary::And if b.is_natural() => Self::new(0, b.high),
            Binary::Or | Binary::Xor if natural => {
                let past = (a.high.max(b.high) as u128 + 1).next_power_of_two();
                Self::new(0, past as i128 - 1)
            }
            Binary::ShiftLeft => Self::new(a.low << shift?, a.high << shift?),
            Binary::ShiftRight if a.is_natural() => Self::new(a.low >> shift?, a.high >> shift?),
            Binary::SignedShiftRight => Self::new(a.low >> shift?, a.high >> shift?),
            Binary::Equal => decided(false, are_apart),
            Binary::NotEqual => decided(are_apart, false),
            Binary::Less | Binary::LessEqual if !natural => return None,
            Binary::Less | Binary::SignedLess => decided(a.high < b.low, a.low >= b.high),
            Binary::LessEqual | Binary::SignedLessEqual => decided(a.high <= b.low, a.low > b.high),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fold;

    #[test]
    fn a_range_holds_every_result_of_its_operands() {
        use Binary::*;
        let ops = [Add, Sub, Mul, Div, Rem, And, Or, Xor, ShiftLeft, ShiftRight, SignedShiftRight];
        let comparisons = [Equal, NotEqual, Less, LessEqual, SignedLess, SignedLessEqual];
        for ty in [Type::I32, Type::I64] {
            let Range { low, high } = Range::whole(ty);
            let points = [low, low + 1, -9, -1, 0, 1, 2, 7, 8, 31, high / 2 + 1, high];
            let spans = (0..points.len()).flat_map(|i| (i..points.len()).map(move |j| (i, j)));
            let spans: Vec<_> = spans.map(|(i, j)| &points[i..=j]).collect();
            let pairs = spans.iter().flat_map(|a| spans.iter().map(move |b| (*a, *b)));
            let hull = |span: &[i128]| Range::new(span[0], span[span.len() - 1]);
            for (a, b) in pairs {
                for op in ops.into_iter().chain(comparisons) {
                    let Some(range) = Range::of_binary(op, hull(a), hull(b)) else { continue };
                    let range = range.wrapped(ty);
                    for (&x, &y) in a.iter().flat_map(|x| b.iter().map(move |y| (x, y))) {
                        let bits = fold::binary(op, ty, x as u64 & ty.mask(), y as u64 & ty.mask());
                        let Some(result) = bits.map(|it| i128::from(ty.signed(it))) else {
                            continue;
                        };
                        let is_held = (range.low..=range.high).contains(&result);
                        assert!(is_held, "{op:?} of {x} and {y} is {result}, not in {range:?}");
                    }
                }
            }
        }
    }
}
