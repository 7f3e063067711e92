//! The rules for ops that exchange data between devices.
//!
//! How many devices take part depends on options that are not in the module. So where a size
//! depends on that number, any number is accepted.

use std::collections::HashSet;

use super::rules::{Rules, dims_without, expect_axis, prefer_same_element};
use crate::error::ensure;
use crate::{Groups, Region, Result, TensorType, Type, Value};

fn expect_distinct(devices: impl IntoIterator<Item = usize>) -> Result<()> {
    let mut seen = HashSet::new();
    for device in devices {
        ensure!(seen.insert(device), Invalid, "it names device {device} twice");
    }
    Ok(())
}

fn expect_groups(groups: &Groups) -> Result<()> {
    match groups {
        Groups::Listed(groups) => expect_distinct(groups.iter().flatten().copied()),
        Groups::MeshAxes => Ok(()),
    }
}

/// Checks that `whole` is some number of copies of `part`, joined along `axis`.
fn expect_joined(part: &TensorType, whole: &TensorType, axis: usize) -> Result<()> {
    expect_axis(axis, part)?;
    let fits = whole.rank() == part.rank()
        && dims_without(&whole.dims, &[&[axis]]) == dims_without(&part.dims, &[&[axis]])
        && whole.dims[axis].is_multiple_of(part.dims[axis]);
    ensure!(fits, Invalid, "a {whole} does not split along axis {axis} into parts like a {part}");
    Ok(())
}

impl Rules<'_> {
    pub(super) fn all_reduce(
        &self,
        operands: &[Value],
        groups: &Groups,
        body: &Region,
    ) -> Result<()> {
        expect_groups(groups)?;
        let mut results = Vec::new();
        for &operand in operands {
            let ty = self.tensor(operand)?;
            let element = self.accumulators(&[ty], body)?[0];
            results.push(Type::Tensor(TensorType::new(element, &ty.dims)));
        }
        self.expect_results(&results)
    }

    pub(super) fn all_gather(
        &self,
        operands: &[Value],
        axis: usize,
        groups: &Groups,
    ) -> Result<()> {
        expect_groups(groups)?;
        for (&operand, result) in operands.iter().zip(self.results(operands.len())?) {
            let ty = self.tensor(operand)?;
            expect_joined(ty, result, axis)?;
            prefer_same_element(ty, result)?;
        }
        Ok(())
    }

    pub(super) fn all_to_all(
        &self,
        operands: &[Value],
        split_axis: usize,
        concat_axis: usize,
        split_count: usize,
        groups: &Groups,
    ) -> Result<()> {
        expect_groups(groups)?;
        let mut results = Vec::new();
        for &operand in operands {
            let ty = self.tensor(operand)?;
            expect_axis(split_axis, ty)?;
            expect_axis(concat_axis, ty)?;
            ensure!(
                split_count > 0 && ty.dims[split_axis].is_multiple_of(split_count),
                Invalid,
                "axis {split_axis} of a {ty} does not split into {split_count} parts"
            );
            let mut dims = ty.dims.to_vec();
            dims[split_axis] /= split_count;
            dims[concat_axis] = dims[concat_axis].saturating_mul(split_count);
            results.push(Type::Tensor(TensorType::new(ty.element, &dims)));
        }
        self.expect_results(&results)
    }

    pub(super) fn reduce_scatter(
        &self,
        operand: Value,
        axis: usize,
        groups: &Groups,
        body: &Region,
    ) -> Result<()> {
        expect_groups(groups)?;
        let ty = self.tensor(operand)?;
        let result = self.result()?;
        expect_joined(result, ty, axis)?;
        self.expect_reduction(&[ty], body, &result.dims)
    }

    pub(super) fn collective_broadcast(&self, operand: Value, groups: &Groups) -> Result<()> {
        expect_groups(groups)?;
        let ty = self.tensor(operand)?;
        self.expect_result(ty.element, &ty.dims)
    }

    pub(super) fn collective_permute(&self, operand: Value, pairs: &[[usize; 2]]) -> Result<()> {
        expect_distinct(pairs.iter().map(|[source, _]| *source))?;
        expect_distinct(pairs.iter().map(|[_, target]| *target))?;
        let ty = self.tensor(operand)?;
        self.expect_result(ty.element, &ty.dims)
    }
}
