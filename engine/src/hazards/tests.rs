//! Checks the hazards of one buffer against a model that keeps a full history for every byte.
//!
//! Order is compared through *clocks*. A command's clock has, for each timeline, the last tick that
//! is sure to finish before the command starts.

use std::collections::BTreeSet;
use std::sync::Arc;

use ebbtide_runtime_core::{Promise, Tick, Workers, error};
use fastrand::Rng;

use super::*;

const TIMELINES: usize = 3;

type Clock = [Tick; TIMELINES];
/// A timeline's index and a tick on it.
type CommandId = (usize, Tick);

fn join(clock: &mut Clock, other: &Clock) {
    clock.iter_mut().zip(other).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
}

/// A timeline, with the outcome and the clock of each of its commands.
struct Stream {
    timeline: Arc<Timeline>,
    ledger: Ledger,
    commands: Vec<(Outcome, Clock)>,
}

impl Stream {
    fn new(workers: &Workers) -> Self {
        let timeline = Timeline::new(workers);
        Self { ledger: Ledger::new(&timeline), timeline, commands: Vec::new() }
    }

    fn issue(&mut self, clock: Clock) -> Outcome {
        let outcome = self.ledger.open(self.timeline.issue().tick());
        self.commands.push((outcome.clone(), clock));
        outcome
    }
}

/// All that has happened to one byte.
#[derive(Clone, Default)]
struct Byte {
    last_write: Clock,
    last_read: Clock,
    producer: Option<CommandId>,
}

/// A record and its model, which are given the same uses.
struct Pair {
    hazards: Hazards,
    bytes: Vec<Byte>,
    streams: [Stream; TIMELINES],
    /// How many checks found more order, and more marks, than the model has.
    added_order: usize,
    added_marks: usize,
}

impl Pair {
    fn new(len: u64, granule: u64, limits: Limits) -> Self {
        let workers = Workers::new();
        let mut hazards = Hazards::new(len, granule, Frontier::new());
        hazards.ranges = Some(Box::new(Ranges::new(limits)));
        Self {
            hazards,
            bytes: vec![Byte::default(); len as usize],
            streams: std::array::from_fn(|_| Stream::new(&workers)),
            added_order: 0,
            added_marks: 0,
        }
    }

    fn id_of(&self, point: &Point) -> CommandId {
        (self.streams.iter().position(|it| point.is_on(&it.timeline)).unwrap(), point.tick())
    }

    fn command(&self, (stream, tick): CommandId) -> &(Outcome, Clock) {
        &self.streams[stream].commands[tick as usize - 1]
    }

    fn completed(&self) -> Clock {
        self.streams.each_ref().map(|it| it.timeline.completed())
    }

    /// The clock of a command that waits for `waits`.
    fn clock_after(&self, waits: impl IntoIterator<Item = CommandId>) -> Clock {
        let mut clock = self.completed();
        for (stream, tick) in waits.into_iter().filter(|&(_, tick)| tick > 0) {
            join(&mut clock, &self.command((stream, tick)).1);
            clock[stream] = clock[stream].max(tick);
        }
        clock
    }

    /// Checks what a use of `range` would have to follow, and returns that as a clock.
    fn check_order(&mut self, range: &Range<u64>, writing: bool) -> Clock {
        let mut waits = Vec::new();
        self.hazards.visit_writes(range, |point| waits.push(self.id_of(point)));
        if writing {
            self.hazards.visit_reads(range, |point| waits.push(self.id_of(point)));
        }
        let granule = self.hazards.granule;
        let mut conflicts = Clock::default();
        for (offset, byte) in (0..).zip(&self.bytes) {
            if (range.start / granule..=(range.end - 1) / granule).contains(&(offset / granule)) {
                join(&mut conflicts, &byte.last_write);
                if writing {
                    join(&mut conflicts, &byte.last_read);
                }
            }
        }
        let actual = self.clock_after(waits);
        let expected = self.clock_after(conflicts.into_iter().enumerate());
        assert!(actual.iter().zip(expected).all(|(&ours, it)| ours >= it), "order was lost");
        self.added_order += usize::from(actual != expected);
        actual
    }

    /// Checks what a read of `range` would report.
    fn check_producers(&mut self, range: &Range<u64>) {
        let bytes = &self.bytes[range.start as usize..range.end as usize];
        let expected = bytes.iter().filter_map(|byte| byte.producer);
        let expected: BTreeSet<_> =
            expected.filter(|&id| !has_succeeded(&self.command(id).0)).collect();
        let actual: BTreeSet<_> =
            self.hazards.producers_of(range).map(|it| self.id_of(&it.point())).collect();
        let is_marked = |id: &CommandId| is_mark(&self.command(*id).0);
        assert!(
            actual.symmetric_difference(&expected).all(is_marked),
            "an unfinished producer was lost, or spread to other bytes"
        );
        if expected.iter().any(is_marked) {
            assert!(failure_of(&self.hazards.producers(range)).is_some(), "a mark was lost");
        }
        self.added_marks += usize::from(actual != expected);
    }

    fn issue(&mut self, stream: usize, range: Range<u64>, writing: bool) {
        let mut clock = self.check_order(&range, writing);
        let previous = self.streams[stream].commands.len() as Tick;
        join(&mut clock, &self.clock_after([(stream, previous)]));
        let command = self.streams[stream].issue(clock);
        match writing {
            true => self.hazards.record_write_of(&range, &command, |_| false),
            false => self.hazards.record_read_of(&range, &command),
        }
        for byte in &mut self.bytes[range.start as usize..range.end as usize] {
            if writing {
                byte.last_write[stream] = command.tick();
                byte.producer = Some((stream, command.tick()));
            } else {
                byte.last_read[stream] = command.tick();
            }
        }
    }

    /// Ends the first unfinished command of `stream`, if all that it follows has ended.
    fn complete(&mut self, stream: usize, fails: bool) {
        let completed = self.completed();
        let Stream { timeline, commands, .. } = &self.streams[stream];
        let Some((outcome, clock)) = commands.get(completed[stream] as usize) else { return };
        if clock.iter().zip(completed).all(|(&needed, done)| needed <= done) {
            if fails {
                outcome.fail(Failure::new(error!(KernelFailed, "planned")));
            }
            timeline.complete(outcome.tick());
        }
    }

    /// Issues and completes random commands of up to `widest` bytes, and checks after each.
    fn run(&mut self, random: &mut Rng, widest: u64, whole_one_in: u32) {
        let len = self.hazards.len;
        let some_range = |random: &mut Rng| {
            let start = random.u64(..len);
            match random.u32(..whole_one_in) {
                0 => 0..len,
                _ => start..len.min(start + random.u64(1..=widest)),
            }
        };
        let failing_one_in = random.u32(2..40);
        for step in 0..600 {
            self.issue(random.usize(..TIMELINES), some_range(random), random.bool());
            // The device is by turns too slow and fast enough, so the backlog grows and shrinks.
            for _ in 0..random.usize(..if step / 100 % 2 == 0 { 2 } else { 8 }) {
                self.complete(random.usize(..TIMELINES), random.u32(..failing_one_in) == 0);
            }
            self.check_producers(&some_range(random));
            // A move or a drop must follow every use.
            let unfinished = self.hazards.unfinished();
            let covered = self.clock_after(unfinished.iter().map(|point| self.id_of(point)));
            assert_eq!(covered, self.streams.each_ref().map(|it| it.commands.len() as Tick));
        }
    }
}

/// The number of ranges that the record has of writes, of reads and of producers.
fn sizes(hazards: &Hazards) -> [usize; 3] {
    let ranges = hazards.ranges.as_ref().unwrap();
    [ranges.writes.parts.len(), ranges.reads.parts.len(), ranges.producers.len()]
}

#[test]
fn below_the_limits_order_and_marks_are_exactly_those_of_the_bytes() {
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let mut pair = Pair::new(61, [1, 1, 4][seed as usize % 3], Limits::default());
        pair.run(random, 1 + seed % 20, [3, 30, 1000][seed as usize / 3 % 3]);
        assert_eq!((pair.added_order, pair.added_marks), (0, 0), "seed {seed}");
    }
}

#[test]
fn merging_adds_order_and_marks_but_loses_none() {
    let mut added = [0; 2];
    for seed in 0..40 {
        let mut pair = Pair::new(200, 1, Limits { uses: 3, marks: 2 });
        pair.run(&mut Rng::with_seed(seed), 1 + seed % 6, 300);
        added[0] += pair.added_order;
        added[1] += pair.added_marks;
    }
    assert!(added.iter().all(|&it| it > 100), "too little was merged: {added:?}");
}

#[test]
fn the_record_stays_small_however_many_views_are_used() {
    const PAGES: u64 = 20_000;
    let mut stream = Stream::new(&Workers::new());
    let mut hazards = Hazards::new(2 * PAGES, 1, Frontier::new());
    hazards.ranges = Some(Box::new(Ranges::new(Limits { uses: 100, marks: 200 })));
    for page in 0..PAGES {
        let command = stream.issue(Clock::default());
        hazards.record_write_of(&(2 * page..2 * page + 1), &command, |_| false);
        // Every other write fails, and ten are unfinished at a time.
        if page % 2 == 0 {
            command.fail(Failure::new(error!(KernelFailed, "planned")));
        }
        stream.timeline.complete(command.tick().saturating_sub(10));
        let [writes, _, producers] = sizes(&hazards);
        assert!(writes <= 80 && producers <= 330, "{writes} and {producers}");
    }
    for page in (0..PAGES).step_by(2) {
        assert!(failure_of(&hazards.producers(&(2 * page..2 * page + 1))).is_some());
    }
}

#[test]
fn unfinished_host_reads_of_many_views_are_merged_and_still_followed() {
    let workers = Workers::new();
    let mut hazards = Hazards::new(4000, 1, Frontier::new());
    hazards.ranges = Some(Box::new(Ranges::new(Limits { uses: 4, marks: 4 })));
    let reads: Vec<_> = (0..1000).map(|_| Promise::new(&workers, &[])).collect();
    for (page, read) in (0..).zip(&reads) {
        hazards.reads.condense(&workers);
        hazards.record_read_of(&(4 * page..4 * page + 2), read.outcome());
        assert!(sizes(&hazards)[1] <= 70);
    }
    let first_page = hazards.unfinished_reads(&(0..2));
    assert!(first_page.len() < 100);
    let mut reads = reads.into_iter();
    let first_read = reads.next().unwrap();
    reads.for_each(|read| read.finish(Ok(())));
    assert!(!first_page.is_complete());
    first_read.finish(Ok(()));
    first_page.iter().for_each(|point| point.wait(None).unwrap());
}

#[test]
fn the_marks_that_are_closest_are_merged_first() {
    let mut stream = Stream::new(&Workers::new());
    let mut hazards = Hazards::new(1000, 1, Frontier::new());
    hazards.ranges = Some(Box::new(Ranges::new(Limits { uses: 4, marks: 3 })));
    for range in [0..10, 10..20, 300..310, 312..320, 900..910] {
        let command = stream.issue(Clock::default());
        hazards.record_write_of(&range, &command, |_| false);
        command.fail(Failure::new(error!(KernelFailed, "planned")));
        stream.timeline.complete(command.tick());
    }
    (0..100).for_each(|_| hazards.record_read(&stream.issue(Clock::default())));
    let is_marked = |&byte: &u64| failure_of(&hazards.producers(&(byte..byte + 1))).is_some();
    assert!((0..1000).filter(is_marked).eq((0..20).chain(300..320).chain(900..910)));
}

#[test]
fn a_buffer_that_was_written_in_parts_and_is_then_only_read_returns_to_the_short_path() {
    let mut stream = Stream::new(&Workers::new());
    let mut hazards = Hazards::new(10, 1, Frontier::new());
    for range in [0..5, 5..10] {
        hazards.record_write_of(&range, &stream.issue(Clock::default()), |_| false);
    }
    stream.timeline.complete(2);
    assert!(hazards.is_split());
    (0..100).for_each(|_| hazards.record_read(&stream.issue(Clock::default())));
    assert!(!hazards.is_split());
}

#[test]
fn an_empty_view_has_no_mark_and_makes_none() {
    let mut stream = Stream::new(&Workers::new());
    let mut hazards = Hazards::new(10, 1, Frontier::new());
    hazards.record_write(&stream.issue(Clock::default()), |_| false);
    assert!(hazards.producers(&(4..4)).is_empty());
    hazards.record_write_of(&(4..4), &stream.issue(Clock::default()), |_| false);
    assert!(hazards.producers(&(4..4)).is_empty());
    assert!(hazards.producers(&(0..10)).iter().map(Outcome::tick).eq([1]));
    assert_eq!(hazards.into_uses()[0].tick(), 2, "the memory must outlive the command");
}
