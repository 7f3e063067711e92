//! The state of a recording in progress, and the loop of its sampling thread.
//!
//! The hooks report arrays and commands as they happen, from any thread. The allocator's statistics
//! have no such hook, so a thread, the *sampler*, polls them. It does so only for a while after
//! each report, and then sleeps until the next, so that recording an idle client causes no
//! wake-ups.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_profile::{BlockUse, Command, Series, Slab, SlabSnapshot, Usage};
use ebbtide_runtime_core::sync::{self, Condvar, Mutex, Rank};
use ebbtide_runtime_core::{Until, after};

use super::BufferCharge;
use super::device_time::LoggedCommand;
use super::live_buffers::{LiveBuffers, SpaceBytes};
use crate::array::View;
use crate::{BlockState, Client, Future, Memory, SlabMap};

/// A recording keeps only this many commands, the latest.
const MAX_COMMANDS: usize = 100_000;
/// The shortest time between samples.
const PERIOD: Duration = Duration::from_millis(1);
/// How many samples are taken after the last report. Memory is released some time after its array
/// is dropped, and these samples are there to see that.
const SAMPLES_AFTER_ACTIVITY: u32 = if cfg!(ebbtide_loom) { 1 } else { 40 };

pub(super) struct Recorder {
    pub(super) began: Instant,
    /// `None` once the recording has ended.
    log: Mutex<Option<Log>>,
    /// Wakes the sampler when samples become due, and when the recording ends.
    activity: Condvar,
}

/// All that a recording has gathered so far.
#[derive(Default)]
pub(super) struct Log {
    pub(super) buffers: LiveBuffers,
    pub(super) spaces: BTreeMap<SpaceKey, SpaceLog>,
    pub(super) commands: VecDeque<LoggedCommand>,
    /// How many commands have been removed from the front of `commands` to make room.
    pub(super) forgotten_commands: u64,
    /// How many more samples the sampler takes before it sleeps.
    samples_due: u32,
}

/// Identifies a memory space, and sorts the spaces in the order in which a report lists them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SpaceKey {
    pub(super) device: usize,
    /// The space's index in the device's `addressable_memories`.
    pub(super) position: usize,
}

/// What the sampler has gathered of one memory space.
#[derive(Default)]
pub(super) struct SpaceLog {
    pub(super) series: Series,
    /// `None` if the backend has no statistics.
    pub(super) limit: Option<u64>,
    /// The slabs at about the time when the most bytes were live.
    pub(super) fullest_slabs: SlabSnapshot,
    /// `fullest_slabs` is taken again when the live bytes exceed this.
    remap_above: u64,
}

impl Recorder {
    pub(super) fn new() -> Arc<Self> {
        let log = Mutex::new(Rank::Leaf, Some(Log::default()));
        Arc::new(Self { began: Instant::now(), log, activity: Condvar::default() })
    }

    /// The time since the recording began.
    pub(super) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// Applies `change` to the log, under its lock, and has the sampler take more samples. Once the
    /// recording has ended, this does nothing and returns `None`.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Log) -> R) -> Option<R> {
        let mut guard = self.log.lock();
        let log = guard.as_mut()?;
        let result = change(log);
        let asleep = mem::replace(&mut log.samples_due, SAMPLES_AFTER_ACTIVITY) == 0;
        drop(guard);
        if asleep {
            self.activity.notify_one();
        }
        Some(result)
    }

    pub(super) fn add_view(&self, view: &View) {
        if view.is_deleted() {
            return;
        }
        // A peak that has been surpassed is dropped out here, where the lock is not held.
        let _earlier_peak = self.update(|log| log.buffers.add_view(view, self.now()));
        // Another thread may have deleted the buffer since the check above. Its report would have
        // found no entry to change, so the deletion has to be noted again.
        if view.is_deleted() {
            self.update(|log| log.buffers.note_deletion(view));
        }
    }

    pub(super) fn add_charge(&self, charge: &BufferCharge) {
        let _earlier_peak = self.update(|log| log.buffers.add_charge(charge, self.now()));
    }

    /// Adds a command to the log, and sets the time of its end once `future` is ready.
    pub(super) fn follow(self: Arc<Self>, command: Command, future: &Future) {
        // SAFETY: the points' timelines are only waited on and compared, and never advanced.
        let points: Vec<_> = unsafe { future.points() }.collect();
        // Only the timeline of one of the engine's streams has an owner.
        let point = points.iter().rfind(|it| it.timeline().owner().is_some()).cloned();
        // The number counts from the recording's first command, so it stays valid when earlier
        // commands are forgotten.
        let number = self.update(|log| {
            if log.commands.len() == MAX_COMMANDS {
                log.commands.pop_front();
                log.forgotten_commands += 1;
            }
            log.commands.push_back(LoggedCommand { command, point });
            log.forgotten_commands + log.commands.len() as u64 - 1
        });
        after(&points, Until::Settled, move || {
            let ended = self.now();
            self.update(|log| {
                let index = number?.checked_sub(log.forgotten_commands)?;
                log.commands[index as usize].command.ended.replace(ended)
            });
        });
    }

    /// Ends the recording, which stops the sampler. Only the first call gets the log.
    pub(super) fn end(&self) -> Option<Log> {
        let log = self.log.lock().take();
        self.activity.notify_one();
        log
    }

    /// The body of the sampler's thread. It returns when the recording ends.
    pub(super) fn keep_sampling(&self, client: &Client) {
        loop {
            let mut guard = self.log.lock();
            while guard.as_ref().is_some_and(|log| log.samples_due == 0) {
                guard = self.activity.wait(guard, None);
            }
            let Some(log) = guard.as_mut() else { return };
            log.samples_due -= 1;
            drop(guard);
            let began = Instant::now();
            self.sample(client);
            // Pausing nine times as long as the sample took keeps sampling to a tenth of the time.
            sync::sleep((began.elapsed() * 9).clamp(PERIOD, 100 * PERIOD));
        }
    }

    /// Samples every memory space of each device that has had a buffer during the recording.
    pub(super) fn sample(&self, client: &Client) {
        let used = |log: &Log| log.buffers.spaces.keys().map(|memory| memory.device).collect();
        let devices: BTreeSet<_> = self.log.lock().as_ref().map(used).unwrap_or_default();
        for device in devices.into_iter().flat_map(|id| client.device(id)) {
            for (position, memory) in device.addressable_memories().iter().enumerate() {
                self.sample_space(memory, SpaceKey { device: device.id(), position });
            }
        }
    }

    fn sample_space(&self, memory: &Memory, key: SpaceKey) {
        let known = memory.stats().ok();
        let stats = known.unwrap_or_default();
        let mut usage = Usage::default();
        usage.live = stats.bytes_in_use;
        usage.pending = stats.bytes_pending;
        usage.cached = stats.bytes_reserved.saturating_sub(usage.live + usage.pending);

        let mut guard = self.log.lock();
        let Some(log) = guard.as_mut() else { return };
        usage.arrays = log.buffers.spaces.get_mut(&memory.id()).map_or(0, SpaceBytes::take_most);
        // The time is read under the lock, so that samples from two threads stay in order.
        usage.at = self.now();
        let space = log.spaces.entry(key).or_default();
        space.series.push(usage);
        space.limit = known.map(|stats| stats.bytes_limit).or(space.limit);
        // Allocations wait while the slabs are mapped, so they are mapped again only when the live
        // bytes have grown by a sixteenth.
        if usage.live > space.remap_above {
            space.remap_above = usage.live + usage.live / 16;
            drop(guard);
            let slabs = snapshot_slabs(memory, self.now());
            if let Some(log) = self.log.lock().as_mut() {
                log.spaces.entry(key).or_default().fullest_slabs = slabs;
            }
        }
    }
}

/// The present slabs of `memory`, labelled with the time `at`. A backend that manages its own
/// memory has none.
pub(super) fn snapshot_slabs(memory: &Memory, at: Duration) -> SlabSnapshot {
    let convert = |map: SlabMap| {
        let mut slab = Slab::default();
        for block in map.blocks {
            let state = match block.state {
                BlockState::Free => BlockUse::Cached,
                BlockState::Pending => BlockUse::Pending,
                _ => BlockUse::Live,
            };
            slab.push(state, block.size);
        }
        slab
    };
    let mut snapshot = SlabSnapshot::default();
    snapshot.at = at;
    snapshot.slabs = memory.slabs().unwrap_or_default().into_iter().map(convert).collect();
    snapshot
}
