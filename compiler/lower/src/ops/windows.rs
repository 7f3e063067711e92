//! The operations that slide a window over a padded tensor.

use ebbtide_kernel::Value;
use ebbtide_stablehlo::WindowAxis;

use super::fold::fold;
use super::movement::{PaddedAxis, find_all, reverse};
use super::scan::scan;
use crate::flow::{Code, Dataflow, Index, Lambda, Reducer, Tensor, Term};
use crate::number::NumberVariable;

/// A cumulative reduction along a shorter axis is done as any other window is.
const MIN_SCAN_LENGTH: usize = 16;

pub(super) struct Window {
    axes: Vec<WindowAxis>,
    padded: Vec<PaddedAxis>,
}

impl Window {
    /// A window over a tensor of `sizes`, which stops at `stops` positions along each axis.
    pub(super) fn new(
        flow: &mut Dataflow,
        axes: &[WindowAxis],
        sizes: &[usize],
        stops: &[usize],
    ) -> Self {
        let mut padded = Vec::new();
        for ((axis, &size), &stops) in axes.iter().zip(sizes).zip(stops) {
            let span = |count: usize, step: usize| count.saturating_sub(1) as u128 * step as u128;
            let reach = span(stops, axis.stride) + span(axis.size, axis.window_dilation);
            padded.push(PaddedAxis::new(flow, size, axis.base_dilation, axis.low, reach));
        }
        Self { axes: axes.to_vec(), padded }
    }

    /// The element at `offsets` within the window at `stop`, and whether it is not padding.
    pub(super) fn find<'b>(
        &self,
        code: &Code<'b>,
        stop: &[Value<'b>],
        offsets: &[Value<'b>],
    ) -> (Vec<Value<'b>>, Value<'b>) {
        let positions = self.axes.iter().zip(stop).zip(offsets).map(|((axis, &stop), &offset)| {
            let offset = if axis.reversed { code.index(axis.size - 1) - offset } else { offset };
            stop * axis.stride + offset * axis.window_dilation
        });
        find_all(code, &self.padded, positions)
    }
}

fn sizes(window: &[WindowAxis]) -> Vec<usize> {
    window.iter().map(|axis| axis.size).collect()
}

/// If the window makes a cumulative reduction, as JAX's `cumsum` does, returns its axis and whether
/// it runs backwards.
fn as_scan(window: &[WindowAxis], dims: &[usize]) -> Option<(usize, bool)> {
    let is_dense = |it: &WindowAxis| [it.stride, it.base_dilation, it.window_dilation] == [1; 3];
    let mut moving = (0..dims.len()).filter(|&axis| {
        let WindowAxis { size, low, high, .. } = window[axis];
        (size, low, high) != (1, 0, 0)
    });
    let axis = moving.next().filter(|_| moving.next().is_none() && window.iter().all(is_dense))?;
    let WindowAxis { size, low, high, .. } = window[axis];
    let is_whole = size == dims[axis] && size >= MIN_SCAN_LENGTH;
    let is_one_sided = low.min(high) == 0 && low.max(high) == size as i64 - 1;
    (is_whole && is_one_sided).then_some((axis, low == 0))
}

/// Reduces each window, without its padding.
pub(crate) fn reduce_window(
    flow: &mut Dataflow,
    inputs: Vec<Tensor>,
    dims: &[usize],
    window: &[WindowAxis],
    reducer: &Reducer,
) -> Vec<Tensor> {
    let input_dims = flow.dims(inputs[0]);
    if let Some((axis, is_backwards)) =
        as_scan(window, &input_dims).filter(|_| !flow.is_in_lambda())
    {
        if !is_backwards {
            return scan(flow, &inputs, axis, reducer);
        }
        let reverse_all = |flow: &mut Dataflow, tensors: &[Tensor]| -> Vec<Tensor> {
            tensors.iter().map(|&tensor| reverse(flow, tensor, &[axis])).collect()
        };
        let reversed = reverse_all(flow, &inputs);
        let reducer = Reducer { combine: reducer.combine.flipped(), ..reducer.clone() };
        let scanned = scan(flow, &reversed, axis, &reducer);
        return reverse_all(flow, &scanned);
    }
    let over = sizes(window);
    let window = Window::new(flow, window, &input_dims, dims);
    fold(flow, dims, &over, reducer, move |code, stop, offsets| {
        let (source, exists) = window.find(code, stop, offsets);
        Term { numbers: inputs.iter().map(|&input| code.at(input, &source)).collect(), exists }
    })
}

/// Combines each element of `source` into the place that `select` picks in its window of `operand`.
///
/// Each window first notes its choice. Each place then looks at the windows that cover it, so no
/// two threads write one element.
pub(crate) fn select_and_scatter(
    flow: &mut Dataflow,
    operand: Tensor,
    source: Tensor,
    window: &[WindowAxis],
    select: Lambda,
    reducer: &Reducer,
) -> Tensor {
    let dims = flow.dims(operand);
    let stops = flow.dims(source);
    let over = sizes(window);
    let forwards = Window::new(flow, window, &dims, &stops);
    let window_sizes = over.clone();
    let choices = flow.formula(flow.index_dtype(), &stops, move |code, stop| {
        let choice = code.builder.variable(code.index(-1));
        let best = NumberVariable::new(code.number(operand.dtype, 0));
        code.for_each(&window_sizes, &|offsets| {
            let (position, exists) = forwards.find(code, &stop.axes, offsets);
            let position = code.index_in(operand, position);
            let candidate = code.read(operand, &position);
            let keeps_best = code.apply(&select, &[best.get(), candidate])[0].re;
            code.builder.when(exists & (choice.get().lt(0) | !keeps_best), || {
                choice.set(position.flat);
                best.set(candidate);
            });
        });
        choice.get().into()
    });

    // The windows' starts are an axis too, which is dilated by the stride.
    let mut backwards = Vec::new();
    for ((axis, &stops), &size) in window.iter().zip(stops.iter()).zip(dims.iter()) {
        let low = (axis.size as i64 - 1).saturating_sub(axis.low);
        backwards.push(PaddedAxis::new(flow, stops, axis.stride, low, (size + axis.size) as u128));
    }
    fold(flow, &dims.clone(), &over, reducer, move |code, axes, offsets| {
        let starts = axes.iter().zip(offsets).map(|(&axis, &offset)| axis + offset);
        let (stop, exists) = find_all(code, &backwards, starts);
        let own = Index::from_axes(code.builder, axes, &dims).flat;
        let is_chosen = code.at(choices, &stop).re.eq(own);
        Term { numbers: vec![code.at(source, &stop)], exists: exists & is_chosen }
    })[0]
}
