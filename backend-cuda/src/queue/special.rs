//! The two less usual ways to submit a tick: a command that is timed, and a library call.

use std::sync::Arc;

use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::Command;
use ebbtide_runtime_core::{Result, Tick, error};

use super::clock::Readings;
use super::{Batch, CudaQueue, NativeStream};
use crate::platform::CudaDriver;

impl NativeStream {
    /// Queues the next of a command's `readings`. If the driver refuses, the readings are given up,
    /// and the command goes on untimed. A sticky error shows again when its event is recorded.
    ///
    /// # Safety
    /// The context must be current, and a command must be being submitted.
    unsafe fn read_clock(&self, readings: &mut Option<Readings>) {
        // SAFETY: the stream lives while it has a tick to report, and its context is current.
        readings.take_if(|it| unsafe { it.take(self.stream.0) }.is_err());
    }
}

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
        native.check_not_captured()?;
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
        // SAFETY: the context is current, and our caller owes the same promises for `waits`.
        unsafe { native.enqueue(waits, Command::Barrier).and_then(|_| readings.take(stream.0)) }
            .map_err(|cause| native.refused(Command::Barrier, cause))?;
        let mut readings = Some(readings);
        let enqueue_part = |part: Command<'_, CudaDriver>| {
            // SAFETY: the context is current, and a part's regions lie within the command's.
            unsafe { native.enqueue_without_graph(part).map(|()| native.read_clock(&mut readings)) }
        };
        command.try_for_each_part(enqueue_part).map_err(|cause| native.refused(command, cause))?;
        self.add_to_batch(tick, command, readings)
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
        let native @ NativeStream { device, stream, .. } = self.0.hardware();
        device.check_alive()?;
        native.check_not_captured()?;
        // A call that cannot be timed is still made.
        let mut readings = timestamps.and_then(|it| Readings::new(device, 1, it).ok());
        // The function may make any kind of call, such as one that allocates.
        let _entered = device.enter()?;
        // The function may capture the stream for a while, so earlier commands get their event now.
        self.0.flush(tick);
        // SAFETY: the context is current.
        unsafe { native.read_clock(&mut readings) };
        // What a function queued before it failed cannot be taken back, so the tick follows the
        // stream's work in either case.
        let has_succeeded = enqueue(stream.number());
        // SAFETY: the context is still current, and this is the thread that ran the function.
        let was_capturing = unsafe { native.discard_capture() };
        if was_capturing && has_succeeded {
            *native.queued_part.lock() = Some(Batch::default());
            return Err(error!(
                Unavailable,
                "a library call left a capture of its stream open, so the work in that has not run; \
                 end the capture before the function returns"
            ));
        }
        // SAFETY: the context is still current.
        unsafe { native.read_clock(&mut readings) };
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
        self.flush_if_shared(tick);
        Ok(())
    }
}
