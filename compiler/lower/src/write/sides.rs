//! A product as a batch of matrices, whose sides may each consist of several axes.

use ebbtide_kernel::Value;

use crate::flow::{Code, Factors, Index, Product, count_of};
use crate::ops::{pick, place};

pub(crate) struct Sides<'a> {
    pub(crate) product: &'a Product,
    /// The shape of the result.
    pub(super) dims: &'a [usize],
}

/// One of the two operands, and the side of the result that it gives.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Rows,
    Columns,
}

pub(super) const BOTH: [Side; 2] = [Side::Rows, Side::Columns];

impl<'a> Sides<'a> {
    pub(crate) fn of(product: &'a Product, dims: &'a [usize]) -> Self {
        Self { product, dims }
    }

    /// The numbers of matrices, rows, columns and terms.
    pub(crate) fn sizes(&self) -> [usize; 4] {
        let [rows, columns] = BOTH.map(|side| count_of(&self.side_dims(side)));
        [count_of(&self.batch_dims(0)), rows, columns, count_of(&self.product.depth)]
    }

    /// The numbers of matrices, and of tiles with these `lengths` down and across each of them.
    pub(super) fn grid(&self, lengths: [usize; 2]) -> [usize; 3] {
        let [batch, rows, columns, _] = self.sizes();
        [batch, rows.div_ceil(lengths[0]), columns.div_ceil(lengths[1])]
    }

    /// The sizes of the batch axes, with 1 for any among the result's first `fixed` axes.
    pub(super) fn batch_dims(&self, fixed: usize) -> Vec<usize> {
        self.product
            .batch
            .iter()
            .map(|&axis| if axis < fixed { 1 } else { self.dims[axis] })
            .collect()
    }

    fn side_axes(&self, side: Side) -> &[usize] {
        if side == Side::Rows { &self.product.rows } else { &self.product.columns }
    }

    pub(super) fn side_dims(&self, side: Side) -> Vec<usize> {
        pick(self.dims, self.side_axes(side))
    }

    pub(super) fn factors(&self, side: Side) -> &Factors {
        if side == Side::Rows { &self.product.lhs } else { &self.product.rhs }
    }

    /// The axes of the first element of the matrix with this `number`, among those that have the
    /// position `outer` along the result's first axes.
    pub(super) fn corner<'b>(&self, outer: &[Value<'b>], number: Value<'b>) -> Vec<Value<'b>> {
        let mut axes = vec![number.builder().index(0); self.dims.len()];
        let batch = Index::from_flat(number, &self.batch_dims(outer.len())).axes;
        place(&mut axes, &self.product.batch, &batch);
        axes[..outer.len()].copy_from_slice(outer);
        axes
    }

    /// The result's `axes`, with those of one side replaced by `own`.
    pub(super) fn moved<'b>(
        &self,
        axes: &[Value<'b>],
        side: Side,
        own: &[Value<'b>],
    ) -> Vec<Value<'b>> {
        let mut axes = axes.to_vec();
        place(&mut axes, self.side_axes(side), own);
        axes
    }

    /// The result's `axes`, moved to the row or the column with this `number`.
    pub(super) fn moved_to<'b>(
        &self,
        axes: &[Value<'b>],
        side: Side,
        number: Value<'b>,
    ) -> Vec<Value<'b>> {
        self.moved(axes, side, &Index::from_flat(number, &self.side_dims(side)).axes)
    }

    /// For each operand, whether it is better read along the depth than along its own side.
    pub(crate) fn are_along_depth(&self, code: &Code<'_>) -> [bool; 2] {
        let depth = &self.product.depth;
        let last_long = |dims: &[usize]| dims.iter().rposition(|&size| size > 1).unwrap_or(0);
        BOTH.map(|side| {
            let axes = code.unknown_axes(self.dims);
            let position = code.unknown_axes(depth);
            let own_axis = self.side_axes(side)[last_long(&self.side_dims(side))];
            let depth_axis = last_long(depth);
            let strides = code.main_strides([axes[own_axis], position[depth_axis]], || {
                self.factors(side)(code, &axes, &position);
            });
            match strides.map(|stride| matches!(stride, Some(-1 | 1))) {
                [true, false] => false,
                [false, true] => true,
                _ => depth[depth_axis] >= self.dims[own_axis],
            }
        })
    }
}
