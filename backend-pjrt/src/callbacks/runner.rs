//! Runs the user's callbacks for one execution, whichever way the module reaches them.

use std::sync::Arc;

use ebbtide_runtime_core::{
    Call, Error, HostArray, HostCallback, Offloaded, Point, Promise, Result, ValueType,
};

use super::layouts::Layouts;
use crate::locks::{Mutex, Rank};
use crate::session::Session;

/// The callbacks that a module was loaded with.
pub(crate) struct ModuleCallbacks {
    pub(crate) all: Vec<HostCallback>,
    pub(crate) layouts: Layouts,
}

/// A module's callbacks, which its executions share. Dropping them runs user code, so a worker does
/// that.
pub(crate) type SharedCallbacks = Arc<Offloaded<ModuleCallbacks>>;

/// Runs the callbacks of one execution, and remembers the first failure.
pub(super) struct CallbackRunner {
    pub(super) session: Arc<Session>,
    pub(super) callbacks: SharedCallbacks,
    /// The point that cannot complete while a callback runs. A callback that waits for anything
    /// behind this point gets `WouldDeadlock`.
    pub(super) task: Point,
    /// The execution's devices: every partition of the first replica, then of the second, and so
    /// on.
    pub(super) devices: Vec<usize>,
    pub(super) partitions: usize,
    /// The error is kept here because a plugin passes on at most its text, and not its kind or
    /// source.
    pub(super) failure: Mutex<Option<Error>>,
}

impl CallbackRunner {
    /// Runs callback number `index` on a worker, for the device at `position` in `devices`. It
    /// blocks until the callback has returned results of the `expected` types, or has failed.
    pub(super) fn invoke(
        &self,
        index: usize,
        position: usize,
        operands: Vec<Option<HostArray>>,
        expected: Vec<ValueType>,
    ) -> Result<Vec<HostArray>> {
        let mut call = Call::default();
        call.replica = position / self.partitions;
        call.partition = position % self.partitions;
        call.operands = operands;
        let promise = Promise::new(&self.session.workers, &[]);
        let results = Arc::new(Mutex::new(Rank::Leaf, Vec::new()));
        let ended = promise.future();
        let slot = results.clone();
        let callbacks = self.callbacks.clone();
        let task = self.task.clone();
        self.session.workers.spawn(move || {
            let result = task.run_callback(|| {
                let callback = callbacks
                    .all
                    .get(index)
                    .ok_or_else(|| format!("there is no callback {index}"))?;
                let returned = callback.invoke(call, &expected)?;
                *slot.lock() = returned;
                Ok(())
            });
            drop(callbacks);
            promise.finish(result);
        });
        self.note_failure(ended.wait()).map(|()| std::mem::take(&mut *results.lock()))
    }

    /// Passes `result` on. If it is the first error, it also becomes the execution's failure.
    pub(super) fn note_failure<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| _ = self.failure.lock().get_or_insert_with(|| error.clone()))
    }
}
