//! Waiting for other code's work: a consumer may release an export while its own kernels still run.

use std::mem;
use std::sync::Arc;

use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Point, Promise, Tick};

use crate::sequencer::{Sequencer, StreamTable};

/// A device's synchronisations. One runs at a time, and all who come meanwhile share the next.
pub(crate) struct DeviceSync(Mutex<SyncState>);

#[derive(Default)]
struct SyncState {
    running: bool,
    next: Option<Promise>,
}

impl Default for DeviceSync {
    fn default() -> Self {
        Self(Mutex::new(Rank::Leaf, SyncState::default()))
    }
}

impl DeviceSync {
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
        let unreachable = default_stream.timeline.point(Tick::MAX >> 1);
        workers.spawn(move || {
            while let Some(promise) = this.begin() {
                match driver.exporter().map_or(Ok(()), |it| it.synchronize(device)) {
                    Ok(()) => promise.finish(Ok(())),
                    Err(error) => {
                        stream_table.lose(device, &error);
                        promise.follow(vec![unreachable.clone()]);
                    }
                }
            }
        });
        point
    }

    fn begin(&self) -> Option<Promise> {
        let mut state = self.0.lock();
        state.running = state.next.is_some();
        state.next.take()
    }
}
