//! The IR: a flat list of instructions, in which markers open and close blocks.
//!
//! Its operations are those that every target has, and some are defined only for some operands.
//! The builder adds the guards, so a printer only has to spell each one. Integers have no sign, and
//! an operation says how it reads them. A dtype of under 32 bits is carried in an `I32`.

use ebbtide_runtime_core::DType;

/// The type of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Type {
    Bool,
    I32,
    I64,
    F32,
    F64,
}

impl Type {
    /// The type that carries a value of `dtype`. A narrow integer is extended as its sign demands,
    /// and a narrow float is carried as its encoding.
    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            DType::I64 | DType::U64 => Self::I64,
            DType::F32 => Self::F32,
            DType::F64 => Self::F64,
            _ => Self::I32,
        }
    }

    pub(crate) fn bits(self) -> u32 {
        match self {
            Self::Bool => 1,
            Self::I32 | Self::F32 => 32,
            Self::I64 | Self::F64 => 64,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// A one for each of the type's bits.
    pub(crate) fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    /// Reads `bits` as a signed number. A bool is 0 or 1.
    pub(crate) fn signed(self, bits: u64) -> i64 {
        if self.bits() == 32 { i64::from(bits as i32) } else { bits as i64 }
    }

    /// Reads `bits` as a float of this type.
    pub(crate) fn float(self, bits: u64) -> f64 {
        if self == Self::F32 { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) }
    }

    /// The bits of the float of this type that is nearest to `number`.
    pub(crate) fn float_bits(self, number: f64) -> u64 {
        if self == Self::F32 { (number as f32).to_bits().into() } else { number.to_bits() }
    }
}

/// A value, as the index of the instruction that defines it.
pub(crate) type Id = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    /// The negation of a bool.
    Not,
    /// The number of ones in an `I32`.
    CountOnes,
    /// The number of leading zeros in an `I32`.
    LeadingZeros,
    /// On Vulkan it is approximate, and undefined for a negative operand.
    Sqrt,
    Floor,
    Ceil,
    RoundEven,
    /// Reads the bits of an integer as a float, or the reverse.
    Bitcast,
    /// Drops an integer's high bits, or adds zeros there.
    Resize,
    SignExtend,
    SignedToFloat,
    UnsignedToFloat,
    /// The result must be in range.
    FloatToSigned,
    /// The result must be in range.
    FloatToUnsigned,
    FloatToFloat,
}

/// An operation on two values of one type. Those without a sign in their names take floats too,
/// where that has a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    /// The high half of the unsigned product of two `I32`s.
    MulHigh,
    /// An integer divisor must not be zero. For floats on Vulkan, it is approximate.
    Div,
    /// The divisor must not be zero, and the quotient must be in range.
    SignedDiv,
    /// Takes only integers, and the divisor must not be zero.
    Rem,
    And,
    Or,
    Xor,
    /// In all three shifts, the amount must be less than the width.
    ShiftLeft,
    ShiftRight,
    SignedShiftRight,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    SignedLess,
    SignedLessEqual,
}

impl Binary {
    pub(crate) fn is_comparison(self) -> bool {
        use Binary::*;
        matches!(self, Equal | NotEqual | Less | LessEqual | SignedLess | SignedLessEqual)
    }
}

/// How the values of a subgroup's threads are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subgroup {
    /// The sum of `F32`s.
    Sum,
    /// The greatest of `I32`s.
    SignedMax,
}

/// An element of one of the kernel's memories.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub(crate) memory: usize,
    pub(crate) index: Id,
    /// A bool that is true if the index is within the memory. Otherwise a load gives zero, and a
    /// store does nothing. It is `None` where the index is known to be within it.
    pub(crate) guard: Option<Id>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Expr {
    /// The value with these bits. Unlike other values, it can be used in any block.
    Constant(u64),
    /// The scalar parameter with this index.
    Scalar(usize),
    GroupIndex,
    ThreadIndex,
    /// These three occur only in SPIR-V.
    SubgroupIndex,
    SubgroupCount,
    LeadsSubgroup,
    OverSubgroup(Subgroup, Id),
    /// Zero, though the builder knows only its range. The number tells such values apart.
    Unknown(usize),
    Unary(Unary, Id),
    Binary(Binary, Id, Id),
    /// `a * b + c`. Only on Vulkan may the product be rounded.
    MulAdd(Id, Id, Id),
    Select(Id, Id, Id),
    Load(Place),
    /// Four `F32`s, at a place with no guard whose index counts in fours. Only `Lane` uses it.
    LoadFour(Place),
    Lane(Id, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Instruction {
    Let(Type, Expr),
    Store(Place, Id),
    StoreFour(Place, [Id; 4]),
    /// An operand of the next of the three instructions below: its first element, and the distances
    /// between its rows and between its columns.
    Matrix(Place, [u64; 2]),
    /// Writes the product of the last two matrices to the one before them. It has the rows, the
    /// columns and the depth, and a bool that says whether to add to what is there.
    Multiply([Id; 4]),
    /// Adds the product of the last two matrices to the accumulator before them.
    Accumulate,
    /// Writes an accumulator to the matrix after it.
    StoreSums,
    Barrier,
    /// Opens a block that runs if the bool is true.
    If(Id),
    /// Closes the block of an `If`, and opens its alternative.
    Else,
    /// Opens a block that repeats.
    Loop,
    /// Leaves the loop whose own block this is in, if the bool is false.
    BreakUnless(Id),
    /// Closes the innermost block.
    End,
}

impl Instruction {
    pub(crate) fn opens_block(self) -> bool {
        matches!(self, Self::If(_) | Self::Else | Self::Loop)
    }

    /// Calls `visit` with each value that the instruction uses.
    pub(crate) fn for_each_operand(&mut self, mut visit: impl FnMut(&mut Id)) {
        match self {
            Self::Let(_, Expr::Unary(_, a) | Expr::OverSubgroup(_, a) | Expr::Lane(a, _))
            | Self::If(a)
            | Self::BreakUnless(a) => visit(a),
            Self::Let(_, Expr::Binary(_, a, b)) => [a, b].into_iter().for_each(visit),
            Self::Let(_, Expr::MulAdd(a, b, c) | Expr::Select(a, b, c)) => {
                [a, b, c].into_iter().for_each(visit);
            }
            Self::Let(_, Expr::Load(place) | Expr::LoadFour(place)) | Self::Matrix(place, _) => {
                [&mut place.index].into_iter().chain(&mut place.guard).for_each(visit);
            }
            Self::StoreFour(place, lanes) => {
                [&mut place.index].into_iter().chain(lanes).for_each(visit);
            }
            Self::Multiply(operands) => operands.iter_mut().for_each(visit),
            Self::Store(Place { index, guard, .. }, value) => {
                [index, value].into_iter().chain(guard).for_each(visit);
            }
            _ => {}
        }
    }
}

/// Where a memory is, and who may write it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    /// An argument that is only read.
    Input,
    /// An argument that is read and written.
    Output,
    /// An argument of which a launch writes every element before it reads that.
    Result,
    /// One array for each workgroup.
    Shared,
    /// One array for each thread, which starts as zeros.
    Local,
    /// One element for each thread, which starts as zero. A place's index is ignored.
    Variable,
    /// A cooperative matrix, for products with these rows, columns and terms.
    Accumulator([u32; 3]),
    /// Constants with these bits.
    Table(Vec<u64>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Memory {
    pub(crate) space: Space,
    /// An integer of whole bytes, `F32` or `F64`. Only an argument's may have under 32 bits.
    pub(crate) element: DType,
    /// An empty memory is never accessed, so in a finished kernel only an argument can be empty.
    pub(crate) len: u64,
}

impl Memory {
    pub(crate) fn is_argument(&self) -> bool {
        matches!(self.space, Space::Input | Space::Output | Space::Result)
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.space, Space::Input | Space::Table(_))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.len.saturating_mul(self.element.size() as u64)
    }
}
