//! Divides a kernel whose arrays would fill much of the device into launches on *batches* of rows.
//!
//! With spilling, only the arrays of one launch have to be on the device at once. So `2 * x` works
//! even if the limit has no room for both `x` and the result.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::group::Group;
use crate::stage::Context;
use crate::steps::BufferId;

/// Every device can bind an array from a multiple of this many bytes.
const ALIGNMENT: usize = 256;
/// The most launches that one kernel becomes, give or take one.
const MAX_BATCHES: usize = 1024;

pub(crate) struct Batches {
    /// The number of rows of the whole.
    pub(crate) rows: usize,
    rows_each: usize,
    /// The buffers of which a launch gets only its own rows.
    pub(crate) divided: BTreeSet<BufferId>,
}

/// The most bytes that a batch should have.
fn budget(context: &Context<'_>) -> usize {
    usize::try_from(context.flow.device.memory_bytes / 8).unwrap_or(usize::MAX)
}

/// Whether a kernel with these `buffers` leaves enough of the device to others.
pub(crate) fn fit_together(
    context: &Context<'_>,
    buffers: impl IntoIterator<Item = BufferId>,
) -> bool {
    let Context { flow, program, .. } = context;
    let tensors = buffers.into_iter().map(|it| program.buffers[it].tensor);
    flow.bytes(tensors) as u64 <= flow.device.memory_bytes / 2
}

impl Batches {
    /// Returns `None` if `group` is small enough, or cannot be divided.
    pub(crate) fn of_kernel(context: &Context<'_>, group: &Group<'_>) -> Option<Self> {
        let Context { flow, program, .. } = context;
        let tensor = |&buffer: &BufferId| program.buffers[buffer].tensor;
        let arguments = group.arguments();
        (!fit_together(context, arguments.iter().copied())).then_some(())?;
        let counts = group.stages[0].cuts.iter().map(|cut| cut.rows);
        let counts = counts.filter(|&it| group.rows.as_ref().is_none_or(|rows| rows.count == it));
        let ways = counts.map(|rows| {
            let can_be_divided = |buffer: &BufferId| {
                flow.count(tensor(buffer)).is_multiple_of(rows)
                    && group.keeps_to_rows(rows, *buffer)
            };
            Self::new(context, rows, arguments.iter().copied().filter(can_be_divided).collect())
        });
        // Among those that need about as little, the first has the longest rows.
        let needed = |it: &Self| {
            let whole = arguments.iter().filter(|buffer| !it.divided.contains(buffer));
            let own = flow.bytes(it.divided.iter().map(tensor)) / it.rows * it.rows_each;
            flow.bytes(whole.map(tensor)).saturating_add(own.max(budget(context)))
        };
        ways.min_by_key(needed).filter(|it| it.rows_each < it.rows)
    }

    /// The batches of a copy or a fill, whose rows are single elements of `buffers`.
    pub(crate) fn of_copy(
        context: &Context<'_>,
        buffers: BTreeSet<BufferId>,
        count: usize,
    ) -> Self {
        match fit_together(context, buffers.iter().copied()) {
            true => Self { rows: count, rows_each: count, divided: buffers },
            false => Self::new(context, count, buffers),
        }
    }

    fn new(context: &Context<'_>, rows: usize, divided: BTreeSet<BufferId>) -> Self {
        let Context { flow, program, .. } = context;
        let row_sizes =
            || divided.iter().map(|&it| flow.bytes([program.buffers[it].tensor]) / rows);
        let aligning = row_sizes().map(|it| ALIGNMENT >> (it | ALIGNMENT).trailing_zeros()).max();
        let aligning = aligning.unwrap_or(1);
        let fitting = budget(context) / row_sizes().fold(0, usize::saturating_add).max(1);
        let rows_each = (fitting / aligning).max(rows.div_ceil(MAX_BATCHES).div_ceil(aligning));
        Self { rows, rows_each: rows.min(rows_each.saturating_mul(aligning)), divided }
    }

    /// The rows of each launch.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.rows).step_by(self.rows_each);
        starts.map(|start| start..self.rows.min(start.saturating_add(self.rows_each)))
    }

    /// The elements that `rows` have of a buffer with `count` in all.
    pub(crate) fn elements(&self, rows: &Range<usize>, count: usize) -> Range<usize> {
        let length = count / self.rows;
        rows.start * length..rows.end * length
    }
}
