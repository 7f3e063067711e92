//! Reductions. Products, windows and linear algebra are all written as folds over their terms.

use std::rc::Rc;

use ebbtide_kernel::{DType, Target, Value};
use ebbtide_stablehlo::BinaryOp;

use super::{elementwise, other_axes, pick, place};
use crate::flow::{Binding, Code, Dataflow, Index, Lambda, Tensor, count_of};
use crate::number::{Number, NumberVariable};

/// The most results that a C kernel accumulates side by side, and the least that is worth it.
const MAX_LANES: usize = 64;
const MIN_LANES: usize = 8;

/// What one position adds to a fold's result.
pub(crate) struct Term<'b> {
    /// One number for each result.
    pub(crate) numbers: Vec<Number<'b>>,
    /// The term is skipped if this is false.
    pub(crate) exists: Value<'b>,
}

/// Gives the term for a result's axes, and the axes of a position that is folded over.
type Terms = Rc<dyn for<'b> Fn(&Code<'b>, &[Value<'b>], &[Value<'b>]) -> Term<'b>>;

/// How terms are combined. They keep their order, but may be grouped in any way, and each group
/// starts from `inits`.
#[derive(Clone)]
pub(crate) struct Reducer {
    pub(crate) inits: Vec<Tensor>,
    pub(crate) combine: Lambda,
}

impl Reducer {
    /// Starts from zero, and combines with `op`.
    pub(crate) fn from_zero(flow: &mut Dataflow, op: BinaryOp, dtype: DType) -> Self {
        let combine = flow.lambda(&[dtype; 2], |flow, pair| {
            vec![elementwise::binary(flow, op, [pair[0], pair[1]], dtype)]
        });
        Self { inits: vec![flow.zeros(dtype, &[])], combine }
    }

    pub(crate) fn start<'b>(&self, code: &Code<'b>) -> Vec<Number<'b>> {
        let inits = self.inits.iter().zip(self.combine.result_dtypes());
        inits.map(|(&init, dtype)| code.scalar(init).convert(dtype)).collect()
    }

    pub(crate) fn step<'b>(
        &self,
        code: &Code<'b>,
        totals: &[Number<'b>],
        term: &Term<'b>,
    ) -> Vec<Number<'b>> {
        let combined = code.apply(&self.combine, &[totals, &term.numbers].concat());
        combined.into_iter().zip(totals).map(|(new, &old)| new.when(term.exists, old)).collect()
    }
}

/// The most terms that one thread combines. Shorter runs give more threads, and lose fewer digits,
/// but their totals have to be stored.
fn longest_run(results: usize) -> usize {
    match results {
        0..64 => 256,
        64..4096 => 2048,
        _ => 32 << 10,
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
    fold_in_runs(flow, dims, over, reducer, Rc::new(terms))
}

fn fold_in_runs(
    flow: &mut Dataflow,
    dims: &[usize],
    over: &[usize],
    reducer: &Reducer,
    terms: Terms,
) -> Vec<Tensor> {
    let length = count_of(over);
    let longest = longest_run(count_of(dims));
    if length <= longest || count_of(dims) == 0 {
        return fold_at_once(flow, dims, over, reducer, terms);
    }
    let runs = length.div_ceil(longest);
    let run_length = length.div_ceil(runs);
    flow.check_extent(runs as u128 * run_length as u128);
    let over = over.to_vec();
    let of_run: Terms = Rc::new(move |code, axes, step| {
        let (run, axes) = axes.split_last().expect("the runs are an axis");
        let (position, is_due) = code.clamp(*run * run_length + step[0], length - 1);
        let term = terms(code, axes, &Index::from_flat(position, &over).axes);
        Term { exists: term.exists & is_due, ..term }
    });
    let totals = fold_at_once(flow, &[dims, &[runs]].concat(), &[run_length], reducer, of_run);
    fold(flow, dims, &[runs], reducer, move |code, axes, run| {
        let numbers = totals.iter().map(|&it| code.at(it, [axes, run].concat())).collect();
        Term { numbers, exists: code.truth(true) }
    })
}

fn fold_at_once(
    flow: &mut Dataflow,
    dims: &[usize],
    over: &[usize],
    reducer: &Reducer,
    terms: Terms,
) -> Vec<Tensor> {
    let over = over.to_vec();
    let reducer = reducer.clone();
    flow.formulas(&reducer.combine.result_dtypes(), dims, move |code, index| {
        let totals: Vec<_> = reducer.start(code).into_iter().map(NumberVariable::new).collect();
        let current = || totals.iter().map(|total| total.get()).collect::<Vec<_>>();
        code.for_each(&over, &|position| {
            let next = reducer.step(code, &current(), &terms(code, &index.axes, position));
            totals.iter().zip(next).for_each(|(total, next)| total.set(next));
        });
        current()
    })
}

/// A [`fold`] with one result, no skipped terms, and a reducer [from zero](Reducer::from_zero).
pub(crate) fn combine_all(
    flow: &mut Dataflow,
    op: BinaryOp,
    dtype: DType,
    dims: &[usize],
    over: &[usize],
    terms: impl for<'b> Fn(&Code<'b>, &[Value<'b>], &[Value<'b>]) -> Number<'b> + 'static,
) -> Tensor {
    let reducer = Reducer::from_zero(flow, op, dtype);
    fold(flow, dims, over, &reducer, move |code, axes, position| Term {
        numbers: vec![terms(code, axes, position)],
        exists: code.truth(true),
    })[0]
}

/// Sums terms, of which neighbours along the result's last axis read neighbouring elements.
///
/// In C, each item then makes a run of results at once, in a loop that can be vectorised.
pub(crate) fn sum(
    flow: &mut Dataflow,
    dtype: DType,
    dims: &[usize],
    over: &[usize],
    terms: impl for<'b> Fn(&Code<'b>, &[Value<'b>], &[Value<'b>]) -> Number<'b> + 'static,
) -> Tensor {
    let (&columns, outer_dims) = dims.split_last().unwrap_or((&1, &[]));
    let has_lanes = flow.device.target == Target::C && !flow.is_in_lambda() && columns >= MIN_LANES;
    if !has_lanes || !(MIN_LANES..=longest_run(count_of(dims))).contains(&count_of(over)) {
        return combine_all(flow, BinaryOp::Add, dtype, dims, over, terms);
    }
    let lanes = 1 << columns.min(MAX_LANES).ilog2();
    let over = over.to_vec();
    let result = flow.blank(dtype, dims);
    let items = [outer_dims, &[columns.div_ceil(lanes)]].concat();
    flow.update(&[result], &items, move |code, item, targets| {
        let (run, outer) = item.axes.split_last().expect("the runs are an axis");
        // The last run is moved back to fit, and stores only what the one before does not.
        let first_own = *run * lanes;
        let first = first_own.min(columns - lanes);
        let axes = |lane| [outer, &[first + lane]].concat();
        let totals = Binding::local(code, dtype, lanes);
        code.repeat(lanes, |lane| totals.store(lane, code.number(dtype, 0)));
        code.for_each(&over, &|position| {
            code.repeat(lanes, |lane| {
                totals.store(lane, totals.load(lane) + terms(code, &axes(lane), position));
            });
        });
        code.repeat(lanes, |lane| {
            let flat = code.index_in(result, axes(lane)).flat;
            let store = || targets[0].store(flat, totals.load(lane));
            code.builder.when((first + lane).ge(first_own), store);
        });
    })[0]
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
    fold(flow, &pick(&dims, &kept), &pick(&dims, &reduced), reducer, move |code, axes, position| {
        let mut source = vec![code.index(0); kept.len() + reduced.len()];
        place(&mut source, &kept, axes);
        place(&mut source, &reduced, position);
        let numbers = inputs.iter().map(|&input| code.at(input, &source)).collect();
        Term { numbers, exists: code.truth(true) }
    })
}
