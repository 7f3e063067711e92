//! Products of matrices in C, which the CPU backend hands to a library.

use ebbtide_runtime_core::{DType, error};

use crate::builder::Builder;
use crate::ir::{Expr, Instruction, Place, Space};
use crate::kernel::Target;
use crate::memory::Array;
use crate::value::{Operand, Value};

/// Elements of an array that lie at even distances along two axes.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'b> {
    pub(crate) array: Array<'b>,
    pub(crate) start: Value<'b>,
    /// The distance between rows, and that between columns.
    pub(crate) strides: [u64; 2],
}

impl<'b> Array<'b> {
    /// The matrix whose element in row `i` and column `j` is at
    /// `start + i * strides[0] + j * strides[1]`.
    pub fn matrix(self, start: impl Operand<'b>, strides: [u64; 2]) -> Matrix<'b> {
        Matrix { array: self, start: self.builder.index(start), strides }
    }
}

impl<'b> Value<'b> {
    /// If this float is loaded as it is from a place that is linear in two
    /// [unknown indices](Builder::unknown_index), the matrix that they are the row and column of.
    // Hidden because only `ebbtide-lower` needs it, to multiply a factor in place.
    #[doc(hidden)]
    pub fn as_matrix(self, [row, column]: [Self; 2]) -> Option<Matrix<'b>> {
        let builder = self.builder;
        let (_, Expr::Load(place)) = builder.body().definition(self.id) else { return None };
        let memory = builder.body().memories[place.memory].clone();
        let is_array = memory.is_argument() || memory.space == Space::Shared;
        (is_array && memory.element == self.dtype).then_some(())?;
        // An unknown index is zero when the kernel runs, so this is the place of the first element.
        let start = Self { builder, id: place.index, dtype: builder.target().index_dtype() };
        let stride = |axis| u64::try_from(start.stride_along(axis)?).ok();
        let array = Array { builder, memory: place.memory, dtype: self.dtype };
        Some(array.matrix(start, [stride(row)?, stride(column)?]))
    }
}

impl<'b> Matrix<'b> {
    /// Whether the matrix lies within its array, if it has this many rows and columns.
    pub(crate) fn fits(self, [rows, columns]: [Value<'b>; 2]) -> Value<'b> {
        let builder = self.array.builder;
        let reach = |count: Value<'b>, stride: u64| (count.max(1) - 1) * stride;
        let span = reach(rows, self.strides[0]) + reach(columns, self.strides[1]);
        if !span.range().is_natural() || self.strides.iter().any(|&it| it > i64::MAX as u64) {
            builder.fail(error!(LimitExceeded, "the size of a matrix may overflow an index"));
        }
        let len = builder.body().memories[self.array.memory].len;
        rows.gt(0) & columns.gt(0) & self.start.ge(0) & self.start.lt(builder.index(len) - span)
    }

    /// Makes the matrix an operand of the next instruction that takes matrices.
    pub(crate) fn pass(self) {
        let builder = self.array.builder;
        let index = builder.expect(self.start, builder.target().index_dtype(), "a matrix's start");
        let place = Place { memory: self.array.memory, index, guard: None };
        builder.push(Instruction::Matrix(place, self.strides));
    }
}

impl Builder {
    /// Writes `lhs × rhs` to `result`, or adds it if the bool `adds` is true. `result` has `rows`
    /// and `columns`, and each element is a sum of `depth` terms, in an order that the library picks.
    ///
    /// It takes `F32` or `F64`, only in C. It does nothing if a matrix is empty or leaves its array.
    pub fn multiply<'b>(
        &'b self,
        [result, lhs, rhs]: [Matrix<'b>; 3],
        [rows, columns, depth]: [Value<'b>; 3],
        adds: Value<'b>,
    ) {
        let Array { memory, dtype, .. } = result.array;
        let suits = |it: Matrix<'_>| it.array.dtype == dtype && it.array.memory != memory;
        if self.target() != Target::C || !matches!(dtype, DType::F32 | DType::F64) {
            self.fail(error!(Unsupported, "only C multiplies matrices, of float32 or float64"));
        }
        if self.body().memories[memory].is_read_only() || ![lhs, rhs].into_iter().all(suits) {
            self.fail(error!(InvalidArgument, "a product needs a writable array of its own"));
        }
        let is_table = |it: Matrix<'_>| self.body().memories[it.array.memory].element != dtype;
        if [lhs, rhs].into_iter().any(is_table) {
            self.fail(error!(InvalidArgument, "a table cannot be multiplied"));
        }
        let all_fit =
            result.fits([rows, columns]) & lhs.fits([rows, depth]) & rhs.fits([depth, columns]);
        let [rows, columns, depth] =
            [rows, columns, depth].map(|it| self.expect(it, DType::I64, "a matrix's size"));
        let adds = self.expect(adds, DType::Bool, "a condition");
        self.when(all_fit, || {
            [result, lhs, rhs].into_iter().for_each(Matrix::pass);
            self.push(Instruction::Multiply([rows, columns, depth, adds]));
        });
    }
}
