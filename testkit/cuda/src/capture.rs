//! Stream capture, with which other code records a stream's work as a graph.
//!
//! While a stream is captured, the work that it is given does not run, and an event that is
//! recorded on it cannot be queried. A call that conflicts with a capture fails, and *invalidates*
//! it. The stand-in only counts the captured work, so the graph of a capture is empty.

use std::mem;

use crate::state::{State, Status, exports, require};

const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;
pub(crate) const CAPTURE_ISOLATION: u32 = 905;
pub(crate) const CAPTURED_EVENT: u32 = 907;

/// `CUstreamCaptureStatus`.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Capture {
    #[default]
    None,
    Active,
    Invalidated,
}

impl State {
    /// The capture of the stream `handle`, which must belong to the current context.
    pub(crate) fn capture(&mut self, handle: usize) -> &mut Capture {
        let handle = self.stream(handle);
        &mut self.streams.get_mut(&handle).expect("it is live").capture
    }

    /// Whether any stream of the process is being captured.
    pub(crate) fn is_capturing(&self) -> bool {
        self.setting("capturing") != 0
            || self.streams.values().any(|stream| stream.capture != Capture::None)
    }

    /// For a call that covers all the work of `device`. If there are captures, it invalidates them
    /// and fails.
    pub(crate) fn conflict_with_captures(&mut self, device: usize) -> Status {
        let mut conflicts = self.setting("capturing") != 0;
        for stream in self.streams.values_mut() {
            if stream.device == device && stream.capture != Capture::None {
                stream.capture = Capture::Invalidated;
                conflicts = true;
            }
        }
        if conflicts { Err(CAPTURE_UNSUPPORTED) } else { Ok(()) }
    }
}

exports! {
    fn cuStreamBeginCapture_v2(state, stream: usize, mode: u32) {
        require!(stream > 2 && mode == 0, "only a global capture of a created stream is modelled");
        let before = mem::replace(state.capture(stream), Capture::Active);
        require!(before == Capture::None, "the stream is being captured already");
        Ok(())
    }

    fn cuStreamEndCapture(state, stream: usize, out: *mut usize) {
        let before = mem::take(state.capture(stream));
        require!(before != Capture::None, "the stream is not being captured");
        if before == Capture::Invalidated {
            return Err(CAPTURE_INVALIDATED);
        }
        state.new_graph().map(|graph| *out = graph)
    }

    fn cuStreamIsCapturing(state, stream: usize, out: *mut u32) {
        let handle = state.any_stream(stream);
        *out = state.streams[&handle].capture as u32;
        Ok(())
    }
}
