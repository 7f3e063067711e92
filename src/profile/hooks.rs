//! What the rest of the facade calls. With no recording, each hook is one load.
//!
//! Note [No missed array]: a recording raises its flag and then walks the registry, and a new array
//! is registered and then looks at the flag. The shard's lock orders the two, so at least one sees
//! the other. The walk holds what it finds, so those arrays are dropped after the flag is up.

use std::sync::Arc;

use ebbtide_runtime_core::ensure;
use ebbtide_runtime_core::sync::{AtomicBool, Mutex, Ordering, Rank};

use super::recorder::{Command, Lane, Recorder};
use crate::array::View;
use crate::{Array, Client, Future, Memory, Result, Stream};

/// The most bytes of a kernel's name that a recording keeps.
const MAX_NAME: usize = 200;

/// Enters a `tracing` span, until the result is dropped.
macro_rules! span {
    ($($span:tt)+) => {
        tracing::trace_span!(target: "ebbtide", $($span)+).entered()
    };
}
pub(crate) use span;

/// A client's profiling options, and its recording if it has one.
pub(crate) struct Profiler {
    backtraces: AtomicBool,
    recording: AtomicBool,
    recorder: Mutex<Option<Arc<Recorder>>>,
}

impl Profiler {
    pub(crate) fn new() -> Self {
        let (backtraces, recording) = (AtomicBool::new(false), AtomicBool::new(false));
        Self { backtraces, recording, recorder: Mutex::new(Rank::Leaf, None) }
    }

    pub(super) fn attach(&self, recorder: &Arc<Recorder>) -> Result<()> {
        let mut slot = self.recorder.lock();
        ensure!(
            slot.is_none(),
            InvalidArgument,
            "the client is being recorded already; finish or drop that recording first"
        );
        *slot = Some(recorder.clone());
        self.recording.store(true, Ordering::SeqCst);
        Ok(())
    }

    pub(super) fn detach(&self) {
        let mut slot = self.recorder.lock();
        self.recording.store(false, Ordering::SeqCst);
        *slot = None;
    }
}

impl Client {
    /// Whether arrays and executables made from now on keep a full native backtrace, of up to 128
    /// frames, in place of their call site. That costs microseconds for each.
    pub fn set_backtraces(&self, enabled: bool) -> Result<()> {
        self.live()?.arrays.profiler.backtraces.store(enabled, Ordering::SeqCst);
        Ok(())
    }

    /// Whether [backtraces](Self::set_backtraces) are on. At first they are not.
    #[inline]
    pub fn backtraces(&self) -> bool {
        self.live().is_ok_and(|live| live.arrays.profiler.backtraces.load(Ordering::SeqCst))
    }

    #[inline]
    fn recorder(&self) -> Option<Arc<Recorder>> {
        let profiler = &self.live().ok()?.arrays.profiler;
        profiler.recording.load(Ordering::SeqCst).then(|| profiler.recorder.lock().clone())?
    }

    /// See Note [No missed array].
    #[inline]
    pub(crate) fn note_made(&self, view: &View) {
        if let Some(recorder) = self.recorder() {
            recorder.add(view);
        }
    }

    #[inline]
    pub(crate) fn note_dropped(&self, view: &View) {
        if let Some(recorder) = self.recorder() {
            recorder.note(|log| log.tally.remove(view));
        }
    }
}

impl Array {
    /// Follows whatever may have deleted its buffer.
    #[inline]
    pub(crate) fn note_deletion(&self) {
        if let Some(recorder) = self.client().recorder().filter(|_| self.is_deleted()) {
            recorder.note(|log| log.tally.release(&self.0));
        }
    }

    /// Like [`Stream::issue`], for a read by the host.
    pub(crate) fn issue_read(&self, read: impl FnOnce() -> Result<Future>) -> Result<Future> {
        let bytes = self.size_in_bytes() as u64;
        let _span = span!("transfer", kind = "read", bytes);
        issue(self.memory(), || Lane::Reads, ("read", Some(bytes)), read, |it| Ok(it.clone()))
    }
}

impl Stream {
    /// Issues a command, which a recording shows on this stream under `name`, with its `bytes`.
    /// A lack of memory is [explained](Memory::blame).
    #[inline]
    pub(crate) fn issue(
        &self,
        name: &str,
        bytes: Option<u64>,
        command: impl FnOnce() -> Result<Future>,
    ) -> Result<Future> {
        self.issue_with(name, bytes, command, |future| Ok(future.clone()))
    }

    /// Like [`issue`](Self::issue), where only a recording needs the future that `end` gives.
    #[inline]
    pub(crate) fn issue_with<R>(
        &self,
        name: &str,
        bytes: Option<u64>,
        command: impl FnOnce() -> Result<R>,
        end: impl FnOnce(&R) -> Result<Future>,
    ) -> Result<R> {
        issue(self.memory(), || self.lane(), (name, bytes), command, end)
    }

    fn lane(&self) -> Lane {
        match self.device().default_stream() {
            Ok(default) if default == *self => Lane::DefaultStream,
            _ => Lane::Stream(self.identity().addr()),
        }
    }
}

#[inline]
fn issue<R>(
    memory: &Memory,
    lane: impl FnOnce() -> Lane,
    (name, bytes): (&str, Option<u64>),
    command: impl FnOnce() -> Result<R>,
    end: impl FnOnce(&R) -> Result<Future>,
) -> Result<R> {
    let recording = memory.device().client().recorder().map(|it| (it.now(), it));
    let result = command().map_err(|error| memory.blame(error))?;
    if let Some((issued, recorder)) = recording
        && let Ok(future) = end(&result)
    {
        let (device, lane) = (memory.device().id(), lane());
        let name = name[..name.floor_char_boundary(MAX_NAME)].into();
        recorder.follow(Command { device, lane, name, bytes, issued, ended: None }, &future);
    }
    Ok(result)
}
