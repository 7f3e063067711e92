//! Sequences as graphs, at the driver level, where a test chooses each step, address and queue.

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

struct Lane(CudaQueue, Arc<Reached>, Tick);

impl Lane {
    fn submit(&mut self, command: Command<'_, CudaDriver>) -> Result<()> {
        // SAFETY: the tests keep conflicting work on one queue, and free memory only after it.
        unsafe { self.0.submit(self.2 + 1, &[], command) }.map(|()| self.2 += 1)
    }

    fn replay(&mut self, sequence: &SharedSequence<CudaDriver>, memory: &[Memory]) -> Result<()> {
        let bindings: Vec<_> = memory.iter().map(|&it| Arg::Array(it, Access::ReadWrite)).collect();
        self.submit(Command::Replay { sequence, bindings: &bindings })
    }

    fn finish(&self) {
        self.0.flush(self.2);
        eventually("the queue's work ends", || self.1.0.load(SeqCst) == self.2);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.0.stop();
    }
}

struct Rig {
    driver: CudaDriver,
    workers: Workers,
    slabs: Vec<CudaSlab>,
}

impl Rig {
    fn lane(&self) -> Result<Lane> {
        let reached = Arc::new(Reached::default());
        Ok(Lane(self.driver.queue(0, reached.clone())?, reached, 0))
    }

    /// The stand-in's memory starts as zeros.
    fn allocate(&mut self, kind: MemoryKind, len: u64) -> Result<Memory> {
        let slab = self.driver.allocate(MemoryId { device: 0, kind }, len)?;
        self.slabs.push(slab);
        Ok(Region { slab, offset: 0, len })
    }

    fn address(&self, memory: Memory) -> Result<*mut u8> {
        self.driver.address(memory.slab).map(ptr::with_exposed_provenance_mut)
    }

    fn read(&mut self, lane: &mut Lane, src: Memory) -> Result<Vec<u8>> {
        let dst = self.allocate(MemoryKind::PinnedHost, src.len)?;
        lane.submit(Command::Copy { src, dst })?;
        lane.finish();
        // SAFETY: it is host memory of that length, and the copy has ended.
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

    /// Copies a word from binding 0 to 1, adds one to it `launches` times, and copies it to 2.
    fn chain(&self, launches: usize) -> Result<SharedSequence<CudaDriver>> {
        let args =
            vec![Arg::Array(part(1, 0, 4), Access::ReadWrite), Arg::Scalar(Scalar::new(1u32))];
        let increase =
            Step::Launch { kernel: self.kernel("increase")?, grid: Grid::Items(1), args };
        let copy = |from, to| vec![Step::Copy { src: part(from, 0, 4), dst: part(to, 0, 4) }];
        Ok(self.sequence([copy(0, 1), vec![increase; launches], copy(1, 2)].concat()))
    }

    fn words<const N: usize>(&mut self) -> Result<[Memory; N]> {
        let all = self.allocate(MemoryKind::Device, 4 * N as u64)?;
        Ok(std::array::from_fn(|index| all.part(4 * index as u64, 4)))
    }

    /// Holds `lane` up until the result is dropped.
    fn stall(&mut self, lane: &mut Lane) -> Result<impl Sized + use<>> {
        let kernel = &self.kernel("stall")?;
        let flag = self.allocate(MemoryKind::PinnedHost, 4)?;
        let args = &[Arg::Array(flag, Access::Read)];
        let word = self.address(flag)?.cast();
        lane.submit(Command::Launch { kernel, grid: ONE_THREAD, args })?;
        // SAFETY: the word is mapped until the test ends, and the kernel only loads it.
        let word = unsafe { AtomicU32::from_ptr(word) };
        Ok(ebbtide_testkit::on_drop(move || word.store(1, SeqCst)))
    }
}

fn part(slab: usize, offset: u64, len: u64) -> Region<usize> {
    Region { slab, offset, len }
}

/// The graphs made and launched, the nodes updated and the plain launches, since the last call.
pub(super) fn calls() -> [u64; 4] {
    [c"instantiations", c"graph_launches", c"node_updates", c"launches"].map(|it| set(it, 0))
}

fn on_driver(body: impl FnOnce(&mut Rig, &mut Lane) -> Result<()>) -> Result<()> {
    let driver = CudaDriver::new(CudaOptions::default())?;
    let mut rig = Rig { driver, workers: Workers::new(), slabs: Vec::new() };
    let mut lane = rig.lane()?;
    calls();
    body(&mut rig, &mut lane)?;
    eventually("the graphs go with their sequence", || set(c"graphs", 0) == 0);
    drop(lane);
    // SAFETY: every queue has stopped.
    rig.slabs.iter().for_each(|&slab| unsafe { rig.driver.free(slab) });
    drop(rig);
    Cuda.verify();
    Ok(())
}

#[test]
fn a_replay_is_one_launch_and_updates_only_the_nodes_whose_memory_has_moved() -> Result<()> {
    on_driver(|rig, lane| {
        let chain = rig.chain(100)?;
        let [a, b, c, scratch, other] = rig.words()?;
        let stall = rig.stall(lane)?;
        calls();
        for (memory, expected) in [
            ([a, scratch, b], [1, 1, 0, 0]),
            ([a, scratch, b], [0, 1, 0, 0]),
            ([b, scratch, c], [0, 1, 2, 0]),
            ([c, other, a], [0, 1, 102, 0]),
        ] {
            lane.replay(&chain, &memory)?;
            assert_eq!(calls(), expected);
        }
        // The graph and its kernel have to outlive this.
        drop((chain, stall));
        for (word, expected) in [(b, 100u32), (c, 200), (a, 300)] {
            assert_eq!(rig.read(lane, word)?, expected.to_ne_bytes());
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
        on_driver(|rig, lane| {
            let fill =
                |(at, &value): (u64, _)| Step::Fill { dst: part(0, 64 * at + 16, 48), value };
            let copy = Step::Copy { src: part(0, 0, len), dst: part(1, 0, len) };
            let sequence = rig.sequence((0..).zip(&values).map(fill).chain([copy]).collect());
            let all = rig.allocate(MemoryKind::Device, 6 * len)?;
            let stall = rig.stall(lane)?;
            for first in [0, 2, 4] {
                lane.replay(&sequence, &[first, first + 1].map(|it| all.part(it * len, len)))?;
            }
            drop(stall);
            assert_eq!(rig.read(lane, all)?, expected.repeat(6));
            assert_eq!(calls()[..2], [instantiations, 3]);
            eventually("the refused graphs go", || set(c"graphs", 0) == 2);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_new_allocation_at_an_old_address_is_bound_again() -> Result<()> {
    on_driver(|rig, lane| {
        let chain = rig.chain(1)?;
        let [input, scratch] = rig.words()?;
        let mut addresses = Vec::new();
        for _ in 0..20 {
            let [output] = rig.words()?;
            addresses.push(rig.address(output)?);
            lane.replay(&chain, &[input, scratch, output])?;
            assert_eq!(rig.read(lane, output)?, 1u32.to_ne_bytes());
            // SAFETY: the work on these two has ended.
            rig.slabs.drain(1..).for_each(|slab| unsafe { rig.driver.free(slab) });
        }
        assert!(addresses.windows(2).any(|it| it[0] == it[1]), "{addresses:?}");
        Ok(())
    })
}

#[test]
fn a_stalled_queue_delays_no_other_and_a_sequence_keeps_a_bounded_number_of_graphs() -> Result<()> {
    on_driver(|rig, lane| {
        let chain = rig.chain(2)?;
        let stall = rig.stall(lane)?;
        let held: [_; 3] = rig.words()?;
        lane.replay(&chain, &held)?;
        let mut others = (0..40).map(|_| rig.lane()).collect::<Result<Vec<_>>>()?;
        for other in &mut others {
            let memory: [_; 3] = rig.words()?;
            other.replay(&chain, &memory)?;
            assert_eq!(rig.read(other, memory[2])?, 2u32.to_ne_bytes());
        }
        // Each instance is a graph and an executable one. Past the bound, idle ones change hands.
        assert_eq!((calls()[0], set(c"graphs", 0), lane.1.0.load(SeqCst)), (16, 2 * 16, 0));

        let stalls = others.iter_mut().map(|it| rig.stall(it)).collect::<Result<Vec<_>>>()?;
        for other in &mut others {
            other.replay(&chain, &rig.words::<3>()?)?;
        }
        assert_eq!(set(c"graphs", 0), 2 * 41);
        drop((stall, stalls));
        eventually("those past the bound go", || set(c"graphs", 0) == 2 * 16);
        assert_eq!(rig.read(lane, held[2])?, 2u32.to_ne_bytes());
        Ok(())
    })
}

#[test]
fn a_replay_with_no_memory_for_a_graph_runs_step_by_step_and_leaves_nothing() -> Result<()> {
    on_driver(|rig, lane| {
        let chain = rig.chain(3)?;
        let memory = rig.words::<3>()?;
        let full = setting(c"memory", 0);
        lane.replay(&chain, &memory)?;
        drop(full);
        assert_eq!((calls(), set(c"graphs", 0)), ([0, 0, 0, 3], 0));
        assert_eq!(rig.read(lane, memory[2])?, 3u32.to_ne_bytes());
        Ok(())
    })
}

#[test]
fn a_sequence_of_one_step_needs_no_graph() -> Result<()> {
    on_driver(|rig, lane| {
        let fill = Step::Fill { dst: part(0, 0, 4), value: Scalar::new(7u8) };
        let [word] = rig.words()?;
        lane.replay(&rig.sequence(vec![fill]), &[word])?;
        assert_eq!((rig.read(lane, word)?, calls()), (vec![7; 4], [0; 4]));
        Ok(())
    })
}
