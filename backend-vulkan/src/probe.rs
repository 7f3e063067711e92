//! Lets tests see what the driver does, and make it misbehave.
//!
//! A test shares a [`Probe`] with the driver through its options. The public methods are the test's
//! side, and the others are the driver's.

use std::collections::HashMap;
use std::fmt::Debug;

use ash::vk;
use ebbtide_runtime_core::sync::{AtomicBool, AtomicU64, Mutex, Ordering::SeqCst, Rank};

/// The marker of a probe's first stall. No test fills an array with a value near it by chance.
const FIRST_MARKER: u64 = 0x57A1_1ED0_0000_0000;

/// The stalls that have begun and not ended, by their markers. Each has a value for every batch
/// that waits for it. Dropping that value lets the batch start.
#[derive(Debug)]
struct Stalls(Mutex<HashMap<u64, Vec<Box<dyn Debug + Send>>>>);

impl Default for Stalls {
    fn default() -> Self {
        Self(Mutex::new(Rank::Leaf, HashMap::new()))
    }
}

/// Keeps the signal that ends a stall apart from a device's submits and waits.
///
/// Vulkan does not ask for that, but the validation layer needs it. The layer works out what a
/// signal from the host releases before the call, and stores that after the call. It forgets any
/// submit or wait that comes in between, and then reports hazards that do not exist.
// Waits must not exclude each other, and the `sync` shim has no lock with shared access.
#[allow(clippy::disallowed_types)]
#[derive(Default)]
pub(crate) struct SignalLock(std::sync::RwLock<()>);

impl SignalLock {
    /// Runs `call`, which must not block for long, while no signal is being made.
    #[inline]
    pub(crate) fn between_signals<T>(&self, call: impl FnOnce() -> T) -> T {
        let _shared = self.0.read();
        call()
    }

    /// Runs `signal` while no other method of this lock is running its function.
    pub(crate) fn signal<T>(&self, signal: impl FnOnce() -> T) -> T {
        let _exclusive = self.0.write();
        signal()
    }
}

/// Counters and switches for tests.
#[derive(Debug, Default)]
pub struct Probe {
    submits: AtomicU64,
    barriers: AtomicU64,
    recordings: AtomicU64,
    reused_steps: AtomicU64,
    scratch_bytes: AtomicU64,
    lost: AtomicBool,
    incoherent: AtomicBool,
    no_recordings: AtomicBool,
    no_barriers: AtomicBool,
    stalls_begun: AtomicU64,
    stalls: Stalls,
}

impl Probe {
    /// How many batches have been submitted.
    pub fn submits(&self) -> u64 {
        self.submits.load(SeqCst)
    }

    /// How many barriers have been placed between commands.
    pub fn barriers(&self) -> u64 {
        self.barriers.load(SeqCst)
    }

    /// How many secondary command buffers have been recorded, to be replayed.
    pub fn recordings(&self) -> u64 {
        self.recordings.load(SeqCst)
    }

    /// How many steps have run from a command buffer that an earlier replay recorded.
    pub fn reused_steps(&self) -> u64 {
        self.reused_steps.load(SeqCst)
    }

    /// The bytes of the scratch slabs that the queues hold.
    pub fn scratch_bytes(&self) -> u64 {
        self.scratch_bytes.load(SeqCst)
    }

    /// Makes every device act as lost from now on.
    pub fn lose_devices(&self) {
        self.lost.store(true, SeqCst);
    }

    /// From now on, makes recording a reusable command buffer fail as if memory had run out.
    pub fn refuse_recordings(&self) {
        self.no_recordings.store(true, SeqCst);
    }

    /// From now on, has mapped memory flushed and invalidated even where it is coherent.
    pub fn distrust_coherence(&self) {
        self.incoherent.store(true, SeqCst);
    }

    /// Leaves out the barriers between commands from now on.
    ///
    /// # Safety
    /// Commands that depend on each other will race. The caller must make sure that no such race
    /// can do harm.
    pub unsafe fn omit_barriers(&self) {
        self.no_barriers.store(true, SeqCst);
    }

    /// Begins a stall, and returns its marker. A fill with that value then waits on the device for
    /// [`end_stall`](Self::end_stall), and so does all later work on its hardware queue.
    pub fn begin_stall(&self) -> u64 {
        let marker = FIRST_MARKER + self.stalls_begun.fetch_add(1, SeqCst);
        self.stalls.0.lock().insert(marker, Vec::new());
        marker
    }

    /// Ends the stall that has this marker, whether or not its fill has reached the driver.
    pub fn end_stall(&self, marker: u64) {
        let waiting = self.stalls.0.lock().remove(&marker);
        drop(waiting);
    }

    /// Returns the value of a fill as a number, if `begin_stall` has returned it as a marker.
    #[inline]
    pub(crate) fn as_marker(&self, value: &[u8]) -> Option<u64> {
        let value = u64::from_ne_bytes(value.try_into().ok()?);
        let number = value.checked_sub(FIRST_MARKER)?;
        (number < self.stalls_begun.load(SeqCst)).then_some(value)
    }

    /// Drops `release` when the stall that has this marker ends, or now if it has ended.
    pub(crate) fn keep_during_stall(&self, marker: u64, release: Box<dyn Debug + Send>) {
        if let Some(waiting) = self.stalls.0.lock().get_mut(&marker) {
            waiting.push(release);
        }
    }

    pub(crate) fn count_submit(&self) {
        self.submits.fetch_add(1, SeqCst);
    }

    /// Fails if the test has called [`refuse_recordings`](Self::refuse_recordings).
    pub(crate) fn allow_recording(&self) -> Result<(), vk::Result> {
        if self.no_recordings.load(SeqCst) {
            Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)
        } else {
            Ok(())
        }
    }

    pub(crate) fn count_recording(&self) {
        self.recordings.fetch_add(1, SeqCst);
    }

    pub(crate) fn count_scratch_made(&self, bytes: u64) {
        self.scratch_bytes.fetch_add(bytes, SeqCst);
    }

    pub(crate) fn count_scratch_freed(&self, bytes: u64) {
        self.scratch_bytes.fetch_sub(bytes, SeqCst);
    }

    pub(crate) fn count_reused(&self, steps: usize) {
        self.reused_steps.fetch_add(steps as u64, SeqCst);
    }

    /// Counts a barrier that is needed, and says whether to place it.
    pub(crate) fn place_barrier(&self) -> bool {
        self.barriers.fetch_add(1, SeqCst);
        !self.no_barriers.load(SeqCst)
    }

    pub(crate) fn device_is_lost(&self) -> bool {
        self.lost.load(SeqCst)
    }

    pub(crate) fn memory_is_incoherent(&self) -> bool {
        self.incoherent.load(SeqCst)
    }
}
