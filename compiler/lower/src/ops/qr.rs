//! QR by Householder reflections, in the packed form of LAPACK's `geqrf` and `orgqr`.
//!
//! Reflection `j` is `I - τ v vᴴ`, where `v` is zero above row `j` and one there. The rest of `v` is
//! kept below the diagonal in column `j`.

use ebbtide_kernel::Value;
use ebbtide_stablehlo::BinaryOp;

use super::as_matrices;
use super::elementwise::convert;
use super::fold::{combine_all, sum};
use crate::flow::{Code, Dataflow, Tensor};
use crate::number::{Number, hypot, real_dtype, working_dtype};

/// The entry at `row` of the vector of reflection `column`, given the entry that is kept there.
fn vector_entry<'b>(kept: Number<'b>, row: Value<'b>, column: Value<'b>) -> Number<'b> {
    kept.like(1).when(row.eq(column), kept.or_zero(row.gt(column)))
}

/// Subtracts `scale v vᴴ m` from each matrix `m`. `scales` has one number, and `vectors` one
/// vector, for each matrix.
fn reflect(flow: &mut Dataflow, matrices: Tensor, vectors: Tensor, scales: Tensor) -> Tensor {
    let dtype = matrices.dtype;
    let (_, dims) = as_matrices(flow, matrices);
    let [count, rows, columns] = dims;
    let projections = sum(flow, dtype, &[count, columns], &[rows], move |code, axes, row| {
        let weight = code.at(vectors, [axes[0], row[0]]).conjugate();
        weight * code.at(matrices, [axes[0], row[0], axes[1]])
    });
    flow.array(dtype, dims, move |code, [matrix, row, column]| {
        let weight = code.at(scales, [matrix]) * code.at(vectors, [matrix, row]);
        code.at(matrices, [matrix, row, column]) - weight * code.at(projections, [matrix, column])
    })
}

/// The length of what lies below the diagonal, in the column `step` of each matrix.
fn length_below(flow: &mut Dataflow, matrices: Tensor, step: Tensor) -> Tensor {
    fn size<'b>(code: &Code<'b>, of: [Tensor; 2], matrix: Value<'b>, row: Value<'b>) -> Value<'b> {
        let [matrices, step] = of;
        let column = code.scalar(step).re;
        row.gt(column).select(code.at(matrices, [matrix, row, column]).abs(), 0)
    }
    let real = real_dtype(matrices.dtype);
    let (_, [count, rows, _]) = as_matrices(flow, matrices);
    let greatest =
        combine_all(flow, BinaryOp::Maximum, real, &[count], &[rows], move |code, axes, row| {
            size(code, [matrices, step], axes[0], row[0]).into()
        });
    // The entries are scaled, so that their squares neither overflow nor vanish.
    let squares =
        combine_all(flow, BinaryOp::Add, real, &[count], &[rows], move |code, axes, row| {
            let scaled = size(code, [matrices, step], axes[0], row[0]) / code.at(greatest, axes).re;
            (scaled * scaled).into()
        });
    flow.array(real, [count], move |code, matrix| {
        let greatest = code.at(greatest, matrix).re;
        greatest.eq(0).select(greatest, greatest * code.at(squares, matrix).re.sqrt()).into()
    })
}

/// Returns R with the reflections' vectors below it, and their factors τ in the shape `tau_dims`.
pub(crate) fn factor(flow: &mut Dataflow, operand: Tensor, tau_dims: &[usize]) -> Vec<Tensor> {
    let dtype = working_dtype(operand.dtype);
    let (matrices, dims) = as_matrices(flow, operand);
    let [count, rows, columns] = dims;
    let steps = rows.min(columns);
    let inits = [convert(flow, matrices, dtype), flow.zeros(dtype, &[count, steps])];
    let results = flow.repeat(steps, &inits, |flow, step, carried| {
        let matrices = carried[0];
        let below = length_below(flow, matrices, step);
        let reflection = flow.formulas(&[dtype; 3], &[count], move |code, index| {
            let column = code.scalar(step).re;
            let old = code.at(matrices, [index.flat, column, column]);
            let below = code.read(below, index).re;
            let new = Number::from(-hypot(old.abs(), below).copysign(old.re));
            let is_done = below.eq(0) & old.imaginary().eq(0);
            let tau = ((new - old) / new).or_zero(!is_done);
            vec![old.when(is_done, new), tau, old.like(1).when(is_done, old - new)]
        });
        let [diagonal, tau, divisor] = [0, 1, 2].map(|result| reflection[result]);
        let vectors = flow.array(dtype, [count, rows], move |code, [matrix, row]| {
            let column = code.scalar(step).re;
            let kept = code.at(matrices, [matrix, row, column]) / code.at(divisor, [matrix]);
            vector_entry(kept, row, column)
        });
        let scales =
            flow.array(dtype, [count], move |code, matrix| code.at(tau, matrix).conjugate());
        let reflected = reflect(flow, matrices, vectors, scales);

        let packed = flow.formula(dtype, &dims, move |code, index| {
            let [matrix, row, column] = index.fixed();
            let step = code.scalar(step).re;
            let own =
                code.at(diagonal, [matrix]).when(row.eq(step), code.at(vectors, [matrix, row]));
            let changed = own.when(column.eq(step), code.read(reflected, index));
            changed.when(row.ge(step) & column.ge(step), code.read(matrices, index))
        });
        let taus = flow.update(&carried[1..], &[count], move |code, item, targets| {
            targets[0].store(item.flat * steps + code.scalar(step).re, code.read(tau, item));
        });
        vec![packed, taus[0]]
    });
    let [packed, taus] = [0, 1].map(|result| convert(flow, results[result], operand.dtype));
    vec![flow.reshape(packed, &flow.dims(operand)), flow.reshape(taus, tau_dims)]
}

/// The first columns of the product of the reflections, as many as `packed` has.
pub(crate) fn product(flow: &mut Dataflow, packed: Tensor, taus: Tensor, steps: usize) -> Tensor {
    let result_dims = flow.dims(packed);
    let dtype = working_dtype(packed.dtype);
    let (packed, dims) = as_matrices(flow, packed);
    let [count, rows, _] = dims;
    let taus = flow.reshape(taus, &[count, steps]);
    let identity = flow
        .array(dtype, dims, move |_, [_, row, column]| Number::from(row.eq(column)).convert(dtype));
    let product = flow.repeat(steps, &[identity], |flow, step, carried| {
        // The last reflection is applied first.
        let vectors = flow.array(dtype, [count, rows], move |code, [matrix, row]| {
            let column = code.index(steps - 1) - code.scalar(step).re;
            vector_entry(code.at(packed, [matrix, row, column]).convert(dtype), row, column)
        });
        let scales = flow.array(dtype, [count], move |code, [matrix]| {
            code.at(taus, [matrix, code.index(steps - 1) - code.scalar(step).re]).convert(dtype)
        });
        vec![reflect(flow, carried[0], vectors, scales)]
    })[0];
    let product = convert(flow, product, packed.dtype);
    flow.reshape(product, &result_dims)
}
