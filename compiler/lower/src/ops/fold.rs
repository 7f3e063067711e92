//! Reductions. Products, windows and linear algebra are all written as folds over their terms.

use std::rc::Rc;

use ebbtide_kernel::{DType, Target, Value};
use ebbtide_stablehlo::BinaryOp;

use super::{elementwise, other_axes, pick, place};
use crate::flow::{Code, Dataflow, Fold, Reducer, Template, Tensor, Term, Tiling, count_of};
use crate::number::{Number, NumberVariable};

/// The most terms of one sum that a thread takes. A driver may end a loop that runs much longer.
pub(crate) const MAX_SERIAL_TERMS: usize = 16 << 10;

/// Which neighbours read neighbouring memory, as far as an operation can tell.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Neighbours {
    /// The terms of one result, as in the sum of a row.
    Terms,
    Results,
}

/// A reducer that starts from zero, and combines with `op`.
pub(crate) fn from_zero(flow: &mut Dataflow, op: BinaryOp, dtype: DType) -> Reducer {
    let combine = flow.lambda(&[dtype; 2], |flow, pair| {
        vec![elementwise::binary(flow, op, [pair[0], pair[1]], dtype)]
    });
    Reducer::new(vec![flow.zeros(dtype, &[])], combine, Some(op))
}

/// The most terms that are combined in one go. Shorter runs keep more threads busy, and lose fewer
/// digits, but their totals have to be stored. A run that `is_shared` is spread over lanes.
fn longest_run(target: Target, results: usize, is_shared: bool) -> usize {
    let are_few = results < if target == Target::C { 4 } else { 64 };
    match results {
        _ if is_shared && are_few => 8 << 10,
        _ if is_shared => 64 << 10,
        0..4096 => 256,
        4096..65_536 => 2048,
        _ => MAX_SERIAL_TERMS,
    }
}

/// Tensors of shape `dims`, each of whose elements combines a term for every position in `over`.
pub(crate) fn fold(
    flow: &mut Dataflow,
    dims: &[usize],
    over: &[usize],
    reducer: &Reducer,
    terms: impl for<'b> Fn(&Code<'b>, &[Value<'b>], &[Value<'b>]) -> Term<'b> + 'static,
) -> Vec<Tensor> {
    let fold = Fold { over: over.to_vec(), reducer: reducer.clone(), terms: Rc::new(terms) };
    in_runs(flow, dims, fold, Neighbours::Results)
}

/// Cuts a long fold into runs, and then folds their totals.
pub(super) fn in_runs(
    flow: &mut Dataflow,
    dims: &[usize],
    fold: Fold,
    neighbours: Neighbours,
) -> Vec<Tensor> {
    let is_shared = neighbours == Neighbours::Terms && fold.reducer.unordered.is_some();
    let longest = longest_run(flow.device.target, count_of(dims), is_shared);
    if count_of(&fold.over) <= longest || count_of(dims) == 0 {
        return at_once(flow, dims, fold);
    }
    flow.check_extent(count_of(&fold.over) as u128 * 2);
    if flow.check().is_err() {
        return at_once(flow, dims, fold);
    }
    let Fold { over, reducer, terms } = fold;
    let runs = Tiling::new(&over, longest);
    let run_count = runs.count();
    // The runs are a new axis, placed so that the totals are read in the same way as the terms.
    let run_axis = if neighbours == Neighbours::Terms { dims.len() } else { 0 };
    let of_run = Fold {
        over: runs.tile_dims(),
        reducer: reducer.clone(),
        terms: Rc::new(move |code, axes, within| {
            let mut axes = axes.to_vec();
            let run = runs.tile(axes.remove(run_axis));
            let term = terms(code, &axes, &run.axes(within));
            Term { exists: term.exists & run.owns(within), ..term }
        }),
    };
    let totals = at_once(flow, &inserted(dims, run_axis, run_count), of_run);
    let of_totals = Fold {
        over: vec![run_count],
        reducer,
        terms: Rc::new(move |code, axes, run| {
            let axes = inserted(axes, run_axis, run[0]);
            let numbers = totals.iter().map(|&total| code.at(total, &axes)).collect();
            Term { numbers, exists: code.truth(true) }
        }),
    };
    in_runs(flow, dims, of_totals, neighbours)
}

fn inserted<T: Copy>(list: &[T], position: usize, entry: T) -> Vec<T> {
    [&list[..position], &[entry], &list[position..]].concat()
}

pub(super) fn at_once(flow: &mut Dataflow, dims: &[usize], fold: Fold) -> Vec<Tensor> {
    let Fold { over, reducer, terms } = fold.clone();
    let results = flow.formulas(&reducer.combine.result_dtypes(), dims, move |code, index| {
        let totals: Vec<_> = reducer.start(code).into_iter().map(NumberVariable::new).collect();
        let current = || totals.iter().map(|total| total.get()).collect::<Vec<_>>();
        code.for_each(&over, &|position| {
            let next = reducer.step(code, &current(), &terms(code, &index.axes, position));
            totals.iter().zip(next).for_each(|(total, next)| total.set(next));
        });
        current()
    });
    flow.describe(results[0], Template::Fold(fold));
    results
}

/// A [`fold`] with one result, no skipped terms, and a reducer [from zero](from_zero).
pub(crate) fn combine_all(
    flow: &mut Dataflow,
    op: BinaryOp,
    dtype: DType,
    dims: &[usize],
    over: &[usize],
    terms: impl for<'b> Fn(&Code<'b>, &[Value<'b>], &[Value<'b>]) -> Number<'b> + 'static,
) -> Tensor {
    let reducer = from_zero(flow, op, dtype);
    fold(flow, dims, over, &reducer, move |code, axes, position| Term {
        numbers: vec![terms(code, axes, position)],
        exists: code.truth(true),
    })[0]
}

pub(crate) fn sum(
    flow: &mut Dataflow,
    dtype: DType,
    dims: &[usize],
    over: &[usize],
    terms: impl for<'b> Fn(&Code<'b>, &[Value<'b>], &[Value<'b>]) -> Number<'b> + 'static,
) -> Tensor {
    combine_all(flow, BinaryOp::Add, dtype, dims, over, terms)
}

/// What lies side by side in a tensor of shape `dims`, when `axes` are folded.
pub(super) fn neighbours(dims: &[usize], axes: &[usize]) -> Neighbours {
    let last = dims.iter().rposition(|&size| size > 1);
    if last.is_some_and(|it| axes.contains(&it)) { Neighbours::Terms } else { Neighbours::Results }
}

/// Reduces the inputs together over `axes`.
pub(crate) fn reduce(
    flow: &mut Dataflow,
    inputs: Vec<Tensor>,
    axes: &[usize],
    reducer: &Reducer,
) -> Vec<Tensor> {
    let dims = flow.dims(inputs[0]);
    let kept = other_axes(dims.len(), &[axes]);
    let reduced = other_axes(dims.len(), &[&kept]);
    let result_dims = pick(&dims, &kept);
    let fold = Fold {
        over: pick(&dims, &reduced),
        reducer: reducer.clone(),
        terms: Rc::new(move |code, axes, position| {
            let mut source = vec![code.index(0); kept.len() + reduced.len()];
            place(&mut source, &kept, axes);
            place(&mut source, &reduced, position);
            let numbers = inputs.iter().map(|&input| code.at(input, &source)).collect();
            Term { numbers, exists: code.truth(true) }
        }),
    };
    in_runs(flow, &result_dims, fold, neighbours(&dims, axes))
}
