//! The simulator's state, and its checks that the engine keeps the driver contract. A failed check
//! does not panic. It adds a *violation* to a list, which the test reads later.
//!
//! Races are found with vector clocks. Each command carries one: for every queue, the last tick
//! that is sure to finish before the command starts. Two unfinished accesses that conflict must be
//! ordered by those clocks, so a missing wait is reported whichever order the commands then happen
//! to run in.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use ebbtide_backend_cpu::HostSlab;
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{Command, Progress, Region};
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::{MemoryId, Reach, Result, Tick, ensure};

use super::action::Action;
use super::{Fault, SimDriver};

/// A slab of the simulator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SimSlab {
    pub(super) id: usize,
    pub(super) host: HostSlab,
}

/// What the simulator knows of a slab that has not been freed.
pub(super) struct SlabInfo {
    pub(super) memory: MemoryId,
    pub(super) bytes: u64,
    /// Whether the slab is host memory that the user has lent.
    pub(super) imported: bool,
    /// The pages of a growable slab, or `None` for a slab of a fixed size.
    pub(super) pages: Option<Pages>,
}

pub(super) struct Pages {
    pub(super) size: u64,
    /// The indices of the pages that may be used.
    pub(super) committed: BTreeSet<u64>,
}

impl SlabInfo {
    /// Whether this range lies within the slab, and on committed pages only.
    fn has_memory(&self, offset: u64, len: u64) -> bool {
        let all_committed = |Pages { size, committed }: &Pages| {
            let numbers = offset / size..(offset + len).div_ceil(*size);
            len == 0
                || committed.range(numbers.clone()).count() as u64 == numbers.end - numbers.start
        };
        offset + len <= self.bytes && self.pages.as_ref().is_none_or(all_committed)
    }

    fn allocated_bytes(&self) -> u64 {
        self.pages.as_ref().map_or(self.bytes, |it| it.size * it.committed.len() as u64)
    }
}

/// A region, and whether it is read or written.
type RegionAccess = (Region<SimSlab>, Access);

/// A command that has been submitted and has not finished.
pub(super) struct Pending {
    tick: Tick,
    /// For each queue, the last tick that is sure to finish before this command starts.
    clock: Vec<Tick>,
    accesses: Vec<RegionAccess>,
    actions: Vec<Action>,
    /// Whether an injected fault makes the command fail when it runs.
    faulty: bool,
    /// Where the times of the command's actions go, if it is timed.
    timestamps: Option<Arc<Timestamps>>,
}

struct QueueState {
    device: usize,
    /// Where completions are reported to the engine. It is `None` once the queue has stopped.
    progress: Option<Arc<dyn Progress>>,
    pending: VecDeque<Pending>,
    /// Whether a thread is running the first of the pending commands.
    running: bool,
    submitted: Tick,
    /// The last tick that the engine has flushed. Other queues may wait only for ticks up to this
    /// one, since a real driver might still have later ones in a batch on the host.
    flushed: Tick,
    completed: Tick,
}

/// All the mutable state of a simulated platform. One lock protects it.
#[derive(Default)]
pub(super) struct World {
    /// The slabs that have not been freed. Ids are never reused, so a use after a free is noticed.
    slabs: BTreeMap<usize, SlabInfo>,
    slabs_made: usize,
    queues: Vec<QueueState>,
    /// The devices that have been lost.
    lost: Vec<usize>,
    /// The state of the random choice between queues that are ready.
    seed: u64,
    /// How many commands have started and have not yet been reported to the engine as complete.
    pub(super) unreported: usize,
    /// The names of the kernels whose launches may not start.
    pub(super) blocked: Vec<String>,
    /// The injected faults that have not happened yet.
    pub(super) faults: Vec<Fault>,
    /// The most bytes that may be allocated at once.
    pub(super) cap: u64,
    pub(super) violations: Vec<String>,
    pub(super) submissions: usize,
    pub(super) waits: usize,
    pub(super) synchronizations: usize,
    pub(super) commits: usize,
}

/// A command that a thread has claimed, and runs without the lock on the [`World`].
pub(super) struct Started {
    pub(super) queue: usize,
    pub(super) tick: Tick,
    pub(super) progress: Arc<dyn Progress>,
    actions: Vec<Action>,
    faulty: bool,
    timestamps: Option<Arc<Timestamps>>,
}

/// The real memory behind a region.
pub(super) fn on_host(region: Region<SimSlab>) -> Region<HostSlab> {
    Region { slab: region.slab.host, offset: region.offset, len: region.len }
}

/// Whether two accesses overlap and at least one of them writes.
fn conflict(first: &RegionAccess, second: &RegionAccess) -> bool {
    let (a, how_a) = first;
    let (b, how_b) = second;
    a.slab.id == b.slab.id
        && (how_a.writes() || how_b.writes())
        && a.offset.max(b.offset) < (a.offset + a.len).min(b.offset + b.len)
}

impl Started {
    pub(super) fn execute(self) -> Result<()> {
        ensure!(!self.faulty, Driver, "an injected fault at execution");
        let read_clock = || self.timestamps.as_ref().map(|_| Timestamps::host_clock());
        let mut readings = Vec::from_iter(read_clock());
        let performed = self.actions.iter().try_for_each(|action| {
            // SAFETY: the slabs were live when the command started, and a submitter that keeps the
            // driver contract keeps them so, and free of conflicting accesses.
            let performed = unsafe { action.perform() };
            readings.extend(read_clock());
            performed
        });
        if let Some(timestamps) = &self.timestamps {
            timestamps.report(readings);
        }
        performed
    }
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        Self { seed, cap: u64::MAX, ..Self::default() }
    }

    /// Records a violation unless `holds`.
    fn check(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            self.violations.push(violation());
        }
    }

    /// Uses up one injected fault of this kind. Returns whether there was one.
    pub(super) fn take_fault(&mut self, fault: Fault) -> bool {
        let index = self.faults.iter().position(|&injected| injected == fault);
        index.map(|index| self.faults.remove(index)).is_some()
    }

    pub(super) fn allocated_bytes(&self) -> u64 {
        self.slabs.values().map(SlabInfo::allocated_bytes).sum()
    }

    /// Fails if an allocation of `bytes` is to be refused, by an injected fault or by the cap.
    pub(super) fn check_room(&mut self, bytes: u64) -> Result<()> {
        ensure!(!self.take_fault(Fault::Allocate), OutOfMemory, "an injected fault");
        ensure!(self.allocated_bytes() + bytes <= self.cap, OutOfMemory, "the simulator is full");
        Ok(())
    }

    /// Commits (if `wanted`) or releases pages of a growable slab. It is a violation if an
    /// unfinished command uses them, if the region is not whole pages, or if any page is already in
    /// the wanted state.
    pub(super) fn set_committed(&mut self, region: Region<SimSlab>, wanted: bool) {
        let Region { slab: SimSlab { id, .. }, offset, len } = region;
        let change = (region, Access::Overwrite);
        let uses = |command: &Pending| command.accesses.iter().any(|it| conflict(&change, it));
        let in_flight = self.unfinished().any(|(_, command)| uses(command));
        self.check(!in_flight, || format!("pages of slab {id} came or went while in flight"));
        let slab = self.slabs.get_mut(&id).filter(|slab| offset + len <= slab.bytes);
        let changed = slab.and_then(|slab| slab.pages.as_mut()).is_some_and(|pages| {
            let Pages { size, committed } = pages;
            let set = |page| if wanted { committed.insert(page) } else { committed.remove(&page) };
            (offset | len).is_multiple_of(*size)
                && (offset / *size..(offset + len) / *size).all(set)
        });
        self.check(changed, || format!("{len} bytes at {offset} of slab {id} are not such pages"));
    }

    pub(super) fn add_slab(&mut self, host: HostSlab, info: SlabInfo) -> SimSlab {
        let id = self.slabs_made;
        self.slabs_made += 1;
        self.slabs.insert(id, info);
        SimSlab { id, host }
    }

    /// Every unfinished command, with the index of its queue.
    fn unfinished(&self) -> impl Iterator<Item = (usize, &Pending)> {
        let queues = self.queues.iter().enumerate();
        queues.flat_map(|(index, queue)| queue.pending.iter().map(move |command| (index, command)))
    }

    /// Forgets a slab that the engine frees. Returns whether the real memory may be freed too.
    /// After a double free or a free in flight it may not, so that the test survives to report the
    /// violation.
    pub(super) fn remove_slab(&mut self, SimSlab { id, .. }: SimSlab) -> bool {
        let uses_slab = |command: &Pending| command.accesses.iter().any(|(at, _)| at.slab.id == id);
        let in_flight = self.unfinished().any(|(_, command)| uses_slab(command));
        let removed = self.slabs.remove(&id);
        let was_live = removed.is_some();
        let has_pages = removed.and_then(|it| it.pages).is_some_and(|it| !it.committed.is_empty());
        self.check(!has_pages, || format!("slab {id} was given up with pages committed"));
        self.check(was_live, || format!("slab {id} was freed twice"));
        self.check(!in_flight, || format!("slab {id} was freed while in flight"));
        was_live && !in_flight
    }

    /// Checks that an access is to memory that exists, that `reaches` accepts its slab, and that
    /// `clock` orders it after every unfinished access that conflicts with it. `who` names the
    /// accessor in any violation. Returns whether the memory exists.
    pub(super) fn check_access(
        &mut self,
        who: &dyn Fn() -> String,
        access: RegionAccess,
        clock: &[Tick],
        reaches: impl Fn(&SlabInfo) -> bool,
    ) -> bool {
        let (Region { slab: SimSlab { id, .. }, offset, len }, _) = access;
        let slab = self.slabs.get(&id);
        let exists = slab.is_some_and(|slab| slab.has_memory(offset, len));
        let reachable = slab.is_none_or(reaches);
        let racing = self.unfinished().find(|(queue, other)| {
            clock.get(*queue).is_none_or(|&after| after < other.tick)
                && other.accesses.iter().any(|theirs| conflict(&access, theirs))
        });
        let racing = racing.map(|(queue, other)| (queue, other.tick));
        self.check(exists, || format!("{} uses freed or missing memory of slab {id}", who()));
        self.check(reachable, || format!("{} cannot reach slab {id}", who()));
        self.check(racing.is_none(), || format!("{} is unordered against {racing:?}", who()));
        exists
    }

    pub(super) fn add_queue(&mut self, device: usize, progress: Arc<dyn Progress>) -> usize {
        self.queues.push(QueueState {
            device,
            progress: Some(progress),
            pending: VecDeque::new(),
            running: false,
            submitted: 0,
            flushed: 0,
            completed: 0,
        });
        self.queues.len() - 1
    }

    pub(super) fn flush(&mut self, queue: usize, tick: Tick) {
        let queue = &mut self.queues[queue];
        queue.flushed = queue.flushed.max(tick.min(queue.submitted));
    }

    /// Checks a command against the driver contract, and queues it even if it violates that. Each
    /// of `waits` is the index of another queue and a tick on it.
    pub(super) fn submit(
        &mut self,
        queue: usize,
        tick: Tick,
        waits: &[(usize, Tick)],
        command: Command<'_, SimDriver>,
        options: &super::SimOptions,
    ) {
        let who = &|| format!("tick {tick} of queue {queue}");
        let QueueState { device, submitted, ref progress, .. } = self.queues[queue];
        self.check(tick > submitted && progress.is_some(), || format!("{} is out of turn", who()));
        // A command may wait only for flushed work of another queue of the same device.
        let mut clock = vec![0; self.queues.len()];
        for &(other, at) in waits {
            let QueueState { device: theirs, flushed, .. } = self.queues[other];
            let sound = other != queue && theirs == device && at <= flushed;
            self.check(sound, || format!("{} would park the device on queue {other}", who()));
        }
        // The command follows what it waits for, the previous command of its own queue, and
        // everything that those follow.
        for &(other, at) in waits.iter().chain([&(queue, submitted)]) {
            clock[other] = clock[other].max(at);
            let earlier = self.queues[other].pending.iter().rfind(|command| command.tick <= at);
            let implied = earlier.iter().flat_map(|command| &command.clock);
            clock.iter_mut().zip(implied).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
        }
        let accesses: Vec<_> = command.accesses().collect();
        for &access in &accesses {
            self.check_access(who, access, &clock, |it| {
                !options.discrete || it.memory.device == device
            });
        }
        // The device must be able to do this kind of command in these memory spaces.
        let slabs = accesses.iter().filter_map(|(at, _)| self.slabs.get(&at.slab.id));
        let reaches: Vec<_> = slabs.map(|slab| options.reach(slab.memory.kind)).collect();
        let able = match (command, &reaches[..]) {
            (Command::Fill { .. }, &[dst]) => dst == Reach::Full,
            (Command::Copy { .. }, &[src, dst]) => src.copies_with(dst),
            (Command::Launch { .. }, all) => !all.contains(&Reach::None),
            (Command::Replay { .. }, all) => all.iter().all(|&it| it == Reach::Full),
            _ => true,
        };
        self.check(able, || format!("{} is past the device's reach", who()));
        // Each step of a replay must stay within its binding, and write only to a writable one.
        if let Command::Replay { sequence, bindings } = command {
            let steps = sequence.steps().iter().flat_map(|step| step.accesses());
            let declared = |(at, access): (Region<usize>, Access)| {
                bindings.get(at.slab).and_then(|it| it.array()).is_some_and(|(binding, allowed)| {
                    at.offset + at.len <= binding.len && (allowed.writes() || !access.writes())
                })
            };
            self.check({ steps }.all(declared), || format!("{} oversteps its bindings", who()));
        }
        let actions = Action::of(command);
        self.queues[queue].pending.push_back(Pending {
            tick,
            clock,
            accesses,
            actions,
            faulty: false,
            timestamps: None,
        });
        self.queues[queue].submitted = tick;
        self.submissions += 1;
        self.waits += waits.len();
    }

    /// Makes the command that a queue was just given fail when it runs.
    pub(super) fn fail_latest(&mut self, queue: usize) {
        self.queues[queue].pending.back_mut().expect("it was just submitted").faulty = true;
    }

    /// Has the command that a queue was just given timed, by the host's clock.
    pub(super) fn time_latest(&mut self, queue: usize, timestamps: &Arc<Timestamps>) {
        let latest = self.queues[queue].pending.back_mut().expect("it was just submitted");
        latest.timestamps = Some(timestamps.clone());
    }

    /// Whether the queue's first pending command may start now.
    fn can_start(&self, queue: &QueueState) -> bool {
        let waits_over = |command: &Pending| {
            command.clock.iter().zip(&self.queues).all(|(&tick, other)| other.completed >= tick)
        };
        let blocked = |command: &Pending| {
            command.actions.iter().any(|action| match action {
                Action::Launch(kernel, ..) => self.blocked.contains(&kernel.0),
                _ => false,
            })
        };
        !queue.running
            && !self.lost.contains(&queue.device)
            && queue.pending.front().is_some_and(|first| waits_over(first) && !blocked(first))
    }

    pub(super) fn has_work(&self) -> bool {
        self.queues.iter().any(|queue| self.can_start(queue))
    }

    /// Claims the first command of a queue that is chosen at random among those that are ready.
    pub(super) fn start_next(&mut self) -> Option<Started> {
        let ready: Vec<_> =
            (0..self.queues.len()).filter(|&it| self.can_start(&self.queues[it])).collect();
        let mut random = fastrand::Rng::with_seed(self.seed);
        let index = random.choice(ready)?;
        self.seed = random.u64(..);
        self.unreported += 1;
        let injected = self.take_fault(Fault::Execute);
        let queue = &mut self.queues[index];
        queue.running = true;
        let Pending { tick, accesses, actions, faulty, timestamps, .. } = queue.pending.front()?;
        // A command that uses a freed slab does nothing, so that it cannot corrupt the test's
        // memory. `remove_slab` or `submit` has already recorded the violation.
        let freed = accesses.iter().any(|(region, _)| !self.slabs.contains_key(&region.slab.id));
        let actions = if freed { Vec::new() } else { actions.clone() };
        let progress = queue.progress.clone()?;
        Some(Started {
            queue: index,
            tick: *tick,
            progress,
            actions,
            faulty: injected || *faulty,
            timestamps: timestamps.clone(),
        })
    }

    /// Marks the queue's running command as complete, and returns it.
    pub(super) fn finish(&mut self, queue: usize) -> Option<Pending> {
        let queue = &mut self.queues[queue];
        queue.running = false;
        queue.pending.pop_front().inspect(|command| queue.completed = command.tick)
    }

    /// Notes that the engine has been told of a command's completion.
    pub(super) fn reported(&mut self) {
        self.unreported -= 1;
    }

    /// Marks a device as lost. Returns the [`Progress`] of one of its queues, if any has not
    /// stopped, through which the caller must report the loss.
    pub(super) fn lose(&mut self, device: usize) -> Option<Arc<dyn Progress>> {
        self.lost.push(device);
        self.queues.iter().filter(|it| it.device == device).find_map(|it| it.progress.clone())
    }

    pub(super) fn lose_device_of(&mut self, queue: usize) {
        self.lost.push(self.queues[queue].device);
    }

    /// Stops a queue. It is a violation if work is still pending, unless the device is lost.
    pub(super) fn stop(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        let orderly = queue.pending.is_empty() || self.lost.contains(&queue.device);
        queue.pending.clear();
        queue.progress = None;
        self.check(orderly, || format!("queue {index} was stopped with work pending"));
    }

    pub(super) fn has_stopped(&self, queue: usize) -> bool {
        self.queues[queue].progress.is_none()
    }
}
