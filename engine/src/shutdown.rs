//! Shutting a runtime down, after `close` or when its last handle is dropped.
//!
//! The shutdown runs on a worker, so that no drop ever waits. It lets the issued work finish, stops
//! the driver's queues, and returns the memory that no buffer holds. Buffers may outlive a `close`,
//! and their memory is returned when they are dropped.

use std::slice;
use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::Ordering;
use ebbtide_runtime_core::{Future, Point, Promise, wait_any};

use crate::runtime::{OpenRuntime, Runtime};
use crate::sequencer::Phase;

/// Waits until each of `points` has completed or is lost. A worker has no deadline, no interrupt
/// hook and no point of its own here. So a wait fails only when the process is exiting, and then
/// nothing is freed anyway.
fn settle(points: &[Point]) {
    points.iter().for_each(|point| _ = wait_any(slice::from_ref(point), None));
}

impl<D: Driver> Runtime<D> {
    /// Starts the shutdown unless it has been started, and returns its future. From now on, only
    /// callbacks and destructors may issue work.
    pub(crate) fn close(self: &Arc<Self>) -> Future {
        let mut closing = self.closing.lock();
        self.stream_table.enter(Phase::Closing);
        closing.get_or_insert_with(|| self.clone().in_background(None)).clone()
    }

    /// Called when the last handle has been dropped. It shuts the runtime down, or if `close` has
    /// done that, frees the memory of the buffers that outlived it.
    pub(crate) fn shut_down(self: Arc<Self>) {
        let earlier = self.closing.lock().clone();
        self.in_background(earlier);
    }

    /// Called when a buffer has given up its memory. If the client is closed, nothing could reuse
    /// that memory, so a worker returns it to the driver.
    #[inline]
    pub(crate) fn free_if_closed(self: &Arc<Self>) {
        if self.stream_table.is_closed() && !self.free_is_due.swap(true, Ordering::SeqCst) {
            let this = self.clone();
            self.workers.spawn(move || {
                // Clear the flag first, so that a drop which this pass misses starts another.
                this.free_is_due.swap(false, Ordering::SeqCst);
                this.free_blocks();
            });
        }
    }

    /// Runs the shutdown on a worker, and returns its future. If there is an `earlier` shutdown,
    /// this one waits for it and then only frees memory.
    fn in_background(self: Arc<Self>, earlier: Option<Future>) -> Future {
        // The promise declares that it follows all issued work. So a callback that waits for the
        // shutdown gets `WouldDeadlock` instead of hanging.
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

    /// Lets all work finish, closes the client, and stops the driver's queues.
    fn stop(&self) {
        // Callbacks and destructors may still issue work during the first drain, and the second
        // waits for that work.
        self.drain();
        self.stream_table.enter(Phase::Closed);
        self.drain();
        self.stream_table.stop();
        self.out_of_memory_hook.update(|_| None);
    }

    /// Waits for the commands and the host work issued so far, and for the release of lent memory.
    fn drain(&self) {
        settle(&self.stream_table.issued());
        let host_work = self.host_work.lock().clone();
        settle(&host_work);
        // This fails only for memory that a lost device holds. `free` releases that once the queues
        // have stopped.
        let _ = self.owners.wait(None);
    }

    /// Releases the remaining lent memory, and frees all blocks that no buffer holds.
    fn free(&self) {
        let _ = self.owners.wait(None);
        self.free_blocks();
    }

    /// Returns to the driver all memory that no buffer holds, once its uses have ended.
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
        // This reference moves to the worker, so the driver is never dropped on the user's thread.
        if let Some(runtime) = self.0.take() {
            runtime.shut_down();
        }
    }
}
