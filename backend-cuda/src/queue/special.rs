//! The two less usual ways to submit a tick: a command that is timed, and a library call.

use std::sync::Arc;

use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::Command;
use ebbtide_runtime_core::{ErrorKind, Result, Tick};

use super::clock::Readings;
use super::{CudaQueue, NativeStream};
use crate::platform::CudaDriver;

impl CudaQueue {
    /// Queues `command` part by part, with an event before, between and after the parts. A replay
    /// therefore does not run as a CUDA graph.
    ///
    /// # Safety
    /// The caller owes what the caller of `Queue::submit` does.
    pub(super) unsafe fn enqueue_timed(
        &self,
        tick: Tick,
        waits: &[(&Self, Tick)],
        command: Command<'_, CudaDriver>,
        timestamps: &Arc<Timestamps>,
    ) -> Result<()> {
        let native @ NativeStream { device, stream, .. } = self.0.hardware();
        device.check_alive()?;
        let mut parts = 0;
        command.try_for_each_part(|_| {
            parts += 1;
            Ok(())
        })?;
        let mut readings = Readings::new(device, parts, timestamps)?;
        let _entered = device.enter_to_queue()?;
        if !waits.is_empty() {
            // Earlier commands must not share an event with this one, and so with its waits.
            self.0.flush(tick);
        }
        let mut has_queued_work = false;
        // SAFETY: the context is current, and our caller owes the same promises for `waits` and
        // `command`. A part's regions lie within the command's.
        let queued = unsafe {
            (native.enqueue(waits, Command::Barrier))
                .and_then(|_| readings.take(stream.0))
                .and_then(|()| {
                    command.try_for_each_part(|part| {
                        native.enqueue_without_graph(part)?;
                        has_queued_work = true;
                        readings.take(stream.0)
                    })
                })
        };
        // To the engine, any error but a lost device means that nothing was queued. Where that is
        // untrue, the device has to be given up.
        queued.map_err(|cause| match has_queued_work || cause.kind() == ErrorKind::DeviceLost {
            true => device.lose(cause),
            false => cause,
        })?;
        self.add_to_batch(tick, command, Some(readings))
    }

    /// Calls `enqueue` with the stream, and ends `tick` after whatever it has queued there.
    ///
    /// # Safety
    /// The caller owes what the caller of `Queue::submit_library_call` does.
    pub(super) unsafe fn enqueue_library_call(
        &self,
        tick: Tick,
        timestamps: Option<&Arc<Timestamps>>,
        enqueue: &mut dyn FnMut(u64) -> bool,
    ) -> Result<()> {
        let NativeStream { device, stream, .. } = self.0.hardware();
        device.check_alive()?;
        // A call that cannot be timed is still made.
        let mut readings = timestamps.and_then(|it| Readings::new(device, 1, it).ok());
        // The function may make any kind of call, such as one that allocates.
        let _entered = device.enter()?;
        let mut read_clock = || {
            // SAFETY: the stream lives while it has a tick to report, and its context is current.
            let taken = readings.as_mut().map_or(Ok(()), |it| unsafe { it.take(stream.0) });
            taken.map_err(|cause| device.lose(cause))
        };
        read_clock()?;
        // What a function queued before it failed cannot be taken back, so the tick follows the
        // stream's work in either case.
        enqueue(stream.number());
        read_clock()?;
        self.add_to_batch(tick, Command::Barrier, readings)
    }

    /// Adds a tick whose work is on the stream already to the open batch. This fails only once the
    /// device is lost.
    fn add_to_batch(
        &self,
        tick: Tick,
        command: Command<'_, CudaDriver>,
        mut readings: Option<Readings>,
    ) -> Result<()> {
        // The readings are only borrowed, so that after an error they are destroyed under no lock.
        self.0.record(tick, false, |batch, ()| {
            batch.keep_code_of(command);
            batch.readings.extend(readings.take());
            Ok(())
        })?;
        if self.0.hardware().adopted {
            // The stream's owner may destroy the stream as soon as the command has run.
            self.0.flush(tick);
        }
        Ok(())
    }
}
