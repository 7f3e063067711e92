//! Tests of replaying sequences as CUDA graphs. They use the driver without the engine, so that a
//! test can choose each step, address and queue.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{ptr, slice};

use ebbtide_backend_cuda::{CudaDriver, CudaOptions, CudaQueue, CudaSlab};
use ebbtide_runtime_core::driver::{
    Arg, Command, Driver, Exporter, Progress, Queue, Region, SharedKernel,
};
use ebbtide_runtime_core::kernel::{Access, Code, Grid, Source};
use ebbtide_runtime_core::replay::{Sequence, SharedSequence, Step};
use ebbtide_runtime_core::{
    DType, Error, MemoryId, MemoryKind, Offloaded, Result, Scalar, Tick, Workers,
};
use ebbtide_testkit::conformance::Target;
use ebbtide_testkit::eventually;

use crate::target::{Cuda, ONE_THREAD, set, setting};

type Memory = Region<CudaSlab>;

/// The latest tick that a queue has reported as complete.
#[derive(Default)]
struct Reached(AtomicU64);

impl Progress for Reached {
    fn complete(&self, tick: Tick) {
        self.0.store(tick, SeqCst);
    }

    fn fail(&self, _tick: Tick, error: Error) {
        panic!("{error}");
    }

    fn is_doomed(&self, _tick: Tick) -> bool {
        false
    }

    fn lose(&self, error: Error) {
        panic!("{error}");
    }
}

/// A queue of the driver, which numbers its own commands.
struct TestQueue {
    raw: CudaQueue,
    reached: Arc<Reached>,
    /// The tick of the latest command.
    submitted: Tick,
}

impl TestQueue {
    fn submit(&mut self, command: Command<'_, CudaDriver>) -> Result<()> {
        // SAFETY: the tests keep conflicting work on one queue, and free memory only after it.
        unsafe { self.raw.submit(self.submitted + 1, &[], command) }.map(|()| self.submitted += 1)
    }

    fn replay(&mut self, sequence: &SharedSequence<CudaDriver>, memory: &[Memory]) -> Result<()> {
        let bindings: Vec<_> = memory.iter().map(|&it| Arg::Array(it, Access::ReadWrite)).collect();
        self.submit(Command::Replay { sequence, bindings: &bindings })
    }

    fn finish(&self) {
        self.raw.flush(self.submitted);
        eventually("the queue's work ends", || self.reached.0.load(SeqCst) == self.submitted);
    }
}

impl Drop for TestQueue {
    fn drop(&mut self) {
        self.raw.stop();
    }
}

/// A driver, and the slabs that a test has allocated from it.
struct Fixture {
    driver: CudaDriver,
    workers: Workers,
    slabs: Vec<CudaSlab>,
}

impl Fixture {
    fn queue(&self) -> Result<TestQueue> {
        let reached = Arc::new(Reached::default());
        Ok(TestQueue { raw: self.driver.queue(0, reached.clone())?, reached, submitted: 0 })
    }

    /// Allocates `len` bytes. On the stand-in they start as zeros.
    fn allocate(&mut self, kind: MemoryKind, len: u64) -> Result<Memory> {
        let slab = self.driver.allocate(MemoryId { device: 0, kind }, len)?;
        self.slabs.push(slab);
        Ok(Region { slab, offset: 0, len })
    }

    fn address(&self, memory: Memory) -> Result<*mut u8> {
        self.driver.address(memory.slab).map(ptr::with_exposed_provenance_mut)
    }

    fn read(&mut self, queue: &mut TestQueue, src: Memory) -> Result<Vec<u8>> {
        let dst = self.allocate(MemoryKind::PinnedHost, src.len)?;
        queue.submit(Command::Copy { src, dst })?;
        queue.finish();
        // SAFETY: `dst` is host memory of that length, and the copy has ended.
        Ok(unsafe { slice::from_raw_parts(self.address(dst)?, src.len as usize) }.to_vec())
    }

    fn kernel(&self, entry: &str) -> Result<SharedKernel<CudaDriver>> {
        let mut source = Source::new(Code::Cuda(include_str!("../suite.cu").to_owned()));
        source.entry = Some(entry.to_owned());
        // SAFETY: the tests launch each kernel with arrays of the sizes that it indexes.
        let (kernel, _) = unsafe { self.driver.load(source) }?;
        Ok(Arc::new(Offloaded::new(kernel, &self.workers)))
    }

    fn sequence(&self, steps: Vec<Step<SharedKernel<CudaDriver>>>) -> SharedSequence<CudaDriver> {
        Arc::new(Offloaded::new(Sequence::new(steps), &self.workers))
    }

    /// A sequence that copies a word from binding 0 to binding 1, adds one to it `launches` times,
    /// and copies it to binding 2.
    fn chain(&self, launches: usize) -> Result<SharedSequence<CudaDriver>> {
        let args =
            vec![Arg::Array(part(1, 0, 4), Access::ReadWrite), Arg::Scalar(Scalar::new(1u32))];
        let increase =
            Step::Launch { kernel: self.kernel("increase")?, grid: Grid::Items(1), args };
        let copy = |from, to| vec![Step::Copy { src: part(from, 0, 4), dst: part(to, 0, 4) }];
        Ok(self.sequence([copy(0, 1), vec![increase; launches], copy(1, 2)].concat()))
    }

    /// Allocates `N` words of device memory, each 4 bytes.
    fn words<const N: usize>(&mut self) -> Result<[Memory; N]> {
        let all = self.allocate(MemoryKind::Device, 4 * N as u64)?;
        Ok(std::array::from_fn(|index| all.part(4 * index as u64, 4)))
    }

    /// Stalls `queue` with a kernel that runs until the result is dropped.
    fn stall(&mut self, queue: &mut TestQueue) -> Result<impl Sized + use<>> {
        let kernel = &self.kernel("stall")?;
        let flag = self.allocate(MemoryKind::PinnedHost, 4)?;
        let args = &[Arg::Array(flag, Access::Read)];
        let word = self.address(flag)?.cast();
        queue.submit(Command::Launch { kernel, grid: ONE_THREAD, args })?;
        // SAFETY: the word is mapped until the test ends, and the kernel only loads it.
        let word = unsafe { AtomicU32::from_ptr(word) };
        Ok(ebbtide_testkit::on_drop(move || word.store(1, SeqCst)))
    }
}

/// A part of the binding whose index is `slab`.
fn part(slab: usize, offset: u64, len: u64) -> Region<usize> {
    Region { slab, offset, len }
}

/// Four counts since the last call: graphs instantiated, graphs launched, nodes updated, and
/// kernels launched outside a graph.
pub(super) fn calls() -> [u64; 4] {
    [c"instantiations", c"graph_launches", c"node_updates", c"launches"].map(|it| set(it, 0))
}

/// Runs `body` on a fresh driver and a queue of it, and checks that nothing is left.
fn on_driver(body: impl FnOnce(&mut Fixture, &mut TestQueue) -> Result<()>) -> Result<()> {
    let driver = CudaDriver::new(CudaOptions::default())?;
    let mut fixture = Fixture { driver, workers: Workers::new(), slabs: Vec::new() };
    let mut queue = fixture.queue()?;
    calls();
    body(&mut fixture, &mut queue)?;
    eventually("the graphs go with their sequence", || set(c"graphs", 0) == 0);
    drop(queue);
    // SAFETY: every queue has stopped.
    fixture.slabs.iter().for_each(|&slab| unsafe { fixture.driver.free(slab) });
    drop(fixture);
    Cuda.verify();
    Ok(())
}

#[test]
fn a_replay_is_one_launch_and_updates_only_the_nodes_whose_memory_has_moved() -> Result<()> {
    on_driver(|fixture, queue| {
        let chain = fixture.chain(100)?;
        let [a, b, c, scratch, other] = fixture.words()?;
        let stall = fixture.stall(queue)?;
        calls();
        for (memory, expected) in [
            ([a, scratch, b], [1, 1, 0, 0]),
            ([a, scratch, b], [0, 1, 0, 0]),
            ([b, scratch, c], [0, 1, 2, 0]),
            ([c, other, a], [0, 1, 102, 0]),
        ] {
            queue.replay(&chain, &memory)?;
            assert_eq!(calls(), expected);
        }
        // The replays are still queued, so the queue has to keep the graph and its kernel alive.
        drop((chain, stall));
        for (word, expected) in [(b, 100u32), (c, 200), (a, 300)] {
            assert_eq!(fixture.read(queue, word)?, expected.to_ne_bytes());
        }
        Ok(())
    })
}

#[test]
fn fills_of_every_width_and_copies_follow_their_bindings_even_if_updates_are_refused() -> Result<()>
{
    let bytes: Vec<u8> = (1..=16).collect();
    let values = [DType::U8, DType::U16, DType::U32, DType::U64, DType::C128]
        .map(|dtype| Scalar::from_bytes(dtype, &bytes[..dtype.size()]).unwrap());
    let values = [&values[..], &[Scalar::new(u64::MAX), Scalar::new(0x0102_0102u32)]].concat();
    // Each fill has 48 bytes, after 16 that must stay zero.
    let filled = |value: &Scalar| [vec![0; 16], value.bytes().repeat(48 / value.bytes().len())];
    let expected = values.iter().flat_map(filled).flatten().collect::<Vec<_>>();
    let len = 7 * 64;
    for (refused, instantiations) in [(0, 1), (1, 3)] {
        let _setting = setting(c"refuse_updates", refused);
        on_driver(|fixture, queue| {
            let fill =
                |(at, &value): (u64, _)| Step::Fill { dst: part(0, 64 * at + 16, 48), value };
            let copy = Step::Copy { src: part(0, 0, len), dst: part(1, 0, len) };
            let sequence = fixture.sequence((0..).zip(&values).map(fill).chain([copy]).collect());
            let all = fixture.allocate(MemoryKind::Device, 6 * len)?;
            let stall = fixture.stall(queue)?;
            for first in [0, 2, 4] {
                queue.replay(&sequence, &[first, first + 1].map(|it| all.part(it * len, len)))?;
            }
            drop(stall);
            assert_eq!(fixture.read(queue, all)?, expected.repeat(6));
            assert_eq!(calls()[..2], [instantiations, 3]);
            eventually("the refused graphs go", || set(c"graphs", 0) == 2);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_new_allocation_at_an_old_address_is_bound_again() -> Result<()> {
    on_driver(|fixture, queue| {
        let chain = fixture.chain(1)?;
        let [input, scratch] = fixture.words()?;
        let mut addresses = Vec::new();
        for _ in 0..20 {
            let [output] = fixture.words()?;
            addresses.push(fixture.address(output)?);
            queue.replay(&chain, &[input, scratch, output])?;
            assert_eq!(fixture.read(queue, output)?, 1u32.to_ne_bytes());
            // SAFETY: these are the output and the buffer that it was read into, whose work has
            // ended.
            fixture.slabs.drain(1..).for_each(|slab| unsafe { fixture.driver.free(slab) });
        }
        assert!(addresses.windows(2).any(|it| it[0] == it[1]), "{addresses:?}");
        Ok(())
    })
}

#[test]
fn a_stalled_queue_delays_no_other_and_a_sequence_keeps_a_bounded_number_of_graphs() -> Result<()> {
    on_driver(|fixture, queue| {
        let chain = fixture.chain(2)?;
        let stall = fixture.stall(queue)?;
        let stalled: [_; 3] = fixture.words()?;
        queue.replay(&chain, &stalled)?;
        let mut others = (0..40).map(|_| fixture.queue()).collect::<Result<Vec<_>>>()?;
        for other in &mut others {
            let memory: [_; 3] = fixture.words()?;
            other.replay(&chain, &memory)?;
            assert_eq!(fixture.read(other, memory[2])?, 2u32.to_ne_bytes());
        }
        // The stand-in counts each instance twice, as a graph and as an executable graph. Once
        // there are 16, a new queue takes over an idle one.
        assert_eq!((calls()[0], set(c"graphs", 0), queue.reached.0.load(SeqCst)), (16, 2 * 16, 0));

        let stalls = others.iter_mut().map(|it| fixture.stall(it)).collect::<Result<Vec<_>>>()?;
        for other in &mut others {
            other.replay(&chain, &fixture.words::<3>()?)?;
        }
        assert_eq!(set(c"graphs", 0), 2 * 41);
        drop((stall, stalls));
        eventually("those past the bound go", || set(c"graphs", 0) == 2 * 16);
        assert_eq!(fixture.read(queue, stalled[2])?, 2u32.to_ne_bytes());
        Ok(())
    })
}

#[test]
fn a_replay_with_no_memory_for_a_graph_runs_step_by_step_and_leaves_nothing() -> Result<()> {
    on_driver(|fixture, queue| {
        let chain = fixture.chain(3)?;
        let memory = fixture.words::<3>()?;
        let full = setting(c"memory", 0);
        queue.replay(&chain, &memory)?;
        drop(full);
        assert_eq!((calls(), set(c"graphs", 0)), ([0, 0, 0, 3], 0));
        assert_eq!(fixture.read(queue, memory[2])?, 3u32.to_ne_bytes());
        Ok(())
    })
}

#[test]
fn a_sequence_of_one_step_needs_no_graph() -> Result<()> {
    on_driver(|fixture, queue| {
        let fill = Step::Fill { dst: part(0, 0, 4), value: Scalar::new(7u8) };
        let [word] = fixture.words()?;
        queue.replay(&fixture.sequence(vec![fill]), &[word])?;
        assert_eq!((fixture.read(queue, word)?, calls()), (vec![7; 4], [0; 4]));
        Ok(())
    })
}
