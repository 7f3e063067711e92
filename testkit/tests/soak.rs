//! The soak test. Eight threads issue work, drop arrays and inject faults at random, and the
//! process's memory must not grow. The work includes launches on ranges and graphs with loops, and
//! the pools have both plain and growable slabs.
//!
//! By default it runs for two seconds, which checks values and errors but is too short to judge
//! growth. `SOAK_SECONDS` sets its length, and `cargo xtask soak` runs it for minutes.
//!
//! Every atomic here is `Relaxed`, and pairs with nothing: each is a counter or a stop flag that
//! publishes no other data.
#![cfg(not(ebbtide_loom))]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{env, fs, thread};

use ebbtide::{
    Array, Bytes, Client, CollectorKind, ErrorKind, Graph, Kernel, LoadOptions, LoadedExecutable,
    ReduceOp, Result, Scalar, Source, Stream,
};
use ebbtide_testkit::{Fault, Sim, SimOptions, TIMEOUT, eventually};
use fastrand::Rng;

const THREADS: usize = 8;
const SLOTS: usize = 64;
/// Of the arrays that the executable takes.
const LEN: usize = 256;
const MAX_ITERATIONS: u32 = 20;
/// The run is divided into this many phases, and the memory is measured after each.
const PHASES: usize = 10;
const FAULTS: [Fault; 6] = {
    use Fault::*;
    [Allocate, Queue, Submit, Execute, TransferSubmit, TransferExecute]
};

/// How many bytes the process has allocated on Rust's heap.
static HEAP: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, with a count of its bytes in [`HEAP`].
struct Counting;

// SAFETY: every call goes unchanged to the system's allocator, which keeps the trait's contract.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller promises that `layout` has a size other than zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller promises that `pointer` came from `alloc`, and so from `System`, with
        // this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A client, and the arrays on it that all the threads share.
struct Workload {
    client: Client,
    /// The simulator's controls, or `None` for a client of the CPU backend.
    sim: Option<Sim>,
    /// A kernel that takes `(x, panics)`. It adds 1 to each element of `x`, or panics if asked to.
    increase: Kernel,
    /// A graph that launches `increase` on a donated array: once, and then in a loop as often as
    /// its scalar says.
    graph: Graph,
    executable: Mutex<Option<LoadedExecutable>>,
    /// Arrays that any thread may take, each with the number that all its elements should equal.
    slots: Vec<Mutex<Option<(Array, u32)>>>,
}

impl Workload {
    fn new(sim: Option<Sim>, collector: CollectorKind) -> Result<Self> {
        let builder = sim.as_ref().map_or(Client::builder().platform("cpu"), Sim::builder);
        let builder = builder.collector(collector).run_ahead_commands(32);
        let client = builder.memory_limit(256 << 10).spill(true).build()?;
        let increase = |_: Range<usize>, x: &mut [u32], panics: bool| match panics {
            true => resume_unwind(Box::new("planned")),
            false => x.iter_mut().for_each(|x| *x += 1),
        };
        let increase = client.kernel(Source::closure("increase", increase))?;
        let mut graph = Graph::new("increase");
        let x = graph.parameter::<u32>([LEN])?;
        graph.donate(&x)?;
        graph.launch(&increase, LEN, (&x, false));
        let count = graph.integer(0..=MAX_ITERATIONS.into())?;
        graph.repeat(&count, |graph, _| {
            graph.launch(&increase, LEN, (&x, false));
            Ok(())
        })?;
        graph.result(&x);
        let executable = Mutex::default();
        let slots = (0..SLOTS).map(|_| Mutex::default()).collect();
        Ok(Self { client, sim, increase, graph, executable, slots })
    }

    /// Returns the loaded graph, and loads it first if a step has dropped it.
    fn executable(&self) -> Result<LoadedExecutable> {
        let known = self.executable.lock().unwrap().clone();
        let load = || self.client.compile_and_load(&self.graph, LoadOptions::new());
        let loaded = known.map_or_else(load, Ok)?;
        let _old = self.executable.lock().unwrap().replace(loaded.clone());
        Ok(loaded)
    }

    /// Takes the array from a random slot and does one random operation on it, or makes an array if
    /// the slot is empty. Returns how many arrays it has read and checked, which is 0 or 1.
    fn step(&self, stream: &mut Stream, random: &mut Rng) -> Result<u64> {
        let taken = self.slots[random.usize(..SLOTS)].lock().unwrap().take();
        let Some((x, number)) = taken else {
            let len = if random.bool() { LEN } else { random.usize(1..8192) };
            let number = random.u32(..1000);
            let x = match random.bool() {
                true => stream.put(vec![number; len], [len])?,
                false => stream.put(vec![number; len].as_slice(), [len])?,
            };
            return Ok(self.keep(x, number, random));
        };
        let (x, number) = match random.u32(..100) {
            0..10 => (self.increase_by_parts(stream, &x, random).map(|()| x)?, number + 1),
            10..30 => (
                stream.launch(&self.increase, x.size(), (&x, random.u8(..) == 0)).map(|_| x)?,
                number + 1,
            ),
            30..40 => (stream.copy_of(&x)?, number),
            40..48 => (stream.fill(&x, 7u32).map(|_| x)?, 7),
            48..58 if x.size() == LEN => {
                let count = random.u32(..=MAX_ITERATIONS);
                let scalars = [Scalar::new(count)];
                let mut execution = stream.execute_with(&self.executable()?, &[&x], &scalars)?;
                (execution.outputs.remove(0), number + 1 + count)
            }
            48..76 => {
                assert!(x.to_vec::<u32>()?.iter().all(|&it| it == number), "a value has changed");
                return Ok(1 + self.keep(x, number, random));
            }
            76..80 => return x.read::<u32>().map(|_abandoned| 0),
            80..84 => return stream.call(move || drop(x)).map(|_| 0),
            84..86 => return stream.try_call(move || Err(format!("{x:?}").into())).map(|_| 0),
            86..88 => return x.ready().map(|it| it.on_ready(move |_| x.delete())).map(|()| 0),
            88..90 => return stream.write(&x, vec![0u32; x.size()]).map(|_| 0),
            90..92 => (stream.all_reduce(&x, ReduceOp::Sum).map(|_| x)?, number),
            92..94 => {
                *stream = self.client.stream()?;
                (x, number)
            }
            94..96 => {
                self.sim.iter().for_each(|sim| sim.inject(FAULTS[random.usize(..FAULTS.len())]));
                (x, number)
            }
            96 if random.u8(..16) == 0 => (self.client.defragment().map(|_| x)?, number),
            97 => (self.client.trim().map(|_| x)?, number),
            98 => {
                let _dropped = self.executable.lock().unwrap().take();
                (x, number)
            }
            _ => return Ok(0),
        };
        Ok(self.keep(x, number, random))
    }

    /// Increases `x` in up to eight ranges, each on `stream` or on the default stream.
    fn increase_by_parts(&self, stream: &Stream, x: &Array, random: &mut Rng) -> Result<()> {
        let streams = [stream, &stream.device().default_stream()?];
        let most = x.size().div_ceil(random.usize(1..=8));
        for start in (0..x.size()).step_by(most) {
            let part = x.slice(start..x.size().min(start + most))?;
            let panics = random.u16(..2048) == 0;
            streams[random.usize(..2)].launch(&self.increase, part.size(), (&part, panics))?;
        }
        Ok(())
    }

    /// Puts `x` in a random slot. The array that was there is dropped, although work that another
    /// thread has issued may still use it. Returns 0, as the count of arrays that were checked.
    fn keep(&self, x: Array, number: u32, random: &mut Rng) -> u64 {
        let _old = self.slots[random.usize(..SLOTS)].lock().unwrap().replace((x, number));
        0
    }

    /// Drops every array, and waits until the memory is back.
    fn empty(&self) {
        self.slots.iter().for_each(|slot| drop(slot.lock().unwrap().take()));
        drop(self.executable.lock().unwrap().take());
        self.sim.iter().for_each(|sim| _ = sim.withdraw_faults());
        // Each stream keeps up to 1,024 failures until they are reported. With so many streams that
        // takes longer than a run to fill, and would look like a leak.
        while let Err(error) = self.client.synchronize_timeout(12 * TIMEOUT) {
            assert_ne!(error.kind(), ErrorKind::Timeout);
        }
        let memories = self.client.local_devices()[0].addressable_memories();
        eventually("all memory is back", || {
            memories
                .iter()
                .map(|it| it.stats().unwrap())
                .all(|it| it.bytes_in_use + it.bytes_pending == 0)
        });
        self.client.trim().unwrap();
        self.sim.iter().for_each(|sim| assert_eq!(sim.take_violations(), [""; 0]));
    }
}

fn simulator(discrete: bool) -> Option<Sim> {
    let options = SimOptions::new().device_count(1).discrete(discrete);
    Some(Sim::new(if discrete { options.page_size(4096) } else { options }))
}

/// Makes a new client, loses its device in the middle of random work, and checks that it closes.
fn lose_a_device(random: &mut Rng) -> Result<()> {
    let workload = Workload::new(simulator(random.bool()), CollectorKind::ALL[random.usize(..4)])?;
    let mut stream = workload.client.stream()?;
    for step in 0..50 {
        workload.sim.iter().filter(|_| step == 40).for_each(|sim| sim.lose_device(0));
        let _injected = workload.step(&mut stream, random);
    }
    let client = workload.client.clone();
    let sim = workload.sim.clone();
    drop((workload, stream));
    client
        .close(12 * TIMEOUT)
        .map(|()| sim.iter().for_each(|it| assert_eq!(it.take_violations(), [""; 0])))
}

/// The process's memory at the end of a phase, in bytes.
#[derive(Clone, Copy, Debug)]
struct Footprint {
    heap: u64,
    resident: u64,
}

/// Has glibc return the free end of each arena, which `malloc_trim` does for the main arena only.
/// Left to adjust its threshold, glibc keeps an amount that swings by more than the growth allowed.
fn keep_arenas_short() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` changes only a setting, and no thread of the soak has started yet.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 10)
    };
}

/// The process's resident memory, where `/proc` reports it.
fn resident_bytes() -> Option<u64> {
    // Each of glibc's arenas would otherwise keep the free pages of its busiest moment.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` is thread-safe, and releases only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

#[test]
fn memory_stays_flat_under_random_drops_and_faults() -> Result<()> {
    keep_arenas_short();
    let seconds = env::var("SOAK_SECONDS").map_or(2.0, |it| it.parse().unwrap());
    let workloads = [
        Workload::new(None, CollectorKind::StreamOrdered)?,
        Workload::new(None, CollectorKind::SideStream)?,
        Workload::new(simulator(true), CollectorKind::DefaultStream)?,
        Workload::new(simulator(false), CollectorKind::Immediate)?,
    ];
    // A client keeps as many streams as were ever in use at once. That peak could come late by
    // chance, and would then look like a leak, so make plenty of streams now.
    for Workload { client, .. } in &workloads {
        let streams = (0..3 * THREADS).map(|_| client.stream()).collect::<Result<Vec<_>>>()?;
        streams.iter().try_for_each(|it| it.zeros::<u32>([1])?.ready()?.wait())?;
    }
    let [steps, compared, failed, lost] = [(); 4].map(|()| AtomicU64::new(0));
    let mut footprints = Vec::new();
    for phase in 0..PHASES {
        let stop = AtomicBool::new(false);
        let work = |seed: usize| -> Result<()> {
            let mut random = Rng::with_seed(seed as u64);
            let stream = |it: &Workload| it.client.current_stream();
            let mut streams = workloads.iter().map(stream).collect::<Result<Vec<_>>>()?;
            while !stop.load(Relaxed) {
                let index = random.usize(..workloads.len());
                match workloads[index].step(&mut streams[index], &mut random) {
                    Ok(count) => compared.fetch_add(count, Relaxed),
                    Err(error) => {
                        let injected =
                            matches!(error.kind(), ErrorKind::Driver | ErrorKind::OutOfMemory);
                        let is_planned = error.kind() == ErrorKind::KernelFailed
                            || injected && workloads[index].sim.is_some();
                        assert!(is_planned, "{error:?}");
                        failed.fetch_add(1, Relaxed)
                    }
                };
                if steps.fetch_add(1, Relaxed).is_multiple_of(2000) {
                    lose_a_device(&mut random)?;
                    lost.fetch_add(1, Relaxed);
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            let start = |index| scope.spawn(move || work(phase * THREADS + index));
            let threads: Vec<_> = (0..THREADS).map(start).collect();
            thread::sleep(Duration::from_secs_f64(seconds / PHASES as f64));
            stop.store(true, Relaxed);
            threads.into_iter().try_for_each(|it| it.join().unwrap_or_else(|it| resume_unwind(it)))
        })?;
        workloads.iter().for_each(Workload::empty);
        footprints.push(Footprint {
            heap: HEAP.load(Relaxed) as u64,
            resident: resident_bytes().unwrap_or(0),
        });
        let heap = Bytes(footprints[phase].heap);
        let resident = Bytes(footprints[phase].resident);
        println!(
            "{steps:?} steps, {compared:?} compared, {failed:?} failed, {lost:?} devices lost; \
             heap {heap}, resident {resident}"
        );
    }
    assert!(compared.into_inner() > 0 && failed.into_inner() > 0);
    let sims = workloads.iter().filter_map(|it| it.sim.as_ref());
    assert!(sims.map(Sim::commits).sum::<usize>() > 0, "no growable slab was used");
    // The runtime's tables first grow to their working size, so the comparison starts a third of
    // the way in. A run of under a minute may still be warming up then, and is not judged.
    let warm = footprints[PHASES / 3];
    let last = footprints[PHASES - 1];
    let is_flat = last.heap < warm.heap + (1 << 20) && last.resident < warm.resident + (8 << 20);
    assert!(is_flat || seconds < 60.0, "the memory grows: {footprints:?}");
    workloads.iter().try_for_each(|it| it.client.close(TIMEOUT))
}
