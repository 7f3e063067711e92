//! What the bits of each dtype mean.

use ebbtide_runtime_core::DType;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Bool,
    Integer(Integer),
    Float(Float),
    /// A dtype that values cannot have.
    Other,
}

#[derive(Clone, Copy)]
pub(crate) struct Integer {
    pub(crate) bits: u32,
    pub(crate) is_signed: bool,
}

/// Which encodings of a float are not finite numbers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Specials {
    /// The greatest exponent stands for infinity and for NaNs, as in IEEE 754.
    Ieee,
    /// The greatest magnitude is NaN.
    LastIsNan,
    /// The encoding that would be negative zero is NaN.
    NegativeZeroIsNan,
}

/// The layout of a float. A *magnitude* is an encoding without its sign bit.
#[derive(Clone, Copy)]
pub(crate) struct Float {
    pub(crate) bits: u32,
    pub(crate) exponent_bits: u32,
    /// The bits of the mantissa that are stored, which leaves out the leading one.
    pub(crate) mantissa_bits: u32,
    pub(crate) bias: i32,
    pub(crate) specials: Specials,
}

impl Kind {
    pub(crate) fn of(dtype: DType) -> Self {
        use Specials::*;
        let bits = 8 * dtype.size() as u32;
        let integer = |bits, is_signed| Self::Integer(Integer { bits, is_signed });
        let float = |exponent_bits, mantissa_bits, bias, specials| {
            Self::Float(Float { bits, exponent_bits, mantissa_bits, bias, specials })
        };
        match dtype {
            DType::Bool => Self::Bool,
            DType::I4 => integer(4, true),
            DType::U4 => integer(4, false),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => integer(bits, true),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => integer(bits, false),
            DType::F64 => float(11, 52, 1023, Ieee),
            DType::F32 => float(8, 23, 127, Ieee),
            DType::Bf16 => float(8, 7, 127, Ieee),
            DType::F16 => float(5, 10, 15, Ieee),
            DType::F8E3M4 => float(3, 4, 3, Ieee),
            DType::F8E4M3 => float(4, 3, 7, Ieee),
            DType::F8E4M3B11Fnuz => float(4, 3, 11, NegativeZeroIsNan),
            DType::F8E4M3Fn => float(4, 3, 7, LastIsNan),
            DType::F8E4M3Fnuz => float(4, 3, 8, NegativeZeroIsNan),
            DType::F8E5M2 => float(5, 2, 15, Ieee),
            DType::F8E5M2Fnuz => float(5, 2, 16, NegativeZeroIsNan),
            DType::F8E5M3Fnu => float(5, 3, 15, LastIsNan),
            DType::F8E8M0Fnu => float(8, 0, 127, LastIsNan),
            _ => Self::Other,
        }
    }

    /// The bits of an encoding.
    pub(crate) fn bits(self) -> u32 {
        match self {
            Self::Bool => 1,
            Self::Integer(Integer { bits, .. }) | Self::Float(Float { bits, .. }) => bits,
            Self::Other => 64,
        }
    }
}

impl Integer {
    pub(crate) fn min(self) -> i128 {
        if self.is_signed { -(1 << (self.bits - 1)) } else { 0 }
    }

    pub(crate) fn max(self) -> i128 {
        self.min() + (1 << self.bits) - 1
    }
}

impl Float {
    pub(crate) fn magnitude_mask(self) -> u64 {
        (1 << (self.exponent_bits + self.mantissa_bits)) - 1
    }

    pub(crate) fn mantissa_mask(self) -> u64 {
        (1 << self.mantissa_bits) - 1
    }

    /// The mask of the sign bit, or 0 if there is none.
    pub(crate) fn sign_bit(self) -> u64 {
        let has_sign = self.exponent_bits + self.mantissa_bits < self.bits;
        u64::from(has_sign) << (self.bits - 1)
    }

    /// The magnitude of the greatest finite value. In an IEEE format, the next is infinity's.
    pub(crate) fn max_finite(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.magnitude_mask() - (1 << self.mantissa_bits),
            Specials::LastIsNan => self.magnitude_mask() - 1,
            Specials::NegativeZeroIsNan => self.magnitude_mask(),
        }
    }

    /// The encoding of a quiet NaN.
    pub(crate) fn nan(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.max_finite() + 1 + (1 << (self.mantissa_bits - 1)),
            Specials::LastIsNan => self.magnitude_mask(),
            Specials::NegativeZeroIsNan => self.sign_bit(),
        }
    }

    /// The distance from 1 to the next value.
    pub(crate) fn epsilon(self) -> f64 {
        power_of_two(-(self.mantissa_bits as i32))
    }
}

/// Returns 2 to the power `exponent`, which must be within the range of a normal `f64`.
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
