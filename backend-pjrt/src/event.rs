//! A plugin's events, through which it reports the end of an upload, a copy or an execution.

use ebbtide_pjrt_sys::{self as sys, Handle};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::process::NativeCall;

use crate::api::{Api, call, from_user_arg, into_user_arg};

/// Owns a `PJRT_Event`. A null handle stands for work that has already succeeded.
pub(crate) struct Event {
    api: Api,
    handle: Handle<sys::Event>,
}

impl Event {
    /// # Safety
    /// `handle` must be null, or an event of `api` that the caller gives up.
    pub(crate) unsafe fn new(api: Api, handle: Handle<sys::Event>) -> Self {
        Self { api, handle }
    }

    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        let event = self.handle;
        // SAFETY: `self` owns the event, so it is alive.
        event.is_null()
            || unsafe { call!(self.api, Event_IsReady { event }) }.is_ok_and(|it| it.is_ready)
    }

    /// Blocks until the event happens, and returns its result. This wait cannot be interrupted, so
    /// use it only for an event that is ready, or whose work does not wait for other work.
    #[inline]
    pub(crate) fn wait(self) -> Result<()> {
        if self.handle.is_null() {
            return Ok(());
        }
        // SAFETY: `self` owns the event, so it is alive.
        unsafe { call!(self.api, Event_Await { event: self.handle }) }.map(drop)
    }

    /// Calls `action` with the event's result once it has happened. That may be on one of the
    /// plugin's threads, so `action` must neither block nor run user code.
    #[inline]
    pub(crate) fn then<F: FnOnce(Result<()>) + Send + 'static>(self, action: F) {
        if self.is_ready() {
            return action(self.wait());
        }
        let Self { api, handle: event } = self;
        let user_arg = into_user_arg((self, action));
        // SAFETY: `user_arg` keeps the event alive until the callback runs. A plugin that refuses
        // the callback never calls it, so in that case `user_arg` can be taken back here.
        unsafe {
            let callback: Option<sys::Event_OnReadyCallback> = Some(on_ready::<F>);
            if call!(api, Event_OnReady { event, callback, user_arg }).is_err() {
                let (event, action) = from_user_arg::<(Event, F)>(user_arg);
                action(event.wait());
            }
        }
    }
}

/// The callback behind [`Event::then`].
///
/// # Safety
/// The plugin must call it only once, with the `user_arg` that `then` made, and give up `error`.
unsafe extern "C" fn on_ready<F: FnOnce(Result<()>)>(error: Handle<sys::Error>, user_arg: Handle) {
    // SAFETY: `then` made `user_arg` from this pair, and this is the only call.
    let (event, action) = unsafe { from_user_arg::<(Event, F)>(user_arg) };
    // Once the process is exiting, the plugin's exit handlers may have destroyed its state.
    let Ok(_call) = NativeCall::begin() else { return std::mem::forget((event, action)) };
    // SAFETY: the plugin gives the error to its callback.
    let result = unsafe { event.api.check(error) };
    // The event must go first, because the action may drop the last reference to the client.
    drop(event);
    action(result);
}

/// Calls `action` once all `events` have happened. It gets the first failure that was found,
/// starting with `so_far`.
pub(crate) fn after_all(
    mut events: Vec<Event>,
    mut so_far: Result<()>,
    action: Box<dyn FnOnce(Result<()>) + Send>,
) {
    while let Some(event) = events.pop() {
        if !event.is_ready() {
            return event.then(move |result| after_all(events, so_far.and(result), action));
        }
        so_far = so_far.and(event.wait());
    }
    action(so_far);
}

impl Drop for Event {
    #[inline]
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: `self` owns the event, and this is its last use.
            let _ = unsafe { call!(self.api, Event_Destroy { event: self.handle }) };
        }
    }
}
