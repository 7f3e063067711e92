//! The operations whose positions are data: dynamic slices and their updates, gather and scatter.

use ebbtide_kernel::Value;
use ebbtide_stablehlo::{GatherDimensions, ScatterDimensions};

use super::elementwise::convert;
use super::{other_axes, pick, place};
use crate::flow::{Code, Dataflow, Index, Lambda, Tensor, count_of};

/// The most updates that one thread of a scatter makes in one launch. A GPU's driver ends a launch
/// that takes too long.
const MAX_SERIAL_UPDATES: usize = 16 << 10;

/// Where the element `within` of a slice of `sizes` lies, once its `starts` are clamped to fit.
fn clamped_position<'b>(
    code: &Code<'b>,
    dims: &[usize],
    sizes: &[usize],
    starts: &[Tensor],
    within: &Index<'b>,
) -> Vec<Value<'b>> {
    let position = |axis: usize| match dims[axis] - sizes[axis] {
        0 => within.axes[axis],
        room => code.clamp(code.scalar(starts[axis]).re, room).0 + within.axes[axis],
    };
    (0..dims.len()).map(position).collect()
}

pub(crate) fn dynamic_slice(
    flow: &mut Dataflow,
    operand: Tensor,
    starts: Vec<Tensor>,
    sizes: Vec<usize>,
) -> Tensor {
    let dims = flow.dims(operand);
    flow.formula(operand.dtype, &sizes.clone(), move |code, index| {
        code.at(operand, clamped_position(code, &dims, &sizes, &starts, index))
    })
}

pub(crate) fn dynamic_update_slice(
    flow: &mut Dataflow,
    operand: Tensor,
    update: Tensor,
    starts: Vec<Tensor>,
) -> Tensor {
    let dims = flow.dims(operand);
    let sizes = flow.dims(update);
    if sizes == dims {
        return update;
    }
    flow.update(&[operand], &sizes.clone(), move |code, index, targets| {
        let position = clamped_position(code, &dims, &sizes, &starts, index);
        targets[0].store(code.index_in(operand, position).flat, code.read(update, index));
    })[0]
}

/// The indices of a gather or a scatter, as vectors that each give the start of one slice.
struct Starts {
    indices: Tensor,
    /// The axis of `indices` that holds the vectors, unless each has one entry and there is none.
    vector_axis: Option<usize>,
    /// The operand's axis that each entry of a vector is for.
    indexed_axes: Vec<usize>,
    /// The operand's batch axes, and the matching positions among the other axes of `indices`.
    batch_axes: Vec<usize>,
    batch_positions: Vec<usize>,
    /// The greatest start along each of the operand's axes at which a slice fits.
    room: Vec<usize>,
}

impl Starts {
    /// The start of the slice at `position` among the vectors, clamped so that the slice fits, and
    /// whether it did fit.
    fn find<'b>(&self, code: &Code<'b>, position: &[Value<'b>]) -> (Vec<Value<'b>>, Value<'b>) {
        let mut start = vec![code.index(0); self.room.len()];
        let mut fits = code.truth(true);
        place(&mut start, &self.batch_axes, &pick(position, &self.batch_positions));
        for (entry, &axis) in self.indexed_axes.iter().enumerate() {
            let mut source = position.to_vec();
            if let Some(vector_axis) = self.vector_axis {
                source.insert(vector_axis, code.index(entry));
            }
            let is_inside;
            (start[axis], is_inside) =
                code.clamp(code.at(self.indices, source).re, self.room[axis]);
            fits = fits & is_inside;
        }
        (start, fits)
    }
}

/// The positions of `axes` among those of the indices, when the vectors' axis is left out.
fn without_vector_axis(axes: &[usize], vector_axis: usize) -> Vec<usize> {
    axes.iter().map(|&axis| axis - usize::from(axis > vector_axis)).collect()
}

fn room(dims: &[usize], sizes: &[usize]) -> Vec<usize> {
    dims.iter().zip(sizes).map(|(dim, size)| dim.saturating_sub((*size).max(1))).collect()
}

pub(crate) fn gather(
    flow: &mut Dataflow,
    operand: Tensor,
    indices: Tensor,
    dims: &[usize],
    numbers: &GatherDimensions,
    slice_sizes: &[usize],
) -> Tensor {
    let vector_axis = numbers.index_vector_dim;
    let starts = Starts {
        indices,
        vector_axis: (vector_axis < flow.dims(indices).len()).then_some(vector_axis),
        indexed_axes: numbers.start_index_map.clone(),
        batch_axes: numbers.operand_batching_dims.clone(),
        batch_positions: without_vector_axis(&numbers.start_indices_batching_dims, vector_axis),
        room: room(&flow.dims(operand), slice_sizes),
    };
    let offset_axes = numbers.offset_dims.clone();
    let position_axes = other_axes(dims.len(), &[&offset_axes]);
    let sliced_axes =
        other_axes(slice_sizes.len(), &[&numbers.collapsed_slice_dims, &starts.batch_axes]);
    flow.formula(operand.dtype, dims, move |code, index| {
        let (mut source, _) = starts.find(code, &pick(&index.axes, &position_axes));
        for (&axis, offset) in sliced_axes.iter().zip(pick(&index.axes, &offset_axes)) {
            source[axis] = source[axis] + offset;
        }
        code.at(operand, source)
    })
}

pub(crate) struct Scatter<'a> {
    pub(crate) inputs: &'a [Tensor],
    pub(crate) indices: Tensor,
    pub(crate) updates: Vec<Tensor>,
    pub(crate) numbers: &'a ScatterDimensions,
    /// Whether no two updates are for one element.
    pub(crate) is_unique: bool,
    pub(crate) combine: Lambda,
}

/// Combines updates into the inputs. As in XLA, a window that does not fit is skipped whole.
///
/// Updates that could be for one element are made by one thread, in order. So the result does not
/// depend on timing.
pub(crate) fn scatter(flow: &mut Dataflow, scatter: Scatter<'_>) -> Vec<Tensor> {
    let Scatter { inputs, indices, updates, numbers, is_unique, combine } = scatter;
    let dtypes = combine.result_dtypes();
    let inputs: Vec<_> = inputs.iter().zip(dtypes).map(|(&it, to)| convert(flow, it, to)).collect();
    let dims = flow.dims(inputs[0]);
    let update_dims = flow.dims(updates[0]);
    if count_of(&update_dims) == 0 {
        return inputs;
    }
    let offset_axes = numbers.update_window_dims.clone();
    let position_axes = other_axes(update_dims.len(), &[&offset_axes]);
    let sliced_axes =
        other_axes(dims.len(), &[&numbers.inserted_window_dims, &numbers.input_batching_dims]);
    let mut window_sizes = vec![1; dims.len()];
    place(&mut window_sizes, &sliced_axes, &pick(&update_dims, &offset_axes));
    let vector_axis = numbers.index_vector_dim;
    let starts = Starts {
        indices,
        vector_axis: (vector_axis < flow.dims(indices).len()).then_some(vector_axis),
        indexed_axes: numbers.scatter_dims_to_operand_dims.clone(),
        batch_axes: numbers.input_batching_dims.clone(),
        batch_positions: without_vector_axis(&numbers.scatter_indices_batching_dims, vector_axis),
        room: room(&dims, &window_sizes),
    };

    // Two updates that differ along one of these axes are for different elements.
    let mut parallel_axes = pick(&position_axes, &starts.batch_positions);
    let windows = offset_axes.iter().zip(&sliced_axes);
    let is_fixed = |axis: usize| starts.room[axis] == 0 || !starts.indexed_axes.contains(&axis);
    parallel_axes.extend(windows.filter(|(_, axis)| is_fixed(**axis)).map(|(offset, _)| offset));
    if is_unique {
        parallel_axes = (0..update_dims.len()).collect();
    }
    let serial_axes = other_axes(update_dims.len(), &[&parallel_axes]);
    let serial_dims = pick(&update_dims, &serial_axes);
    let serial_count = count_of(&serial_dims);
    let launches = serial_count.div_ceil(MAX_SERIAL_UPDATES);
    let per_launch = serial_count.div_ceil(launches);

    let items = pick(&update_dims, &parallel_axes);
    flow.repeat(launches, &inputs, |flow, launch, inputs| {
        flow.update(inputs, &items, move |code, item, targets| {
            code.repeat(per_launch, |step| {
                let serial = code.scalar(launch).re * per_launch + step;
                let (serial, is_due) = code.clamp(serial, serial_count - 1);
                let mut source = vec![code.index(0); update_dims.len()];
                place(&mut source, &parallel_axes, &item.axes);
                place(&mut source, &serial_axes, &Index::from_flat(serial, &serial_dims).axes);

                let (mut target, fits) = starts.find(code, &pick(&source, &position_axes));
                for (&axis, offset) in sliced_axes.iter().zip(pick(&source, &offset_axes)) {
                    target[axis] = target[axis] + offset;
                }
                let flat = Index::from_axes(code.builder, &target, &dims).flat;
                code.builder.when(is_due & fits, || {
                    let old = targets.iter().map(|target| target.load(flat));
                    let new = updates.iter().map(|&update| code.at(update, &source));
                    let combined = code.apply(&combine, &old.chain(new).collect::<Vec<_>>());
                    targets.iter().zip(combined).for_each(|(target, it)| target.store(flat, it));
                });
            });
        })
    })
}
