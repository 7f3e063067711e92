//! Recording the Python stack that an array or executable is made at.
//!
//! A capture keeps each frame's code object and instruction, and no frame, so it keeps no variable
//! alive. Names and lines are looked up only when somebody asks.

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

/// The most frames that are kept, from the innermost.
const MAX_DEPTH: usize = 128;
const RECENT_STACKS: usize = 32;

/// Code objects, each with the offset of the instruction that it was at.
type Calls = Vec<(Py<PyAny>, i32)>;

enum Attached {}

impl Release<Calls> for Attached {
    type Context<'a> = Python<'a>;

    fn release(calls: Calls, py: &Python<'_>) {
        calls.into_iter().for_each(|(code, _)| code.drop_ref(*py));
    }
}

/// Apart from the other garbage, so that making an array runs no lent object's destructor.
static DROPPED: RefManager<Calls, Attached> = RefManager::new();

thread_local! {
    /// This thread's latest stacks, by their keys. The arrays of a loop share one, and allocate none.
    static RECENT: RefCell<[Option<Arc<Stack>>; RECENT_STACKS]> = const { RefCell::new([const { None }; _]) };
}

/// Releases the code of every stack that has no array or executable, and is no other thread's latest.
pub(crate) fn collect(py: Python<'_>) {
    drop(RECENT.try_with(RefCell::take));
    release_dropped(py);
}

fn release_dropped(py: Python<'_>) {
    // A weak reference to a code object may have a callback.
    guard_this_thread();
    DROPPED.collect(py);
}

/// Reads one attribute of frames. The stable ABI has no function for these, and looking the name up
/// each time would double the cost of a capture.
struct Attribute {
    descriptor: Py<PyAny>,
    get: ffi::descrgetfunc,
}

/// `f_back` and `f_lasti`.
static ATTRIBUTES: OnceLock<[Attribute; 2]> = OnceLock::new();

impl Attribute {
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        let descriptor = py.import("types")?.getattr("FrameType")?.getattr(name)?;
        descriptor.getattr("__get__")?;
        // SAFETY: a built-in type with `__get__` has that slot, and this is the slot's type.
        let get = unsafe {
            let slot = ffi::PyType_GetSlot(descriptor.get_type_ptr(), ffi::Py_tp_descr_get);
            mem::transmute::<*mut std::ffi::c_void, ffi::descrgetfunc>(slot)
        };
        Ok(Self { descriptor: descriptor.unbind(), get })
    }

    #[inline]
    fn of<'py>(&self, frame: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: the thread is attached, and the slot returns a new reference or sets an error.
        unsafe {
            let value = (self.get)(self.descriptor.as_ptr(), frame.as_ptr(), ptr::null_mut());
            Bound::from_owned_ptr_or_err(frame.py(), value)
        }
    }
}

/// Runs at import.
pub(crate) fn prepare(py: Python<'_>) -> PyResult<()> {
    let _first = ATTRIBUTES.set([Attribute::new(py, "f_back")?, Attribute::new(py, "f_lasti")?]);
    Ok(())
}

struct Stack {
    calls: Calls,
    key: u64,
}

impl Stack {
    #[inline]
    fn capture(py: Python<'_>) -> PyResult<Arc<Self>> {
        let [back, instruction] = ATTRIBUTES.get().expect("the module has been imported");
        let mut calls = SmallVec::<[_; 32]>::new();
        let mut key = 0;
        // SAFETY: the thread is attached, and this is a borrowed frame or null.
        let mut next =
            unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
        while let Some(frame) = next.filter(|it| !it.is_none() && calls.len() < MAX_DEPTH) {
            // SAFETY: it is a frame, and this returns a new reference.
            let code = unsafe {
                Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast())
            };
            let offset: i32 = instruction.of(&frame)?.extract()?;
            // A code object's address is its own for as long as a stack has it.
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

/// Folds a word into a hash, through both halves of a wide product.
#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// It runs no Python code, which could swallow a Ctrl-C.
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

/// Runs `body`, whose arrays are made at this thread's Python stack.
#[inline]
pub(crate) fn with_current_stack<R>(py: Python<'_>, body: impl FnOnce() -> R) -> PyResult<R> {
    Ok(ebbtide::with_stack(Stack::capture(py)?, body))
}

/// [`blocking`], for a call that makes arrays or executables.
#[inline]
pub(crate) fn blocking_with_stack<R: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> ebbtide::Result<R> + Send,
) -> PyResult<R> {
    with_current_stack(py, || blocking(py, body))?
}

/// An `ebbtide.Traceback`.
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
