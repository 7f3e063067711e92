//! x

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{Failure, Outcome, Promise, Result, Until, after, scope};

use super::staging::Staging;
use crate::accounts::Caller;
use crate::buffer::Buffer;
use crate::host_read::HostRead;

impl<D: Driver> HostRead<D> {
    /// A promise for the result of this read, which a shutdown waits for.
    pub(crate) fn promise(&self) -> Promise {
        let promise = Promise::new(&self.runtime.workers, &self.writes);
        self.runtime.track_host_work(promise.point());
        promise
    }

    /// Runs `copy` on a worker once the last write has ended, and finishes `promise` with it.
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
                // The producer's failure is passed on as it is: nobody has seen it yet.
                let failure = self.producer.as_ref().and_then(Outcome::failure).or_else(|| {
                    let copy = || caller.run(|| copy(self));
                    scope::as_task(Some(&promise.point()), copy).err().map(Failure::new)
                });
                if let Some(failure) = failure {
                    runtime.stream_table.fail_source(promise.outcome(), failure);
                }
                promise.finish(Ok(()));
            });
        });
    }

    /// Waits for the last write, and copies the bytes out.
    ///
    /// # Safety
    /// `dst` has room for the range.
    pub(crate) unsafe fn copy_to(mut self, dst: *mut u8) -> Result<()> {
        let in_progress = self.in_progress.as_ref().map(Promise::point);
        let in_place = self.runtime.known_space(self.memory).info.host_visible;
        if in_place && self.writes.is_complete() {
            // SAFETY: the caller's promise.
            return unsafe { self.wait_and_copy(dst) };
        }
        // Later writes are behind this thread now, so neither its waits for memory nor its interrupt
        // hook may wait for them.
        // SAFETY: the caller's promise.
        scope::as_task(in_progress.as_ref(), || unsafe { self.wait_and_copy(dst) })
    }

    /// # Safety
    /// As for `copy_to`.
    unsafe fn wait_and_copy(&mut self, dst: *mut u8) -> Result<()> {
        self.writes.iter().try_for_each(|write| write.wait(None))?;
        if let Some(failure) = self.producer.as_ref().and_then(Outcome::failure) {
            return Err(failure.observe());
        }
        if self.region.len == 0 {
            Ok(())
        } else if self.runtime.known_space(self.memory).info.host_visible {
            // SAFETY: earlier writes have completed and later ones wait for `hold`.
            unsafe { self.runtime.driver.read(self.region, dst) }
        } else {
            // `hold` stands for these copies among the real buffer's hazards.
            let src = Buffer::unordered(&self.runtime, self.memory, self.region);
            let staging = Staging::new(&self.runtime, self.memory.device, &mut self.copy);
            // SAFETY: the caller's promise.
            unsafe { staging.download(&src, dst) }
        }
    }
}
