//! The operations on integers that need guards.

use ebbtide_runtime_core::DType;

use crate::format::{Integer, Kind};
use crate::ir::{Binary, Type, Unary};
use crate::range::Range;
use crate::value::{Operand, Value};

impl<'b> Value<'b> {
    /// Shifts zeros in from the left, whatever the dtype's sign. An `amount` that is negative or
    /// too large gives 0.
    pub fn shift_right_logical(self, amount: impl Operand<'b>) -> Self {
        let amount = self.like(amount);
        let Some(integer) = self.expect_integer("a shift") else { return self };
        self.unsigned().shift_or_zero(Binary::ShiftRight, amount, integer).wrap_to(self.dtype)
    }

    /// Shifts copies of the highest bit in from the left, whatever the dtype's sign. An `amount`
    /// that is negative or too large leaves only those copies.
    pub fn shift_right_arithmetic(self, amount: impl Operand<'b>) -> Self {
        let amount = self.like(amount);
        let Some(Integer { bits, .. }) = self.expect_integer("a shift") else { return self };
        let signed = self.wrap_to(integer_dtype(bits, true));
        let amount = amount.unsigned().min(bits - 1).carried_as(signed.dtype);
        signed.binary(Binary::SignedShiftRight, amount).wrap_to(self.dtype)
    }

    pub(crate) fn shift_left(self, amount: Self) -> Self {
        let Some(integer) = self.expect_integer("a shift") else { return self };
        self.unsigned().shift_or_zero(Binary::ShiftLeft, amount, integer).wrap_to(self.dtype)
    }

    /// Shifts an unsigned value.
    fn shift_or_zero(self, op: Binary, amount: Self, Integer { bits, .. }: Integer) -> Self {
        let amount = amount.unsigned();
        amount.lt(bits).select(self.binary(op, amount & (bits - 1)), 0)
    }

    /// The number of an integer's bits that are ones.
    pub fn count_ones(self) -> Self {
        let Some(integer) = self.expect_integer("count_ones") else { return self };
        let count = |word: Self| word.unary(Unary::CountOnes, DType::U32);
        let total = if integer.bits == 64 {
            let [low, high] = self.words();
            count(low) + count(high)
        } else {
            count(self.unsigned())
        };
        total.convert(self.dtype)
    }

    /// The number of zeros before an integer's highest one.
    pub fn leading_zeros(self) -> Self {
        let Some(integer) = self.expect_integer("leading_zeros") else { return self };
        let count = |word: Self| word.unary(Unary::LeadingZeros, DType::U32);
        let total = if integer.bits == 64 {
            let [low, high] = self.words();
            high.eq(0).select(count(low) + 32, count(high))
        } else {
            count(self.unsigned()) - (32 - integer.bits)
        };
        total.convert(self.dtype)
    }

    /// The high 32 bits of the product of two `U32`s. It needs no 64-bit integers.
    pub fn mul_high(self, other: impl Operand<'b>) -> Self {
        self.builder.expect(self, DType::U32, "the operand of mul_high");
        self.binary(Binary::MulHigh, other)
    }

    /// The low and the high half of a 64-bit integer, as `U32`s.
    pub(crate) fn words(self) -> [Self; 2] {
        [self, self.unsigned() >> 32].map(|it| it.convert(DType::U32))
    }

    /// The same bits as an unsigned integer.
    pub(crate) fn unsigned(self) -> Self {
        self.wrap_to(integer_dtype(self.kind().bits(), false))
    }

    /// Keeps as many low bits as the integer `dtype` has, which must be carried in the same type.
    pub(crate) fn wrap_to(self, dtype: DType) -> Self {
        let Kind::Integer(integer) = Kind::of(dtype) else { return self };
        if integer.bits >= 32 || self.range().is_within(integer.min(), integer.max()) {
            return self.carried_as(dtype);
        }
        let word = self.carried_as(DType::U32);
        let spare = 32 - integer.bits;
        let wrapped = match integer.is_signed {
            true => word.binary(Binary::ShiftLeft, spare).binary(Binary::SignedShiftRight, spare),
            false => word.binary(Binary::And, u32::MAX >> spare),
        };
        wrapped.carried_as(dtype)
    }

    pub(crate) fn integer_div(self, divisor: Self, integer: Integer) -> Self {
        if let Some((whole, rest)) = self.without_multiples(divisor) {
            let (Range { low, high }, by) = (self.range(), divisor.range().low);
            let quotient = whole + rest.unsigned_division(Binary::Div, divisor);
            return quotient.within(Range::new(low / by, high / by));
        }
        let safe = self.safe_divisor(divisor, integer);
        let quotient = match self.is_unsigned_division(safe, integer) {
            true => self.unsigned_division(Binary::Div, safe),
            false => self.binary(Binary::SignedDiv, safe).wrap_to(self.dtype),
        };
        divisor.ne(0).select(quotient, -1)
    }

    pub(crate) fn integer_rem(self, divisor: Self, integer: Integer) -> Self {
        if let Some((_, rest)) = self.without_multiples(divisor) {
            return rest.unsigned_division(Binary::Rem, divisor);
        }
        let safe = self.safe_divisor(divisor, integer);
        // Vulkan leaves the remainder of a negative number undefined.
        let remainder = match self.is_unsigned_division(safe, integer) {
            true => self.unsigned_division(Binary::Rem, safe),
            false => self - self.binary(Binary::SignedDiv, safe) * safe,
        };
        divisor.ne(0).select(remainder, self)
    }

    /// The divisor, or 1 where dividing by it would be undefined.
    fn safe_divisor(self, divisor: Self, integer: Integer) -> Self {
        let mut is_undefined = divisor.eq(0);
        if integer.is_signed {
            is_undefined = is_undefined | (self.eq(integer.min() as i64) & divisor.eq(-1));
        }
        is_undefined.select(self.like(1), divisor)
    }

    fn is_unsigned_division(self, divisor: Self, integer: Integer) -> bool {
        !integer.is_signed || (self.range().is_natural() && divisor.range().is_natural())
    }

    /// Divides in 32 bits where the operands allow it, which is several times faster on a GPU.
    fn unsigned_division(self, op: Binary, divisor: Self) -> Self {
        let is_small = |it: Self| it.range().is_within(0, i32::MAX.into());
        let is_trivial = divisor.known_bits().is_some_and(u64::is_power_of_two)
            || self.range().high < divisor.range().low;
        if Type::of(self.dtype) == Type::I64 && is_small(self) && is_small(divisor) && !is_trivial {
            let [a, b] = [self, divisor].map(|it| it.convert(DType::U32));
            return a.binary(op, b).convert(self.dtype);
        }
        self.binary(op, divisor)
    }

    pub(crate) fn integer_pow(self, exponent: Self, integer: Integer) -> Self {
        let mut power = self.like(1);
        let mut square = self;
        for bit in 0..integer.bits {
            let is_set = (exponent.shift_right_logical(bit) & 1).ne(0);
            power = is_set.select(power * square, power);
            square = square * square;
        }
        if !integer.is_signed {
            return power;
        }
        (exponent.ge(0) | self.abs().eq(1)).select(power, 0)
    }
}

/// The integer dtype of 4, 8, 16, 32 or 64 bits.
pub(crate) fn integer_dtype(bits: u32, is_signed: bool) -> DType {
    let [unsigned, signed] = match bits {
        4 => [DType::U4, DType::I4],
        8 => [DType::U8, DType::I8],
        16 => [DType::U16, DType::I16],
        32 => [DType::U32, DType::I32],
        _ => [DType::U64, DType::I64],
    };
    if is_signed { signed } else { unsigned }
}
