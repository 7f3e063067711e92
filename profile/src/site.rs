//! Places in the user's program. Profiles group memory by the [`Site`] at which it was allocated.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use std::sync::Arc;

use ebbtide_runtime_core::sync::assert_unlocked;

/// One call in a call stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The function's name. It is empty if unknown, as for a Rust call site.
    pub function_name: String,
    /// The source file. It is empty if unknown.
    pub file_name: String,
    /// The line, counted from 1, or 0 if unknown.
    pub line_num: u32,
}

impl Frame {
    /// A call at that line of that file, within that function.
    pub fn new(file_name: String, function_name: String, line_num: u32) -> Self {
        Self { function_name, file_name, line_num }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.function_name, &*self.file_name) {
            ("", "") => f.write_str("(unknown)"),
            (function, "") => f.write_str(function),
            ("", file) => write!(f, "{file}:{}", self.line_num),
            (function, file) => write!(f, "{function} ({file}:{})", self.line_num),
        }
    }
}

/// A captured call stack whose frames are looked up only when they are needed. A language binding
/// implements it for its interpreter's stacks, and passes those to `ebbtide::with_stack`.
///
/// Its methods and its destructor may run on any thread, but never under a lock of the runtime.
pub trait Stack: Any + Send + Sync {
    /// A good hash of the frames. It is asked for often, so compute it once. Two stacks that are
    /// alive together and have equal keys count as the same stack.
    fn key(&self) -> u64;

    /// The frames, innermost first. This may be slow: it is called only to write a profile, a
    /// report or an out-of-memory error, and when the program asks for a traceback's frames. An
    /// error may be written on one of the runtime's own threads.
    fn frames(&self) -> Vec<Frame>;
}

/// The place in a program at which something was made: one line of Rust source, or a whole
/// [`Stack`]. Make one with `From`. Cloning it allocates nothing.
#[derive(Clone)]
pub struct Site(Origin);

#[derive(Clone)]
enum Origin {
    Caller(&'static Location<'static>),
    Stack(Arc<dyn Stack>),
}

impl From<&'static Location<'static>> for Site {
    #[inline]
    fn from(caller: &'static Location<'static>) -> Self {
        Self(Origin::Caller(caller))
    }
}

impl From<Arc<dyn Stack>> for Site {
    #[inline]
    fn from(stack: Arc<dyn Stack>) -> Self {
        Self(Origin::Stack(stack))
    }
}

impl Site {
    /// The frames, innermost first. A line of Rust source has one frame, with no function name.
    pub fn frames(&self) -> Vec<Frame> {
        assert_unlocked();
        match &self.0 {
            Origin::Caller(caller) => {
                vec![Frame::new(caller.file().to_owned(), String::new(), caller.line())]
            }
            Origin::Stack(stack) => stack.frames(),
        }
    }

    /// The stack that this site was made from, if it was made from one of type `S`.
    pub fn stack<S: Stack>(&self) -> Option<&S> {
        let Origin::Stack(stack) = &self.0 else { return None };
        (&**stack as &dyn Any).downcast_ref()
    }
}

/// Two calls on one line of Rust source are the same site. Stacks are compared by [`Stack::key`].
impl PartialEq for Site {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Origin::Caller(a), Origin::Caller(b)) => a.line() == b.line() && a.file() == b.file(),
            (Origin::Stack(a), Origin::Stack(b)) => a.key() == b.key(),
            _ => false,
        }
    }
}

impl Eq for Site {}

impl Hash for Site {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(match &self.0 {
            Origin::Caller(caller) => caller.line().into(),
            Origin::Stack(stack) => stack.key(),
        });
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Site").field(&self.frames()).finish()
    }
}
