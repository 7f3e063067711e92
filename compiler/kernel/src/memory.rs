//! Arrays and variables, and the guards that keep every access within them.

use ebbtide_runtime_core::{DType, error};

use crate::builder::Builder;
use crate::format::Kind;
use crate::integer::integer_dtype;
use crate::ir::{Binary, Instruction, Memory, Place, Space, Type};
use crate::kernel::Target;
use crate::value::{Operand, Value};

/// The most bytes of one table of constants.
const MAX_TABLE_BYTES: u64 = 16 << 10;

/// The dtype that a launch's array must have, or be viewed as, for a parameter of `dtype`.
///
/// It is `U16` for the 16-bit floats, and `U8` for bools, the 8-bit floats and the 4-bit integers.
/// Every other dtype is its own.
pub fn storage_dtype(dtype: DType) -> DType {
    match (Kind::of(dtype), dtype.size()) {
        (Kind::Integer(integer), _) if integer.bits >= 8 => dtype,
        (_, 1) => DType::U8,
        (_, 2) => DType::U16,
        _ => dtype,
    }
}

/// An array of a fixed length, with one axis.
///
/// An index may be any integer. If it is outside the array, a load gives the value whose bits are
/// all zero, and a store does nothing. That costs nothing where the index is known to be inside.
#[derive(Clone, Copy, Debug)]
pub struct Array<'b> {
    pub(crate) builder: &'b Builder,
    pub(crate) memory: usize,
    pub(crate) dtype: DType,
}

/// One value that a thread can change. It carries results out of branches and around loops.
#[derive(Clone, Copy, Debug)]
pub struct Variable<'b>(Array<'b>);

impl Builder {
    /// Declares a parameter: an array of `len` elements that the kernel only reads.
    pub fn input(&self, dtype: DType, len: u64) -> Array<'_> {
        self.declare(Space::Input, dtype, len)
    }

    /// Declares a parameter: an array of `len` elements that the kernel writes, and may read. It
    /// must not overlap another argument.
    pub fn output(&self, dtype: DType, len: u64) -> Array<'_> {
        self.declare(Space::Output, dtype, len)
    }

    /// Declares an output whose old contents do not matter, because each launch writes all of it.
    pub fn result(&self, dtype: DType, len: u64) -> Array<'_> {
        self.declare(Space::Result, dtype, len)
    }

    /// Declares an array that the threads of a workgroup share. It starts with any contents, and an
    /// element takes at least 4 bytes.
    pub fn shared(&self, dtype: DType, len: u64) -> Array<'_> {
        self.expect_groups("shared memory");
        self.declare(Space::Shared, dtype, len)
    }

    /// Declares an array of the thread's own. Its bits are zero when the thread starts, wherever it
    /// is declared, and an element takes at least 4 bytes.
    pub fn local(&self, dtype: DType, len: u64) -> Array<'_> {
        self.declare(Space::Local, dtype, len)
    }

    /// Declares an array of constants with these encodings.
    pub fn table(&self, dtype: DType, bits: &[u64]) -> Array<'_> {
        let carried = |&bits| self.constant_bits(dtype, bits).known_bits().unwrap_or(0);
        self.declare(Space::Table(bits.iter().map(carried).collect()), dtype, bits.len() as u64)
    }

    /// Declares a variable, and sets it to `initial`.
    pub fn variable<'b>(&'b self, initial: Value<'b>) -> Variable<'b> {
        let variable = Variable(self.declare(Space::Variable, initial.dtype, 1));
        variable.set(initial);
        variable
    }

    pub(crate) fn declare(&self, space: Space, dtype: DType, len: u64) -> Array<'_> {
        self.supports(dtype);
        let element = match (&space, Type::of(dtype)) {
            (Space::Input | Space::Output | Space::Result, _) => storage_dtype(dtype),
            (_, Type::Bool | Type::I32) => DType::U32,
            (_, Type::I64) => DType::U64,
            // C has no literal for some floats, so a table holds their encodings.
            (Space::Table(_), ty) => integer_dtype(ty.bits(), false),
            _ => dtype,
        };
        let memory = Memory { space, element, len };
        let is_table = matches!(memory.space, Space::Table(_));
        let most = match self.target() {
            _ if is_table => MAX_TABLE_BYTES,
            Target::SpirV => i32::MAX as u64,
            _ => i64::MAX as u64,
        };
        if memory.bytes() > most {
            self.fail(error!(LimitExceeded, "an array of {len} {dtype} has over {most} bytes"));
        }
        let memories = &mut self.body().memories;
        let same_table = is_table.then(|| memories.iter().position(|it| *it == memory)).flatten();
        let memory = same_table.unwrap_or_else(|| {
            memories.push(memory);
            memories.len() - 1
        });
        Array { builder: self, memory, dtype }
    }
}

impl<'b> Array<'b> {
    /// The dtype of the elements.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// Reads the element at `index`.
    pub fn load(self, index: impl Operand<'b>) -> Value<'b> {
        let Some(place) = self.place(index) else {
            return self.builder.constant_bits(self.dtype, 0);
        };
        let element = self.builder.body().memories[self.memory].element;
        let stored = self.load_at(place, element);
        match self.dtype {
            DType::Bool => stored.ne(0),
            DType::I4 | DType::U4 => stored.wrap_to(self.dtype),
            DType::F32 | DType::F64 => stored.bitcast(self.dtype),
            dtype => stored.carried_as(dtype),
        }
    }

    /// Writes `value`, which must have the array's dtype, at `index`.
    pub fn store(self, index: impl Operand<'b>, value: impl Operand<'b>) {
        let Self { builder, dtype, .. } = self;
        let value = value.into_value(builder, dtype);
        let value = Value { builder, id: builder.expect(value, dtype, "a stored value"), dtype };
        let is_read_only = builder.body().memories[self.memory].is_read_only();
        if is_read_only {
            builder.fail(error!(InvalidArgument, "a kernel stores to an input or a table"));
        }
        let stored = match dtype {
            DType::Bool => value.convert(DType::U32),
            // The high four bits are zero, as `ml_dtypes` leaves them.
            DType::I4 => value.wrap_to(DType::U4),
            _ => value,
        };
        if let Some(place) = self.place(index) {
            builder.push(Instruction::Store(place, stored.id));
        }
    }

    /// Returns `None` if the index is sure to be outside the array.
    pub(crate) fn place(self, index: impl Operand<'b>) -> Option<Place> {
        let builder = self.builder;
        let index = index.into_value(builder, builder.target().index_dtype());
        let id = builder.expect(index, index.dtype, "an index");
        let index = Value { builder, id, dtype: index.dtype }.simplified();
        index.expect_integer("indexing")?;
        // The index is never narrowed before it is compared, since that might bring it inside.
        let is_wide = Type::of(index.dtype) == Type::I64 || builder.target() != Target::SpirV;
        let index = index.convert(if is_wide { DType::U64 } else { DType::U32 });
        let len = builder.body().memories[self.memory].len;
        let is_inside = index.binary(Binary::Less, builder.constant_bits(index.dtype, len));
        let guard = match is_inside.known_bits() {
            _ if len == 0 => return None,
            Some(0) => return None,
            Some(_) => None,
            None => Some(is_inside.id),
        };
        let index = index.convert(builder.target().index_dtype());
        Some(Place { memory: self.memory, index: index.id, guard })
    }
}

impl<'b> Variable<'b> {
    /// The value that the variable has at this point.
    pub fn get(self) -> Value<'b> {
        self.0.load(0)
    }

    /// Gives the variable a new value, of the same dtype.
    pub fn set(self, value: impl Operand<'b>) {
        self.0.store(0, value);
    }
}
