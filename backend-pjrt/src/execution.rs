//! Hands one execution to the plugin, once the order lets it start, and follows it to its end.

use std::sync::Arc;

use ebbtide_pjrt_sys::{self as sys, Handle};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::process::NativeCall;
use smallvec::SmallVec;

use crate::api::call;
use crate::callbacks::ExecutionCallbacks;
use crate::event::{Event, after_all};
use crate::order::IssuedWork;
use crate::plugin_executable::SharedExecutable;
use crate::storage::Storage;

pub(crate) type Storages = SmallVec<[Arc<Storage>; 4]>;
/// A list with one entry for each device of an execution. With one device it allocates nothing.
pub(crate) type PerDevice<T> = SmallVec<[T; 1]>;
pub(crate) type BufferHandles = SmallVec<[Handle<sys::Buffer>; 8]>;

/// One execution of a loaded module. Its lists hold the first device's values, then the second
/// device's, and so on.
pub(crate) struct Execution<'a> {
    pub(crate) loaded: &'a SharedExecutable,
    pub(crate) device_count: usize,
    pub(crate) inputs: Storages,
}

impl Execution<'_> {
    /// Starts the execution, and finishes `work` when it has ended on all its devices.
    ///
    /// If the plugin accepts it, `store` gets the `output_count` buffers that it makes, which have
    /// the outputs' types and memories. That happens before the work counts as sent.
    #[inline(always)]
    pub(crate) fn send(
        self,
        mut work: IssuedWork,
        callbacks: Option<ExecutionCallbacks>,
        output_count: usize,
        store: impl FnOnce(&[Handle<sys::Buffer>]),
    ) {
        let mut results = BufferHandles::new();
        results.resize(output_count, Handle::NULL);
        let mut events = PerDevice::new();
        events.resize(self.device_count, Handle::NULL);
        let started = NativeCall::begin().and_then(|call| {
            self.call_plugin(callbacks.as_ref(), &mut results, &mut events).map(|()| call)
        });
        let _call = match started {
            Ok(call) => call,
            Err(error) => return work.finish(final_result(callbacks, Err(error))),
        };
        store(&results);
        // With callbacks, the work counts as sent only when it ends. See Note [Sent and done].
        if callbacks.is_none() {
            work.mark_sent();
        }
        let api = self.loaded.session.api;
        // SAFETY: the plugin has given these events to this call, and each is taken once.
        let own = |&event: &Handle<sys::Event>| unsafe { Event::new(api, event) };
        let first = own(&events[0]);
        // A plugin may have run a small module during the call, and then nothing needs to be kept.
        if self.device_count == 1 && first.is_ready() {
            drop(self);
            return work.finish(final_result(callbacks, first.wait()));
        }
        let events = [first].into_iter().chain(events[1..].iter().map(own)).collect();
        self.follow(events, work, callbacks);
    }

    /// Finishes `work` once `events` have happened.
    #[inline(never)]
    fn follow(self, events: Vec<Event>, work: IssuedWork, callbacks: Option<ExecutionCallbacks>) {
        // A plugin may call a view's deleter while its device still reads the view. So the owners
        // of aliased memory are kept here until the execution has ended.
        let owners: Vec<_> = self.inputs.iter().filter_map(|input| input.alias.clone()).collect();
        let loaded = self.loaded.clone();
        drop(self);
        let finish = move |result: Result<()>| {
            work.finish(final_result(callbacks, result));
            drop((loaded, owners));
        };
        after_all(events, Ok(()), Box::new(finish));
    }

    /// Calls the plugin, which fills `results`, and `events` with one for each device.
    #[inline(always)]
    fn call_plugin(
        &self,
        callbacks: Option<&ExecutionCallbacks>,
        results: &mut [Handle<sys::Buffer>],
        events: &mut [Handle<sys::Event>],
    ) -> Result<()> {
        let num_devices = self.device_count;
        let mut arguments = BufferHandles::new();
        self.inputs.iter().try_for_each(|input| input.handle().map(|it| arguments.push(it)))?;
        let num_args = arguments.len() / num_devices;
        let num_outputs = results.len() / num_devices;
        let first_result = results.as_mut_ptr();
        let mut argument_lists = PerDevice::new();
        let mut output_lists = PerDevice::new();
        for device in 0..num_devices {
            argument_lists.push(arguments.as_ptr().wrapping_add(device * num_args));
            output_lists.push(first_result.wrapping_add(device * num_outputs));
        }
        let mut options = sys::ExecuteOptions::new();
        callbacks.inspect(|callbacks| callbacks.attach(&mut options));
        // SAFETY: the buffers have the parameters' types and devices, the lists have the lengths
        // that the executable expects, and `send` keeps the callbacks until the execution ends.
        unsafe {
            call!(
                self.loaded.session.api,
                LoadedExecutable_Execute {
                    executable: self.loaded.handle,
                    options: &raw mut options,
                    argument_lists: argument_lists.as_ptr(),
                    num_devices,
                    num_args,
                    output_lists: output_lists.as_ptr(),
                    device_complete_events: events.as_mut_ptr(),
                }
            )
        }
        .map(drop)
    }
}

/// The result of an execution: a callback's failure if there was one, and otherwise the plugin's.
#[inline]
fn final_result(callbacks: Option<ExecutionCallbacks>, result: Result<()>) -> Result<()> {
    match callbacks {
        Some(callbacks) => callbacks.end(result),
        None => result,
    }
}
