//! The operations that move elements to positions which are known in advance.

use ebbtide_kernel::{DType, Value};
use ebbtide_stablehlo::Padding;

use super::{around_axis, place};
use crate::flow::{Code, Dataflow, Tensor};
use crate::number::{Number, NumberVariable};

/// The most tensors that one formula joins. Each takes one of its kernel's bindings.
const MAX_JOINED: usize = 8;

pub(crate) fn iota(flow: &mut Dataflow, dtype: DType, dims: &[usize], axis: usize) -> Tensor {
    flow.formula(dtype, dims, move |_, index| Number::from(index.axes[axis]).convert(dtype))
}

/// The operand's axis `i` is the result's `axes[i]`, and has that size or size 1.
pub(crate) fn broadcast(
    flow: &mut Dataflow,
    operand: Tensor,
    dims: &[usize],
    axes: &[usize],
) -> Tensor {
    if axes.is_sorted() && crate::flow::count_of(dims) == flow.count(operand) {
        return flow.reshape(operand, dims);
    }
    let sources: Vec<_> = axes.iter().copied().zip(flow.dims(operand).to_vec()).collect();
    flow.formula(operand.dtype, dims, move |code, index| {
        let source = |&(axis, size): &(usize, usize)| match size {
            1 => code.index(0),
            _ => index.axes[axis],
        };
        code.at(operand, sources.iter().map(source).collect::<Vec<_>>())
    })
}

/// The result's axis `i` is the operand's `permutation[i]`.
pub(crate) fn transpose(flow: &mut Dataflow, operand: Tensor, permutation: &[usize]) -> Tensor {
    let dims = super::pick(&flow.dims(operand), permutation);
    let mut axes = vec![0; dims.len()];
    place(&mut axes, permutation, &(0..dims.len()).collect::<Vec<_>>());
    broadcast(flow, operand, &dims, &axes)
}

pub(crate) fn reverse(flow: &mut Dataflow, operand: Tensor, axes: &[usize]) -> Tensor {
    let dims = flow.dims(operand);
    let axes = axes.to_vec();
    flow.formula(operand.dtype, &dims.clone(), move |code, index| {
        let mut source = index.axes.clone();
        axes.iter().for_each(|&axis| source[axis] = code.index(dims[axis] - 1) - source[axis]);
        code.at(operand, source)
    })
}

/// Along each axis, `dims` elements from `starts` on, in steps of `strides`.
pub(crate) fn slice(
    flow: &mut Dataflow,
    operand: Tensor,
    dims: &[usize],
    starts: &[usize],
    strides: &[usize],
) -> Tensor {
    if *dims == *flow.dims(operand) {
        return operand;
    }
    let steps: Vec<_> = starts.iter().copied().zip(strides.iter().copied()).collect();
    flow.formula(operand.dtype, dims, move |code, index| {
        let axes = index.axes.iter().zip(&steps);
        let source = axes.map(|(&axis, &(start, stride))| axis * stride + start);
        code.at(operand, source.collect::<Vec<_>>())
    })
}

/// The first `dims` elements along each axis.
pub(crate) fn corner(flow: &mut Dataflow, operand: Tensor, dims: &[usize]) -> Tensor {
    slice(flow, operand, dims, &vec![0; dims.len()], &vec![1; dims.len()])
}

pub(crate) fn concatenate(flow: &mut Dataflow, inputs: &[Tensor], axis: usize) -> Tensor {
    if let [only] = inputs {
        return *only;
    }
    if inputs.len() > MAX_JOINED {
        let groups = inputs.chunks(MAX_JOINED).map(|group| concatenate(flow, group, axis));
        let groups: Vec<_> = groups.collect();
        return concatenate(flow, &groups, axis);
    }
    let dtype = inputs[0].dtype;
    let mut dims = flow.dims(inputs[0]).to_vec();
    let mut pieces = Vec::new();
    let mut three = [0; 3];
    dims[axis] = 0;
    for &input in inputs {
        let piece;
        (piece, three) = around_axis(flow, input, axis);
        if three[1] > 0 {
            pieces.push((piece, dims[axis], three[1]));
        }
        dims[axis] += three[1];
    }
    three[1] = dims[axis];
    let joined = flow.array(dtype, three, move |code, [outer, position, inner]| {
        let element = NumberVariable::new(code.number(dtype, 0));
        for &(piece, start, length) in &pieces {
            let (within, is_inside) = code.clamp(position - start, length - 1);
            code.builder.when(is_inside, || element.set(code.at(piece, [outer, within, inner])));
        }
        element.get()
    });
    flow.reshape(joined, &dims)
}

/// An axis that has been dilated, and then padded at its start.
#[derive(Clone, Copy)]
pub(super) struct PaddedAxis {
    /// The number of its own elements.
    size: usize,
    /// The distance between those.
    dilation: usize,
    low: i64,
}

impl PaddedAxis {
    /// `reach` is above every position that will be looked up.
    pub(super) fn new(
        flow: &mut Dataflow,
        size: usize,
        dilation: usize,
        low: i64,
        reach: u128,
    ) -> Self {
        let dilation = if size > 1 { dilation } else { 1 };
        flow.check_extent(size as u128 * dilation as u128);
        flow.check_extent(reach + u128::from(low.unsigned_abs()));
        Self { size, dilation, low }
    }

    /// The element at `position`, and whether there is one. If not, it is some other element.
    pub(super) fn find<'b>(self, code: &Code<'b>, position: Value<'b>) -> (Value<'b>, Value<'b>) {
        if self.size == 0 {
            return (code.index(0), code.truth(false));
        }
        let (dilated, is_inside) = code.clamp(position - self.low, (self.size - 1) * self.dilation);
        (dilated / self.dilation, is_inside & (dilated % self.dilation).eq(0))
    }
}

/// Looks up a position along each of `axes`. Returns the elements, and whether all of them exist.
pub(super) fn find_all<'b>(
    code: &Code<'b>,
    axes: &[PaddedAxis],
    positions: impl IntoIterator<Item = Value<'b>>,
) -> (Vec<Value<'b>>, Value<'b>) {
    let found = axes.iter().zip(positions).map(|(axis, position)| axis.find(code, position));
    let (elements, exist): (Vec<_>, Vec<_>) = found.unzip();
    (elements, exist.into_iter().fold(code.truth(true), |all, exists| all & exists))
}

pub(crate) fn pad(
    flow: &mut Dataflow,
    operand: Tensor,
    filler: Tensor,
    dims: &[usize],
    padding: &[Padding],
) -> Tensor {
    let mut axes = Vec::new();
    for ((&size, &padded), it) in flow.dims(operand).iter().zip(dims).zip(padding) {
        axes.push(PaddedAxis::new(flow, size, it.interior + 1, it.low, padded as u128));
    }
    flow.formula(operand.dtype, dims, move |code, index| {
        let (source, exists) = find_all(code, &axes, index.axes.iter().copied());
        code.at(operand, source).when(exists, code.scalar(filler))
    })
}
