//! Cholesky factors and triangular solves. Each is a counted loop that makes one column or row.

use ebbtide_stablehlo::Transpose;

use super::as_matrices;
use super::elementwise::{convert, map};
use super::fold::sum;
use super::movement::{reverse, transpose};
use crate::flow::{Dataflow, Tensor};
use crate::number::{Number, working_dtype};

/// Transposes each of a list of matrices if `is_wanted`.
fn transposed(flow: &mut Dataflow, matrices: Tensor, is_wanted: bool) -> Tensor {
    if is_wanted { transpose(flow, matrices, &[0, 2, 1]) } else { matrices }
}

/// The Cholesky factor of each matrix, with zeros in its other triangle. That of a matrix which is
/// not positive definite is all NaN.
pub(crate) fn cholesky(flow: &mut Dataflow, operand: Tensor, is_lower: bool) -> Tensor {
    let result_dims = flow.dims(operand);
    let dtype = working_dtype(operand.dtype);
    let (matrices, dims) = as_matrices(flow, operand);
    let [count, size, _] = dims;
    let matrices = convert(flow, matrices, dtype);
    let matrices = transposed(flow, matrices, !is_lower);

    // Each row of `columns` is a column of the factor, so the sums below read neighbours.
    let zeros = flow.zeros(dtype, &dims);
    let columns = flow.repeat(size, &[zeros], |flow, step, carried| {
        let columns = carried[0];
        // The columns that are yet to be made are zero, and add nothing.
        let explained = sum(flow, dtype, &[count, size], &[size], move |code, axes, earlier| {
            let entry = |row| code.at(columns, [axes[0], earlier[0], row]);
            entry(axes[1]) * entry(code.scalar(step).re).conjugate()
        });
        flow.update(carried, &[count, size], move |code, item, targets| {
            let [matrix, row] = item.fixed();
            let column = code.scalar(step).re;
            let rest =
                |row| code.at(matrices, [matrix, row, column]) - code.at(explained, [matrix, row]);
            let pivot = rest(column).re;
            let root = Number::from(pivot.gt(0).select(pivot.sqrt(), f64::NAN));
            let entry = root.when(row.eq(column), rest(row) / root).or_zero(row.ge(column));
            targets[0].store(code.index_in(columns, [matrix, column, row]).flat, entry);
        })
    })[0];

    // A NaN on the diagonal reaches every later entry of it.
    let factor = flow.array(dtype, dims, move |code, [matrix, row, column]| {
        let last = code.at(columns, [matrix, code.index(size - 1), code.index(size - 1)]).re;
        code.at(columns, [matrix, column, row]).map(|part| last.is_nan().select(last, part))
    });
    let factor = transposed(flow, factor, !is_lower);
    let factor = convert(flow, factor, operand.dtype);
    flow.reshape(factor, &result_dims)
}

/// What a triangular solve is asked.
#[derive(Clone, Copy)]
pub(crate) struct System {
    /// Whether the matrix stands on the left of the unknowns.
    pub(crate) is_left: bool,
    pub(crate) is_lower: bool,
    pub(crate) has_unit_diagonal: bool,
    pub(crate) transpose: Transpose,
}

/// Solves for `x` in `a x = b` or `x a = b`. Every case is turned into one with a lower triangle on
/// the left, by transposing and reversing.
pub(crate) fn solve(flow: &mut Dataflow, a: Tensor, b: Tensor, system: System) -> Tensor {
    let result_dims = flow.dims(b);
    let dtype = working_dtype(b.dtype);
    let is_adjoint = system.transpose == Transpose::Adjoint;
    let flips = (system.transpose != Transpose::None) == system.is_left;
    let is_upper = system.is_lower == flips;

    let (mut matrices, _) = as_matrices(flow, a);
    let (mut sides, _) = as_matrices(flow, b);
    matrices = map(flow, dtype, [matrices], move |[entry]| {
        if is_adjoint { entry.conjugate() } else { entry }.convert(dtype)
    });
    matrices = transposed(flow, matrices, flips);
    sides = convert(flow, sides, dtype);
    sides = transposed(flow, sides, !system.is_left);
    if is_upper {
        matrices = reverse(flow, matrices, &[1, 2]);
        sides = reverse(flow, sides, &[1]);
    }
    let mut solution = substitute_forwards(flow, matrices, sides, system.has_unit_diagonal);
    if is_upper {
        solution = reverse(flow, solution, &[1]);
    }
    solution = transposed(flow, solution, !system.is_left);
    solution = convert(flow, solution, b.dtype);
    flow.reshape(solution, &result_dims)
}

fn substitute_forwards(
    flow: &mut Dataflow,
    lower: Tensor,
    sides: Tensor,
    has_unit_diagonal: bool,
) -> Tensor {
    let dtype = sides.dtype;
    let (_, dims) = as_matrices(flow, sides);
    let [count, size, columns] = dims;
    let zeros = flow.zeros(dtype, &dims);
    flow.repeat(size, &[zeros], |flow, step, carried| {
        let solution = carried[0];
        let known = sum(flow, dtype, &[count, columns], &[size], move |code, axes, earlier| {
            let row = code.scalar(step).re;
            let weight = code.at(lower, [axes[0], row, earlier[0]]).or_zero(earlier[0].lt(row));
            weight * code.at(solution, [axes[0], earlier[0], axes[1]])
        });
        flow.update(carried, &[count, columns], move |code, item, targets| {
            let [matrix, column] = item.fixed();
            let row = code.scalar(step).re;
            let place = code.index_in(sides, [matrix, row, column]);
            let mut unknown = code.read(sides, &place) - code.read(known, item);
            if !has_unit_diagonal {
                unknown = unknown / code.at(lower, [matrix, row, row]);
            }
            targets[0].store(place.flat, unknown);
        })
    })[0]
}
