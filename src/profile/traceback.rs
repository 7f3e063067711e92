//! Capturing where in the user's program an array or executable was made.
//!
//! There are three sources. A stack that a language binding has supplied through [`with_stack`]
//! comes first. Without one, a native backtrace is taken if the client has those turned on.
//! Otherwise only the caller's file and line are kept, which costs one pointer.

use std::cell::Cell;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use ebbtide_profile::{Frame, Site, Stack};

use super::native::NativeStack;
use crate::Client;

// The stack of the innermost `with_stack` that this thread is in.
ebbtide_runtime_core::local!(SUPPLIED: Cell<Option<Arc<dyn Stack>>> = Cell::new(None));

/// Runs `body`. The arrays and executables that it makes on this thread count as made at `stack`.
///
/// This is for language bindings, whose users want to see their own source lines in profiles.
pub fn with_stack<R>(stack: Arc<dyn Stack>, body: impl FnOnce() -> R) -> R {
    /// Puts the outer stack back, even if `body` panics.
    struct Restore(Option<Arc<dyn Stack>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            let _ = SUPPLIED.try_with(|slot| slot.set(self.0.take()));
        }
    }
    let _restore = SUPPLIED.try_with(|slot| Restore(slot.replace(Some(stack))));
    body()
}

#[inline]
fn supplied() -> Option<Arc<dyn Stack>> {
    let copy = |slot: &Cell<Option<Arc<dyn Stack>>>| {
        slot.take().inspect(|stack| slot.set(Some(stack.clone())))
    };
    SUPPLIED.try_with(copy).ok()?
}

/// Where an array or executable was made: a Rust call site, a [backtrace](Client::set_backtraces)
/// or a binding's [`Stack`]. It displays as one frame a line, innermost first.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Traceback(pub(super) Site);

impl Traceback {
    /// Captures the place where the user's program called into the runtime.
    ///
    /// Every function between that place and this one must be `#[track_caller]`. A closure is not,
    /// so do not call this from one: the closure's own line would be recorded.
    #[inline]
    #[track_caller]
    pub(crate) fn capture(client: &Client) -> Self {
        Self::capture_with(client.backtraces())
    }

    /// Like [`capture`](Self::capture), for a call that has no client to say whether native
    /// `backtraces` are on.
    #[inline]
    #[track_caller]
    pub(crate) fn capture_with(backtraces: bool) -> Self {
        let caller = Location::caller();
        let stack = supplied().or_else(|| backtraces.then(|| NativeStack::capture(caller)));
        Self(stack.map_or(Site::from(caller), Site::from))
    }

    /// The frames, innermost first. For a backtrace this reads the program's debug information.
    pub fn frames(&self) -> Vec<Frame> {
        self.0.frames()
    }

    /// The stack that was given to [`with_stack`], if there was one and it is of type `S`.
    pub fn stack<S: Stack>(&self) -> Option<&S> {
        self.0.stack()
    }
}

impl fmt::Display for Traceback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.frames().iter().map(Frame::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl fmt::Debug for Traceback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Traceback").field(&self.frames()).finish()
    }
}
