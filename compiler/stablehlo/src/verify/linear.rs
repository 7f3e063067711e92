//! The rules for products, convolutions, transforms and solvers.

use super::reductions::count_windows;
use super::rules::{
    FLOAT, INEXACT, Rules, dims_without, expect_axis, expect_distinct_axes, expect_kind,
    expect_one_per_axis, prefer_same_element,
};
use crate::error::{ensure, error};
use crate::{
    ConvolutionDimensions, DotDimensions, ElementKind, FftKind, Result, TensorType, Type, Value,
    WindowAxis,
};

fn sizes_at(ty: &TensorType, axes: &[usize]) -> Vec<usize> {
    axes.iter().map(|&axis| ty.dims[axis]).collect()
}

impl<'a> Rules<'a> {
    pub(super) fn dot(&self, lhs: Value, rhs: Value, dimensions: &DotDimensions) -> Result<()> {
        let lhs = self.tensor(lhs)?;
        let rhs = self.tensor(rhs)?;
        let lhs_axes = [&dimensions.lhs_batching[..], &dimensions.lhs_contracting];
        let rhs_axes = [&dimensions.rhs_batching[..], &dimensions.rhs_contracting];
        expect_distinct_axes(&lhs_axes, lhs, "left dimensions")?;
        expect_distinct_axes(&rhs_axes, rhs, "right dimensions")?;
        for (left, right) in lhs_axes.into_iter().zip(rhs_axes) {
            ensure!(
                sizes_at(lhs, left) == sizes_at(rhs, right),
                Invalid,
                "the axes {left:?} of a {lhs} do not match the axes {right:?} of a {rhs}"
            );
        }
        let batch = sizes_at(lhs, &dimensions.lhs_batching);
        let rows = dims_without(&lhs.dims, &lhs_axes);
        let columns = dims_without(&rhs.dims, &rhs_axes);
        self.expect_result_dims(&[batch, rows, columns].concat())
    }

    pub(super) fn convolution(
        &self,
        lhs: Value,
        rhs: Value,
        axes: &ConvolutionDimensions,
        window: &[WindowAxis],
        feature_groups: usize,
        batch_groups: usize,
    ) -> Result<()> {
        let input = self.tensor(lhs)?;
        let kernel = self.tensor(rhs)?;
        let output = self.result()?;
        let roles = [
            (input, [axes.input_batch, axes.input_feature], &axes.input_spatial),
            (kernel, [axes.kernel_input_feature, axes.kernel_output_feature], &axes.kernel_spatial),
            (output, [axes.output_batch, axes.output_feature], &axes.output_spatial),
        ];
        for (ty, others, spatial) in roles {
            expect_one_per_axis(window.len() + 2, ty, "axes")?;
            expect_one_per_axis(spatial.len() + 2, ty, "dimension numbers")?;
            expect_distinct_axes(&[&others, spatial], ty, "dimension numbers")?;
        }
        let is_kernel = window.iter().map(|it| it.size).eq(sizes_at(kernel, &axes.kernel_spatial));
        ensure!(is_kernel, Invalid, "its window does not have the sizes of its kernel, a {kernel}");

        let batch = input.dims[axes.input_batch];
        let input_features = input.dims[axes.input_feature];
        let output_features = kernel.dims[axes.kernel_output_feature];
        let divides = feature_groups.min(batch_groups) == 1
            && batch.is_multiple_of(batch_groups)
            && output_features.is_multiple_of(batch_groups)
            && output_features.is_multiple_of(feature_groups)
            && kernel.dims[axes.kernel_input_feature].checked_mul(feature_groups)
                == Some(input_features);
        ensure!(
            divides,
            Invalid,
            "a {input} and a {kernel} do not fit {feature_groups} feature groups and \
             {batch_groups} batch groups"
        );

        let mut dims = vec![0; output.rank()];
        dims[axes.output_batch] = batch / batch_groups;
        dims[axes.output_feature] = output_features;
        for (index, window) in window.iter().enumerate() {
            let size = input.dims[axes.input_spatial[index]];
            dims[axes.output_spatial[index]] = count_windows(size, window)?;
        }
        self.expect_result_dims(&dims)?;
        prefer_same_element(input, kernel)
    }

    pub(super) fn fft(&self, operand: Value, kind: FftKind, lengths: &[usize]) -> Result<()> {
        let ty = self.tensor(operand)?;
        let count = lengths.len();
        ensure!(
            (1..=ty.rank().min(3)).contains(&count),
            Invalid,
            "it cannot transform {count} axes of a {ty}"
        );
        let signal = [&ty.dims[..ty.rank() - count], lengths].concat();
        // A real signal's spectrum is symmetric, so only half of its last axis is kept.
        let mut half = signal.clone();
        let last = lengths[count - 1];
        half[ty.rank() - 1] = if last == 0 { 0 } else { last / 2 + 1 };
        let undefined = || error!(Invalid, "it is not defined for a {ty}");
        match kind {
            FftKind::Forward | FftKind::Inverse => {
                expect_kind(ty, &[ElementKind::Complex])?;
                self.expect_result(ty.element, &ty.dims)?;
                ensure!(*ty.dims == signal, Unsupported, "a {ty} lacks the lengths {lengths:?}");
                Ok(())
            }
            FftKind::RealForward => {
                ensure!(*ty.dims == signal, Invalid, "a {ty} lacks the lengths {lengths:?}");
                self.expect_result(ty.element.complex().ok_or_else(undefined)?, &half)
            }
            FftKind::RealInverse => {
                expect_kind(ty, &[ElementKind::Complex])?;
                ensure!(*ty.dims == half, Invalid, "a {ty} is no spectrum for lengths {lengths:?}");
                self.expect_result(ty.element.real(), &signal)
            }
        }
    }

    pub(super) fn square_matrices(&self, value: Value) -> Result<&'a TensorType> {
        let ty = self.tensor(value)?;
        expect_kind(ty, INEXACT)?;
        let is_square = matches!(*ty.dims, [.., rows, columns] if rows == columns);
        ensure!(is_square, Invalid, "a {ty} does not hold square matrices");
        Ok(ty)
    }

    pub(super) fn triangular_solve(&self, a: Value, b: Value, left_side: bool) -> Result<()> {
        let a = self.square_matrices(a)?;
        let b = self.tensor(b)?;
        let rank = a.rank();
        let shared_axis = if left_side { rank - 2 } else { rank - 1 };
        let fits = b.element == a.element
            && b.rank() == rank
            && b.dims[..rank - 2] == a.dims[..rank - 2]
            && b.dims[shared_axis] == a.dims[shared_axis];
        ensure!(fits, Invalid, "a {a} and a {b} do not make a system of equations");
        self.expect_result(b.element, &b.dims)
    }

    /// `whole` are the operands with the shape of the batch, and `per_feature` the others. The
    /// first of the `results` is whole too, and any others are per feature.
    pub(super) fn batch_norm(
        &self,
        whole: &[Value],
        per_feature: &[Value],
        feature_axis: usize,
        results: usize,
    ) -> Result<()> {
        let ty = self.same_typed(whole)?;
        expect_kind(ty, FLOAT)?;
        expect_axis(feature_axis, ty)?;
        let batch = Type::Tensor(ty.clone());
        let features = Type::Tensor(TensorType::new(ty.element, &[ty.dims[feature_axis]]));
        self.expect(per_feature, per_feature.iter().map(|_| &features), "per-feature operand")?;
        self.expect_results([&batch, &features, &features].into_iter().take(results))
    }
}
