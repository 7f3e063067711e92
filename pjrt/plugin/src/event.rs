//! Events, which are the facade's futures.

use ebbtide::{Future, Result};
use ebbtide_pjrt_sys::{self as sys, Api};
use ebbtide_runtime_core::error;

use crate::abi::{Args, Opaque, borrow};
use crate::error::to_handle;

/// The future of some work, or the reason why that work was refused.
pub(crate) struct Event(pub(crate) Result<Future>);

impl Opaque for sys::Event {
    type Object = Event;
}

impl Event {
    /// An event that has already succeeded.
    pub(crate) fn ready() -> Self {
        Self(Ok(Future::ready()))
    }

    fn is_ready(&self) -> bool {
        self.0.as_ref().map_or(true, Future::is_ready)
    }

    fn wait(&self) -> Result<()> {
        self.0.as_ref().map_err(Clone::clone)?.wait()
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
    match event.0.clone() {
        Ok(future) if future.is_ready() => call(future.wait()),
        Ok(future) => future.on_ready(call),
        Err(refusal) => call(Err(refusal)),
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
