//! Conversions between dtypes. Those of narrow floats are written in integer arithmetic, so they
//! round alike on every target and need no feature of the device.

use ebbtide_runtime_core::{DType, error};

use crate::format::{Float, Integer, Kind, Specials, power_of_two};
use crate::integer::integer_dtype;
use crate::ir::{Type, Unary};
use crate::value::Value;

impl Value<'_> {
    /// Converts to any other dtype.
    ///
    /// | To | Result |
    /// |---|---|
    /// | A bool | Whether the value is not zero |
    /// | An integer, from an integer | The low bits |
    /// | An integer, from a float | It is rounded towards zero, and saturates. NaN gives 0 |
    /// | A float | The nearest, with ties to even. Out of range it is infinite, or failing that NaN |
    pub fn convert(self, dtype: DType) -> Self {
        if dtype == self.dtype || !self.builder.supports(dtype) {
            return self;
        }
        match (self.kind(), Kind::of(dtype)) {
            (Kind::Bool, _) => self.select(self.builder.constant(dtype, 1), 0),
            (_, Kind::Bool) => self.widened().ne(0),
            (Kind::Integer(from), Kind::Integer(_)) => self.resize(from, dtype),
            (Kind::Integer(from), Kind::Float(to)) => self.integer_to_float(from, to, dtype),
            (Kind::Float(_), Kind::Integer(to)) => self.widened().float_to_integer(to, dtype),
            (Kind::Float(_), Kind::Float(to)) => self.widened().float_to_float(to, dtype),
            _ => self,
        }
    }

    /// Reads the same bits as another dtype that has as many.
    pub fn bitcast(self, dtype: DType) -> Self {
        let from = self.kind().bits();
        let to = Kind::of(dtype).bits();
        if !self.builder.supports(dtype) || from != to {
            let own = self.dtype;
            self.builder.fail(error!(InvalidArgument, "{own} and {dtype} differ in their size"));
        }
        if Type::of(dtype) != Type::of(self.dtype) {
            return self.unary(Unary::Bitcast, dtype);
        }
        match Kind::of(dtype) {
            Kind::Integer(_) => self.wrap_to(dtype),
            Kind::Float(_) if to < 32 => self.unsigned().carried_as(dtype),
            _ => self,
        }
    }

    /// A narrow float as an `F32`, and any other value as it is.
    pub(crate) fn widened(self) -> Self {
        match self.kind() {
            Kind::Float(float) if float.bits < 32 => self.decode(float),
            _ => self,
        }
    }

    fn resize(self, from: Integer, dtype: DType) -> Self {
        let resized = match (Type::of(self.dtype), Type::of(dtype)) {
            (Type::I32, Type::I64) if from.is_signed => self.unary(Unary::SignExtend, dtype),
            (own, other) if own != other => self.unary(Unary::Resize, dtype),
            _ => self,
        };
        resized.wrap_to(dtype)
    }

    fn integer_to_float(self, from: Integer, to: Float, dtype: DType) -> Self {
        let op = if from.is_signed { Unary::SignedToFloat } else { Unary::UnsignedToFloat };
        if to.bits >= 32 {
            return self.unary(op, dtype);
        }
        if from.bits < 32 {
            return self.unary(op, DType::F32).convert(dtype);
        }
        // Rounding to `F32` and then to `dtype` could round a near tie the wrong way. So the bits
        // that an `F32` cannot hold are dropped, and the last one kept is set if any of them was.
        let magnitude = self.abs().unsigned();
        let kept = magnitude.leading_zeros() + 24;
        let dropped = magnitude.like(-1) >> kept;
        let sticky = ((magnitude & dropped) + dropped) & !dropped;
        let exact = ((magnitude & !dropped) | sticky).unary(Unary::UnsignedToFloat, DType::F32);
        self.lt(0).select(-exact, exact).convert(dtype)
    }

    fn float_to_integer(self, to: Integer, dtype: DType) -> Self {
        let op = if to.is_signed { Unary::FloatToSigned } else { Unary::FloatToUnsigned };
        // Both limits are zero or a power of two, so they are exact.
        let is_low = self.le(to.min() as f64);
        let is_high = self.ge((to.max() + 1) as f64);
        let is_inside = self.gt(to.min() as f64) & self.lt((to.max() + 1) as f64);
        let inside = is_inside.select(self, 0).unary(op, dtype);
        let clamped = is_low.select(inside.like(to.min() as u64), inside);
        is_high.select(inside.like(to.max() as u64), clamped)
    }

    fn float_to_float(self, to: Float, dtype: DType) -> Self {
        match self.kind() {
            Kind::Float(from) if to.bits < 32 => self.encode(from, to).carried_as(dtype),
            _ if self.dtype == dtype => self,
            _ => self.unary(Unary::FloatToFloat, dtype),
        }
    }

    /// The `F32` that a narrow float's encoding stands for.
    fn decode(self, from: Float) -> Self {
        let bits = self.carried_as(DType::U32);
        if self.dtype == DType::Bf16 {
            return (bits << 16).bitcast(DType::F32);
        }
        let float_bits = |number: f64| self.builder.constant(DType::F32, number).to_bits();
        let magnitude = bits & from.magnitude_mask();
        let normal = (magnitude << (23 - from.mantissa_bits)) + ((127 - from.bias) << 23);
        let least = match from.mantissa_bits {
            // With no mantissa there is no zero, and the least exponent is like any other.
            0 => float_bits(power_of_two(-from.bias)),
            count => {
                let steps = magnitude.carried_as(DType::I32).convert(DType::F32);
                (steps * power_of_two(1 - from.bias - count as i32)).to_bits()
            }
        };
        let mut result = magnitude.gt(from.mantissa_mask()).select(normal, least);
        let is_nan = match from.specials {
            Specials::NegativeZeroIsNan => bits.eq(from.nan()),
            Specials::LastIsNan => magnitude.eq(from.nan()),
            Specials::Ieee => {
                let infinity = from.max_finite() + 1;
                result = magnitude.eq(infinity).select(float_bits(f64::INFINITY), result);
                magnitude.gt(infinity)
            }
        };
        let sign = (bits & from.sign_bit()) << (32 - from.bits);
        (is_nan.select(result.like(0x7fc0_0000), result) | sign).bitcast(DType::F32)
    }

    /// The encoding, as a `U32`, of the narrow float that is nearest to this `F32` or `F64`.
    fn encode(self, from: Float, to: Float) -> Self {
        let bits = self.to_bits();
        let absolute = bits & from.magnitude_mask();
        let magnitude = self.nearest_magnitude(from, to);
        let overflows = magnitude.gt(to.max_finite());
        let overflow = if to.specials == Specials::Ieee { to.max_finite() + 1 } else { to.nan() };
        let magnitude = overflows.select(magnitude.like(overflow), magnitude).convert(DType::U32);

        let mut is_nan = absolute.gt(from.max_finite() + 1);
        if to.sign_bit() == 0 {
            is_nan = is_nan | bits.gt(from.sign_bit());
        }
        if to.mantissa_bits == 0 {
            is_nan = is_nan | absolute.eq(0);
        }
        let magnitude = is_nan.select(magnitude.like(to.nan()), magnitude);
        let sign = (bits >> (from.bits - to.bits)).convert(DType::U32) & to.sign_bit();
        match to.specials {
            Specials::NegativeZeroIsNan => magnitude.ne(0).select(magnitude | sign, 0),
            _ => magnitude | sign,
        }
    }

    /// The magnitude in the format `to` that is nearest. It may be past that of any finite value.
    fn nearest_magnitude(self, from: Float, to: Float) -> Self {
        let absolute = self.abs();
        let bits = absolute.to_bits();
        let bits_of = |number: f64| self.like(number).to_bits();
        let shift = from.mantissa_bits - to.mantissa_bits;
        // With no mantissa, the last digit is the leading one, so a tie always rounds up.
        let last_digit = if to.mantissa_bits == 0 { bits.like(1) } else { (bits >> shift) & 1 };
        let rounded = (bits + ((1u64 << (shift - 1)) - 1) + last_digit) >> shift;
        let normal = rounded - (((from.bias - to.bias) as u64) << to.mantissa_bits);
        let small = if to.mantissa_bits == 0 {
            bits.ge(bits_of(1.5 * power_of_two(-to.bias))).convert(bits.dtype)
        } else if from.bias == to.bias {
            return normal;
        } else {
            // The last digit of this number is worth the least subnormal, so adding it rounds.
            let offset = power_of_two(1 - to.bias + shift as i32);
            (absolute + offset).to_bits() - bits_of(offset)
        };
        bits.lt(bits_of(power_of_two(1 - to.bias))).select(small, normal)
    }

    /// A float's encoding, as an unsigned integer.
    pub(crate) fn to_bits(self) -> Self {
        self.bitcast(integer_dtype(self.kind().bits(), false))
    }

    /// Changes a float's encoding.
    pub(crate) fn map_bits(self, change: impl FnOnce(Self) -> Self) -> Self {
        change(self.to_bits()).bitcast(self.dtype)
    }
}
