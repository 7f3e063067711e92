//! Finds where in memory a fused formula reads.

use ebbtide_kernel::Value;

use super::{Code, Slot, Tensor};

/// One of `count` equal parts into which a kernel's work may be cut, with the number of this one.
/// Such a part is called a *row*, and so is the matching part of any tensor.
pub(crate) type Row<'b> = (usize, Value<'b>);

/// One read of a stored tensor.
pub(crate) struct Access {
    pub(crate) slot: Slot,
    /// The tensor's number of elements.
    pub(crate) count: usize,
    /// How the position moves with each variable, if it does so evenly.
    pub(crate) strides: Vec<Option<i64>>,
    /// For each way to cut rows, whether the position is sure to be in the tensor's own row.
    pub(crate) is_in_row: Vec<bool>,
}

pub(super) struct Watcher<'b> {
    variables: Vec<Value<'b>>,
    rows: Vec<Row<'b>>,
    accesses: Vec<Access>,
}

impl<'b> Code<'b> {
    /// Returns the reads of memory that `write` makes. `variables` are unknown indices.
    pub(crate) fn watch(
        &self,
        variables: &[Value<'b>],
        rows: &[Row<'b>],
        write: impl FnOnce(),
    ) -> Vec<Access> {
        let watcher =
            Watcher { variables: variables.to_vec(), rows: rows.to_vec(), accesses: Vec::new() };
        self.watcher.replace(Some(watcher));
        // A formula whose results are at hand would make no reads.
        self.evaluated.take();
        write();
        self.watcher.take().map_or(Vec::new(), |watcher| watcher.accesses)
    }

    /// How the largest tensor that `write` reads is walked by each of `variables`.
    pub(crate) fn main_strides<const COUNT: usize>(
        &self,
        variables: [Value<'b>; COUNT],
        write: impl FnOnce(),
    ) -> [Option<i64>; COUNT] {
        let largest = self.watch(&variables, &[], write).into_iter().max_by_key(|it| it.count);
        std::array::from_fn(|position| largest.as_ref()?.strides[position])
    }

    pub(super) fn note_access(&self, tensor: Tensor, flat: Value<'b>) {
        let mut watcher = self.watcher.borrow_mut();
        let Some(Watcher { variables, rows, accesses }) = watcher.as_mut() else { return };
        let count = self.flow.count(tensor);
        let is_in_row = |&(rows, row): &Row<'b>| {
            let length = count / rows;
            let within = (flat - row * length).simplified();
            let is_inside = (within.ge(0) & within.lt(length)).known_bits() == Some(1);
            rows == 1 || (count.is_multiple_of(rows) && is_inside)
        };
        accesses.push(Access {
            slot: tensor.slot,
            count,
            strides: variables.iter().map(|&it| flat.stride_along(it)).collect(),
            is_in_row: rows.iter().map(is_in_row).collect(),
        });
    }
}
