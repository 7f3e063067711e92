//! Events, which are the facade's futures.

use ebbtide::{Future, Result};
use ebbtide_pjrt_sys::{self as sys, Api};
use ebbtide_runtime_core::error;

use crate::abi::{Args, Opaque, borrow};
use crate::callbacks::CallbackGate;
use crate::error::to_handle;

/// The future of some work, or the reason why that work was refused.
#[derive(Clone)]
pub(crate) struct Event {
    future: Result<Future>,
    /// If the work is an execution, the host frees its callbacks when it hears of this event.
    callbacks: Option<CallbackGate>,
    /// Whether the host hears only that the work has ended, and not how.
    hides_failure: bool,
}

impl Opaque for sys::Event {
    type Object = Event;
}

impl Event {
    pub(crate) fn new(future: Result<Future>) -> Self {
        Self { future, callbacks: None, hides_failure: false }
    }

    /// An event that succeeds when `future` has ended in any way.
    pub(crate) fn after(future: Result<Future>) -> Self {
        Self { hides_failure: true, ..Self::new(future) }
    }

    /// An event that has already succeeded.
    pub(crate) fn ready() -> Self {
        Self::new(Ok(Future::ready()))
    }

    /// The end of an execution whose callbacks go through `callbacks`.
    pub(crate) fn of_execution(end: Future, callbacks: Option<CallbackGate>) -> Self {
        Self { callbacks, ..Self::new(Ok(end)) }
    }

    fn is_ready(&self) -> bool {
        let is_ready = self.future.as_ref().map_or(true, Future::is_ready);
        is_ready && self.callbacks.as_ref().is_none_or(CallbackGate::try_close)
    }

    fn wait(&self) -> Result<()> {
        self.settle(self.future.as_ref().map_err(Clone::clone)?.wait())
    }

    /// Returns the work's `result` once the host may hear of it.
    fn settle(&self, result: Result<()>) -> Result<()> {
        // A wait can fail while the work goes on, as one that would deadlock does.
        if self.future.as_ref().is_ok_and(Future::is_ready) {
            self.callbacks.iter().for_each(CallbackGate::close);
            if self.hides_failure {
                return Ok(());
            }
        }
        result
    }
}

fn on_ready(args: Args<sys::Event_OnReady>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    let event = unsafe { borrow(input!(args.event)) }?;
    // SAFETY: the field is an input.
    let callback = unsafe { input!(args.callback) };
    let callback = callback.ok_or_else(|| error!(InvalidArgument, "the callback is null"))?;
    // SAFETY: the field is an input.
    let user_arg = unsafe { input!(args.user_arg) };
    // SAFETY: the host lets any thread call its callback once, with an error that it then owns.
    let call = move |result| unsafe { callback(to_handle(result), user_arg) };
    // The callback may destroy the event, so nothing that is borrowed from that is used afterwards.
    let event = event.clone();
    match event.future.clone() {
        Ok(future) if !event.is_ready() => {
            future.on_ready(move |result| call(event.settle(result)))
        }
        _ => call(event.wait()),
    }
    Ok(())
}

pub(crate) fn register(api: &mut Api) {
    destructors! { api: Event_Destroy(event) }
    getters! { api: Event_IsReady(event) { is_ready: event.is_ready() } }
    functions! { api:
        // SAFETY: the handle is an input, and is alive.
        Event_Await => |args| unsafe { borrow(input!(args.event)) }?.wait(),
        // SAFETY: the handle is an input, and is alive.
        Event_Error => |args| unsafe { borrow(input!(args.event)) }?.wait(),
        Event_OnReady => on_ready,
    }
}
