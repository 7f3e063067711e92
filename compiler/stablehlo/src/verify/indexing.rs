//! The rules for gather and scatter, which map indices in the same way.

use super::movement::expect_slice_fits;
use super::rules::{
    INTEGER, Rules, dims_without, expect_distinct_axes, expect_kind, prefer_same_element,
};
use crate::error::ensure;
use crate::{GatherDimensions, Region, Result, ScatterDimensions, TensorType, Value};

/// What the dimension numbers of a gather and a scatter have in common. The *slices* are the
/// result of a gather, and the updates of a scatter.
struct Indexing<'a> {
    operand: &'a TensorType,
    indices: &'a TensorType,
    slices: &'a TensorType,
    /// The axes of the slices that run within one slice.
    window: &'a [usize],
    /// The axes of the operand that the slices lack.
    collapsed: &'a [usize],
    operand_batching: &'a [usize],
    indices_batching: &'a [usize],
    index_map: &'a [usize],
    index_vector_axis: usize,
}

impl Indexing<'_> {
    /// Checks all but the sizes of a slice, which it returns for the axes that are not left out.
    fn check(&self) -> Result<Vec<usize>> {
        let Self { operand, indices, slices, index_vector_axis, .. } = *self;
        expect_kind(indices, INTEGER)?;
        ensure!(
            index_vector_axis <= indices.rank(),
            Invalid,
            "its index_vector_dim is {index_vector_axis}, for a {indices}"
        );
        let vector_len = indices.dims.get(index_vector_axis).copied().unwrap_or(1);
        ensure!(
            self.index_map.len() == vector_len,
            Invalid,
            "it maps {} entries of an index vector that has {vector_len}",
            self.index_map.len()
        );

        let batching = self.operand_batching;
        expect_distinct_axes(&[self.window], slices, "window dimensions")?;
        expect_distinct_axes(
            &[self.collapsed, batching],
            operand,
            "collapsed and batch dimensions",
        )?;
        expect_distinct_axes(&[self.index_map, batching], operand, "indexed and batch dimensions")?;
        for list in [self.window, self.collapsed, batching] {
            ensure!(list.is_sorted(), Invalid, "its dimensions {list:?} are not in order");
        }
        let named = self.window.len() + self.collapsed.len() + batching.len();
        ensure!(named == operand.rank(), Invalid, "it accounts for {named} axes of a {operand}");

        expect_distinct_axes(&[self.indices_batching], indices, "batch dimensions of the indices")?;
        ensure!(
            !self.indices_batching.contains(&index_vector_axis),
            Invalid,
            "its index_vector_dim is also a batch dimension"
        );
        let operand_batch = batching.iter().map(|&axis| operand.dims[axis]);
        let indices_batch = self.indices_batching.iter().map(|&axis| indices.dims[axis]);
        ensure!(
            operand_batch.eq(indices_batch),
            Invalid,
            "the batch dimensions of a {operand} and of its indices, a {indices}, differ"
        );

        let positions = dims_without(&indices.dims, &[&[index_vector_axis]]);
        ensure!(
            dims_without(&slices.dims, &[self.window]) == positions,
            Invalid,
            "a {slices} does not have a slice for each index in a {indices}"
        );
        Ok(self.window.iter().map(|&axis| slices.dims[axis]).collect())
    }
}

impl Rules<'_> {
    pub(super) fn gather(
        &self,
        operand: Value,
        indices: Value,
        dimensions: &GatherDimensions,
        slice_sizes: &[usize],
    ) -> Result<()> {
        let operand = self.tensor(operand)?;
        let result = self.result()?;
        let indexing = Indexing {
            operand,
            indices: self.tensor(indices)?,
            slices: result,
            window: &dimensions.offset_dims,
            collapsed: &dimensions.collapsed_slice_dims,
            operand_batching: &dimensions.operand_batching_dims,
            indices_batching: &dimensions.start_indices_batching_dims,
            index_map: &dimensions.start_index_map,
            index_vector_axis: dimensions.index_vector_dim,
        };
        let window = indexing.check()?;
        expect_slice_fits(slice_sizes, operand)?;
        let left_out = [indexing.collapsed, indexing.operand_batching];
        for &axis in left_out.into_iter().flatten() {
            let size = slice_sizes[axis];
            ensure!(size <= 1, Invalid, "it leaves out axis {axis}, where a slice has size {size}");
        }
        ensure!(
            window == dims_without(slice_sizes, &left_out),
            Invalid,
            "a {result} does not hold slices of {slice_sizes:?}"
        );
        self.expect_result(operand.element, &result.dims)
    }

    pub(super) fn scatter(
        &self,
        inputs: &[Value],
        indices: Value,
        updates: &[Value],
        dimensions: &ScatterDimensions,
        body: &Region,
    ) -> Result<()> {
        let inputs = self.same_shaped(inputs)?;
        let updates = self.same_shaped(updates)?;
        ensure!(inputs.len() == updates.len(), Invalid, "it needs one update for each input");
        let input = inputs[0];
        let indexing = Indexing {
            operand: input,
            indices: self.tensor(indices)?,
            slices: updates[0],
            window: &dimensions.update_window_dims,
            collapsed: &dimensions.inserted_window_dims,
            operand_batching: &dimensions.input_batching_dims,
            indices_batching: &dimensions.scatter_indices_batching_dims,
            index_map: &dimensions.scatter_dims_to_operand_dims,
            index_vector_axis: dimensions.index_vector_dim,
        };
        let window = indexing.check()?;
        let room = dims_without(&input.dims, &[indexing.collapsed, indexing.operand_batching]);
        let fits = window.iter().zip(&room).all(|(size, room)| size <= room);
        ensure!(fits, Invalid, "a window of {window:?} does not fit in a {input}");
        self.expect_reduction(&inputs, body, &input.dims)?;
        inputs
            .iter()
            .zip(updates)
            .try_for_each(|(input, update)| prefer_same_element(input, update))
    }
}
