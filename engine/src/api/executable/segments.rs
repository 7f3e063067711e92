//! Running an execution whose memory does not fit on its device at once.
//!
//! Note [In segments]: such an execution leaves its bindings where they are, on the device or
//! spilled to the host, and takes a *window* of device memory. The whole of it is one job, as in
//! Note [Driven parts], and each step for the device is a *segment*. Those operands of a step that
//! lie on the host are fetched into the next free part of the window, on a second stream. The step
//! runs on the copies, and the ones that it has written are copied back.
//!
//! Nothing here orders that work. The window is a buffer with hazards, so a step follows its
//! fetches, and a fetch follows the steps that still use its part of the window. The fetches
//! therefore run ahead of the steps by as much as the window holds.

use std::sync::Arc;

use ebbtide_runtime_core::client::{self, Span};
use ebbtide_runtime_core::driver::{Arg, Driver, Region};
use ebbtide_runtime_core::executable::Operands;
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::replay::Step;
use ebbtide_runtime_core::{Bytes, Future, Result, ensure};

use crate::buffer::Buffer;
use crate::sequencer::Sequencer;

/// A copy in the window starts as far past a multiple of this as its original does in its binding.
/// So it is aligned for all that the original would be.
const ALIGNMENT: u64 = 256;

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
    /// Shares out `limit` bytes. The arrays that the execution writes have `written` bytes, and its
    /// scratch memory has `scratch`.
    pub(super) fn new(limit: u64, written: u64, scratch: u64, step: &LargestStep) -> Result<Self> {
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
        let keeps_written = take(written);
        let keeps_scratch = take(scratch);
        // Room for three steps always lets the next be fetched while one runs. Any more is better
        // spent on the arrays that are on the device already.
        let window_bytes = step.bytes + spare.min(step.bytes.saturating_mul(2));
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

/// Bytes of a binding on the host that a step uses. Operands that overlap share one piece, so that
/// they still overlap in the window.
struct Piece {
    region: Region<usize>,
    reads: bool,
    writes: bool,
}

impl Piece {
    fn end(&self) -> u64 {
        self.region.offset + self.region.len
    }

    /// The bytes of the window that come before the piece's copy, within its room.
    fn padding(&self) -> u64 {
        self.region.offset % ALIGNMENT
    }

    fn room(&self) -> u64 {
        (self.padding() + self.region.len).next_multiple_of(ALIGNMENT)
    }
}

fn room_for(pieces: &[Piece]) -> u64 {
    pieces.iter().map(Piece::room).fold(0, u64::saturating_add)
}

/// The pieces of those `args` whose bindings are on the host.
fn pieces(args: &[Arg<usize>], is_on_host: impl Fn(usize) -> bool) -> Vec<Piece> {
    let mut operands: Vec<_> = args.iter().filter_map(Arg::array).collect();
    operands.retain(|(region, _)| region.len > 0 && is_on_host(region.slab));
    operands.sort_by_key(|(region, _)| (region.slab, region.offset));
    let mut pieces = Vec::<Piece>::new();
    for (region, access) in operands {
        let piece = Piece { region, reads: access != Access::Overwrite, writes: access.writes() };
        match pieces.last_mut() {
            Some(last) if last.region.slab == region.slab && region.offset < last.end() => {
                last.region.len = last.end().max(piece.end()) - last.region.offset;
                last.reads |= piece.reads;
                last.writes |= piece.writes;
            }
            _ => pieces.push(piece),
        }
    }
    pieces
}

/// The window of an execution that is running. See Note [In segments].
pub(super) struct Window<'a, D: Driver> {
    pub(super) buffer: &'a Buffer<D>,
    /// The bindings that are arrays.
    pub(super) bindings: &'a [Buffer<D>],
    /// For each of those, whether steps need copies of it.
    pub(super) on_host: &'a [bool],
    /// Where the room for the next step starts, if it fits there.
    pub(super) next: u64,
    /// The stream that fetches.
    pub(super) stream: Arc<Sequencer<D>>,
}

impl<'a, D: Driver> Window<'a, D> {
    /// Issues one segment on `stream`. `issue` issues the step itself, given `args` as they are on
    /// the device. `issued` is given the future of every command, even if a later one is refused.
    pub(super) fn run(
        &mut self,
        stream: &Arc<Sequencer<D>>,
        args: &[Arg<usize>],
        issue: impl FnOnce(&[client::Arg<'a>]) -> Result<Future>,
        mut issued: impl FnMut(Future),
    ) -> Result<()> {
        let Self { buffer: window, bindings, on_host, .. } = *self;
        let is_on_host = |binding: usize| on_host[binding];
        let original = |at: Region<usize>| bindings[at.slab].span(at.offset, at.len);
        let pieces = pieces(args, is_on_host);
        let room = room_for(&pieces);
        assert!(room <= window.len, "the window has room for the largest step");
        if self.next + room > window.len {
            self.next = 0;
        }
        let mut copies = Vec::<Span<'a>>::with_capacity(pieces.len());
        for piece in &pieces {
            let copy = window.span(self.next + piece.padding(), piece.region.len);
            self.next += piece.room();
            if piece.reads {
                issued(self.stream.copy(original(piece.region), copy)?);
            }
            copies.push(copy);
        }

        let on_device = |at: Region<usize>| {
            if !is_on_host(at.slab) {
                return original(at);
            }
            let holds = |(piece, _): &(&Piece, _)| {
                piece.region.slab == at.slab
                    && (piece.region.offset..piece.end()).contains(&at.offset)
            };
            match pieces.iter().zip(&copies).find(holds) {
                Some((piece, copy)) => {
                    window.span(copy.offset + at.offset - piece.region.offset, at.len)
                }
                // Only an empty operand may have no piece.
                None => window.span(0, 0),
            }
        };
        let bind = |arg: &Arg<usize>| match *arg {
            Arg::Array(region, access) => client::Arg::Array(on_device(region), access),
            Arg::Scalar(value) => client::Arg::Scalar(value),
        };
        issued(issue(&args.iter().map(bind).collect::<Vec<_>>())?);

        for (piece, &copy) in pieces.iter().zip(&copies).filter(|(piece, _)| piece.writes) {
            issued(stream.copy(copy, original(piece.region))?);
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
            let Shares { keeps_written, keeps_scratch, window_bytes } =
                Shares::new(800, written, scratch, &step)?;
            Result::<_>::Ok((keeps_written, keeps_scratch, window_bytes))
        };
        assert_eq!(shares(100, 100, 100).unwrap(), (true, true, 300));
        assert_eq!(shares(500, 200, 100).unwrap(), (true, false, 200));
        assert_eq!(shares(700, 200, 100).unwrap(), (false, true, 300));
        assert_eq!(shares(1, 1, 800).unwrap(), (false, false, 800));
        assert!(shares(0, 0, 801).unwrap_err().to_string().starts_with("node 7 needs 801"));
    }

    #[test]
    fn a_window_keeps_to_the_largest_allocation_if_one_step_does() {
        let step = LargestStep { name: "node 7".to_owned(), bytes: 100 };
        let window = |most| Shares::new(800, 0, 0, &step).unwrap().within_allocation(most, &step);
        assert_eq!([1000, 250, 50].map(|most| window(most).window_bytes), [300, 250, 100]);
    }
}
