//! Cumulative reductions, in linear time.
//!
//! Each thread scans one run of the axis. The runs' totals are then scanned in the same way, and
//! each element is combined with the total of all the runs before its own.

use ebbtide_stablehlo::BinaryOp;

use super::around_axis;
use super::elementwise::convert;
use super::fold::from_zero;
use crate::flow::{Dataflow, Reducer, Tensor, Term};
use crate::number::{NumberVariable, working_dtype};

const RUN_LENGTH: usize = 256;

/// For each position along `axis`, the reduction of the inputs up to it and including it.
pub(super) fn scan(
    flow: &mut Dataflow,
    inputs: &[Tensor],
    axis: usize,
    reducer: &Reducer,
) -> Vec<Tensor> {
    let dtype = reducer.combine.result_dtypes()[0];
    let wide = working_dtype(dtype);
    if let Some(op @ (BinaryOp::Add | BinaryOp::Multiply)) = reducer.unordered
        && wide != dtype
    {
        // A narrow running total would soon be too coarse for its terms to change it.
        let [input, init] = [inputs[0], reducer.inits[0]].map(|it| convert(flow, it, wide));
        let reducer = Reducer { inits: vec![init], ..from_zero(flow, op, wide) };
        let totals = scan(flow, &[input], axis, &reducer)[0];
        return vec![convert(flow, totals, dtype)];
    }
    let dims = flow.dims(inputs[0]);
    let (_, three) = around_axis(flow, inputs[0], axis);
    let inputs = inputs.iter().map(|&input| flow.reshape(input, &three)).collect();
    let mut results = scan_runs(flow, inputs, three, reducer.clone());
    if three[1] > RUN_LENGTH {
        results = add_earlier_runs(flow, results, three, reducer.clone());
    }
    results.into_iter().map(|result| flow.reshape(result, &dims)).collect()
}

fn scan_runs(
    flow: &mut Dataflow,
    inputs: Vec<Tensor>,
    dims: [usize; 3],
    reducer: Reducer,
) -> Vec<Tensor> {
    let [outers, length, inners] = dims;
    let dtypes = reducer.combine.result_dtypes();
    let results: Vec<_> = dtypes.iter().map(|&dtype| flow.blank(dtype, &dims)).collect();
    let items = [outers, length.div_ceil(RUN_LENGTH), inners];
    flow.update(&results, &items, move |code, item, targets| {
        let [outer, run, inner] = item.fixed();
        let totals: Vec<_> = reducer.start(code).into_iter().map(NumberVariable::new).collect();
        code.repeat(length.min(RUN_LENGTH), |step| {
            let (position, is_due) = code.clamp(run * RUN_LENGTH + step, length - 1);
            let index = code.index_in(inputs[0], [outer, position, inner]);
            code.builder.when(is_due, || {
                let numbers = inputs.iter().map(|&input| code.read(input, &index)).collect();
                let so_far: Vec<_> = totals.iter().map(|total| total.get()).collect();
                let next = reducer.step(code, &so_far, &Term { numbers, exists: code.truth(true) });
                for ((total, target), next) in totals.iter().zip(targets).zip(next) {
                    total.set(next);
                    target.store(index.flat, next);
                }
            });
        });
    })
}

fn add_earlier_runs(
    flow: &mut Dataflow,
    scanned: Vec<Tensor>,
    dims: [usize; 3],
    reducer: Reducer,
) -> Vec<Tensor> {
    let [outers, length, inners] = dims;
    let whole_runs = [outers, length.div_ceil(RUN_LENGTH) - 1, inners];
    let last_of_each_run = |&tensor: &Tensor| {
        flow.array(tensor.dtype, whole_runs, move |code, [outer, run, inner]| {
            code.at(tensor, [outer, run * RUN_LENGTH + (RUN_LENGTH - 1), inner])
        })
    };
    let totals: Vec<_> = scanned.iter().map(last_of_each_run).collect();
    let totals = scan(flow, &totals, 1, &reducer);
    flow.formulas(&reducer.combine.result_dtypes(), &dims, move |code, index| {
        let [outer, position, inner] = index.fixed();
        let (run_before, exists) = code.clamp(position / RUN_LENGTH - 1, whole_runs[1] - 1);
        let earlier = totals.iter().map(|&total| code.at(total, [outer, run_before, inner]));
        let own: Vec<_> = scanned.iter().map(|&tensor| code.read(tensor, index)).collect();
        let combined =
            code.apply(&reducer.combine, &earlier.chain(own.clone()).collect::<Vec<_>>());
        combined.into_iter().zip(own).map(|(combined, own)| combined.when(exists, own)).collect()
    })
}
