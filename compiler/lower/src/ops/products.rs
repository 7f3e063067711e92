//! General dot products and convolutions. Narrow floats are summed in `float32`.

use ebbtide_kernel::DType;
use ebbtide_stablehlo::{ConvolutionDimensions, DotDimensions, WindowAxis};

use super::elementwise::convert;
use super::fold::sum;
use super::windows::Window;
use super::{other_axes, pick, place};
use crate::flow::{Dataflow, Tensor};
use crate::number::working_dtype;

pub(crate) fn dot(
    flow: &mut Dataflow,
    [lhs, rhs]: [Tensor; 2],
    dtype: DType,
    dims: &[usize],
    numbers: &DotDimensions,
) -> Tensor {
    let working = working_dtype(dtype);
    let numbers = numbers.clone();
    let lhs_rank = flow.dims(lhs).len();
    let rhs_rank = flow.dims(rhs).len();
    let lhs_free = other_axes(lhs_rank, &[&numbers.lhs_batching, &numbers.lhs_contracting]);
    let rhs_free = other_axes(rhs_rank, &[&numbers.rhs_batching, &numbers.rhs_contracting]);
    let over = pick(&flow.dims(lhs), &numbers.lhs_contracting);
    let total = sum(flow, working, dims, &over, move |code, axes, position| {
        let (batch, free) = axes.split_at(numbers.lhs_batching.len());
        let (rows, columns) = free.split_at(lhs_free.len());
        let mut left = vec![code.index(0); lhs_rank];
        place(&mut left, &numbers.lhs_batching, batch);
        place(&mut left, &numbers.lhs_contracting, position);
        place(&mut left, &lhs_free, rows);
        let mut right = vec![code.index(0); rhs_rank];
        place(&mut right, &numbers.rhs_batching, batch);
        place(&mut right, &numbers.rhs_contracting, position);
        place(&mut right, &rhs_free, columns);
        code.at(lhs, left).convert(working) * code.at(rhs, right).convert(working)
    });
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

pub(crate) fn convolution(
    flow: &mut Dataflow,
    convolution: Convolution<'_>,
    dtype: DType,
    dims: &[usize],
) -> Tensor {
    let Convolution { input, kernel, numbers, window, feature_groups, batch_groups } = convolution;
    let working = working_dtype(dtype);
    let numbers = numbers.clone();
    let rank = dims.len();
    let batch_size = dims[numbers.output_batch];
    let features = dims[numbers.output_feature];
    let channels = flow.dims(kernel)[numbers.kernel_input_feature];
    let input_sizes = pick(&flow.dims(input), &numbers.input_spatial);
    let window = Window::new(flow, window, &input_sizes, &pick(dims, &numbers.output_spatial));
    let over = [pick(&flow.dims(kernel), &numbers.kernel_spatial), vec![channels]].concat();

    let total = sum(flow, working, dims, &over, move |code, axes, position| {
        let (&channel, offsets) = position.split_last().expect("the channels are an axis");
        let feature = axes[numbers.output_feature];
        let group_among = |groups: usize| feature / (features / groups);
        let (spatial, exists) = window.find(code, &pick(axes, &numbers.output_spatial), offsets);

        let mut source = vec![code.index(0); rank];
        source[numbers.input_batch] =
            group_among(batch_groups) * batch_size + axes[numbers.output_batch];
        source[numbers.input_feature] = group_among(feature_groups) * channels + channel;
        place(&mut source, &numbers.input_spatial, &spatial);
        let mut weight = vec![feature; rank];
        weight[numbers.kernel_input_feature] = channel;
        place(&mut weight, &numbers.kernel_spatial, offsets);

        let element = code.at(input, source).convert(working).or_zero(exists);
        element * code.at(kernel, weight).convert(working)
    });
    convert(flow, total, dtype)
}
