//! A stream's queue: a thread that runs commands in order.
//!
//! Submitting appends a command to the batch in the queue's inbox. The thread swaps that batch for
//! an empty one, and runs it with the lock released. Both batches keep their capacity, so in a
//! steady state nothing is allocated.
//!
//! Note [Letting commands gather]: a swap moves several cache lines between two cores, which costs
//! the submitter more than a tiny launch does. So if more work has arrived by the end of a batch,
//! the thread lets it gather for a moment. It stops doing so as soon as someone waits for that work.
//! An idle thread takes the first command at once.
//!
//! The engine's `Command` type has the driver as a type parameter. This module is generic over it
//! so that it need not import `driver`, which imports it. `D` is always
//! [`CpuDriver`](crate::CpuDriver).

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{Arg, Command, Driver, Progress};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::sync::{
    self, AtomicBool, AtomicU64, Condvar, JoinHandle, Mutex, Ordering, Padded, Rank,
};
use ebbtide_runtime_core::{HostSlab, Point, Result, Tick, Timeline, Workers, error};

use crate::batch_kernels::Kernels;
use crate::kernel::HostKernel;
use crate::parallel::KernelThreads;

/// A batch starts with room for this many entries, so that submitting does not have to allocate.
const INITIAL_CAPACITY: usize = if cfg!(ebbtide_loom) { 1 } else { 1024 };
/// The longest that the thread lets commands gather. See Note [Letting commands gather].
const GATHER: Duration = Duration::from_micros(5);

/// A wait or a command in a [`Batch`]. Each command completes a tick, and takes its arguments from
/// the batch's list.
enum Entry<D: Driver> {
    /// Waits until another queue has reached a point.
    Wait(Point),
    /// Has the next entry, which is a command, timed.
    Time(Arc<Timestamps>),
    /// Its two arguments are the destination and the value.
    Fill(Tick),
    /// Its two arguments are the source and the destination.
    Copy(Tick),
    Launch {
        tick: Tick,
        /// The index in the batch's `kernels`.
        kernel: usize,
        grid: Grid,
        arg_count: usize,
    },
    /// Its arguments are the sequence's bindings.
    Replay {
        tick: Tick,
        sequence: SharedSequence<D>,
        arg_count: usize,
    },
    Barrier(Tick),
}

struct Batch<D: Driver> {
    entries: Vec<Entry<D>>,
    /// The arguments of all the entries, in the same order. With one list, no entry needs an
    /// allocation of its own.
    args: Vec<Arg<HostSlab>>,
    kernels: Kernels<D>,
}

impl<D: Driver> Batch<D> {
    fn new() -> Self {
        Self {
            entries: Vec::with_capacity(INITIAL_CAPACITY),
            args: Vec::with_capacity(8 * INITIAL_CAPACITY),
            kernels: Kernels::with_capacity(INITIAL_CAPACITY),
        }
    }
}

struct Inbox<D: Driver> {
    /// The work that the thread has not taken yet.
    batch: Batch<D>,
    /// Whether the thread is waiting on [`Shared::arrived`], so that the next submit must wake it.
    sleeping: bool,
    /// Whether the thread is to exit once it has run everything.
    stopping: bool,
}

/// What the queue's handle and its thread share.
struct Shared<D: Driver> {
    inbox: Padded<Mutex<Inbox<D>>>,
    /// Whether the inbox has work. The thread spins on this before it sleeps, which does not keep
    /// the lock from a submitter.
    ///
    /// Its accesses are relaxed and pair with nothing, because it is only a hint: the thread always
    /// checks the inbox itself, under the lock.
    has_work: Padded<AtomicBool>,
    /// A tick that someone has lately begun to wait for. Like `has_work`, it is only a hint.
    awaited: Padded<AtomicU64>,
    arrived: Condvar,
    /// The latest tick that the thread has finished. Other queues wait on this.
    done: Arc<Timeline>,
}

/// The handle to a queue's thread. Its owner must stop it, or the thread never exits.
pub(crate) struct QueueThread<D: Driver> {
    shared: Arc<Shared<D>>,
    thread: Mutex<Option<JoinHandle>>,
}

impl<D: Driver<Slab = HostSlab, Kernel = HostKernel>> QueueThread<D> {
    /// Starts a thread that runs launches with the help of `kernel_threads`, and reports to
    /// `progress`.
    pub(crate) fn start(
        kernel_threads: Arc<KernelThreads>,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let inbox = Inbox { batch: Batch::new(), sleeping: false, stopping: false };
        let shared = Arc::new(Shared {
            inbox: Padded(Mutex::new(Rank::Queue, inbox)),
            has_work: Padded::default(),
            awaited: Padded::default(),
            arrived: Condvar::default(),
            done: Timeline::new(&Workers::new()),
        });
        let runner = Runner { shared: shared.clone(), kernel_threads, progress, timed: None };
        let thread = sync::spawn("ebbtide-stream", move || runner.run())
            .map_err(|cause| error!(Unavailable, "could not start a stream's thread: {cause}"))?;
        Ok(Self { shared, thread: Mutex::new(Rank::Leaf, Some(thread)) })
    }

    /// The timeline of the ticks that this queue has finished.
    #[inline]
    pub(crate) fn done(&self) -> &Arc<Timeline> {
        &self.shared.done
    }

    /// Queues `command` to run after the earlier commands, and after each of `waits` is reached.
    /// With `timestamps`, the command is timed.
    ///
    /// # Safety
    /// The command's regions must stay valid, and free of conflicting accesses, until `tick` is
    /// reported.
    #[inline(always)]
    pub(crate) unsafe fn push(
        &self,
        tick: Tick,
        waits: impl Iterator<Item = Point>,
        command: Command<'_, D>,
        timestamps: Option<&Arc<Timestamps>>,
    ) -> Result<()> {
        let mut inbox = self.shared.inbox.lock();
        let Batch { entries, args, kernels } = &mut inbox.batch;
        let was_empty = entries.is_empty();
        entries.extend(waits.map(Entry::Wait));
        entries.push(match command {
            Command::Fill { dst, value } => {
                args.extend([Arg::Array(dst, Access::Overwrite), Arg::Scalar(value)]);
                Entry::Fill(tick)
            }
            Command::Copy { src, dst } => {
                args.extend([Arg::Array(src, Access::Read), Arg::Array(dst, Access::Overwrite)]);
                Entry::Copy(tick)
            }
            Command::Launch { kernel, grid, args: given } => {
                args.extend_from_slice(given);
                Entry::Launch { tick, kernel: kernels.add(kernel), grid, arg_count: given.len() }
            }
            Command::Replay { sequence, bindings } => {
                args.extend_from_slice(bindings);
                Entry::Replay { tick, sequence: sequence.clone(), arg_count: bindings.len() }
            }
            Command::Barrier => Entry::Barrier(tick),
            unknown => return Err(unknown.unsupported()),
        });
        if let Some(timestamps) = timestamps {
            entries.insert(entries.len() - 1, Entry::Time(timestamps.clone()));
        }
        if was_empty {
            self.shared.has_work.store(true, Ordering::Relaxed);
        }
        if mem::take(&mut inbox.sleeping) {
            drop(inbox);
            self.shared.arrived.notify_one();
        }
        Ok(())
    }

    /// Tells the thread that someone waits for `tick`. See Note [Letting commands gather].
    #[inline]
    pub(crate) fn hasten(&self, tick: Tick) {
        // A model has no clock, so its thread never lets commands gather.
        if !cfg!(ebbtide_loom) {
            self.shared.awaited.store(tick, Ordering::Relaxed);
        }
    }

    /// Tells the thread to exit once it has run everything, and does not wait for that.
    pub(crate) fn ask_to_stop(&self) {
        self.shared.inbox.lock().stopping = true;
        self.shared.arrived.notify_one();
    }

    /// Blocks until the thread has run everything and exited.
    pub(crate) fn stop(&self) {
        self.ask_to_stop();
        let thread = self.thread.lock().take();
        // The thread catches every kernel's panic, so joining it has no error to report.
        let _ = thread.map(JoinHandle::join);
    }
}

/// The state of a queue's thread.
struct Runner<D: Driver> {
    shared: Arc<Shared<D>>,
    kernel_threads: Arc<KernelThreads>,
    progress: Arc<dyn Progress>,
    /// Where the times of the next command go, if it is timed.
    timed: Option<Arc<Timestamps>>,
}

impl<D: Driver<Slab = HostSlab, Kernel = HostKernel>> Runner<D> {
    fn run(mut self) {
        let mut batch = Batch::new();
        while self.refill(&mut batch) {
            let Batch { entries, args, kernels } = &mut batch;
            let mut left = &args[..];
            let execute = |entry| self.execute(entry, &mut left, kernels);
            // A wait fails only when the process is exiting, and then nothing that depends on it
            // may run, so the thread gives up.
            if entries.drain(..).try_for_each(execute).is_err() {
                return;
            }
            args.clear();
            kernels.clear();
            self.let_commands_gather();
        }
    }

    /// See Note [Letting commands gather].
    fn let_commands_gather(&self) {
        let Shared { has_work, awaited, done, .. } = &*self.shared;
        if cfg!(ebbtide_loom) || !has_work.load(Ordering::Relaxed) {
            return;
        }
        let end = Instant::now() + GATHER;
        sync::spin_until(|| {
            awaited.load(Ordering::Relaxed) > done.completed() || Instant::now() >= end
        });
    }

    /// Waits for work, and swaps the empty `batch` for the inbox's. Returns false if there is no
    /// work and the thread has been asked to stop.
    fn refill(&self, batch: &mut Batch<D>) -> bool {
        let Shared { inbox, has_work, arrived, .. } = &*self.shared;
        sync::spin_until(|| has_work.load(Ordering::Relaxed));
        let mut inbox = inbox.lock();
        while inbox.batch.entries.is_empty() {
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

    /// Runs one entry, whose arguments it takes from the front of `args`, and reports the outcome.
    /// Only a failed wait is returned as an error; a command's failure goes to `progress`.
    fn execute(
        &mut self,
        entry: Entry<D>,
        args: &mut &[Arg<HostSlab>],
        kernels: &mut Kernels<D>,
    ) -> Result<()> {
        let (tick, count) = match entry {
            Entry::Wait(point) => return point.wait(None),
            Entry::Time(timestamps) => {
                self.timed = Some(timestamps);
                return Ok(());
            }
            Entry::Fill(tick) | Entry::Copy(tick) => (tick, 2),
            Entry::Launch { tick, arg_count, .. } | Entry::Replay { tick, arg_count, .. } => {
                (tick, arg_count)
            }
            Entry::Barrier(tick) => (tick, 0),
        };
        let args = args.split_off(..count).expect("queued with the step");
        let command = match (&entry, args) {
            // A command whose inputs have failed is skipped, but still completes its tick.
            _ if self.progress.is_doomed(tick) => Command::Barrier,
            (Entry::Fill(_), &[Arg::Array(dst, _), Arg::Scalar(value)]) => {
                Command::Fill { dst, value }
            }
            (Entry::Copy(_), &[Arg::Array(src, _), Arg::Array(dst, _)]) => {
                Command::Copy { src, dst }
            }
            (Entry::Launch { kernel, grid, .. }, _) => {
                Command::Launch { kernel: kernels.get(*kernel), grid: *grid, args }
            }
            (Entry::Replay { sequence, .. }, bindings) => Command::Replay { sequence, bindings },
            _ => Command::Barrier,
        };
        // SAFETY: the caller of `push` keeps the regions valid and free of conflicting accesses
        // until the tick is reported, which happens below. The command's waits came before it in
        // the batch, so they are over.
        let performed = unsafe {
            match self.timed {
                None => self.perform(command),
                Some(_) => self.perform_timed(command),
            }
        };
        if let Err(error) = performed {
            self.progress.fail(tick, error);
        }
        self.progress.complete(tick);
        self.shared.done.complete(tick);
        if let Entry::Launch { kernel, .. } = entry {
            kernels.finish(kernel);
        }
        Ok(())
    }

    /// Like [`perform`](Self::perform), and reports the times of the command's parts to `timed`.
    ///
    /// # Safety
    /// The caller owes what the caller of `perform` does.
    #[cold]
    unsafe fn perform_timed(&mut self, command: Command<'_, D>) -> Result<()> {
        let mut readings = vec![Timestamps::host_clock()];
        let performed = command.try_for_each_part(|part| {
            // SAFETY: a part's regions lie within the command's, which the caller answers for.
            let performed = unsafe { self.perform(part) };
            readings.push(Timestamps::host_clock());
            performed
        });
        self.timed.take().expect("the command is timed").report(readings);
        performed
    }

    /// Does the work of a command, now.
    ///
    /// # Safety
    /// The command's regions must be valid, and nothing else may make a conflicting access.
    #[inline]
    unsafe fn perform(&self, command: Command<'_, D>) -> Result<()> {
        // SAFETY: the caller promises that the regions are valid and free of conflicts. That covers
        // the steps of a replay too, since their regions lie within its bindings.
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
                    self.kernel_threads.launch(kernel, items as usize, args)?;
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
