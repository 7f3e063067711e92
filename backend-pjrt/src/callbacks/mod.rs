//! Host callbacks: functions of the user's that a running module calls.
//!
//! A module reaches one in either of two ways: by a custom call that gives the callback's index
//! ([`custom_call`]), or by sending and receiving values on numbered channels ([`channels`]). Both
//! arrive on a thread that is inside the plugin, which only copies the values and waits. A worker
//! runs the user's function ([`runner`]).

mod channels;
pub(crate) mod custom_call;
mod layouts;
mod runner;

use std::sync::Arc;

use ebbtide_pjrt_sys::{self as sys, Handle};
use ebbtide_runtime_core::{
    CallbackRole, Error, HostCallback, Offloaded, Point, Result, ensure, error,
};

use self::channels::Channels;
use self::custom_call::ExecuteContext;
pub(crate) use self::layouts::Layouts;
use self::runner::CallbackRunner;
pub(crate) use self::runner::{ModuleCallbacks, SharedCallbacks};
use crate::locks::{Mutex, Rank};
use crate::module::Requirements;
use crate::session::Session;

/// Checks that the plugin can serve `callbacks`, and that they include every one that a module
/// needs.
pub(crate) fn check(
    callbacks: &[HostCallback],
    requirements: &Requirements,
    session: &Session,
) -> Result<()> {
    let mut sent = Vec::new();
    let mut received = Vec::new();
    for (index, callback) in callbacks.iter().enumerate() {
        match callback.role() {
            CallbackRole::Indexed => {
                let name = &session.info.name;
                ensure!(
                    name == "cpu",
                    Unsupported,
                    "on {name}, callbacks work only through send and recv"
                );
                session.library.ffi.as_ref().map_err(Error::clone)?;
            }
            CallbackRole::SendRecv { sends, recvs } => {
                sent.extend(sends.iter().map(|it| u64::from(it.0)));
                received.extend(recvs.iter().map(|it| u64::from(it.0)));
            }
            _ => {
                return Err(error!(
                    Unsupported,
                    "callback {index} has a role that PJRT does not know"
                ));
            }
        }
    }
    for &index in &requirements.callback_indices {
        ensure!(
            callbacks.get(index).is_some_and(|it| *it.role() == CallbackRole::Indexed),
            InvalidArgument,
            "the module calls host callback {index}, which is not among the {} that it is loaded with",
            callbacks.len()
        );
    }
    for (verb, mut given, needed) in [
        ("sends", sent, &requirements.send_channels),
        ("receives", received, &requirements.recv_channels),
    ] {
        given.sort_unstable();
        if let Some([channel, _]) = given.array_windows().find(|[a, b]| a == b) {
            return Err(error!(
                InvalidArgument,
                "channel {channel} is given twice for what the module {verb}"
            ));
        }
        if let Some(channel) = needed.iter().find(|it| !given.contains(it)) {
            return Err(error!(
                InvalidArgument,
                "the module {verb} on channel {channel}, which no callback has"
            ));
        }
    }
    Ok(())
}

/// All that the plugin needs to reach the callbacks of one execution, which it must outlive.
///
/// The execution may end on one of the plugin's threads, so a worker drops the contents.
pub(crate) struct ExecutionCallbacks(Offloaded<Box<EntryPoints>>);

struct EntryPoints {
    /// Leads custom calls to the runner. It is `None` if no callback is found by its index.
    context: Option<ExecuteContext>,
    /// Leads sends and receives to the runner.
    channels: Channels,
    runner: Arc<CallbackRunner>,
}

impl ExecutionCallbacks {
    /// The parameters become the fields of a [`CallbackRunner`], and are described there.
    pub(crate) fn new(
        session: &Arc<Session>,
        callbacks: SharedCallbacks,
        task: Point,
        devices: Vec<usize>,
        partitions: usize,
    ) -> Result<Self> {
        let indexed = callbacks.all.iter().any(|it| *it.role() == CallbackRole::Indexed);
        let runner = Arc::new(CallbackRunner {
            session: session.clone(),
            callbacks,
            task,
            devices,
            partitions,
            failure: Mutex::new(Rank::Leaf, None),
        });
        let context = indexed.then(|| ExecuteContext::new(&runner)).transpose()?;
        let entry_points = EntryPoints { context, channels: Channels::new(&runner), runner };
        Ok(Self(Offloaded::new(Box::new(entry_points), &session.workers)))
    }

    /// Makes the options of the execution point to these callbacks.
    pub(crate) fn attach(&self, options: &mut sys::ExecuteOptions) {
        options.context = self.0.context.as_ref().map_or(Handle::NULL, ExecuteContext::handle);
        self.0.channels.attach(options);
    }

    /// Returns the result of the execution, which has ended: the first failure of a callback if
    /// there was one, and otherwise the plugin's `result`.
    pub(crate) fn end(self, result: Result<()>) -> Result<()> {
        let failure = self.0.runner.failure.lock().take();
        failure.map_or(result, Err)
    }
}
