//! What a program that links the plugin can add to it, and the call sites that profiles show.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, OnceLock};

use ebbtide::{Client, ClientBuilder, Frame, Result, Stack};
use ebbtide_runtime_core::error;

/// The ways in which a program that links the plugin, such as a language binding, takes part in its
/// work. Any thread may call these methods.
pub trait Hooks: Send + Sync + 'static {
    /// Starts a client that the host has asked for. `builder` has the host's options. A program can
    /// keep a clone of the result, to profile the host's arrays.
    fn build(&self, builder: ClientBuilder) -> Result<Client> {
        builder.build()
    }

    /// The call stack of this thread, to which the buffers that the host is making are charged.
    fn stack(&self) -> Option<Arc<dyn Stack>> {
        None
    }

    /// Runs `callback`, which calls one of the host's send or receive callbacks on a thread of the
    /// runtime. If it is not run, as when an interpreter has begun to exit, the execution fails.
    fn call_host(&self, callback: &mut dyn FnMut()) {
        callback();
    }

    /// Runs `body`, which may wait for one of the host's callbacks, within a call that hosts take
    /// for quick. A lock that those callbacks need must not be held meanwhile.
    fn blocking(&self, body: &mut (dyn FnMut() + Send)) {
        body();
    }
}

struct NoHooks;

impl Hooks for NoHooks {}

static HOOKS: OnceLock<Box<dyn Hooks>> = OnceLock::new();

/// Sets the hooks for the rest of the process. A second call fails.
pub fn set_hooks(hooks: impl Hooks) -> Result<()> {
    let set = HOOKS.set(Box::new(hooks));
    set.map_err(|_| error!(InvalidSetting, "the PJRT plugin has its hooks already"))
}

pub(crate) fn hooks() -> &'static dyn Hooks {
    HOOKS.get().map_or(&NoHooks, |hooks| &**hooks)
}

/// Runs `body` through [`Hooks::blocking`].
pub(crate) fn blocking<R: Send>(mut body: impl FnMut() -> Result<R> + Send) -> Result<R> {
    let mut result = None;
    hooks().blocking(&mut || result = Some(body()));
    result.unwrap_or_else(|| Err(error!(Cancelled, "the host's hooks did not let the call wait")))
}

/// A call of a module or of a transfer, as the innermost frame of its caller's stack.
struct Call {
    name: Arc<str>,
    caller: Option<Arc<dyn Stack>>,
    key: u64,
}

impl Stack for Call {
    fn key(&self) -> u64 {
        self.key
    }

    fn frames(&self) -> Vec<Frame> {
        let mut frames = self.caller.as_ref().map(|it| it.frames()).unwrap_or_default();
        // Reports name a site by its innermost frame, so that has the caller's line too.
        let mut own = frames.first().cloned().unwrap_or_default();
        own.function_name = self.name.to_string();
        frames.insert(0, own);
        frames
    }
}

/// Runs `body`, and charges the memory that it takes to a call of `name` by the host's caller.
pub(crate) fn charged_to<R>(name: impl Into<Arc<str>>, body: impl FnOnce() -> R) -> R {
    let name = name.into();
    let caller = hooks().stack();
    let parts = (&name, caller.as_ref().map(|it| it.key()));
    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(parts);
    ebbtide::with_stack(Arc::new(Call { name, caller, key }), body)
}
