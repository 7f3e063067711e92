//! A complete driver from outside Ebbtide, which passes the conformance suite.
//!
//! Its device is one thread for each queue, its memory is the host's, and its kernels are Rust
//! functions. The engine does everything else: ordering, pooling, graphs, failures and shutdown.
//!
//! `cargo run --example own_driver` uses it, and `cargo test --example own_driver` runs the suite.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::{ptr, slice};

use ebbtide::Client;
use ebbtide_runtime_core::driver::{Arg, Command, Driver, Progress, Queue, Region, SharedKernel};
use ebbtide_runtime_core::kernel::{Access, Code, Grid, Param, Signature, Source};
use ebbtide_runtime_core::{
    DType, DeviceInfo, HostSlab, MemoryId, MemoryInfo, MemoryKind, PlatformInfo, Point, Result,
    Scalar, Tick, Timeline, Workers, catch_panic, ensure, error, scope,
};

/// A kernel's code. It gets the launch's size, and arguments that match its signature.
type Body = Box<dyn Fn(usize, &[Arg<HostSlab>]) + Send + Sync>;

struct ToyDriver;

// SAFETY: each queue's thread runs a command only after its waits, touches only its regions, and
// reports its tick afterwards. `HostSlab::allocate` gives zeroed memory.
unsafe impl Driver for ToyDriver {
    type Slab = HostSlab;
    type Kernel = Body;
    type Queue = ToyQueue;
    /// A real device would keep a command buffer for each graph here.
    type Recording = ();

    fn info(&self) -> PlatformInfo {
        let memory = |&kind| MemoryInfo::new(kind, HostSlab::capacity());
        let device = DeviceInfo::new("toy", MemoryKind::ALL.iter().map(memory).collect());
        PlatformInfo::new("toy", "1", vec![device; 2])
    }

    fn allocate(&self, _: MemoryId, bytes: u64) -> Result<HostSlab> {
        HostSlab::allocate(bytes)
    }

    unsafe fn free(&self, slab: HostSlab) {
        // SAFETY: the engine never uses a slab again once it has freed it.
        unsafe { slab.free() }
    }

    unsafe fn read(&self, src: Region<HostSlab>, dst: *mut u8) -> Result<()> {
        // SAFETY: the engine promises that nothing writes `src`, and that `dst` has room for it.
        unsafe { ptr::copy_nonoverlapping(src.start(), dst, src.len as usize) };
        Ok(())
    }

    unsafe fn write(&self, src: *const u8, dst: Region<HostSlab>) -> Result<()> {
        // SAFETY: the engine promises that nothing else uses `dst`, and that `src` is as long.
        unsafe { ptr::copy_nonoverlapping(src, dst.start(), dst.len as usize) };
        Ok(())
    }

    unsafe fn load(&self, source: Source) -> Result<(Body, Signature)> {
        let refusal = error!(Unsupported, "the toy backend cannot run {}", source.code);
        let Code::Native(_, kernel) = source.code else { return Err(refusal) };
        kernel.downcast().map(|kernel| *kernel).map_err(|_| refusal)
    }

    fn check_launch<S>(&self, _: usize, _: &Body, grid: Grid, _: &[Arg<S>]) -> Result<()> {
        ensure!(matches!(grid, Grid::Items(_)), Unsupported, "the toy backend has no workgroups");
        Ok(())
    }

    fn queue(&self, _: usize, progress: Arc<dyn Progress>) -> Result<ToyQueue> {
        let (jobs, inbox) = channel();
        let finished = Timeline::new(&Workers::new());
        let timeline = finished.clone();
        let thread =
            thread::Builder::new().spawn(move || run_jobs(inbox, &*progress, &timeline)).map_err(
                |cause| error!(Unavailable, "could not start a queue's thread: {cause}"),
            )?;
        Ok(ToyQueue { jobs, finished, thread: Mutex::new(Some(thread)) })
    }
}

/// A command that owns its arguments, since a [`Command`] only borrows them.
enum Step {
    Fill { dst: Region<HostSlab>, value: Scalar },
    Copy { src: Region<HostSlab>, dst: Region<HostSlab> },
    Launch { kernel: SharedKernel<ToyDriver>, items: usize, args: Vec<Arg<HostSlab>> },
}

/// Appends the steps that `command` consists of.
fn flatten(command: Command<'_, ToyDriver>, steps: &mut Vec<Step>) -> Result<()> {
    match command {
        Command::Fill { dst, value } => steps.push(Step::Fill { dst, value }),
        Command::Copy { src, dst } => steps.push(Step::Copy { src, dst }),
        Command::Launch { kernel, grid: Grid::Items(items), args } => {
            let kernel = kernel.clone();
            steps.push(Step::Launch { kernel, items: items as usize, args: args.to_vec() });
        }
        Command::Replay { sequence, bindings } => {
            for step in sequence.steps() {
                step.bind(bindings, |command| flatten(command, steps))?;
            }
        }
        Command::Barrier => {}
        // A later release may add kinds of command.
        unknown => return Err(unknown.unsupported()),
    }
    Ok(())
}

/// # Safety
/// The step's regions are valid, and nothing else makes a conflicting access to them.
unsafe fn perform(step: &Step) -> Result<()> {
    match step {
        // SAFETY: the caller has the region to itself, and the engine has checked its length.
        Step::Fill { dst, value } => unsafe { dst.fill(*value) },
        // SAFETY: the engine gives a copy two regions of one length that do not overlap.
        Step::Copy { src, dst } => unsafe {
            ptr::copy_nonoverlapping(src.start(), dst.start(), dst.len as usize);
        },
        // Within `as_device` a wait fails, where it could otherwise stop this queue for ever.
        Step::Launch { kernel, items, args } => {
            scope::as_device(|| catch_panic(|| kernel(*items, args)))
                .map_err(|panic| error!(KernelFailed, "a kernel panicked: {panic}"))?;
        }
    }
    Ok(())
}

/// One submitted command.
struct Job {
    tick: Tick,
    waits: Vec<Point>,
    steps: Vec<Step>,
}

/// The body of a queue's thread. It ends at a job of `None`, or when the queue is dropped.
fn run_jobs(inbox: Receiver<Option<Job>>, progress: &dyn Progress, finished: &Timeline) {
    while let Ok(Some(Job { tick, waits, steps })) = inbox.recv() {
        // A wait fails only when the process exits, and nothing more may run then.
        if waits.iter().any(|point| point.wait(None).is_err()) {
            return;
        }
        if !progress.is_doomed(tick) {
            // SAFETY: the engine keeps the regions valid and free of conflicts until the tick is
            // reported, and the job's waits are over.
            if let Err(error) = steps.iter().try_for_each(|step| unsafe { perform(step) }) {
                progress.fail(tick, error);
            }
        }
        progress.complete(tick);
        finished.complete(tick);
    }
}

struct ToyQueue {
    jobs: Sender<Option<Job>>,
    /// How far the thread has got, for other queues to wait on.
    finished: Arc<Timeline>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Queue<ToyDriver> for ToyQueue {
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, ToyDriver>,
    ) -> Result<()> {
        let waits = waits.iter().map(|(queue, tick)| queue.finished.point(*tick)).collect();
        let mut steps = Vec::new();
        flatten(command, &mut steps)?;
        let sent = self.jobs.send(Some(Job { tick, waits, steps }));
        sent.map_err(|_| error!(Cancelled, "the queue's thread has ended"))
    }

    fn stop(&self) {
        let _ = self.jobs.send(None);
        let thread = self.thread.lock().unwrap().take();
        let _ = thread.map(JoinHandle::join);
    }
}

/// # Safety
/// `body` does no more to its array arguments than `params` say.
unsafe fn kernel(name: &str, params: Vec<Param>, body: Body) -> ebbtide::Source {
    let code = Code::Native("a toy kernel", Box::new((body, Signature::new(name, params))));
    // SAFETY: loading runs nothing, and the caller vouches for the launches.
    unsafe { ebbtide::Source::from_code(code) }
}

/// The kernel `x[i] += k`.
fn increase() -> ebbtide::Source {
    let params = vec![Param::array(DType::U32, Access::ReadWrite), Param::Scalar(DType::U32)];
    let body = |items: usize, args: &[Arg<HostSlab>]| {
        let [Arg::Array(x, _), Arg::Scalar(k)] = args else { unreachable!("as in `params`") };
        // SAFETY: a written argument is aligned for its dtype, and nothing else uses it meanwhile.
        let x = unsafe { slice::from_raw_parts_mut(x.start().cast::<u32>(), x.len as usize / 4) };
        let k = u32::from_ne_bytes(k.bytes().try_into().expect("a u32 has four bytes"));
        x[..items].iter_mut().for_each(|x| *x = x.wrapping_add(k));
    };
    // SAFETY: the body stays within `x`, which it may write.
    unsafe { kernel("increase", params, Box::new(body)) }
}

fn main() -> Result<()> {
    let client = Client::builder().driver(ToyDriver).build()?;
    let x = client.put([1u32, 2, 3], [3])?;
    client.stream()?.launch(&client.kernel(increase())?, 3, (&x, 10u32))?;
    println!("{} computed {:?}", client.platform(), x.read::<u32>()?.wait()?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use ebbtide::{ClientBuilder, Stream};
    use ebbtide_testkit::Gate;
    use ebbtide_testkit::conformance::Target;

    use super::*;

    #[derive(Default)]
    struct Toy;

    impl Target for Toy {
        fn builder(&self) -> ClientBuilder {
            Client::builder().driver(ToyDriver)
        }

        fn add(&self) -> ebbtide::Source {
            let accesses = [Access::Read, Access::Read, Access::ReadWrite];
            let params = accesses.map(|access| Param::array(DType::U32, access)).to_vec();
            let body = |items: usize, args: &[Arg<HostSlab>]| {
                let [a, b, out] = [0, 1, 2].map(|index| {
                    let (region, _) = args[index].array().expect("as in `params`");
                    assert!(items <= region.len as usize / 4);
                    region.start().cast::<u32>()
                });
                // SAFETY: each array is aligned, and has at least `items` elements.
                (0..items)
                    .for_each(|at| unsafe { *out.add(at) = (*a.add(at)).wrapping_add(*b.add(at)) });
            };
            // SAFETY: the body stays within its arrays, and writes only `out`.
            unsafe { kernel("add", params, Box::new(body)) }
        }

        fn increase(&self) -> ebbtide::Source {
            increase()
        }

        fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>> {
            let gate = Gate::default();
            let pass = gate.pass();
            // SAFETY: the body has no arguments.
            let long = unsafe { kernel("long", Vec::new(), Box::new(move |_, _| pass())) };
            stream.launch(&stream.client().kernel(long)?, 1, ())?;
            Ok(Box::new(gate))
        }
    }

    ebbtide_testkit::conformance!(Toy, [two_devices, no_aliasing]);
}
