//! The rules for ops that have a function of scalars as a region.

use super::rules::{
    Rules, dims_without, expect_axis, expect_distinct_axes, expect_one_per_axis,
    prefer_same_element, scalar,
};
use crate::error::{ensure, error};
use crate::{Element, Region, Result, TensorType, Type, Value, WindowAxis};

/// How many places a window has along an axis of this size.
pub(super) fn count_windows(size: usize, window: &WindowAxis) -> Result<usize> {
    let factors = [window.size, window.stride, window.base_dilation, window.window_dilation];
    ensure!(!factors.contains(&0), Invalid, "a window has a size, stride or dilation of zero");
    let dilated = |size: usize, dilation: usize| match size.checked_sub(1) {
        Some(gaps) => i64::try_from(gaps.checked_mul(dilation)?).ok()?.checked_add(1),
        None => Some(0),
    };
    let count = || {
        let span = dilated(window.size, window.window_dilation)?;
        let base = dilated(size, window.base_dilation)?;
        let padded = base.checked_add(window.low)?.checked_add(window.high)?;
        if padded < span {
            return Some(0);
        }
        Some(usize::try_from(padded - span).ok()? / window.stride + 1)
    };
    count().ok_or_else(|| error!(Invalid, "a window's padded or dilated size overflows"))
}

/// The number of windows along each axis of a tensor.
fn window_counts(ty: &TensorType, window: &[WindowAxis]) -> Result<Vec<usize>> {
    expect_one_per_axis(window.len(), ty, "window dimensions")?;
    ensure!(!window.iter().any(|axis| axis.reversed), Invalid, "its window is reversed");
    ty.dims.iter().zip(window).map(|(&size, axis)| count_windows(size, axis)).collect()
}

/// Whether elements may be accumulated in another type: one of the same family, and no narrower.
fn is_promotable(from: Element, to: Element) -> bool {
    let is_same_family = from.kind() == to.kind() || (from.is_integer() && to.is_integer());
    is_same_family && from.bits() <= to.bits()
}

impl Rules<'_> {
    /// Checks a region that combines elements of the inputs, and returns its accumulators' types.
    pub(super) fn accumulators(
        &self,
        inputs: &[&TensorType],
        body: &Region,
    ) -> Result<Vec<Element>> {
        let count = inputs.len();
        ensure!(
            body.parameters.len() == 2 * count && body.returned.len() == count,
            Invalid,
            "for {count} inputs, its region takes {} values and returns {}",
            body.parameters.len(),
            body.returned.len()
        );
        let (accumulated, new) = body.parameters.split_at(count);
        self.expect(&body.returned, self.types_of(accumulated), "region result")?;
        let accumulator = |index: usize| {
            let ty = self.tensor(accumulated[index])?;
            let new = self.tensor(new[index])?;
            let input = inputs[index];
            ensure!(
                ty.rank() == 0 && new == ty && is_promotable(input.element, ty.element),
                Unsupported,
                "its region combines a {ty} with a {new}, for the elements of a {input}"
            );
            Ok(ty.element)
        };
        (0..count).map(accumulator).collect()
    }

    /// Checks such a region, and that each input has a result with these dimensions.
    pub(super) fn expect_reduction(
        &self,
        inputs: &[&TensorType],
        body: &Region,
        dims: &[usize],
    ) -> Result<()> {
        let result = |element| Type::Tensor(TensorType::new(element, dims));
        let results: Vec<_> = self.accumulators(inputs, body)?.into_iter().map(result).collect();
        self.expect_results(&results)
    }

    /// Checks that there is a scalar of each input's element type.
    fn expect_inits(&self, inputs: &[&TensorType], inits: &[Value]) -> Result<()> {
        ensure!(inits.len() == inputs.len(), Invalid, "it needs one initial value for each input");
        for (input, &init) in inputs.iter().zip(inits) {
            let init = self.tensor(init)?;
            ensure!(
                init.rank() == 0,
                Unsupported,
                "an initial value is a {init}, and not a scalar"
            );
            prefer_same_element(input, init)?;
        }
        Ok(())
    }

    /// Checks a region that compares two elements of each input.
    fn expect_comparator(&self, inputs: &[&TensorType], region: &Region) -> Result<()> {
        let pair = |input: &&TensorType| [scalar(input.element), scalar(input.element)];
        let parameters: Vec<_> = inputs.iter().flat_map(pair).collect();
        self.expect(&region.parameters, &parameters, "region parameter")?;
        self.expect(&region.returned, [&scalar(Element::Bool)], "region result")
    }

    pub(super) fn reduce(
        &self,
        inputs: &[Value],
        inits: &[Value],
        axes: &[usize],
        body: &Region,
    ) -> Result<()> {
        let inputs = self.same_shaped(inputs)?;
        expect_distinct_axes(&[axes], inputs[0], "dimensions")?;
        self.expect_reduction(&inputs, body, &dims_without(&inputs[0].dims, &[axes]))?;
        self.expect_inits(&inputs, inits)
    }

    pub(super) fn reduce_window(
        &self,
        inputs: &[Value],
        inits: &[Value],
        window: &[WindowAxis],
        body: &Region,
    ) -> Result<()> {
        let inputs = self.same_shaped(inputs)?;
        self.expect_reduction(&inputs, body, &window_counts(inputs[0], window)?)?;
        self.expect_inits(&inputs, inits)
    }

    pub(super) fn select_and_scatter(
        &self,
        operand: Value,
        source: Value,
        init: Value,
        window: &[WindowAxis],
        select: &Region,
        scatter: &Region,
    ) -> Result<()> {
        let operand = self.tensor(operand)?;
        let is_plain = |axis: &WindowAxis| axis.base_dilation == 1 && axis.window_dilation == 1;
        ensure!(window.iter().all(is_plain), Invalid, "its window is dilated");
        let counts = window_counts(operand, window)?;
        let source = self.tensor(source)?;
        ensure!(
            *source.dims == counts,
            Invalid,
            "its source is a {source}, for {counts:?} windows"
        );
        prefer_same_element(operand, source)?;
        self.expect_comparator(&[operand], select)?;
        self.expect_reduction(&[operand], scatter, &operand.dims)?;
        self.expect_inits(&[operand], &[init])
    }

    pub(super) fn sort(&self, values: &[Value], axis: usize, comparator: &Region) -> Result<()> {
        let inputs = self.same_shaped(values)?;
        expect_axis(axis, inputs[0])?;
        self.expect_comparator(&inputs, comparator)?;
        self.expect_results(self.types_of(values))
    }

    pub(super) fn map(&self, inputs: &[Value], body: &Region) -> Result<()> {
        let inputs = self.same_shaped(inputs)?;
        let parameters: Vec<_> = inputs.iter().map(|input| scalar(input.element)).collect();
        self.expect(&body.parameters, &parameters, "region parameter")?;
        self.expect(&body.returned, [&scalar(self.result()?.element)], "region result")?;
        self.expect_result_dims(&inputs[0].dims)
    }
}
