//! A client's [`Profiler`], and the hooks through which the rest of the facade tells it of arrays
//! and commands. The hooks only observe. While there is no recording, each costs one atomic load.
//!
//! Note [No missed array]: a recording must count every array, even one that another thread makes
//! just as the recording starts. The recording first sets the `recording` flag and then walks the
//! registries. A new view or charge first registers itself and then reads the flag. Both take the
//! lock of the registry's shard, so one of them comes first: either the walk finds the new object,
//! or the object sees the flag and reports itself. If both happen, `LiveBuffers` ignores the second
//! report. The walk holds a strong reference to all that it finds, so such an object is dropped
//! only after it has been counted and while the flag is set, and its drop is reported too.

use std::sync::Arc;
use std::time::Duration;

use ebbtide_profile::{Command, Track};
use ebbtide_runtime_core::ensure;
use ebbtide_runtime_core::sync::{AtomicBool, Mutex, Ordering, Rank};

use super::BufferCharge;
use super::recorder::Recorder;
use crate::array::View;
use crate::registry::Registry;
use crate::{Array, Client, Device, Future, Result, Stream};

/// The most bytes of a command's name that a recording keeps.
const MAX_NAME: usize = 200;

/// Enters a `tracing` span, which ends when the result is dropped.
macro_rules! span {
    ($($span:tt)+) => {
        tracing::trace_span!(target: "ebbtide", $($span)+).entered()
    };
}
pub(crate) use span;

/// One client's profiling state: all that holds its memory, and its recording if it has one.
pub(crate) struct Profiler {
    pub(crate) arrays: Registry<View>,
    pub(super) charges: Registry<BufferCharge>,
    /// Whether new objects capture a native backtrace.
    backtraces: AtomicBool,
    /// Whether `recorder` is set. The hooks read this first, so that they usually take no lock.
    recording: AtomicBool,
    recorder: Mutex<Option<Arc<Recorder>>>,
}

impl Profiler {
    pub(crate) fn new() -> Self {
        Self {
            arrays: Registry::new(),
            charges: Registry::new(),
            backtraces: AtomicBool::new(false),
            recording: AtomicBool::new(false),
            recorder: Mutex::new(Rank::Leaf, None),
        }
    }

    /// The recording that is in progress, if there is one.
    #[inline]
    pub(super) fn recorder(&self) -> Option<Arc<Recorder>> {
        self.recording.load(Ordering::SeqCst).then(|| self.recorder.lock().clone())?
    }

    /// Makes the hooks report to `recorder`, unless another recording is in progress.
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
    /// Sets whether arrays and executables that are made from now on keep a native backtrace, of up
    /// to 128 frames, in place of their call site. That costs microseconds for each object, and is
    /// off by default.
    pub fn set_backtraces(&self, enabled: bool) -> Result<()> {
        self.live()?.profiler.backtraces.store(enabled, Ordering::SeqCst);
        Ok(())
    }

    /// Whether [backtraces](Self::set_backtraces) are on.
    #[inline]
    pub(crate) fn backtraces(&self) -> bool {
        self.live().is_ok_and(|live| live.profiler.backtraces.load(Ordering::SeqCst))
    }

    #[inline]
    fn recorder(&self) -> Option<Arc<Recorder>> {
        self.live().ok()?.profiler.recorder()
    }

    /// Notes the time, if the client is being recorded. Call this just before a command is issued,
    /// and [`IssueTime::follow`] once the command has a future.
    #[inline]
    pub(crate) fn begin_issue(&self) -> Option<IssueTime> {
        self.recorder().map(|recorder| IssueTime { issued: recorder.now(), recorder })
    }

    /// Wakes a recording's sampler. Call this after something like a trim, which changes the memory
    /// statistics without any array or command that the other hooks would report.
    pub(crate) fn note_release(&self) {
        if let Some(recorder) = self.recorder() {
            recorder.update(|_| ());
        }
    }

    /// Reports a new view, which must be in the registry already. See Note [No missed array].
    #[inline]
    pub(crate) fn note_made(&self, view: &View) {
        if let Some(recorder) = self.recorder() {
            recorder.add_view(view);
        }
    }

    /// Reports a view that is being dropped.
    #[inline]
    pub(crate) fn note_dropped(&self, view: &View) {
        if let Some(recorder) = self.recorder() {
            recorder.update(|log| log.buffers.remove_view(view));
        }
    }
}

impl Array {
    /// Reports that the array's buffer is deleted, if it is. Call this after anything that may have
    /// deleted it, such as a donation.
    #[inline]
    pub(crate) fn note_deletion(&self) {
        if let Some(recorder) = self.client().recorder().filter(|_| self.is_deleted()) {
            recorder.update(|log| log.buffers.note_deletion(&self.0));
        }
    }
}

/// The time at which a command was issued during a recording.
pub(crate) struct IssueTime {
    issued: Duration,
    recorder: Arc<Recorder>,
}

impl IssueTime {
    /// Adds the command to the track of `stream`. It ends when `future` is ready.
    pub(crate) fn follow(&self, stream: &Stream, name: &str, bytes: Option<u64>, future: &Future) {
        let track = match stream.device().default_stream() {
            Ok(default) if default == *stream => Track::DefaultStream,
            _ => Track::Stream(stream.identity().addr()),
        };
        self.follow_on(stream.device(), track, name, bytes, future);
    }

    /// Like [`follow`](Self::follow), for a read by the host, which belongs to no stream.
    pub(crate) fn follow_read(&self, device: &Device, bytes: u64, future: &Future) {
        self.follow_on(device, Track::Reads, "read", Some(bytes), future);
    }

    fn follow_on(
        &self,
        device: &Device,
        track: Track,
        name: &str,
        bytes: Option<u64>,
        future: &Future,
    ) {
        let name = &name[..name.floor_char_boundary(MAX_NAME)];
        let mut command = Command::new(device.id(), track, name, self.issued);
        command.bytes = bytes;
        self.recorder.clone().follow(command, future);
    }
}
