//! Waiting for work that other code has queued on a device.
//!
//! A consumer may release an export while its own kernels still run. The engine has no ticks for
//! those, so it has a worker synchronise the whole device. See Note [Released exports] in
//! `support/sharing.rs`.

use std::mem;
use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Point, Promise, Tick};

use crate::sequencer::{Sequencer, StreamTable};

/// One device's synchronisations. One runs at a time. It may have begun too early for the requests
/// that arrive meanwhile, so those all share the next one.
pub(crate) struct DeviceSync(Mutex<SyncState>);

#[derive(Default)]
struct SyncState {
    /// Whether a worker is synchronising, or on its way to.
    running: bool,
    /// The promise of the synchronisation that has been requested and has not begun.
    next: Option<Promise>,
}

impl Default for DeviceSync {
    fn default() -> Self {
        Self(Mutex::new(Rank::Leaf, SyncState::default()))
    }
}

impl DeviceSync {
    /// Returns a point that completes when the device of `default_stream` has finished all the work
    /// that anyone has queued on it so far. It does not block.
    pub(crate) fn request<D: Driver>(
        self: &Arc<Self>,
        stream_table: &Arc<StreamTable<D>>,
        default_stream: &Sequencer<D>,
    ) -> Point {
        let workers = &default_stream.context.workers;
        let mut state = self.0.lock();
        let point = state.next.get_or_insert_with(|| Promise::new(workers, &[])).point();
        if mem::replace(&mut state.running, true) {
            return point;
        }
        drop(state);
        let this = self.clone();
        let device = default_stream.device;
        let driver = default_stream.context.driver.clone();
        let stream_table = stream_table.clone();
        // No tick gets this far. So this point settles only when the device is lost, and completes
        // only when the lost device has stopped.
        let unreachable = default_stream.timeline.point(Tick::MAX >> 1);
        workers.spawn(move || {
            while let Some(promise) = this.begin() {
                match driver.exporter().map_or(Ok(()), |it| it.synchronize(device)) {
                    Ok(()) => promise.finish(Ok(())),
                    Err(error) => {
                        // Nothing proves that the consumer has stopped. So the device counts as
                        // lost, and the blocks stay in quarantine for as long as the device's own
                        // do.
                        stream_table.lose(device, &error);
                        promise.follow(vec![unreachable.clone()]);
                    }
                }
            }
        });
        point
    }

    /// Takes the promise of the next synchronisation. If there is none, the worker must stop.
    fn begin(&self) -> Option<Promise> {
        let mut state = self.0.lock();
        state.running = state.next.is_some();
        state.next.take()
    }
}
