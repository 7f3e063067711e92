//! The rules for ops that only move elements.

use super::rules::{
    INTEGER, Rules, dims_without, expect_axis, expect_distinct_axes, expect_kind,
    expect_one_per_axis, scalar,
};
use crate::error::{ensure, error};
use crate::{Padding, Result, TensorType, Value};

/// Checks that a slice with these sizes fits within a tensor.
pub(super) fn expect_slice_fits(sizes: &[usize], ty: &TensorType) -> Result<()> {
    expect_one_per_axis(sizes.len(), ty, "slice sizes")?;
    let fits = sizes.iter().zip(&*ty.dims).all(|(size, dim)| size <= dim);
    ensure!(fits, Invalid, "a slice of {sizes:?} does not fit in a {ty}");
    Ok(())
}

impl Rules<'_> {
    pub(super) fn broadcast(&self, operand: Value, axes: &[usize]) -> Result<()> {
        let ty = self.tensor(operand)?;
        let result = self.result()?;
        expect_one_per_axis(axes.len(), ty, "broadcast dimensions")?;
        expect_distinct_axes(&[axes], result, "broadcast dimensions")?;
        let fits = ty.dims.iter().zip(axes).all(|(&dim, &to)| dim == 1 || dim == result.dims[to]);
        ensure!(fits, Invalid, "a {ty} does not broadcast to the axes {axes:?} of a {result}");
        self.expect_result(ty.element, &result.dims)
    }

    pub(super) fn reshape(&self, operand: Value) -> Result<()> {
        let ty = self.tensor(operand)?;
        let result = self.result()?;
        ensure!(ty.count() == result.count(), Invalid, "a {ty} and a {result} differ in size");
        self.expect_result(ty.element, &result.dims)
    }

    pub(super) fn transpose(&self, operand: Value, permutation: &[usize]) -> Result<()> {
        let ty = self.tensor(operand)?;
        expect_one_per_axis(permutation.len(), ty, "axes in its permutation")?;
        expect_distinct_axes(&[permutation], ty, "permutation's entries")?;
        let dims: Vec<_> = permutation.iter().map(|&axis| ty.dims[axis]).collect();
        self.expect_result(ty.element, &dims)
    }

    pub(super) fn slice(
        &self,
        operand: Value,
        starts: &[usize],
        limits: &[usize],
        strides: &[usize],
    ) -> Result<()> {
        let ty = self.tensor(operand)?;
        expect_one_per_axis(starts.len(), ty, "starts")?;
        expect_one_per_axis(limits.len(), ty, "limits")?;
        expect_one_per_axis(strides.len(), ty, "strides")?;
        let size = |axis: usize| {
            let start = starts[axis];
            let limit = limits[axis];
            let stride = strides[axis];
            ensure!(
                start <= limit && limit <= ty.dims[axis] && stride > 0,
                Invalid,
                "{start}:{limit}:{stride} is no slice of axis {axis} of a {ty}"
            );
            Ok((limit - start).div_ceil(stride))
        };
        self.expect_result(ty.element, &(0..ty.rank()).map(size).collect::<Result<Vec<_>>>()?)
    }

    /// Checks that there is one scalar start for each axis, and that all have one integer type.
    fn expect_starts(&self, starts: &[Value], ty: &TensorType) -> Result<()> {
        expect_one_per_axis(starts.len(), ty, "starts")?;
        if starts.is_empty() {
            return Ok(());
        }
        let start = self.same_typed(starts)?;
        ensure!(start.rank() == 0, Invalid, "each start is a {start}, and not a scalar");
        expect_kind(start, INTEGER)
    }

    pub(super) fn dynamic_slice(
        &self,
        operand: Value,
        starts: &[Value],
        sizes: &[usize],
    ) -> Result<()> {
        let ty = self.tensor(operand)?;
        self.expect_starts(starts, ty)?;
        expect_slice_fits(sizes, ty)?;
        self.expect_result(ty.element, sizes)
    }

    pub(super) fn dynamic_update_slice(
        &self,
        operand: Value,
        update: Value,
        starts: &[Value],
    ) -> Result<()> {
        let ty = self.tensor(operand)?;
        let update = self.tensor(update)?;
        self.expect_starts(starts, ty)?;
        expect_slice_fits(&update.dims, ty)?;
        ensure!(update.element == ty.element, Invalid, "a {update} cannot update a {ty}");
        self.expect_result(ty.element, &ty.dims)
    }

    pub(super) fn concatenate(&self, inputs: &[Value], axis: usize) -> Result<()> {
        let first =
            self.tensor(*inputs.first().ok_or_else(|| error!(Invalid, "it has no inputs"))?)?;
        expect_axis(axis, first)?;
        let other_dims = dims_without(&first.dims, &[&[axis]]);
        let mut dims = first.dims.to_vec();
        for &input in &inputs[1..] {
            let ty = self.tensor(input)?;
            let fits = ty.element == first.element
                && ty.rank() == first.rank()
                && dims_without(&ty.dims, &[&[axis]]) == other_dims;
            ensure!(fits, Invalid, "a {first} and a {ty} cannot be joined along axis {axis}");
            dims[axis] = dims[axis].saturating_add(ty.dims[axis]);
        }
        self.expect_result(first.element, &dims)
    }

    pub(super) fn pad(&self, operand: Value, value: Value, padding: &[Padding]) -> Result<()> {
        let ty = self.tensor(operand)?;
        self.expect(&[value], [&scalar(ty.element)], "padding value")?;
        expect_one_per_axis(padding.len(), ty, "paddings")?;
        let size = |(&dim, padding): (&usize, &Padding)| {
            let spread = dim as i128 + dim.saturating_sub(1) as i128 * padding.interior as i128;
            let padded = spread + i128::from(padding.low) + i128::from(padding.high);
            let size = usize::try_from(padded).ok().filter(|_| spread <= i64::MAX.into());
            size.ok_or_else(|| error!(Invalid, "its padding makes a size of {dim} one of {padded}"))
        };
        let dims = ty.dims.iter().zip(padding).map(size).collect::<Result<Vec<_>>>()?;
        self.expect_result(ty.element, &dims)
    }
}
