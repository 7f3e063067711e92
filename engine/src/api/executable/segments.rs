//! Running an execution whose memory does not fit on its device at once.
//!
//! Note [In segments]: such an execution leaves its bindings where they are, on the device or
//! spilled to the host, and takes a *window* of device memory. The whole of it is one job, as in
//! Note [Driven parts], and each step for the device is a *segment*. Those operands of a step that
//! lie on the host are fetched into the window, on a second stream, and the step runs on the copies.
//! A copy that has been written goes back when its room is needed, or the execution ends.
//! `placement.rs` decides what goes where.
//!
//! Nothing here orders that work. The window is a buffer with hazards, so a step follows its
//! fetches, and a fetch follows the steps that still use its part of the window.

use std::collections::VecDeque;
use std::sync::Arc;

use ebbtide_runtime_core::client::{self, Span};
use ebbtide_runtime_core::driver::{Arg, Driver, Region};
use ebbtide_runtime_core::executable::Operands;
use ebbtide_runtime_core::replay::Step;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{Bytes, Future, Result, ensure};

use super::placement::{ALIGNMENT, Move, Outlook, Placement, pieces, room_for};
use crate::buffer::Buffer;
use crate::sequencer::Sequencer;

/// The step of a graph that needs the most room in the window.
#[derive(Default)]
pub(super) struct LargestStep {
    /// The name of its node.
    name: String,
    /// The room that it needs if all its operands are on the host.
    bytes: u64,
}

impl LargestStep {
    /// Takes the place of the largest so far with `step`, if that is larger.
    pub(super) fn consider<K>(&mut self, name: &str, step: &Step<K>) {
        let bytes = match step {
            // Which operands overlap, and how each is aligned, may differ between replays.
            Step::Varying(varying) => {
                let [_, largest] = varying.extremes();
                let regions = largest.args.iter().filter_map(Arg::array);
                regions.map(|(it, _)| it.len + 2 * ALIGNMENT).fold(0, u64::saturating_add)
            }
            _ => room_for(&pieces(&Operands::of(step).args, |_| true)),
        };
        if bytes > self.bytes {
            *self = Self { name: name.to_owned(), bytes };
        }
    }
}

/// How much of its device's memory an attempt at an execution asks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Demand {
    /// Room for all its arrays at once, if that is within the limit.
    Whole,
    /// A window, and of the rest what is within the limit.
    Shared,
    /// Only a window for one step.
    Least,
}

impl Demand {
    pub(super) fn smaller(self) -> Option<Self> {
        match self {
            Self::Whole => Some(Self::Shared),
            Self::Shared => Some(Self::Least),
            Self::Least => None,
        }
    }
}

/// The bytes of some arrays.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub(super) all: u64,
    /// Those that are on the device now.
    pub(super) on_device: u64,
}

/// The memory that an execution uses.
#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    /// The arrays that it only reads, with its constants.
    pub(super) read: Amount,
    pub(super) written: Amount,
    pub(super) scratch: u64,
}

/// How an execution in segments shares out its device's memory.
#[derive(Debug, PartialEq)]
pub(super) struct Shares {
    /// Whether the arrays that it writes stay on the device throughout.
    pub(super) keeps_written: bool,
    /// Whether its scratch memory is on the device.
    pub(super) keeps_scratch: bool,
    pub(super) window_bytes: u64,
}

impl Shares {
    /// Shares out `limit` bytes.
    pub(super) fn new(limit: u64, needs: Needs, step: &LargestStep) -> Result<Self> {
        ensure!(
            step.bytes <= limit,
            OutOfMemory,
            "{} needs {} at once, and the limit is {}; split it into launches on slices",
            step.name,
            Bytes(step.bytes),
            Bytes(limit)
        );
        // An eighth is left for the rounding of blocks and the gaps between them.
        let mut spare = (limit - limit / 8).saturating_sub(step.bytes);
        let mut take = |bytes| spare.checked_sub(bytes).inspect(|&left| spare = left).is_some();
        let keeps_written = take(needs.written.all);
        let keeps_scratch = take(needs.scratch);
        // The window leaves the execution's arrays on the device, since what it holds itself is lost
        // at the end. But a temporary has to go out and come in, and a read array only to come in.
        let left_written = if keeps_written { 0 } else { needs.written.on_device };
        let left_read = if keeps_scratch { needs.read.on_device } else { 0 };
        let unused = spare.saturating_sub(left_written + left_read);
        // Room for two steps lets the next be fetched while one runs. With no step it has no use.
        let wanted = if step.bytes > 0 { unused.max(step.bytes) } else { 0 };
        let window_bytes = step.bytes + spare.min(wanted);
        Ok(Self { keeps_written, keeps_scratch, window_bytes })
    }

    /// The shares for [`Demand::Least`].
    pub(super) fn least(step: &LargestStep) -> Self {
        Self { keeps_written: false, keeps_scratch: false, window_bytes: step.bytes }
    }

    /// Gives up the window's room for fetching ahead, as far as it exceeds `max_allocation`.
    pub(super) fn within_allocation(self, max_allocation: u64, step: &LargestStep) -> Self {
        Self { window_bytes: self.window_bytes.min(max_allocation).max(step.bytes), ..self }
    }
}

/// The window of an execution that is running. See Note [In segments].
pub(super) struct Window<'a, D: Driver> {
    pub(super) buffer: &'a Buffer<D>,
    /// The bindings that are arrays. The last two are the scratch memory and the constants.
    pub(super) bindings: &'a [Buffer<D>],
    /// For each of those, whether steps need copies of it.
    pub(super) on_host: &'a [bool],
    pub(super) placement: Placement,
    /// The stream that fetches and writes back.
    pub(super) stream: Arc<Sequencer<D>>,
}

impl<'a, D: Driver> Window<'a, D> {
    fn scratch(&self) -> usize {
        self.bindings.len() - 2
    }

    fn original(&self, at: Region<usize>) -> Span<'a> {
        self.bindings[at.slab].span(at.offset, at.len)
    }

    /// Prepares for `steps`. If `are_last`, the execution ends with them.
    pub(super) fn begin<'s>(
        &mut self,
        steps: impl Iterator<Item = &'s Operands>,
        are_last: bool,
    ) -> Outlook {
        let steps = steps.map(|step| pieces(&step.args, |binding| self.on_host[binding]));
        let outlook = Outlook::new(steps.collect(), are_last.then(|| self.scratch()));
        self.placement.begin(&outlook);
        outlook
    }

    /// Issues the copies that the step with this number needs, and returns its `args` as they are on
    /// the device. `issued` gains the future of every command, even if a later one is refused.
    pub(super) fn admit(
        &mut self,
        (outlook, step): (&Outlook, usize),
        args: &[Arg<usize>],
        issued: &mut VecDeque<Future>,
    ) -> Result<Vec<client::Arg<'a>>> {
        let moves = self.placement.admit(outlook, step);
        self.issue(moves, issued)?;
        let on_device = |at: Region<usize>| match self.on_host[at.slab] {
            // Only an empty operand may have no copy.
            true => self.buffer.span(self.placement.offset_of(at).unwrap_or(0), at.len),
            false => self.original(at),
        };
        let bind = |arg: &Arg<usize>| match *arg {
            Arg::Array(region, access) => client::Arg::Array(on_device(region), access),
            Arg::Scalar(value) => client::Arg::Scalar(value),
        };
        Ok(args.iter().map(bind).collect())
    }

    /// Issues the copies after which the host may use `region` in its binding.
    pub(super) fn release(
        &mut self,
        region: Region<usize>,
        issued: &mut VecDeque<Future>,
    ) -> Result<()> {
        let moves = self.placement.release(region);
        self.issue(moves, issued)
    }

    /// Issues the copies that leave the execution's results in their bindings.
    pub(super) fn finish(&mut self, issued: &mut VecDeque<Future>) -> Result<()> {
        let arrays = self.bindings[..self.scratch()].iter().enumerate();
        let mut regions = arrays.map(|(slab, it)| Region { slab, offset: 0, len: it.len });
        regions.try_for_each(|region| self.release(region, issued))
    }

    fn issue(&self, moves: Vec<Move>, issued: &mut VecDeque<Future>) -> Result<()> {
        let stats = self.buffer.move_stats();
        for it in moves {
            let (Move::Fetch(region, offset) | Move::WriteBack(region, offset)) = it;
            let [original, copy] = [self.original(region), self.buffer.span(offset, region.len)];
            let (from, to, total) = match it {
                Move::Fetch(..) => (original, copy, &stats.moved_in),
                Move::WriteBack(..) => (copy, original, &stats.moved_out),
            };
            issued.push_back(self.stream.copy(from, to)?);
            total.fetch_add(region.len, Ordering::SeqCst);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_arrays_and_then_scratch_memory_stay_if_they_fit_beside_the_largest_step() {
        let shares = |written, scratch, bytes| {
            let step = LargestStep { name: "node 7".to_owned(), bytes };
            let read = Amount { all: 900, on_device: 800 };
            let needs = Needs { read, written: Amount { all: written, on_device: 0 }, scratch };
            let Shares { keeps_written, keeps_scratch, window_bytes } =
                Shares::new(800, needs, &step)?;
            Result::<_>::Ok((keeps_written, keeps_scratch, window_bytes))
        };
        assert_eq!(shares(100, 100, 100).unwrap(), (true, true, 200));
        assert_eq!(shares(500, 200, 100).unwrap(), (true, false, 200));
        assert_eq!(shares(700, 200, 100).unwrap(), (false, true, 200));
        assert_eq!(shares(1, 1, 800).unwrap(), (false, false, 800));
        assert!(shares(0, 0, 801).unwrap_err().to_string().starts_with("node 7 needs 801"));
    }

    #[test]
    fn a_window_keeps_to_the_largest_allocation_if_one_step_does() {
        let step = LargestStep { name: "node 7".to_owned(), bytes: 100 };
        let shares = || Shares::new(800, Needs::default(), &step).unwrap();
        let window = |most| shares().within_allocation(most, &step).window_bytes;
        assert_eq!([1000, 250, 50].map(window), [700, 250, 100]);
    }
}
