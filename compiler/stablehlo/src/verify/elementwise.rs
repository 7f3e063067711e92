//! The rules for ops on single elements, and for random numbers.

use super::rules::{FLOAT, INEXACT, INTEGER, NUMBER, Rules, expect_kind, prefer_same_element};
use crate::ElementKind::{Bool, Complex, Float, Signed, Unsigned};
use crate::error::{ensure, error};
use crate::{BinaryOp, Distribution, Element, ElementKind, Result, RngAlgorithm, UnaryOp, Value};

const BITS: &[ElementKind] = &[Bool, Signed, Unsigned];
const ANY: &[ElementKind] = &[Bool, Signed, Unsigned, Float, Complex];

impl Rules<'_> {
    pub(super) fn unary(&self, op: UnaryOp, operand: Value) -> Result<()> {
        use UnaryOp::*;
        let ty = self.tensor(operand)?;
        let kinds = match op {
            Abs | Sign => &[Signed, Float, Complex],
            Ceil | Floor | IsFinite | RoundAway | RoundEven => FLOAT,
            CountLeadingZeros | Popcount => INTEGER,
            Negate => NUMBER,
            Not => BITS,
            Cbrt | Cos | Exp | Exp2 | Expm1 | Imag | Log | Log1p | Log2 | Logistic | Real
            | Rsqrt | Sin | Sqrt | Tan | Tanh => INEXACT,
        };
        expect_kind(ty, kinds)?;
        let element = match op {
            Abs | Imag | Real => ty.element.real(),
            IsFinite => Element::Bool,
            _ => ty.element,
        };
        self.expect_result(element, &ty.dims)
    }

    pub(super) fn binary(&self, op: BinaryOp, lhs: Value, rhs: Value) -> Result<()> {
        use BinaryOp::*;
        let ty = self.same_typed(&[lhs, rhs])?;
        let kinds = match op {
            Add | Maximum | Minimum | Multiply => ANY,
            And | Or | Xor => BITS,
            Atan2 => INEXACT,
            Divide | Power | Remainder | Subtract => NUMBER,
            ShiftLeft | ShiftRightArithmetic | ShiftRightLogical => INTEGER,
            BinaryOp::Complex => {
                let undefined = || error!(Invalid, "it is not defined for a {ty}");
                return self.expect_result(ty.element.complex().ok_or_else(undefined)?, &ty.dims);
            }
        };
        expect_kind(ty, kinds)?;
        self.expect_result(ty.element, &ty.dims)
    }

    pub(super) fn compare(&self, lhs: Value, rhs: Value, total_order: bool) -> Result<()> {
        let ty = self.same_typed(&[lhs, rhs])?;
        expect_kind(ty, if total_order { FLOAT } else { ANY })?;
        self.expect_result(Element::Bool, &ty.dims)
    }

    pub(super) fn select(&self, condition: Value, on_true: Value, on_false: Value) -> Result<()> {
        let ty = self.same_typed(&[on_true, on_false])?;
        let condition = self.tensor(condition)?;
        ensure!(
            condition.element == Element::Bool
                && (condition.rank() == 0 || condition.dims == ty.dims),
            Invalid,
            "a {condition} cannot choose the elements of a {ty}"
        );
        self.expect_result(ty.element, &ty.dims)
    }

    pub(super) fn clamp(&self, operand: Value, bounds: [Value; 2]) -> Result<()> {
        let ty = self.tensor(operand)?;
        for bound in bounds {
            let bound = self.tensor(bound)?;
            let fits = bound.element == ty.element && (bound.rank() == 0 || bound.dims == ty.dims);
            ensure!(fits, Invalid, "a {bound} cannot bound a {ty}");
        }
        self.expect_result(ty.element, &ty.dims)
    }

    pub(super) fn bitcast(&self, operand: Value) -> Result<()> {
        let from = self.tensor(operand)?;
        let to = self.result()?;
        let (narrow, wide) =
            if from.element.bits() < to.element.bits() { (from, to) } else { (to, from) };
        let ratio = wide.element.bits() / narrow.element.bits();
        let added_axis = (ratio > 1).then_some(&ratio);
        let fits = (from.element.kind() == Complex) == (to.element.kind() == Complex)
            && narrow.element.bits() * ratio == wide.element.bits()
            && narrow.dims.iter().eq(wide.dims.iter().chain(added_axis));
        ensure!(fits, Invalid, "the bits of a {from} do not make a {to}");
        Ok(())
    }

    pub(super) fn reduce_precision(
        &self,
        operand: Value,
        exponent_bits: usize,
        mantissa_bits: usize,
    ) -> Result<()> {
        let ty = self.tensor(operand)?;
        expect_kind(ty, FLOAT)?;
        ensure!(
            exponent_bits >= 1 && exponent_bits.max(mantissa_bits) <= i32::MAX as usize,
            Invalid,
            "no float has {exponent_bits} bits of exponent and {mantissa_bits} of mantissa"
        );
        self.expect_result(ty.element, &ty.dims)
    }

    pub(super) fn rng_bit_generator(&self, algorithm: RngAlgorithm, state: Value) -> Result<()> {
        let state = self.tensor(state)?;
        let results = self.results(2)?;
        let next = results[0];
        ensure!(next.dims == state.dims, Invalid, "its state is a {state}, but then a {next}");
        expect_kind(results[1], &[Signed, Unsigned, Float])?;
        prefer_same_element(state, next)?;
        let has_room = matches!(
            (algorithm, &*state.dims),
            (_, [2]) | (RngAlgorithm::Default | RngAlgorithm::Philox, [3])
        );
        let is_known = state.element == Element::U64 && has_room;
        ensure!(is_known, Unsupported, "its state is a {state}, and not two or three ui64");
        Ok(())
    }

    pub(super) fn rng(
        &self,
        distribution: Distribution,
        parameters: [Value; 2],
        shape: Value,
    ) -> Result<()> {
        let ty = self.same_typed(&parameters)?;
        ensure!(ty.rank() == 0, Invalid, "its parameters are each a {ty}, and not scalars");
        let kinds = match distribution {
            Distribution::Uniform => &[Bool, Signed, Unsigned, Float],
            Distribution::Normal => FLOAT,
        };
        expect_kind(ty, kinds)?;
        let result = self.result()?;
        let shape = self.tensor(shape)?;
        let fits = shape.element.is_integer() && *shape.dims == [result.rank()];
        ensure!(fits, Invalid, "a {shape} is not the shape of a {result}");
        self.expect_result(ty.element, &result.dims)
    }
}
