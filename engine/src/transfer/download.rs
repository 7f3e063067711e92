//! Copying a buffer's bytes to the host, on the calling thread or in the background. `host_read.rs`
//! has already ordered the read against the buffer's other uses.

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{Failure, Promise, Result, Until, after, scope};

use super::staging::Staging;
use crate::accounts::Caller;
use crate::buffer::Buffer;
use crate::hazards::failure_of;
use crate::host_read::HostRead;

impl<D: Driver> HostRead<D> {
    /// Makes the promise for this read's result, for use with
    /// [`in_background`](Self::in_background). A shutdown waits for it.
    pub(crate) fn promise(&self) -> Promise {
        let promise = Promise::new(&self.runtime.workers, &self.writes);
        self.runtime.track_host_work(promise.point());
        promise
    }

    /// Runs `copy` on a worker once the earlier writes have ended, and finishes `promise` with the
    /// result. If a producer failed, `copy` is skipped and the promise fails with the same cause.
    pub(crate) fn in_background(
        self,
        promise: Promise,
        copy: impl FnOnce(Self) -> Result<()> + Send + 'static,
    ) {
        let writes = self.writes.clone();
        let runtime = self.runtime.clone();
        let caller = Caller::current(&runtime);
        writes.iter().for_each(|write| write.timeline().hasten(write.tick()));
        after(&writes, Until::Settled, move || {
            runtime.workers.clone().spawn(move || {
                // Pass on the producer's failure without marking it as observed, since the user has
                // not seen it yet.
                let failure = failure_of(&self.producers).or_else(|| {
                    let copy = || caller.run(|| copy(self));
                    scope::as_task(Some(&promise.point()), copy).err().map(Failure::new)
                });
                if let Some(failure) = failure {
                    runtime.stream_table.fail_source(promise.outcome(), failure);
                }
                // A failure that was recorded above remains the promise's result.
                promise.finish(Ok(()));
            });
        });
    }

    /// Waits for the earlier writes, and copies the bytes to `dst`. Fails if a producer did.
    ///
    /// # Safety
    /// `dst` must be valid for writes of the length that the read was begun with.
    pub(crate) unsafe fn copy_to(mut self, dst: *mut u8) -> Result<()> {
        let in_progress = self.in_progress.as_ref().map(Promise::point);
        let in_place = self.runtime.known_space(self.memory).info.host_visible;
        if in_place && self.writes.is_complete() {
            // SAFETY: the caller guarantees that `dst` has room for the bytes.
            return unsafe { self.wait_and_copy(dst) };
        }
        // This thread may now have to wait, and later writes of the bytes are waiting for it.
        // Declaring that keeps its waits for staging memory, and its interrupt hook, from waiting
        // for those writes in turn.
        //
        // SAFETY: the caller guarantees that `dst` has room for the bytes.
        scope::as_task(in_progress.as_ref(), || unsafe { self.wait_and_copy(dst) })
    }

    /// The body of [`copy_to`](Self::copy_to).
    ///
    /// # Safety
    /// `dst` must be valid for writes of the length that the read was begun with.
    unsafe fn wait_and_copy(&mut self, dst: *mut u8) -> Result<()> {
        self.writes.iter().try_for_each(|write| write.wait(None))?;
        if let Some(failure) = failure_of(&self.producers) {
            return Err(failure.observe());
        }
        if self.region.len == 0 {
            Ok(())
        } else if self.runtime.known_space(self.memory).info.host_visible {
            // SAFETY: earlier writes have completed, and later ones wait for `in_progress`. The
            // caller guarantees that `dst` has room for the region.
            unsafe { self.runtime.driver.read(self.region, dst) }
        } else {
            // `in_progress` stands for the staging copies in the real buffer's hazards.
            let src = Buffer::unordered(&self.runtime, self.memory, self.region);
            let staging = Staging::new(&self.runtime, self.memory.device, &mut self.copy);
            // SAFETY: `src` is as long as the region, for which the caller guarantees room at
            // `dst`.
            unsafe { staging.download(&src, dst) }
        }
    }
}
