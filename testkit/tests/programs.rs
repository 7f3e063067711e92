//! Property tests: a random program on several streams gives the same results as running its
//! operations one after another.
//!
//! An [`Interpreter`] issues each operation to a client of the simulator, and also applies it at
//! once to plain vectors. The simulator runs the commands in a random order that their waits allow.
//! Every read must then return the vector's values, or fail if a kernel that one of its elements
//! depends on has failed. Most operations work on views, so both are checked element by element.
#![cfg(not(ebbtide_loom))]

use std::ops::Range;
use std::time::Instant;

use ebbtide::{
    Array, Client, CollectorKind, ErrorKind, Graph, HostCallback, Kernel, LoadOptions,
    LoadedExecutable, Readback, Result, Source, Stream, Threshold, interruptible,
};
use ebbtide_testkit::{Fault, Sim, SimOptions, TIMEOUT};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

/// The length of every array that a program keeps.
const LEN: usize = 32;
const CONSTANT: u32 = 77;
/// How many variables a program has. Each holds an array or nothing.
const SLOTS: usize = 5;
/// How many streams a program has. The last is on the second device, and the rest on the first.
const STREAMS: usize = 4;

/// The elements of an array that a view covers. It may be empty.
#[derive(Clone, Copy, Debug)]
struct Part {
    start: usize,
    end: usize,
}

impl Part {
    fn range(self) -> Range<usize> {
        self.start..self.end
    }

    /// A range of the same length, which starts at `start` or as near before it as fits.
    fn moved_to(self, start: usize) -> Range<usize> {
        let len = self.end - self.start;
        let start = start.min(LEN - len);
        start..start + len
    }
}

/// Generates the whole array, one of its four pages, or any other range.
fn part() -> impl Strategy<Value = Part> {
    prop_oneof![
        Just(Part { start: 0, end: LEN }),
        (0..4usize).prop_map(|page| Part { start: page * LEN / 4, end: (page + 1) * LEN / 4 }),
        (0..=LEN, 0..=LEN).prop_map(|(a, b)| Part { start: a.min(b), end: a.max(b) }),
    ]
}

/// One operation of a program. `slot`, `from` and `to` are indices of variables.
#[derive(Clone, Copy, Debug)]
enum Op {
    Put { slot: usize, seed: u32, lent: bool },
    Zeros { slot: usize },
    Fill { slot: usize, part: Part, value: u32 },
    Write { slot: usize, part: Part, seed: u32 },
    CopyOf { from: usize, to: usize },
    // These two write `part` of `to`, and read as many elements of `from`, at about `start`.
    Copy { from: usize, to: usize, start: usize, part: Part },
    Mix { from: usize, to: usize, start: usize, part: Part, panics: bool },
    Read { slot: usize, part: Part },
    Drop { slot: usize, delete: bool },
    Callback,
    ReplaceStream,
    // Lets the simulator run up to this many commands.
    Step(usize),
    Trim,
    Defragment,
    // Allocates this share of the largest array that could fit, and drops it. This forces moves.
    Squeeze { percent: usize },
    Execute { from: usize, to: usize, donate: bool },
}

/// Generates an operation, with the index of the stream to issue it on.
fn op() -> impl Strategy<Value = (usize, Op)> {
    let slot = || 0..SLOTS;
    let start = || prop_oneof![Just(0), 0..=LEN];
    let panics = proptest::bool::weighted(0.08);
    let op = prop_oneof![
        4 => (slot(), any::<u32>(), any::<bool>())
            .prop_map(|(slot, seed, lent)| Op::Put { slot, seed, lent }),
        2 => slot().prop_map(|slot| Op::Zeros { slot }),
        3 => (slot(), part(), any::<u32>())
            .prop_map(|(slot, part, value)| Op::Fill { slot, part, value }),
        1 => (slot(), part(), any::<u32>())
            .prop_map(|(slot, part, seed)| Op::Write { slot, part, seed }),
        4 => (slot(), slot()).prop_map(|(from, to)| Op::CopyOf { from, to }),
        3 => (slot(), slot(), start(), part())
            .prop_map(|(from, to, start, part)| Op::Copy { from, to, start, part }),
        10 => (slot(), slot(), start(), part(), panics)
            .prop_map(|(from, to, start, part, panics)| Op::Mix { from, to, start, part, panics }),
        3 => (slot(), part()).prop_map(|(slot, part)| Op::Read { slot, part }),
        2 => (slot(), any::<bool>()).prop_map(|(slot, delete)| Op::Drop { slot, delete }),
        1 => Just(Op::Callback),
        1 => Just(Op::ReplaceStream),
        3 => (1..5usize).prop_map(Op::Step),
        1 => Just(Op::Trim),
    ];
    (0..STREAMS, op)
}

/// Like [`op`], but also generates executions, and operations that make arrays move.
fn op_or_move() -> impl Strategy<Value = (usize, Op)> {
    let extra = prop_oneof![
        1 => Just(Op::Defragment),
        2 => prop_oneof![Just(100), 80..100usize].prop_map(|percent| Op::Squeeze { percent }),
        5 => (0..SLOTS, 0..SLOTS, any::<bool>())
            .prop_map(|(from, to, donate)| Op::Execute { from, to, donate }),
    ];
    prop_oneof![2 => op(), 1 => (0..STREAMS, extra)]
}

/// What each element of an array would hold if everything ran in order: `None` after a failure.
type Expected = Vec<Option<u32>>;

/// What a command reads from `elements`, or `None` if any of them has failed.
fn read(elements: &[Option<u32>]) -> Option<Vec<u32>> {
    elements.iter().copied().collect()
}

/// What a command leaves in the `len` elements that it writes. `values` is `None` if it has failed.
fn written(values: Option<Vec<u32>>, len: usize) -> Expected {
    values.map_or(vec![None; len], |values| values.into_iter().map(Some).collect())
}

/// Whether two ranges have to be in different arrays, if one of them is written.
fn collide(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn numbers(seed: u32) -> Vec<u32> {
    (0..LEN as u32).map(|index| seed.wrapping_add(index)).collect()
}

/// Combines `from` into `to`. The function is neither commutative nor idempotent, so commands that
/// run in the wrong order, or twice, change the result.
fn mix(from: &[u32], to: &mut [u32]) {
    to.iter_mut()
        .zip(from)
        .for_each(|(to, from)| *to = to.wrapping_mul(31).wrapping_add(*from) ^ 1);
}

/// Loads an executable that takes `from` and `to`. It mixes `from` into a constant, and the result
/// into `to`. It works in place if `to` is donated, and otherwise on a copy that a host callback
/// makes.
fn load(client: &Client, kernel: &Kernel, donate: bool) -> Result<LoadedExecutable> {
    let mut graph = Graph::new("mix twice");
    let mut options = LoadOptions::new();
    let from = graph.parameter::<u32>([LEN])?;
    let mut to = graph.parameter::<u32>([LEN])?;
    let constant = graph.constant(&numbers(CONSTANT), [LEN])?;
    let mixed = graph.temporary::<u32>([LEN])?;
    graph.copy(&constant, &mixed);
    graph.launch(kernel, LEN, (&from, &mixed, false));
    if donate {
        graph.donate(&to)?;
    } else {
        let copy = graph.temporary::<u32>([LEN])?;
        graph.call(0, &[&to], &[&copy]);
        let identity = HostCallback::new(|call| Ok(call.operands.into_iter().flatten().collect()));
        to = copy;
        options = options.callback(identity);
    }
    graph.launch(kernel, LEN, (&mixed, &to, false));
    graph.result(&to);
    client.compile_and_load(&graph, options.devices(client.devices()))
}

fn new_stream(client: &Client, index: usize) -> Result<Stream> {
    client.device(usize::from(index == STREAMS - 1))?.stream()
}

/// Runs a program, and keeps each of its arrays beside the values that it should hold.
struct Interpreter<'a> {
    sim: &'a Sim,
    client: &'a Client,
    spills: bool,
    kernel: Kernel,
    /// The executables from [`load`], without and with donation. Each is loaded at its first use.
    executables: [Option<LoadedExecutable>; 2],
    streams: Vec<Stream>,
    slots: [Option<(Array, Expected)>; SLOTS],
    /// The reads that have been started, which `finish` checks.
    reads: Vec<(Readback<u32>, Expected)>,
}

impl<'a> Interpreter<'a> {
    fn new(sim: &'a Sim, client: &'a Client, spills: bool) -> Result<Self> {
        let kernel = client.kernel(Source::closure(
            "mix",
            |at: Range<usize>, from: &[u32], to: &mut [u32], panics: bool| {
                if panics {
                    std::panic::resume_unwind(Box::new("planned"));
                }
                mix(&from[at], to);
            },
        ))?;
        let streams = (0..STREAMS).map(|index| new_stream(client, index)).collect::<Result<_>>()?;
        Ok(Self {
            sim,
            client,
            spills,
            kernel,
            executables: Default::default(),
            streams,
            slots: Default::default(),
            reads: Vec::new(),
        })
    }

    /// Issues `op` on the stream `index`. An operation that does not apply, such as one on an empty
    /// slot, is skipped. If this fails, the expected values are unchanged.
    fn apply(&mut self, index: usize, op: Op) -> Result<()> {
        let Self { sim, client, spills, kernel, executables, streams, slots, reads } = self;
        let stream = streams[index].clone();
        let local =
            |slot: usize| slots[slot].clone().filter(|(it, _)| it.device() == stream.device());
        match op {
            Op::Put { slot, seed, lent } => {
                let data = numbers(seed);
                let array =
                    if lent { stream.put(data.clone(), [LEN]) } else { stream.put(&data, [LEN]) };
                slots[slot] = Some((array?, written(Some(data), LEN)));
            }
            Op::Zeros { slot } => {
                slots[slot] = Some((stream.zeros::<u32>([LEN])?, vec![Some(0); LEN]))
            }
            Op::Fill { slot, part, value } => {
                let Some((array, mut expected)) = local(slot) else { return Ok(()) };
                stream.fill(&array.slice(part.range())?, value)?;
                expected[part.range()].fill(Some(value));
                slots[slot] = Some((array, expected));
            }
            Op::Write { slot, part, seed } => {
                let Some((array, mut expected)) = local(slot) else { return Ok(()) };
                let data = numbers(seed)[part.range()].to_vec();
                stream.write(&array.slice(part.range())?, data.clone())?;
                expected.splice(part.range(), data.into_iter().map(Some));
                slots[slot] = Some((array, expected));
            }
            Op::CopyOf { from, to } => {
                let Some((array, expected)) = slots[from].clone() else { return Ok(()) };
                slots[to] = Some((stream.copy_of(&array)?, written(read(&expected), LEN)));
            }
            Op::Copy { from, to, start, part } => {
                let Some((src, mut dst)) = slots[from].clone().zip(local(to)) else {
                    return Ok(());
                };
                let source = part.moved_to(start);
                if from == to && collide(&source, &part.range()) {
                    return Ok(());
                }
                stream.copy(&src.0.slice(source.clone())?, &dst.0.slice(part.range())?)?;
                dst.1.splice(part.range(), written(read(&src.1[source.clone()]), source.len()));
                slots[to] = Some(dst);
            }
            Op::Mix { from, to, start, part, panics } => {
                let Some((src, mut dst)) = local(from).zip(local(to)) else { return Ok(()) };
                let source = part.moved_to(start);
                let len = source.len();
                if from == to && collide(&source, &part.range()) {
                    return Ok(());
                }
                let input = src.0.slice(source.clone())?;
                stream.launch(kernel, len, (&input, &dst.0.slice(part.range())?, panics))?;
                let inputs = read(&src.1[source]).zip(read(&dst.1[part.range()]));
                let mixed = inputs.filter(|_| !panics).map(|(from, mut to)| {
                    mix(&from, &mut to);
                    to
                });
                dst.1.splice(part.range(), written(mixed, len));
                slots[to] = Some(dst);
            }
            Op::Read { slot, part } => {
                let Some((array, expected)) = &slots[slot] else { return Ok(()) };
                reads.push((array.slice(part.range())?.read()?, expected[part.range()].to_vec()));
            }
            Op::Drop { slot, delete } => {
                slots[slot].take().filter(|_| delete).inspect(|(array, _)| array.delete());
            }
            Op::Callback => _ = stream.call(|| ())?,
            Op::ReplaceStream => streams[index] = new_stream(client, index)?,
            Op::Step(steps) => (0..steps).for_each(|_| _ = sim.step()),
            Op::Trim => _ = client.trim()?,
            Op::Defragment => _ = client.defragment()?,
            Op::Squeeze { percent } => {
                let stats = stream.device().memory_stats()?;
                let most = stats.bytes_limit - if *spills { 0 } else { stats.bytes_in_use };
                stream.zeros::<u8>([most as usize * percent / 100])?;
            }
            Op::Execute { from, to, donate } => {
                let Some((src, dst)) = local(from).zip(local(to)) else { return Ok(()) };
                if from == to {
                    return Ok(());
                }
                let loaded = match &mut executables[usize::from(donate)] {
                    Some(loaded) => loaded,
                    none => none.insert(load(client, kernel, donate)?),
                };
                let output = stream.execute(loaded, &[&src.0, &dst.0])?.outputs.remove(0);
                let expected = read(&src.1).zip(read(&dst.1)).map(|(from, mut to)| {
                    let mut mixed = numbers(CONSTANT);
                    mix(&from, &mut mixed);
                    mix(&mixed, &mut to);
                    to
                });
                slots[to] = Some((output, written(expected, LEN)));
            }
        }
        Ok(())
    }

    /// Like `apply`, with `fault` injected for the length of the operation. Returns whether the
    /// fault made the operation fail.
    fn apply_with_fault(
        &mut self,
        index: usize,
        op: Op,
        fault: Fault,
        discrete: bool,
    ) -> Result<bool> {
        // The fault is meant for moves. On a discrete card the transfer queue also carries the
        // program's own uploads and reads, and a fault there would change the results. So inject
        // only for operations that transfer no data, and let earlier transfers finish first.
        if discrete {
            use Op::{Defragment, Execute, Fill, Mix, Squeeze};
            let stages_nothing = matches!(
                op,
                Defragment
                    | Squeeze { .. }
                    | Fill { .. }
                    | Mix { .. }
                    | Execute { donate: true, .. }
            );
            if !stages_nothing || self.executables[1].is_none() {
                return self.apply(index, op).map(|()| false);
            }
            let _planned_failures = self.client.synchronize();
            self.reads.iter().for_each(|(read, _)| _ = read.future().wait());
        }
        self.sim.inject(fault);
        let result = self.apply(index, op);
        match (result, self.sim.withdraw_faults()) {
            (Err(error), 0) if error.kind() == ErrorKind::Driver => Ok(true),
            (result, _) => result.map(|()| false),
        }
    }

    /// Reads every remaining array, and checks the result of every read that the program has made.
    fn finish(self) -> Result<()> {
        let Self { sim, slots, mut reads, .. } = self;
        for (array, expected) in slots.into_iter().flatten() {
            // Read each run of healthy elements, and the first and last of each run of failed ones.
            let mut start = 0;
            for run in expected.chunk_by(|a, b| a.is_some() == b.is_some()) {
                let end = start + run.len();
                if run[0].is_some() {
                    reads.push((array.slice(start..end)?.read()?, run.to_vec()));
                } else {
                    reads.push((array.slice(start..=start)?.read()?, vec![None]));
                    reads.push((array.slice(end - 1..end)?.read()?, vec![None]));
                }
                start = end;
            }
        }
        let deadline = Instant::now() + TIMEOUT;
        for (readback, expected) in reads {
            while !readback.future().is_ready() {
                assert!(Instant::now() < deadline, "the program hangs");
                sim.run();
                std::thread::yield_now();
            }
            assert_eq!(
                readback.wait().map_err(|error| error.kind()),
                read(&expected).ok_or(ErrorKind::KernelFailed)
            );
        }
        Ok(())
    }
}

/// Runs `body`, closes the client, and checks the simulator. The clock is manual, so whenever this
/// thread blocks in the runtime, the interrupt hook runs the device's commands.
fn drive(sim: &Sim, client: &Client, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + 2 * TIMEOUT;
    interruptible(
        || {
            sim.run();
            Instant::now() > deadline
        },
        || body().and_then(|()| client.close(TIMEOUT)),
    )?;
    sim.assert_clean();
    Ok(())
}

const THRESHOLDS: [Threshold; 4] =
    [Threshold::Bytes(0), Threshold::Bytes(300), Threshold::Bytes(1 << 20), Threshold::Off];

#[test]
fn no_value_changes_when_arrays_move_or_fail_to() {
    let faults = [Fault::TransferSubmit, Fault::TransferExecute, Fault::Allocate];
    let fault = proptest::option::weighted(0.25, select(faults.to_vec()));
    let program = proptest::collection::vec((op_or_move(), fault), 1..150);
    // Each choice is a memory limit and whether to spill. Under the smaller limit an execution only
    // just fits. Under the larger, arrays share slabs, so there are holes to close.
    let memory = select(vec![(1024, true), (8192, true), (8192, false)]);
    let gc = (select(CollectorKind::ALL), select(THRESHOLDS.to_vec()));
    // Totals over all cases: the bytes defragmented, moved out and moved in, and the number of
    // moves that failed. The test checks them at the end, to be sure that the programs did exercise
    // moves.
    let totals = std::cell::RefCell::new([0; 4]);

    let cases = (program, memory, gc, any::<(u64, bool)>());
    let outcome = TestRunner::new(config(500)).run(&cases, |case| {
        let (program, (limit, spill), (collector, threshold), (seed, discrete)) = case;
        let sim = Sim::new(SimOptions::new().manual(true).seed(seed).discrete(discrete));
        let builder = sim.builder().memory_limit(limit).spill(spill);
        let builder = builder.collector(collector).gc_threshold(threshold).run_ahead_commands(12);
        let client = builder.build()?;
        let totals = &mut *totals.borrow_mut();
        drive(&sim, &client, || {
            let mut interpreter = Interpreter::new(&sim, &client, spill)?;
            for ((index, op), fault) in program {
                match fault {
                    Some(fault) => {
                        totals[3] +=
                            u64::from(interpreter.apply_with_fault(index, op, fault, discrete)?)
                    }
                    None => interpreter.apply(index, op)?,
                }
            }
            interpreter.finish()
        })?;
        let stats = client.device(0)?.memory_stats()?;
        prop_assert!(stats.peak_bytes_reserved <= limit && stats.bytes_spilled == 0, "{stats:?}");
        let moved = [stats.bytes_defragmented, stats.bytes_moved_out, stats.bytes_moved_in];
        totals.iter_mut().zip(moved).for_each(|(total, bytes)| *total += bytes);
        Ok(())
    });
    outcome.unwrap();
    let totals = totals.into_inner();
    println!("defragmented, out, in, failed: {totals:?}");
    assert!(totals[..3].iter().all(|&it| it > 100_000) && totals[3] > 100, "{totals:?}");
}

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(2);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn random_programs_give_the_results_of_running_in_order(
        program in proptest::collection::vec(op(), 1..120),
        (seed, discrete, tight) in any::<(u64, bool, bool)>(),
    ) {
        let with_thresholds = |&collector| THRESHOLDS.map(|threshold| (collector, threshold));
        for (collector, threshold) in CollectorKind::ALL.iter().flat_map(with_thresholds) {
            let sim = Sim::new(SimOptions::new().manual(true).seed(seed).discrete(discrete));
            let mut builder = sim.builder().collector(collector).gc_threshold(threshold);
            if tight {
                builder = builder.memory_limit(8 * 4 * LEN as u64).run_ahead_commands(6);
            }
            let client = builder.build()?;
            drive(&sim, &client, || {
                let mut interpreter = Interpreter::new(&sim, &client, false)?;
                program.iter().try_for_each(|&(index, op)| interpreter.apply(index, op))?;
                interpreter.finish()
            })?;
        }
    }
}
