//! Hands one execution to the plugin, once the order lets it start, and follows it to its end.

use std::sync::Arc;

use ebbtide_pjrt_sys::{self as sys, Handle};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::process::NativeCall;
use smallvec::{SmallVec, smallvec};

use crate::api::call;
use crate::callbacks::ExecutionCallbacks;
use crate::event::{Event, after_all};
use crate::order::IssuedWork;
use crate::plugin_executable::SharedExecutable;
use crate::storage::Storage;

pub(crate) type Storages = SmallVec<[Arc<Storage>; 4]>;
/// A list with one entry for each device of an execution. With one device it allocates nothing.
pub(crate) type PerDevice<T> = SmallVec<[T; 1]>;
type BufferHandles = SmallVec<[Handle<sys::Buffer>; 8]>;

/// One execution of a loaded module. Its lists hold the first device's values, then the second
/// device's, and so on.
pub(crate) struct Execution {
    pub(crate) loaded: SharedExecutable,
    pub(crate) device_count: usize,
    pub(crate) inputs: Storages,
    /// The inputs that the plugin takes over.
    pub(crate) donated: Storages,
    /// These are empty until the plugin has been called, and then hold the buffers that it
    /// returned.
    pub(crate) outputs: Storages,
}

impl Execution {
    /// Starts the execution, and finishes `work` when it has ended on all its devices.
    #[inline]
    pub(crate) fn send(self, mut work: IssuedWork, callbacks: Option<ExecutionCallbacks>) {
        let started =
            NativeCall::begin().and_then(|call| Ok((call, self.call_plugin(callbacks.as_ref())?)));
        let (_call, mut events) = match started {
            Ok(started) => started,
            Err(error) => return work.finish(final_result(callbacks, Err(error))),
        };
        let Self { loaded, inputs, donated, outputs, .. } = self;
        // A plugin may call a view's deleter while its device still reads the view. So the owners
        // of aliased memory are kept here until the execution has ended.
        let owners: Vec<_> = inputs.iter().filter_map(|input| input.alias.clone()).collect();
        drop((inputs, donated, outputs));
        // With callbacks, the work counts as sent only when it ends. See Note [Sent and done].
        if callbacks.is_none() {
            work.mark_sent();
        }
        let finish = move |result: Result<()>| {
            work.finish(final_result(callbacks, result));
            drop((loaded, owners));
        };
        match self.device_count {
            1 => events.remove(0).then(finish),
            _ => after_all(events.into_vec(), Ok(()), Box::new(finish)),
        }
    }

    /// Calls the plugin and stores the output buffers. It returns each device's event.
    #[inline]
    fn call_plugin(&self, callbacks: Option<&ExecutionCallbacks>) -> Result<PerDevice<Event>> {
        let api = self.loaded.session.api;
        let num_devices = self.device_count;
        // The order has checked that no export is alive, but an earlier one may have left its
        // external reference. The plugin would refuse to take over a buffer that has one.
        self.donated.iter().for_each(|input| input.unfix_address());
        let mut arguments = BufferHandles::new();
        self.inputs.iter().try_for_each(|input| input.handle().map(|it| arguments.push(it)))?;
        let mut results: BufferHandles = smallvec![Handle::NULL; self.outputs.len()];
        let mut events: PerDevice<_> = smallvec![Handle::NULL; num_devices];
        let num_args = arguments.len() / num_devices;
        let num_outputs = results.len() / num_devices;
        let first_argument = arguments.as_ptr();
        let first_result = results.as_mut_ptr();
        let argument_lists: PerDevice<_> =
            (0..num_devices).map(|at| first_argument.wrapping_add(at * num_args)).collect();
        let output_lists: PerDevice<_> =
            (0..num_devices).map(|at| first_result.wrapping_add(at * num_outputs)).collect();
        let mut options = sys::ExecuteOptions::new();
        callbacks.inspect(|callbacks| callbacks.attach(&mut options));
        // SAFETY: the buffers have the parameters' types and devices, the lists have the lengths
        // that the executable expects, and `send` keeps the callbacks until the execution ends. The
        // plugin gives this call the events and the results, which have the outputs' types and
        // memories.
        unsafe {
            call!(
                api,
                LoadedExecutable_Execute {
                    executable: self.loaded.handle,
                    options: &raw mut options,
                    argument_lists: argument_lists.as_ptr(),
                    num_devices,
                    num_args,
                    output_lists: output_lists.as_ptr(),
                    device_complete_events: events.as_mut_ptr(),
                }
            )?;
            self.outputs.iter().zip(results).for_each(|(output, buffer)| output.replace(buffer));
            Ok(events.into_iter().map(|event| Event::new(api, event)).collect())
        }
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
