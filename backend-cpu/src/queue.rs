//! A queue: a thread that runs commands in order.

use std::sync::Arc;
use std::{fmt, mem, ptr};

use ebbtide_runtime_core::driver::{Arg, Command, Progress, Queue, SharedKernel};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::sync::{
    self, AtomicBool, Condvar, JoinHandle, Mutex, Ordering, Padded, Rank,
};
use ebbtide_runtime_core::{Point, Result, Tick, Timeline, Workers, error};

use crate::spread::Cores;
use crate::{CpuDriver, HostSlab};

/// Room for this many commands is set aside at the start, so that submitting does not allocate.
const ROOM: usize = if cfg!(ebbtide_loom) { 1 } else { 1024 };

enum Step {
    Wait(Point),
    /// The rest take their arguments from the batch, and complete a tick.
    Fill(Tick),
    Copy(Tick),
    Launch {
        tick: Tick,
        kernel: SharedKernel<CpuDriver>,
        grid: Grid,
        args: usize,
    },
    Replay {
        tick: Tick,
        sequence: SharedSequence<CpuDriver>,
        bindings: usize,
    },
    Barrier(Tick),
}

struct Batch {
    steps: Vec<Step>,
    args: Vec<Arg<HostSlab>>,
}

impl Batch {
    fn new() -> Self {
        Self { steps: Vec::with_capacity(ROOM), args: Vec::with_capacity(8 * ROOM) }
    }
}

struct Inbox {
    batch: Batch,
    sleeping: bool,
    stopping: bool,
}

struct Shared {
    inbox: Padded<Mutex<Inbox>>,
    /// Lets the thread look for work without taking the lock from a submitter. It is only a hint,
    /// so its accesses are relaxed.
    has_work: Padded<AtomicBool>,
    arrived: Condvar,
    /// How far the thread has got, for other queues to wait on.
    done: Arc<Timeline>,
}

/// A queue of the [`CpuDriver`].
pub struct CpuQueue {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle>>,
}

impl CpuQueue {
    pub(crate) fn start(cores: Arc<Cores>, progress: Arc<dyn Progress>) -> Result<Self> {
        let inbox = Inbox { batch: Batch::new(), sleeping: false, stopping: false };
        let shared = Arc::new(Shared {
            inbox: Padded(Mutex::new(Rank::Queue, inbox)),
            has_work: Padded::default(),
            arrived: Condvar::default(),
            done: Timeline::new(&Workers::new()),
        });
        let runner = Runner { shared: shared.clone(), cores, progress };
        let thread = sync::spawn("ebbtide-stream", move || runner.run())
            .map_err(|cause| error!(Unavailable, "could not start a stream's thread: {cause}"))?;
        Ok(Self { shared, thread: Mutex::new(Rank::Leaf, Some(thread)) })
    }

    fn ask_to_stop(&self) {
        self.shared.inbox.lock().stopping = true;
        self.shared.arrived.notify_one();
    }
}

impl Queue<CpuDriver> for CpuQueue {
    #[inline]
    unsafe fn submit(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, CpuDriver>,
    ) -> Result<()> {
        let mut inbox = self.shared.inbox.lock();
        let Batch { steps, args } = &mut inbox.batch;
        let was_empty = steps.is_empty();
        steps.extend(waits.iter().map(|(queue, tick)| Step::Wait(queue.shared.done.point(*tick))));
        steps.push(match command {
            Command::Fill { dst, value } => {
                args.extend([Arg::Array(dst, Access::Overwrite), Arg::Scalar(value)]);
                Step::Fill(tick)
            }
            Command::Copy { src, dst } => {
                args.extend([Arg::Array(src, Access::Read), Arg::Array(dst, Access::Overwrite)]);
                Step::Copy(tick)
            }
            Command::Launch { kernel, grid, args: given } => {
                args.extend_from_slice(given);
                Step::Launch { tick, kernel: kernel.clone(), grid, args: given.len() }
            }
            Command::Replay { sequence, bindings } => {
                args.extend_from_slice(bindings);
                Step::Replay { tick, sequence: sequence.clone(), bindings: bindings.len() }
            }
            Command::Barrier => Step::Barrier(tick),
            unknown => return Err(unknown.unsupported()),
        });
        if was_empty {
            self.shared.has_work.store(true, Ordering::Relaxed);
        }
        if mem::take(&mut inbox.sleeping) {
            drop(inbox);
            self.shared.arrived.notify_one();
        }
        Ok(())
    }

    fn stop(&self) {
        self.ask_to_stop();
        let thread = self.thread.lock().take();
        // It catches every kernel's panic.
        let _ = thread.map(JoinHandle::join);
    }
}

impl Drop for CpuQueue {
    fn drop(&mut self) {
        self.ask_to_stop();
    }
}

impl fmt::Debug for CpuQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CpuQueue").field(&self.shared.done).finish()
    }
}

struct Runner {
    shared: Arc<Shared>,
    cores: Arc<Cores>,
    progress: Arc<dyn Progress>,
}

impl Runner {
    fn run(self) {
        let mut batch = Batch::new();
        while self.refill(&mut batch) {
            let mut args = &batch.args[..];
            // A wait fails only when the process exits, and nothing after it may run then.
            if batch.steps.drain(..).try_for_each(|step| self.execute(step, &mut args)).is_err() {
                return;
            }
            batch.args.clear();
        }
    }

    /// Swaps an empty batch for a full one. Returns false when it is time to exit.
    fn refill(&self, batch: &mut Batch) -> bool {
        let Shared { inbox, has_work, arrived, .. } = &*self.shared;
        sync::spin_until(|| has_work.load(Ordering::Relaxed));
        let mut inbox = inbox.lock();
        while inbox.batch.steps.is_empty() {
            if inbox.stopping {
                return false;
            }
            inbox.sleeping = true;
            inbox = arrived.wait(inbox, None);
        }
        mem::swap(&mut inbox.batch, batch);
        has_work.store(false, Ordering::Relaxed);
        true
    }

    fn execute(&self, step: Step, args: &mut &[Arg<HostSlab>]) -> Result<()> {
        let (tick, count) = match step {
            Step::Wait(point) => return point.wait(None),
            Step::Fill(tick) | Step::Copy(tick) => (tick, 2),
            Step::Launch { tick, args, .. } | Step::Replay { tick, bindings: args, .. } => {
                (tick, args)
            }
            Step::Barrier(tick) => (tick, 0),
        };
        let args = args.split_off(..count).expect("queued with the step");
        let command = match (&step, args) {
            _ if self.progress.is_doomed(tick) => Command::Barrier,
            (Step::Fill(_), &[Arg::Array(dst, _), Arg::Scalar(value)]) => {
                Command::Fill { dst, value }
            }
            (Step::Copy(_), &[Arg::Array(src, _), Arg::Array(dst, _)]) => {
                Command::Copy { src, dst }
            }
            (Step::Launch { kernel, grid, .. }, _) => Command::Launch { kernel, grid: *grid, args },
            (Step::Replay { sequence, .. }, bindings) => Command::Replay { sequence, bindings },
            _ => Command::Barrier,
        };
        // SAFETY: `submit`'s caller keeps the regions valid and free of conflicts until the tick is
        // reported, and the command's waits are over.
        if let Err(error) = unsafe { self.perform(command) } {
            self.progress.fail(tick, error);
        }
        self.progress.complete(tick);
        self.shared.done.complete(tick);
        Ok(())
    }

    /// # Safety
    /// The command's regions are valid, and nothing else makes a conflicting access.
    #[inline]
    unsafe fn perform(&self, command: Command<'_, CpuDriver>) -> Result<()> {
        // SAFETY: the caller's promise. A step's regions lie within the bindings.
        unsafe {
            match command {
                Command::Fill { dst, value } => dst.fill(value),
                Command::Copy { src, dst } => {
                    ptr::copy_nonoverlapping(src.start(), dst.start(), dst.len as usize);
                }
                Command::Launch { kernel, grid, args } => {
                    let Grid::Items(items) = grid else {
                        unreachable!("`check_launch` refuses it")
                    };
                    self.cores.launch(kernel, items as usize, args)?;
                }
                Command::Replay { sequence, bindings } => {
                    for step in sequence.steps() {
                        step.bind(bindings, |command| self.perform(command))?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}
