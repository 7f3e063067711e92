//! Values, and the operations that several kinds of dtype have.

use std::ops;

use ebbtide_runtime_core::{DType, error};

use crate::builder::Builder;
use crate::format::{Float, Integer, Kind};
use crate::ir::{Binary, Expr, Id, Type, Unary};
use crate::range::Range;

/// One element, of any dtype but the complex ones, that a kernel has computed.
///
/// Its operations mean what StableHLO's do, and their operands must have the same dtype. It can be
/// used until the end of the branch or loop in which it was made.
///
/// | Operator | Takes | Notes |
/// |---|---|---|
/// | `+`, `*` | Any dtype | Integers wrap. On bools they are *or* and *and* |
/// | `-` | Numbers | Integers wrap |
/// | `/` | Numbers | An integer over 0 has all bits set, and the least over -1 is itself |
/// | `%` | Numbers | It is exact, and has the dividend's sign. An integer modulo 0 is itself |
/// | `&`, <code>\|</code>, `^`, `!` | Integers, bools | |
/// | `<<`, `>>` | Integers | `>>` copies the sign of a signed dtype |
///
/// A shift by an amount that is negative or too large moves every bit out.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Value<'b> {
    pub(crate) builder: &'b Builder,
    pub(crate) id: Id,
    pub(crate) dtype: DType,
}

/// A [`Value`], or a Rust number that becomes a constant of whichever dtype is needed.
pub trait Operand<'b>: Copy {
    /// Returns a value as it is, and converts a number to `dtype`.
    fn into_value(self, builder: &'b Builder, dtype: DType) -> Value<'b>;
}

impl<'b> Operand<'b> for Value<'b> {
    fn into_value(self, _: &'b Builder, _: DType) -> Value<'b> {
        self
    }
}

impl<'b> Operand<'b> for f64 {
    fn into_value(self, builder: &'b Builder, dtype: DType) -> Value<'b> {
        builder.constant_bits(DType::F64, self.to_bits()).convert(dtype)
    }
}

macro_rules! integer_operands {
    ($($type:ty => $dtype:ident),*) => {$(
        impl<'b> Operand<'b> for $type {
            fn into_value(self, builder: &'b Builder, dtype: DType) -> Value<'b> {
                match Kind::of(dtype) {
                    Kind::Integer(_) => builder.constant_bits(dtype, self as u64),
                    _ => builder.constant_bits(DType::$dtype, self as u64).convert(dtype),
                }
            }
        }
    )*};
}

integer_operands!(bool => Bool, i32 => I64, i64 => I64, u32 => U64, u64 => U64, usize => U64);

impl<'b> Value<'b> {
    /// The value's dtype.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The builder that made the value.
    pub fn builder(self) -> &'b Builder {
        self.builder
    }

    /// A number that no other value of the kernel has. The builder gives a repeated expression the
    /// same one.
    // Hidden because only `ebbtide-lower` needs it, to compare values.
    #[doc(hidden)]
    pub fn number(self) -> usize {
        self.id
    }

    /// Gives `then` if this bool is true, and `otherwise` if not. Both are computed, and
    /// `otherwise` must have the dtype of `then`.
    pub fn select(self, then: Self, otherwise: impl Operand<'b>) -> Self {
        let builder = self.builder;
        let condition = builder.expect(self, DType::Bool, "a condition");
        let otherwise = otherwise.into_value(builder, then.dtype);
        let [a, b] = [then, otherwise].map(|it| builder.expect(it, then.dtype, "a choice"));
        builder.evaluate(then.dtype, Expr::Select(condition, a, b))
    }

    /// Whether the two are equal. As in all comparisons but [`ne`](Self::ne), a NaN gives false.
    pub fn eq(self, other: impl Operand<'b>) -> Self {
        self.compare(Binary::Equal, Binary::Equal, self.like(other))
    }

    /// Whether the two are not equal.
    pub fn ne(self, other: impl Operand<'b>) -> Self {
        self.compare(Binary::NotEqual, Binary::NotEqual, self.like(other))
    }

    /// Whether this is less than `other`. False is less than true.
    pub fn lt(self, other: impl Operand<'b>) -> Self {
        self.compare(Binary::Less, Binary::SignedLess, self.like(other))
    }

    /// Whether this is less than or equal to `other`.
    pub fn le(self, other: impl Operand<'b>) -> Self {
        self.compare(Binary::LessEqual, Binary::SignedLessEqual, self.like(other))
    }

    /// Whether this is greater than `other`.
    pub fn gt(self, other: impl Operand<'b>) -> Self {
        self.like(other).lt(self)
    }

    /// Whether this is greater than or equal to `other`.
    pub fn ge(self, other: impl Operand<'b>) -> Self {
        self.like(other).le(self)
    }

    fn compare(self, op: Binary, signed_op: Binary, other: Self) -> Self {
        match self.kind() {
            Kind::Bool => self.convert(DType::U32).binary(op, other.convert(DType::U32)),
            Kind::Integer(integer) if integer.is_signed => self.binary(signed_op, other),
            _ => self.widened().binary(op, other.widened()),
        }
    }

    /// The lesser of the two. It is NaN if either is, and -0 is less than 0.
    pub fn min(self, other: impl Operand<'b>) -> Self {
        let other = self.like(other);
        match self.kind() {
            Kind::Float(_) => self.float_binary("min", other, Self::float_min),
            _ => other.lt(self).select(other, self),
        }
    }

    /// The greater of the two. It is NaN if either is, and 0 is greater than -0.
    pub fn max(self, other: impl Operand<'b>) -> Self {
        let other = self.like(other);
        match self.kind() {
            Kind::Float(_) => self.float_binary("max", other, Self::float_max),
            _ => self.lt(other).select(other, self),
        }
    }

    /// The same as `self.max(low).min(high)`.
    pub fn clamp(self, low: impl Operand<'b>, high: impl Operand<'b>) -> Self {
        self.max(low).min(high)
    }

    /// The absolute value. That of the least integer is itself.
    pub fn abs(self) -> Self {
        match self.kind() {
            Kind::Integer(_) => self.lt(0).select(-self, self),
            _ => self.float_unary("abs", |x, float| x.map_bits(|it| it & float.magnitude_mask())),
        }
    }

    /// Gives -1 for a negative number and 1 for a positive one. A zero or a NaN stays as it is.
    pub fn sign(self) -> Self {
        match self.kind() {
            Kind::Integer(_) => self.gt(0).convert(self.dtype) - self.lt(0).convert(self.dtype),
            _ => self.float_unary("sign", |x, _| x.abs().gt(0).select(x.like(1).copysign(x), x)),
        }
    }

    /// `self * factor + addend`. An `F32` or `F64` product is not rounded, except that a Vulkan
    /// driver may round it.
    pub fn mul_add(self, factor: impl Operand<'b>, addend: impl Operand<'b>) -> Self {
        let factor = self.like(factor);
        let addend = self.like(addend);
        let Kind::Float(_) = self.kind() else { return self * factor + addend };
        let [a, b, c] = [self, factor, addend].map(Self::widened);
        self.builder.evaluate(a.dtype, Expr::MulAdd(a.id, b.id, c.id)).convert(self.dtype)
    }

    /// Raises this to the power `exponent`. Floats follow C's `pow`. Integers wrap, and a negative
    /// power of any but 1 and -1 is 0.
    pub fn pow(self, exponent: impl Operand<'b>) -> Self {
        let exponent = self.like(exponent);
        match self.kind() {
            Kind::Integer(integer) => self.integer_pow(exponent, integer),
            _ => self.float_binary("pow", exponent, Self::float_pow),
        }
    }

    pub(crate) fn kind(self) -> Kind {
        Kind::of(self.dtype)
    }

    pub(crate) fn range(self) -> Range {
        self.builder.body().range(self.id)
    }

    /// The value's encoding, if it is a constant. A narrow signed integer's is extended to 32 bits.
    // Hidden because only `ebbtide-lower` needs it, and what is folded may change.
    #[doc(hidden)]
    pub fn known_bits(self) -> Option<u64> {
        self.builder.body().bits(self.id)
    }

    /// `other` as a value of this one's dtype. It is a mistake if it has another.
    pub(crate) fn like(self, other: impl Operand<'b>) -> Self {
        let other = other.into_value(self.builder, self.dtype);
        Self { id: self.builder.expect(other, self.dtype, "an operand"), ..self }
    }

    /// The same value of the IR, as a `dtype` that is carried in the same type.
    pub(crate) fn carried_as(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// One operation of the IR, whose result is a `dtype`.
    pub(crate) fn unary(self, op: Unary, dtype: DType) -> Self {
        self.builder.evaluate(dtype, Expr::Unary(op, self.id))
    }

    /// One operation of the IR, with no guard and no wrapping to a narrow dtype.
    pub(crate) fn binary(self, op: Binary, other: impl Operand<'b>) -> Self {
        let dtype = if op.is_comparison() { DType::Bool } else { self.dtype };
        self.builder.evaluate(dtype, Expr::Binary(op, self.id, self.like(other).id))
    }

    /// Records that the operation `name` does not take this dtype.
    fn refuse<T>(self, name: &str) -> Option<T> {
        self.builder.fail(error!(InvalidArgument, "{name} does not take {}", self.dtype));
        None
    }

    pub(crate) fn expect_integer(self, name: &str) -> Option<Integer> {
        if let Kind::Integer(integer) = self.kind() { Some(integer) } else { self.refuse(name) }
    }

    pub(crate) fn expect_float(self, name: &str) -> Option<Float> {
        if let Kind::Float(float) = self.kind() { Some(float) } else { self.refuse(name) }
    }

    /// Addition, subtraction or multiplication.
    fn arithmetic(self, name: &str, op: Binary, other: Self) -> Self {
        match (self.kind(), op) {
            (Kind::Bool, Binary::Add) => self | other,
            (Kind::Bool, Binary::Mul) => self & other,
            (Kind::Integer(_), _) => self.binary(op, other).wrap_to(self.dtype),
            _ => self.float_binary(name, other, |a, b, _| a.binary(op, b)),
        }
    }

    fn bitwise(self, name: &str, op: Binary, other: Self) -> Self {
        if self.dtype != DType::Bool {
            self.expect_integer(name);
        }
        self.binary(op, other)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident |$a:ident, $b:ident| $result:expr;)*) => {$(
        impl<'b, T: Operand<'b>> ops::$trait<T> for Value<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                let $a = self;
                let $b = self.like(other);
                $result
            }
        }
    )*};
}

operators! {
    Add add |a, b| a.arithmetic("`+`", Binary::Add, b);
    Sub sub |a, b| a.arithmetic("`-`", Binary::Sub, b);
    Mul mul |a, b| a.arithmetic("`*`", Binary::Mul, b);
    Div div |a, b| match a.kind() {
        Kind::Integer(integer) => a.integer_div(b, integer),
        _ => a.float_binary("`/`", b, Value::float_div),
    };
    Rem rem |a, b| match a.kind() {
        Kind::Integer(integer) => a.integer_rem(b, integer),
        _ => a.float_binary("`%`", b, Value::float_rem),
    };
    BitAnd bitand |a, b| a.bitwise("`&`", Binary::And, b);
    BitOr bitor |a, b| a.bitwise("`|`", Binary::Or, b);
    BitXor bitxor |a, b| a.bitwise("`^`", Binary::Xor, b);
    Shl shl |a, b| a.shift_left(b);
    Shr shr |a, b| match a.kind() {
        Kind::Integer(Integer { is_signed: true, .. }) => a.shift_right_arithmetic(b),
        _ => a.shift_right_logical(b),
    };
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        match self.kind() {
            Kind::Integer(_) => self.like(0) - self,
            _ => self.float_unary("`-`", |x, float| x.map_bits(|it| it ^ float.sign_bit())),
        }
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        match Type::of(self.dtype) {
            Type::Bool => self.unary(Unary::Not, DType::Bool),
            _ => self.bitwise("`!`", Binary::Xor, self.like(-1)),
        }
    }
}
