//! Stages that fold, with several totals under way at once.

use ebbtide_kernel::{DType, Target, Value};
use ebbtide_stablehlo::BinaryOp;

use super::each::run_of;
use super::{Job, MIN_INNER_LOOP, share};
use crate::flow::{Binding, Code, Fold, Index, Reducer, Term, Tiling, count_of, merge_last_axes};
use crate::number::{Number, NumberVariable};
use crate::stage::Stage;

/// The most results that C folds side by side, and the most lanes that share one result's terms.
pub(super) const MAX_LANES_ACROSS: usize = 512;
const MAX_LANES_ALONG: usize = 32;

pub(super) fn lanes_across(stage: &Stage<'_>, fold: &Fold, fixed: usize) -> Tiling {
    let most = MAX_LANES_ACROSS / fold.reducer.inits.len();
    Tiling::new(&stage.dims[fixed..], most.max(1))
}

/// Folds a tile of results. The loop over those is the innermost, so that it can be vectorised.
pub(super) fn across<'b>(job: &Job<'b>, fold: &Fold, outer: &[Value<'b>], unit: Value<'b>) {
    let Job { code, stage, .. } = job;
    let Fold { over, reducer, terms } = fold;
    let tile = lanes_across(stage, fold, outer.len()).tile(unit);
    let dtypes = reducer.combine.result_dtypes();
    let totals: Vec<_> = dtypes.iter().map(|&it| Binding::shared(code, it, tile.len())).collect();
    let load = |lane| totals.iter().map(|total| total.load(lane)).collect::<Vec<_>>();
    let store = |lane, numbers: Vec<_>| {
        totals.iter().zip(numbers).for_each(|(total, number)| total.store(lane, number));
    };
    code.repeat(tile.len(), |lane| store(lane, reducer.start(code)));
    code.for_each(over, &|position| {
        tile.for_each(code, MIN_INNER_LOOP / 2, &|lane, axes| {
            let term = terms(code, &[outer, axes].concat(), position);
            store(lane, reducer.step(code, &load(lane), &term));
        });
    });
    tile.for_each(code, MIN_INNER_LOOP / 2, &|lane, axes| {
        job.finish(&[(&[outer, axes].concat(), &load(lane))]);
    });
}

/// Folds one result, whose terms may come in any order.
pub(super) fn along<'b>(job: &Job<'b>, fold: &Fold, outer: &[Value<'b>], unit: Value<'b>) {
    let Job { code, stage, .. } = job;
    let builder = code.builder;
    let axes = [outer, &Index::from_flat(unit, &stage.dims[outer.len()..]).axes].concat();
    let finish = |total| {
        let init = fold.reducer.start(code)[0];
        job.finish(&[(&axes, &[combine(code, &fold.reducer, init, total)])]);
    };
    if builder.target() == Target::C {
        return finish(in_lanes(code, fold, &axes, job.anchor_dtype()));
    }
    let own = NumberVariable::new(fold.reducer.neutral(code));
    share(builder, count_of(&fold.over) / stage.width, |number| {
        let run = run_of(number, stage.width, &fold.over);
        let terms: Vec<_> =
            run.iter().map(|position| (fold.terms)(code, &axes, position)).collect();
        own.set(terms.iter().fold(own.get(), |total, it| fold.reducer.step(code, &[total], it)[0]));
    });
    over_workgroup(code, &fold.reducer, own.get(), job.anchor_dtype(), finish);
}

fn combine<'b>(code: &Code<'b>, reducer: &Reducer, a: Number<'b>, b: Number<'b>) -> Number<'b> {
    reducer.step(code, &[a], &Term { numbers: vec![b], exists: code.truth(true) })[0]
}

/// The total of all terms in C. Each lane takes every so many, and then the lanes are combined.
fn in_lanes<'b>(code: &Code<'b>, fold: &Fold, axes: &[Value<'b>], dtype: DType) -> Number<'b> {
    let Fold { over, reducer, terms } = fold;
    let loops = merge_last_axes(over, MIN_INNER_LOOP);
    let (&length, outer_loops) = loops.split_last().expect("there is a merged axis");
    let lanes = 1 << length.min(MAX_LANES_ALONG).ilog2();
    let totals = Binding::local(code, dtype, lanes);
    code.repeat(lanes, |lane| totals.store(lane, reducer.neutral(code)));
    code.for_each(outer_loops, &|outer| {
        let take = |first: Value<'b>, count| {
            code.repeat(count, |lane| {
                let position =
                    Index::from_axes(code.builder, &[outer, &[first + lane]].concat(), &loops);
                let term = terms(code, axes, &position.reshaped(&loops, over).axes);
                totals.store(lane, reducer.step(code, &[totals.load(lane)], &term)[0]);
            });
        };
        code.repeat(length / lanes, |round| take(round * lanes, lanes));
        take(code.index(length - length % lanes), length % lanes);
    });
    for half in (0..lanes.ilog2()).rev().map(|bit| 1usize << bit) {
        code.repeat(half, |lane| {
            totals.store(lane, combine(code, reducer, totals.load(lane), totals.load(lane + half)));
        });
    }
    totals.load(code.index(0))
}

/// Combines the `own` totals of a workgroup's threads, and has one thread `finish` the result.
fn over_workgroup<'b>(
    code: &Code<'b>,
    reducer: &Reducer,
    own: Number<'b>,
    dtype: DType,
    finish: impl FnOnce(Number<'b>),
) {
    let builder = code.builder;
    let thread = builder.thread();
    let totals = Binding::shared(code, dtype, builder.threads() as usize);
    let of_subgroup = match reducer.unordered {
        _ if dtype != DType::F32 || !code.flow.device.has_subgroups => None,
        Some(BinaryOp::Add) => Some(own.re.subgroup_sum()),
        Some(BinaryOp::Maximum) => Some(own.re.subgroup_max()),
        Some(BinaryOp::Minimum) => Some(-(-own.re).subgroup_max()),
        _ => None,
    };
    let count = if let Some(total) = of_subgroup {
        builder.when(builder.leads_subgroup(), || totals.store(builder.subgroup(), total.into()));
        builder.barrier();
        builder.subgroups()
    } else {
        totals.store(thread, own);
        builder.barrier();
        // Halving stops where one thread is quicker than more barriers.
        let mut count = builder.threads();
        while count > 16 {
            count /= 2;
            builder.when(thread.lt(count), || {
                let [a, b] = [thread, thread + count].map(|it| totals.load(it));
                totals.store(thread, combine(code, reducer, a, b));
            });
            builder.barrier();
        }
        code.index(count)
    };
    builder.when(thread.eq(0), || {
        let total = NumberVariable::new(totals.load(code.index(0)));
        builder.repeat_range(1, count, 1, |next| {
            total.set(combine(code, reducer, total.get(), totals.load(next)));
        });
        finish(total.get());
    });
}
