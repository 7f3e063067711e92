//! One element of a tensor, within a kernel. Kernels have no complex values, so here those are pairs.

use std::ops;

use ebbtide_kernel::{Builder, DType, Operand, Value, Variable};

/// An element of any dtype. Only a complex one has an imaginary part.
#[derive(Clone, Copy)]
pub(crate) struct Number<'b> {
    pub(crate) re: Value<'b>,
    pub(crate) im: Option<Value<'b>>,
}

/// The dtype of a complex number's parts. Any other dtype is returned as it is.
pub(crate) fn real_dtype(dtype: DType) -> DType {
    match dtype {
        DType::C64 => DType::F32,
        DType::C128 => DType::F64,
        other => other,
    }
}

pub(crate) fn is_complex(dtype: DType) -> bool {
    real_dtype(dtype) != dtype
}

pub(crate) fn is_signed(dtype: DType) -> bool {
    matches!(dtype, DType::I4 | DType::I8 | DType::I16 | DType::I32 | DType::I64)
}

pub(crate) fn is_integer(dtype: DType) -> bool {
    is_signed(dtype)
        || matches!(dtype, DType::U4 | DType::U8 | DType::U16 | DType::U32 | DType::U64)
}

/// The dtype in which a long computation on `dtype` is done: `F32` for the narrow floats.
pub(crate) fn working_dtype(dtype: DType) -> DType {
    let is_narrow_float = dtype.size() < 4 && dtype != DType::Bool && !is_integer(dtype);
    if is_narrow_float { DType::F32 } else { dtype }
}

impl<'b> From<Value<'b>> for Number<'b> {
    fn from(re: Value<'b>) -> Self {
        Self { re, im: None }
    }
}

impl<'b> Number<'b> {
    pub(crate) fn complex(re: Value<'b>, im: Value<'b>) -> Self {
        Self { re, im: Some(im) }
    }

    /// A number of `dtype`, each of whose parts is made from its position.
    pub(crate) fn from_parts(dtype: DType, mut part: impl FnMut(usize) -> Value<'b>) -> Self {
        Self { re: part(0), im: is_complex(dtype).then(|| part(1)) }
    }

    pub(crate) fn constant(builder: &'b Builder, dtype: DType, number: impl Operand<'b>) -> Self {
        Self::from(builder.constant(real_dtype(dtype), number)).convert(dtype)
    }

    pub(crate) fn parts(self) -> impl Iterator<Item = Value<'b>> {
        [self.re].into_iter().chain(self.im)
    }

    /// A real constant with the dtype of this number's parts.
    pub(crate) fn real_like(self, number: impl Operand<'b>) -> Value<'b> {
        self.re.builder().constant(self.re.dtype(), number)
    }

    /// A constant with this number's dtype.
    pub(crate) fn like(self, number: impl Operand<'b>) -> Self {
        Self { re: self.real_like(number), im: self.im.map(|_| self.real_like(0)) }
    }

    /// The imaginary part, which for a real number is zero.
    pub(crate) fn imaginary(self) -> Value<'b> {
        self.im.unwrap_or_else(|| self.real_like(0))
    }

    pub(crate) fn map(self, change: impl Fn(Value<'b>) -> Value<'b>) -> Self {
        Self { re: change(self.re), im: self.im.map(change) }
    }

    fn zip(self, other: Self, combine: impl Fn(Value<'b>, Value<'b>) -> Value<'b>) -> Self {
        let im = self.im.or(other.im).map(|_| combine(self.imaginary(), other.imaginary()));
        Self { re: combine(self.re, other.re), im }
    }

    /// Converts as StableHLO does. A complex number that becomes real loses its imaginary part.
    pub(crate) fn convert(self, dtype: DType) -> Self {
        let part = real_dtype(dtype);
        let im = is_complex(dtype).then(|| match self.im {
            Some(im) => im.convert(part),
            None => self.re.builder().constant(part, 0),
        });
        Self { re: self.re.convert(part), im }
    }

    /// This number where `condition` is true, and `otherwise` where it is not.
    pub(crate) fn when(self, condition: Value<'b>, otherwise: Self) -> Self {
        self.zip(otherwise, |a, b| condition.select(a, b))
    }

    /// This number where `condition` is true, and zero where it is not.
    pub(crate) fn or_zero(self, condition: Value<'b>) -> Self {
        self.map(|part| condition.select(part, 0))
    }

    pub(crate) fn conjugate(self) -> Self {
        Self { re: self.re, im: self.im.map(|im| -im) }
    }

    pub(crate) fn equals(self, other: Self) -> Value<'b> {
        let are_equal = self.re.eq(other.re);
        self.im.map_or(are_equal, |im| are_equal & im.eq(other.imaginary()))
    }

    pub(crate) fn is_zero(self) -> Value<'b> {
        self.equals(self.like(0))
    }

    /// The absolute value, which is real.
    pub(crate) fn abs(self) -> Value<'b> {
        self.im.map_or_else(|| self.re.abs(), |im| hypot(self.re, im))
    }
}

/// The square root of `a² + b²`, with no overflow or underflow on the way.
pub(crate) fn hypot<'b>(a: Value<'b>, b: Value<'b>) -> Value<'b> {
    let greater = a.abs().max(b.abs());
    let ratio = a.abs().min(b.abs()) / greater;
    let length = greater.eq(0).select(greater, greater * (ratio * ratio + 1).sqrt());
    let is_infinite = a.abs().eq(f64::INFINITY) | b.abs().eq(f64::INFINITY);
    (!is_infinite).select(length, f64::INFINITY)
}

impl ops::Add for Number<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }
}

impl ops::Sub for Number<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, |a, b| a - b)
    }
}

impl ops::Neg for Number<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(|part| -part)
    }
}

impl ops::Mul for Number<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        match (self.im, other.im) {
            (_, None) => self.map(|part| part * other.re),
            (None, _) => other.map(|part| self.re * part),
            (Some(b), Some(d)) => {
                Self::complex(self.re * other.re - b * d, self.re * d + b * other.re)
            }
        }
    }
}

impl ops::Div for Number<'_> {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        match other.im {
            None => self.map(|part| part / other.re),
            Some(_) => crate::complex::divide(self, other),
        }
    }
}

/// A number that a thread can change. It carries results out of branches and around loops.
#[derive(Clone, Copy)]
pub(crate) struct NumberVariable<'b> {
    re: Variable<'b>,
    im: Option<Variable<'b>>,
}

impl<'b> NumberVariable<'b> {
    pub(crate) fn new(initial: Number<'b>) -> Self {
        let declare = |part: Value<'b>| part.builder().variable(part);
        Self { re: declare(initial.re), im: initial.im.map(declare) }
    }

    pub(crate) fn get(self) -> Number<'b> {
        Number { re: self.re.get(), im: self.im.map(Variable::get) }
    }

    pub(crate) fn set(self, number: Number<'b>) {
        self.re.set(number.re);
        if let Some(im) = self.im {
            im.set(number.imaginary());
        }
    }
}
