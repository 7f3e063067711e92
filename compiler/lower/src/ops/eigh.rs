//! Eigenvalues and eigenvectors of Hermitian matrices, by Jacobi's method.
//!
//! A rotation of two rows and their columns zeroes the entry that joins them. A *round* pairs off
//! all the rows and rotates every pair at once, and a *sweep* has a round for each pairing of a
//! round-robin tournament. Sweeps go on until only the diagonal is left.

use ebbtide_kernel::{DType, Value};
use ebbtide_stablehlo::{BinaryOp, Direction};

use super::as_matrices;
use super::elementwise::{compare, convert, map};
use super::fold::combine_all;
use super::sort::argsort;
use crate::flow::{Code, Dataflow, Tensor};
use crate::number::{Number, hypot, real_dtype, working_dtype};

/// The method converges quadratically, so about ten sweeps are enough for any finite matrix.
const MAX_SWEEPS: usize = 60;

/// The pairings of `size` rows.
#[derive(Clone, Copy)]
struct Tournament {
    size: usize,
}

impl Tournament {
    fn rounds(self) -> usize {
        self.size.next_multiple_of(2) - 1
    }

    /// The row that `row` is paired with. A row that sits the round out is its own partner.
    fn partner<'b>(self, code: &Code<'b>, round: Tensor, row: Value<'b>) -> Value<'b> {
        let rounds = self.rounds();
        let round = code.scalar(round).re;
        // All rows but the last stand in a circle, and face each other across the round's own row.
        let opposite = (round * 2 + rounds - row) % rounds;
        let partner = row.eq(rounds).select(round, row.ne(round).select(opposite, rounds));
        let (partner, exists) = code.clamp(partner, self.size - 1);
        exists.select(partner, row)
    }
}

/// Returns the eigenvectors as columns, and the eigenvalues in rising order. Only one triangle of
/// each matrix is read.
pub(crate) fn eigh(flow: &mut Dataflow, operand: Tensor, is_lower: bool) -> [Tensor; 2] {
    let result_dims = flow.dims(operand);
    let dtype = working_dtype(operand.dtype);
    let (given, dims) = as_matrices(flow, operand);
    let matrices = flow.array(dtype, dims, move |code, [matrix, row, column]| {
        let mut source = [row.max(column), row.min(column)];
        source.rotate_left(usize::from(!is_lower));
        let entry = code.at(given, [matrix, source[0], source[1]]).convert(dtype);
        let entry = entry.when(row.eq(source[0]), entry.conjugate());
        Number::from(entry.re).when(row.eq(column), entry)
    });
    let identity = flow
        .array(dtype, dims, move |_, [_, row, column]| Number::from(row.eq(column)).convert(dtype));

    let inits =
        [flow.splat(DType::Bool, &[], [1, 0]), flow.zeros(DType::I32, &[]), matrices, identity];
    let results = flow.repeat_while(&inits, |flow, carried| {
        let tournament = Tournament { size: dims[1].max(1) };
        let swept = flow.repeat(tournament.rounds(), &carried[2..], |flow, round, carried| {
            rotate(flow, tournament, round, carried[0], carried[1])
        });
        let sweeps = map(flow, DType::I32, [carried[1]], |[sweeps]| (sweeps.re + 1).into());
        let is_rough = is_any_rough(flow, swept[0]);
        let goes_on = map(flow, DType::Bool, [is_rough, sweeps], |[is_rough, sweeps]| {
            (is_rough.re & sweeps.re.lt(MAX_SWEEPS)).into()
        });
        vec![goes_on, sweeps, swept[0], swept[1]]
    });

    let [vectors, values] = sorted(flow, results[2], results[3]);
    let vectors = convert(flow, vectors, operand.dtype);
    let values = convert(flow, values, real_dtype(operand.dtype));
    let value_dims = &result_dims[..result_dims.len() - 1];
    [flow.reshape(vectors, &result_dims), flow.reshape(values, value_dims)]
}

/// One round: returns `Jᴴ A J` and `V J`, where each column of `J` has at most two entries.
fn rotate(
    flow: &mut Dataflow,
    tournament: Tournament,
    round: Tensor,
    matrices: Tensor,
    vectors: Tensor,
) -> Vec<Tensor> {
    let dtype = matrices.dtype;
    let real = real_dtype(dtype);
    let (_, dims) = as_matrices(flow, matrices);
    // For each column of `J`: one minus its entry on the diagonal, its entry in the partner's row,
    // and the new diagonal entry of `A`.
    let rotations = flow.formulas(&[real, dtype, real], &dims[..2], move |code, index| {
        let [matrix, own] = index.fixed();
        let partner = tournament.partner(code, round, own);
        let is_second = own.gt(partner);
        // Both of a pair read the same entry, so their columns are sure to be orthogonal.
        let upper = code.at(matrices, [matrix, own.min(partner), own.max(partner)]);
        let joint = upper.when(is_second, upper.conjugate());
        let size = joint.abs();
        let diagonal = code.at(matrices, [matrix, own, own]).re;
        let gap = (diagonal - code.at(matrices, [matrix, partner, partner]).re) * 0.5;

        let steepness = size / (gap.abs() + hypot(gap, size));
        let tangent = (gap.gt(0) | (gap.eq(0) & is_second)).select(steepness, -steepness);
        let turns = own.ne(partner) & size.ne(0);
        let tangent = turns.select(tangent, 0);
        let secant = (tangent * tangent + 1).sqrt();
        let versine = tangent * tangent / (secant * (secant + 1));
        let sine = joint.map(|part| part / size * (tangent / secant)).or_zero(turns);
        vec![versine.into(), sine, turns.select(diagonal + tangent * size, diagonal).into()]
    });
    let [versines, sines, diagonals] = [0, 1, 2].map(|result| rotations[result]);

    // A small angle's cosine would round to one, and the vectors would grow with each round. So an
    // entry gets a correction added, and is not multiplied by that.
    let times_rotation = |flow: &mut Dataflow, factors: Tensor| {
        flow.array(dtype, dims, move |code, [matrix, row, column]| {
            let own = code.at(factors, [matrix, row, column]);
            let other = code.at(factors, [matrix, row, tournament.partner(code, round, column)]);
            let sine = code.at(sines, [matrix, column]);
            own + (other * sine - own * code.at(versines, [matrix, column]))
        })
    };
    let half_done = times_rotation(flow, matrices);
    let rotated = flow.array(dtype, dims, move |code, [matrix, row, column]| {
        let partner = tournament.partner(code, round, row);
        let own = code.at(half_done, [matrix, row, column]);
        let other = code.at(half_done, [matrix, partner, column]);
        let sine = code.at(sines, [matrix, row]).conjugate();
        let entry = own + (other * sine - own * code.at(versines, [matrix, row]));
        code.at(diagonals, [matrix, row]).when(row.eq(column), entry.or_zero(column.ne(partner)))
    });
    vec![rotated, times_rotation(flow, vectors)]
}

/// Whether any matrix has an entry off its diagonal that is not lost beside those on it.
fn is_any_rough(flow: &mut Dataflow, matrices: Tensor) -> Tensor {
    let real = real_dtype(matrices.dtype);
    let tolerance = if real == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() } / 16.0;
    let (_, dims) = as_matrices(flow, matrices);
    let scales = combine_all(
        flow,
        BinaryOp::Maximum,
        real,
        &dims[..1],
        &dims[1..2],
        move |code, axes, row| code.at(matrices, [axes[0], row[0], row[0]]).re.abs().into(),
    );
    combine_all(flow, BinaryOp::Or, DType::Bool, &[], &dims, move |code, _, entry| {
        let limit = code.at(scales, [entry[0]]).re * tolerance;
        (entry[1].ne(entry[2]) & code.at(matrices, entry).abs().gt(limit)).into()
    })
}

/// The columns of `vectors` and the diagonal of `matrices`, both in the rising order of the latter.
fn sorted(flow: &mut Dataflow, matrices: Tensor, vectors: Tensor) -> [Tensor; 2] {
    let real = real_dtype(matrices.dtype);
    let (_, dims) = as_matrices(flow, matrices);
    let [count, size, _] = dims;
    let values = flow.array(real, [count, size, 1], move |code, [matrix, row, _]| {
        code.at(matrices, [matrix, row, row]).re.into()
    });
    let is_less = flow.lambda(&[real; 2], |flow, pair| {
        vec![compare(flow, Direction::Lt, true, [pair[0], pair[1]])]
    });
    let order = argsort(flow, vec![values], [count, size, 1], is_less);
    let order = flow.reshape(order, &[count, size]);
    let vectors = flow.array(vectors.dtype, dims, move |code, [matrix, row, column]| {
        let (source, _) = code.clamp(code.at(order, [matrix, column]).re, size - 1);
        code.at(vectors, [matrix, row, source])
    });
    let values = flow.array(real, [count, size], move |code, [matrix, column]| {
        let (source, _) = code.clamp(code.at(order, [matrix, column]).re, size - 1);
        code.at(values, [matrix, source, code.index(0)])
    });
    [vectors, values]
}
