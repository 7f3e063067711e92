//! Ending a runtime, on one of its own threads.

use std::slice;
use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{Future, Point, Promise, wait_any};

use crate::runtime::{OpenRuntime, Runtime};
use crate::sequencer::Phase;

/// With no deadline, interrupt hook or point of its own, this fails only when the process exits, and
/// then nothing is freed anyway.
fn settle(points: &[Point]) {
    points.iter().for_each(|point| _ = wait_any(slice::from_ref(point), None));
}

impl<D: Driver> Runtime<D> {
    /// Refuses new work, and returns the future of the shutdown.
    pub(crate) fn close(self: &Arc<Self>) -> Future {
        let mut closing = self.closing.lock();
        self.stream_table.enter(Phase::Closing);
        closing.get_or_insert_with(|| self.clone().in_background(None)).clone()
    }

    /// Shuts down because the last handle has gone, or frees what outlived a `close`.
    pub(crate) fn shut_down(self: Arc<Self>) {
        let earlier = self.closing.lock().clone();
        self.in_background(earlier);
    }

    /// Returns memory that has been dropped after a `close`, since nothing could use it again.
    #[inline]
    pub(crate) fn free_if_closed(self: &Arc<Self>) {
        if self.stream_table.is_closed() && !self.free_is_due.swap(true, Ordering::SeqCst) {
            let this = self.clone();
            self.workers.spawn(move || {
                this.free_is_due.swap(false, Ordering::SeqCst);
                this.free_blocks();
            });
        }
    }

    fn in_background(self: Arc<Self>, earlier: Option<Future>) -> Future {
        // A callback that waits for this is then told that it would deadlock.
        let promise = Promise::new(&self.workers, &self.stream_table.issued());
        let future = promise.future();
        let workers = self.workers.clone();
        workers.spawn(move || {
            match earlier {
                Some(earlier) => _ = earlier.wait(),
                None => self.stop(),
            }
            self.free();
            self.workers.retire();
            drop(self);
            promise.finish(Ok(()));
        });
        future
    }

    fn stop(&self) {
        // Callbacks and destructors may still issue work during the first pass.
        self.drain();
        self.stream_table.enter(Phase::Closed);
        self.drain();
        self.stream_table.stop();
        self.out_of_memory_hook.update(|_| None);
    }

    fn drain(&self) {
        settle(&self.stream_table.issued());
        let host_work = self.host_work.lock().clone();
        settle(&host_work);
        // It fails only for what a lost device holds, which `free` gets.
        let _ = self.owners.wait(None);
    }

    fn free(&self) {
        let _ = self.owners.wait(None);
        self.free_blocks();
    }

    fn free_blocks(&self) {
        for space in self.spaces() {
            let _ = space.collector.expedite();
            settle(&space.pool.pending());
            space.pool.trim();
        }
    }
}

impl<D: Driver> Drop for OpenRuntime<D> {
    fn drop(&mut self) {
        // The reference moves to the worker, so that the driver is never dropped here.
        if let Some(runtime) = self.0.take() {
            runtime.shut_down();
        }
    }
}
