//! Vulkan's cooperative matrices, with which the threads of a subgroup multiply `F16`s together.

use ebbtide_runtime_core::{DType, error};

use crate::builder::Builder;
use crate::ir::{Instruction, Space};
use crate::kernel::Target;
use crate::matrix::Matrix;
use crate::memory::Array;

/// A matrix of `F32` sums that a subgroup holds, which starts as zeros.
///
/// Its methods take matrices in shared arrays of `U32`, whose rows start at multiples of 4. The
/// builder must know that those lie within their arrays. All the threads of a subgroup must call a
/// method together, with the same matrices.
#[derive(Clone, Copy, Debug)]
pub struct Accumulator<'b> {
    sums: Array<'b>,
    size: [u32; 3],
}

impl Builder {
    /// Declares an accumulator for products with these rows, columns and terms, which must be the
    /// device's `half_matrix_size`. It is only for SPIR-V.
    pub fn accumulator(&self, size: [u32; 3]) -> Accumulator<'_> {
        self.expect_groups("an accumulator");
        if self.target() != Target::SpirV || size.iter().any(|&it| it == 0 || it % 8 != 0) {
            self.fail(error!(Unsupported, "an accumulator needs SPIR-V, and multiples of 8"));
        }
        Accumulator { sums: self.declare(Space::Accumulator(size), DType::F32, 1), size }
    }
}

impl<'b> Accumulator<'b> {
    /// Adds a product. `lhs` has a row for each of the result's rows, and `rhs` one for each of its
    /// columns. An element holds two terms, the first in its low half.
    pub fn add_product(self, lhs: Matrix<'b>, rhs: Matrix<'b>) {
        let [rows, columns, depth] = self.size;
        self.run(Instruction::Accumulate, &[(lhs, [rows, depth / 2]), (rhs, [columns, depth / 2])]);
    }

    /// Writes the encodings of the sums to `result`.
    pub fn store(self, result: Matrix<'b>) {
        self.run(Instruction::StoreSums, &[(result, [self.size[0], self.size[1]])]);
    }

    fn run(self, instruction: Instruction, operands: &[(Matrix<'b>, [u32; 2])]) {
        let builder = self.sums.builder;
        for &(matrix, size) in operands {
            let Matrix { array, start, strides: [pitch, step] } = matrix;
            let is_shared = builder.body().memories[array.memory].space == Space::Shared;
            let is_inside = matrix.fits(size.map(|it| builder.index(it))).known_bits() == Some(1);
            let is_aligned = (start % 4).simplified().known_bits() == Some(0) && pitch % 4 == 0;
            if !(is_shared && is_inside && is_aligned && step == 1 && array.dtype == DType::U32) {
                builder.fail(error!(InvalidArgument, "an accumulator cannot use this matrix"));
            }
        }
        self.sums.matrix(0, [0, 0]).pass();
        operands.iter().for_each(|(matrix, _)| matrix.pass());
        builder.push(instruction);
    }
}
