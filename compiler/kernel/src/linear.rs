//! Indices as sums of multiples of other values.
//!
//! Reshapes and tiles split an index by division and join it again by multiplication. Seen as a
//! sum, most of that cancels, which leaves loops that can be vectorised and ranges that need no
//! guards. An operation is taken apart only if its operands' ranges show that it does not wrap, so a
//! sum always equals its value exactly.

use std::collections::{BTreeMap, HashSet};

use ebbtide_runtime_core::DType;

use crate::body::Body;
use crate::ir::{Binary, Expr, Id, Instruction, Space, Type, Unary};
use crate::range::Range;
use crate::value::Value;

/// The most operations that are taken apart for one sum.
const MAX_STEPS: usize = 128;
/// With no greater factor than this, the bounds of a sum fit in 128 bits.
const MAX_FACTOR: i128 = 1 << 48;

/// A constant, plus a multiple of each of some values.
#[derive(Clone, Default)]
pub(crate) struct Sum {
    /// The factor of each value. None is zero.
    terms: BTreeMap<Id, i128>,
    pub(crate) constant: i128,
    /// Whether terms have cancelled or joined, so that the sum is simpler than its source.
    is_simpler: bool,
    steps: usize,
}

/// A quotient or a remainder, of a natural number and a constant.
#[derive(Clone, Copy, PartialEq)]
struct Division {
    dividend: Id,
    divisor: i128,
    is_quotient: bool,
}

impl Sum {
    fn add_term(&mut self, id: Id, factor: i128) {
        let total = self.terms.remove(&id).unwrap_or(0) + factor;
        self.is_simpler |= total.abs() < factor.abs() || total.signum() != factor.signum();
        self.terms.extend((total != 0).then_some((id, total)));
    }

    /// Returns `whole` and `rest`, where this sum is `whole * divisor + rest`.
    pub(crate) fn split(&self, divisor: i128) -> (Self, Self) {
        let mut whole = Self { constant: self.constant.div_euclid(divisor), ..Self::default() };
        let mut rest = Self { constant: self.constant.rem_euclid(divisor), ..Self::default() };
        for (&id, &factor) in &self.terms {
            match factor % divisor {
                0 => whole.terms.insert(id, factor / divisor),
                _ => rest.terms.insert(id, factor),
            };
        }
        (whole, rest)
    }

    pub(crate) fn is_constant(&self) -> bool {
        self.terms.is_empty()
    }
}

impl Body {
    pub(crate) fn sum_of(&self, id: Id) -> Sum {
        let mut sum = Sum::default();
        self.add_multiple(&mut sum, id, 1);
        while let Some((quotient, remainder, dividend)) = self.find_split(&sum) {
            sum.terms.remove(&quotient);
            let factor = sum.terms.remove(&remainder).unwrap_or(0);
            self.add_multiple(&mut sum, dividend, factor);
            sum.is_simpler = true;
        }
        sum
    }

    fn add_multiple(&self, sum: &mut Sum, id: Id, factor: i128) {
        let id = self.before_resizing(id);
        let (ty, expr) = self.definition(id);
        sum.steps += 1;
        let is_exact = |op, a, b| {
            Range::of_binary(op, self.range(a), self.range(b))
                .is_some_and(|it| it.wrapped(ty) == it)
        };
        let times = |b: Id| Some(factor * i128::from(ty.signed(self.bits(b)?)));
        match expr {
            Expr::Constant(bits) => sum.constant += factor * i128::from(ty.signed(bits)),
            _ if sum.steps > MAX_STEPS => sum.add_term(id, factor),
            Expr::Binary(op @ (Binary::Add | Binary::Sub), a, b) if is_exact(op, a, b) => {
                self.add_multiple(sum, a, factor);
                self.add_multiple(sum, b, if op == Binary::Add { factor } else { -factor });
            }
            Expr::Binary(Binary::Mul, a, b) if is_exact(Binary::Mul, a, b) => {
                match times(b).filter(|it| it.abs() <= MAX_FACTOR) {
                    Some(factor) => self.add_multiple(sum, a, factor),
                    None => sum.add_term(id, factor),
                }
            }
            _ => sum.add_term(id, factor),
        }
    }

    /// The same number, before any conversions that have only changed its width.
    fn before_resizing(&self, id: Id) -> Id {
        match self.definition(id).1 {
            Expr::Unary(Unary::Resize, it) if self.range(it).is_within(0, i32::MAX.into()) => {
                self.before_resizing(it)
            }
            _ => id,
        }
    }

    fn as_division(&self, id: Id) -> Option<Division> {
        let (ty, Expr::Binary(op, a, b)) = self.definition(id) else { return None };
        let constant = i128::from(ty.signed(self.bits(b)?));
        let (divisor, is_quotient) = match op {
            _ if constant < 1 || !self.range(a).is_natural() => return None,
            Binary::Div => (constant, true),
            Binary::Rem => (constant, false),
            Binary::ShiftRight if constant < 63 => (1 << constant, true),
            Binary::And if (constant + 1).count_ones() == 1 => (constant + 1, false),
            _ => return None,
        };
        Some(Division { dividend: self.before_resizing(a), divisor, is_quotient })
    }

    /// A quotient and a remainder in `sum` that add up to a multiple of their dividend, and that.
    fn find_split(&self, sum: &Sum) -> Option<(Id, Id, Id)> {
        let divisions = || sum.terms.keys().filter_map(|&id| Some((id, self.as_division(id)?)));
        divisions().filter(|(_, it)| !it.is_quotient).find_map(|(remainder, division)| {
            let (quotient, _) = divisions().find(|&(id, it)| {
                it == Division { is_quotient: true, ..division }
                    && sum.terms[&id] == sum.terms[&remainder] * division.divisor
            })?;
            Some((quotient, remainder, division.dividend))
        })
    }

    fn range_of_sum(&self, sum: &Sum) -> Range {
        sum.terms.iter().fold(Range::new(sum.constant, sum.constant), |total, (&id, &factor)| {
            let Range { low, high } = self.range(id);
            let [a, b] = [low * factor, high * factor];
            Range::new(total.low + a.min(b), total.high + a.max(b))
        })
    }

    /// Whether the value `id` may change with the value `source`.
    fn depends_on(&self, id: Id, source: Id) -> bool {
        let mut seen = HashSet::new();
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            if id < source || !seen.insert(id) {
                continue;
            }
            let (ty, expr) = self.definition(id);
            let is_variable =
                matches!(expr, Expr::Load(it) if self.memories[it.memory].space == Space::Variable);
            if id == source || is_variable {
                return true;
            }
            Instruction::Let(ty, expr).for_each_operand(|operand| pending.push(*operand));
        }
        false
    }
}

impl Value<'_> {
    /// The same index, with the terms that cancel left out, and with each quotient and remainder
    /// that add up to their dividend replaced by that.
    // Hidden because only `ebbtide-lower` needs it, to compare indices.
    #[doc(hidden)]
    pub fn simplified(self) -> Self {
        match self.sum() {
            Some(sum) if sum.is_simpler => self.equal_to(&sum).within(self.range()),
            _ => self,
        }
    }

    /// By how much this index grows when the [unknown index](crate::Builder::unknown_index)
    /// `variable` grows by one, if that is always the same.
    // Hidden because only `ebbtide-lower` needs it, to analyse what a formula reads.
    #[doc(hidden)]
    pub fn stride_along(self, variable: Self) -> Option<i64> {
        if variable.known_bits().is_some() {
            return Some(0);
        }
        let mut terms = self.sum()?.terms;
        let stride = terms.remove(&variable.id).unwrap_or(0);
        let body = self.builder.body();
        let is_linear = !terms.into_keys().any(|id| body.depends_on(id, variable.id));
        stride.try_into().ok().filter(|_| is_linear)
    }

    /// Returns `None` for a value that does not have the dtype of indices.
    pub(crate) fn sum(self) -> Option<Sum> {
        let is_index = self.dtype == self.builder.target().index_dtype();
        is_index.then(|| self.builder.body().sum_of(self.id))
    }

    /// Computes `sum` in this value's dtype. The older terms come first, since they are more likely
    /// to stay the same throughout a loop.
    pub(crate) fn equal_to(self, sum: &Sum) -> Self {
        let term = |(&id, &factor): (&Id, &i128)| {
            let is_wide = self.builder.body().definition(id).0 == Type::I64;
            let dtype = if is_wide { DType::I64 } else { DType::I32 };
            Self { id, dtype, ..self }.convert(self.dtype) * factor as i64
        };
        sum.terms.iter().map(term).fold(self.like(0), |total, it| total + it) + sum.constant as i64
    }

    /// Tells the builder that the value lies in `range`, for the rest of the innermost block.
    pub(crate) fn within(self, range: Range) -> Self {
        let own = self.range();
        let both = Range::new(own.low.max(range.low), own.high.min(range.high));
        self.builder.body().narrow(self.id, both);
        self
    }

    /// Returns `whole` and `rest`, where this natural index is `whole * divisor + rest`, if some of
    /// its terms are multiples of the constant `divisor` and the others are natural.
    pub(crate) fn without_multiples(self, divisor: Self) -> Option<(Self, Self)> {
        let own = self.range();
        let divisor = divisor.range().only_value().filter(|&it| it > 1 && own.high >= it)?;
        let (whole, rest) = self.sum().filter(|_| own.is_natural())?.split(divisor);
        let range = self.builder.body().range_of_sum(&rest);
        let fits = range.is_within(0, Range::whole(Type::of(self.dtype)).high);
        (fits && !whole.is_constant()).then(|| (self.equal_to(&whole), self.equal_to(&rest)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Builder, Launch, Target, fold};

    /// The value of `id` when the workgroup's index is `group`.
    fn run(body: &Body, id: Id, group: u64) -> u64 {
        let (ty, expr) = body.definition(id);
        let of = |id| run(body, id, group);
        let type_of = |id| body.definition(id).0;
        let bits = match expr {
            Expr::Constant(bits) => bits,
            Expr::GroupIndex => group,
            Expr::Unary(op, a) => fold::unary(op, type_of(a), ty, of(a)),
            Expr::Binary(op, a, b) => fold::binary(op, type_of(a), of(a), of(b)).unwrap(),
            Expr::Select(condition, a, b) => of(if of(condition) == 1 { a } else { b }),
            other => panic!("{other:?}"),
        };
        bits & ty.mask()
    }

    #[test]
    fn random_indices_keep_their_values_and_stay_within_their_ranges() {
        const GROUPS: u64 = 60;
        let mut random = fastrand::Rng::with_seed(1);
        for target in [Target::C, Target::SpirV].repeat(1500) {
            let builder = Builder::new(target, Launch::Groups { groups: GROUPS, threads: 1 });
            let ty = Type::of(target.index_dtype());
            let wrap = |number: i64| ty.signed(number as u64);
            let mut known = vec![(builder.group(), (0..GROUPS as i64).collect::<Vec<_>>())];
            for _ in 0..8 {
                let [(a, xs), (b, ys)] = [(); 2].map(|()| random.choice(&known).unwrap().clone());
                let n = random.choice([2, 3, 4, 6, 12, 1 << 30]).unwrap();
                let m = random.i64(-2..3);
                let each = |f: &dyn Fn(i64, i64) -> i64| {
                    xs.iter().zip(&ys).map(|(&x, &y)| wrap(f(x, y))).collect::<Vec<_>>()
                };
                let (value, numbers) = match random.u8(..6) {
                    0 => (a * n + b, each(&|x, y| x.wrapping_mul(n).wrapping_add(y))),
                    1 => (a - b + m, each(&|x, y| x.wrapping_sub(y).wrapping_add(m))),
                    2 => (a / n, each(&|x, _| x / n)),
                    3 => (a % n, each(&|x, _| x % n)),
                    4 => (a / n * n + b % n, each(&|x, y| (x / n * n).wrapping_add(y % n))),
                    _ => (a / n * m + a % n, each(&|x, _| x / n * m + x % n)),
                };
                let value = if random.bool() { value.simplified() } else { value };
                let range = value.range();
                for (group, &number) in (0..).zip(&numbers) {
                    assert_eq!(ty.signed(run(&builder.body(), value.id, group)), number);
                    assert!((range.low..=range.high).contains(&number.into()));
                }
                known.push((value, numbers));
            }
        }
    }

    #[test]
    fn an_index_that_is_split_and_joined_again_is_linear() {
        let builder = Builder::new(Target::C, Launch::Items(1));
        let [row, column] = [10, 24].map(|count| builder.unknown_index(count));
        let flat = row * 24 + column;
        let joined = (flat / 3 / 4 * 4 + flat / 3 % 4) * 3 + flat % 3;
        assert_eq!([row, column].map(|it| joined.stride_along(it)), [Some(24), Some(1)]);
        assert_eq!([row, column].map(|it| (flat / 12).stride_along(it)), [Some(2), None]);
        assert_eq!((joined - row * 24).simplified().number(), column.number());
    }
}
