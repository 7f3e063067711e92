//! General dot products and convolutions. Narrow floats are summed in `float32`.

use std::rc::Rc;

use ebbtide_kernel::{DType, Target};
use ebbtide_stablehlo::{BinaryOp, ConvolutionDimensions, DotDimensions, WindowAxis};

use super::elementwise::convert;
use super::fold::{self, MAX_SERIAL_TERMS, Neighbours};
use super::windows::Window;
use super::{other_axes, pick, place};
use crate::flow::{Dataflow, Factors, Fold, Product, Template, Tensor, Term, Tiling, count_of};
use crate::number::working_dtype;

/// A product whose matrices take fewer multiplications than this is an ordinary fold.
const MIN_TILED_WORK: usize = 4096;
/// The fewest terms of a run, when a deep product is cut into runs to keep more threads busy.
const MIN_RUN: usize = 512;

/// Factors of `float16` stay so for as long as they can, since some GPUs multiply those as they are.
fn factor_dtype(operands: [Tensor; 2], working: DType) -> DType {
    let are_halves = operands.iter().all(|it| it.dtype == DType::F16) && working == DType::F32;
    if are_halves { DType::F16 } else { working }
}

pub(crate) fn dot(
    flow: &mut Dataflow,
    operands: [Tensor; 2],
    dtype: DType,
    dims: &[usize],
    numbers: &DotDimensions,
) -> Tensor {
    let working = working_dtype(dtype);
    let factor_dtype = factor_dtype(operands, working);
    let [lhs, rhs] = operands;
    let [lhs_dims, rhs_dims] = operands.map(|it| flow.dims(it));
    let batch_end = numbers.lhs_batching.len();
    let rows_end = lhs_dims.len() - numbers.lhs_contracting.len();
    let [batch, rows, columns]: [Vec<_>; 3] =
        [0..batch_end, batch_end..rows_end, rows_end..dims.len()].map(Iterator::collect);

    let factors = |operand, batching: &[usize], contracting: &[usize], own: &[usize]| -> Factors {
        let rank = batching.len() + contracting.len() + own.len();
        let kept = [batching, &other_axes(rank, &[batching, contracting])].concat();
        let result_axes = [&batch, own].concat();
        let contracting = contracting.to_vec();
        Rc::new(move |code, axes, position| {
            let mut source = vec![code.index(0); rank];
            place(&mut source, &kept, &pick(axes, &result_axes));
            place(&mut source, &contracting, position);
            code.at(operand, source).convert(factor_dtype)
        })
    };
    let product = Product {
        factor_dtype,
        lhs: factors(lhs, &numbers.lhs_batching, &numbers.lhs_contracting, &rows),
        rhs: factors(rhs, &numbers.rhs_batching, &numbers.rhs_contracting, &columns),
        depth: pick(&lhs_dims, &numbers.lhs_contracting),
        batch,
        rows,
        columns,
    };
    let neighbours = match flow.count(lhs) > flow.count(rhs) {
        true => fold::neighbours(&lhs_dims, &numbers.lhs_contracting),
        false => fold::neighbours(&rhs_dims, &numbers.rhs_contracting),
    };
    let total = multiply(flow, working, dims, product, neighbours);
    convert(flow, total, dtype)
}

pub(crate) struct Convolution<'a> {
    pub(crate) input: Tensor,
    pub(crate) kernel: Tensor,
    pub(crate) numbers: &'a ConvolutionDimensions,
    pub(crate) window: &'a [WindowAxis],
    pub(crate) feature_groups: usize,
    pub(crate) batch_groups: usize,
}

/// A product of the input's patches and the kernel. The patches are never stored whole.
pub(crate) fn convolution(
    flow: &mut Dataflow,
    convolution: Convolution<'_>,
    dtype: DType,
    dims: &[usize],
) -> Tensor {
    let Convolution { input, kernel, numbers, window, feature_groups, batch_groups } = convolution;
    let working = working_dtype(dtype);
    let factor_dtype = factor_dtype([input, kernel], working);
    let rank = dims.len();
    let kernel_dims = flow.dims(kernel);
    let channels = kernel_dims[numbers.kernel_input_feature];
    let input_sizes = pick(&flow.dims(input), &numbers.input_spatial);
    let window = Window::new(flow, window, &input_sizes, &pick(dims, &numbers.output_spatial));

    // The features become two axes: a group, and a feature of that group.
    let groups = feature_groups.max(batch_groups);
    let group_axis = numbers.output_feature;
    let features = dims[group_axis] / groups;
    let split_dims = [&dims[..group_axis], &[groups, features], &dims[group_axis + 1..]].concat();
    let moved = |&axis: &usize| axis + usize::from(axis > group_axis);
    let image_axis = moved(&numbers.output_batch);
    let images = split_dims[image_axis];
    let spatial_axes: Vec<_> = numbers.output_spatial.iter().map(moved).collect();

    // The terms come in the order of the kernel's elements.
    let kernel_feature = numbers.kernel_output_feature;
    let depth_axes = other_axes(rank, &[&[kernel_feature]]);
    let in_depth = |&axis: &usize| axis - usize::from(axis > kernel_feature);
    let channel_axis = in_depth(&numbers.kernel_input_feature);
    let offset_axes: Vec<_> = numbers.kernel_spatial.iter().map(in_depth).collect();

    let numbers = numbers.clone();
    let product = Product {
        factor_dtype,
        batch: vec![group_axis],
        rows: other_axes(rank + 1, &[&[group_axis, group_axis + 1]]),
        columns: vec![group_axis + 1],
        depth: pick(&kernel_dims, &depth_axes),
        lhs: Rc::new(move |code, axes, position| {
            let stop = pick(axes, &spatial_axes);
            let (spatial, exists) = window.find(code, &stop, &pick(position, &offset_axes));
            let group_among = |groups: usize| axes[group_axis] * usize::from(groups > 1);
            let mut source = vec![code.index(0); rank];
            source[numbers.input_batch] = group_among(batch_groups) * images + axes[image_axis];
            source[numbers.input_feature] =
                group_among(feature_groups) * channels + position[channel_axis];
            place(&mut source, &numbers.input_spatial, &spatial);
            code.at(input, source).convert(factor_dtype).or_zero(exists)
        }),
        rhs: Rc::new(move |code, axes, position| {
            let mut source = position.to_vec();
            source.insert(kernel_feature, axes[group_axis] * features + axes[group_axis + 1]);
            code.at(kernel, source).convert(factor_dtype)
        }),
    };
    let total = multiply(flow, working, &split_dims, product, Neighbours::Results);
    let total = flow.reshape(total, dims);
    convert(flow, total, dtype)
}

/// Adds `product`: in tiles if it has matrices that are worth it, and otherwise as a fold.
fn multiply(
    flow: &mut Dataflow,
    dtype: DType,
    dims: &[usize],
    mut product: Product,
    neighbours: Neighbours,
) -> Tensor {
    // Neighbouring columns are computed together, so they should be neighbours in the result.
    let last_long = |axes: &[usize]| axes.iter().copied().filter(|&axis| dims[axis] > 1).max();
    if last_long(&product.rows) > last_long(&product.columns) {
        std::mem::swap(&mut product.rows, &mut product.columns);
        std::mem::swap(&mut product.lhs, &mut product.rhs);
    }
    let [rows, columns] = [&product.rows, &product.columns].map(|it| count_of(&pick(dims, it)));
    let depth = count_of(&product.depth);
    let is_c = flow.device.target == Target::C;
    let suits = match is_c {
        true => matches!(dtype, DType::F32 | DType::F64) && rows >= 2 && columns >= 2,
        false => matches!(dtype, DType::F32 | DType::I32) && rows >= 2 && columns >= 8,
    };
    flow.check_extent(depth as u128 * 2);
    let is_large = count_of(&[rows, columns, depth]) >= MIN_TILED_WORK && count_of(dims) > 0;
    if !suits || !is_large || flow.is_in_lambda() || flow.check().is_err() {
        let fold = as_fold(flow, dtype, &product);
        return fold::in_runs(flow, dims, fold, neighbours)[0];
    }

    // This many results are enough to keep a device busy.
    let enough: usize = if is_c { 1 << 17 } else { 1 << 18 };
    let mut longest = (depth / (enough / count_of(dims)).clamp(1, 64)).max(MIN_RUN);
    if !is_c {
        longest = longest.min(MAX_SERIAL_TERMS);
    }
    if depth < 2 * longest {
        return in_tiles(flow, dtype, dims, product);
    }
    let runs = Tiling::new(&product.depth, longest.min(1 << 20));
    let totals = in_tiles(flow, dtype, &[&[runs.count()], dims].concat(), in_runs(product, &runs));
    fold::sum(flow, dtype, dims, &[runs.count()], move |code, axes, run| {
        code.at(totals, [run, axes].concat())
    })
}

fn as_fold(flow: &mut Dataflow, dtype: DType, product: &Product) -> Fold {
    let Product { depth, lhs, rhs, .. } = product.clone();
    Fold {
        over: depth,
        reducer: fold::from_zero(flow, BinaryOp::Add, dtype),
        terms: Rc::new(move |code, axes, position| Term {
            numbers: vec![
                lhs(code, axes, position).convert(dtype) * rhs(code, axes, position).convert(dtype),
            ],
            exists: code.truth(true),
        }),
    }
}

fn in_tiles(flow: &mut Dataflow, dtype: DType, dims: &[usize], product: Product) -> Tensor {
    let fold = as_fold(flow, dtype, &product);
    let result = fold::at_once(flow, dims, fold)[0];
    flow.describe(result, Template::Product(product));
    result
}

/// The product that has a new first axis, with the sum over one of `runs` at each position.
fn in_runs(product: Product, runs: &Tiling) -> Product {
    let moved = |axes: &[usize]| axes.iter().map(|axis| axis + 1).collect::<Vec<_>>();
    let of_run = |factors: Factors| -> Factors {
        let runs = runs.clone();
        Rc::new(move |code, axes, within| {
            let run = runs.tile(axes[0]);
            factors(code, &axes[1..], &run.axes(within)).or_zero(run.owns(within))
        })
    };
    Product {
        batch: [vec![0], moved(&product.batch)].concat(),
        rows: moved(&product.rows),
        columns: moved(&product.columns),
        depth: runs.tile_dims(),
        lhs: of_run(product.lhs),
        rhs: of_run(product.rhs),
        factor_dtype: product.factor_dtype,
    }
}
