//! Which copies the window of an execution in segments holds, and where. Nothing here touches
//! memory: the result is a list of moves.
//!
//! A sequence's steps are known before the first is issued. So a copy stays for as long as there is
//! room, the one that goes is the one whose next use is furthest off, and bytes that nothing will
//! read are not written back.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use ebbtide_runtime_core::driver::{Arg, Region};
use ebbtide_runtime_core::kernel::Access;

/// A copy in the window starts as far past a multiple of this as its original does in its binding.
/// So it is aligned for all that the original would be.
pub(super) const ALIGNMENT: u64 = 256;
/// The time of a use that may never come.
const UNKNOWN: usize = usize::MAX;

fn range_of(region: Region<usize>) -> Range<u64> {
    region.offset..region.offset + region.len
}

fn meet(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

fn overlap(a: Region<usize>, b: Region<usize>) -> bool {
    a.slab == b.slab && meet(&range_of(a), &range_of(b))
}

fn contains(outer: Region<usize>, inner: Region<usize>) -> bool {
    outer.slab == inner.slab
        && outer.offset <= inner.offset
        && range_of(inner).end <= range_of(outer).end
}

/// The bytes of the window that a copy of `region` takes.
fn room(region: Region<usize>) -> u64 {
    (region.offset % ALIGNMENT + region.len).next_multiple_of(ALIGNMENT)
}

/// Bytes of a binding on the host that a step uses. Operands that overlap share one piece, so that
/// they still overlap in the window.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    region: Region<usize>,
    reads: bool,
    writes: bool,
}

pub(super) fn room_for(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| room(piece.region)).fold(0, u64::saturating_add)
}

/// The pieces of those `args` whose bindings are on the host, the longest first.
pub(super) fn pieces(args: &[Arg<usize>], is_on_host: impl Fn(usize) -> bool) -> Vec<Piece> {
    let mut operands: Vec<_> = args.iter().filter_map(Arg::array).collect();
    operands.retain(|(region, _)| region.len > 0 && is_on_host(region.slab));
    operands.sort_by_key(|(region, _)| (region.slab, region.offset));
    let mut pieces = Vec::<Piece>::new();
    for (region, access) in operands {
        let piece = Piece { region, reads: access != Access::Overwrite, writes: access.writes() };
        match pieces.last_mut() {
            Some(last) if overlap(last.region, region) => {
                last.region.len = last.region.len.max(range_of(region).end - last.region.offset);
                last.reads |= piece.reads;
                last.writes |= piece.writes;
            }
            _ => pieces.push(piece),
        }
    }
    pieces.sort_by_key(|piece| Reverse(piece.region.len));
    pieces
}

/// The steps of one sequence, all of which will run.
pub(super) struct Outlook {
    steps: Vec<Vec<Piece>>,
    /// The pieces of each binding, with the numbers of their steps.
    uses: HashMap<usize, Vec<(usize, Piece)>>,
    /// If the execution ends with these steps, the binding of its scratch memory.
    final_scratch: Option<usize>,
}

impl Outlook {
    pub(super) fn new(steps: Vec<Vec<Piece>>, final_scratch: Option<usize>) -> Self {
        let mut uses = HashMap::<_, Vec<_>>::new();
        for (step, pieces) in steps.iter().enumerate() {
            for &piece in pieces {
                uses.entry(piece.region.slab).or_default().push((step, piece));
            }
        }
        Self { steps, uses, final_scratch }
    }

    /// The first step from `start` on that reads what `region` holds then, or `None` if nothing ever
    /// will. Beyond the last step it is a guess.
    fn next_read(&self, region: Region<usize>, start: usize) -> Option<usize> {
        let uses = self.uses.get(&region.slab).map_or(&[][..], Vec::as_slice);
        let (earlier, later) = uses.split_at(uses.partition_point(|(step, _)| *step < start));
        let mut intact = Vec::from([range_of(region)]);
        for &(step, piece) in later.iter().filter(|(_, it)| overlap(it.region, region)) {
            let used = range_of(piece.region);
            if piece.reads && intact.iter().any(|it| meet(it, &used)) {
                return Some(step);
            }
            let around = |it: &Range<u64>| {
                [it.start..it.end.min(used.start), it.start.max(used.end)..it.end]
            };
            intact = intact.iter().flat_map(around).filter(|it| !it.is_empty()).collect();
            if intact.is_empty() {
                return None;
            }
        }
        if let Some(scratch) = self.final_scratch {
            return (region.slab != scratch).then_some(UNKNOWN);
        }
        // The sequence may be the body of a loop.
        let again = earlier.iter().find(|(_, it)| overlap(it.region, region));
        Some(again.map_or(UNKNOWN, |(step, _)| step + self.steps.len()))
    }
}

/// A copy between a region on the host and an offset in the window.
#[derive(Clone, Copy)]
pub(super) enum Move {
    Fetch(Region<usize>, u64),
    WriteBack(Region<usize>, u64),
}

/// A region of which the window has a copy.
struct Resident {
    region: Region<usize>,
    /// Where its room starts.
    start: u64,
    is_written: bool,
    /// Whether the latest step uses it.
    is_busy: bool,
    /// It is `None` if nothing will read the bytes.
    next_read: Option<usize>,
}

impl Resident {
    fn end(&self) -> u64 {
        self.start + room(self.region)
    }

    fn offset(&self) -> u64 {
        self.start + self.region.offset % ALIGNMENT
    }

    /// What is lost by giving it up at the step `now`. That falls as its next use gets further off.
    fn worth(&self, now: usize) -> f64 {
        let distance = self.next_read.unwrap_or(UNKNOWN).saturating_sub(now).max(1);
        // A fetch into memory that the latest step uses could not overlap with that step.
        let weight = if self.is_busy { 2.0 } else { 1.0 };
        weight * self.region.len as f64 / distance as f64
    }
}

/// The contents of a window.
pub(super) struct Placement {
    window_bytes: u64,
    /// They are in the order of their places, and their regions never overlap.
    residents: Vec<Resident>,
}

impl Placement {
    pub(super) fn new(window_bytes: u64) -> Self {
        Self { window_bytes, residents: Vec::new() }
    }

    /// Prepares for the steps of `outlook`.
    pub(super) fn begin(&mut self, outlook: &Outlook) {
        for resident in &mut self.residents {
            resident.next_read = outlook.next_read(resident.region, 0);
        }
    }

    /// The moves after which the window has all the pieces of `step`.
    pub(super) fn admit(&mut self, outlook: &Outlook, step: usize) -> Vec<Move> {
        let pieces = &outlook.steps[step];
        let straddles =
            |region, it: &Piece| overlap(region, it.region) && !contains(region, it.region);
        let mut moves = self.remove(|it| {
            it.next_read.is_none() || pieces.iter().any(|piece| straddles(it.region, piece))
        });
        if !pieces.iter().all(|piece| self.place(piece, pieces, step, &mut moves)) {
            // The step's own pieces have cut the window into parts that are too small.
            moves.extend(self.remove(|_| true));
            let fits = pieces.iter().all(|piece| self.place(piece, pieces, step, &mut moves));
            assert!(fits, "the window has room for the largest step");
        }
        for resident in &mut self.residents {
            let region = resident.region;
            let inside = || pieces.iter().filter(|piece| contains(region, piece.region));
            resident.is_busy = inside().next().is_some();
            if resident.is_busy {
                resident.is_written |= inside().any(|piece| piece.writes);
                resident.next_read = outlook.next_read(region, step + 1);
            }
        }
        moves
    }

    /// Where the window has `region`.
    pub(super) fn offset_of(&self, region: Region<usize>) -> Option<u64> {
        let resident = self.residents.iter().find(|it| contains(it.region, region))?;
        Some(resident.offset() + region.offset - resident.region.offset)
    }

    /// The moves after which the host may read and write `region` itself.
    pub(super) fn release(&mut self, region: Region<usize>) -> Vec<Move> {
        self.remove(|it| overlap(it.region, region))
    }

    fn remove(&mut self, is_chosen: impl Fn(&Resident) -> bool) -> Vec<Move> {
        let removed = self.residents.extract_if(.., |it| is_chosen(it));
        let needed = removed.filter(|it| it.is_written && it.next_read.is_some());
        needed.map(|it| Move::WriteBack(it.region, it.offset())).collect()
    }

    /// Finds `piece` a place, unless the others of its step are in the way everywhere.
    fn place(&mut self, piece: &Piece, all: &[Piece], step: usize, moves: &mut Vec<Move>) -> bool {
        let region = piece.region;
        if self.offset_of(region).is_some() {
            return true;
        }
        let Some(start) = self.cheapest_place(room(region), all, step) else { return false };
        let taken = start..start + room(region);
        moves.extend(self.remove(|it| meet(&(it.start..it.end()), &taken)));
        let resident =
            Resident { region, start, is_written: false, is_busy: true, next_read: Some(step) };
        moves.extend(piece.reads.then(|| Move::Fetch(region, resident.offset())));
        self.residents.insert(self.residents.partition_point(|it| it.start < start), resident);
        true
    }

    /// The start of the `bytes` whose residents are worth least, and among those of the smallest gap.
    fn cheapest_place(&self, bytes: u64, needed: &[Piece], step: usize) -> Option<u64> {
        let starts = [0].into_iter().chain(self.residents.iter().map(Resident::end));
        let offers = starts.enumerate().filter_map(|(first, start)| {
            let later = &self.residents[first..];
            let (victims, others) =
                later.split_at(later.partition_point(|it| it.start < start + bytes));
            let gap = others.first().map_or(self.window_bytes, |it| it.start) - start;
            let is_needed = |it: &Resident| needed.iter().any(|own| overlap(it.region, own.region));
            let loss = || victims.iter().fold(0.0, |sum, it| sum + it.worth(step));
            (gap >= bytes && !victims.iter().any(is_needed)).then(|| (loss(), gap, start))
        });
        offers.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map(|(.., start)| start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRATCH: usize = 0;

    /// Three bindings and a window, with a number in each byte.
    struct Memory {
        host: Vec<Vec<u32>>,
        window: Vec<u32>,
        moved: [u64; 2],
    }

    fn at(offset: u64, len: u64) -> Range<usize> {
        offset as usize..(offset + len) as usize
    }

    impl Memory {
        fn new(window_bytes: u64) -> Self {
            let host = vec![(0..8192).collect(); 3];
            Self { host, window: vec![0; window_bytes as usize], moved: [0; 2] }
        }

        fn apply(&mut self, moves: Vec<Move>) {
            for it in moves {
                let (Move::Fetch(region, offset) | Move::WriteBack(region, offset)) = it;
                let host = &mut self.host[region.slab][at(region.offset, region.len)];
                let copy = &mut self.window[at(offset, region.len)];
                assert_eq!(offset % ALIGNMENT, region.offset % ALIGNMENT);
                match it {
                    Move::Fetch(..) => copy.copy_from_slice(host),
                    Move::WriteBack(..) => host.copy_from_slice(copy),
                }
                self.moved[usize::from(matches!(it, Move::WriteBack(..)))] += region.len;
            }
        }
    }

    /// Runs sequences through a window, and checks all that they read and leave against a run that
    /// has none. Returns the bytes that were fetched, and those that were written back.
    fn run(window_bytes: u64, sequences: &[Vec<Vec<Arg<usize>>>]) -> [u64; 2] {
        let mut memory = Memory::new(window_bytes);
        let mut expected = memory.host.clone();
        let mut placement = Placement::new(window_bytes);
        let mut stamp = 10_000;
        for (number, steps) in sequences.iter().enumerate() {
            let all = steps.iter().map(|args| pieces(args, |_| true)).collect();
            let outlook = Outlook::new(all, (number + 1 == sequences.len()).then_some(SCRATCH));
            placement.begin(&outlook);
            for (step, args) in steps.iter().enumerate() {
                memory.apply(placement.admit(&outlook, step));
                for (region, access) in args.iter().filter_map(Arg::array) {
                    let copy =
                        &mut memory.window[at(placement.offset_of(region).unwrap(), region.len)];
                    let original = &mut expected[region.slab][at(region.offset, region.len)];
                    assert!(access == Access::Overwrite || copy == original, "step {step}");
                    if access.writes() {
                        stamp += 1;
                        copy.fill(stamp);
                        original.fill(stamp);
                    }
                }
            }
        }
        for slab in 1..3 {
            memory.apply(placement.release(Region { slab, offset: 0, len: 8192 }));
        }
        assert!(memory.host[1..] == expected[1..]);
        memory.moved
    }

    fn block(slab: usize, number: u64, access: Access) -> Arg<usize> {
        Arg::Array(Region { slab, offset: number * 256, len: 256 }, access)
    }

    #[test]
    fn random_steps_see_what_they_would_without_a_window() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let grain = [1, 256][seed as usize % 2];
            let mut arg = || {
                let [offset, len] = [0..2048, grain..1024].map(|it| random.u64(it) / grain * grain);
                let access =
                    [Access::Read, Access::ReadWrite, Access::Overwrite][random.usize(..3)];
                Arg::Array(Region { slab: random.usize(..3), offset, len }, access)
            };
            let mut steps = || (0..20).map(|_| vec![arg(), arg(), arg()]).collect::<Vec<_>>();
            let sequences = [steps(), steps(), steps()];
            let rooms = sequences.iter().flatten().map(|args| room_for(&pieces(args, |_| true)));
            run(rooms.max().unwrap() + seed % 5 * 512, &sequences);
        }
    }

    #[test]
    fn a_sweep_fetches_again_little_more_than_what_does_not_fit() {
        let sweep: Vec<_> = (0..24).map(|it| vec![block(1, it, Access::Read)]).collect();
        let [fetched, written] = run(16 * 256, &vec![sweep; 5]);
        // Giving up the least recently used would fetch all 24 blocks each time.
        assert!(fetched <= (24 + 4 * 9) * 256, "{} blocks", fetched / 256);
        assert_eq!(written, 0);
    }

    #[test]
    fn temporaries_that_fit_never_reach_the_host() {
        let link =
            |it| vec![block(SCRATCH, it, Access::Read), block(SCRATCH, it + 1, Access::Overwrite)];
        let mut steps = vec![vec![block(SCRATCH, 0, Access::Overwrite)]];
        steps.extend((0..20).map(link));
        steps.push(vec![block(SCRATCH, 20, Access::Read), block(1, 0, Access::Overwrite)]);
        assert_eq!(run(2 * 256, &[steps]), [0, 256]);
    }
}
