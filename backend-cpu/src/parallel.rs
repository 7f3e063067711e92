//! Runs one launch: on the stream's thread alone if it is short, and otherwise on several threads.
//!
//! A long launch is cut into shares. The stream's thread and any idle helper threads each claim one
//! share after another, until none is left.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ebbtide_runtime_core::driver::Arg;
use ebbtide_runtime_core::sync::{AtomicU64, Ordering};
use ebbtide_runtime_core::{HostSlab, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::kernel::HostKernel;

/// A launch has about this many shares for each thread, so that a slow or busy core does not hold
/// it up.
const SHARES_PER_THREAD: usize = 16;

/// The threads that help a client's streams to run kernels.
pub(crate) struct KernelThreads {
    /// The most threads that one launch may use, counting its stream's own.
    threads: usize,
    /// A pool of one thread fewer than that, which the first long launch starts. It is `None` if
    /// the system refused the threads.
    helpers: OnceLock<Option<ThreadPool>>,
    /// How many helpers no launch has claimed. A launch takes only those, so it never waits behind
    /// another stream's kernel. The count guards no data, so its accesses are relaxed and pair with
    /// nothing.
    idle: AtomicU64,
}

impl KernelThreads {
    pub(crate) fn new(threads: usize) -> Self {
        Self { threads, helpers: OnceLock::new(), idle: AtomicU64::new(threads as u64 - 1) }
    }

    fn helpers(&self) -> Option<&ThreadPool> {
        let builder = || ThreadPoolBuilder::new().thread_name(|_| "ebbtide-kernel".to_owned());
        // If the system refuses the threads, launches still run, on their stream's thread alone.
        self.helpers.get_or_init(|| builder().num_threads(self.threads - 1).build().ok()).as_ref()
    }

    /// Runs a whole launch, and returns when it has ended.
    ///
    /// # Safety
    /// The kernel and its arguments must meet the contract of [`HostKernel::run`] for all `items`.
    #[inline]
    pub(crate) unsafe fn launch(
        &self,
        kernel: &HostKernel,
        items: usize,
        args: &[Arg<HostSlab>],
    ) -> Result<()> {
        // SAFETY: the caller promises that the contract of `run` holds for all the items.
        let alone = || unsafe { kernel.run(0..items, items, args) };
        if items == 1 || self.threads == 1 {
            return alone();
        }
        let bytes = |arg: &Arg<_>| if let Arg::Array(region, _) = arg { region.len } else { 0 };
        let size = args.iter().map(bytes).fold(items as u64, u64::saturating_add);
        if kernel.speed.is_long(size)
            && let Some(helpers) = self.helpers()
        {
            // SAFETY: the caller promises that the contract of `run` holds for all the items.
            return unsafe { self.run_in_parallel(helpers, kernel, items, size, args) };
        }
        let start = Instant::now();
        alone().inspect(|()| kernel.speed.ran_alone(size, start.elapsed()))
    }

    /// Runs a launch on this thread and the idle helpers, and uses its time and `size` to update
    /// the kernel's speed estimate. After a share fails, no more are started, and that first error
    /// is returned.
    ///
    /// # Safety
    /// The kernel and its arguments must meet the contract of [`HostKernel::run`] for all `items`.
    unsafe fn run_in_parallel(
        &self,
        helpers: &ThreadPool,
        kernel: &HostKernel,
        items: usize,
        size: u64,
        args: &[Arg<HostSlab>],
    ) -> Result<()> {
        let mut share_len = items.div_ceil(self.threads * SHARES_PER_THREAD);
        if share_len > 256 {
            // This keeps neighbouring shares of an array from writing to the same cache line.
            share_len = share_len.next_multiple_of(64);
        }
        let shares = items.div_ceil(share_len);
        // Both counters are relaxed. `next` only has to give each share out once. `nanos`, like all
        // that the kernel writes, is read after the scope below, whose end orders it.
        let next = AtomicU64::new(0);
        let nanos = AtomicU64::new(0);
        let failure = OnceLock::new();
        let work = || {
            let start = Instant::now();
            while let share = next.fetch_add(1, Ordering::Relaxed) as usize
                && share < shares
                && failure.get().is_none()
            {
                let first = share * share_len;
                // SAFETY: the caller promises that the contract of `run` holds for all the items.
                // Each share is claimed once, so no two calls have an item in common.
                let result =
                    unsafe { kernel.run(first..first + share_len.min(items - first), items, args) };
                if let Err(error) = result {
                    failure.get_or_init(|| error);
                }
            }
            nanos.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        };
        helpers.in_place_scope(|scope| {
            let take = |idle: u64| idle.checked_sub(1);
            let claim_helper = |_: &usize| {
                self.idle.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok()
            };
            for _ in (1..shares).take_while(claim_helper) {
                scope.spawn(|_| {
                    work();
                    self.idle.fetch_add(1, Ordering::Relaxed);
                });
            }
            work();
        });
        kernel.speed.update(size, Duration::from_nanos(nanos.load(Ordering::Relaxed)));
        failure.into_inner().map_or(Ok(()), Err)
    }
}
