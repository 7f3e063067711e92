//! Recording the Python stack at which an array or executable is made, for `traceback`, for
//! profiles and for out-of-memory errors.
//!
//! Every new array pays for this, so a capture does little. It keeps each frame's code object and
//! instruction offset. It keeps no frame, and so keeps no variable alive. Names and line numbers
//! are looked up only when somebody asks for them.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::{mem, ptr};

use ebbtide::Frame;
use ebbtide_refmgr::{RefManager, Release};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use smallvec::SmallVec;

use crate::interpreter::{attach, blocking, call_python};
use crate::thread_exit_guard::guard_this_thread;

/// The most frames that are kept, counted from the innermost.
const MAX_DEPTH: usize = 128;
/// The number of slots in each thread's cache of stacks.
const RECENT_STACKS: usize = 32;

/// The calls of one stack, innermost first: each one's code object, and the offset of the
/// instruction that it was at.
type Calls = Vec<(Py<PyAny>, i32)>;

/// Tells the queue that code objects can be released only by an attached thread.
enum Attached {}

impl Release<Calls> for Attached {
    type Context<'a> = Python<'a>;

    fn release(calls: Calls, py: &Python<'_>) {
        calls.into_iter().for_each(|(code, _)| code.drop_ref(*py));
    }
}

/// The calls of the stacks that have been dropped. A capture empties this queue when it has grown.
/// It is separate from the queue in `garbage`, so that making an array never runs the destructor of
/// a lent object.
static DROPPED: RefManager<Calls, Attached> = RefManager::new();

thread_local! {
    /// This thread's latest stacks, each in the slot that its key selects. So the arrays that a
    /// loop makes at one line share one stack, and allocate nothing for it.
    static RECENT: RefCell<[Option<Arc<Stack>>; RECENT_STACKS]> =
        const { RefCell::new([const { None }; _]) };
}

/// Releases the code objects of every stack that no array or executable has, other than those in
/// the caches of other threads.
pub(crate) fn collect(py: Python<'_>) {
    drop(RECENT.try_with(RefCell::take));
    release_dropped(py);
}

fn release_dropped(py: Python<'_>) {
    // Releasing a code object may run Python code: the callback of a weak reference to it.
    guard_this_thread();
    DROPPED.collect(py);
}

/// Reads one attribute of frames, by calling its descriptor directly. Python's stable ABI has no
/// function for these attributes, and looking the name up each time would double the cost of a
/// capture.
struct Attribute {
    descriptor: Py<PyAny>,
    get: ffi::descrgetfunc,
}

/// The readers of `f_back`, a frame's caller, and of `f_lasti`, the offset of its instruction.
static ATTRIBUTES: OnceLock<[Attribute; 2]> = OnceLock::new();

impl Attribute {
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        let descriptor = py.import("types")?.getattr("FrameType")?.getattr(name)?;
        descriptor.getattr("__get__")?;
        // SAFETY: the line above has shown that the descriptor has `__get__`. A built-in type with
        // that method has a `tp_descr_get` slot that is not null, and `descrgetfunc` is that slot's
        // type.
        let get = unsafe {
            let slot = ffi::PyType_GetSlot(descriptor.get_type_ptr(), ffi::Py_tp_descr_get);
            mem::transmute::<*mut std::ffi::c_void, ffi::descrgetfunc>(slot)
        };
        Ok(Self { descriptor: descriptor.unbind(), get })
    }

    #[inline]
    fn of<'py>(&self, frame: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: holding a `Bound` proves that the thread is attached. `get` is the slot of this
        // descriptor's own type, and returns a new reference, or null with an exception set.
        unsafe {
            let value = (self.get)(self.descriptor.as_ptr(), frame.as_ptr(), ptr::null_mut());
            Bound::from_owned_ptr_or_err(frame.py(), value)
        }
    }
}

/// Looks up the readers of the frames' attributes. It runs at import.
pub(crate) fn prepare(py: Python<'_>) -> PyResult<()> {
    let _first = ATTRIBUTES.set([Attribute::new(py, "f_back")?, Attribute::new(py, "f_lasti")?]);
    Ok(())
}

/// A captured Python stack. The facade keeps it with each array or executable that was made there.
struct Stack {
    calls: Calls,
    /// A hash of `calls`. Two stacks with the same key are taken to be the same.
    key: u64,
}

impl Stack {
    /// The calling thread's Python stack, from the cache if it is there.
    #[inline]
    fn capture(py: Python<'_>) -> PyResult<Arc<Self>> {
        let [back, instruction] = ATTRIBUTES.get().expect("the module has been imported");
        let mut calls = SmallVec::<[_; 32]>::new();
        let mut key = 0;
        // SAFETY: `py` proves that the thread is attached, and `PyEval_GetFrame` returns a borrowed
        // reference or null.
        let mut next =
            unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
        while let Some(frame) = next.filter(|it| !it.is_none() && calls.len() < MAX_DEPTH) {
            // SAFETY: `frame` came from `PyEval_GetFrame` or `f_back` and is not `None`, so it is a
            // frame. `PyFrame_GetCode` returns a new reference, and never null.
            let code = unsafe {
                Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast())
            };
            let offset: i32 = instruction.of(&frame)?.extract()?;
            // The address identifies the code object: a stack keeps its code objects alive, so no
            // other can get that address while the stack exists.
            key = mix(mix(key, code.as_ptr().addr() as u64), offset as u64);
            calls.push((code, offset));
            next = Some(back.of(&frame)?);
        }
        let slot = key as usize % RECENT_STACKS;
        let known = RECENT.try_with(|all| all.borrow()[slot].clone().filter(|it| it.key == key));
        if let Ok(Some(known)) = known {
            return Ok(known);
        }
        let calls = calls.into_iter().map(|(code, offset)| (code.unbind(), offset)).collect();
        let stack = Arc::new(Self { calls, key });
        drop(RECENT.try_with(|all| all.borrow_mut()[slot].replace(stack.clone())));
        if DROPPED.should_collect() {
            release_dropped(py);
        }
        Ok(stack)
    }
}

/// Folds a word into a hash, by combining both halves of a 128-bit product.
#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// Looks up the file, function and line of the instruction at `offset` in `code`.
///
/// It calls only built-in functions. Python code could run a signal handler, and the Ctrl-C that
/// this raised would be lost where errors are ignored, as in `Stack::frames`.
fn resolve(code: &Bound<'_, PyAny>, offset: i32) -> PyResult<Frame> {
    let py = code.py();
    let text = |name| -> PyResult<_> {
        Ok(code.getattr(name)?.cast::<PyString>()?.to_string_lossy().into_owned())
    };
    let function = text(intern!(py, "co_qualname"))?;
    let file = text(intern!(py, "co_filename"))?;
    for range in code.call_method0(intern!(py, "co_lines"))?.try_iter()? {
        let (start, end, line): (i32, i32, Option<u32>) = range?.extract()?;
        if (start..end).contains(&offset) {
            return Ok(Frame::new(file, function, line.unwrap_or(0)));
        }
    }
    Ok(Frame::new(file, function, 0))
}

impl Stack {
    fn frames_in(&self, py: Python<'_>) -> PyResult<Vec<Frame>> {
        self.calls.iter().map(|(code, offset)| resolve(code.bind(py), *offset)).collect()
    }
}

impl ebbtide::Stack for Stack {
    fn key(&self) -> u64 {
        self.key
    }

    fn frames(&self) -> Vec<Frame> {
        attach(|py| self.frames_in(py).ok()).flatten().unwrap_or_default()
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        DROPPED.add_lazy(mem::take(&mut self.calls));
    }
}

/// Captures this thread's Python stack.
pub(crate) fn current(py: Python<'_>) -> PyResult<Arc<dyn ebbtide::Stack>> {
    Ok(Stack::capture(py)?)
}

/// Captures this thread's Python stack and runs `body`. The arrays and executables that `body`
/// makes are recorded as made at that stack.
#[inline]
pub(crate) fn with_current_stack<R>(py: Python<'_>, body: impl FnOnce() -> R) -> PyResult<R> {
    Ok(ebbtide::with_stack(Stack::capture(py)?, body))
}

/// [`blocking`] inside [`with_current_stack`], for a call that makes arrays or executables.
#[inline]
pub(crate) fn blocking_with_stack<R: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> ebbtide::Result<R> + Send,
) -> PyResult<R> {
    with_current_stack(py, || blocking(py, body))?
}

/// The facade's `traceback` as an `ebbtide.Traceback`. It has no frames unless this module captured
/// it.
pub(crate) fn traceback<'py>(
    py: Python<'py>,
    traceback: &ebbtide::Traceback,
) -> PyResult<Bound<'py, PyAny>> {
    let frames = traceback.stack::<Stack>().map_or(Ok(Vec::new()), |it| it.frames_in(py))?;
    let frames: Vec<_> =
        frames.into_iter().map(|it| (it.file_name, it.function_name, it.line_num)).collect();
    call_python!(py, "ebbtide._records".traceback(frames))
}

/// Records this thread's stack and drops it, so that a benchmark can time that alone.
#[pyfunction]
pub(crate) fn record_stack(py: Python<'_>) -> PyResult<()> {
    with_current_stack(py, || ())
}
