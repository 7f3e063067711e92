//! Native backtraces, for [`Client::set_backtraces`](crate::Client::set_backtraces).
//!
//! Capturing one only collects return addresses. Their names and lines are looked up later, and
//! only if someone asks for the frames, because that is far slower.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::Location;
use std::sync::Arc;

use ebbtide_profile::{Frame, Stack};
use ebbtide_runtime_core::sync::assert_unlocked;

/// The most frames that a backtrace keeps, counted from the innermost.
const MAX_DEPTH: usize = 128;

pub(super) struct NativeStack {
    /// Where the user's program called into the runtime. The frames inside that call are not shown.
    caller: &'static Location<'static>,
    /// The return addresses, innermost first.
    addresses: Box<[usize]>,
    /// A hash of the other two fields.
    key: u64,
}

impl NativeStack {
    #[cold]
    pub(super) fn capture(caller: &'static Location<'static>) -> Arc<dyn Stack> {
        assert_unlocked();
        let mut addresses = Vec::with_capacity(MAX_DEPTH);
        let visit = |frame: &backtrace::Frame| {
            addresses.push(frame.ip().addr());
            addresses.len() < MAX_DEPTH
        };
        // `backtrace::trace` takes a process-wide lock. Threads would queue for it, and a child
        // that was forked while another thread held it could never take it.
        // SAFETY: on Unix this calls `_Unwind_Backtrace`, which several threads may call at once.
        #[cfg(unix)]
        unsafe {
            backtrace::trace_unsynchronized(visit);
        }
        #[cfg(not(unix))]
        backtrace::trace(visit);
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((&addresses, caller));
        Arc::new(Self { caller, addresses: addresses.into(), key })
    }
}

impl Stack for NativeStack {
    fn key(&self) -> u64 {
        self.key
    }

    fn frames(&self) -> Vec<Frame> {
        let mut frames = Vec::new();
        for &address in &self.addresses {
            // One address gives several frames where functions were inlined.
            backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
                frames.push(Frame::new(
                    symbol.filename().map(|it| it.display().to_string()).unwrap_or_default(),
                    symbol.name().map(|name| format!("{name:#}")).unwrap_or_default(),
                    symbol.lineno().unwrap_or(0),
                ));
            });
        }
        // The frames before the caller's are the runtime's own, and are left out.
        let caller = Frame::new(self.caller.file().to_owned(), String::new(), self.caller.line());
        let is_caller = |it: &Frame| {
            it.line_num == caller.line_num && it.file_name.ends_with(&caller.file_name)
        };
        if let Some(position) = frames.iter().position(is_caller) {
            return frames.split_off(position);
        }
        // A program without line tables has no frame with the caller's line, so the runtime's
        // frames can be recognised only by their functions' names.
        let is_internal = |it: &Frame| {
            let name = it.function_name.trim_start_matches('<');
            ["ebbtide::", "backtrace::", "core::", "bool>"]
                .iter()
                .any(|prefix| name.starts_with(prefix))
        };
        [caller].into_iter().chain(frames.into_iter().skip_while(is_internal)).collect()
    }
}
