//! The functions that are applied to each element.

/// Declares an enum whose variants have names in StableHLO's text.
macro_rules! named {
    ($(#[$meta:meta])* $ty:ident { $($(#[$doc:meta])* $variant:ident $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $ty {
            $(#[doc = concat!("`", $name, "`.")] $(#[$doc])* $variant,)*
        }

        impl $ty {
            /// Its name in StableHLO's text.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The variant with this name in StableHLO's text.
            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

named! {
    /// A function of one element. The result has the operand's type, unless the variant says.
    #[non_exhaustive]
    UnaryOp {
        /// That of a complex number is real.
        Abs "abs",
        Cbrt "cbrt",
        Ceil "ceil",
        Cos "cosine",
        CountLeadingZeros "count_leading_zeros",
        Exp "exponential",
        Exp2 "exp2",
        Expm1 "exponential_minus_one",
        Floor "floor",
        /// The result is real. That of a real number is zero.
        Imag "imag",
        /// The result is boolean.
        IsFinite "is_finite",
        Log "log",
        Log1p "log_plus_one",
        Log2 "log2",
        Logistic "logistic",
        Negate "negate",
        Not "not",
        Popcount "popcnt",
        /// The result is real.
        Real "real",
        /// Ties go away from zero.
        RoundAway "round_nearest_afz",
        /// Ties go to the even neighbour.
        RoundEven "round_nearest_even",
        Rsqrt "rsqrt",
        Sign "sign",
        Sin "sine",
        Sqrt "sqrt",
        Tan "tan",
        Tanh "tanh",
    }
}

named! {
    /// A function of two elements of one type. The result has that type, unless the variant says.
    #[non_exhaustive]
    BinaryOp {
        /// For booleans it is `or`.
        Add "add",
        And "and",
        Atan2 "atan2",
        /// The result is the complex number with these two parts.
        Complex "complex",
        Divide "divide",
        Maximum "maximum",
        Minimum "minimum",
        /// For booleans it is `and`.
        Multiply "multiply",
        Or "or",
        Power "power",
        Remainder "remainder",
        ShiftLeft "shift_left",
        ShiftRightArithmetic "shift_right_arithmetic",
        ShiftRightLogical "shift_right_logical",
        Subtract "subtract",
        Xor "xor",
    }
}

named! {
    /// What a comparison asks.
    Direction { Eq "EQ", Ne "NE", Ge "GE", Gt "GT", Le "LE", Lt "LT", }
}

/// How exact the result of a transcendental function has to be.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Accuracy {
    /// The compiler may choose.
    #[default]
    Default,
    /// As exact as the compiler can make it.
    Highest,
    /// Within these errors.
    Tolerance {
        /// The absolute error.
        absolute: f64,
        /// The relative error.
        relative: f64,
        /// The error in units in the last place.
        ulps: i64,
    },
}
